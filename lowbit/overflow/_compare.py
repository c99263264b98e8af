"""`compare_formats` and `find_mismatch`: formats side by side. Neither needs an array."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from lowbit import formats as _formats
from lowbit._arguments import as_float, as_int
from lowbit._exact import UNIT, ldexp, units
from lowbit.formats import BF16, FP16, Format, FormatLike, _as_format
from lowbit.overflow import _limits, _text

_MOST_PAIRS = 6  # With more, a comparison lists only the formats that hold another whole.


class FormatRow(NamedTuple):
    """One format's line in a `FormatComparison`."""

    name: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    max: float
    min_normal: float
    min_subnormal: float
    eps: float
    unit_roundoff: float
    has_inf: bool
    has_nan: bool


@dataclass(frozen=True, repr=False)
class FormatComparison(_text.Tabular):
    """What `compare_formats` returns. It prints as a table.

    >>> comparison = compare_formats("e4m3", "fp16")
    >>> comparison.rows[0].max, comparison.holds("fp16", "e4m3")
    (448.0, True)
    """

    formats: tuple[Format, ...]

    @property
    def rows(self) -> list[FormatRow]:
        """The range and precision of each format."""
        return [FormatRow(*(getattr(f, name) for name in FormatRow._fields)) for f in self.formats]

    def exact_range(self, holder: FormatLike, held: FormatLike) -> tuple[float, float] | None:
        """The magnitudes between which `holder` has every value of `held`, or None.

        >>> compare_formats().exact_range("fp16", "bf16") == (2**-17, 65280)
        True
        """
        holder, held = _as_format(holder, "holder"), _as_format(held, "held")

        def is_whole(exponent: int) -> bool:
            start = 1 << (exponent - UNIT)
            fits = units(holder.min_subnormal) <= start <= units(holder.max)
            return fits and holder._ulp_exponent(start) <= held._ulp_exponent(start)

        least = units(held.min_subnormal).bit_length() - 1 + UNIT
        exponents = range(least, held._max_exponent + 1)
        runs = [list(run) for whole, run in itertools.groupby(exponents, is_whole) if whole]
        if not runs:
            return None
        run = max(runs, key=len)
        top = min(2 << (run[-1] - UNIT), units(holder.max))
        return ldexp(1, run[0]), held._value(held._code_reaching(top + 1) - 1)

    def holds(self, holder: FormatLike, held: FormatLike) -> bool:
        """Whether every finite value of `held` is also one of `holder`."""
        holder, held = _as_format(holder, "holder"), _as_format(held, "held")
        whole = self.exact_range(holder, held) == (held.min_subnormal, held.max)
        return whole and holder._sign_bits >= held._sign_bits

    @property
    def notes(self) -> list[str]:
        """Sentences on where one format holds another exactly."""
        brief = len(self.formats) * (len(self.formats) - 1) > _MOST_PAIRS
        notes = []
        for holder in self.formats:
            others = [held for held in self.formats if held != holder]
            whole = [held for held in others if self.holds(holder, held)]
            if whole:
                notes.append(f"{holder} holds every finite value of {', '.join(map(str, whole))}.")
            for held in [] if brief else others:
                span = self.exact_range(holder, held)
                if span and held not in whole and holder.mantissa_bits >= held.mantissa_bits:
                    notes.append(
                        f"{holder} holds {held} exactly for magnitudes from {span[0]:.6g} to "
                        f"{span[1]:.6g}."
                    )
        return notes

    def _parts(self) -> tuple[list[str], list[list[str]], list[str]]:
        header = ["format", "bits", "exponent", "mantissa", "max", "min normal", "min subnormal"]
        header += ["eps", "inf", "NaN"]
        rows = [
            [
                *map(str, row[:4]),
                f"{row.max:.5g}",
                *(f"{value:.4g}" for value in (row.min_normal, row.min_subnormal, row.eps)),
                *("yes" if has else "no" for has in (row.has_inf, row.has_nan)),
            ]
            for row in self.rows
        ]
        return header, rows, self.notes


