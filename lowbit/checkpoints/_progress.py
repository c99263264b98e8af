"""Counts the elements that have been read, for a caller's progress bar."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Callable

from numpy.typing import NDArray

from lowbit._arguments import kind_of
from lowbit.checkpoints._weights import Weight


class Meter:
    def __init__(self, progress: Callable[[int, int], object] | None) -> None:
        if progress is not None and not callable(progress):
            raise TypeError(
                f"progress must be a function of (done, total), got {kind_of(progress)}"
            )
        self._progress, self._done, self._total = progress, 0, 0

    def start(self, weights: Iterable[Weight]) -> None:
        self._total = sum(weight.size for weight in weights)
        self._report()

    def slabs(self, weight: Weight, multiple: int = 1) -> Iterator[NDArray[Any]]:
        for slab in weight.slabs(multiple):
            yield slab
            self._done += slab.size
            self._report()

    def _report(self) -> None:
        if self._progress is not None:
            self._progress(self._done, self._total)
