"""Each layout is built here from its description, and its values worked out in float64."""

import json

import numpy as np
import pytest

import lowbit
from lowbit.checkpoints import Checkpoint, CheckpointError, inspect
from tests.checkpoints.files import (
    BF16,
    E4M3,
    E5M2,
    E8M0,
    assert_same,
    convert,
    load,
    normal,
    raw,
    save,
    save_model,
)

FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
ONE = np.ones(1, np.float32)


def octets(*shape, low=0, high=256):
    return np.random.default_rng(shape).integers(low, high, shape, np.uint8)


def fp4(packed):
    return FP4[np.stack([packed & 15, packed >> 4], -1)].reshape(*packed.shape[:-1], -1)


def spread(scales, down, across, shape):
    wide = scales.astype(np.float64).repeat(down, -2).repeat(across, -1)
    return wide[..., : shape[-2], : shape[-1]]


def swizzled(scales):
    """cuBLAS's order: tiles of 128 by 4, and in each the rows 0, 32, 64, 96, 1 and so on."""
    rows, columns = -(-scales.shape[0] // 128) * 128, -(-scales.shape[1] // 4) * 4
    flat = np.zeros(rows * columns, scales.dtype)
    for (row, column), scale in np.ndenumerate(scales):
        tile = row // 128 * (columns // 4) + column // 4
        flat[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scale
    return flat.reshape(rows, columns)


def blocks_of(down, across):
    return {"quantization_config": {"quant_method": "fp8", "weight_block_size": [down, across]}}


def layouts():
    """name: (the stored tensors, the config, the value of fc.weight)"""
    q, q5 = normal(200, 320, dtype=E4M3), normal(200, 320, dtype=E5M2)
    wide, half = q.astype(np.float64), np.array(0.375, np.float32)
    rows, grid = abs(normal(200, 1)), abs(normal(2, 3))
    packed, mx, nv = (
        octets(40, 32),
        octets(40, 2, low=100, high=140),
        abs(normal(40, 4, dtype=E4M3)),
    )
    mx_value = fp4(packed) * spread(2.0 ** (mx - 127.0), 1, 32, (40, 64))
    nv_value = fp4(packed) * spread(nv, 1, 16, (40, 64))
    powers = octets(200, 10, low=100, high=140)

    def deepseek(scales, down=128, across=128):
        value = wide * spread(scales, down, across, q.shape)
        return {"weight": q, "weight_scale_inv": scales}, blocks_of(down, across), value

    def modelopt(codes, scales, **settings):
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": half}
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4", **settings}
        return tensors, {"quantization_config": config}, nv_value * 0.375

    swapped, fifths = packed // 16 + packed % 16 * 16, abs(normal(200, 5))
    eighths, corners = octets(2, 3, low=120, high=130).view(E8M0), abs(normal(25, 5))
    three = abs(normal(6, 5))  # Two ranks of 100 rows, each with three blocks of 48.
    three_value = wide * np.vstack([spread(x, 48, 64, (100, 320)) for x in np.split(three, 2)])
    groups = {"group_0": {"weights": {"block_structure": [128, 128]}}}
    return {
        "tensor": ({"weight": q, "weight_scale": half.reshape(1)}, {}, wide * 0.375),
        "row": ({"weight": q, "weight_scale": rows}, {}, wide * rows),
        "row vector": ({"weight": q, "weight_scale": rows[:, 0]}, {}, wide * rows),
        "block": (
            {"weight": q, "weight_scale": grid},
            {"quantization_config": {"config_groups": groups}},
            wide * spread(grid, 128, 128, q.shape),
        ),
        "deepseek": deepseek(grid),
        "deepseek bf16": deepseek(grid.astype(BF16)),
        "deepseek e8m0": deepseek(octets(2, 3, low=120, high=130).view(E8M0)),
        "deepseek, the same grid from other blocks": deepseek(grid, 160, 112),
        "deepseek, sizes with a point": (
            deepseek(grid)[0],
            blocks_of(128.0, 128.0),
            deepseek(grid)[2],
        ),
        "deepseek v4": ({"weight": q, "scale": eighths}, *deepseek(eighths)[1:]),
        "deepseek v4 experts": (
            {"weight": packed.view(np.int8), "scale": mx.view(E8M0)},
            blocks_of(128, 128),
            mx_value,
        ),
        "rank by rank": (
            {"weight": q, "weight_scale_inv": three},
            {"quantization_config": {"weight_block_size": [48, 64], "tp_size": 2}},
            three_value,
        ),
        "[out, blocks, 1]": (
            {"weight": q, "scale_weight": fifths[..., None]},
            {},
            wide * spread(fifths, 1, 64, q.shape),
        ),
        "[m, 1, n, 1]": (
            {"weight": q, "weight_scale": corners[:, None, :, None]},
            {},
            wide * spread(corners, 8, 64, q.shape),
        ),
        "mxfp4 [out, blocks, 1]": (
            {"weight_packed": packed, "weight_scale": mx[..., None]},
            {},
            mx_value,
        ),
        "modelopt mxfp4": (
            {"weight": packed, "weight_scale": mx},
            {"quantization_config": {"quant_method": "modelopt", "quant_algo": "W4A16_MXFP4"}},
            mx_value,
        ),
        "modelopt swapped": modelopt(swapped, nv, swap_weight_nibbles=True),
        "modelopt not swapped": modelopt(packed, nv, swap_weight_nibbles=False),
        "modelopt swizzled": modelopt(
            swapped,
            swizzled(nv),
            swap_weight_nibbles=True,
            checkpoint_weight_scale_layout="swizzled",
        ),
        "comfy scale_weight": (
            {"weight": q, "scale_weight": half, "scale_input": half},
            {},
            wide * 0.375,
        ),
        "comfy weight_scale": (
            {
                "weight": q5,
                "weight_scale": half,
                "comfy_quant": np.frombuffer(b'{"format": "float8_e5m2"}', np.uint8),
            },
            {},
            q5.astype(np.float64) * 0.375,
        ),
        "comfy no scale": ({"weight": q}, {}, wide),
        "mxfp8": (
            {"weight": q, "weight_scale": powers},
            {},
            wide * spread(2.0 ** (powers - 127.0), 1, 32, q.shape),
        ),
        "mxfp4": ({"weight_packed": packed, "weight_scale": mx}, {}, mx_value),
        "gpt-oss": (
            {"weight_blocks": packed.reshape(40, 2, 16), "weight_scales": mx},
            {},
            mx_value,
        ),
        "nvfp4": (
            {"weight_packed": packed, "weight_scale": nv, "weight_global_scale": 8 * ONE},
            {},
            nv_value / 8,
        ),
        "modelopt": (
            {"weight": packed, "weight_scale": nv, "weight_scale_2": half, "input_scale": half},
            {"quantization_config": {"quant_method": "modelopt"}},
            nv_value * 0.375,
        ),
    }


LAYOUTS = layouts()


def in_layer(tensors):
    return {f"fc.{name}": x for name, x in tensors.items()}


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_and_converted(layout, tmp_path):
    tensors, config, value = LAYOUTS[layout]
    value = value.astype(np.float32)
    source = save_model(tmp_path / "source", in_layer(tensors), config, min(len(tensors), 2))
    assert list(Checkpoint(source)) == ["fc.weight"]
    assert_same(Checkpoint(source)["fc.weight"], value)
    np.testing.assert_allclose(Checkpoint(source).quantized("fc.weight").dequantize(), value, 3e-7)
    assert inspect(source).tensors[0].absmax == abs(value).max()

    convert(source, tmp_path / "fp32", "fp32")
    convert(source, tmp_path / "bf16", "bf16")
    assert_same(load(tmp_path / "fp32")["fc.weight"], value)
    assert list(load(tmp_path / "bf16")) == ["fc.weight"]
    assert_same(load(tmp_path / "bf16")["fc.weight"], value.astype(BF16))
    assert json.loads((tmp_path / "bf16/config.json").read_text()) == {"model_type": "llama"}
    for scheme in ("fp8", "fp8_block", "mxfp4"):
        convert(source, tmp_path / scheme, scheme)
        assert_same(Checkpoint(tmp_path / scheme)["fc.weight"], lowbit.fake_quantize(value, scheme))


def test_a_scale_that_takes_a_value_past_the_dtype_is_refused(tmp_path):
    codes = np.full((1, 16), 0x77, np.uint8)  # All 6.
    for exponent, fits, overflows in ((127 + 14, "bf16", "fp16"), (254, None, "fp32")):
        scale = np.array([[exponent]], np.uint8)
        source = save(tmp_path / "a.safetensors", {"w_packed": codes, "w_scale": scale})
        with pytest.raises(CheckpointError, match=f"1 tensor would overflow {overflows}.*: w "):
            convert(source, tmp_path / "refused", overflows)
        if fits:
            convert(source, tmp_path / fits, fits)
            assert load(tmp_path / fits)["w"].tolist() == [[6 * 2**14] * 32]


def test_the_last_ragged_blocks_use_the_last_scales(tmp_path):
    scales = np.arange(1, 11, dtype=np.float32).reshape(5, 2)
    tensors = {"weight": np.ones((576, 256), E4M3), "weight_scale_inv": scales}
    value = Checkpoint(save_model(tmp_path, tensors, blocks_of(128, 128)))["weight"]
    assert value[[115, 127, 128, 511, 512, 575], 0].tolist() == [1, 1, 3, 7, 9, 9]


def test_a_ragged_block_size_is_never_guessed(tmp_path):
    tensors = in_layer(LAYOUTS["deepseek"][0])
    with pytest.raises(CheckpointError, match="weight_block_size"):
        Checkpoint(save(tmp_path / "alone.safetensors", tensors))
    with pytest.raises(CheckpointError, match="fits none of the config's block sizes"):
        Checkpoint(save_model(tmp_path / "wrong", tensors, blocks_of(64, 64)))


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "fp8_block", "mxfp4"])
def test_stacked_experts_go_on_to_another_scheme(scheme, tmp_path):
    packed, scales = octets(3, 160, 2, 16), octets(3, 160, 2, low=120, high=130)
    value = (fp4(packed) * 2.0 ** (scales[..., None] - 127.0)).reshape(3, 160, 64)
    tensors = {"experts.down_proj_blocks": packed, "experts.down_proj_scales": scales}
    result = convert(save_model(tmp_path / "source", tensors), tmp_path / "out", scheme)
    assert "transformers can't load the result" in result.notes[0]
    expected = lowbit.fake_quantize(value.astype(np.float32), scheme)
    assert_same(Checkpoint(tmp_path / "out")["experts.down_proj"], expected)


