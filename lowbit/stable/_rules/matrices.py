"""The exponential of a matrix, and linear maps such as the Fourier transform.

exp(A) is exp(A / 2**s), squared s times. For [[-1000, 1], [0, -1]] the first is within 1e-3 of the
identity, so its diagonal is also kept as the distance from 1, where the digits are. Later the first
entry falls towards exp(-1000), and its digits are in the entry itself. Each step keeps both forms,
and takes each from whichever is the better.
"""

from __future__ import annotations

from typing import Any, Callable

from lowbit._typing import Array
from lowbit.stable._numbers import Number, where
from lowbit.stable._rules.factorisations import diagonal, on_floats, scale_of
from lowbit.stable._rules.products import matmul
from lowbit.stable._rules.reductions import total

_MOST_SQUARINGS = 2**14


def matrix_exp(a: Number) -> Number:
    """Of square matrices that are not empty. It is NaN if an entry is above 2**16000 or so."""
    xp, backend, dtype = a.xp, a.real.backend, a.real.mantissa.dtype
    a, size = a.astype(backend._widest(a.real.mantissa)).normal(), a.shape[-1]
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
    return where(wanted > count, xp.nan, where(on_diagonal, entries, others)).astype(dtype)


def linear_map(run: Callable[[Any], Array], x: Number, axes: tuple[int, ...]) -> Number:
    """A framework's linear function along `axes`, which keeps the others, under one scale."""
    down = scale_of(x, axes)
    return on_floats(lambda floats: [run(floats)], x, down, [down])[0]
