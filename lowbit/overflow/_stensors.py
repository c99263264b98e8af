"""`tensor_stats` and the safe reductions of an STensor, whose values no plain array may hold.

Its own arithmetic never overflows, so the reductions are the textbook's. The statistics count its
mantissas and exponents: 2**-500 is not zero, underflows in every format, and is in no bin.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

from lowbit._dispatch import find_backend
from lowbit._exact import UNIT, units
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import Format
from lowbit.overflow._limits import least_rounding_past
from lowbit.overflow._nests import is_stensor

Reduce = Callable[..., Array]
"""Takes the namespace, an array, the axes, and its own settings. It keeps the axes."""


def total(xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
    return xp.sum(x, axis=axes, keepdims=True)


def variance(xp: Any, x: Array, axes: tuple[int, ...], correction: float) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 0 or count <= correction:
        return total(xp, x, axes) * math.nan
    deviations = x - total(xp, x, axes) / count
    deviations = deviations - total(xp, deviations, axes) / count
    return total(xp, deviations * deviations, axes) / (count - correction)


def norm(xp: Any, x: Array, axes: tuple[int, ...]) -> Array:
    squares = total(xp, x * x, axes)
    return xp.where(squares == 0, 0.0, xp.sqrt(xp.where(squares == 0, 1.0, squares)))


def _reduced(
    x: Array, backend: Backend, reduce: Reduce, axes: Sequence[int], keep: bool, *settings: float
) -> Array:
    xp = backend.xp
    if backend.dtype_name(x).startswith("complex"):
        raise TypeError("x must be real, got a complex array: reduce its parts, or abs(x)")
    wide = xp.astype(x, xp.float32) if x.dtype.itemsize < 4 else x
    found = reduce(xp, wide[None], (0, *(axis + 1 for axis in axes)), *settings)[0]
    shape = [size for axis, size in enumerate(found.shape) if keep or axis not in axes]
    return xp.reshape(found, tuple(shape))


def is_unlimited(x: object) -> bool:
    """Whether it is an STensor, or the array that stands for one while JAX traces."""
    return is_stensor(x) or find_backend("x", x)._is_unlimited(x)


def reduced(reduce: Reduce, x: Any, axes: Sequence[int], keep: bool, *settings: float) -> Any:
    if not is_stensor(x):
        return _reduced(x, find_backend("x", x), reduce, axes, keep, *settings)
    return x._backend._on_stensors(
        _reduced, [x], (x._backend, reduce, tuple(axes), keep, *settings)
    )


def _flat_sizes(x: Array, backend: Backend) -> Array:
    xp = backend.xp
    if backend.dtype_name(x).startswith("complex"):
        x = xp.stack([xp.real(x), xp.imag(x)])
    return xp.reshape(abs(xp.astype(x, xp.float32) if x.dtype.itemsize < 4 else x), (-1,))


def _extremes(sizes: Array, backend: Backend, largest: float) -> tuple[Array, Array, Array]:
    """The largest finite size, the smallest above zero, and the doublings left below `largest`."""
    xp = backend.xp
    padded = xp.concat([xp.where(xp.isfinite(sizes), sizes, 0.0), xp.sum(sizes[:0])[None]])
    top = xp.max(padded)
    return top, xp.min(xp.where(padded == 0, top, padded)), xp.log2(largest / top)


def stats(x: Any, target: Format | None, bins: dict[str, range]) -> list[Any]:
    """The fields of `TensorStats`."""
    if not is_stensor(x):
        fields = stats(find_backend("x", x)._lift(x, None, ()), target, bins)
        return [each.to_array() if is_stensor(each) else each for each in fields]
    backend = x._backend
    sizes = backend._on_stensors(_flat_sizes, [x.detach()], (backend,))
    largest = 1.0 if target is None else target.max
    top, least, headroom = backend._on_stensors(_extremes, [sizes], (backend, largest))
    xp, exponents = backend.xp, bins[backend.dtype_name(sizes)]

    with backend._on_parts():
        number = sizes._number().real
        m, e = number.parts()
        regular = xp.isfinite(m) & (m != 0)

        def count(mask: Array) -> Any:
            return xp.sum(mask)

        def reaching(size: int) -> Any:
            """How many finite magnitudes are at least `size` units."""
            digits, precision = size.bit_length(), number.kind.fraction_bits + 1
            fraction = -((-size << precision) >> digits) / 2**precision
            power = digits + UNIT
            return count(regular & ((e > power) | ((e == power) & (m >= fraction))))

        place = xp.where(regular, e - 1 - exponents.start, -1)
        binned = (place >= 0) & (place < len(exponents))
        ones = xp.astype(binned, count(binned).dtype)
        empty = xp.zeros(len(exponents), dtype=ones.dtype, device=backend.device(m))
        histogram = backend._scatter(empty, xp.astype(place * binned, ones.dtype), ones, False)
        found = [count(xp.isnan(m)), count(xp.isinf(m)), count(m == 0), top, least, histogram]
        if target is None:
            return found
        normal = nonzero = reaching(units(target.min_subnormal) // 2 + 1)
        if target._sign_bits:
            normal = reaching(least_rounding_past(target, (1 << target.mantissa_bits) - 1))
        overflow = reaching(least_rounding_past(target, target._max_code))
        return [*found, overflow, count(regular) - nonzero, nonzero - normal, headroom.to_array()]
