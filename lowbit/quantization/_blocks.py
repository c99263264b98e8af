"""From a value for each element to one for each block, and back, in array operations."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType

from lowbit._typing import Array

Block = Sequence["int | None"]


def maxima(xp: ModuleType, magnitudes: Array, block: Block) -> Array:
    for axis in (-1, -2):
        if block[axis] != 1:
            magnitudes = _maxima_along(xp, magnitudes, magnitudes.ndim + axis, block[axis])
    return magnitudes


def sums(xp: ModuleType, terms: Array, block: Block) -> Array:
    """In one order everywhere: neighbours in pairs, then pairs of pairs, and then the rows so."""
    for axis in (-1, -2):
        if block[axis] != 1:
            along = _sums_along_last(xp, xp.moveaxis(terms, axis, -1), block[axis])
            terms = xp.moveaxis(along, -1, axis)
    return terms


def spread(xp: ModuleType, scales: Array, axis: int, side: int | None, size: int) -> Array:
    """Repeats each scale over its block, unless it broadcasts there as it is."""
    shape = scales.shape
    if side is None or side == 1 or shape[axis] == 1:
        return scales
    before, after = shape[:axis], shape[axis + 1 :]
    apart = xp.reshape(scales, (*before, shape[axis], 1, *after))
    repeated = xp.broadcast_to(apart, (*before, shape[axis], side, *after))
    joined = xp.reshape(repeated, (*before, shape[axis] * side, *after))
    return joined[(*[slice(None)] * axis, slice(size), ...)]


def _maxima_along(xp: ModuleType, magnitudes: Array, axis: int, side: int | None) -> Array:
    shape, before = magnitudes.shape, (slice(None),) * axis
    if side is None or side >= shape[axis]:
        return xp.max(magnitudes, axis=axis, keepdims=True)
    count = shape[axis] // side
    whole = magnitudes[(*before, slice(count * side), ...)]
    found = xp.max(
        xp.reshape(whole, (*shape[:axis], count, side, *shape[axis + 1 :])), axis=axis + 1
    )
    if count * side == shape[axis]:
        return found
    ragged = magnitudes[(*before, slice(count * side, None), ...)]
    return xp.concat([found, xp.max(ragged, axis=axis, keepdims=True)], axis=axis)


def _sums_along_last(xp: ModuleType, terms: Array, side: int | None) -> Array:
    side = min(side or terms.shape[-1], terms.shape[-1])
    terms = _grouped(xp, terms, side)
    while terms.shape[-1] > 1:
        pairs = _grouped(xp, terms, 2)
        terms = pairs[..., 0] + pairs[..., 1]
    return terms[..., 0]


def _grouped(xp: ModuleType, terms: Array, side: int) -> Array:
    """The last axis cut into groups of `side`. Zeros fill the last one."""
    missing = -terms.shape[-1] % side
    if missing:
        terms = xp.concat([terms, xp.zeros_like(terms[..., :missing])], axis=-1)
    return xp.reshape(terms, (*terms.shape[:-1], terms.shape[-1] // side, side))
