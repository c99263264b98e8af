"""A config's keys are understood, or refused by name, wherever the config is kept."""

import json

import numpy as np
import pytest

from lowbit.checkpoints import Checkpoint, CheckpointError
from tests.checkpoints.files import E4M3, assert_same, convert, normal, save, save_model
from tests.checkpoints.test_layouts import LAYOUTS, ONE, fp4, in_layer, octets, spread, swizzled

MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
FP8 = {"fc.weight": np.ones((4, 32), E4M3), "fc.weight_scale": 2 * ONE}
NVFP4 = {
    "fc.weight": np.full((1, 8), 0x27, np.uint8),
    "fc.weight_scale": np.ones((1, 1), E4M3),
    "fc.weight_scale_2": ONE,
}
EIGHT_BITS = {"num_bits": 8, "type": "float", "dynamic": False}
ARGUMENTS = {
    **{**EIGHT_BITS, "symmetric": True, "strategy": "tensor", "observer": "minmax"},
    **dict.fromkeys(["actorder", "block_structure", "group_size", "scale_dtype", "zp_dtype"]),
    "observer_kwargs": {},
}
GROUP = {"weights": ARGUMENTS, "input_activations": ARGUMENTS, "targets": ["Linear"]}
# The keys that each tool writes.
ORDINARY = {
    "deepseek": {
        **{"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"},
        **{"scale_fmt": "ue8m0", "weight_block_size": [128, 128], "expert_dtype": "fp4"},
    },
    "qwen": {
        **{"quant_method": "fp8", "weight_per_tensor": False, "act_per_tensor": False},
        "modules_to_not_convert": ["lm_head"],
    },
    "autofp8": {"quant_method": "fp8", "ignored_layers": ["lm_head"], "kv_cache_scheme": "static"},
    "minimax": {"quant_method": "mxfp8", "fmt": "float8_e4m3fn", "moe_quant_algo": "NVFP4"},
    "auto-round": {"quant_method": "compressed-tensors", "provider": "auto-round"},
    "auto-round's fp8": {
        **{"quant_method": "fp8", "bits": 8, "act_bits": 8, "data_type": "fp", "sym": True},
        **{"group_size": [128, 128], "iters": 0, "packing_format": "fp8"},
        "extra_config": {"lm_head": {"bits": 16, "data_type": "float"}},
    },
    "auto-round, by tensor": {"quant_method": "fp8", "group_size": 0, "act_group_size": 0},
    "fbgemm": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    "gpt-oss": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    "compressed-tensors": {
        **{"quant_method": "compressed-tensors", "format": "float-quantized", "version": "0.12"},
        **{"config_groups": {"group_0": GROUP}, "global_compression_ratio": 1.46},
        **{"quantization_status": "compressed", "sparsity_config": {}, "transform_config": {}},
    },
    "compressed-tensors, old": {
        "quant_method": "compressed-tensors",
        "quantization_config": {"config_groups": {"FP8": ["Linear"]}, "format": "naive-quantized"},
        "sparsity_config": {"format": "dense", "registry_requires_subclass": False},
    },
    "modelopt": {
        **{"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "group_size": 16},
        **{"producer": {"name": "modelopt"}, "kv_cache_scheme": EIGHT_BITS},
        "config_groups": {"group_0": {"weights": EIGHT_BITS, "targets": ["fc"]}},
        "quantized_layers": {"fc": {"quant_algo": "FP8"}},
    },
    "modelopt's own file": {
        "producer": {"name": "modelopt", "version": "0.23.0"},
        "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None, "exclude_modules": []},
    },
}


@pytest.fixture(params=["config", "text_config", "hf_quant_config", "metadata"])
def saved(request, tmp_path):
    """Saves tensors with a quantization config, in each of the places that tools keep one."""

    def saved(tensors, settings):
        config = {"quantization_config": settings}
        places = {"config": config, "text_config": {"text_config": config}}
        folder = save_model(tmp_path / "source", tensors, places.get(request.param))
        if request.param == "hf_quant_config":
            (folder / "hf_quant_config.json").write_text(json.dumps(settings))
        if request.param == "metadata":
            save(
                folder / "model.safetensors", tensors, {"quantization_config": json.dumps(settings)}
            )
        return folder

    return saved


@pytest.mark.parametrize("tool", ORDINARY)
def test_what_tools_write_is_read(tool, saved):
    assert (Checkpoint(saved(FP8, ORDINARY[tool]))["fc.weight"] == 2).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"interleaved": True}, "interleaved"),
        ({"low_nibble_first": False}, "low_nibble_first"),
        ({"quantization": {"pack_method": "reorder"}}, "quantization.pack_method"),
        ({"config_groups": {"g": {"hadamard": 32}}}, "config_groups.g.hadamard"),
        ({"config_groups": {"g": {"weights": {"ebits": 3}}}}, "g.weights.ebits"),
        ({"config_groups": {"g": {"input_activations": {"rotate": 1}}}}, "activations.rotate"),
        ({"config_groups": {"g": {"weights": {"type": "int"}}}}, "type = 'int'"),
        ({"config_groups": {"g": {"weights": {"actorder": "group"}}}}, "actorder = 'group'"),
        ({"config_groups": {"g": {"weights": {"symmetric": False}}}}, "symmetric = False"),
        ({"quantized_layers": {"fc": {"swap_weight_nibbles": True}}}, "fc.swap_weight_nibbles"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo = 'NVFP4_AWQ'"),
        ({"data_type": "int"}, "data_type = 'int'"),
        ({"fmt": "e3m4"}, "fmt = 'e3m4'"),
        ({"scale_fmt": "reciprocal"}, "scale_fmt = 'reciprocal'"),
        ({"swap_weight_nibbles": "false"}, "swap_weight_nibbles = 'false'"),
        ({"checkpoint_weight_scale_layout": "tiled"}, "checkpoint_weight_scale_layout = 'tiled'"),
        ({"quant_method": "quark"}, "quantized by 'quark'"),
    ],
)
def test_anything_else_is_refused_by_name(settings, message, saved):
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(saved(FP8, {"quant_method": "fp8", **settings}))


