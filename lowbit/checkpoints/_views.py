"""Shows a stored tensor in the usual order, where its file has another.

Everything that reads a weight then needs to know only one order: rows one after another, the first
of two codes in a byte's low half, and a row of scales for each row of blocks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Callable

import numpy as np
from numpy.typing import NDArray

from lowbit.checkpoints._safetensors import Stored

Bytes = NDArray[np.uint8]
TILE = (128, 4)


@dataclass
class _Rearranged(Stored):
    """It and `source` are each `count` equal runs of bytes. `change` makes theirs into its own."""

    source: Stored
    count: int
    change: Callable[[Bytes], Bytes]

    def read_bytes(self, start: int, stop: int) -> Bytes:
        stop = min(stop, self.nbytes)
        if start == stop:
            return np.empty(0, np.uint8)
        own, theirs = self.nbytes // self.count, self.source.nbytes // self.count
        first, last = start // own, -(-stop // own)
        runs = self.source.read_bytes(first * theirs, last * theirs).reshape(-1, theirs)
        return self.change(runs).reshape(-1)[start - first * own : stop - first * own]


def _view(
    source: Stored, shape: tuple[int, ...], count: int, change: Callable[[Bytes], Bytes]
) -> Stored:
    place = source.path, source.start, source.stamp
    return _Rearranged(source.name, source.dtype, shape, *place, source, count, change)


def with_nibbles_swapped(codes: Stored) -> Stored:
    four = np.uint8(4)
    return _view(codes, codes.shape, codes.nbytes, lambda runs: (runs >> four) | (runs << four))


def transposed(octets: Stored) -> Stored:
    """Each matrix of bytes."""
    *stack, height, width = octets.shape

    def change(runs: Bytes) -> Bytes:
        return runs.reshape(-1, height, width).swapaxes(1, 2)

    return _view(octets, (*stack, width, height), math.prod(stack), change)


def untiled(scales: Stored, height: int, width: int) -> Stored:
    """Undoes the "swizzle" of NVIDIA's kernels, which pads each matrix of bytes to whole tiles.

    A tile has 128 rows of 4 scales, and holds them in the order 0, 32, 64, 96, 1, 33 and so on.
    """
    *stack, rows, columns = scales.shape

    def change(runs: Bytes) -> Bytes:
        tiles = runs.reshape(-1, rows // TILE[0], columns // TILE[1], 32, 4, TILE[1])
        return tiles.transpose(0, 1, 4, 3, 2, 5).reshape(-1, rows, columns)[:, :height, :width]

    return _view(scales, (*stack, height, width), math.prod(stack), change)


def for_each_row(scales: Stored, height: int, down: int, parts: int) -> Stored:
    """For a matrix in `parts` equal runs of rows, each with its own blocks of `down` rows."""
    rows, columns = scales.shape

    def change(runs: Bytes) -> Bytes:
        part, row = np.divmod(np.arange(height), height // parts)
        return runs.reshape(rows, -1)[part * (rows // parts) + row // down]

    return _view(scales, (height, columns), 1, change)
