"""From the error of each result in a run to the operations that added it.

In bfloat16, ``cos(positions * rate)`` has three steps. The positions are 0.17% off once converted,
their product 0.23%, and its cosine 60%. Each step's *parent* is its input with the largest error,
and what the step adds is the difference. So the cosine is worst. Its cause is the product: the
nearest of its ancestors that has a fair share of rounding of its own.

A line in a loop runs many times. What its runs add is summed where one feeds the next, as in
``w += small``. Runs that don't feed each other don't make each other worse, so the worst counts.

In a deep model the worst steps only amplify, and float32 there mends nothing. So the result's error
is also handed back, step by step: each keeps the share that is its own rounding, and passes the
rest to its inputs. Summed by module, that says where the error begins.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from lowbit.formats import Format
from lowbit.overflow._drifting.gaps import Gap
from lowbit.overflow._watching.families import F, accumulates, family_of
from lowbit.overflow._watching.ledger import Ledger, Site

_FAIR_SHARE = 0.1
_TYPICAL_ROUNDING = 0.6  # Of the unit roundoff, which bounds it.
_SMALL_UPDATE = 0.01
_MOST_POINTS = 1000


class Step(NamedTuple):
    """One result of one run of an operation."""

    site: Site
    inputs: Sequence[int]  # Earlier steps.
    gap: Gap | None  # None if it has no floats, or no counterpart in the wide run.
    converted: bool = False  # It is an argument or a weight, rounded on its way in.


class Trace(NamedTuple):
    fmt: Format
    ledger: Ledger  # Of the narrow run.
    steps: Sequence[Step]
    results: Sequence[int]  # The steps that the result holds.
    outcome: Gap | None  # Of the result.


@dataclass(frozen=True)
class DriftRow:
    """An operation, and the relative L2 errors around it in the narrow run.

    Attributes:
        op: The operation's name. A cause may also be the ``"conversion"`` of a weight or argument.
        module: The torch module's path, or the JAX name scope. Empty at the top level.
        source: ``"file:line"`` of the caller's code. For a gradient, that of the forward pass.
        phase: ``"forward"`` or ``"backward"``.
        before: The error of its least accurate input. For a small update, that of what it updates.
        after: The error of its output: inf if that is no longer finite. Where one run of the
            operation feeds the next, ``after - before`` is the sum of what those runs add.
        runs: How many of its runs feed the result.
        cause: The earlier rounding that it amplifies. None if the loss is its own rounding.

    >>> import torch, lowbit
    >>> angles = torch.linspace(0, 1000, 50)
    >>> row = lowbit.drift(lambda x: torch.cos(x * 3.1), "bf16")(angles)[1].worst
    >>> row.op, row.cause.op, row.before < 0.01, row.after > 0.5
    ('cos', 'mul', True, True)
    """

    __module__ = "lowbit"  # Pickles name it.

    op: str
    module: str
    source: str
    phase: str
    before: float
    after: float
    runs: int = 1
    cause: DriftRow | None = None

    @property
    def added(self) -> float:
        """By how much its output's error exceeds its inputs'. Rows are sorted by this."""
        return _excess(self.before, self.after)


class Analysis(NamedTuple):
    fmt: Format
    ledger: Ledger
    error: float
    rows: list[DriftRow]
    course: list[tuple[int, float]]  # The largest error in each stretch of the run.
    modules: dict[str, float]  # The share of the result's error that begins in each.


def analyse(trace: Trace) -> Analysis:
    steps, feeding = trace.steps, _feeding(trace)
    errors, parents = _errors(trace, feeding)
    befores = {i: errors.get(parents[i], 0.0) for i in feeding}
    listed = [i for i in feeding if steps[i].gap is not None and not steps[i].converted]
    own = {i: _own_share(trace, i, befores[i], errors[i]) for i in feeding}
    rounders: dict[int, int] = {}
    for i in feeding:
        rounders[i] = i if own[i] >= _FAIR_SHARE else rounders.get(parents[i], -1)
    sums = _summed(steps, errors, parents)
    runs = Counter(steps[i].site for i in feeding)
    overflows = {each.site for each in trace.ledger.listed() if each.kind == "overflow"}
    worst: dict[Site, int] = {}
    for i in listed:
        if sums[i] > sums[worst.setdefault(steps[i].site, i)]:
            worst[steps[i].site] = i

    def row(i: int) -> DriftRow:
        summed = math.isfinite(errors[i]) and sums[i] > 0
        before = errors[i] - sums[i] if summed else befores[i]
        return DriftRow(*steps[i].site, before, errors[i], runs[steps[i].site])

    def with_cause(i: int) -> DriftRow:
        cause = rounders.get(parents[i], -1)
        amplifies = cause >= 0 and steps[cause].site != steps[i].site and _updated(steps, i) < 0
        amplifies &= not (math.isinf(errors[i]) and steps[i].site in overflows)
        return dataclasses.replace(row(i), cause=row(cause)) if amplifies else row(i)

    rows = [with_cause(i) for i in sorted(worst.values(), key=lambda i: (-sums[i], i))]
    stretch = max(math.ceil(len(listed) / _MOST_POINTS), 1)
    course = [
        (start, max(errors[i] for i in listed[start : start + stretch]))
        for start in range(0, len(listed), stretch)
    ]
    error = math.nan if trace.outcome is None else trace.outcome.error
    return Analysis(trace.fmt, trace.ledger, error, rows, course, _by_module(trace, errors, own))


def _own_share(trace: Trace, i: int, before: float, after: float) -> float:
    """How much of a step's squared error is its own doing, and not amplified from its inputs."""
    site, _, gap, _ = trace.steps[i]
    if gap is None or after <= before:
        return 0.0
    if before == 0 or math.isinf(after):
        return 1.0
    new = 1 - (before / after) ** 2
    # A product can't amplify, so it has underflowed. An update is lost on the scale of its sum.
    exact = family_of(site.op) in (F.MULTIPLY, F.DIVIDE, F.CAST) and after > 3 * before
    if exact or (_updated(trace.steps, i) >= 0 and after - before < trace.fmt.unit_roundoff):
        return new
    return min(new, (_TYPICAL_ROUNDING * trace.fmt.unit_roundoff / after) ** 2)


