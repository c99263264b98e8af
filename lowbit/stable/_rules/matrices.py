"""The exponential of a matrix, and linear maps such as the Fourier transform.

exp(A) is exp(A / 2**s), squared s times. For [[-1000, 1], [0, -1]] the first is within 1e-3 of the
identity, so its diagonal is also kept as the distance from 1, where the digits are. Later the first
entry falls towards exp(-1000), and its digits are in the entry itself. Each step keeps both forms,
and takes each from whichever is the better.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from lowbit._op import Call, Op, Result
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.stable._errors import ExponentOverflow, exponent_overflow
from lowbit.stable._numbers import Complex, Number, Real, components, exponents, where
from lowbit.stable._portable import ZERO_EXPONENT
from lowbit.stable._rules.factorisations import diagonal, on_floats, scale_of
from lowbit.stable._rules.products import matmul
from lowbit.stable._rules.reductions import total

_MOST_SQUARINGS = 2**14


def _corner_shift(a: Number) -> Any:
    """The derivative along G is a corner of exp([[A, G], [0, A]]), which is linear in G.

    So G can be scaled down, and need not be paid for in squarings. This gives each entry's shift.
    """
    xp, early = a.xp, a.arange(a.shape[-1]) < a.shape[-1] // 2
    corner = early[:, None] & ~early
    opposite = xp.any(corner.mT & (exponents(a) != ZERO_EXPONENT), axis=(-2, -1), keepdims=True)
    return xp.where(corner & ~opposite, scale_of(where(corner, a, 0), (-2, -1)).clip(0, None), 0)


def matrix_exp(a: Number) -> Number:
    """Of square matrices that are not empty. It is NaN if an entry is above 2**16000 or so."""
    xp, backend, dtype = a.xp, a.real.backend, a.real.mantissa.dtype
    a, size = a.astype(backend._widest(a.real.mantissa)).normal(), a.shape[-1]
    lift = _corner_shift(a)
    a = a.shifted(-lift)
    # An entry may be reached only by a path of `size` steps, of which each factor takes a few.
    norm = xp.max(scale_of(total(abs(a), (a.ndim - 1,)), (-2, -1)))
    wanted = norm.clip(size.bit_length(), None) + 2
    count = wanted.clip(None, _MOST_SQUARINGS)
    a = a.shifted(-count)

    terms = 12 if a.real.kind.fraction_bits > 23 else 7
    series = a / terms
    for term in range(terms - 1, 0, -1):
        series = (a + matmul(a, series)) / term
    on_diagonal = a.arange(size)[:, None] == a.arange(size)

    def square(_: object, state: tuple[Number, Number, Number]) -> tuple[Number, Number, Number]:
        others, entries, less_one = state
        returns = total(others * others.transposed, (a.ndim - 1,))
        others = matmul(others, others) + others * (entries + entries.transposed)
        entries, less_one = entries * entries + returns, less_one * (less_one + 2) + returns
        near = abs(less_one).plain() < 0.5
        entries, less_one = where(near, less_one + 1, entries), where(near, less_one, entries - 1)
        return where(on_diagonal, 0, others), entries, less_one

    less_one = diagonal(series)[..., None]
    start = where(on_diagonal, 0, series), less_one + 1, less_one
    others, entries, _ = backend._fold(count, square, start)
    found = where(on_diagonal, entries, others).shifted(lift)
    return where(wanted > count, xp.nan, found).astype(dtype)


class _NoPlan(NamedTuple):
    def to_text(self) -> str:
        return ""


def _of_arrays(backend: Backend, arrays: Sequence[Array]) -> Number:
    parts = [Real(backend, *pair) for pair in zip(arrays[::2], arrays[1::2])]
    return Complex(*parts) if len(parts) == 2 else parts[0]


def _arrays(x: Number) -> list[Array]:
    return [array for part in components(x) for array in part.parts()]


class _MatrixExp(Op[_NoPlan]):
    """For a compiler that has no loop whose count is a value. Each part is two arrays."""

    name = "stable_matrix_exp"
    waits = True
    seen_by = "tracers"
    parse = staticmethod(lambda text: _NoPlan())

    def can_trace(self, plan: _NoPlan) -> bool:
        return False

    def results(self, backend: Backend, call: Call[_NoPlan]) -> list[Result]:
        return [(x.shape, backend.dtype_name(x)) for x in call.arrays]

    def portable(self, backend: Backend, call: Call[_NoPlan]) -> list[Array]:
        try:
            return _arrays(matrix_exp(_of_arrays(backend, call.arrays)))
        except ExponentOverflow:
            raise exponent_overflow("matrix_exp") from None


MATRIX_EXP = _MatrixExp()


def whole_matrix_exp(a: Number) -> Number:
    """`matrix_exp` as one operator."""
    backend = a.real.backend
    return _of_arrays(backend, backend._run(MATRIX_EXP, Call(_NoPlan(), _arrays(a))))


def linear_map(run: Callable[[Any], Array], x: Number, axes: tuple[int, ...]) -> Number:
    """A framework's linear function along `axes`, which keeps the others, under one scale."""
    down = scale_of(x, axes)
    return on_floats(lambda floats: [run(floats)], x, down, [down])[0]
