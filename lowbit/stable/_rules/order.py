"""Comparisons, extremes and sorting.

To sort 2**900, -2**-900 and 3, `ranked` gives plain floats in the same order, which stand for the
ranks 2, -0 and 1 of their sizes. The framework sorts those, and `restore` looks the numbers up.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Callable

from lowbit._typing import Array
from lowbit.stable._numbers import Complex, Number, Real, concatenate, where
from lowbit.stable._portable import OVERFLOW_EXPONENT, ZERO_EXPONENT
from lowbit.stable._table import rule


def comparable(a: Real, b: Real) -> tuple[Any, Any]:
    """Floats that compare as `a` and `b` do."""
    (m, e), (other_m, other_e) = a.parts(), b.parts()
    return a.xp.where(e < other_e, m * 0.25, m), a.xp.where(other_e < e, other_m * 0.25, other_m)


def _compare(holds: Callable[[Any, Any], Any], a: Real, b: Real) -> Any:
    return holds(*comparable(a, b))


less, less_equal, greater, greater_equal = (
    rule(name)(functools.partial(_compare, getattr(operator, name)))
    for name in ("lt", "le", "gt", "ge")
)


@rule("eq", complex=True)
def equal(a: Number, b: Number) -> Any:
    same = _compare(operator.eq, a.real, b.real)
    if isinstance(a, Complex) or isinstance(b, Complex):
        return same & _compare(operator.eq, a.imag, b.imag)
    return same


rule("ne", complex=True)(lambda a, b: ~equal(a, b))


def _pick(beats: Callable[[Real, Real], Any], keep_nan: bool, a: Real, b: Real) -> Real:
    a, b = a.normal(), b.normal()
    return where(beats(a, b) | a.xp.isnan((a if keep_nan else b).mantissa), a, b)


maximum = rule("maximum")(functools.partial(_pick, greater_equal, True))
minimum = rule("minimum")(functools.partial(_pick, less_equal, True))
rule("fmax")(functools.partial(_pick, greater_equal, False))
rule("fmin")(functools.partial(_pick, less_equal, False))


def contenders(x: Real, axes: tuple[int, ...]) -> tuple[Any, Any]:
    """Floats whose maxima over `axes` lie where those of `x` do, and the maxima's exponents."""
    xp, (m, e) = x.xp, x.parts()
    size = e.clip(None, OVERFLOW_EXPONENT) - ZERO_EXPONENT
    key = xp.where(m < 0, -size, size)
    top = xp.max(key, axis=axes, keepdims=True)
    return xp.where((key == top) | xp.isnan(m), m, -math.inf), abs(top) + ZERO_EXPONENT


def largest(x: Real, axes: tuple[int, ...]) -> Real:
    """Keeps `axes`, with size 1."""
    floats, exponent = contenders(x, axes)
    return x.new(x.xp.max(floats, axis=axes, keepdims=True), exponent)


def smallest(x: Real, axes: tuple[int, ...]) -> Real:
    return -largest(-x, axes)


def ranked(operands: Sequence[Real]) -> tuple[list[Any], Callable[[Array], Real]]:
    """Floats in the same order as the numbers, and a function that turns them back.

    Any operation that only compares and selects can then run as it is. Zeros, infinities and NaN
    stand for themselves, and any other number for the rank of its magnitude, with its sign.
    """
    flat = concatenate([x.reshape((math.prod(x.shape),)) for x in operands], 0).real
    xp, backend, (m, e) = flat.xp, flat.backend, flat.parts()
    if m.shape[0] == 0:
        return [x.mantissa for x in operands], lambda floats: Real(backend, floats)
    integer, first = getattr(xp, flat.kind.integer), flat.kind.min_normal_bits
    order = xp.argsort(abs(m), stable=True)
    order = order[xp.argsort(e[order], stable=True)]
    table = abs(flat[order])
    places = xp.arange(m.shape[0], dtype=integer, device=backend.device(m))
    repeats = equal(table, table[(places - 1).clip(0, None)])
    groups = xp.cumulative_sum(xp.astype(~repeats, integer))
    ranks = xp.astype(xp.searchsorted(groups, groups), integer)
    ranks = backend._scatter(xp.zeros_like(ranks), order, ranks, False)
    stand_ins = xp.copysign(backend.bitcast(ranks + first, m.dtype), m)
    stand_ins = xp.where((m == 0) | ~xp.isfinite(m), m, stand_ins)

    def restore(floats: Array) -> Real:
        found = table[(backend.bitcast(abs(floats), integer) - first).clip(0, len(m) - 1)]
        itself = (floats == 0) | ~xp.isfinite(floats)
        return flat.new(
            xp.where(itself, floats, xp.copysign(found.mantissa, floats)), found.exponent
        )

    pieces, start = [], 0
    for x in operands:
        pieces.append(stand_ins[start : start + math.prod(x.shape)].reshape(x.shape))
        start += math.prod(x.shape)
    return pieces, restore
