"""Multiplies FP8 matrices with torch's own scaled product, on a GPU that has the units for it."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from lowbit.torch_backend import _internals, _state


def serves(x: Tensor) -> bool:
    # The product has no rule for vmap.
    return has_units(x.device) and not _state.is_transformed()


@_internals.mark_constant
def has_units(device: torch.device) -> bool:
    """ROCm counts capabilities otherwise, and most of its FP8 units take only the FNUZ formats."""
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return False
    with contextlib.suppress(_internals.MissingInternal):
        _internals.look_up("scaled_mm")
        return torch.cuda.get_device_capability(device) >= (8, 9)
    return False


def product(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, wanted: torch.dtype) -> Tensor:
    """In float32, or in bfloat16 if that is `wanted` and nothing follows the sums."""
    a, b = a.contiguous(), b.T.contiguous().T
    if a_scale.ndim == b_scale.ndim == 0:
        dtype = wanted if wanted == torch.bfloat16 else torch.float32
        return _internals.scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype, use_fast_accum=False)
    # With a scale for each row, most of torch's kernels give only bfloat16, which would round the
    # sums before the bias is added.
    one = a_scale.new_ones(())
    sums = _internals.scaled_mm(a, b, one, one, out_dtype=torch.float32, use_fast_accum=False)
    return sums.mul_(a_scale).mul_(b_scale)