def test_f4_shapes_count_nibbles(tmp_path):
    header = {"w": {"dtype": "F4", "shape": [2, 3], "data_offsets": [0, 3]}}
    (tmp_path / "a.safetensors").write_bytes(raw(header, bytes([0x21, 0x43, 0xF7])))
    assert Checkpoint(tmp_path / "a.safetensors")["w"].tolist() == [[0.5, 1, 1.5], [2, 6, -6]]


Q, PACKED = np.ones((4, 32), E4M3), octets(4, 16)
UNKNOWN = {
    "another name": {"fc.weight": Q, "fc.weight_scaling_factor": ONE},
    "a bare scale": {"fc.weight": Q, "fc.scale": ONE},
    "under the weight": {"fc.weight": Q, "fc.weight.absmax": ONE},
    "in a quantizer": {"fc.weight": Q, "fc.weight_quantizer._amax": ONE},
    "elsewhere": {"fc.weight": Q, "scales.fc": ONE},
    "two scales": {"fc.weight": Q, "fc.weight_scale": ONE, "fc.weight_scale_inv": ONE},
    "a second scale": {"fc.weight": Q, "fc.weight_scale": ONE, "fc.weight_scale_2": ONE},
    "smoothing": {"fc.weight": Q, "fc.weight_scale": ONE, "fc.pre_quant_scale": ONE},
    "a zero point": {"fc.weight": Q, "fc.weight_scale": ONE, "fc.weight_zero_point": ONE},
    "a wrong shape": {"fc.weight": Q, "fc.weight_scale": np.ones(3, np.float32)},
    "an integer scale": {"fc.weight": Q, "fc.weight_scale": np.ones(1, np.int32)},
    "beside floats": {"fc.weight": Q.astype(BF16), "fc.weight_scale": 2 * ONE},
    "under any name": {"fc.weight": Q, "fc.weight_scale": ONE, "fc.perm": ONE},
    "under a scaled weight": {"fc.weight": Q, "fc.weight_scale": ONE, "fc.weight.shift": ONE},
    "after a stack": {"fc.up_proj": Q, "fc.up_proj_weight_scale": ONE, "fc.up_proj_offset": ONE},
    "no weight": {"fc.weight_scale": ONE},
    "no scale": {"fc.weight_packed": PACKED},
    "no global scale": {"fc.weight_packed": PACKED, "fc.weight_scale": np.ones((4, 2), E4M3)},
    "int8": {"fc.weight": np.ones((4, 32), np.int8), "fc.weight_scale": ONE},
    "bytes that no config explains": {"fc.weight": PACKED, "fc.weight_scale": octets(4, 1)},
    "int4": {"fc.weight_packed": np.ones((4, 4), np.int32), "fc.weight_scale": ONE},
    "gptq": {"fc.qweight": np.ones((4, 4), np.int32), "fc.scales": ONE},
    "bitsandbytes": {"fc.weight": np.ones((4, 32), np.int8), "fc.SCB": ONE},
    "blocks alone": {"fc.w_blocks": octets(4, 1, 16)},
    "scales alone": {"fc.w_scales": octets(4, 1)},
}


