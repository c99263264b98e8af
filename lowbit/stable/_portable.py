"""The kernels as array operations: the specification of core_cpp/kernels/stable/.

A number is a mantissa of magnitude in [0.5, 1) times two to an int32 exponent. Zeros and
non-finite numbers have exponents of their own, below and above all others. No step does float
arithmetic on a subnormal, since XLA takes those for zeros.

To add 12 = (0.75, 4) and 2 = (0.5, 2), both are brought to the larger exponent, as 0.75 and 0.125,
and their sum is normalised: (0.875, 4).
"""

from __future__ import annotations

from typing import Any, NamedTuple

from lowbit._typing import Array
from lowbit.backend import Backend

MIN_EXPONENT = -(2**29)
MAX_EXPONENT = 2**29 + 1
ZERO_EXPONENT = -(2**30)
OVERFLOW_EXPONENT = MAX_EXPONENT + 1  # Of an inf that was just now finite.
NON_FINITE_EXPONENT = MAX_EXPONENT + 2

Parts = tuple[Any, Any]


class Float(NamedTuple):
    """The fields of float32 or float64."""

    integer: str
    fraction_bits: int
    bias: int

    @property
    def min_normal_bits(self) -> int:
        return 1 << self.fraction_bits

    @property
    def inf_bits(self) -> int:
        return (2 * self.bias + 1) << self.fraction_bits


FLOAT32, FLOAT64 = Float("int32", 23, 127), Float("int64", 52, 1023)


def float_of(x: Array) -> Float:
    return FLOAT64 if x.dtype.itemsize == 8 else FLOAT32


def _sign_and_size(backend: Backend, x: Array) -> Parts:
    kind = float_of(x)
    bits = backend.bitcast(x, getattr(backend.xp, kind.integer))
    size = bits & (kind.inf_bits | (kind.min_normal_bits - 1))
    return bits ^ size, size


def power_of_two(backend: Backend, power: Array, like: Array) -> Any:
    """2**power in the dtype of `like`, where that is a normal float."""
    kind = float_of(like)
    integers = backend.xp.astype(power + kind.bias, getattr(backend.xp, kind.integer))
    return backend.bitcast(integers << kind.fraction_bits, like.dtype)


def normalize(backend: Backend, x: Array, shift: Any = None) -> Parts:
    """Any floats, times two to any exponents."""
    xp, kind = backend.xp, float_of(x)
    sign, size = _sign_and_size(backend, x)
    tiny, special = size < kind.min_normal_bits, size >= kind.inf_bits
    normal = xp.where(tiny, backend.bitcast(xp.astype(size, x.dtype), size.dtype), size)
    power = xp.astype(normal >> kind.fraction_bits, xp.int32) - (kind.bias - 1)
    power = xp.where(tiny, power - (kind.bias + kind.fraction_bits - 1), power)
    if shift is not None:
        power = power + shift.clip(ZERO_EXPONENT, -ZERO_EXPONENT)
    zero = (size == 0) | (power < MIN_EXPONENT)
    bits = (normal & (kind.min_normal_bits - 1)) | ((kind.bias - 1) << kind.fraction_bits)
    bits = xp.where(zero, 0, xp.where(power > MAX_EXPONENT, kind.inf_bits, bits))
    power = xp.where(zero, ZERO_EXPONENT, power.clip(None, OVERFLOW_EXPONENT))
    mantissa = backend.bitcast(xp.where(special, size, bits) | sign, x.dtype)
    return mantissa, xp.where(special, NON_FINITE_EXPONENT, power)


def to_plain(backend: Backend, mantissa: Any, exponent: Any) -> Any:
    """Normalised mantissas times two to any exponents, rounded once."""
    xp, kind = backend.xp, float_of(mantissa)
    sign, size = _sign_and_size(backend, mantissa)
    lowest = 1 - kind.bias
    power = xp.astype(exponent.clip(lowest - kind.fraction_bits - 3, kind.bias + 2), size.dtype)
    normal = size + (power.clip(lowest, kind.bias + 1) << kind.fraction_bits)
    raised = power.clip(None, lowest) + (kind.bias + kind.fraction_bits - 1)
    units = backend.bitcast(size + (raised << kind.fraction_bits), mantissa.dtype)
    bits = xp.where(power > lowest, normal, xp.astype(xp.round(units), size.dtype))
    bits = xp.where(power > kind.bias + 1, kind.inf_bits, bits)
    bits = xp.where((size == 0) | (size >= kind.inf_bits), size, bits)
    return backend.bitcast(bits | sign, mantissa.dtype)


def multiply(backend: Backend, a: Parts, b: Parts) -> Parts:
    return normalize(backend, a[0] * b[0], a[1] + b[1])


def add(backend: Backend, a: Parts, b: Parts) -> Parts:
    top = backend.xp.maximum(a[1], b[1])
    # Whatever lies this far below the other term cannot change the rounded sum.
    floor = -float_of(a[0]).fraction_bits - 8
    first, second = (m * power_of_two(backend, (e - top).clip(floor, None), m) for m, e in (a, b))
    return normalize(backend, first + second, top)


def matmul(backend: Backend, a: Parts, b: Parts) -> Parts:
    """Of stacks of matrices: one plain product, and the exact sums if it may be wrong."""
    xp, kind = backend.xp, float_of(a[0])
    depth = a[0].shape[-1]
    highest, lowest = kind.bias // 2 - 13, 3 - kind.bias // 2

    def shared(x: Parts, axis: int) -> tuple[Any, Any, Any]:
        top = xp.max(x[1], axis=axis, keepdims=True).clip(MIN_EXPONENT, None)
        power = x[1] - top + highest
        scaled = x[0] * power_of_two(backend, power.clip(lowest, None), x[0])
        lost = xp.any((power < lowest) & (x[1] != ZERO_EXPONENT), axis=axis, keepdims=True)
        return xp.where(power < lowest, 0.0, scaled), top - highest, lost

    def exactly() -> Parts:
        def step(k: Any, total: Parts) -> Parts:
            column = a[0][:, :, k][:, :, None], a[1][:, :, k][:, :, None]
            row = b[0][:, k][:, None], b[1][:, k][:, None]
            return add(backend, total, multiply(backend, column, row))

        return backend._fold(depth, step, normalize(backend, xp.zeros_like(sums)))

    (rows, row_tops, rows_lost), (columns, tops, lost) = shared(a, -1), shared(b, -2)
    sums = backend._dot(rows, columns)
    terms = backend._dot(*(xp.astype(x[1] != ZERO_EXPONENT, sums.dtype) for x in (a, b)))
    enough = depth * 2.0 ** (highest + lowest + kind.fraction_bits + 3)
    doubtful = (rows_lost | lost) & (xp.abs(sums) < enough) & (terms > 0)
    return backend._choose(
        xp.any(doubtful | ~xp.isfinite(sums)),
        exactly,
        lambda: normalize(backend, sums, row_tops + tops),
    )
