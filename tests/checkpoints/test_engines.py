"""With an engine, the result loads there with the values that lowbit reads, or is refused."""

import json

import numpy as np
import pytest

import lowbit
from lowbit.checkpoints import Checkpoint, CheckpointError, inspect
from tests.checkpoints.files import BF16, SCHEMES, convert, load, normal, save, save_model
from tests.checkpoints.vllm_rules import RefusedError, load_as_vllm

ATTENTION = {"q_proj": 256, "k_proj": 128, "v_proj": 128, "o_proj": 64}
MLP = {"gate_proj": 128, "up_proj": 128, "down_proj": 64}


def layers(parent, rows, first=0):
    """Each has another magnitude, so that a global scale in the wrong place shows."""
    return {
        f"{parent}.{name}.weight": (normal(count, 64, seed=place) * 1.5**place).astype(BF16)
        for place, (name, count) in enumerate(rows.items(), first)
    }


def tensors_of(kind):
    tensors = {name: normal(8, 64, dtype=BF16) for name in ("model.embed.weight", "lm_head.weight")}
    for layer in ("model.layers.0", "model.layers.1"):
        tensors.update(layers(f"{layer}.self_attn", ATTENTION))
        if kind in ("dense", "vision"):
            tensors.update(layers(f"{layer}.mlp", MLP))
            continue
        tensors[f"{layer}.mlp.gate.weight"] = normal(2, 64, dtype=BF16)
        for expert in range(2 if kind == "experts" else 0):
            tensors.update(layers(f"{layer}.mlp.experts.{expert}", MLP, expert))
        if kind == "stacked":
            tensors[f"{layer}.mlp.experts.down_proj"] = normal(2, 64, 128, dtype=BF16)
    if kind == "vision":
        tensors.update(layers("visual.0.attn", {"qkv_proj": 384}))
    return tensors


def source_of(kind, tmp_path, **config):
    return save_model(tmp_path / "source", tensors_of(kind), config, shards=3)


def assert_loads(folder):
    ours, theirs = Checkpoint(folder), load_as_vllm(folder)
    assert ours.keys() == theirs.keys()
    for name, x in ours.items():
        np.testing.assert_allclose(x.astype(float), theirs[name].astype(float), 1e-6, err_msg=name)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(
    ("kind", "skip"),
    [
        ("dense", ()),
        ("dense", "layers.0.self_attn"),
        ("vision", "visual"),
        ("experts", ()),
        ("experts", "layers.1.mlp"),
        ("stacked", ()),
    ],
)
def test_vllm_loads_it_or_it_is_refused(kind, skip, scheme, tmp_path):
    source, out = source_of(kind, tmp_path), tmp_path / "new/out"
    if scheme == "mxfp6" or (scheme, kind) == ("fp8", "experts"):
        with pytest.raises(CheckpointError, match=r"for vLLM, as .*choose"):
            convert(source, out, scheme, skip=skip, engine="vllm")
        assert not out.parent.exists()
        convert(source, out, scheme, skip=skip)
        with pytest.raises(RefusedError):
            load_as_vllm(out)
    else:
        assert convert(source, out, scheme, skip=skip, engine="vllm").notes == ()
        assert_loads(out)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("dense", {"skip": "k_proj"}, "joins .*k_proj"),
        ("dense", {"skip": "layers.1.mlp.up_proj"}, "joins .*up_proj"),
        ("experts", {"skip": "down_proj"}, "joins .*down_proj"),
        ("experts", {"skip": "experts.1"}, "joins .*experts.1"),
        ("experts", {"include": "gate.weight"}, "not for .*gate.weight"),
        ("dense", {"include": "embed"}, "not for model.embed.weight"),
        ("dense", {"include": "lm_head"}, "not for lm_head.weight"),
        ("stacked", {"include": "experts"}, "not for .*experts.down_proj"),
    ],
)
def test_choices_of_layers_that_vllm_cannot_take(kind, options, message, tmp_path):
    source = source_of(kind, tmp_path)
    with pytest.raises(CheckpointError, match=message):
        convert(source, tmp_path / "out", "fp8_row", engine="vllm", **options)
    convert(source, tmp_path / "out", "fp8_row", **options)
    with pytest.raises(RefusedError):
        load_as_vllm(tmp_path / "out")


