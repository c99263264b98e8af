"""Tells from names, dtypes and shapes which stored tensors make up each weight.

Nothing is guessed: a tensor that looks like part of a quantized weight is understood, or an error.

Given fc.weight (FP8), fc.weight_scale and fc.bias, all three start out *free*. The FP8 codes
*claim* the scale that is named after them, and the two are one weight. fc.bias stays free, and is a
weight by itself. Had fc.qzeros stayed free too, it would be a *stray*, and the file refused.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from lowbit._conversion import FLOAT_DTYPES
from lowbit.checkpoints import _layouts
from lowbit.checkpoints._declared import COMFY_MARKER, Declared
from lowbit.checkpoints._errors import CheckpointError
from lowbit.checkpoints._layouts import split
from lowbit.checkpoints._safetensors import Entry, Stored
from lowbit.checkpoints._weights import Weight

_FOR_ACTIVATIONS = re.compile(
    r"(input|output|activation|act|q|k|v|kv|prob)_(global_)?(scale|zero_point)|scale_input"
    r"|input_scale_ub|(gate_up|gate|up|down)_proj_(input|activation)_(global_)?scale"
)
_FOR_QUANTIZING = re.compile(
    r"scal(?!ar)|zero_?point|qzeros|a(bs)?max|g_idx|codebook|quant|^SCB$|^weight_"
    r"|smooth|hadamard",
    re.I,
)
_FOR_CODES = re.compile(r"weight|packed|blocks|codes|kernel|(?<![a-z])[qw](?![a-z])", re.I)
_FOR_A_WEIGHT = re.compile(r"weight_(global_)?(scale|zero_point|packed)|^scale_weight$|^qweight$")
_ANY_SCALE = re.compile(r"(?<![a-z])scal(es?|ing)(?![a-z])", re.I)
_NORM = re.compile(r"norm|(?<![a-z])ln", re.I)  # Flux and others call a norm's weight its scale.
_ORDINARY = re.compile(r"logit_scale|layer_scale|scale_shift_table")
# All else that the module of a quantized weight may hold. tid2eid is a router's table.
_BESIDE_A_WEIGHT = re.compile(r"(\w*_)?bias(_\w*)?|_extra_state|tid2eid")
_DUMMY = re.compile(r"(.*weight)_scale(?:_inv|_2)?|(.*\.|)scale_weight", re.DOTALL)


def find_weights(
    tensors: Mapping[str, Stored], declared: Declared, is_partial: bool
) -> tuple[list[Weight], list[str]]:
    """The weights in stored order, and the names of the scales that are for activations."""
    free = dict(tensors)
    scaled = {}
    for stored in tensors.values():
        if stored.name in free and (weight := _layouts.claim(stored, free, declared)):
            _claim_redundant(weight, free)
            scaled[stored.name] = weight
    for weight in scaled.values():
        if weight.name != weight.stored.name and weight.name in tensors:
            raise CheckpointError(f"both {weight.name} and {weight.stored.name} hold one weight")

    layers = {split(name)[0] for name in (*scaled, *_claim_dummies(free, declared))}
    for_activations = _activation_scales(free, tensors, layers, declared)
    markers = [name for name in free if split(name)[1] in ("scaled_fp8", COMFY_MARKER)]
    for name in (*for_activations, *markers):
        del free[name]
    strays = _strays(list(free.values()), tensors.values())
    if not declared.is_own:  # What lowbit leaves beside a weight is the model's own.
        strays += _unknown_companions(free.values(), scaled.values())
    if strays:
        raise CheckpointError(
            f"{strays[0]} looks like a scale or another part of a quantized weight, in no layout "
            "that lowbit reads, or the rest of that weight is missing"
        )
    for stored in free.values():
        _check_unscaled(stored, declared, is_partial)
    kept = [each for name, each in tensors.items() if name in scaled or name in free]
    weights = [scaled.get(each.name) or Weight(each.name, each) for each in kept]
    if len({weight.name for weight in weights}) < len(weights):
        raise CheckpointError("a weight is stored twice, in two layouts")
    return weights, for_activations


def _claim_redundant(weight: Weight, free: dict[str, Stored]) -> None:
    """compressed-tensors has at times written a symmetric weight's zero point, and its shape."""
    zeros, shape = free.get(f"{weight.name}_zero_point"), free.get(f"{weight.name}_shape")
    if zeros is not None and not zeros.read_bytes(0, zeros.nbytes).any():
        del free[zeros.name]
    is_shape = shape is not None and shape.dtype in ("int32", "int64") and shape.shape == (2,)
    if shape is not None and is_shape and tuple(shape.read().tolist()) == weight.shape:
        del free[shape.name]


