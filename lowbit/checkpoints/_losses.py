"""Measures what a conversion loses: each tensor's |new - old| / |old|, over its finite values."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from lowbit.checkpoints._weights import Slab, Weight
from lowbit.quantization import QTensor
from lowbit.rounding import decode

_SMALL_MODEL = 2**24  # Values. Measuring that many takes less time than starting Python.
_SAMPLE, _EVERY = 2**15, 8  # Values at the start of a slab; one slab in so many.


class Losses:
    """With neither `is_exact` nor a small model, it measures only a sample of each tensor."""

    def __init__(self, weights: Sequence[Weight], is_exact: bool, is_wanted: bool) -> None:
        self._is_wanted = is_wanted
        is_large = sum(weight.size for weight in weights) > _SMALL_MODEL
        self.is_sampled = is_wanted and is_large and not is_exact
        # The lengths of the error and of the values so far.
        self._norms = {weight.name: (0.0, 0.0) for weight in weights if is_wanted}
        self._slabs: Counter[str] = Counter()

    def _takes_next(self, name: str) -> bool:
        self._slabs[name] += 1
        return self._is_wanted and (not self.is_sampled or self._slabs[name] % _EVERY == 1)

    def add_cast(self, name: str, old: Slab, new: Slab) -> None:
        if self._takes_next(name):
            count = _SAMPLE if self.is_sampled else old.size
            self._add(name, old[:count], _computable(new[:count]))

    def add_quantized(self, name: str, old: Slab, new: QTensor[Slab]) -> None:
        """`new` has the values of `old` in some shape, and may have more after them."""
        if self._takes_next(name):
            if self.is_sampled and old.size > _SAMPLE:
                new = new[: max(_SAMPLE // math.prod(new.shape[1:]), 1)]
            values = new.dequantize("float32").reshape(-1)[: old.size]
            self._add(name, old[: values.size], values)

    def _add(self, name: str, old: Slab, new: Slab) -> None:
        old = _computable(old)
        with np.errstate(all="ignore"):
            norms = _norm(new - old), _norm(old)
        error, size = map(math.hypot, self._norms[name], norms)
        self._norms[name] = error, size

    def worst_first(self) -> dict[str, float]:
        errors = {
            name: error / size if size else 0.0 for name, (error, size) in self._norms.items()
        }
        return dict(sorted(errors.items(), key=lambda pair: -pair[1]))


def _computable(slab: Slab) -> Slab:
    return decode(slab.view(np.uint16), slab.dtype) if slab.itemsize == 2 else slab


def _norm(x: Slab) -> float:
    squares = float(np.dot(x, x))
    if 1e-20 < squares < 1e30:
        return math.sqrt(squares)
    # The squares have left float32's range, or some values are not finite.
    finite = x[np.isfinite(x)].astype(np.float64)
    peak = float(abs(finite).max(initial=0))
    return peak * float(np.linalg.norm(finite / peak)) if peak else 0.0