@pytest.mark.parametrize(("swap", "expected"), [(False, [6, 1]), (True, [1, 6])])
def test_swapped_nibbles(swap, expected, saved, tmp_path):
    fp8 = {name.replace("fc", "other"): x for name, x in FP8.items()}
    source = saved({**NVFP4, **fp8}, {**MODELOPT, "swap_weight_nibbles": swap})
    convert(source, tmp_path / "out", "nvfp4")
    for each in (source, tmp_path / "out"):
        np.testing.assert_allclose(Checkpoint(each)["fc.weight"][0, :2], expected, 1e-6)
        np.testing.assert_allclose(Checkpoint(each)["other.weight"], 2, 1e-6)


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("shape", [(256, 8), (200, 6)])
def test_swizzled_scales_of_several_tiles(shape, tmp_path):
    codes, scales = octets(shape[0], shape[1] * 8), abs(normal(*shape, dtype=E4M3))
    tensors = {"weight": codes, "weight_scale": swizzled(scales), "weight_scale_2": ONE}
    config = {"quantization_config": {**MODELOPT, "checkpoint_weight_scale_layout": "swizzled"}}
    expected = fp4(codes) * spread(scales, 1, 16, fp4(codes).shape)
    assert_same(Checkpoint(save_model(tmp_path, tensors, config))["weight"], np.float32(expected))


@pytest.mark.whole
def test_the_swizzle_is_torchaos():
    torch = pytest.importorskip("torch")
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    scales = octets(200, 6)
    assert swizzled(scales).tobytes() == utils.to_blocked(torch.tensor(scales)).numpy().tobytes()


@pytest.mark.parametrize(
    ("layout", "key", "value"),
    [
        *((name, "swap_weight_nibbles", True) for name in ("nvfp4", "mxfp4", "gpt-oss")),
        *(
            (name, "checkpoint_weight_scale_layout", "swizzled")
            for name in ("nvfp4", "mxfp8", "modelopt")  # Its scales are not whole tiles.
        ),
    ],
)
def test_an_option_is_refused_where_it_cannot_be_followed(layout, key, value, tmp_path):
    config = {"quantization_config": {key: value}}
    with pytest.raises(CheckpointError, match=key):
        Checkpoint(save_model(tmp_path, in_layer(LAYOUTS[layout][0]), config))


