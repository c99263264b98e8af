"""Updating a vector at indices that may repeat."""

from __future__ import annotations

from lowbit._typing import Array
from lowbit.stable._numbers import Complex, Number, where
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
