"""Arithmetic, roots, signs and rounding to whole numbers."""

from __future__ import annotations

import operator
from typing import Any, Callable

from lowbit._typing import Array
from lowbit.stable._numbers import Complex, Number, Real, exponents, where
from lowbit.stable._table import rule

for _name in ("sub", "mul", "neg", "abs"):
    rule(_name, complex=True)(getattr(operator, _name))
rule("add add_any", complex=True)(operator.add)
rule("div", complex=True)(operator.truediv)
rule("reciprocal", complex=True)(lambda x: 1 / x)
rule("square", complex=True)(lambda x: x * x)
rule("conj conj_physical _conj_physical", complex=True)(lambda x: x.conj())
rule("hypot")(lambda a, b: abs(Complex(a, b)))


def aligned(a: Real, b: Real, reach: int) -> tuple[Any, Any]:
    """As floats that share an exponent, the smaller raised to within 2**-reach of the larger."""
    a, b = a.normal(), b.normal()
    gap = a.exponent - b.exponent
    first = a.plain(a.exponent - gap.clip(-reach, 0))
    return first, b.plain(b.exponent + gap.clip(0, reach))


@rule("sqrt", complex=True)
def sqrt(x: Number) -> Any:
    if isinstance(x, Real):
        m, e = x.parts()
        return x.new(x.xp.sqrt(x.xp.where((e & 1) == 1, m + m, m)), e >> 1)
    larger = sqrt((abs(x) + abs(x.real)) * 0.5)
    smaller = where(larger.mantissa == 0, 0, abs(x.imag) / (larger + larger))
    left = x.real.parts()[0] < 0
    return Complex(where(left, smaller, larger), copysign(where(left, larger, smaller), x.imag))


rule("rsqrt", complex=True)(lambda x: 1 / sqrt(x))


@rule("cbrt")
def cbrt(x: Real) -> Real:
    x = x.normal()
    third = x.exponent // 3
    return x.new(x.xp.copysign(abs(x.plain(3 * third)) ** (1 / 3), x.mantissa), third)


def signs(xp: Any, floats: Array) -> Any:
    """As `xp.sign`, which torch.compile cannot trace for an array of no dimensions."""
    return xp.where(abs(floats) > 0, xp.copysign(xp.ones_like(floats), floats), floats)


@rule("sign sgn", complex=True)
def sign(x: Number) -> Number:
    if isinstance(x, Real):
        return Real(x.backend, signs(x.xp, x.parts()[0]))
    size = abs(x)
    return where(size.mantissa == 0, 0, x / size)


@rule("copysign")
def copysign(a: Real, b: Real) -> Real:
    m, e = a.parts()
    m = a.xp.copysign(m, b.mantissa)
    return Real(a.backend, m, a.xp.broadcast_to(e, m.shape))


def to_whole(function: Callable[[Any], Array], x: Real) -> Real:
    x = x.normal()
    return where(x.exponent > 60, x, Real(x.backend, function(x.clamped(-4, 64))))


for _name in ("floor", "ceil", "trunc", "round"):
    rule(_name)(lambda x, name=_name: to_whole(getattr(x.xp, name), x))
rule("frac")(lambda x: x - to_whole(x.xp.trunc, x))


@rule("atan2")
def atan2(y: Real, x: Real) -> Real:
    y, x = y.normal(), x.normal()
    slight = (x.mantissa > 0) & (y.exponent < x.exponent - 32)
    angle = Real(x.backend, x.xp.atan2(*aligned(y, x, 64)))
    return where(slight, where(slight, y, 0) / x, angle)


@rule("angle", complex=True)
def angle(x: Number) -> Real:
    if isinstance(x, Complex):
        return atan2(x.imag, x.real)
    return atan2(x.imag, x + 0.0)


def largest_exponent(x: Number, axes: tuple[int, ...]) -> Any:
    """Over `axes`, which are kept with size 1 and must not be empty of elements."""
    return x.xp.max(exponents(x), axis=axes, keepdims=True)