@pytest.mark.parametrize(
    "rows", [{"q_proj": 128, "k_proj": 64, "v_proj": 64}, {"gate_up_proj": 384}, {"qkv_proj": 384}]
)
def test_joined_layers_must_be_whole_blocks(rows, tmp_path):
    config = {"num_attention_heads": 4, "num_key_value_heads": 1}
    source = save_model(tmp_path / "source", layers("model.layers.0", rows), config)
    with pytest.raises(CheckpointError, match="whole blocks of 128 rows"):
        convert(source, tmp_path / "out", "fp8_block", engine="vllm")


@pytest.mark.parametrize(
    ("engine", "kind", "to", "dest", "message"),
    [
        ("vllm", "gpt2", "fp8_row", "out", "Conv1D"),
        ("vllm", "unheard_of", "fp8_row", "out", "not known to load a quantized unheard_of"),
        ("vllm", "t5", "bf16", "out", "no t5 model"),
        ("vllm", "llama", "fp8", "out.safetensors", "no config.json"),
        ("transformers", "llama", "bf16", "out.safetensors", "no config.json"),
        ("transformers", "qwen3_moe", "nvfp4", "out", "drops their global scales"),
        ("transformers", "unheard_of", "fp8", "out", "not known to load"),
    ],
)
def test_an_engine_makes_an_obstacle_an_error(engine, kind, to, dest, message, tmp_path):
    source = source_of("experts", tmp_path, model_type=kind)
    with pytest.raises(CheckpointError, match=message):
        convert(source, tmp_path / dest, to, engine=engine, progress=pytest.fail)
    assert list(tmp_path.iterdir()) == [source]
    assert convert(source, tmp_path / dest, to).written


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("engine", [None, "vllm"])
@pytest.mark.parametrize("scale_rule", [None, "ceil", "mse"])
def test_a_fused_group_is_quantized_as_one_matrix(engine, scale_rule, tmp_path):
    tensors = tensors_of("experts")
    source = source_of("experts", tmp_path)
    convert(source, tmp_path / "out", "nvfp4", engine=engine, scale_rule=scale_rule)
    assert_loads(tmp_path / "out")
    assert inspect(tmp_path / "out").notes == ()
    stored = load(tmp_path / "out")
    for parts in (["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"], ["o_proj"]):
        names = [name for name in tensors if name.split(".")[-2] in parts and "layers.1" in name]
        whole = np.vstack([tensors[name] for name in names])
        q = lowbit.quantize(whole, "nvfp4", scale_rule=scale_rule)
        assert (
            np.vstack([stored[f"{name}_packed"] for name in names]).tobytes() == q.codes.tobytes()
        )
        assert {stored[f"{name}_global_scale"].item() for name in names} == {1 / q.global_scale}


def test_a_groups_peak_may_be_too_large_for_a_members_dtype(tmp_path):
    tensors = {"q_proj.weight": np.full((1, 16), 60000, np.float16)}
    tensors["k_proj.weight"] = np.full((1, 16), 2**20, BF16)
    convert(save(tmp_path / "a.safetensors", tensors), tmp_path / "out", "nvfp4")
    stored = load(tmp_path / "out")
    assert stored["q_proj.weight_global_scale"] == stored["k_proj.weight_global_scale"]
    np.testing.assert_allclose(Checkpoint(tmp_path / "out")["q_proj.weight"], 60000, 0.07)


def test_global_scales_that_differ_are_named_and_mended(tmp_path):
    """As the first release wrote them."""
    tensors = {}
    for name, x in layers("model.layers.0.mlp", MLP).items():
        convert(save(tmp_path / "a.safetensors", {name: x}), tmp_path / name, "nvfp4")
        tensors.update(load(tmp_path / name))
    convert(source_of("dense", tmp_path), tmp_path / "any", "nvfp4")
    old = save_model(
        tmp_path / "old", tensors, json.loads((tmp_path / "any/config.json").read_text())
    )
    with pytest.raises(AssertionError):
        assert_loads(old)
    assert "vLLM would misread model.layers.0.mlp.gate_proj" in inspect(old).verdict
    convert(old, tmp_path / "new", "nvfp4")
    assert_loads(tmp_path / "new")
