"""The compressed-tensors layout: its tensors, its config, and what its loader can't take.

In mxfp4, fc.weight of [64, 128] becomes fc.weight_packed, [64, 64] bytes of two codes each, and
fc.weight_scale, [64, 4] with a byte for each 32 elements. config.json then tells a loader to expect
that of every linear layer but those that it lists under "ignore".
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from lowbit.checkpoints import _configs, _selection
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import some
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._layouts import split
from lowbit.checkpoints._safetensors import Entry
from lowbit.checkpoints._weights import Weight
from lowbit.overflow._text import counted
from lowbit.quantization import Scheme
from lowbit.quantization._plan import codes_shape, scales_shape

_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
FORMATS: dict[str, tuple[str, JsonObject]] = {
    "fp8": ("float-quantized", {"strategy": "tensor"}),
    "fp8_row": ("float-quantized", {"strategy": "channel"}),
    "fp8_block": ("float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
    "mxfp8": ("mxfp8-quantized", _MX),
    "mxfp6": ("mxfp6-pack-quantized", _MX),
    "mxfp4": ("mxfp4-pack-quantized", _MX),
    "nvfp4": ("nvfp4-pack-quantized", _NV),
}
_SCALE_DTYPES = {"fp32": "float32", "e8m0": "uint8", "e4m3": "float8_e4m3fn"}

# The tests load a model of each of these types in transformers.
TESTED_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi", "phi3"),
    *("olmo2", "granite", "smollm3", "cohere", "starcoder2", "stablelm", "opt", "gpt_neox"),
    *("gptj", "falcon", "bloom", "gpt_bigcode", "gpt2", "mamba", "mixtral", "qwen2_moe"),
    *("qwen3_moe", "olmoe", "bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "t5", "bart"),
)
_EXPERT = re.compile(r"\bexperts\.\d")
# transformers stacks a layer's experts by code of its own, which gets these schemes wrong.
_NOT_FOR_EXPERTS = {
    "fp8_block": "it fails on their blocks",
    "mxfp8": "it fails on their blocks",
    "nvfp4": "it drops their global scales, and computes wrong results with no error",
}
_CONV1D_TYPES = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp")


def entries(weight: Weight, scheme: Scheme) -> list[Entry]:
    """The codes, the scales and any global scale."""
    name, shape = weight.name, weight.shape
    codes = Entry(f"{name}_packed", "uint8", codes_shape(scheme, shape))
    grid = scales_shape(scheme, shape) or (1,)
    return [
        Entry(name, "float8_e4m3fn", shape) if scheme.element.bits == 8 else codes,
        Entry(f"{name}_scale", _SCALE_DTYPES[scheme.scale.name], grid),
        *([Entry(f"{name}_global_scale", "float32", (1,))] if scheme.global_scale else []),
    ]


def quantization_config(model: Model, scheme: Scheme, chosen: Sequence[Weight]) -> JsonObject:
    """It targets every linear layer that is not ignored, so each that is left alone must be."""
    layout, arguments = FORMATS[scheme.name]
    layers = [_layer(weight) for weight in chosen]
    ends = {end for layer in layers for end in _ends(layer)}
    names = {weight.name for weight in chosen}
    others = [_layer(each) for each in model.weights if _is_layer(each) and each.name not in names]
    ignore = sorted({*others, "lm_head"}.difference(layers))
    # A loader may add to the start of a name or drop from it, so each also goes by its shortest
    # end that no quantized layer shares.
    short = {next((end for end in _ends(layer) if end not in ends), None) for layer in others}
    short |= {head for head in _selection.HEADS if head not in ends}
    ignore += sorted(_ending_in(end) for end in short if end)
    special = [_layer(each) for each in chosen if _selection.named_role(each.name) == "embedding"]
    targets = ["Linear", *(["Conv1D"] if _has_conv1d(model) else [])]
    targets += sorted({_ending_in(_ends(layer)[0]) for layer in special})
    bits = scheme.element.bits
    weights = {"num_bits": bits, "type": "float", "symmetric": True, "dynamic": False}
    group = {
        "targets": targets,
        "weights": {**weights, **arguments},
        "input_activations": None,
        "output_activations": None,
        "format": layout,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
        # For transformers, which otherwise dequantizes at the first call: that rounds the scales to
        # the model's dtype, fails on packed weights unless that is bfloat16, and misses Conv1D.
        "dequantize": True,
    }


def _is_layer(weight: Weight) -> bool:
    return len(weight.shape) == 2 and split(weight.name)[1] == "weight"


def _layer(weight: Weight) -> str:
    return weight.name.removesuffix(".weight")


def _ends(layer: str) -> list[str]:
    """Those of a.0.b.c are c, b.c and a.0.b.c: an end that starts with a number says no more."""
    parts = layer.rsplit(".", 32)
    starts = [start for start, part in enumerate(parts) if start == 0 or not part.isdigit()]
    return [".".join(parts[start:]) for start in reversed(starts)]


def _ending_in(end: str) -> str:
    return rf"re:(.*\.)?{re.escape(end)}$"


def _has_conv1d(model: Model) -> bool:
    return any(kind in _CONV1D_TYPES for kind in _configs.model_types(model.config))


def loading_notes(
    model: Model, scheme: Scheme, chosen: Sequence[Weight], has_config: bool
) -> list[str]:
    """What stands between the result and transformers."""
    cannot, then = "transformers can't load the result", "lowbit can read it, and convert it back"
    kinds = _configs.model_types(model.config)
    if not has_config or not kinds:
        return [f"{cannot}, which has no config.json with a model_type; {then}"]
    if scheme.name in _NOT_FOR_EXPERTS and any(_EXPERT.search(each.name) for each in chosen):
        usable = ", ".join(name for name in FORMATS if name not in _NOT_FOR_EXPERTS)
        return [
            f"transformers can't load this model's experts in {scheme}: "
            f"{_NOT_FOR_EXPERTS[scheme.name]}; for transformers, choose one of {usable}"
        ]
    if odd := [weight.name for weight in chosen if not _is_layer(weight)]:
        return [
            f"{cannot}: compressed-tensors takes only the weights of linear layers and embeddings, "
            f"and not {counted(len(odd), 'tensor')} here ({some(odd)}); {then}"
        ]
    if _has_conv1d(model):
        return [
            f"the Conv1D layers of {kinds[0]} load correctly only in a transformers that heeds the "
            "config's dequantize option, as 5.27 does: any other drops their scales, and reports "
            "unexpected weights"
        ]
    if kinds[0] not in TESTED_TYPES:
        return [
            f"transformers is not known to load a quantized {kinds[0]} model correctly: check that "
            "it reports no missing or unexpected weights, and compare its outputs"
        ]
    return []