@pytest.mark.parametrize("case", UNKNOWN)
def test_an_unknown_scale_is_an_error(case, tmp_path):
    source = save(tmp_path / "a.safetensors", UNKNOWN[case])
    for call in (inspect, lambda source: convert(source, tmp_path / "out", "bf16")):
        with pytest.raises(CheckpointError, match=r"fc.*(no layout|no scale)"):
            call(source)
    assert not (tmp_path / "out").exists()


def test_ordinary_parameters_may_be_called_scale(tmp_path):
    names = ["logit_scale", "block.layer_scale1", "attn.norm.key_norm.scale", "scale_shift_table"]
    tensors = {"attn.qkv.weight": Q, **dict.fromkeys(names, ONE)}
    assert list(Checkpoint(save(tmp_path / "a.safetensors", tensors))) == list(tensors)


def test_ordinary_tensors_may_lie_beside_integers(tmp_path):
    tensors = {"tokens": np.ones((2, 2), np.int32), "zeros": 0 * ONE, "scale": ONE}
    assert list(Checkpoint(save(tmp_path / "a.safetensors", tensors))) == list(tensors)


def test_codes_are_not_read_without_the_scale_that_they_should_have(tmp_path):
    folder = save_model(tmp_path / "a", {"fc.weight": Q, "fc.weight_scale": ONE}, shards=2)
    with pytest.raises(CheckpointError, match="may be in another shard"):
        Checkpoint(folder / "model-00001-of-00002.safetensors")
    with pytest.raises(CheckpointError, match="no scale, though the config"):
        Checkpoint(save_model(tmp_path / "b", {"fc.weight": Q}, blocks_of(128, 128)))


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"quant_method": "awq"}, "quantized by 'awq'"),
        ({"transform_config": {"config_groups": {"u": {}}}}, "can't undo"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "can't undo"),
        ({"weight_block_size": [128, 0]}, "empty block size"),
        ({"weight_block_size": 128}, "impossible block size"),
    ],
)
def test_a_method_that_changes_the_meaning_of_the_weights_is_refused(declared, message, tmp_path):
    tensors = {"fc.weight": Q, "fc.weight_scale": ONE}
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(save_model(tmp_path, tensors, {"quantization_config": declared}))


