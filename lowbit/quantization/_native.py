"""A plan and a shape in the terms of core_cpp/quantization/plan.h."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lowbit import _native
from lowbit._conversion import FLOAT_DTYPES, Conversion, code_dtype
from lowbit._stream import row_major
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import BF16
from lowbit.quantization._float32 import bits_of, largest_of
from lowbit.quantization._plan import Quantization
from lowbit.quantization._scheme import Scheme
from lowbit.quantization._search import search_for

_MOST_CANDIDATES = 10
_TALLEST_PANEL = 256  # The core transposes whole blocks at a time, on one thread.


def fields(plan: Quantization) -> list[int]:
    scheme, element = plan.scheme, plan.scheme.element
    # Codes decode faster to bfloat16, where that is exact.
    values = "bfloat16" if element.mantissa_bits <= BF16.mantissa_bits else "float32"
    stored = plan.scales.fmt
    conversions = [
        plan.elements._replace(source=_quotient_dtype(plan)),
        Conversion("decode", element, code_dtype(element), values),
        plan.scales,
        Conversion("decode", stored, code_dtype(stored), "float32"),
    ]
    limits = [element.max, scheme.scale.max, scheme.scale.min_normal, scheme.scale.min_subnormal]
    *search, offsets = search_for(scheme)
    offsets = offsets if plan.rule == "mse" else (0,)
    return [
        FLOAT_DTYPES.index(plan.dtype),
        0 if scheme._has_float32_scales else 1 if scheme._has_power_of_two_scales else 2,
        plan.rule == "ceil",
        scheme.global_scale,
        *map(bits_of, limits),
        bits_of(plan.global_divisor if scheme.global_scale else 1),
        largest_of(plan.dtype),
        *[field for conversion in conversions for field in _native.fields(conversion)],
        *search,
        len(offsets),
        *offsets,
        *[0] * (_MOST_CANDIDATES - len(offsets)),
    ]


def _quotient_dtype(plan: Quantization) -> str:
    """bfloat16, which encodes twice as fast, wherever rounding to odd in it changes no code."""
    if plan.dtype == "bfloat16" and plan.scheme._has_power_of_two_scales:
        harmless = plan.rounding not in ("up", "down")  # Exact, unless it underflows.
    else:
        spare_bits = BF16.mantissa_bits - plan.scheme.element.mantissa_bits
        harmless = plan.rounding == "nearest" and spare_bits >= 2
    return "bfloat16" if harmless else "float32"


@functools.lru_cache(maxsize=256)
def compiled(plan: Quantization) -> _native.core.Quantization:
    return _native.core.Quantization(fields(plan))


def grid(scheme: Scheme, shape: Sequence[int], examples: int = 0) -> tuple[int, ...]:
    """For an array that has elements, whose first `examples` axes count examples."""
    *matrices, rows, columns = 1, 1, *shape[examples:]
    sides = (0, 0)
    if scheme.block is not None:
        down, across = scheme.block
        sides = (min(down or rows, rows), min(across or columns, columns))
    return math.prod(shape[:examples]), math.prod(matrices), rows, columns, *sides


def transposed_grid(
    host: _native.Host, plan: Quantization, x: Array, examples: int
) -> tuple[int, ...] | None:
    """The grid under which each matrix of `x` lies column by column, if the core takes one."""
    down = plan.scheme.block[0] if plan.scheme.block else 1
    if x.ndim - examples < 2 or plan.needs_whole or (down or x.shape[-2]) > _TALLEST_PANEL:
        return None
    item = x.dtype.itemsize if host.strides_in_bytes else 1
    # The axes from `first` to the one before the last are then the rows.
    for first in range(x.ndim - 2, examples - 1 if down == 1 else x.ndim - 3, -1):
        order = [*range(first), -1, *range(first, x.ndim - 1)]
        dense = row_major([x.shape[axis] for axis in order])
        steps = [(x.shape[axis], host.strides(x)[axis]) for axis in order]
        if all(size == 1 or step == item * each for (size, step), each in zip(steps, dense)):
            shape = (*x.shape[:first], math.prod(x.shape[first:-1]), x.shape[-1])
            return grid(plan.scheme, shape, examples)
    return None


def peak(host: _native.Host, plan: Quantization, x: Array) -> int:
    """That of an array that has elements."""
    x = host.contiguous(x)
    return compiled(plan).peak(grid(plan.scheme, x.shape), host.address(x), host.threads())


def attributes(plan: Quantization, shape: Sequence[int], examples: int) -> dict[str, np.ndarray]:
    """Those of the XLA handlers."""
    sizes = grid(plan.scheme, shape, examples)
    return {"plan": np.array(fields(plan), np.int32), "grid": np.array(sizes, np.int64)}


def three_operands(parts: Sequence[Array]) -> list[Array]:
    """A handler always has a place for a global scale. Without one it ignores what is there."""
    return [*parts, parts[1]][:3]


def can_fill(backend: Backend, out: Any, parts: Sequence[Any]) -> bool:
    """Whether `out` is contiguous, and it and the parts lie apart in memory that the core reads."""
    host = backend._host(out)
    if host is None or not all(backend._host(x) and host.is_contiguous(x) for x in (out, *parts)):
        return False
    begin, end = host.address(out), host.address(out) + out.nbytes
    return not any(begin - x.nbytes < host.address(x) < end for x in parts)
