"""The keys of a quantization config that lowbit understands. It refuses any other.

A config is the only place that says how some files differ: with "swap_weight_nibbles": true, the
same tensors hold other values. So a key is passed over only if it is known to change no weight.

Each key maps to `ANY`, to the values that it may have, or to the keys of the object that it holds.
"*" stands for a name that the file chooses. A key whose value is null or empty says nothing.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Union

from lowbit.checkpoints._errors import CheckpointError, brief
from lowbit.checkpoints._files import JsonObject

Rule = Union[None, tuple[object, ...], Mapping[str, "Rule"]]
ANY = None

METHODS = (
    *("compressed-tensors", "fp8", "mxfp8", "fbgemm_fp8", "mxfp4"),
    *("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed"),
)
# These change how bytes are read. With this value, each is for the layouts that name it.
SWAPPED, TILED = "swap_weight_nibbles", "checkpoint_weight_scale_layout"
OPTIONS: dict[str, object] = {SWAPPED: True, TILED: "swizzled"}
PRUNED = "moe_sparsity_config"  # It has each layer's number of experts, where some were removed.
# A config may hold its settings one level down, under one of these.
WRAPPERS = ("quantization", "quantization_config")

_FP8 = (
    *("fp8", "e4m3", "e4m3fn", "e4m3fnuz", "e5m2", "fp8_e4m3", "fp8_e4m3fn", "fp8_e5m2"),
    *("float8_e4m3", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
)
_FORMATS = (
    *("dense", "fakequant", "float-quantized", "naive-quantized", "mixed-precision"),
    *("mxfp8-quantized", "mxfp6-pack-quantized", "mxfp4-pack-quantized", "nvfp4-pack-quantized"),
    *_FP8,
)
_ALGORITHMS = (
    *("fp8", "fp8_per_channel_per_token", "fp8_pb", "fp8_pb_wo", "fp8_block_scales", "mxfp8"),
    *("fp4", "nvfp4", "w4a16_nvfp4", "w4a8_nvfp4_fp8", "mixed_precision"),
    *("mxfp4", "w4a16_mxfp4", "w4a8_mxfp4_fp8", "w4a8_mxfp4_mxfp8"),
)


def _any(*keys: str) -> dict[str, Rule]:
    return dict.fromkeys(keys, ANY)


# The tensors show which layers are quantized, and dynamic activations leave nothing in a file.
WIDE_LAYERS = (
    *("ignore", "ignored_layers", "ignored_modules", "exclude", "exclude_modules"),
    "modules_to_not_convert",
)
_WHICH_LAYERS = _any(*WIDE_LAYERS, "targets", "modules_to_convert", "packed_modules_mapping")
_ACTIVATIONS = _any(
    *("activation_scheme", "activation_scale_ub", "act_per_tensor", "weight_only"),
    "with_input_scale",
    *("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_dtype", "kv_cache_quantized_layers"),
    *("kv_cache_schema_version", "kv_cache_deployment_supported"),
    *("total_num_heads", "total_num_kv_heads"),
)
_FOR_A_LOADER = _any(
    *("dequantize", "run_compressed", "use_optimized_inference", "quantization_status"),
    *(f"is_checkpoint_{kind}_serialized" for kind in ("fp8", "mxfp8", "mxfp4", "nvfp4")),
)
_REMARKS = _any(
    *("version", "producer", "quant_library", "global_compression_ratio", "transformers_version"),
    *("comment", "_comment", "description", "note", "notes", "provider", "autoround_version"),
)
_MODELOPT: dict[str, Rule] = {
    "quant_algo": _ALGORITHMS,
    "group_size": ANY,
    **dict.fromkeys(["has_zero_point", "pre_quant_scale"], (False,)),
}
# auto-round adds its own name for the scheme, and how it tuned the rounding.
_AUTO_ROUND_SCHEME: dict[str, Rule] = {
    "bits": (4, 6, 8, 16),
    "data_type": (*_FP8, "fp", "float", "fp8_sym", "mx_fp", "mx_fp_rceil", "nv_fp"),
    "sym": (True,),
    **_any("group_size", "act_bits", "act_data_type", "act_group_size", "act_sym", "act_dynamic"),
}
_AUTO_ROUND: dict[str, Rule] = {
    **_AUTO_ROUND_SCHEME,
    "extra_config": {"*": _AUTO_ROUND_SCHEME},
    "packing_format": ("fp8", "auto_round:fp8", "auto_round:fp8_static"),
    **_any("iters", "lr", "minmax_lr", "nsamples", "seqlen", "batch_size", "amp", "scale_dtype"),
    **_any("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input"),
    **_any("gradient_accumulate_steps", "low_gpu_mem_usage", "block_name_to_quantize"),
    **_any("static_attention_dtype", "static_kv_dtype"),
}
_WEIGHTS: dict[str, Rule] = {
    "type": ("float",),
    "num_bits": (4, 6, 8, 16),
    "symmetric": (True,),
    "strategy": ("tensor", "channel", "group", "block", "tensor_group"),
    "actorder": (False, "weight", "static"),  # With any other, the columns are in another order.
    **_any("group_size", "block_structure", "dynamic", "scale_dtype", "zp_dtype"),
    **_any("observer", "observer_kwargs"),
}
_GROUP: dict[str, Rule] = {
    "weights": _WEIGHTS,
    "input_activations": _any(*_WEIGHTS),
    "output_activations": _any(*_WEIGHTS),
    "format": _FORMATS,
    **_MODELOPT,
    **_WHICH_LAYERS,
}
# Tools mix each other's keys, so all of these go with any quant_method.
_SETTINGS: dict[str, Rule] = {
    "quant_method": METHODS,
    # compressed-tensors. Transforms and sparse formats are refused before these are checked.
    "format": _FORMATS,
    "config_groups": {"*": _GROUP},
    "sparsity_config": _any(
        *("format", "targets", "ignore", "global_sparsity", "sparsity_structure"),
        "registry_requires_subclass",
    ),
    PRUNED: {"method": ("prune",), "num_experts": ANY},
    # DeepSeek, and those who follow it.
    "fmt": _FP8,
    "scale_fmt": ("float", "float32", "fp32", "e8m0", "ue8m0"),
    **dict.fromkeys(["store_dtype", "expert_dtype"], (*_FP8, "fp4", "mxfp4", "nvfp4", "bf16")),
    "routed_experts_quant_method": METHODS,
    **_any("weight_block_size", "mxfp4_block_size", "weight_per_tensor", "use_mxfp8", "tp_size"),
    # ModelOpt, and SGLang's additions to it.
    **_MODELOPT,
    **dict.fromkeys(["quant_type", "moe_quant_algo"], _ALGORITHMS),
    "moe_quant_format": _FORMATS,
    "quantized_layers": {"*": _MODELOPT},
    SWAPPED: (False, True),
    TILED: ("linear", "swizzled"),
    "checkpoint_uses_packed_qkv": (False,),
    **_AUTO_ROUND,
    **_WHICH_LAYERS,
    **_ACTIVATIONS,
    **_FOR_A_LOADER,
    **_REMARKS,
}
_CONFIG: dict[str, Rule] = {**_SETTINGS, **dict.fromkeys(WRAPPERS, _SETTINGS)}
COMFY_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_COMFY_LAYER: dict[str, Rule] = {
    **_any("format", "full_precision_matrix_mult", "orig_dtype", "orig_shape"),
    "convrot": (False,),
}


def check_comfy(layer: JsonObject, what: str) -> None:
    _check(layer, _COMFY_LAYER, what, "", has_codes=True)


def check(config: JsonObject, what: str, has_codes: bool) -> None:
    """Known keys describe codes, so in a model that was dequantized they may have any value."""
    _check(config, _CONFIG, what, "", has_codes)


def plain(value: object) -> object:
    """Tools differ in the case of a name."""
    return value.lower() if isinstance(value, str) else value


def _check(
    section: JsonObject, rules: Mapping[str, Rule], what: str, path: str, has_codes: bool
) -> None:
    for key, value in section.items():
        if value in (None, {}, []):
            continue
        if key not in rules and "*" not in rules:
            raise CheckpointError(
                f"{what} has {path}{key} ({brief(value)}), which lowbit doesn't know, and which "
                "may change what the weights mean: if it doesn't, remove it from a copy"
            )
        rule = rules[key if key in rules else "*"]
        if isinstance(rule, tuple):
            if has_codes and plain(value) not in rule:
                raise CheckpointError(
                    f"{what} has {path}{key} = {brief(value)}, and lowbit reads only "
                    f"{', '.join(map(repr, rule))}: convert the unquantized model"
                )
        elif rule is not ANY and isinstance(value, dict):
            _check(value, rule, what, f"{path}{key}.", has_codes)
        # A group may be the name of a preset, with a list of layers.
        elif rule is not ANY and not (rule is _GROUP and isinstance(value, list)):
            raise CheckpointError(f"in {what}, {path}{key} must be an object, got {brief(value)}")
