"""What the watcher knows of one array: a survey, read as counts and magnitudes.

Gauged for float16, the float32 array [1e-9, 3, 1e5] has one zero and one inf, as a cast would give.
`under` and `over` are 1 each, to say that the format made them, and `absmax` is still 1e5.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from lowbit.formats import _BY_DTYPE, Format
from lowbit.overflow import _limits
from lowbit.overflow._survey import EDGES

# Where a survey has its counts for a gauge's two edges, and how long it is.
NOT_LOST, BEYOND = EDGES, EDGES + 1
TALLY_LENGTH = EDGES + 2

# Nothing computes magnitudes like these: they are masks, made from the lowest value of a dtype.
_MASK = 2.0**120
LEAST_MASK = 1e8  # Much code masks with -1e9.
_ends: dict[str, tuple[float, float]] = {}


class Measure(NamedTuple):
    """An array as some format would hold it.

    `over` and `under` count the finite elements that the format would turn into inf and zero. They
    are part of the counts of inf and zero. The magnitudes are those before any such loss.
    """

    size: int = 1
    nan: int = 0
    positive_inf: int = 0
    negative_inf: int = 0
    zero: int = 0
    absmax: float = 0.0
    absmin: float = 0.0
    over: int = 0
    under: int = 0

    @property
    def inf(self) -> int:
        return self.positive_inf + self.negative_inf

    @property
    def bad(self) -> int:
        return self.nan + self.positive_inf + self.negative_inf


def of_number(number: float) -> Measure:
    if math.isnan(number):
        return Measure(nan=1)
    if math.isinf(number):
        return Measure(1, 0, int(number > 0), int(number < 0))
    return Measure(zero=int(number == 0), absmax=abs(number), absmin=abs(number))


def is_mask(absmax: float, fmt: Format) -> bool:
    """Whether a magnitude is the format's last, or that of a wider dtype, give or take a score."""
    least, beyond = _ends.get(fmt._spec) or _ends.setdefault(
        fmt._spec, (fmt.max * (255 / 256), fmt.max + fmt.ulp(fmt.max) / 2)
    )
    return absmax >= least and (absmax >= _MASK or absmax < beyond)


def is_sentinel(absmax: float) -> bool:
    """Whether a magnitude is a huge power of ten, such as people write for an infinite one."""
    return absmax >= 0.99 * LEAST_MASK and abs(math.remainder(math.log10(absmax), 1)) < 0.002


class Gauge:
    """How to survey arrays of `dtype`, to learn what `fmt` makes of them."""

    def __init__(self, dtype: str, fmt: Format) -> None:
        self.dtype, self.fmt, self.stored = dtype, fmt, _BY_DTYPE[dtype]
        lost = _limits.nonzero_edge(self.stored, fmt) if fmt._sign_bits else 0
        self.edges = (max(lost, 1), _limits.overflow_edge(self.stored, fmt))
        self.normal_edge = _limits.normal_edge(self.stored, fmt)

    def read(self, tally: Sequence[int], size: int) -> Measure:
        nan, positive, negative, zero, largest, smallest, far_negative, not_lost, over = tally
        under = size - nan - positive - negative - zero - not_lost
        if zero and not self.stored._sign_bits:  # It has no zero.
            zero = 0
        return Measure(
            size,
            nan,
            positive + over - far_negative,
            negative + far_negative,
            zero + under,
            self.stored._value(largest),
            self.stored._value(smallest),
            over,
            under,
        )


def gauge(dtype: str, fmt: Format | None = None) -> Gauge:
    """The gauge for `fmt`, or for the dtype itself where that is the narrower in range."""
    return _gauge(dtype, fmt, fmt and fmt.name)


@functools.lru_cache(maxsize=256)
def _gauge(dtype: str, fmt: Format | None, name: str | None) -> Gauge:
    """Equal formats may differ in `name`, which reports show."""
    stored = _BY_DTYPE[dtype]
    return Gauge(dtype, fmt if fmt is not None and fmt.max < stored.max else stored)
