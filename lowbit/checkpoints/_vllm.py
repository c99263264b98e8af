"""What vLLM needs of a model in the compressed-tensors layout, by its source in 0.30 and 0.36.

vLLM joins q_proj, k_proj and v_proj into one qkv_proj, and all of a layer's experts into one
module. So the parts must be quantized alike, and the config must fit the joined names too.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from lowbit.checkpoints import _compressed, _configs, _selection
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._compressed import EXPERT
from lowbit.checkpoints._errors import some
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._fused import fused_groups
from lowbit.checkpoints._layouts import split
from lowbit.checkpoints._weights import Weight
from lowbit.quantization import Scheme

# Their layers have the names that the rules here and in _fused.py go by.
KNOWN_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "olmo2"),
    *("granite", "smollm3", "cohere", "starcoder2", "stablelm", "mixtral", "qwen2_moe"),
    *("qwen3_moe", "olmoe", "deepseek_v2", "deepseek_v3", "opt", "cohere2", "glm4", "glm4_moe"),
    *("exaone4", "nemotron", "apertus", "solar", "minimax_m2", "phimoe"),
)
_UNKNOWN_TO_IT = ("t5", "mt5", "bart", "distilbert", "mpnet")
_JOINED = {"q_proj": "qkv_proj", "gate_proj": "gate_up_proj", "w1": "gate_up_proj"}
_SIDE = 128
_EXPERTS = re.compile(r"(.*?\.)?experts\.")


def obstacle(model: Model, scheme: Scheme | None, chosen: Sequence[Weight]) -> str | None:
    """Why vLLM would fail on the result, or compute something else, and what to do."""
    kinds = _configs.model_types(model.config)
    if kinds[0] in _UNKNOWN_TO_IT:
        return f"it has no {kinds[0]} model: choose another engine"
    if scheme is None:
        return None
    if scheme.name == "mxfp6":
        return "not all its versions have mxfp6 (0.30 doesn't): choose mxfp8, mxfp4 or nvfp4"
    if _compressed.has_conv1d(model):
        return f"it transposes {kinds[0]}'s Conv1D weights without their scales: choose a dtype"
    if kinds[0] not in KNOWN_TYPES:
        return (
            f"it is not known to load a quantized {kinds[0]} model, in which it may join other "
            "layers, or need some wide: leave --engine out to write the same tensors unchecked"
        )
    odd = [each for each in chosen if not _compressed.is_layer(each)]
    if odd := odd or [each for each in chosen if _selection.named_role(each.name)]:
        return (
            f"it takes {scheme} for ordinary linear layers, and not for "
            f"{some([each.name for each in odd])}: leave those alone with --skip"
        )
    if scheme.name == "fp8" and any(EXPERT.search(each.name) for each in chosen):
        return "its experts with one scale each need calibrated activations: choose fp8_row"
    layers = (each.name for each in model.weights if _compressed.is_layer(each))
    groups = [*_compressed.experts_by_layer(model), *fused_groups(layers, surely=True)]
    if problem := _compressed.partly_quantized(groups, chosen):
        return problem
    if scheme.name == "fp8_block" and (ragged := _ragged_parts(model, chosen)):
        return (
            f"the parts of a joined layer must be whole blocks of {_SIDE} rows, and those of "
            f"{some(ragged)} are not: choose fp8_row"
        )
    return None


def _ragged_parts(model: Model, chosen: Sequence[Weight]) -> list[str]:
    rows = {weight.name: weight.shape[0] for weight in chosen}
    joined = [name for group in fused_groups(rows, surely=True) if len(group) > 1 for name in group]
    parts = {
        name: rows[name]
        for name in joined
        # An expert's last layer is only stacked, and a part that always comes last may be ragged.
        if _leaf(name) not in ("down_proj", "w2", "kv_a_proj_with_mqa")
    }
    # Some models store the layers joined already.
    heads, kv_heads = (model.config.get(f"num_{kind}_heads") for kind in ("attention", "key_value"))
    for name, count in rows.items():
        if _leaf(name) == "gate_up_proj":
            parts[name] = count // 2
        elif _leaf(name) in ("qkv_proj", "query_key_value", "c_attn", "qkv"):
            parts[name] = count // 3
            if isinstance(heads, int) and isinstance(kv_heads, int) and min(heads, kv_heads) > 0:
                parts[name] = count * kv_heads // (heads + 2 * kv_heads)
    return [name for name, count in parts.items() if count % _SIDE]


def _leaf(name: str) -> str:
    return split(name.removesuffix(".weight"))[1]


def quantization_config(model: Model, scheme: Scheme, chosen: Sequence[Weight]) -> JsonObject:
    joined = [
        split(each.name.removesuffix(".weight"))[0] + _JOINED[_leaf(each.name)]
        for each in chosen
        if _leaf(each.name) in _JOINED
    ]
    return _compressed.quantization_config(
        model, scheme, chosen, _activations(scheme, chosen), joined, _wide_experts(model, chosen)
    )


def _activations(scheme: Scheme, chosen: Sequence[Weight]) -> JsonObject | None:
    """Its FP8 kernels for blocks and for experts take FP8 inputs, which it scales as it runs."""
    dynamic = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
    if scheme.name == "fp8_block":
        return {**dynamic, "strategy": "group", "group_size": _SIDE}
    if scheme.name == "fp8_row" and any(EXPERT.search(each.name) for each in chosen):
        return {**dynamic, "strategy": "token"}
    return None


def _wide_experts(model: Model, chosen: Sequence[Weight]) -> list[str]:
    """It looks experts up by names of its own, so these patterns go by the layer's number."""

    def homes(weights: Sequence[Weight]) -> set[str]:
        return {match[1] or "" for each in weights if (match := _EXPERTS.match(each.name))}

    def pattern(home: str) -> str:
        """Where the number would take in quantized experts too, it is the whole name."""
        numbers = re.findall(r"\.(\d+)\.", home)
        is_enough = numbers and not any(f".{numbers[-1]}." in each for each in quantized)
        start = rf".*\.{numbers[-1]}\.(.*\.)?" if is_enough else re.escape(home)
        return rf"re:{start}experts(\..*)?$"

    quantized = homes(chosen)
    return sorted({pattern(home) for home in homes(model.weights) - quantized})
