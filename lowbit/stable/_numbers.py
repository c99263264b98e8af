"""Arrays of numbers with no limit on the exponent: what every rule takes and gives.

A `Real` holds 12 as the mantissa 0.75 and the exponent 4. Its square is 0.5625 and 8, and nothing
but the int32 exponent grows however often that is repeated. Floats that no kernel has touched yet
stay as they are, with no exponents. A `Complex` is two of them.

Arrays come in as `Array`. They go out as `Any`, since each backend needs them back as its own.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Callable, TypeVar, Union

import numpy as np

from lowbit._typing import Array, DType, Shape
from lowbit.backend import Backend
from lowbit.stable._ops import ADD, MATMUL, MULTIPLY, NORMALIZE, TO_PLAIN, run
from lowbit.stable._portable import (
    FLOAT32,
    MAX_EXPONENT,
    MIN_EXPONENT,
    NON_FINITE_EXPONENT,
    ZERO_EXPONENT,
    Float,
    Parts,
    float_of,
)

Shift = Union[int, Array]
Move = Callable[[Any], Array]
"""A function that only moves or repeats elements."""
NumberT = TypeVar("NumberT", bound="_Arithmetic")


class _Arithmetic:
    """What follows from `map`, `real`, and the operators that each kind of number has."""

    __slots__ = ()

    if TYPE_CHECKING:

        @property
        def real(self) -> Real: ...
        def map(self: NumberT, move: Move) -> NumberT: ...

    def __radd__(self: Any, other: Operand) -> Any:
        return self + other

    def __rmul__(self: Any, other: Operand) -> Any:
        return self * other

    def __sub__(self: Any, other: Operand) -> Any:
        return self + -number(other, self)

    def __rsub__(self: Any, other: Operand) -> Any:
        return -self + other

    def __rtruediv__(self: Any, other: Operand) -> Any:
        return number(other, self) / self

    def __getitem__(self: NumberT, index: object) -> NumberT:
        return self.map(operator.itemgetter(index))

    def reshape(self: NumberT, shape: Sequence[int]) -> NumberT:
        return self.map(lambda part: part.reshape(tuple(shape)))

    def permute(self: NumberT, axes: Sequence[int]) -> NumberT:
        return self.map(lambda part: self.xp.permute_dims(part, tuple(axes)))

    def moveaxis(self: NumberT, source: int, destination: int) -> NumberT:
        return self.map(lambda part: self.xp.moveaxis(part, source, destination))

    def broadcast_to(self: NumberT, shape: Sequence[int]) -> NumberT:
        return self.map(lambda part: self.xp.broadcast_to(part, tuple(shape)))

    def flip(self: NumberT, *axes: int) -> NumberT:
        return self.map(lambda part: self.xp.flip(part, axis=axes))

    @property
    def transposed(self: NumberT) -> NumberT:
        return self.map(lambda part: part.mT)

    @property
    def shape(self) -> Shape:
        return tuple(self.real.mantissa.shape)

    @property
    def ndim(self) -> int:
        return self.real.mantissa.ndim

    @property
    def xp(self) -> Any:
        return self.real.backend.xp

    def arange(self, count: int) -> Any:
        """Indices on the device of these numbers."""
        return self.xp.arange(count, device=self.real.backend.device(self.real.mantissa))


class Real(_Arithmetic):
    """`mantissa` times two to `exponent`, normalised; or plain floats, if `exponent` is None.

    `fresh` says that a kernel has just made both arrays, so that nothing else refers to them.
    """

    __slots__ = ("backend", "exponent", "fresh", "mantissa")
    mantissa: Any
    exponent: Any

    def __init__(
        self, backend: Backend, mantissa: Array, exponent: Array | None = None, fresh: bool = False
    ) -> None:
        self.backend, self.mantissa, self.exponent, self.fresh = backend, mantissa, exponent, fresh

    @property
    def real(self) -> Real:
        return self

    @property
    def imag(self) -> Real:
        return Real(self.backend, self.xp.zeros_like(self.mantissa))

    @property
    def kind(self) -> Float:
        return float_of(self.mantissa)

    def new(self, floats: Array, shift: Array | None = None) -> Real:
        """Any floats, times two to `shift`."""
        return Real(self.backend, *run(self.backend, NORMALIZE, (floats, shift)), True)

    def normal(self) -> Real:
        return self.new(self.mantissa) if self.exponent is None else self

    def parts(self) -> Parts:
        x = self.normal()
        return x.mantissa, x.exponent

    def frexp(self) -> Parts:
        """As `parts`, but zeros and non-finite numbers have the exponent 0."""
        m, e = self.parts()
        return m, self.xp.where((e < MIN_EXPONENT) | (e > MAX_EXPONENT), 0, e)

    def plain(self, down: Shift | None = None) -> Any:
        """The nearest floats, after a division by two to `down`."""
        if down is None and self.exponent is None:
            return self.mantissa
        m, e = self.parts()
        return run(self.backend, TO_PLAIN, (m, e if down is None else e - down))[0]

    def clamped(self, low: int, high: int) -> Any:
        """As floats, with each exponent brought into [low, high]."""
        m, e = self.parts()
        return run(self.backend, TO_PLAIN, (m, e.clip(low, high)))[0]

    def shifted(self, shift: Shift) -> Real:
        m, e = self.parts()
        return self.new(m, e + shift)

    def unfit(self, kind: Float) -> Any:
        """Where a value is finite and not zero, and yet is no normal float of this kind."""
        e = self.parts()[1]
        above = (e > kind.bias + 1) & (e <= MAX_EXPONENT)
        return above | ((e < 2 - kind.bias) & (e != ZERO_EXPONENT))

    def astype(self, dtype: DType) -> Real:
        """Rounded to the precision of `dtype`. 16-bit mantissas are held as float32."""
        if dtype == self.mantissa.dtype:
            return self
        m, e = self.parts()
        xp, backend = self.xp, self.backend
        if xp.finfo(dtype).bits >= 32:
            return self.new(xp.astype(m, dtype), e)
        if backend.is_concrete(m):
            return self.new(xp.astype(xp.astype(m, dtype), xp.float32), e)
        # A compiler drops such a pair of casts, and a mantissa would later be rounded up to 1.
        m, dropped = xp.astype(m, xp.float32), 23 + round(math.log2(xp.finfo(dtype).eps))
        bits = backend.bitcast(m, xp.int32)
        bits = (bits + ((bits >> dropped) & 1) + (2 ** (dropped - 1) - 1)) & -(2**dropped)
        return self.new(xp.where(xp.isnan(m), m, backend.bitcast(bits, xp.float32)), e)

    def map(self, move: Move) -> Real:
        exponent = None if self.exponent is None else move(self.exponent)
        return Real(self.backend, move(self.mantissa), exponent)

    def conj(self) -> Real:
        return self

    def __neg__(self) -> Real:
        return Real(self.backend, -self.mantissa, self.exponent)

    def __abs__(self) -> Real:
        return Real(self.backend, abs(self.mantissa), self.exponent)

    def _kernel(self, operation: int, other: Real) -> Real:
        a, b = (self.mantissa, self.exponent), (other.mantissa, other.exponent)
        return Real(self.backend, *run(self.backend, operation, a, b), True)

    def __add__(self, other: Operand) -> Any:
        other = number(other, self)
        return self._kernel(ADD, other) if isinstance(other, Real) else other + self

    def __mul__(self, other: Operand) -> Any:
        other = number(other, self)
        return self._kernel(MULTIPLY, other) if isinstance(other, Real) else other * self

    def __matmul__(self, other: Number) -> Any:
        """Of stacks of matrices that are not empty, with one batch axis each."""
        if isinstance(other, Real):
            return self._kernel(MATMUL, other)
        return Complex(self @ other.real, self @ other.imag)

    def __truediv__(self, other: Operand) -> Any:
        other = number(other, self)
        if isinstance(other, Complex):
            return self * other.conj() / other.squared_size()
        (m, e), (other_m, other_e) = self.parts(), other.parts()
        return self.new(m / other_m, e - other_e)

    def squared_size(self) -> Real:
        return self * self


class Complex(_Arithmetic):
    """Its two parts have exponents of their own, so that neither can swamp the other."""

    __slots__ = ("imag", "real")
    real: Real

    def __init__(self, real: Real, imag: Real) -> None:
        self.real, self.imag = real, imag

    def _both(self, function: Callable[[Real], Real]) -> Complex:
        return Complex(function(self.real), function(self.imag))

    def normal(self) -> Complex:
        return self._both(Real.normal)

    def plain(self, down: Shift | None = None) -> Any:
        return self.real.backend._complex(self.real.plain(down), self.imag.plain(down))

    def shifted(self, shift: Shift) -> Complex:
        return self._both(lambda part: part.shifted(shift))

    def unfit(self, kind: Float) -> Any:
        return self.real.unfit(kind) | self.imag.unfit(kind)

    def astype(self, dtype: DType) -> Complex:
        """`dtype` is that of each part."""
        return self._both(lambda part: part.astype(dtype))

    def map(self, move: Move) -> Complex:
        return self._both(lambda part: part.map(move))

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __neg__(self) -> Complex:
        return self._both(Real.__neg__)

    def __abs__(self) -> Real:
        top = exponents(self)
        return self.real.new(self.xp.hypot(self.real.plain(top), self.imag.plain(top)), top)

    def __add__(self, other: Operand) -> Complex:
        other = number(other, self)
        return Complex(self.real + other.real, self.imag + other.imag)

    def _product(self, other: Number, times: Callable[[Real, Real], Real]) -> Complex:
        if isinstance(other, Real):
            return self._both(lambda part: times(part, other))
        real = times(self.real, other.real) - times(self.imag, other.imag)
        return Complex(real, times(self.real, other.imag) + times(self.imag, other.real))

    def __mul__(self, other: Operand) -> Complex:
        return self._product(number(other, self), Real.__mul__)

    def __matmul__(self, other: Number) -> Complex:
        return self._product(other, Real.__matmul__)

    def __truediv__(self, other: Operand) -> Complex:
        other = number(other, self)
        if isinstance(other, Real):
            return self._both(lambda part: part / other)
        return self * other.conj() / other.squared_size()

    def squared_size(self) -> Real:
        return self.real * self.real + self.imag * self.imag


Number = Union[Real, Complex]
Operand = Union[Number, complex, Array]
"""A number, a Python scalar, or a real array."""


def components(x: Number) -> tuple[Real, ...]:
    return (x.real, x.imag) if isinstance(x, Complex) else (x,)


def from_plain(backend: Backend, x: Array) -> Number:
    """An array of floats or complex numbers. 16-bit floats become float32."""
    xp = backend.xp
    if backend.dtype_name(x).startswith("complex"):
        return Complex(from_plain(backend, xp.real(x)).real, from_plain(backend, xp.imag(x)).real)
    return Real(backend, xp.astype(x, xp.float32) if x.dtype.itemsize < 4 else x)


def scalar_parts(value: float, kind: Float) -> tuple[float, int]:
    """A Python float, or an int of any size, with its mantissa rounded to `kind`."""
    extra = max(0, value.bit_length() - 1000) if isinstance(value, int) else 0
    m, e = math.frexp(value / 2**extra)
    if m == 0 or not math.isfinite(m):
        return m, NON_FINITE_EXPONENT if m else ZERO_EXPONENT
    m, carry = math.frexp(np.float32(m) if kind is FLOAT32 else m)
    return m, e + carry + extra


def number(value: Operand, like: Number) -> Number:
    """A number as it is; a Python scalar or a real array, in the precision of `like`."""
    if isinstance(value, (Real, Complex)):
        return value
    if isinstance(value, complex):
        return Complex(number(value.real, like).real, number(value.imag, like).real)
    backend, sample = like.real.backend, like.real.mantissa
    xp = backend.xp
    if not isinstance(value, (int, float)):
        return Real(backend, xp.astype(value, sample.dtype))
    m, e = scalar_parts(value, float_of(sample))
    device = backend.device(sample)
    mantissa = xp.full((), m, dtype=sample.dtype, device=device)
    return Real(backend, mantissa, xp.full((), e, dtype=xp.int32, device=device))


def exponents(x: Number) -> Any:
    """Of each element, or of its larger part."""
    real = x.real.parts()[1]
    return real if isinstance(x, Real) else x.xp.maximum(real, x.imag.parts()[1])


def rearranged(move: Callable[..., Any], *operands: Number, fills: bool = False) -> Any:
    """``move(*operands)``, which only moves elements, or also `fills` some places with zeros.

    It gives an array or a list of them.
    """
    if Complex in map(type, operands):
        real = rearranged(move, *(x.real for x in operands), fills=fills)
        imag = rearranged(move, *(x.imag for x in operands), fills=fills)
        return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)
    first = operands[0].real
    if first.exponent is None and all(x.real.exponent is None for x in operands):
        moved = move(*(x.real.mantissa for x in operands))
        if isinstance(moved, (list, tuple)):
            return [Real(first.backend, floats) for floats in moved]
        return Real(first.backend, moved)
    mantissas, powers = zip(*[x.real.parts() for x in operands])
    m, e = move(*mantissas), move(*powers)

    def joined(m: Array, e: Array) -> Real:
        return first.new(m, e) if fills else Real(first.backend, m, e)

    return list(map(joined, m, e)) if isinstance(m, (list, tuple)) else joined(m, e)


def where(condition: Array, a: Operand, b: Operand) -> Any:
    like: Any = a if isinstance(a, (Real, Complex)) else b
    return rearranged(
        lambda *both: like.xp.where(condition, *both), number(a, like), number(b, like)
    )


def concatenate(operands: Sequence[Number], axis: int) -> Number:
    return rearranged(lambda *parts: operands[0].xp.concat(parts, axis=axis), *operands)
