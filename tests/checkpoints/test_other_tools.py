"""Odd files from other tools are read right, or refused with their cause."""

import json

import numpy as np
import pytest

from lowbit.checkpoints import Checkpoint, CheckpointError, inspect
from tests.checkpoints.files import E4M3, E8M0, assert_same, convert, load, normal, save, save_model
from tests.checkpoints.test_layouts import ONE, blocks_of, fp4, octets, spread

INDEX = "model.safetensors.index.json"


def assert_reads(source, name, expected):
    assert_same(Checkpoint(source)[name], expected.astype(np.float32))
    np.testing.assert_allclose(Checkpoint(source).quantized(name).dequantize(), expected, 3e-7)


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "scale_weight"])
@pytest.mark.parametrize("scale", [ONE, np.ones((), np.float16), np.ones((4, 1), E8M0)])
def test_a_dummy_scale_is_dropped(name, scale, tmp_path):
    weight = normal(4, 32, dtype=np.float16)
    tensors = {"fc.weight": weight, f"fc.{name}": scale, "fc.input_scale": ONE}
    checkpoint = Checkpoint(save(tmp_path / "a.safetensors", tensors))
    assert list(checkpoint) == ["fc.weight"]
    assert_same(checkpoint["fc.weight"], weight)


@pytest.mark.parametrize(
    ("name", "dummies"),
    [
        ("e.down_proj", {"e.down_proj_weight_scale": ONE}),
        ("fc.weight", {"fc.weight_scale": ONE, "fc.weight_scale_2": ONE}),
        ("fc.weight", {"fc.weight_scale": ONE, "fc.weight_zero_point": 0 * ONE}),
        ("ignored.weight", {"ignored.weight_scale": 3 * ONE}),
    ],
)
def test_dummies_in_other_spellings(name, dummies, tmp_path):
    config = {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["ignored"]}}
    checkpoint = Checkpoint(save_model(tmp_path, {name: normal(4, 32), **dummies}, config))
    assert list(checkpoint) == [name]
    assert_same(checkpoint[name], normal(4, 32))


@pytest.mark.parametrize(
    ("name", "scale", "shape", "down"),
    [
        ("fc.weight", "fc.scale", (2, 2), 128),
        ("fc.weight", "fc.weight_scale", (200, 2, 1), 1),
        ("e.down_proj", "e.down_proj_weight_scale_inv", (2, 2), 128),
    ],
)
def test_scales_that_the_configs_blocks_settle(name, scale, shape, down, tmp_path):
    codes, scales = normal(200, 192, dtype=E4M3), abs(normal(*shape))
    source = save_model(tmp_path, {name: codes, scale: scales}, blocks_of(128, 128))
    factors = spread(scales.reshape(shape[:2]), down, 128, codes.shape)
    assert_reads(source, name, codes.astype(float) * factors)


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize(
    ("kind", "shape", "broadcast"),
    [
        ("llama4", (), ()),
        ("llama4", (3,), (3, 1, 1)),
        ("llama4", (3, 1), (3, 1, 1)),
        ("llama4", (3, 32), (3, 1, 32)),  # Its experts are [expert, in, out].
        ("qwen3_moe", (3, 32), (3, 32, 1)),
        ("qwen3_moe", (3, 32, 1), (3, 32, 1)),
    ],
)
def test_stacked_experts_in_fp8(kind, shape, broadcast, tmp_path):
    codes, scales = normal(3, 32, 32, dtype=E4M3), abs(normal(*shape, 1)).reshape(shape)
    tensors = {"e.down_proj": codes, "e.down_proj_weight_scale": scales}
    tensors.update({"e.down_proj_input_scale": ONE, "e.down_proj_bias": ONE})
    source = save_model(tmp_path, tensors, {"model_type": kind})
    assert_reads(source, "e.down_proj", codes.astype(float) * scales.reshape(broadcast))
    if shape == (3, 32):
        with pytest.raises(CheckpointError, match="for the rows or for the columns"):
            Checkpoint(save(tmp_path / "alone.safetensors", tensors))


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("factors", [np.float32([0.5]), np.float32([0.5, 2, 8])])
@pytest.mark.parametrize("inputs_first", [False, True])
def test_stacked_experts_in_nvfp4(factors, inputs_first, tmp_path):
    parts = [octets(3, 40, 32), abs(normal(3, 40, 4, dtype=E4M3))]
    value = fp4(parts[0]) * spread(parts[1], 1, 16, (40, 64)) * factors[:, None, None]
    codes, scales, value = (x.swapaxes(1, 2) if inputs_first else x for x in (*parts, value))
    tensors = {"up_proj": codes, "up_proj_weight_scale": scales, "up_proj_weight_scale_2": factors}
    assert_reads(save(tmp_path / "a.safetensors", tensors), "up_proj", value)


