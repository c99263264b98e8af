"""What `inspect` finds in one tensor."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lowbit.checkpoints._weights import Slab, Weight
from lowbit.formats import Format
from lowbit.overflow import tensor_stats

MOST_LOST = 0.5  # A tensor doesn't fit if a larger share of its nonzero values becomes zero.


@dataclass(frozen=True)
class TensorReport:
    """One tensor of an `Inspection`. The numbers mean what they do in `lowbit.tensor_stats`.

    Attributes:
        storage: Its dtype in the file, or the scheme that it is quantized in.
        histogram: For each e, how many magnitudes lie in [2**e, 2**(e + 1)), if any do.
        overflow: Like the three after it, None without a format and for a tensor of no floats.

    >>> TensorReport("w", "float32", (2,), 0, 0, 0, 1e5, 1.0, {0: 1, 16: 1}, overflow=1).fits
    False
    """

    name: str
    storage: str
    shape: tuple[int, ...]
    nan: int
    inf: int
    zero: int
    absmax: float
    absmin: float
    histogram: dict[int, int]
    overflow: int | None = None
    underflow: int | None = None
    subnormal: int | None = None
    headroom: float | None = None

    @property
    def fits(self) -> bool:
        """Whether it is finite, nothing overflows, and at most half its nonzeros underflow."""
        return not (self.nan or self.inf or self.overflow or self._share_lost > MOST_LOST)

    @property
    def _share_lost(self) -> float:
        return self.underflow / sum(self.histogram.values()) if self.underflow else 0.0


def report_on(weight: Weight, slabs: Iterable[Slab], fmt: Format | None) -> TensorReport:
    fmt = fmt if weight.is_float else None  # Nothing casts the others.
    names = ["nan", "inf", "zero", *(["overflow", "underflow", "subnormal"] if fmt else [])]
    counts: dict[str, Any] = dict.fromkeys(names, 0)
    histogram: Counter[int] = Counter()
    absmax, absmin = 0.0, math.inf
    for slab in slabs:
        stats = tensor_stats(slab, fmt)
        for name in names:
            counts[name] += int(getattr(stats, name))
        absmax = max(absmax, float(stats.absmax))
        absmin = min(absmin, float(stats.absmin) or absmin)
        for place in stats.histogram.nonzero()[0].tolist():
            histogram[stats.exponents[place]] += int(stats.histogram[place])
    if fmt is not None:
        counts["headroom"] = math.log2(fmt.max) - math.log2(absmax) if absmax else math.inf
    counts.update(absmax=absmax, absmin=absmin if absmax else 0.0)
    bins = dict(sorted(histogram.items()))
    return TensorReport(weight.name, weight.storage, weight.shape, histogram=bins, **counts)


def badness(tensor: TensorReport) -> tuple[float, ...]:
    """First NaN and inf, then overflow by how far, then underflow by its share, then size."""
    return (
        tensor.nan + tensor.inf,
        tensor.absmax if tensor.overflow else 0,
        tensor._share_lost,
        tensor.headroom is not None,
        tensor.absmax,
    )