def test_configs_that_disagree_or_may_be_another_models(tmp_path):
    config = {"quantization_config": {**MODELOPT, "swap_weight_nibbles": True}}
    folder = save_model(tmp_path, NVFP4, config)
    with pytest.raises(CheckpointError, match=r"beside .* swap_weight_nibbles: name the folder"):
        Checkpoint(save(folder / "transformer.safetensors", NVFP4))
    (folder / "hf_quant_config.json").write_text('{"quantization": {"swap_weight_nibbles": false}}')
    with pytest.raises(CheckpointError, match="disagree on swap_weight_nibbles"):
        Checkpoint(folder)


def test_stale_metadata_does_not_keep_a_result_from_opening(model, tmp_path):
    stale = {"quantization_config": json.dumps({"quant_method": "quanto"})}
    convert(model, tmp_path / "out", "fp8")
    config = json.loads((tmp_path / "out/config.json").read_text())
    for tensors, settings in ((FP8, config), ({"fc.weight": normal(2, 2)}, {})):
        folder = save_model(tmp_path / "old", tensors, settings)
        save(folder / "model.safetensors", tensors, stale)
        assert list(Checkpoint(folder)) == ["fc.weight"]


def test_an_unknown_key_of_comfyui_is_refused(tmp_path):
    marker = np.frombuffer(b'{"format": "float8_e4m3fn", "convrot": true}', np.uint8)
    with pytest.raises(CheckpointError, match="convrot"):
        Checkpoint(save(tmp_path / "a.safetensors", {**FP8, "fc.comfy_quant": marker}))


@pytest.mark.parametrize("place", ["config", "metadata", "index", "sglang"])
def test_an_option_counts_outside_a_quantization_config(place, tmp_path):
    swap = {"swap_weight_nibbles": True}
    source = save_model(tmp_path / "source", NVFP4, swap if place == "config" else {})
    metadata = {
        "metadata": {"swap_weight_nibbles": "True"},
        "sglang": {"_quantization_metadata": json.dumps({**MODELOPT, **swap})},
    }
    save(source / "model.safetensors", NVFP4, metadata.get(place))
    if place == "index":
        (source / "model.safetensors").rename(source / "a.safetensors")
        index = {"metadata": swap, "weight_map": dict.fromkeys(NVFP4, "a.safetensors")}
        (source / "model.safetensors.index.json").write_text(json.dumps(index))
    convert(source, tmp_path / "out", "nvfp4")
    for each in (source, tmp_path / "out"):
        np.testing.assert_allclose(Checkpoint(each)["fc.weight"][0, :2], [1, 6], 1e-6)
    assert not any(b"nibbles" in path.read_bytes() for path in (tmp_path / "out").iterdir())


def test_a_dequantized_model_may_keep_its_integer_config(tmp_path):
    groups = {"g": {"weights": {"type": "int", "num_bits": 4}}}
    stale = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config = {"quantization_config": {**stale, "config_groups": groups}}
    source = save_model(tmp_path, {"fc.weight": normal(2, 2)}, config)
    assert_same(Checkpoint(source)["fc.weight"], normal(2, 2))


def test_pruned_experts_are_read_and_their_numbers_never_lost(tmp_path):
    pruned = {"moe_sparsity_config": {"method": "prune", "num_experts": [None, 3]}}
    source = save_model(tmp_path / "source", FP8, {"quantization_config": pruned})
    assert (Checkpoint(source)["fc.weight"] == 2).all()
    with pytest.raises(CheckpointError, match="moe_sparsity_config"):
        convert(source, tmp_path / "out", "bf16")


def test_a_models_own_key_may_be_called_quantization(tmp_path):
    config = {"quantization": "fsq", "label2id": {"quantization": 0}}
    convert(save_model(tmp_path / "source", FP8, config), tmp_path / "out", "bf16")
    assert json.loads((tmp_path / "out/config.json").read_text()).items() >= config.items()