def test_comfyui_nvfp4_is_not_taken_for_modelopt(tmp_path):
    metadata = {"_quantization_metadata": json.dumps({"layers": {"fc": {"format": "nvfp4"}}})}
    with pytest.raises(CheckpointError, match="ComfyUI's format 'nvfp4'"):
        Checkpoint(save(tmp_path / "a.safetensors", in_layer(LAYOUTS["modelopt"][0]), metadata))


def test_dropped_activation_scales_are_named(tmp_path):
    source = save(tmp_path / "a.safetensors", in_layer(LAYOUTS["modelopt"][0]))
    assert "fc.input_scale" in convert(source, tmp_path / "out", "bf16").notes[0]


def test_version_1_of_a_lone_files_metadata_is_read(tmp_path):
    tensors, _, value = LAYOUTS["block"]
    text = (
        '{"version": 1, "quantization_config": {"quant_method": "compressed-tensors", '
        '"config_groups": {"group_0": {"weights": {"block_structure": [128, 128]}}}}}'
    )
    path = save(tmp_path / "a.safetensors", tensors, {"lowbit": text})
    assert_same(Checkpoint(path)["weight"], value.astype(np.float32))
    with pytest.raises(CheckpointError, match=r"version 2.*upgrade"):
        Checkpoint(save(path, tensors, {"lowbit": text.replace("1", "2", 1)}))