@pytest.mark.parametrize("rows", [160, 200])  # With 200, one grid for all would have as many rows.
@pytest.mark.parametrize("where", ["index", "config", "nowhere"])
def test_block_scales_that_were_made_rank_by_rank(rows, where, tmp_path):
    codes, scales = normal(2 * rows, 256, dtype=E4M3), abs(normal(4, 2))
    tensors = {"attn.qkv_proj.weight": codes, "attn.qkv_proj.weight_scale_inv": scales}
    mimo = {"model_type": "mimo_v2", "num_key_value_heads": 2} if where == "config" else {}
    source = save_model(tmp_path / "source", tensors, {**blocks_of(128, 128), **mimo}, shards=2)
    if where == "index":
        index = json.loads((source / INDEX).read_text())
        (source / INDEX).write_text(json.dumps({**index, "metadata": {"tp_size": 2}}))
    if where == "nowhere" and rows == 160:
        with pytest.raises(CheckpointError, match=r"shard by shard.*tp_size"):
            Checkpoint(source)
        return
    parts = np.split(scales, 1 if where == "nowhere" else 2)
    factors = np.vstack([spread(x, 128, 128, (2 * rows // len(parts), 256)) for x in parts])
    assert_reads(source, "attn.qkv_proj.weight", codes.astype(float) * factors)
    convert(source, tmp_path / "out", "fp8_block")
    error = Checkpoint(tmp_path / "out")["attn.qkv_proj.weight"] - codes.astype(float) * factors
    assert np.linalg.norm(error) < 0.04 * np.linalg.norm(codes.astype(float) * factors)


def test_a_broadcast_scale_does_not_settle_a_block_that_may_be_ragged(tmp_path):
    tensors = {"weight": np.ones((2, 192), E4M3), "weight_scale": np.ones((2, 2, 1), np.float32)}
    with pytest.raises(CheckpointError, match="doesn't follow"):
        Checkpoint(save(tmp_path / "a.safetensors", tensors))


@pytest.mark.parametrize("overlay", ["a.safetensors", "z.safetensors"])
def test_the_index_says_which_copy_counts(overlay, tmp_path):
    old = {"fc.weight": np.ones((2, 2), E4M3), "fc.weight_scale": 2 * ONE, "fc.bias": normal(2)}
    new = {"fc.weight": normal(2, 2)}
    save(tmp_path / "in/m.safetensors", old), save(tmp_path / "in" / overlay, new)
    places = {"fc.weight": overlay, "fc.bias": "m.safetensors"}
    (tmp_path / "in" / INDEX).write_text(json.dumps({"weight_map": places}))
    convert(tmp_path / "in", tmp_path / "out", "fp32")
    for read in (Checkpoint(tmp_path / "in"), load(tmp_path / "out")):
        assert read.keys() == places.keys()
        assert_same(read["fc.weight"], new["fc.weight"])


def test_a_replaced_bias_does_not_take_the_weights_scale_with_it(tmp_path):
    old = {"fc.weight": np.ones((2, 2), E4M3), "fc.weight_scale": 2 * ONE, "fc.bias": normal(2)}
    save(tmp_path / "a.safetensors", old), save(tmp_path / "b.safetensors", {"fc.bias": normal(2)})
    places = {"fc.weight": "a.safetensors", "fc.bias": "b.safetensors"}
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": places}))
    assert (Checkpoint(tmp_path)["fc.weight"] == 2).all()


@pytest.mark.parametrize("name", ["model-mtp", "model.mtp", "model.safetensors-00003-of-00003"])
def test_a_shard_that_the_index_does_not_list_is_named(name, model, tmp_path):
    for copy in ("consolidated", "model.fp16", "model.fp16-00001-of-00002"):
        save(model / f"{copy}.safetensors", {"w": normal(2)})
    assert inspect(model).notes == ()
    save(model / f"{name}.safetensors", {"mtp.weight": normal(2, 2)})
    assert f"{name}.safetensors went unread" in inspect(model).verdict
    assert name in json.loads(inspect(model).to_json())["notes"][0]
    assert name in convert(model, tmp_path / "out", "fp16").notes[0]


@pytest.mark.parametrize(
    ("tool", "tensors"),
    [
        ("GPTQ", {"qweight": "int32", "qzeros": "int32", "scales": "float16", "g_idx": "int32"}),
        ("AWQ", {"qweight": "int32", "qzeros": "int32", "scales": "float16"}),
        ("bitsandbytes", {"weight": "int8", "SCB": "float32"}),
        ("bitsandbytes", {"weight": "uint8", "weight.absmax": "float32"}),
        ("MLX", {"weight": "uint32", "scales": "float16", "biases": "float16"}),
        ("MLX", {"weight": "uint32", "scales": "uint8"}),
        ("quanto", {"weight._data": "int8", "weight._scale": "float16"}),
        ("quanto", {"weight._data": E4M3, "weight._scale": "float16"}),
        ("quanto", {"weight._data._data": "uint8", "weight._scale": "float16"}),
        ("torchao", {"_weight_qdata": "int8", "_weight_scale": "float32"}),
        ("HQQ", {"W_q": "uint8", "scale": "float16", "zero": "float16"}),
        ("packed integers", {"weight_packed": "int32", "weight_scale": "float16"}),
        ("integer quantization", {"weight": "int8", "scale": "float32"}),
        ("integer quantization", {"weight": "uint8", "weight_scale_inv": "float16"}),
        ("integer quantization", {"weight": "int32", "scales": "float16"}),
        ("integer quantization", {"weight_packed": "uint8", "weight_scale": "float16"}),
        ("W8A8", {"weight": "int8", "weight_scale": "float32"}),
    ],
)
def test_other_formats_are_named(tool, tensors, tmp_path):
    tensors = {f"fc.{name}": np.ones((4, 4), dtype) for name, dtype in tensors.items()}
    settings = {"bits": 4, "group_size": 64}
    config = (
        dict.fromkeys(["quantization", "quantization_config"], settings) if tool == "MLX" else {}
    )
    with pytest.raises(CheckpointError, match=f"{tool}.*convert the unquantized model"):
        inspect(save_model(tmp_path, tensors, config))


def test_integer_weights_that_nothing_explains_are_not_passed_over(tmp_path):
    source = save(tmp_path / "a.safetensors", {"fc.weight": np.ones((2, 2), np.int8), "b": ONE})
    assert "the integers of fc.weight" in inspect(source, "fp16").verdict
    with pytest.raises(CheckpointError, match=r"fc\.weight .* holds integers"):
        convert(source, tmp_path / "out", "bf16")
    convert(source, tmp_path / "out", "bf16", skip="fc")
    assert load(tmp_path / "out")["fc.weight"].dtype == np.int8


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "renamed.safetensors"])
def test_an_adapter_is_named_and_only_cast(file, tmp_path):
    tensors = {f"base_model.model.q_proj.lora_{x}.weight": normal(32, 32) for x in "AB"}
    source = save(tmp_path / "source" / file, tensors).parent
    assert "peft" in inspect(source).verdict
    with pytest.raises(CheckpointError, match=r"peft.*merge it into the base model"):
        convert(source, tmp_path / "out", "fp8")
    assert "peft" in convert(source, tmp_path / "out", "fp16").notes[0]


def test_a_model_with_its_adapters_is_no_adapter(tmp_path):
    tensors = {f"q.{x}.weight": normal(32, 32) for x in ("base_layer", "lora_A", "lora_B")}
    assert inspect(save(tmp_path / "a.safetensors", tensors)).notes == ()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["a.k.input_scale", "a.k_scale", "a.v_scale", "a.k.weight_scale"])
def test_every_scale_is_judged(name, value, tmp_path):
    tensors = {"a.k.weight": np.ones((2, 2), E4M3), "a.k.weight_scale": ONE, "a.k_scale": ONE}
    assert inspect(save(tmp_path / "a.safetensors", tensors)).verdict.endswith("in 1 tensor.")
    for fits in (None, "fp16"):
        report = inspect(save(tmp_path / "a.safetensors", {**tensors, name: value * ONE}), fits)
        assert not report.fits
        assert name in report.verdict


def test_a_nan_in_e8m0_and_an_uncalibrated_scale_are_named(tmp_path):
    tensors = {"fc.weight_packed": octets(1, 16), "fc.weight_scale": np.uint8([[255]])}
    report = inspect(save(tmp_path / "a.safetensors", {**tensors, "fc.input_scale": 0 * ONE}))
    assert [each.name for each in report.tensors] == ["fc.weight", "fc.weight_scale"]
    assert report.notes[0].endswith("negative scale in fc.input_scale")
