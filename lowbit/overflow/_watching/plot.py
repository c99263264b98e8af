"""Each module's range against the limits of a format."""

from __future__ import annotations

import io
import math

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lowbit.formats import FP16, Format
from lowbit.overflow import _text
from lowbit.overflow._watching.ledger import Ledger

_MOST_ROWS, _MOST_MARKED = 36, 8
BLUE, HARMFUL, _HARMLESS = "#4477aa", "#cc2233", "#ee9922"
_COLOURS = {"forward": BLUE, "backward": "#66aa88"}
_Extents = dict[tuple[str, str], list[float]]


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows this although pyplot, whose global state it avoids, is not in use."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def draw(ledger: Ledger) -> Figure:
    fmt, extents = _extents(ledger)
    harmed = dict.fromkeys(origin.site.module for origin in ledger.listed() if origin.harmful)
    labels = _labels(list(dict.fromkeys(name for name, _ in extents)), list(harmed)[:_MOST_MARKED])
    extents = _pooled(extents, labels)
    places = {label: i for i, label in enumerate(dict.fromkeys(labels.values()))}
    figure = NotebookFigure(figsize=(11, 2.2 + 0.17 * max(len(places), 6)))
    figure.set_layout_engine("constrained")
    axes = figure.subplots()
    # Powers of two on a linear axis: matplotlib's logarithmic one fails near float64's ends.
    low = math.log2(fmt.min_subnormal) - 4
    high = max([math.log2(fmt.max), *(math.log2(top) for _, top in extents.values())]) + 2
    phases = [phase for phase in _COLOURS if any(each == phase for _, each in extents)]
    for number, phase in enumerate(phases):
        bars = {name: extent for (name, each), extent in extents.items() if each == phase}
        starts = [math.log2(start) for start, _ in bars.values()]
        widths = [max(math.log2(top) - math.log2(start), 0.1) for start, top in bars.values()]
        height = 0.8 / len(phases)
        rows = [places[name] - 0.4 + (number + 0.5) * height for name in bars]
        axes.barh(rows, widths, height, starts, color=_COLOURS[phase], label=phase, alpha=0.4)
        peaks = [math.log2(top) for _, top in bars.values()]
        axes.scatter(peaks, rows, 6, _COLOURS[phase], linewidths=0)
    _shade_limits(axes, fmt, low, high)
    marked = _mark_events(axes, ledger, {name: places[labels[name]] for name in labels}, fmt, low)
    _label_rows(axes, list(places), marked)
    axes.set(xlim=(low, high), ylim=(max(len(places), 1) - 0.4, -0.6), xlabel="magnitude")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    axes.xaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:.0f}}}$")
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower right", ncols=4, frameon=False)
    verb = "against" if ledger.fits is None else "predicted for"
    figure.suptitle(f"The range of each module, {verb} {fmt}", parse_math=False)
    return figure


def _extents(ledger: Ledger) -> tuple[Format, _Extents]:
    """The narrowest format in use and the ranges in it. A wide run is shown against float16."""
    formats = {fmt for _, _, fmt in ledger.ranges}
    troubled = [origin.fmt for origin in ledger.listed() if origin.harmful]
    fmt = ledger.fits or min(troubled[:1] or formats, key=lambda each: each.max, default=FP16)
    extents = {(name, phase): r for (name, phase, each), r in ledger.ranges.items() if each == fmt}
    return (fmt if troubled or ledger.fits or fmt.max < 1e30 else FP16), extents


def _labels(names: list[str], apart: list[str]) -> dict[str, str]:
    """Each module's row. In a large model, modules share that of a module around them, or else
    with their neighbours. Those `apart` keep their own."""
    labels = {name: name for name in names}
    for depth in range(max((name.count(".") for name in names), default=0), 0, -1):
        shorter = {name: ".".join(name.split(".")[:depth]) for name in names}
        if len(set(labels.values())) <= _MOST_ROWS or len(set(shorter.values())) < _MOST_ROWS / 6:
            break
        labels = shorter
    rows = list(dict.fromkeys(labels.values()))
    each = math.ceil(len(rows) / _MOST_ROWS)
    if each > 1:
        groups = [rows[start : start + each] for start in range(0, len(rows), each)]
        joined = {row: f"{group[0]} + {len(group) - 1} more" for group in groups for row in group}
        labels = {name: joined[label] for name, label in labels.items()}
    return {name: name if name in apart else label for name, label in labels.items()}


def _pooled(extents: _Extents, labels: dict[str, str]) -> _Extents:
    pooled: _Extents = {}
    for (name, phase), (low, high) in extents.items():
        before = pooled.get((labels[name], phase), [low, high])
        pooled[labels[name], phase] = [min(before[0], low), max(before[1], high)]
    return pooled


def _shade_limits(axes: Axes, fmt: Format, low: float, high: float) -> None:
    limits = {"smallest": fmt.min_subnormal, "smallest normal": fmt.min_normal, "largest": fmt.max}
    smallest, normal, largest = positions = [math.log2(value) for value in limits.values()]
    for start, end, colour in ((low, smallest, "0.85"), (smallest, normal, "0.94")):
        axes.axvspan(start, end, color=colour, zorder=0, linewidth=0)
    axes.axvspan(largest, high, color="#fbe3e3", zorder=0, linewidth=0)
    for position in positions:
        axes.axvline(position, color="0.2", linewidth=0.8)
    labels = [f"{name}\n{value:.5g}" for name, value in limits.items()]
    if normal - smallest < (high - low) / 8:
        labels[0] = ""
    axes.secondary_xaxis("top").set_xticks(positions, labels, fontsize=8)


def _mark_events(
    axes: Axes, ledger: Ledger, places: dict[str, int], fmt: Format, low: float
) -> list[int]:
    """Marks them, and gives the rows of the harmful ones."""
    rows: list[int] = []
    for harmful, colour, marker in ((False, _HARMLESS, "."), (True, HARMFUL, "X")):
        points = []
        for origin in ledger.listed():
            shown = harmful or (origin.kind == "overflow" and not origin.mask)
            if origin.harmful == harmful and shown and origin.site.module in places:
                edge = fmt.min_subnormal if origin.kind == "underflow" else fmt.max
                position = max(math.log2(origin.finding.magnitude or edge), low + 0.5)
                points.append((position, places[origin.site.module]))
        if points:
            label = "harmful" if harmful else "harmless overflow"
            positions, heights = zip(*points)
            axes.scatter(positions, heights, color=colour, marker=marker, label=label, zorder=3)
        rows = [row for _, row in points]
    return rows


def _label_rows(axes: Axes, names: list[str], marked: list[int]) -> None:
    texts = [_text.label(name, 60) or "(top level)" for name in names]
    axes.set_yticks(range(len(names)), texts, fontsize=8, parse_math=False)
    labels = axes.get_yticklabels()
    for row in set(marked):
        labels[row].set(color=HARMFUL, fontweight="bold")
