"""Which entries share a scale, in an STensor's `data` and `scale`.

Every entry is stored with its own exponent, so a layout can never cost one.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from lowbit._arguments import is_int, kind_of
from lowbit.stable._numbers import Number, exponents
from lowbit.stable._portable import MAX_EXPONENT, MIN_EXPONENT, ZERO_EXPONENT


def checked_dims(stable_dims: int | Iterable[int], rank: int) -> tuple[int, ...]:
    dims: list[Any] = [stable_dims]
    if isinstance(stable_dims, Iterable) and not isinstance(stable_dims, (str, bytes)):
        dims = list(stable_dims)
    for dim in dims:
        if not is_int(dim):
            raise TypeError(f"stable_dims must be ints, such as (0, 1), got {kind_of(dim)}")
        if not -rank <= dim < rank:
            raise ValueError(
                f"stable_dims has {dim}, but x has {rank} dimensions"
                + (f": use {-rank} to {rank - 1}" if rank else ": pass ()")
            )
    positive = sorted(int(dim) % rank for dim in dims)
    if len(set(positive)) < len(positive):
        raise ValueError(f"stable_dims names a dimension twice, in {tuple(dims)}: name each once")
    return tuple(positive)


def shared_exponent(x: Number, dims: tuple[int, ...], reach: int, concrete: bool) -> Any:
    """One exponent for each index of `dims`, or of as many more as it takes to lose nothing.

    `reach` is how far below its scale an entry may lie.
    """
    xp, own = x.xp, exponents(x)
    regular = (own >= MIN_EXPONENT) & (own <= MAX_EXPONENT)
    rest = tuple(axis for axis in range(x.ndim) if axis not in dims)
    if 0 in x.shape:
        return xp.astype(xp.sum(own, axis=rest, keepdims=True), own.dtype)
    if concrete and rest:
        own = xp.where(regular, own, ZERO_EXPONENT)
        fewer = [rest[:place] + rest[place + 1 :] for place in range(len(rest))]
        for axes in filter(None, [rest, *fewer, *((axis,) for axis in rest[::-1])]):
            top = xp.max(own, axis=axes, keepdims=True)
            if not xp.any(regular & (own < top - reach)):
                return xp.where(top == ZERO_EXPONENT, 0, top)
    return xp.where(regular, own, 0)
