"""Elimination, which is exact in every entry's exponent, and the factorisations, which are not.

`lu` first takes a power of two out of each column, and lets the framework factorise the rest. If
every entry of the matrix and of its factors then lies within 2**50 or so of 1, no step of float32's
can have left its range, and the result stands. Otherwise every step is done again on numbers, so a
matrix may hold 2**5000 beside 2**-5000. `qr` and its like have only the first way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, TypeVar

from lowbit._typing import Array, DType
from lowbit.stable._numbers import (
    Complex,
    Number,
    Real,
    components,
    concatenate,
    exponents,
    from_plain,
    where,
)
from lowbit.stable._portable import MAX_EXPONENT, MIN_EXPONENT
from lowbit.stable._rules.arithmetic import sign
from lowbit.stable._rules.exponentials import log
from lowbit.stable._rules.order import contenders
from lowbit.stable._rules.products import matmul
from lowbit.stable._rules.reductions import product

Factorise = Callable[[Any], Sequence[Array]]
"""A framework's routine on plain floats."""

Result = TypeVar("Result")

_BLOCK = 64  # Larger problems are halved, which leaves most of the work to the matrix product.


def _is_zero(x: Number) -> Any:
    return exponents(x) < MIN_EXPONENT


def _rows(x: Number, order: Array) -> Number:
    """Row `order[i]` of each matrix as its row `i`."""
    index = x.xp.broadcast_to(order[..., None], (*order.shape, x.shape[-1]))
    return x.map(lambda part: x.xp.take_along_axis(part, index, axis=-2))


