"""Where an array lies in the random stream. docs/random-stream.md is the stream's specification.

A 4 x 8 array with ``key=7`` has ``Stream((7, 0))``, and its element [i, j] draws number 8 * i + j.
Its right half, as a shard, has ``Stream((7, 4), strides=(8, 1))``, and so draws the same numbers.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from lowbit._typing import Shape

BLOCK = 16  # Elements for each counter of the generator.


class Stream(NamedTuple):
    origin: Any
    """The key and the first element's index, as a pair of ints, or in the backend's own form: an
    array with those two in int64, or their high and low halves in uint32, along its last axis.
    Under vmap its other axes count the examples."""
    strides: Shape = ()
    """How far a step along each axis of an example moves. Empty stands for row-major order."""
    aligned: bool = False
    """Whether every index in an `origin` array is known to be a multiple of BLOCK."""
    shards: int = 1
    """Among how many devices a compiler may yet split the array."""

    def advanced(self, xp: ModuleType, count: int) -> Stream:
        """That of a piece which starts `count` numbers later."""
        if isinstance(self.origin, tuple):
            origin = self.origin[0], (self.origin[1] + count) % 2**64
        else:
            origin = xp.stack([self.origin[..., 0], self.origin[..., 1] + count], axis=-1)
        return Stream(origin, self.strides, self.aligned and count % BLOCK == 0, self.shards)

    def pairs(self) -> array[int]:
        """Each example's key and index, as the core reads them from memory."""
        if isinstance(self.origin, tuple):
            return array("Q", self.origin)
        return array("q", self.origin.flatten().tolist())

    def steps(self, shape: Sequence[int]) -> list[int]:
        """The strides of an example's axes before the last ones, which together are one run."""
        steps, dense = list(self.strides), row_major(shape)
        while steps and (steps[-1] == dense[len(steps) - 1] or shape[len(steps) - 1] == 1):
            steps.pop()
        return steps

    def runs(self, shape: Sequence[int]) -> tuple[int, int] | None:
        """The length of an example's runs and their distance, or None if the distances differ."""
        steps = self.steps(shape) if self.strides else []
        if any(a != b * size for a, b, size in zip(steps, steps[1:], shape[1:])):
            return None
        return math.prod(shape[len(steps) :]), steps[-1] if steps else 0


def row_major(shape: Sequence[int]) -> Shape:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
