"""Exponentials, logarithms, powers, and the functions that are built from them.

exp(1000) is 2**(1000 / ln 2) = 2**1442.695. The nearest whole number, 1443, becomes the exponent,
and 2**-0.305 the mantissa. That product must be exact for the fraction to keep its digits, so it is
made in float64, or else from pieces short enough to multiply without rounding.
"""

from __future__ import annotations

import decimal
import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, Callable

from lowbit._typing import Array
from lowbit.stable._numbers import Complex, Number, Operand, Real, number, where
from lowbit.stable._portable import FLOAT32, FLOAT64, MAX_EXPONENT, Float, float_of
from lowbit.stable._rules.arithmetic import angle, copysign, signs, sqrt
from lowbit.stable._rules.order import maximum
from lowbit.stable._table import rule

_LN2 = Fraction(decimal.Context(prec=50).ln(2))
_LOG2_E = 1 / _LN2
_LOG10_2 = Fraction(decimal.Context(prec=50).log10(2))
_PAST_THE_LIMIT = 1.25 * MAX_EXPONENT


def _half_precision(kind: Float) -> int:
    """Two floats of this many bits, or one and another of one more, have an exact product."""
    return (kind.fraction_bits + 1) // 2


@functools.cache
def _pieces(constant: Fraction, bits: int, count: int) -> tuple[float, ...]:
    """Floats that add up to `constant`. All but the last have at most `bits` bits."""
    if count == 1:
        return (float(constant),)
    unit = Fraction(2) ** (math.frexp(constant)[1] - bits)
    head = round(constant / unit) * unit
    return (float(head), *_pieces(constant - head, bits, count - 1))


def halves(x: Real, floats: Array) -> tuple[Any, Any]:
    backend, kind = x.backend, float_of(floats)
    bits = backend.bitcast(floats, getattr(x.xp, kind.integer))
    mask = -1 << (kind.fraction_bits + 1 - _half_precision(kind))
    high = backend.bitcast(bits & mask, floats.dtype)
    return high, floats - high


def widened(x: Real) -> Real:
    return x.astype(x.backend._widest(x.mantissa))


def _two_to_the_sum(like: Real, terms: Iterable[Array], factor: Array | float = 1.0) -> Real:
    """`factor` * 2**sum(terms). Whole parts are added as integers, so no fraction is lost."""
    xp, whole, fraction = like.xp, 0, 0.0
    for term in terms:
        nearest = xp.round(term)
        whole, fraction = whole + xp.astype(nearest, xp.int32), fraction + (term - nearest)
    nearest = xp.round(fraction)
    floats = factor * xp.exp((fraction - nearest) * float(_LN2))
    return like.new(xp.astype(floats, like.mantissa.dtype), whole + xp.astype(nearest, xp.int32))


