"""Reads a checkpoint's tensors for a model, and words what doesn't fit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowbit._conversion import FLOAT_DTYPES
from lowbit.checkpoints._errors import CheckpointError, DoesNotFitError, some
from lowbit.checkpoints._packed import is_packed
from lowbit.checkpoints._safetensors import Stored, numpy_dtype
from lowbit.checkpoints._weights import Weight

_ALIGNMENT = 64  # XLA takes over memory that is aligned so, and copies any other.
_PIECE_BYTES = 2**18  # Freed slabs would leave holes that count beside a small model.


def stays_packed(weight: Weight) -> bool:
    return is_packed(weight) and len(weight.shape) > 1 and weight.size > 0


def read_values(weight: Weight, dtype: str) -> NDArray[Any]:
    """Converted a piece at a time, so that it is never held in two dtypes."""
    wanted = numpy_dtype(dtype)
    room = np.empty(weight.size * wanted.itemsize + _ALIGNMENT, np.uint8)
    first = -room.ctypes.data % _ALIGNMENT
    values, start = room[first : first + weight.size * wanted.itemsize].view(wanted), 0
    for slab in weight.slabs() if weight.is_encoded else _pieces(weight.stored):
        piece = values[start : start + slab.size]
        with np.errstate(over="ignore", invalid="ignore"):
            piece[...] = slab
        if slab.dtype != wanted and _loses_values(slab, piece, weight.is_float):
            raise DoesNotFitError(
                f"{weight.name} has values that {dtype} can't hold: load it in a wider dtype",
                [weight.name],
            )
        start += slab.size
    return values.reshape(weight.shape)


def _pieces(stored: Stored) -> Iterator[NDArray[Any]]:
    for start in range(0, stored.nbytes, _PIECE_BYTES):
        data = stored.read_bytes(start, min(start + _PIECE_BYTES, stored.nbytes))
        yield data.view(numpy_dtype(stored.dtype))


def _loses_values(given: NDArray[Any], converted: NDArray[Any], is_float: bool) -> bool:
    if not is_float:
        return not np.array_equal(given, converted)
    is_finite = np.isfinite(converted)
    return not is_finite.all() and bool((np.isfinite(given) & ~is_finite).any())


def are_equal(a: Weight, b: Weight) -> bool:
    """Whether a file holds a tied weight twice."""
    if (a.shape, a.storage) != (b.shape, b.storage):
        return False
    return all(x.tobytes() == y.tobytes() for x, y in zip(a.slabs(), b.slabs()))


class Misfits:
    """All the ways in which a checkpoint doesn't fit a model, to be raised as one error."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._found: dict[str, list[str]] = {}

    def add(self, problem: str, name: str) -> None:
        self._found.setdefault(problem, []).append(name)

    def missing(self, name: str) -> None:
        self.add("it lacks", name)

    def left_over(self, name: str) -> None:
        self.add("the model has no place for", name)

    def compare_shapes(self, name: str, given: Sequence[int], wanted: Sequence[int]) -> None:
        if tuple(given) != tuple(wanted):
            self.add("shapes differ in", f"{name} ({list(given)} for the model's {list(wanted)})")

    def compare(self, weight: Weight, shape: Sequence[int], dtype: str) -> None:
        self.compare_shapes(weight.name, weight.shape, shape)
        is_float = dtype in FLOAT_DTYPES or dtype.startswith("float")
        if weight.is_float != is_float or ("complex" in dtype) != ("complex" in weight.dtype):
            self.add(
                "dtypes differ in", f"{weight.name} ({weight.storage} for the model's {dtype})"
            )

    def check(self) -> None:
        if self._found:
            found = "; ".join(f"{problem} {some(names)}" for problem, names in self._found.items())
            raise CheckpointError(f"{self._source} doesn't fit the model: {found}")