def _by_module(trace: Trace, errors: dict[int, float], own: dict[int, float]) -> dict[str, float]:
    steps, shares = trace.steps, defaultdict[str, float](float)
    owed: dict[int, float] = defaultdict(float)

    def hand(amount: float, takers: Sequence[int], by_size: bool) -> None:
        weights = [errors[i] for i in takers]
        gaps = [gap for i in takers if (gap := steps[i].gap) is not None]
        if by_size and len(gaps) == len(takers) and all(map(math.isfinite, weights)):
            weights = [gap.off for gap in gaps]
        largest = max(weights, default=0.0)
        squares = [1.0 if x == largest else (x / largest) ** 2 for x in weights if largest]
        whole = sum(squares)
        for i, square in zip(takers, squares):
            owed[i] += amount * square / whole

    hand(1.0, trace.results, by_size=True)
    for i in reversed(errors):
        site, inputs, _, _ = steps[i]
        shares[site.module] += owed[i] * own[i]
        hand(owed[i] * (1 - own[i]), inputs, by_size=accumulates(site.op))
    return {name: shares[name] for name in sorted(shares, key=lambda x: -shares[x]) if shares[name]}


def _excess(before: float, after: float) -> float:
    return 0.0 if math.isinf(before) else after - before


def _feeding(trace: Trace) -> list[int]:
    """The steps that the result comes from, in order."""
    wanted = set(trace.results)
    for i in range(len(trace.steps) - 1, -1, -1):
        if i in wanted:
            wanted.update(trace.steps[i].inputs)
    return sorted(wanted)


def _errors(trace: Trace, feeding: list[int]) -> tuple[dict[int, float], dict[int, int]]:
    """Each step's error, and its parent or -1. An inf that did no harm is left out of the error."""
    harmful = {origin.site for origin in trace.ledger.listed() if origin.harmful}
    results, outcome = set(trace.results), trace.outcome or Gap()
    errors: dict[int, float] = {}
    parents: dict[int, int] = {}
    for i in feeding:
        site, inputs, gap, converted = trace.steps[i]
        parent = max(inputs, key=errors.__getitem__, default=-1)
        before, updated = errors.get(parent, 0.0), _updated(trace.steps, i)
        parents[i] = parent if updated < 0 or math.isinf(before) else updated
        if gap is None:
            errors[i] = before
        elif gap.broken and (site in harmful or math.isinf(before) or i in results):
            errors[i] = math.inf
        elif i in results and gap.norm < gap.off < 0.1 * outcome.off and not converted:
            # Its true value is zero, as a key bias's gradient is, and it is no part of the trouble.
            errors[i] = gap.off / max(outcome.norm, outcome.off)
        else:
            errors[i] = gap.finite_error
    return errors, parents


def _updated(steps: Sequence[Step], i: int) -> int:
    """The input to which step `i` adds something far smaller, or -1."""
    site, inputs, gap, _ = steps[i]
    if gap is not None and accumulates(site.op):
        for each in inputs:
            given = steps[each].gap
            if given is not None and abs(gap.norm - given.norm) < _SMALL_UPDATE * given.norm:
                return each
    return -1


def _summed(
    steps: Sequence[Step], errors: dict[int, float], parents: dict[int, int]
) -> dict[int, float]:
    """What each step adds, together with the earlier runs of its site among its ancestors."""
    children = defaultdict(list)
    for i, parent in parents.items():
        children[parent].append(i)
    sums: dict[int, float] = {}
    earlier: dict[Site, list[float]] = defaultdict(lambda: [0.0])  # Along the path to a step.
    pending = [(i, True) for i in children[-1]]
    while pending:
        i, arriving = pending.pop()
        so_far = earlier[steps[i].site]
        if arriving:
            added = _excess(errors.get(parents[i], 0.0), errors[i])
            sums[i] = min(so_far[-1] + added, errors[i])
            so_far.append(sums[i] if 0 < sums[i] < math.inf else 0.0)
            pending += [(i, False), *((child, True) for child in children[i])]
        else:
            so_far.pop()
    return sums
