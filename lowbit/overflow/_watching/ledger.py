"""The origins and ranges that a watcher has seen. It grows with the program, not with the run."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Union

from lowbit.formats import Format
from lowbit.overflow._watching.families import Family, Operation
from lowbit.overflow._watching.measure import Measure, is_mask
from lowbit.overflow._watching.origins import Finding

Time = tuple[int, ...]  # The steps of the loops around an operation, and its place in the program.


class Site(NamedTuple):
    op: str
    module: str
    source: str
    phase: str


NOWHERE = Site("", "", "", "forward")
UNEXPLAINED = "The result holds inf or NaN all the same, from an input or a constant."


@dataclass(frozen=True)
class Doubt:
    """Something that could not be judged, and would matter. The fields are as in `Event`.

    >>> import torch, lowbit
    >>> class Square(torch.nn.Module):
    ...     dtype = torch.float32  # Would it be float16 in the converted model?
    ...     def forward(self, x):
    ...         return x.to(self.dtype) ** 2
    >>> _, report = lowbit.watch(Square(), fits="fp16")(torch.tensor([300.0]))
    >>> report.first, [doubt.op for doubt in report.unsure]
    (None, ['to'])
    """

    __module__ = "lowbit"  # Pickles name it.

    op: str
    module: str
    source: str
    phase: str
    reason: str


Excuse = Union[Doubt, Literal["probing"], None]
"""Why an origin may be no fault: it rests on a guess, or a loss scaler was finding its scale."""


class Origin:
    """One kind of trouble at one site, however often it came."""

    def __init__(
        self, ledger: Ledger, site: Site, family: Family, fmt: Format, finding: Finding
    ) -> None:
        self.ledger, self.site, self.finding = ledger, site, finding
        self.kind, self.family, self.fmt, self.mask = finding.kind, family, fmt, finding.mask
        self.harmful = False
        self.when: Time = ()
        self.step = ledger.step
        self._latest: tuple[int | None, Time] | None = None  # If it came again at a later step.
        self.in_optimizer = ledger.in_optimizer
        self.hidden_by = ""  # The first operation that made it finite and wrong.
        # It only follows from other trouble, as inf - inf does from an overflow.
        self.consequence = False
        self.causes: set[Origin] = set()  # They are to blame if it is.
        self.excuse: Excuse = None
        self.suspect = False  # It would be harmful, but for its excuse.

    @property
    def size(self) -> float:
        """At least how large the true value is."""
        return math.inf if self.mask or self.kind != "overflow" else self.fmt.max

    def recur(self, finding: Finding) -> None:
        self.mask &= finding.mask
        if self.ledger.step not in (None, (self._latest or [self.step])[0]):
            self._latest = self.ledger.step, self.ledger.now()
        worst = max(self.finding, finding, key=lambda f: (not f.quiet, not f.mask, f.share))
        known = [each.magnitude for each in (self.finding, finding) if each.magnitude is not None]
        extreme = min if self.kind == "underflow" else max
        self.finding = worst._replace(magnitude=extreme(known, default=None))

    def blame(self) -> None:
        """It did harm, and so did its causes."""
        pending = [self]
        while pending:
            origin = pending.pop()
            if origin.harmful or origin.suspect:
                continue
            origin.harmful, origin.suspect = origin.excuse is None, origin.excuse is not None
            self.ledger.harmed |= origin.harmful and origin.kind != "underflow"
            if origin.harmful and origin._latest is not None:  # It was harmless until then.
                origin.step, origin.when = origin._latest
            for cause in origin.causes:
                if origin.site is NOWHERE:  # It stood for them.
                    cause.hidden_by = cause.hidden_by or origin.hidden_by
                if origin.harmful or cause.excuse is not None:
                    pending.append(cause)

    def follows(self, causes: Iterable[Origin]) -> None:
        new = set(causes) - self.causes - {self}
        self.causes |= new
        for cause in new if self.harmful else ():
            cause.blame()


class Ledger:
    def __init__(self, fits: Format | None, repair: str = "") -> None:
        self.fits = fits
        self.repair = repair  # How this framework keeps a module in float32, as advice.
        self.origins: dict[tuple[Site, str], Origin] = {}
        # The smallest and the largest magnitude, by module, phase and format.
        self.ranges: dict[tuple[str, str, Format], list[float]] = {}
        self.operations = 0
        self.notes: list[str] = []
        self.doubts: dict[Doubt, None] = {}
        self.shows = False  # A result holds inf or NaN.
        self.harmed = False
        # What is under way as origins are entered, if the backend says.
        self.step: int | None = None
        self.in_optimizer = False
        self._clock = 0

    def now(self) -> Time:
        self._clock += 1
        return (self._clock,)

    def enter(
        self,
        site: Site,
        op: Operation,
        finding: Finding,
        tainted: bool = False,
        when: Time = (),
        excuse: Excuse = None,
    ) -> Origin:
        """`when` sorts origins by time. By default that is the order in which they are entered."""
        key = site, finding.kind if excuse is None else f"excused {finding.kind}"
        origin = self.origins.get(key)
        if origin is None:
            origin = self.origins[key] = Origin(self, site, op.family, op.fmt, finding)
            origin.when, origin.excuse = when or self.now(), excuse
            spoilt = any(each.bad for each in op.operands)
            origin.consequence = spoilt and (tainted or self.harmed)
        else:
            origin.recur(finding)
        if finding.harmful:
            origin.blame()
        if finding.magnitude is not None and not (finding.quiet or finding.mask):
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

    def doubt(self, site: Site, reason: str) -> None:
        self.doubts[Doubt(*site, reason)] = None

    def unsure(self) -> list[Doubt]:
        guesses = [each.excuse for each in self.origins.values() if each.suspect]
        return [each for each in dict.fromkeys([*guesses, *self.doubts]) if isinstance(each, Doubt)]

    def check_results(self, results: Sequence[Measure]) -> None:
        shows = any(each.bad - each.over for each in results)
        self.shows |= shows
        if shows and not self.harmed and not any(x.suspect for x in self.origins.values()):
            self.note(UNEXPLAINED)

    def any_harmful(self) -> bool:
        """Whether an inf or a NaN has done harm."""
        return self.harmed

    def listed(self) -> list[Origin]:
        """In order of time. Bad input that did no harm is not the program's trouble, and a
        prediction has only the places where trouble begins."""
        found, after_harm = [], False
        for origin in sorted(self.origins.values(), key=lambda each: each.when):
            unlisted = (origin.finding.inherited or origin.finding.quiet) and not origin.harmful
            if not (unlisted or (self.fits and origin.consequence and after_harm)):
                found.append(origin)
                after_harm |= origin.harmful
        return found
