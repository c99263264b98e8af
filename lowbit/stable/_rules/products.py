"""Contractions, all by way of the exact matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowbit.stable._numbers import Complex, Number, Real, number, where


def matmul(a: Number, b: Number) -> Number:
    """Of matrices, or of stacks of them that have the same batch axes."""
    *batch, rows, depth = a.shape
    if a.ndim < 2 or b.shape[:-1] != (*batch, depth):
        raise ValueError(f"matrices of shapes {a.shape} and {b.shape} cannot be multiplied")
    columns, count = b.shape[-1], math.prod(batch)
    if 0 in (count, rows, depth, columns):
        zeros = Real(a.real.backend, a.real.mantissa @ b.real.mantissa)
        return zeros if isinstance(a, Real) and isinstance(b, Real) else Complex(zeros, zeros)
    if len(batch) == 1:
        return a @ b
    result = a.reshape((count, rows, depth)) @ b.reshape((count, depth, columns))
    return result.reshape((*batch, rows, columns))


def contract(
    a: Number, b: Number, summed: Sequence[Sequence[int]], batch: Sequence[Sequence[int]]
) -> Number:
    """The result's axes are those of the batch, then the others of `a`, then those of `b`."""

    def grouped(x: Number, side: int) -> tuple[Number, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*summed[side], *batch[side])]
        groups = [batch[0], free, summed[0]] if side == 0 else [batch[1], summed[1], free]
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        moved = x.permute([axis for group in groups for axis in group])
        return moved.reshape(sizes), [x.shape[axis] for axis in free]

    (left, rows), (right, columns) = grouped(a, 0), grouped(b, 1)
    return matmul(left, right).reshape([*(a.shape[axis] for axis in batch[0]), *rows, *columns])


class Window(NamedTuple):
    """How a window slides along one axis, whose elements lie `spacing` apart."""

    size: int
    stride: int
    padding: tuple[int, int]
    dilation: int = 1
    spacing: int = 1


def patches(x: Number, windows: Sequence[Window]) -> Number:
    """Replaces the last axes by those of the window's places, and then those within it.

    Plain floats stay plain.
    """
    first = x.ndim - len(windows)
    for done, window in enumerate(windows):
        axis = first + 2 * done
        length, (before, after) = x.shape[axis], window.padding
        extent = max(0, (length - 1) * window.spacing + 1) + before + after
        count = max(0, (extent - (window.size - 1) * window.dilation - 1) // window.stride + 1)
        starts, steps = x.arange(count), x.arange(window.size)
        places = starts[:, None] * window.stride + steps * window.dilation - before
        index = places // window.spacing
        x = x[(slice(None),) * axis + (index.clip(0, length - 1),)]
        if window.spacing > 1 or before > 0 or after > 0:
            inside = (places % window.spacing == 0) & (index >= 0) & (index < length)
            inside = inside.reshape((count, window.size) + (1,) * (x.ndim - axis - 2))
            x = where(inside, x, number(x.arange(1), x))
    return x.permute([*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)])


def convolve(x: Number, weight: Number, windows: Sequence[Window], groups: int) -> Number:
    """`x` is (batch, channel, ...) and `weight` is (output, channel of its group, ...)."""
    found, rank = patches(x, windows), len(windows)
    found = found.reshape((x.shape[0], groups, x.shape[1] // groups, *found.shape[2:]))
    filters = weight.reshape((groups, weight.shape[0] // groups, *weight.shape[1:]))
    summed = range(2, 3 + rank), (2, *range(3 + rank, 3 + 2 * rank))
    result = contract(filters, found, summed, ((0,), (1,)))
    return result.reshape((weight.shape[0], *result.shape[2:])).moveaxis(0, 1)
