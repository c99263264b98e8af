"""Contractions, all by way of the exact matrix product."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from lowbit._typing import FullArray
from lowbit.stable._numbers import Complex, Number, Real, components, number, where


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


def _count(length: int, window: Window) -> int:
    """How many places the window has along an axis of this length."""
    extent = max(0, (length - 1) * window.spacing + 1) + sum(window.padding)
    return max(0, (extent - (window.size - 1) * window.dilation - 1) // window.stride + 1)


def _read(x: Number, axis: int, places: FullArray, spacing: int = 1, padded: bool = True) -> Number:
    """The elements at `places` along `axis`, with zeros between them and beyond its ends."""
    length, index = x.shape[axis], places if spacing == 1 else places // spacing
    x = x[(slice(None),) * axis + (index.clip(0, length - 1),)]
    if spacing == 1 and not padded:
        return x
    inside = (places % spacing == 0) & (index >= 0) & (index < length)
    inside = inside.reshape((*places.shape, *(1,) * (x.ndim - axis - places.ndim)))
    return where(inside, x, number(x.arange(1), x))


def patches(x: Number, windows: Sequence[Window]) -> Number:
    """Replaces the last axes by those of the window's places, and then those within it.

    Plain floats stay plain.
    """
    first = x.ndim - len(windows)
    for done, window in enumerate(windows):
        axis = first + 2 * done
        starts, steps = x.arange(_count(x.shape[axis], window)), x.arange(window.size)
        places = starts[:, None] * window.stride + steps * window.dilation - window.padding[0]
        x = _read(x, axis, places, window.spacing, max(window.padding) > 0)
    return x.permute([*range(first), *range(first, x.ndim, 2), *range(first + 1, x.ndim, 2)])


_ROOM = 2**21  # Elements of patches that are always affordable.
_COPIES = 32  # And how many copies of the operands are.
_ROWS = 64  # Filters that keep a matrix product busy.


def convolve(
    x: Number, weight: Number, windows: Sequence[Window], groups: int, cut: Sequence[int] = ()
) -> Number:
    """`x` is (batch, channel, ...) and `weight` is (output, channel of its group, ...).

    The kernel has been `cut` along those of the windows' axes already.
    """
    counts, rank = list(map(_count, x.shape[2:], windows)), len(windows)
    size = math.prod([*x.shape[:2], *counts, *weight.shape[2:]])
    room = max(_ROOM, _COPIES * (math.prod(x.shape) + math.prod(weight.shape)))
    uncut = [axis for axis in range(rank) if axis not in cut]
    if uncut and size > room:
        longest = max(uncut, key=lambda axis: windows[axis].size)
        return _convolve_in_pieces(x, weight, windows, groups, (*cut, longest), size / room)
    found = patches(x, windows)
    found = found.reshape((x.shape[0], groups, x.shape[1] // groups, *found.shape[2:]))
    filters = weight.reshape((groups, weight.shape[0] // groups, *weight.shape[1:]))
    summed = range(2, 3 + rank), (2, *range(3 + rank, 3 + 2 * rank))
    result = contract(filters, found, summed, ((0,), (1,)))
    return result.reshape((weight.shape[0], *result.shape[2:])).moveaxis(0, 1)


def _may_be_finite(x: Number) -> bool:
    floats = [part.mantissa for part in components(x)]
    return not x.real.backend.is_concrete(floats[0]) or all(x.xp.isfinite(f).all() for f in floats)


def _convolve_in_pieces(
    x: Number,
    weight: Number,
    windows: Sequence[Window],
    groups: int,
    cut: Sequence[int],
    excess: float,
) -> Number:
    """Adds up the convolutions with pieces of the kernel, cut along the last of the axes `cut`.

    One filter would make each a slow product of a matrix and a vector. So the kernel [a, b] becomes
    the filters [a, b, 0] and [0, a, b], which give two neighbouring results at twice the stride.
    """
    window, axis, outputs = windows[cut[-1]], cut[-1] + 2, weight.shape[0]
    count, (step, uneven) = _count(x.shape[axis], window), divmod(window.stride, window.dilation)
    copies = 1
    if not uneven and _may_be_finite(x):  # Those zeros would make NaN of an inf.
        copies = max(1, min(_ROWS * groups // outputs, count, window.size // step))
    taps, stride = window.size + (copies - 1) * step, window.stride * copies
    blocks = -(-count // copies)
    per_tap = copies * math.prod(weight.shape) // window.size
    piece = max(1, min(taps, int(window.size * copies / excess), max(_ROWS, _ROOM // per_tap)))

    def part(first: Any, size: int) -> Number:
        places = first + x.arange(size) - x.arange(copies)[:, None] * step
        filters = _read(weight, axis, places).moveaxis(axis, 1)
        filters = filters.reshape((outputs * copies, *filters.shape[2:]))
        reach = (blocks - 1) * stride + (size - 1) * window.dilation + 1
        start = first * window.dilation - window.padding[0]
        own = list(windows)
        own[cut[-1]] = Window(size, stride, (0, 0), window.dilation)
        inputs = _read(x, axis, start + x.arange(reach), window.spacing)
        return convolve(inputs, filters, own, groups, cut)

    whole = (taps - 1) // piece
    last = part(whole * piece, taps - whole * piece)
    found = x.real.backend._fold(whole, lambda n, total: total + part(n * piece, piece), last)
    found = found.reshape((x.shape[0], outputs, copies, *found.shape[2:])).moveaxis(2, axis + 1)
    found = found.reshape((*found.shape[:axis], blocks * copies, *found.shape[axis + 2 :]))
    return found[(slice(None),) * axis + (slice(count),)]
