"""Elimination, which is exact in every entry's exponent, and the factorisations, which are not."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

from lowbit.stable._numbers import Complex, Number, concatenate, exponents, from_plain, where
from lowbit.stable._portable import MAX_EXPONENT, MIN_EXPONENT
from lowbit.stable._rules.arithmetic import sign
from lowbit.stable._rules.exponentials import log
from lowbit.stable._rules.order import contenders
from lowbit.stable._rules.products import matmul
from lowbit.stable._rules.reductions import product
from lowbit.stable._table import rule

_exact = functools.partial(rule, "elimination", pointwise=False, complex=True)
_scaled = functools.partial(rule, "factorisations", pointwise=False, complex=True)

_BLOCK = 64  # Larger problems are halved, which leaves most of the work to the matrix product.


def _is_zero(x: Number) -> Any:
    return exponents(x) < MIN_EXPONENT


def _rows(x: Number, order: Any) -> Any:
    """Row `order[i]` of each matrix as its row `i`."""
    index = x.xp.broadcast_to(order[..., None], (*order.shape, x.shape[-1]))
    return x.map(lambda part: x.xp.take_along_axis(part, index, axis=-2))


@_exact("lu")
def lu(a: Number) -> tuple[Any, Any, Any]:
    """With partial pivoting: both factors in one matrix, LAPACK's pivots from 0, the row order."""
    *batch, height, width = a.shape
    xp, backend, steps = a.xp, a.real.backend, min(height, width)
    if steps > _BLOCK:
        return _lu_by_halves(a, steps // 2)
    rows, columns = (backend._arange(n, a.real.mantissa) for n in (height, width))

    def step(k: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        a, pivots, order = state
        column = a[..., k]
        size = abs(column.real) + abs(column.imag) if isinstance(a, Complex) else abs(column)
        floats = contenders(where(rows >= k, size, -1), (-1,))[0]
        best = xp.astype(xp.argmax(floats, axis=-1, keepdims=True), rows.dtype)
        swap = xp.where(rows == k, best, xp.where(rows == best, k, rows))
        a = _rows(a, swap)
        row, column = a[..., k, :][..., None, :], a[..., k][..., None]
        pivot, below = row[..., k][..., None], rows[:, None] > k
        factors = where(below, column, 0) / where(_is_zero(pivot), 1, pivot)
        rest = where(columns == k, factors, a - factors * where(columns > k, row, 0))
        a = where(below & (columns >= k), rest, a)
        pivots = xp.where(rows[:steps] == k, best, pivots)
        return a, pivots, xp.take_along_axis(order, swap, axis=-1)

    order = xp.broadcast_to(rows, (*batch, height))
    return backend._fold(steps, step, (a.normal(), order[..., :steps], order))


def _lu_by_halves(a: Number, half: int) -> tuple[Any, Any, Any]:
    xp = a.xp
    left, pivots, order = lu(a[..., :half])
    right = _rows(a[..., half:], order)
    top = solve_triangular(left[..., :half, :], right[..., :half, :], lower=True, unit=True)
    corner, more_pivots, reorder = lu(right[..., half:, :] - matmul(left[..., half:, :], top))
    upper = concatenate([left[..., :half, :], top], -1)
    lower = concatenate([_rows(left[..., half:, :], reorder), corner], -1)
    later = xp.take_along_axis(order[..., half:], reorder, axis=-1)
    return (
        concatenate([upper, lower], -2),
        xp.concat([pivots, more_pivots + half], axis=-1),
        xp.concat([order[..., :half], later], axis=-1),
    )


@_exact("solve_triangular")
def solve_triangular(a: Number, b: Number, lower: bool, unit: bool) -> Any:
    """x in a @ x = b, for operands with the same batch axes. It reads one triangle of `a`."""
    if not lower:
        return solve_triangular(a.flip(-2, -1), b.flip(-2), True, unit).flip(-2)
    size, backend = a.shape[-1], a.real.backend
    if size > _BLOCK:
        half = size // 2
        top = solve_triangular(a[..., :half, :half], b[..., :half, :], True, unit)
        rest = b[..., half:, :] - matmul(a[..., half:, :half], top)
        return concatenate([top, solve_triangular(a[..., half:, half:], rest, True, unit)], -2)
    rows = backend._arange(size, a.real.mantissa)[:, None]

    def step(k: Any, x: Any) -> Any:
        row, column = x[..., k, :][..., None, :], a[..., k][..., None]
        if not unit:
            row = row / column[..., k, :][..., None, :]
        return where(rows > k, x - where(rows > k, column, 0) * row, where(rows == k, row, x))

    start = Complex(b.real, b.imag) if isinstance(a, Complex) else b
    return backend._fold(size, step, start.normal())


@_exact("solve inv")
def solve_factored(factors: Number, order: Any, b: Number, transposed: bool = False) -> Any:
    """x in a @ x = b, or in a.T @ x = b, given the `lu` of a."""
    if not transposed:
        halfway = solve_triangular(factors, _rows(b, order), lower=True, unit=True)
        return solve_triangular(factors, halfway, lower=False, unit=False)
    halfway = solve_triangular(factors.transposed, b, lower=True, unit=False)
    x = solve_triangular(factors.transposed, halfway, lower=False, unit=True)
    return _rows(x, b.xp.argsort(order, axis=-1))


def diagonal(a: Number) -> Any:
    steps = a.real.backend._arange(min(a.shape[-2:]), a.real.mantissa)
    return a[..., steps, steps]


@_exact("det")
def determinant(factors: Number, pivots: Any) -> Any:
    entries = diagonal(factors)
    swapped = pivots != factors.real.backend._arange(pivots.shape[-1], pivots)
    return product(where(swapped, -entries, entries), (entries.ndim - 1,))[..., 0]


@_exact("slogdet")
def slogdet(factors: Number, pivots: Any) -> tuple[Any, Any]:
    value = determinant(factors, pivots)
    return sign(value), log(abs(value))


def _on_floats(
    factorise: Callable[[Any], Sequence[Any]], a: Number, down: Any, shifts: Sequence[Any]
) -> list[Any]:
    """Factorises a / 2**down, and multiplies each result that has a shift by two to it."""
    backend, dtype = a.real.backend, a.real.mantissa.dtype
    a = a.normal()
    if not backend.is_concrete(down) or a.xp.any((exponents(a) < down - 30) & ~_is_zero(a)):
        a = a.astype(backend._widest(a.real.mantissa))
    results = list(factorise(a.plain(down)))
    for place, shift in enumerate(shifts[: len(results)]):
        result = from_plain(backend, results[place])
        unscaled = shift is None or 0 in result.shape
        results[place] = (result if unscaled else result.shifted(shift)).astype(dtype)
    return results


def _scale(a: Number, axes: tuple[int, ...]) -> Any:
    """The largest exponent of the finite entries, or 0 if all are zeros."""
    xp, powers = a.xp, exponents(a)
    top = xp.max(xp.where(powers > MAX_EXPONENT, 0, powers), axis=axes, keepdims=True)
    return xp.where(top < MIN_EXPONENT, 0, top)


@_scaled("qr")
def qr(factorise: Callable[[Any], Sequence[Any]], a: Number) -> list[Any]:
    """Each column has a scale of its own, which passes to that column of R."""
    down = _scale(a, (-2,))
    return _on_floats(factorise, a, down, [None, down])


@_scaled("svd eigh eig")
def spectral(
    factorise: Callable[[Any], Sequence[Any]], a: Number, values: int, count: int
) -> list[Any]:
    """Each matrix has one scale, which passes to result number `values` of `count`."""
    down = _scale(a, (-2, -1))
    shifts = [down[..., 0] if place == values else None for place in range(count)]
    return _on_floats(factorise, a, down, shifts)


@_scaled("cholesky")
def cholesky(factorise: Callable[[Any], Sequence[Any]], a: Number, upper: bool) -> list[Any]:
    """The diagonal is scaled to about 1, from both sides."""
    half = _scale(diagonal(a)[..., None], (-1,)) >> 1
    return _on_floats(factorise, a, half + half.mT, [half.mT if upper else half])


def triangle(a: Number, upper: bool) -> Any:
    """With zeros in the half that a symmetric factorisation does not read."""
    steps = a.real.backend._arange(a.shape[-1], a.real.mantissa)
    return where(steps[:, None] <= steps if upper else steps[:, None] >= steps, a, 0)
