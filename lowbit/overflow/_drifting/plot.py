"""The error along a run, and the operations that add most to it."""

from __future__ import annotations

import math

from matplotlib.figure import Figure

from lowbit.overflow import _text
from lowbit.overflow._drifting.analysis import Analysis
from lowbit.overflow._watching import wording
from lowbit.overflow._watching.plot import BLUE, HARMFUL, NotebookFigure

_MOST_ROWS = 12


def draw(analysis: Analysis) -> Figure:
    rows = analysis.rows[:_MOST_ROWS]
    errors = [error for _, error in analysis.course] + [analysis.error]
    low = analysis.fmt.unit_roundoff / 30
    high = min(max([300 * low, *(error for error in errors if math.isfinite(error))]), 1e9) * 3

    def shown(error: float) -> float:
        """No error at all lies on one edge, and an infinite one on the other."""
        return min(max(error, low), high)

    figure = NotebookFigure(figsize=(11, 4.2 + 0.25 * max(len(rows), 3)), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=[3.2, 1 + 0.25 * max(len(rows), 3)])
    course, worst = (figure.add_subfigure(grid[row]).subplots() for row in range(2))
    points = [(place, shown(error)) for place, error in analysis.course]
    course.plot(*(zip(*points) if points else ([], [])), ".-", color=BLUE, linewidth=0.5, ms=3)
    course.axhline(analysis.fmt.unit_roundoff, color="0.4", ls=":", label="one rounding, at most")
    if not math.isnan(analysis.error):
        course.axhline(shown(analysis.error), color=HARMFUL, ls="--", lw=1, label="the result")
    course.set(yscale="log", ylim=(low, high), ylabel="relative error")
    course.set_xlabel("operations that feed the result, in order")
    course.legend(loc="lower right", ncols=2, fontsize=8)
    for place, row in enumerate(rows):
        colour, ends = BLUE if place else HARMFUL, (shown(row.before), shown(row.after))
        worst.plot(ends, (place, place), color=colour)
        worst.plot(ends[1], place, ">", color=colour, clip_on=False)
    labels = [_text.label(wording.place(row), 70) for row in rows]
    worst.set_yticks(range(len(rows)), labels, fontsize=8, parse_math=False)
    worst.set(xscale="log", xlim=(low, high), ylim=(max(len(rows), 1) - 0.5, -0.5))
    worst.set_xlabel("relative error, from an operation's input to its output")
    figure.suptitle(f"Where accuracy is lost in {analysis.fmt}", parse_math=False)
    return figure
