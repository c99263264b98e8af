"""Updating an array at indices that may repeat, and sparse products, which are such sums."""

from __future__ import annotations

import math

from lowbit._typing import Array
from lowbit.stable._numbers import Complex, Number, number, where
from lowbit.stable._rules.reductions import Combine


def scatter_add(base: Number, index: Array, updates: Number) -> Number:
    if isinstance(base, Complex) or isinstance(updates, Complex):
        real = scatter_add(base.real, index, updates.real)
        return Complex(real.real, scatter_add(base.imag, index, updates.imag).real)
    base, updates, backend = base.normal(), updates.normal(), base.backend
    top = backend._scatter(base.exponent, index, updates.exponent, True) - base.kind.bias // 2
    return base.new(backend._scatter(base.plain(top), index, updates.plain(top[index]), False), top)


def scatter_reduce(combine: Combine, base: Number, index: Array, updates: Number) -> Number:
    """Sorts the updates by place, and combines each run of them by doubling."""
    xp, count = base.xp, index.shape[0]
    if count == 0:
        return base
    order = xp.argsort(index, stable=True)
    index, updates, steps = index[order], updates[order], base.arange(count)
    for level in range((count - 1).bit_length()):
        earlier = (steps - 2**level).clip(0, None)
        joins = (steps >= 2**level) & (index[earlier] == index)
        updates = where(joins, combine(where(joins, updates[earlier], 1), updates), updates)
    places = xp.astype(base.arange(base.shape[0]), index.dtype)
    last = (xp.searchsorted(index, places, side="right") - 1).clip(0, None)
    hit = index[last] == places
    return where(hit, combine(base, where(hit, updates[last], 1)), base)


def segment_sum(x: Number, index: Array, count: int) -> Number:
    """Row `i` of `x` is added to row `index[i]` of `count` rows of zeros."""
    width = math.prod(x.shape[1:])
    places = (index[:, None] * width + x.arange(width)).reshape(-1)
    zeros = number(0, x).broadcast_to((count * width,))
    found = scatter_add(zeros, places, x.reshape((x.shape[0] * width,)))
    return found.reshape((count, *x.shape[1:]))


def sparse_matmul(
    rows: Array, columns: Array, values: Number, dense: Number, height: int
) -> Number:
    """The matrix of `height` rows with `values` at (`rows`, `columns`), times `dense`."""
    return segment_sum(values[:, None] * dense[columns], rows, height)
