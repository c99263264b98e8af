"""Moving elements, and updating a vector at indices that may repeat."""

from __future__ import annotations

import functools
from typing import Any, Callable

from lowbit.stable._numbers import Complex, Number, rearranged, where
from lowbit.stable._table import rule

_rule = functools.partial(rule, "indexing", pointwise=False, complex=True)

_rule("where index assign gather scatter cat stack pad reshape")(rearranged)


@_rule("scatter_add index_add")
def scatter_add(base: Number, index: Any, updates: Number) -> Any:
    if isinstance(base, Complex) or isinstance(updates, Complex):
        real = scatter_add(base.real, index, updates.real)
        return Complex(real, scatter_add(base.imag, index, updates.imag))
    base, updates, backend = base.normal(), updates.normal(), base.backend
    top = backend._scatter(base.exponent, index, updates.exponent, True) - base.kind.bias // 2
    return base.new(backend._scatter(base.plain(top), index, updates.plain(top[index]), False), top)


@_rule("scatter_reduce")
def scatter_reduce(
    combine: Callable[[Any, Any], Any], base: Number, index: Any, updates: Number
) -> Any:
    """Sorts the updates by place, and combines each run of them by doubling."""
    xp, backend, count = base.xp, base.real.backend, index.shape[0]
    if count == 0:
        return base
    order = xp.argsort(index, stable=True)
    index, updates, steps = index[order], updates[order], backend._arange(count, index)
    for level in range((count - 1).bit_length()):
        earlier = (steps - 2**level).clip(0, None)
        joins = (steps >= 2**level) & (index[earlier] == index)
        updates = where(joins, combine(where(joins, updates[earlier], 1), updates), updates)
    places = xp.astype(backend._arange(base.shape[0], index), index.dtype)
    last = (xp.searchsorted(index, places, side="right") - 1).clip(0, None)
    hit = index[last] == places
    return where(hit, combine(base, where(hit, updates[last], 1)), base)
