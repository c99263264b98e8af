"""Elimination, which is exact in every entry's exponent, and the factorisations, which are not.

`lu` does every step on numbers, so a matrix may hold 2**5000 beside 2**-5000. `qr` and its like
take out powers of two that they can put back afterwards, here one for each column, and leave the
rest to the framework's routine on plain floats.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

from lowbit._typing import Array
from lowbit.stable._numbers import Complex, Number, Real, concatenate, exponents, from_plain, where
from lowbit.stable._portable import MAX_EXPONENT, MIN_EXPONENT
from lowbit.stable._rules.arithmetic import sign
from lowbit.stable._rules.exponentials import log
from lowbit.stable._rules.order import contenders
from lowbit.stable._rules.products import matmul
from lowbit.stable._rules.reductions import product

Factorise = Callable[[Any], Sequence[Array]]
"""A framework's routine on plain floats."""

_BLOCK = 64  # Larger problems are halved, which leaves most of the work to the matrix product.


def _is_zero(x: Number) -> Any:
    return exponents(x) < MIN_EXPONENT


def _rows(x: Number, order: Array) -> Number:
    """Row `order[i]` of each matrix as its row `i`."""
    index = x.xp.broadcast_to(order[..., None], (*order.shape, x.shape[-1]))
    return x.map(lambda part: x.xp.take_along_axis(part, index, axis=-2))


def lu(a: Number) -> tuple[Number, Any, Any]:
    """With partial pivoting: both factors in one matrix, LAPACK's pivots from 0, the row order."""
    *batch, height, width = a.shape
    xp, backend, steps = a.xp, a.real.backend, min(height, width)
    if steps > _BLOCK:
        return _lu_by_halves(a, steps // 2)
    rows, columns = a.arange(height), a.arange(width)

    def step(k: int, state: tuple[Number, Any, Any]) -> tuple[Number, Any, Any]:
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


def _lu_by_halves(a: Number, half: int) -> tuple[Number, Any, Any]:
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


def solve_triangular(a: Number, b: Number, lower: bool, unit: bool) -> Number:
    """x in a @ x = b, for operands with the same batch axes. It reads one triangle of `a`."""
    if not lower:
        return solve_triangular(a.flip(-2, -1), b.flip(-2), True, unit).flip(-2)
    size, backend = a.shape[-1], a.real.backend
    if size > _BLOCK:
        half = size // 2
        top = solve_triangular(a[..., :half, :half], b[..., :half, :], True, unit)
        rest = b[..., half:, :] - matmul(a[..., half:, :half], top)
        return concatenate([top, solve_triangular(a[..., half:, half:], rest, True, unit)], -2)
    rows = a.arange(size)[:, None]

    def step(k: int, x: Number) -> Number:
        row, column = x[..., k, :][..., None, :], a[..., k][..., None]
        if not unit:
            row = row / column[..., k, :][..., None, :]
        return where(rows > k, x - where(rows > k, column, 0) * row, where(rows == k, row, x))

    start = Complex(b.real, b.imag) if isinstance(a, Complex) else b
    return backend._fold(size, step, start.normal())


def solve_factored(factors: Number, order: Array, b: Number, transposed: bool = False) -> Number:
    """x in a @ x = b, or in a.T @ x = b, given the `lu` of a."""
    if not transposed:
        halfway = solve_triangular(factors, _rows(b, order), lower=True, unit=True)
        return solve_triangular(factors, halfway, lower=False, unit=False)
    halfway = solve_triangular(factors.transposed, b, lower=True, unit=False)
    x = solve_triangular(factors.transposed, halfway, lower=False, unit=True)
    return _rows(x, b.xp.argsort(order, axis=-1))


def diagonal(a: Number) -> Number:
    steps = a.arange(min(a.shape[-2:]))
    return a[..., steps, steps]


def determinant(factors: Number, pivots: Array) -> Number:
    entries = diagonal(factors)
    swapped = pivots != factors.arange(pivots.shape[-1])
    return product(where(swapped, -entries, entries), (entries.ndim - 1,))[..., 0]


def slogdet(factors: Number, pivots: Array) -> tuple[Number, Real]:
    value = determinant(factors, pivots)
    return sign(value), log(abs(value))


def _on_floats(
    factorise: Factorise, a: Number, down: Array, shifts: Sequence[Array | None]
) -> list[Any]:
    """Factorises a / 2**down, and multiplies each result that has a shift by two to it."""
    backend, dtype = a.real.backend, a.real.mantissa.dtype
    a = a.normal()
    if not backend.is_concrete(down) or a.xp.any((exponents(a) < down - 30) & ~_is_zero(a)):
        a = a.astype(backend._widest(a.real.mantissa))
    results: list[Any] = list(factorise(a.plain(down)))
    for place, shift in enumerate(shifts[: len(results)]):
        result = from_plain(backend, results[place])
        scaled = result if shift is None or 0 in result.shape else result.shifted(shift)
        results[place] = scaled.astype(dtype)
    return results


def _scale(a: Number, axes: tuple[int, ...]) -> Any:
    """The largest exponent of the finite entries, or 0 if all are zeros."""
    xp, powers = a.xp, exponents(a)
    top = xp.max(xp.where(powers > MAX_EXPONENT, 0, powers), axis=axes, keepdims=True)
    return xp.where(top < MIN_EXPONENT, 0, top)


def qr(factorise: Factorise, a: Number) -> list[Any]:
    """Each column has a scale of its own, which passes to that column of R."""
    down = _scale(a, (-2,))
    return _on_floats(factorise, a, down, [None, down])


def spectral(factorise: Factorise, a: Number, values: int, count: int) -> list[Any]:
    """Each matrix has one scale, which passes to result number `values` of `count`."""
    down = _scale(a, (-2, -1))
    shifts = [down[..., 0] if place == values else None for place in range(count)]
    return _on_floats(factorise, a, down, shifts)


def cholesky(factorise: Factorise, a: Number, upper: bool) -> list[Any]:
    """The diagonal is scaled to about 1, from both sides."""
    half = _scale(diagonal(a)[..., None], (-1,)) >> 1
    return _on_floats(factorise, a, half + half.mT, [half.mT if upper else half])


def triangle(a: Number, upper: bool) -> Number:
    """With zeros in the half that a symmetric factorisation does not read."""
    steps = a.arange(a.shape[-1])
    return where(steps[:, None] <= steps if upper else steps[:, None] >= steps, a, 0)
