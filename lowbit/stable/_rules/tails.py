"""Special functions whose tails leave the range of floats.

Each is a plain function that stays in range, times an exponential that need not. erfc(30) is
0.0188 * exp(-900): the first factor comes from a short series, and the second from `exp`'s rule.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from lowbit._typing import Array
from lowbit.stable._numbers import Real, where
from lowbit.stable._rules.arithmetic import copysign, sqrt
from lowbit.stable._rules.exponentials import exp, expm1, halves, log, log1p, widened
from lowbit.stable._table import rule

_FAR = 8  # From here on the series of erfcx converges to every digit.
_ROOT_PI = math.sqrt(math.pi)


def _exp_of_square(x: Real, floats: Array, sign: int) -> Real:
    """exp(sign * floats**2), with no rounding of the square."""
    high, low = halves(x, floats)
    factors = exp(Real(x.backend, x.xp.stack([high * high, 2 * high * low, low * low]) * sign))
    return factors[0] * factors[1] * factors[2]


def _erfcx_series(x: Real, far: Array) -> Any:
    """erfcx(far) * far * sqrt(pi)."""
    series: Any = 1.0
    for term in range(x.kind.fraction_bits // 3 * 2 + 1, 0, -2):
        series = 1 - term * series / (2 * far * far)
    return series


@rule("erfc")
def erfc(x: Real) -> Real:
    floats = x.plain()
    far = floats.clip(_FAR, 20_000)
    tail = _exp_of_square(x, far, -1) * (_erfcx_series(x, far) / (far * _ROOT_PI))
    return where(floats > _FAR, tail, Real(x.backend, x.backend._special.erfc(floats)))


@rule("special_erfcx")
def erfcx(x: Real) -> Real:
    floats = x.plain()
    near = floats.clip(-20_000, _FAR)
    near = x.xp.where(x.mantissa == -math.inf, 0.0, near)
    body = _exp_of_square(x, near, 1) * x.backend._special.erfc(near)
    tail = Real(x.backend, _erfcx_series(x, floats.clip(_FAR, 2.0**40)) / _ROOT_PI) / x
    return where(floats > _FAR, tail, where(x.mantissa == -math.inf, math.inf, body))


@rule("special_log_ndtr")
def log_ndtr(x: Real) -> Real:
    t = widened(x) * math.sqrt(0.5)
    size = abs(t)
    left, right = log(erfcx(size) * 0.5) - t * t, log1p(erfc(size) * -0.5)
    return where(x.mantissa < 0, left, right).astype(x.mantissa.dtype)


def _is_huge(x: Real) -> Any:
    return x.parts()[1] > 60


def _is_tiny(x: Real) -> Any:
    return x.parts()[1] < -60


@rule("special_i0e bessel_i0e")
def i0e(x: Real) -> Real:
    plain = Real(x.backend, x.backend._special.i0e(x.clamped(-100, 100)))
    return where(_is_huge(x), 1 / sqrt(abs(x) * math.tau), plain)


@rule("special_i1e bessel_i1e")
def i1e(x: Real) -> Real:
    plain = Real(x.backend, x.backend._special.i1e(x.clamped(-100, 100)))
    far = copysign(1 / sqrt(abs(x) * math.tau), x)
    return where(_is_huge(x), far, where(_is_tiny(x), x * 0.5, plain))


rule("i0 special_modified_bessel_i0")(lambda x: i0e(x) * exp(abs(x)))
rule("special_i1 special_modified_bessel_i1")(lambda x: i1e(x) * exp(abs(x)))


def _scaled_k(order: int, x: Real) -> Real:
    """The Bessel function K of order 0 or 1, times exp(x)."""
    function = getattr(x.backend._special, f"scaled_modified_bessel_k{order}")
    plain = Real(x.backend, function(x.clamped(-100, 100)))
    near = 1 / x if order else -log(x * 0.5) - np.euler_gamma
    found = where(_is_tiny(x) & (x.mantissa > 0), near, plain)
    return where(_is_huge(x) & (x.mantissa > 0), sqrt(math.pi / 2 / x), found)


for _order in (0, 1):
    rule(f"special_scaled_modified_bessel_k{_order}")(functools.partial(_scaled_k, _order))
    rule(f"special_modified_bessel_k{_order}")(
        lambda x, order=_order: _scaled_k(order, x) * exp(-where(x.mantissa < 0, 0, x))
    )


_TERMS = 24  # Of each continued fraction. They are used only where far fewer would do.


def _log_of_gamma_density(a: Real, x: Real) -> Real:
    """log(x**a * exp(-x) / gamma(a + 1)). For a large `a`, Stirling's series cancels by hand."""
    xp, size = a.xp, a.clamped(-100, 100)
    small = a * log(x) - x - a.backend._special.gammaln(size + 1)
    gap = (x - a) / a
    logarithm = where(abs(gap.plain()) < 0.5, log1p(gap), log(x / a))
    inverse = 1 / size.clip(20, None)
    rest: Any = 0.0
    for coefficient in (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        rest = rest * inverse * inverse + coefficient
    large = a * (logarithm - gap) - log(a * math.tau) * 0.5 - rest * inverse
    return where(xp.isfinite(size) & (size > 20), large, small)


def _lower_fraction(a: Array, x: Array) -> Any:
    """The density over the lower incomplete gamma function, for `x` well below `a`."""
    rest: Any = 0.0
    for n in range(_TERMS, 1, -1):
        rest = (a + n - 1) / (a + (2 * n - 1) + n * (x / (a + 2 * n - rest))) * x
    return 1 - x / (a + 1 + x / (a + 2 - rest))


def _upper_fraction(a: Array, x: Array) -> Any:
    """`a` times the density over the upper one, for `x` well above `a`."""
    rest: Any = 0.0
    for n in range(_TERMS, 0, -1):
        rest = n * (n - a) / (x - a + (2 * n + 1) - rest)
    return x - a + 1 - rest


def _incomplete_gamma(upper: bool, a: Real, x: Real) -> Real:
    """The framework's function, and a continued fraction wherever that comes near to underflow."""
    dtype, xp, special = a.mantissa.dtype, a.xp, a.backend._special
    a, x = widened(a).normal(), widened(x).normal()
    regular = (a.mantissa > 0) & (x.mantissa > 0) & xp.isfinite(a.mantissa + x.mantissa)
    # Near zero the upper function is proportional to `a`.
    slight = regular & _is_tiny(a)
    given, a = a, where(slight, 2.0**-61, a)
    size, place = a.clamped(-100, 100), x.clamped(-100, 100)
    plain = (special.gammaincc if upper else special.gammainc)(size, place)
    in_tail = regular & (plain < 2.0 ** -(a.kind.bias * 2 // 3))
    size, place = (xp.where(regular, each, 1.0) for each in (size, place))
    logs = _log_of_gamma_density(where(regular, a, 1), where(regular, x, 1))
    if upper:
        tail = exp(logs) * a / _upper_fraction(size, place)
        found = where(in_tail & (place > size + 1), tail, Real(a.backend, plain))
        found = where(regular & _is_tiny(x), -expm1(logs + _near_zero(a)), found)
        found = where(slight, found * given / a, found)
    else:
        tail = exp(logs) / _lower_fraction(size, place)
        found = where(regular & (in_tail | _is_tiny(x)), tail, Real(a.backend, plain))
        found = where(slight, 1, found)
    beyond = regular & (a.exponent > 100) & (x.exponent > 100)  # Their ratio is lost.
    return where(beyond, math.nan, found).astype(dtype)


def _near_zero(a: Real) -> Real:
    """-log(gamma(a + 1)) where `a + 1` rounds to 1, and so has left it out."""
    return where(a.plain() + 1 == 1, a * np.euler_gamma, 0)


rule("igamma")(functools.partial(_incomplete_gamma, False))
rule("igammac")(functools.partial(_incomplete_gamma, True))
