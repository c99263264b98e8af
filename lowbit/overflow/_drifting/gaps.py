"""How far a narrow array is from its wide counterpart.

Wide [3, 4, -3.4e38] and float16 [3, 4.5, -65504] are 0.5 apart, of a norm of 5, so the error is
10%. The third elements don't count: each is the mask of its own dtype.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowbit.formats import Format
from lowbit.overflow._watching.measure import LEAST_MASK

SAMPLE = 1024
_CHUNK = 8192  # A float32 sum of so many squares is still accurate.
_SAFE = 1e-12, 1e15  # Between these, a sum of squares has lost no term and holds no mask.

Values = NDArray[Any]


class Gap(NamedTuple):
    """L2 norms, over the elements that are finite in both arrays."""

    off: float = 0.0  # Of the difference.
    norm: float = 0.0  # Of the wide array.
    broken: bool = False  # One array has an inf or a NaN where the other has not.

    @property
    def finite_error(self) -> float:
        return self.off / self.norm if self.norm else math.inf if self.off else 0.0

    @property
    def error(self) -> float:
        return math.inf if self.broken else self.finite_error


@functools.lru_cache(maxsize=256)
def places(size: int) -> NDArray[np.int64]:
    """Which elements to keep: one from each of `SAMPLE` stretches, in step with no axis."""
    if size <= SAMPLE:
        return np.arange(size, dtype=np.int64)
    starts = np.arange(SAMPLE + 1, dtype=np.int64) * size // SAMPLE
    return np.random.default_rng(0).integers(starts[:-1], starts[1:])


def total(gaps: Iterable[Gap]) -> Gap:
    """That of the arrays, taken as one."""
    offs, norms, broken = zip(Gap(), *gaps)
    return Gap(math.hypot(*offs), math.hypot(*norms), any(broken))


def compare(wide: Values, narrow: Values, fmt: Format, size: int = 0) -> Gap:
    """Of two vectors of float32 or float64, which may be a sample of `size` elements."""
    if len(wide) > _CHUNK:
        starts = range(0, len(wide), _CHUNK)
        return total(compare(wide[i : i + _CHUNK], narrow[i : i + _CHUNK], fmt) for i in starts)
    with np.errstate(all="ignore"):
        difference = narrow - wide
        off, norm = float(difference.dot(difference)), float(wide.dot(wide))
        if _SAFE[0] < norm < _SAFE[1] and off < _SAFE[1]:
            gap = Gap(math.sqrt(off), math.sqrt(norm))
        else:
            gap = _carefully(wide.astype(np.float64), narrow.astype(np.float64), fmt)
    if size <= len(wide):
        return gap
    scale = math.sqrt(size / len(wide))
    return Gap(gap.off * scale, gap.norm * scale, gap.broken)


def _carefully(wide: Values, narrow: Values, fmt: Format) -> Gap:
    finite = np.isfinite(wide) & np.isfinite(narrow)
    alike = (wide == narrow) | (np.isnan(wide) & np.isnan(narrow))
    masked = _masks(wide, narrow, fmt)
    counted = finite & ~masked
    broken = bool((~(finite | alike | masked)).any())
    return Gap(_norm(narrow[counted] - wide[counted]), _norm(wide[counted]), broken)


def _masks(wide: Values, narrow: Values, fmt: Format) -> NDArray[np.bool_]:
    """Large values count as masks only if they stand far apart from the others, as -1e9 does."""
    sizes = np.abs(wide)
    others = sizes[wide > -LEAST_MASK].max(initial=0)
    low = wide <= -max(LEAST_MASK, 1e3 * min(others, 1e30))
    if low.all() and sizes.min(initial=math.inf) < 0.99 * sizes.max(initial=0) < 2.0**120:
        return ~low  # They differ, so they were computed.
    masked: NDArray[np.bool_] = low & (narrow <= -min(LEAST_MASK, fmt.max) / 2)
    return masked


def _norm(x: Values) -> float:
    largest = float(np.abs(x).max(initial=0))
    return largest and largest * float(np.linalg.norm(x / largest))
