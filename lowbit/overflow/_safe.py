"""Reductions that overflow only if their result does, and `flush_subnormals`.

The norm of [3 * 2**100, 4 * 2**100] fits float32, and the squares don't. So both are first divided
by a power of two, which rounds nothing, and the norm of those is multiplied by it again.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Generic

from lowbit._arguments import as_bool, as_float, as_int, is_int
from lowbit._conversion import FLOAT_DTYPES
from lowbit._dispatch import find_backend
from lowbit._typing import Array, ArrayT
from lowbit.backend import Backend
from lowbit.formats import _BY_DTYPE
from lowbit.overflow import _stensors, _survey


def flush_subnormals(x: ArrayT) -> ArrayT:
    """A copy of `x` with each subnormal replaced by a zero of its sign.

    It takes every float dtype, float16 and FP8 too, and reads no global switch. The gradient is 1,
    and 0 at the flushed elements.

    >>> import numpy as np
    >>> flush_subnormals(np.array([1e-6, -1e-6, 0.5], np.float16)).tolist()
    [0.0, -0.0, 0.5]
    """
    backend = find_backend("x", x)
    xp, dtype = backend.xp, backend.dtype_name(x)
    if dtype not in _BY_DTYPE:
        raise TypeError(f"x must have a real float dtype, got {dtype}: only floats are subnormal")
    try:
        fmt, codes = _BY_DTYPE[dtype], _survey.codes_of(backend, x)
    except RuntimeError as error:
        _refuse_layout(x, error)
        raise
    magnitude = codes & _survey.magnitude_mask(fmt)
    subnormal = (magnitude > 0) & (magnitude < fmt._sign_bits << fmt.mantissa_bits)
    zero = codes ^ magnitude if fmt._has_negative_zero else xp.zeros_like(codes)
    if dtype in FLOAT_DTYPES:
        return xp.where(subnormal, backend.bitcast(zero, backend.dtype(dtype)), x)
    flushed = xp.astype(xp.where(subnormal, zero, codes), codes.dtype)
    return backend.bitcast(flushed, backend.dtype(dtype))


def safe_sum(
    x: ArrayT, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> ArrayT:
    """The sum along `axis`, in at least float32. No partial sum overflows.

    >>> import numpy as np
    >>> float(safe_sum(np.full(10_000, 25, np.float16)))
    250000.0
    """
    if _stensors.is_unlimited(x):
        return _stensors.reduced(_stensors.total, x, _axes(axis, x.ndim), _flag(keepdims))
    reduction = _Reduction(x, axis, keepdims)
    # Scaling drops the smallest terms, so it is kept for where a partial sum could overflow.
    exponent = reduction.xp.clip(reduction.exponent() - reduction.fmt._max_exponent // 4, min=0)
    total = reduction.sum(reduction.x * reduction.power(-exponent))
    return reduction.result(total, exponent)


def safe_var(
    x: ArrayT,
    axis: int | Sequence[int] | None = None,
    correction: float = 1,
    *,
    keepdims: bool = False,
) -> ArrayT:
    """The variance along `axis`, in at least float32. It is finite whenever the true one fits.

    The squared deviations are divided by their number less `correction`. If that leaves nothing
    to divide by, the result is NaN.

    >>> import numpy as np
    >>> float(safe_var(np.array([-300, 0, 300], np.float16)))
    90000.0
    """
    correction = as_float("correction", correction)
    if _stensors.is_unlimited(x):
        summed = _axes(axis, x.ndim)
        return _stensors.reduced(_stensors.variance, x, summed, _flag(keepdims), correction)
    reduction = _Reduction(x, axis, keepdims)
    xp, axes, count = reduction.xp, reduction.axes, reduction.count
    # Squares that this leaves too small belong to a variance that is too small as well.
    exponent = xp.clip(reduction.exponent(), min=-16)
    scaled = reduction.x * reduction.power(-exponent)
    if count == 0 or count <= correction:
        return reduction.result(reduction.sum(scaled) * math.nan)
    # Held between the extremes, the mean of equal values is exact, and their variance 0.
    low, high = xp.min(scaled, axis=axes, keepdims=True), xp.max(scaled, axis=axes, keepdims=True)
    deviations = scaled - xp.minimum(xp.maximum(reduction.sum(scaled) / count, low), high)
    deviations = deviations - reduction.sum(deviations) / count
    variance = reduction.sum(deviations * deviations) / (count - correction)
    return reduction.result(variance, exponent, exponent)


def safe_norm(
    x: ArrayT, axis: int | Sequence[int] | None = None, *, keepdims: bool = False
) -> ArrayT:
    """The Euclidean norm along `axis`, in at least float32. No square overflows or underflows.

    The gradient at a norm of zero is zero.

    >>> import numpy as np
    >>> print(f"{safe_norm(np.array([3e30, 4e30], np.float32)):.3g}")
    5e+30
    """
    if _stensors.is_unlimited(x):
        return _stensors.reduced(_stensors.norm, x, _axes(axis, x.ndim), _flag(keepdims))
    reduction = _Reduction(x, axis, keepdims)
    xp, exponent = reduction.xp, reduction.exponent()
    scaled = reduction.x * reduction.power(-exponent)
    squares = reduction.sum(scaled * scaled)
    norm = xp.where(squares == 0, 0.0, xp.sqrt(xp.where(squares == 0, 1.0, squares)))
    return reduction.result(norm, exponent)


class _Reduction(Generic[ArrayT]):
    """An array in float32 or float64, and the powers of two that scale it without rounding."""

    def __init__(self, x: ArrayT, axis: int | Sequence[int] | None, keepdims: bool) -> None:
        self.backend: Backend = find_backend("x", x)
        self.xp = xp = self.backend.xp
        given = self.backend.dtype_name(x)
        if given.startswith("complex"):
            raise TypeError("x must be real, got a complex array: reduce its parts, or abs(x)")
        keepdims = _flag(keepdims)
        try:
            floats = _survey.as_floats(self.backend, "x", x)
            self.dtype = "float64" if self.backend.dtype_name(floats) == "float64" else "float32"
            # With one more axis, there is always one to reduce.
            self.x = xp.astype(floats, self.backend.dtype(self.dtype), copy=False)[None]
            self.codes = _survey.codes_of(self.backend, self.x)
        except RuntimeError as error:
            _refuse_layout(x, error)
            if isinstance(error, NotImplementedError) and given not in _BY_DTYPE:
                raise TypeError(
                    f"x must have a dtype that {self.backend.name} can compute with, got {given}: "
                    "unpack it first"
                ) from error
            raise
        self.fmt = _BY_DTYPE[self.dtype]
        axes = _axes(axis, x.ndim)
        kept = [1 if i in axes else size for i, size in enumerate(x.shape)]
        self.shape = tuple(size for i, size in enumerate(kept) if keepdims or i not in axes)
        self.count = math.prod([x.shape[i] for i in axes])
        self.axes = (0, *(i + 1 for i in axes))

    def sum(self, x: Array) -> Array:
        return self.xp.sum(x, axis=self.axes, keepdims=True)

    def exponent(self) -> Array:
        """By how many doublings each group's largest magnitude is outside the middle of the range.

        Scaling it all the way to 1 would take the gradient out of range on its way back.
        """
        xp, fmt = self.xp, self.fmt
        codes = self.codes & _survey.magnitude_mask(fmt)
        if self.count == 0:
            largest = xp.astype(self.sum(codes), codes.dtype)
        else:
            largest = xp.max(codes, axis=self.axes, keepdims=True)
        exponent, middle = (largest >> fmt.mantissa_bits) - fmt.bias, fmt._max_exponent // 4
        return exponent - xp.clip(exponent, min=-middle, max=middle)

    def power(self, exponent: Array) -> Array:
        bits = (exponent + self.fmt.bias) << self.fmt.mantissa_bits
        return self.backend.bitcast(bits, self.backend.dtype(self.dtype))

    def result(self, scaled: Array, *exponents: Array) -> ArrayT:
        for exponent in exponents:
            scaled = scaled * self.power(exponent)
        return self.xp.reshape(scaled, self.shape)


def _refuse_layout(x: Array, error: Exception) -> None:
    """Names the cause, if `error` came because the elements of `x` don't lie in a plain grid."""
    layout = "nested" if getattr(x, "is_nested", False) else str(getattr(x, "layout", ""))
    if any(kind in layout for kind in ("nested", "sparse", "mkldnn")):
        raise TypeError(f"x must be a dense array, got a {layout} one: convert it first") from error


def _flag(keepdims: object) -> bool:
    is_bit = is_int(keepdims) and keepdims in (0, 1)
    return bool(keepdims) if is_bit else as_bool("keepdims", keepdims)


def _axes(axis: object, rank: int) -> list[int]:
    if axis is None:
        return list(range(rank))
    given = axis if isinstance(axis, (tuple, list, range)) else [axis]
    axes = [as_int("axis", each, "a tuple of ints") for each in given]
    if not all(-rank <= each < rank for each in axes):
        raise ValueError(f"axis must name axes of x, which has {rank}, got {axis}")
    axes = [each % rank for each in axes]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must name each axis once, got {axis}")
    return axes
