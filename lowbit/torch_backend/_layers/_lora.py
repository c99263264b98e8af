"""Folds peft's adapters into packed weights.

An adapter moves a weight by far less than the gap between two codes. Say a block's scale is 1, a
weight is 4, and the adapter adds 0.02. Nearest rounding gives 4 again, and the adapter is gone.
Stochastic rounding gives 6 once in a hundred, which is right on average.

That works only on the old scales: with new ones every weight of a block would be rounded afresh,
and the noise would drown the adapter. So a block keeps its scale unless it has outgrown it.
"""

from __future__ import annotations

import copy
import math
from typing import Any, cast

import torch
from torch import Tensor, nn

from lowbit import _interrupts
from lowbit._arguments import kind_of
from lowbit._models._packing import keys_by_name
from lowbit._typing import Key
from lowbit.quantization import QTensor, Scheme, quantize
from lowbit.quantization._blocks import spread
from lowbit.rounding import decode, encode, pack
from lowbit.torch_backend._layers._holding import packings
from lowbit.torch_backend._layers._weight import PackedWeight
from lowbit.torch_backend._tensors import TENSORS


def merge_lora(
    peft_model: nn.Module, *, rounding: str = "stochastic", key: Key = None
) -> nn.Module:
    """Merges the active adapters into their layers, and returns the base model, still packed.

    It is peft's ``merge_and_unload`` for packed layers, and like that it works in place. One layer
    at a time is held wide. Layers that aren't packed are merged by peft.

    Args:
        peft_model: What ``peft.get_peft_model`` or ``PeftModel.from_pretrained`` gave.
        rounding: Of the merged weights. With ``"nearest"`` a small adapter is lost entirely.
        key: As in `quantize`. Each layer draws its own bits from it.

    >>> import peft, lowbit.torch_backend as lb
    >>> model = nn.Sequential(nn.Linear(64, 64))
    >>> _ = lb.quantize_model(model, "nvfp4")
    >>> tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    >>> merge_lora(tuned, key=0)[0]
    QuantizedLinear(in_features=64, out_features=64, bias=True, scheme=nvfp4)
    """
    if not isinstance(peft_model, nn.Module) or not hasattr(peft_model, "merge_and_unload"):
        raise TypeError(
            f"peft_model must be a peft model with adapters to merge, got {kind_of(peft_model)}: "
            "pass what peft.get_peft_model gave"
        )
    from peft.tuners.tuners_utils import BaseTunerLayer

    key_of = keys_by_name(TENSORS, rounding, key)
    merged = {}
    with torch.no_grad():
        for name, layer in peft_model.named_modules():
            if isinstance(layer, BaseTunerLayer) and packings(layer.get_base_layer()):
                merged[layer] = _merged(name, layer, rounding, key_of(name))
        with _interrupts.held():
            for name, layer in list(peft_model.named_modules(remove_duplicate=False)):
                if layer in merged:
                    base = layer.get_base_layer()
                    base.weight, bias = merged[layer]
                    if bias is not None:
                        base.bias.copy_(bias)
                    peft_model.set_submodule(name, base)
            return peft_model.merge_and_unload()  # type: ignore[operator]


def _merged(
    name: str, layer: Any, rounding: str, key: int | None
) -> tuple[PackedWeight, Tensor | None]:
    """The new weight and bias. peft does the sums, on a float32 copy, so DoRA's are right too."""
    base = layer.base_layer
    weight = getattr(base, "weight", None)
    if not isinstance(weight, PackedWeight) or weight.ndim != 2:
        raise TypeError(f"{name} adapts a {kind_of(base)}, and only a packed matrix can be merged")
    dense = nn.Linear(1, 1, bias=False, device="meta")
    dense.out_features, dense.in_features = weight.shape
    dense.weight = nn.Parameter(weight.dequantize(torch.float32), requires_grad=False)
    if getattr(base, "bias", None) is not None:
        dense.bias = nn.Parameter(base.bias.to(torch.float32, copy=True), requires_grad=False)
    twin = copy.copy(layer)
    vars(twin)["base_layer"] = dense  # Setting it would reach `layer`, whose children it shares.
    twin.merged_adapters = list(layer.merged_adapters)
    twin.merge()
    values = dense.weight.mT if weight.is_transposed else dense.weight
    was_finite = weight.stored.scales.isfinite().all()
    if was_finite and not values.isfinite().all():
        raise ValueError(f"the adapter of {name} makes its weight inf or NaN: nothing was merged")
    q = requantized(weight.stored, values.detach(), rounding, key)
    return PackedWeight.of(q, weight.is_transposed), dense.bias


def requantized(
    old: QTensor[Tensor], values: Tensor, rounding: str, key: int | None
) -> QTensor[Tensor]:
    """Float32 `values` in the scheme of `old`, and on its scales wherever they still serve."""
    scheme, element = old.scheme, old.scheme.element
    factor = old.global_scale
    kept = old.scales if factor is None else old.scales * factor
    needed = quantize(values, Scheme(element, scheme.block), scale_rule="ceil").scales
    # Nearest rounding too would clip what lies within half a step of the largest code.
    fits = needed <= kept * (1 + element.ulp(element.max) / 2 / element.max)
    scales = torch.where(fits, old.scales, needed if factor is None else needed / factor)
    if factor is not None and (largest := float(scales.nan_to_num().max())) > scheme.scale.max:
        growth = 2.0 ** math.ceil(math.log2(largest / scheme.scale.max))  # It rounds no scale.
        scales, factor = scales / growth, factor * growth
    stored = scales
    if not scheme._has_float32_scales:
        stored = encode(scales, scheme.scale, rounding="up", saturate=True)
        scales = decode(stored, scheme.scale)

    divisors = scales if factor is None else scales * factor
    for axis, side in enumerate(scheme.block or ()):
        divisors = cast(Tensor, spread(TENSORS.xp, divisors, axis, side, values.shape[axis]))
    quotients = (values / divisors).nan_to_num()
    codes = encode(quotients, element, rounding=rounding, saturate=True, key=key)
    codes = pack(codes, element) if element.bits < 8 else codes
    return QTensor(codes, stored, scheme, old.shape, global_scale=factor, dtype=old.dtype)