def compare_formats(*formats: FormatLike) -> FormatComparison:
    """The range and precision of `formats`, and where one holds another exactly.

    Each is a `Format`, its name or a dtype. With none, it compares all the named formats.

    >>> compare_formats("fp16", "bf16")
    format  bits  exponent  mantissa  max         min normal  min subnormal  eps        inf  NaN
    fp16    16    5         10        65504       6.104e-05   5.96e-08       0.0009766  yes  yes
    bf16    16    8         7         3.3895e+38  1.175e-38   9.184e-41      0.007812   yes  yes
    fp16 holds bf16 exactly for magnitudes from 7.62939e-06 to 65280.
    """
    if formats:
        return FormatComparison(tuple(_as_format(fmt, "each format") for fmt in formats))
    named = [getattr(_formats, name) for name in _formats.__all__ if name.isupper()]
    return FormatComparison(tuple(sorted(named, key=lambda f: (-f.bits, -f.exponent_bits))))


class Mismatch(NamedTuple):
    """A value of the source format, what the target makes of it, and ``target - source``."""

    source: float
    target: float
    diff: float


@dataclass(frozen=True, repr=False)
class Mismatches(_text.Tabular):
    """What `find_mismatch` returns. It prints as a table.

    Attributes:
        rows: The values that the target format changes.
        stalled_at: The value at which adding `incr` changed nothing, or None if there was none.
        steps: How many times `incr` was added.

    >>> find_mismatch(1e4, 1).stalled_at
    9984.0
    """

    source: Format
    target: Format
    incr: float
    rows: list[Mismatch]
    stalled_at: float | None
    steps: int

    def _parts(self) -> tuple[list[str], list[list[str]], list[str]]:
        rows = [
            [f"{row.source:.10g}", f"{row.target:.10g}", f"{row.diff:+.3g}"] for row in self.rows
        ]
        notes = []
        if not rows:
            notes.append(f"No mismatch: {self.target} holds every {self.source} value on the way.")
        if self.stalled_at is not None:
            notes.append(
                f"The walk stalled at {self.stalled_at:.10g} after {self.steps} steps: "
                f"{self.source} absorbs {self.incr:g} there."
            )
        return [self.source.name, self.target.name, "diff"], rows, notes


def find_mismatch(
    start: float,
    incr: float,
    *,
    source: FormatLike = BF16,
    target: FormatLike = FP16,
    count: int = 8,
    max_steps: int = 100_000,
) -> Mismatches:
    """Walks from `start` in steps of `incr`, and lists the values that `target` can't hold.

    Each sum is rounded to `source`, once. The walk ends with `count` mismatches, after `max_steps`
    steps, when it leaves the range of `source`, or when it stalls because `incr` is absorbed.

    >>> find_mismatch(6e4, 4e3, count=2)
    bf16   fp16  diff
    68096  inf   +inf
    72192  inf   +inf
    >>> find_mismatch(10, 10)
    No mismatch: fp16 holds every bf16 value on the way.
    The walk stalled at 4096 after 370 steps: bf16 absorbs 10 there.
    """
    source, target = _as_format(source, "source"), _as_format(target, "target")
    start, incr = as_float("start", start), as_float("incr", incr)
    for name, given in (("start", start), ("incr", incr)):
        if not math.isfinite(given):
            raise ValueError(f"{name} must be finite, got {given}")
    for name, number, least in (("count", count, 1), ("max_steps", max_steps, 0)):
        if as_int(name, number) < least:
            raise ValueError(f"{name} must be at least {least}, got {number}")
    value = _nearest(source, units(start))
    if not math.isfinite(value):
        raise ValueError(f"start must be within the range of {source}, got {start}")
    rows, stalled_at, steps = [], None, 0
    while math.isfinite(value):
        exact = units(value)
        converted = _nearest(target, exact)
        if converted != value:
            rows.append(Mismatch(value, converted, converted - value))
        if len(rows) == count or steps == max_steps:
            break
        following = _nearest(source, exact + units(incr))
        if following == value:
            stalled_at = value
            break
        value, steps = following, steps + 1
    return Mismatches(source, target, incr, rows, stalled_at, steps)


def _nearest(fmt: Format, x: int) -> float:
    """`x`, which is in units, rounded to `fmt`."""
    if x <= 0 and not fmt._sign_bits:
        return math.nan
    code = max(fmt._code_reaching(abs(x) + 1) - 1, 0)
    code += abs(x) >= _limits.least_rounding_past(fmt, code)
    if code > fmt._max_code and fmt.has_nan:
        magnitude = math.inf if fmt.has_inf else math.nan
    else:
        magnitude = fmt._value(min(code, fmt._max_code))
    return -magnitude if x < 0 else magnitude
