"""The compressed-tensors layout: its tensors, its config, and what its loader can't take.

In mxfp4, fc.weight of [64, 128] becomes fc.weight_packed, [64, 64] bytes of two codes each, and
fc.weight_scale, [64, 4] with a byte for each 32 elements. config.json then tells a loader to expect
that of every linear layer but those that it lists under "ignore".
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from lowbit.checkpoints import _configs, _selection
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import some
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._fused import fused_groups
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
EXPERT = re.compile(r"\bexperts\.\d")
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


def quantization_config(
    model: Model,
    scheme: Scheme,
    chosen: Sequence[Weight],
    activations: JsonObject | None = None,
    aliases: Sequence[str] = (),
    ignored: Sequence[str] = (),
) -> JsonObject:
    """It targets every linear layer that is not ignored, so each that is left alone must be.

    Args:
        aliases: An engine's own names for quantized layers.
        ignored: Patterns for its own names for the others.
    """
    layout, arguments = FORMATS[scheme.name]
    layers = [_layer(weight) for weight in chosen]
    ends = {end for layer in (*layers, *aliases) for end in _ends(layer)}
    names = {weight.name for weight in chosen}
    others = [_layer(each) for each in model.weights if is_layer(each) and each.name not in names]
    ignore = sorted({*others, "lm_head"}.difference(layers))
    # A loader may add to the start of a name or drop from it, so each also goes by its shortest
    # end that no quantized layer shares.
    short = {next((end for end in _ends(layer) if end not in ends), None) for layer in others}
    short |= {head for head in _selection.HEADS if head not in ends}
    ignore += sorted(_ending_in(end) for end in short if end)
    special = [_layer(each) for each in chosen if _selection.named_role(each.name) == "embedding"]
    targets = ["Linear", *(["Conv1D"] if has_conv1d(model) else [])]
    targets += sorted({_ending_in(_ends(layer)[0]) for layer in special})
    bits = scheme.element.bits
    weights = {"num_bits": bits, "type": "float", "symmetric": True, "dynamic": False}
    group = {
        "targets": targets,
        "weights": {**weights, **arguments},
        "input_activations": activations,
        "output_activations": None,
        "format": layout,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": [*ignore, *ignored],
        # For transformers, which otherwise dequantizes at the first call: that rounds the scales to
        # the model's dtype, fails on packed weights unless that is bfloat16, and misses Conv1D.
        "dequantize": True,
    }


def is_layer(weight: Weight) -> bool:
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


def has_conv1d(model: Model) -> bool:
    return any(kind in _CONV1D_TYPES for kind in _configs.model_types(model.config))


def experts_by_layer(model: Model) -> list[list[str]]:
    experts: dict[str, list[str]] = {}
    for weight in filter(is_layer, model.weights):
        if match := EXPERT.search(weight.name):
            experts.setdefault(weight.name[: match.start()], []).append(weight.name)
    return list(experts.values())


def partly_quantized(groups: Iterable[Sequence[str]], chosen: Sequence[Weight]) -> str | None:
    """An engine that joins a group of layers into one has one scheme for them all."""
    names = {weight.name for weight in chosen}
    for group in groups:
        wide = [name for name in group if name not in names]
        if 0 < len(wide) < len(group):
            return (
                f"it joins {some(wide)}, which would stay wide, with "
                f"{some([name for name in group if name in names])}: leave them all alone with "
                "--skip, or quantize them all"
            )
    return None


def obstacle(model: Model, scheme: Scheme | None, chosen: Sequence[Weight]) -> str | None:
    """Why transformers may not load the result of a model that has a type, as a whole sentence."""
    if scheme is None:
        return None
    kind = _configs.model_types(model.config)[0]
    if scheme.name in _NOT_FOR_EXPERTS and any(EXPERT.search(each.name) for each in chosen):
        usable = ", ".join(name for name in FORMATS if name not in _NOT_FOR_EXPERTS)
        return (
            f"transformers can't load this model's experts in {scheme}: "
            f"{_NOT_FOR_EXPERTS[scheme.name]}; for transformers, choose one of {usable}"
        )
    if odd := [weight.name for weight in chosen if not is_layer(weight)]:
        return (
            "transformers can't load the result: compressed-tensors takes only the weights of "
            f"linear layers and embeddings, and not {counted(len(odd), 'tensor')} here "
            f"({some(odd)}); lowbit can read it, and convert it back"
        )
    stacks = (group for names in experts_by_layer(model) for group in fused_groups(names))
    if problem := partly_quantized(stacks, chosen):
        return f"transformers can't load the result: {problem}"
    if kind not in TESTED_TYPES:
        return (
            f"transformers is not known to load a quantized {kind} model correctly: check that "
            "it reports no missing or unexpected weights, and compare its outputs"
        )
    return None


def doubts(model: Model, scheme: Scheme | None) -> list[str]:
    if scheme is None or not has_conv1d(model):
        return []
    return [
        f"the Conv1D layers of {_configs.model_types(model.config)[0]} load correctly only in a "
        "transformers that heeds the config's dequantize option, as 5.27 does: any other drops "
        "their scales, and reports unexpected weights"
    ]
