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

_MOST_LABELS = 32
_COLOURS = {"forward": "#4477aa", "backward": "#66aa88"}
_HARMFUL, _HARMLESS = "#cc2233", "#ee9922"


class _Figure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows this although pyplot, whose global state it avoids, is not in use."""
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def draw(ledger: Ledger) -> Figure:
    fmt, extents = _extents(ledger)
    places = {name: i for i, name in enumerate(dict.fromkeys(name for name, _ in extents))}
    figure = _Figure(figsize=(11, 2.2 + 0.17 * min(max(len(places), 6), _MOST_LABELS)))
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
    marked = _mark_events(axes, ledger, places, fmt, low)
    _label_rows(axes, list(places), marked)
    axes.set(xlim=(low, high), ylim=(max(len(places), 1) - 0.4, -0.6), xlabel="magnitude")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 4, 8, 10]))
    axes.xaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:.0f}}}$")
    if axes.get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower right", ncols=4, frameon=False)
    verb = "against" if ledger.fits is None else "predicted for"
    figure.suptitle(f"The range of each module, {verb} {fmt}", parse_math=False)
    return figure


def _extents(ledger: Ledger) -> tuple[Format, dict[tuple[str, str], list[float]]]:
    """The narrowest format in use and the ranges in it. A wide run is shown against float16."""
    formats = {fmt for _, _, fmt in ledger.ranges}
    troubled = [origin.fmt for origin in ledger.listed() if origin.harmful]
    fmt = ledger.fits or min(troubled[:1] or formats, key=lambda each: each.max, default=FP16)
    extents = {(name, phase): r for (name, phase, each), r in ledger.ranges.items() if each == fmt}
    return (fmt if troubled or ledger.fits or fmt.max < 1e30 else FP16), extents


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
    for harmful, colour, marker in ((False, _HARMLESS, "."), (True, _HARMFUL, "X")):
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
    """As many names as fit, those of the harmful events first."""
    gap = math.ceil(len(names) / _MOST_LABELS)
    rows: list[int] = []
    for row in (*marked, *range(len(names))):
        if all(abs(row - other) >= gap for other in rows):
            rows.append(row)
    texts = [_text.label(names[row], 60) or "(top level)" for row in rows]
    axes.set_yticks(rows, texts, fontsize=8, parse_math=False)
    for row, label in zip(rows, axes.get_yticklabels()):
        if row in marked:
            label.set(color=_HARMFUL, fontweight="bold")
