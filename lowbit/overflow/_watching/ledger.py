"""The origins and ranges that a watcher has seen. It grows with the program, not with the run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from lowbit.formats import Format
from lowbit.overflow._watching.families import Operation
from lowbit.overflow._watching.measure import Measure, is_mask
from lowbit.overflow._watching.origins import Finding

Time = tuple[int, ...]  # The steps of the loops around an operation, and its place in the program.


class Site(NamedTuple):
    op: str
    module: str
    source: str
    phase: str


class Origin:
    """One kind of trouble at one site, however often it came."""

    def __init__(self, site: Site, op: Operation, finding: Finding, when: Time) -> None:
        self.site, self.finding, self.when = site, finding, when
        self.kind, self.family, self.fmt, self.mask = finding.kind, op.family, op.fmt, finding.mask
        self.forecast = op.predicted and self.kind in ("overflow", "underflow")
        # Its values are finite in the run, and inf only in the converted model.
        self.predicted = self.forecast and self.kind == "overflow"
        self.harmful = finding.harmful
        self.step: int | None = None
        self.hidden_by = ""  # The first operation that made it finite and wrong.
        # It only follows from other trouble, as inf - inf does from an overflow.
        self.consequence = False

    @property
    def size(self) -> float:
        """At least how large the true value is."""
        return math.inf if self.mask or self.kind != "overflow" else self.fmt.max

    def recur(self, finding: Finding) -> None:
        self.harmful |= finding.harmful
        self.mask &= finding.mask
        worst = max(self.finding, finding, key=lambda each: (not each.mask, each.share))
        known = [each.magnitude for each in (self.finding, finding) if each.magnitude is not None]
        extreme = min if self.kind == "underflow" else max
        self.finding = worst._replace(magnitude=extreme(known, default=None))


class Ledger:
    def __init__(self, fits: Format | None, repair: str = "") -> None:
        self.fits = fits
        self.repair = repair  # How this framework keeps a module in float32, as advice.
        self.origins: dict[tuple[Site, str], Origin] = {}
        # The smallest and the largest magnitude, by module, phase and format.
        self.ranges: dict[tuple[str, str, Format], list[float]] = {}
        self.operations = 0
        self.notes: list[str] = []
        self.shows = False  # A result holds inf or NaN.

    def enter(
        self, site: Site, op: Operation, finding: Finding, tainted: bool = False, when: Time = ()
    ) -> Origin:
        """`when` sorts origins by time. By default that is the order in which they are entered."""
        origin = self.origins.get((site, finding.kind))
        if origin is None:
            origin = Origin(site, op, finding, when or (len(self.origins),))
            spoilt = any(each.bad for each in op.operands)
            origin.consequence = spoilt and (tainted or self.any_harmful())
            self.origins[site, finding.kind] = origin
        else:
            origin.recur(finding)
        if finding.magnitude is not None:
            self.widen(site.module, site.phase, op.fmt, finding.magnitude, finding.magnitude)
        return origin

    def widen(self, module: str, phase: str, fmt: Format, low: float, high: float) -> None:
        if high == 0 or is_mask(high, fmt):
            return
        extent = self.ranges.setdefault((module, phase, fmt), [low, high])
        if low < extent[0]:
            extent[0] = low
        if high > extent[1]:
            extent[1] = high

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def check_results(self, results: Sequence[Measure]) -> None:
        shows = any(each.bad - each.over for each in results)
        self.shows |= shows
        if shows and not self.any_harmful():
            self.note("The result holds inf or NaN all the same, from an input or a constant.")

    def any_harmful(self) -> bool:
        return any(each.harmful and each.kind != "underflow" for each in self.origins.values())

    def listed(self) -> list[Origin]:
        """In order of time. Bad input that did no harm is not the program's trouble."""
        found = [
            each for each in self.origins.values() if each.harmful or not each.finding.inherited
        ]
        return sorted(found, key=lambda each: each.when)