def _claim_dummies(free: dict[str, Stored], declared: Declared) -> list[str]:
    """Some tools give a scale to a layer that they leave wide. Gives those weights' names."""
    weights = []
    for match in filter(None, map(_DUMMY.fullmatch, list(free))):
        name = match[1] or f"{match[2]}weight"
        # Stacked experts are a parameter such as down_proj, with a down_proj_weight_scale.
        name = name if name in free else name.removesuffix("_weight")
        scale, weight = free[match[0]], free.get(name)
        if weight is None or weight.dtype not in FLOAT_DTYPES:
            continue
        if not _is_idle(scale, split(weight.name)[0][:-1] in declared.wide_layers):
            raise CheckpointError(
                f"{weight} is not quantized, and {scale.name} is not 1, which is no layout that "
                "lowbit reads: tools differ on whether it applies. If it doesn't, remove it"
            )
        del free[scale.name]
        _claim_redundant(Weight(weight.name, weight), free)
        weights.append(weight.name)
    return weights


def _is_idle(scale: Stored, is_layer_ignored: bool) -> bool:
    """Whether it is 1, or a number in a layer that the config tells loaders not to scale."""
    if scale.dtype != "uint8" and (scale.fmt is None or scale.fmt.bits < 8):
        return False
    values, one = scale.read(), 127 if scale.dtype == "uint8" else 1
    return bool((np.isfinite(values) if is_layer_ignored else values == one).all())


def _activation_scales(
    free: Mapping[str, Stored],
    tensors: Mapping[str, Stored],
    layers: Collection[str],
    declared: Declared,
) -> list[str]:
    """Away from a quantized layer, a q_scale may also be a parameter that the model has learnt."""
    is_quantized = bool(layers) or any(map(_is_float_codes, tensors.values()))

    def is_likely(stored: Stored) -> bool:
        is_expected = declared.is_quantized or (is_quantized and math.prod(stored.shape) == 1)
        return split(stored.name)[0] in layers or (is_expected and not declared.is_weights_only)

    named = (each for each in free.values() if _FOR_ACTIVATIONS.fullmatch(split(each.name)[1]))
    return [stored.name for stored in named if is_likely(stored)]


def _needs_a_scale(tensor: Entry) -> bool:
    """Whether, in a quantized model, it can only be the codes of a weight."""
    is_packed = tensor.dtype == "uint8" and tensor.name.endswith(("weight", "_blocks", ".blocks"))
    return _is_float_codes(tensor) or (is_packed and len(tensor.shape) > 1)


def _is_float_codes(tensor: Entry) -> bool:
    return len(tensor.shape) > 1 and tensor.fmt is not None and tensor.dtype not in FLOAT_DTYPES


def is_codes(tensor: Entry) -> bool:
    """Whether it could be a quantized matrix. Integers may well be indices or masks."""
    is_integer = len(tensor.shape) > 1 and "int" in tensor.dtype
    is_named = _FOR_CODES.search(tensor.name) or tensor.name.endswith("_proj")
    return _is_float_codes(tensor) or (is_integer and bool(is_named))


def _strays(free: Sequence[Entry], tensors: Iterable[Entry]) -> list[Entry]:
    """Those of the unclaimed tensors that look like parts of a quantized weight.

    Ordinary parameters may be called scale, but not beside codes, or after a weight.
    """
    homes = set()
    for codes in filter(is_codes, tensors):
        homes |= {split(codes.name)[0], f"{codes.name}."}
    # If some codes have no scale, theirs could be anywhere.
    any_unscaled = any(map(_is_float_codes, free))

    def is_stray(tensor: Entry) -> bool:
        module, leaf = split(tensor.name)
        parent, child = split(module[:-1])
        is_near = module in homes or (parent in homes and "quant" in child)
        return not _ORDINARY.search(tensor.name) and bool(
            _FOR_A_WEIGHT.search(leaf)
            or (is_near and _FOR_QUANTIZING.search(leaf))
            or (any_unscaled and _ANY_SCALE.search(tensor.name) and not _NORM.search(module))
            or (tensor.dtype == "uint8" and leaf.endswith("blocks") and tensor.shape[-1:] == (16,))
        )

    return list(filter(is_stray, free))


def _unknown_companions(free: Iterable[Entry], scaled: Collection[Weight]) -> list[Entry]:
    """Under any name, a tensor that belongs to a quantized weight may change its values."""
    theirs = [each.name for each in scaled if not each.stored.name.endswith("codes")]
    modules = {f"{name}." for name in theirs}
    modules |= {split(name)[0] for name in theirs if name.endswith(".weight")}
    stacks = {name for name in theirs if name.endswith("_proj")}

    def is_unknown(tensor: Entry) -> bool:
        module, leaf = split(tensor.name)
        stack, found, ending = tensor.name.rpartition("_proj_")
        if found and f"{stack}_proj" in stacks:
            return not _BESIDE_A_WEIGHT.fullmatch(ending)
        is_known = _BESIDE_A_WEIGHT.fullmatch(leaf) or _ORDINARY.search(leaf)
        return module in modules and not is_known

    return list(filter(is_unknown, free))


def _check_unscaled(stored: Stored, declared: Declared, is_partial: bool) -> None:
    if stored.fmt is not None and stored.fmt.bits == 6:
        raise CheckpointError(f"{stored} can't be read: safetensors leaves its bit order open")
    if _needs_a_scale(stored) and (is_partial or declared.is_quantized):
        reason = (
            "which may be in another shard: name the model's folder"
            if is_partial
            else "though the config says that the model is quantized"
        )
        raise CheckpointError(f"{stored} has no scale, {reason}")
