"""A checkpoint's weight as a QTensor, with the file's own codes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowbit.checkpoints._errors import CheckpointError
from lowbit.checkpoints._weights import Scaling, Weight
from lowbit.formats import E8M0
from lowbit.quantization import QTensor, Scheme
from lowbit.quantization._plan import codes_shape, for_rank, scales_shape
from lowbit.quantization._scheme import named

_SQUARE = 128


def is_packed(weight: Weight) -> bool:
    """FP8 with no scale counts, as if that were 1."""
    is_fp8 = weight.stored.dtype.startswith("float8") and weight.stored.fmt != E8M0
    return weight.scaling is not None or is_fp8


def as_stored(weight: Weight, dtype: str = "float32") -> QTensor[NDArray[Any]]:
    """If `weight.transposed`, its last two axes are the other way round from the weight's."""
    stored, scaling = weight.stored, weight.scaling
    if not is_packed(weight):
        raise CheckpointError(f"{stored} is not quantized: read it with checkpoint[name]")
    codes = stored.read_bytes(0, stored.nbytes)
    if scaling is None:
        scheme = named(Scheme(stored.dtype))
        return QTensor(codes.reshape(stored.shape), np.ones((), np.float32), scheme, dtype=dtype)

    scales, shape = scaling.scales.read(), scaling.shape
    if scaling.scheme is not None:
        codes = codes.view(stored.dtype).reshape(stored.shape)
        factors = None if scaling.factors is None else scaling.factors.read()
        return QTensor(codes, scales, scaling.scheme, shape, global_scale=factors, dtype=dtype)
    if scales.itemsize > 1:
        scales = scales.astype(np.float32)
    scale_format = E8M0 if scales.dtype == np.uint8 else scales.dtype
    global_scale = _global_scale(weight.name, scaling)
    block = _block(scaling, has_float_scales=scales.itemsize > 1)
    scheme = named(Scheme(scaling.element, block, scale_format, global_scale is not None))
    # Stacked experts may have a single scale each.
    examples = len(shape) - 2 if block is None and scales.size > 1 else 0
    scales = scales.reshape(scales_shape(for_rank(scheme, len(shape)), shape, examples))
    codes = codes.reshape(codes_shape(scheme, shape))
    return QTensor(codes, scales, scheme, shape, global_scale=global_scale, dtype=dtype)


def _block(scaling: Scaling, has_float_scales: bool) -> tuple[int | None, int | None] | None:
    """The reader cuts a block's sides down to the weight's. This gives them their usual names."""
    (height, width), (down, across) = (1, 1, *scaling.shape)[-2:], scaling.block
    if not has_float_scales and (down, across) in ((1, 16), (1, 32)):
        return down, across
    if across >= width and (down >= height or down == 1):
        return None if down >= height else (1, None)
    cut = min(_SQUARE, height), min(_SQUARE, width)
    return (_SQUARE, _SQUARE) if (down, across) == cut else (down, across)


def _global_scale(name: str, scaling: Scaling) -> NDArray[np.float32] | None:
    """A QTensor's multiplies, so one that divides in the file is inverted."""
    if scaling.factor is None:
        return None
    factor = 1 / scaling.factor if scaling.divides else scaling.factor
    if factor > float(np.finfo(np.float32).max):
        raise CheckpointError(
            f"the global scale of {name} is {scaling.factor}: the file is damaged"
        )
    return np.array(factor, np.float32)