def _is_tame(x: Number) -> Any:
    """Whether no product or quotient of two entries can leave the range of floats."""
    reach, flags = x.real.kind.bias * 2 // 5, []
    for part in components(x):
        size = abs(part.mantissa)
        least = x.xp.min(x.xp.where(size == 0, 1.0, size))
        flags.append((least >= 2.0**-reach) & (x.xp.max(size) <= 2.0 ** (reach // 2)))
    return flags[0] & flags[-1]


def _as_floats(x: Number, down: Array | int) -> tuple[Any, Any]:
    """x / 2**down as floats, and whether those are tame and have lost nothing."""
    reach, floats = x.real.kind.bias // 2, []
    for part in components(x):
        m, e = part.parts()  # Whatever is out of reach stays so, and is seen to be.
        floats.append(Real(part.backend, Real(part.backend, m, e - down).clamped(-reach, reach)))
    found = Complex(*floats) if isinstance(x, Complex) else floats[0]
    return found.plain(), _is_tame(found)


def _first_that_holds(
    attempt: Callable[[DType], tuple[Any, Result]], exactly: Callable[[], Result], like: Number
) -> Result:
    """Tries plain floats of the operands' own dtype, and then of the widest."""
    backend, own = like.real.backend, like.real.mantissa.dtype

    def tried(dtype: DType, otherwise: Callable[[], Result]) -> Result:
        holds, found = attempt(dtype)
        return backend._choose(~holds, otherwise, lambda: found)

    if not backend._can_choose(like.real.mantissa):
        return exactly()
    wide = backend._widest(like.real.mantissa)
    return tried(own, exactly if wide == own else lambda: tried(wide, exactly))


def lu(a: Number) -> tuple[Number, Any, Any]:
    """With partial pivoting: both factors in one matrix, LAPACK's pivots from 0, the row order."""
    a, backend, own = a.normal(), a.real.backend, a.real.mantissa.dtype
    down = scale_of(a, (-2,))  # The scale of a column changes neither the pivots nor L.
    upper = a.arange(a.shape[-2])[:, None] <= a.arange(a.shape[-1])

    def attempt(dtype: DType) -> tuple[Any, tuple[Number, Any, Any]]:
        floats, holds = _as_floats(a.astype(dtype), down)
        floats, pivots, order = backend._lu(floats)
        factors = from_plain(backend, floats)
        scaled = _times_two_to(factors, down * upper).astype(own)
        pivots, order = (a.xp.astype(each, a.arange(0).dtype) for each in (pivots, order))
        return holds & _is_tame(factors), (scaled, pivots, order)

    return _first_that_holds(attempt, lambda: _exact_lu(a, _block(a)), a)


def solve_triangular(a: Number, b: Number, lower: bool, unit: bool) -> Number:
    """x in a @ x = b, for operands with the same batch axes. It reads one triangle of `a`."""
    if isinstance(a, Complex) or isinstance(b, Complex):
        a, b = Complex(a.real, a.imag), Complex(b.real, b.imag)
    backend, own, steps = a.real.backend, a.real.mantissa.dtype, a.arange(a.shape[-1])
    below = steps[:, None] - steps if lower else steps - steps[:, None]
    read, b = where(below >= int(unit), a.normal(), 0), b.normal()
    a_down, b_down = 0 if unit else scale_of(read, (-2,)), scale_of(b, (-2,))
    up = b_down if isinstance(a_down, int) else b_down - a_down.mT

    def attempt(dtype: DType) -> tuple[Any, Number]:
        left, left_holds = _as_floats(read.astype(dtype), a_down)
        right, right_holds = _as_floats(b.astype(dtype), b_down)
        x = from_plain(backend, backend._solve_triangular(left, right, lower, unit))
        return left_holds & right_holds & _is_tame(x), _times_two_to(x, up).astype(own)

    return _first_that_holds(attempt, lambda: _exact_solve(a, b, lower, unit, _block(a)), a)


def _times_two_to(floats: Number, shift: Array) -> Number:
    parts = [part.new(part.mantissa, shift) for part in components(floats)]
    return Complex(*parts) if isinstance(floats, Complex) else parts[0]


def _block(a: Number) -> int:
    """Each block is a loop to compile, even where it never runs, so traced code has only a few."""
    if a.real.backend.is_concrete(a.real.mantissa):
        return _BLOCK
    return max(_BLOCK, -(-min(a.shape[-2:]) // 4))


def _exact_lu(a: Number, block: int) -> tuple[Number, Any, Any]:
    *batch, height, width = a.shape
    xp, backend, steps = a.xp, a.real.backend, min(height, width)
    if steps > block:
        return _lu_by_halves(a, steps // 2, block)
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


def _lu_by_halves(a: Number, half: int, block: int) -> tuple[Number, Any, Any]:
    xp = a.xp
    left, pivots, order = _exact_lu(a[..., :half], block)
    right = _rows(a[..., half:], order)
    top = _exact_solve(left[..., :half, :], right[..., :half, :], True, True, block)
    corner, more_pivots, reorder = _exact_lu(
        right[..., half:, :] - matmul(left[..., half:, :], top), block
    )
    upper = concatenate([left[..., :half, :], top], -1)
    lower = concatenate([_rows(left[..., half:, :], reorder), corner], -1)
    later = xp.take_along_axis(order[..., half:], reorder, axis=-1)
    return (
        concatenate([upper, lower], -2),
        xp.concat([pivots, more_pivots + half], axis=-1),
        xp.concat([order[..., :half], later], axis=-1),
    )


def _exact_solve(a: Number, b: Number, lower: bool, unit: bool, block: int) -> Number:
    if not lower:
        return _exact_solve(a.flip(-2, -1), b.flip(-2), True, unit, block).flip(-2)
    size, backend = a.shape[-1], a.real.backend
    if size > block:
        half = size // 2
        top = _exact_solve(a[..., :half, :half], b[..., :half, :], True, unit, block)
        rest = b[..., half:, :] - matmul(a[..., half:, :half], top)
        return concatenate([top, _exact_solve(a[..., half:, half:], rest, True, unit, block)], -2)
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


def on_floats(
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


def scale_of(a: Number, axes: tuple[int, ...]) -> Any:
    """The largest exponent of the finite entries, or 0 if all are zeros."""
    xp, powers = a.xp, exponents(a)
    top = xp.max(xp.where(powers > MAX_EXPONENT, 0, powers), axis=axes, keepdims=True)
    return xp.where(top < MIN_EXPONENT, 0, top)


def qr(factorise: Factorise, a: Number) -> list[Any]:
    """Each column has a scale of its own, which passes to that column of R."""
    down = scale_of(a, (-2,))
    return on_floats(factorise, a, down, [None, down])


def spectral(factorise: Factorise, a: Number, values: int, count: int) -> list[Any]:
    """Each matrix has one scale, which passes to result number `values` of `count`."""
    down = scale_of(a, (-2, -1))
    shifts = [down[..., 0] if place == values else None for place in range(count)]
    return on_floats(factorise, a, down, shifts)


def cholesky(factorise: Factorise, a: Number, upper: bool) -> list[Any]:
    """The diagonal is scaled to about 1, from both sides."""
    half = scale_of(diagonal(a)[..., None], (-1,)) >> 1
    return on_floats(factorise, a, half + half.mT, [half.mT if upper else half])


def triangle(a: Number, upper: bool) -> Number:
    """With zeros in the half that a symmetric factorisation does not read."""
    steps = a.arange(a.shape[-1])
    return where(steps[:, None] <= steps if upper else steps[:, None] >= steps, a, 0)
