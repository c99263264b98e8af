"""What `drift` hands back."""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import TYPE_CHECKING, Any, Callable

from lowbit.formats import Format
from lowbit.overflow import _text
from lowbit.overflow._drifting.analysis import Analysis, DriftRow
from lowbit.overflow._watching import wording
from lowbit.overflow._watching.families import F, accumulates, family_of
from lowbit.overflow._watching.ledger import UNEXPLAINED
from lowbit.overflow._watching.report import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_LISTED, _MOST_IN_A_TABLE = 3, 30
_LEAST_SHARE = 0.1  # Of the largest one.


class DriftReport(Report):
    """What `drift` saw. It is also the `Report` of the narrow run, with its `first` and `events`.

    >>> import torch, lowbit
    >>> variance = lambda x: (x * x).mean() - x.mean() ** 2
    >>> _, report = lowbit.drift(variance, "bf16")(torch.tensor([255.0, 257.0]))
    >>> report.error > 0.9, report.worst.op, report.first
    (True, 'sub', None)
    """

    __module__ = "lowbit"  # Pickles name it.

    def __init__(self, _analysis: Callable[[], Analysis], /) -> None:
        super().__init__(lambda: _analysis().ledger)
        self._analysis = _analysis

    @property
    def format(self) -> Format:
        """That of the narrow run."""
        return self._analysis().fmt

    @property
    def error(self) -> float:
        """The relative L2 error of the narrow run's result, over all its floats.

        It is inf if one of them is no longer finite, and NaN if there was nothing to compare.
        """
        return self._analysis().error

    @property
    def rows(self) -> list[DriftRow]:
        """The operations that feed the result, worst first."""
        return list(self._analysis().rows)

    @property
    def worst(self) -> DriftRow | None:
        """The row whose output's error exceeds its inputs' by most. None if there are no rows."""
        return next(iter(self._analysis().rows), None)

    @property
    def modules(self) -> dict[str, float]:
        """An estimate of the share of `error` that begins in each module, largest first.

        The worst rows often only amplify. These are the modules to keep wide. ``""`` stands for the
        top level, and for the rounding of the arguments.
        """
        return dict(self._analysis().modules)

    def _content(self) -> dict[str, object]:
        rows = [_as_json(row) for row in self.rows]
        return {
            **super()._content(),
            "format": self.format.name,
            "error": _finite(self.error),
            "worst": rows[0] if rows else None,
            "rows": rows,
            "modules": self.modules,
        }

    def _figure(self) -> Figure:
        from lowbit.overflow._drifting import plot

        return plot.draw(self._analysis())

    def _lines(self) -> list[str]:
        ledger, worst, others = self._ledger(), self.worst, self.rows[1:]
        if math.isnan(self.error):
            lines = [f"The runs in {self.format} and in the wide dtype could not be compared."]
        elif math.isinf(self.error):
            lines = [f"In {self.format} the result is lost."]
        elif not self.error:
            lines = [f"In {self.format} the result is the same."]
        else:
            lines = [f"In {self.format} the result is {_text.percent(self.error)} off."]
        if worst is not None and worst.added > 0:
            lines += [f"Worst: {_growth(worst)}", *wording.source_lines(worst.source)]
            if worst.cause is not None:
                cause = worst.cause
                at = f", at {wording.shortened(cause.source)}" if cause.source else ""
                lines.append(f"  It amplifies the rounding in {wording.place(cause)}{at}")
            notable = [row for row in others if row.added >= worst.added / 10]
            lines += [f"Next: {_growth(row)}" for row in notable[:_MOST_LISTED]]
            if self.first is None and self.error:
                lines += self._advice(worst)
        if self.first is not None:
            lines += wording.harm(ledger, self.loss_scale)
        # While the error is finite, an inf in the result is one that the wide run has too.
        notes = [x for x in ledger.notes if x != UNEXPLAINED or not math.isfinite(self.error)]
        return lines + wording.doubts(ledger, in_drift=True) + notes

    def _advice(self, worst: DriftRow) -> list[str]:
        fmt = self.format
        # A result that is far better than its worst step may still have a small part that is bad.
        if self.error < 4 * fmt.eps and worst.after < min(16 * fmt.eps, max(0.1, 4 * fmt.eps)):
            return [f"That is {fmt}'s ordinary rounding."]
        shares = list(self.modules.items())[:_MOST_LISTED]
        shares = [(name, share) for name, share in shares if share >= shares[0][1] * _LEAST_SHARE]
        if not any(name for name, _ in shares) or self.modules.get("", 0) > 0.5:
            return [f"Try: {_on_row(worst)}"]
        top = "the arguments, or at the top level"
        begins = [f"  {_text.percent(share)} in {name or top}" for name, share in shares]
        keep = f"Try: keep those modules in float32{self._ledger().repair}."
        sums = itertools.accumulate(self.modules.values())
        needed = next((count for count, total in enumerate(sums, 1) if total >= 0.5), 0)
        if needed > _MOST_LISTED:
            begins.append(f"  It is spread out: half of it takes the first {needed} of .modules.")
        return ["Where the error begins:", *begins, keep]

    def _table(self) -> tuple[list[str], list[list[str]]]:
        header = ["op", "module", "source", "phase", "runs", "error before", "after", "cause"]
        rows = [
            [
                *(row.op, row.module, row.source, row.phase, str(row.runs)),
                *map(_text.percent, (row.before, row.after)),
                "" if row.cause is None else wording.place(row.cause),
            ]
            for row in self.rows[:_MOST_IN_A_TABLE]
        ]
        return header, rows

    def __getstate__(self) -> dict[str, Any]:
        fmt, _, error, rows, course, modules = self._analysis()
        own = {"format": fmt, "error": error, "rows": rows, "course": course, "modules": modules}
        return {**super().__getstate__(), **own}

    def __reduce__(self) -> tuple[Any, ...]:
        return DriftReport, (None,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        found = state["error"], state["rows"], state["course"], state["modules"]
        analysis = Analysis(state["format"], self._ledger(), *found)
        self._analysis = lambda: analysis


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _as_json(row: DriftRow) -> dict[str, object]:
    errors = {"before": _finite(row.before), "after": _finite(row.after)}
    return {**dataclasses.asdict(row), **errors, "cause": row.cause and _as_json(row.cause)}


def _growth(row: DriftRow) -> str:
    runs = f", over {row.runs:,} runs" if row.runs > 1 else ""
    before, after = map(_text.percent, (row.before, row.after))
    return f"{wording.place(row)} takes the error from {before} to {after}{runs}"


def _on_row(row: DriftRow) -> str:
    if row.cause is None and accumulates(row.op):
        return "keep the sum in float32, or round it stochastically: small terms are absorbed."
    if row.cause is None:
        return f"compute {row.op} in float32."
    text = f"compute in float32 from the {row.cause.op} to the {row.op}"
    cancels = family_of(row.op) is F.ADD and row.after > 10 * row.before
    return f"{text}, or avoid subtracting values that are nearly equal." if cancels else f"{text}."