def _exponential(x: Real, log2_base: Fraction) -> Real:
    xp, limit = x.xp, _PAST_THE_LIMIT / float(log2_base)
    floats = x.plain().clip(-limit, limit)
    infinity = xp.where(x.mantissa == math.inf, x.mantissa, 1.0)
    wide = x.backend._widest(floats)
    if log2_base == 1 or wide != floats.dtype:
        return _two_to_the_sum(x, [xp.astype(floats, wide) * float(log2_base)], infinity)
    bits = _half_precision(x.kind)
    pieces = _pieces(log2_base, bits, 2 + 31 // bits)
    both = halves(x, floats)
    return _two_to_the_sum(x, [h * piece for piece in pieces[::-1] for h in both[::-1]], infinity)


def _plainly(function: Callable[[Any], Array], x: Real) -> Real:
    """For where `function` has no need of an exponent, or is flat."""
    return Real(x.backend, function(x.plain()))


def odd(function: Callable[[Any], Array], x: Real, slope: float = 1.0) -> Real:
    """For a function that is a straight line near zero."""
    x = x.normal()
    return where(x.exponent < -60, x if slope == 1 else x * slope, _plainly(function, x))


@rule("polar")
def polar(size: Real, turn: Real) -> Complex:
    """The angle is NaN past the range of plain floats, where it has no digits left."""
    return Complex(size * _plainly(size.xp.cos, turn), size * odd(size.xp.sin, turn))


@rule("exp", complex=True)
def exp(x: Number) -> Any:
    return polar(exp(x.real), x.imag) if isinstance(x, Complex) else _exponential(x, _LOG2_E)


@rule("exp2")
def exp2(x: Real) -> Real:
    return _exponential(x, Fraction(1))


@rule("ldexp")
def ldexp(x: Real, power: Real) -> Real:
    return x * exp2(power)


@rule("expm1")
def expm1(x: Real) -> Real:
    return where(x.plain() > 60, exp(x), odd(x.xp.expm1, x))


_OF_TWO = {"log": _LN2, "log2": Fraction(1), "log10": _LOG10_2}
_LOGS_OF_TWO = {
    (name, kind): _pieces(of_two, _half_precision(kind), 2)
    for name, of_two in _OF_TWO.items()
    for kind in (FLOAT32, FLOAT64)
}


def _logarithm(name: str, x: Number) -> Any:
    if isinstance(x, Complex):
        turn = angle(x)
        return Complex(_logarithm(name, abs(x)), turn * float(_OF_TWO[name] / _LN2))
    xp, x = x.xp, x.normal()
    shift = xp.where(abs(x.exponent) < 100, 0, x.exponent)
    high, low = _LOGS_OF_TWO[name, x.kind]
    count = xp.astype(shift, x.mantissa.dtype)
    return Real(x.backend, count * high + (getattr(xp, name)(x.plain(shift)) + count * low))


log, log2, log10 = (
    rule(name, complex=True)(functools.partial(_logarithm, name)) for name in _OF_TWO
)


@rule("log1p")
def log1p(x: Real) -> Real:
    x = x.normal()
    return where(x.exponent > 60, log(x), odd(x.xp.log1p, x))


@rule("logaddexp")
def logaddexp(a: Real, b: Real, base_two: bool = False) -> Real:
    top, gap = maximum(a, b), -abs(a - b)
    rest = log1p(exp2(gap)) / float(_LN2) if base_two else log1p(exp(gap))
    return where(a.xp.isfinite(top.mantissa), top + rest, top)


rule("logaddexp2")(functools.partial(logaddexp, base_two=True))


@rule("sigmoid logistic")
def sigmoid(x: Real) -> Real:
    small = exp(-abs(x))
    return where(x.mantissa < 0, small, 1) / (small + 1)


@rule("xlogy")
def xlogy(x: Real, y: Real) -> Real:
    return where((x.parts()[0] == 0) & ~x.xp.isnan(y.mantissa), 0, x * log(y))


@rule("sinh")
def sinh(x: Real) -> Real:
    return where(abs(x.plain()) > 40, copysign(exp(abs(x)) * 0.5, x), odd(x.xp.sinh, x))


@rule("cosh")
def cosh(x: Real) -> Real:
    return where(abs(x.plain()) > 40, exp(abs(x)) * 0.5, _plainly(x.xp.cosh, x))


@rule("asinh")
def asinh(x: Real) -> Real:
    x = x.normal()
    return where(x.exponent > 40, copysign(log(abs(x)) + float(_LN2), x), odd(x.xp.asinh, x))


@rule("acosh")
def acosh(x: Real) -> Real:
    x = x.normal()
    return where(x.exponent > 40, log(x) + float(_LN2), _plainly(x.xp.acosh, x))


for _name in ("tanh", "atan", "asin", "atanh"):
    rule(_name)(lambda x, name=_name: odd(getattr(x.xp, name), x))
rule("acos")(lambda x: _plainly(x.xp.acos, x))
rule("erf")(lambda x: odd(x.backend._special.erf, x, 2 / math.sqrt(math.pi)))


def _real_power(x: Real, y: Real) -> Real:
    """With |x| = m * 2**e and m near 1, it is 2**(y * e) * m**y."""
    dtype, xp = x.mantissa.dtype, x.xp
    x, y = widened(x).normal(), widened(y)
    power = y.clamped(-100, 100)
    regular = xp.isfinite(x.mantissa) & (x.mantissa != 0) & xp.isfinite(power)
    # Signs, NaN and the special cases are those of a base that is on the same side of 1.
    factor = xp.pow(xp.where(regular, signs(xp, x.mantissa), x.clamped(-2, 2)), power)

    low = abs(x.mantissa) < math.sqrt(0.5)
    m = xp.where(regular, xp.where(low, 2 * abs(x.mantissa), abs(x.mantissa)), 1.0)
    e = xp.where(regular, xp.where(low, x.exponent - 1, x.exponent), 0)
    power = xp.where(regular, power, 0.0)
    rough = power * (xp.astype(e, m.dtype) + xp.log2(m))
    beyond = abs(rough) > _PAST_THE_LIMIT
    power = xp.where(beyond, 0.0, power)

    # m**y is (m**(y / n))**n, for a power of two n that keeps the inner one in range.
    halvings = x.new(power * xp.log2(m) / (x.kind.bias - 8)).exponent.clip(0, None)
    times = x.new(xp.ones_like(power), halvings).plain()
    inner = xp.pow(m, power / times)
    inner_m, inner_e = x.new(inner).parts()
    once = halvings == 0
    terms = [
        xp.where(once, 0.0, times * xp.log2(inner_m)),
        xp.where(once, 0.0, times * xp.astype(inner_e, m.dtype)),
        xp.where(beyond, signs(xp, rough) * _PAST_THE_LIMIT, 0.0),
    ]
    for digits in (abs(e) & 0x3FF, abs(e) & 0xFFC00, abs(e) & -0x100000):
        terms += [h * xp.astype(digits * xp.sign(e), m.dtype) for h in halves(x, power)]
    result = _two_to_the_sum(x, terms, xp.where(once, factor * inner, factor))
    in_range = regular & (abs(e) < 100) & (abs(rough) < 100)
    plain = Real(x.backend, xp.pow(x.plain(), power))
    return where(in_range, plain, result).astype(dtype)


def _whole_power(x: Number, count: int) -> Number:
    if count <= 0:
        return _whole_power(1 / x, -count) if count else number(1, x).broadcast_to(x.shape)
    if count == 1:
        return x
    half = _whole_power(x * x, count // 2)
    return half * x if count % 2 else half


def power(x: Number, y: Operand) -> Any:
    """`y` may be a Python scalar."""
    if isinstance(y, (int, float)):
        if abs(y) == 0.5:
            return sqrt(x) if y > 0 else 1 / sqrt(x)
        if abs(y) <= (4 if isinstance(x, Real) else 2**20) and y == int(y):
            return _whole_power(x, int(y))
        if isinstance(y, int) and 2**24 < abs(y) < 2**48 and y % 2**24:  # float32 would round it.
            low = y % 2**24 if y > 0 else -(-y % 2**24)
            return power(x, y - low) * power(x, low)
    y = number(y, x)
    if isinstance(x, Real) and isinstance(y, Real):
        return _real_power(x, y)
    size, turn = abs(x), angle(x)
    length = _real_power(size, y.real)
    turned = polar(length * exp(-turn * y.imag), turn * y.real + log(size) * y.imag)
    return where(abs(y).parts()[0] == 0, 1, where(size.parts()[0] == 0, length, turned))
