"""An inspection's histograms against the limits of its format."""

from __future__ import annotations

import math
import os
import textwrap
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lowbit._extras import require
from lowbit.checkpoints._staging import staged
from lowbit.checkpoints._tensor_report import TensorReport
from lowbit.formats import Format
from lowbit.overflow import _text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_KINDS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp")
_MOST_ROWS = 20
_LONGEST_LABEL = 59
_RED = "#c0392b"


def check_path(path: str | os.PathLike[str]) -> Path:
    require("matplotlib", "plot", "a plot")
    image = Path(path).expanduser()
    if image.suffix.lower() not in _KINDS or image.is_dir():
        raise ValueError(f"a plot's file must end in one of {', '.join(_KINDS)}, got {image}")
    return image


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    image = check_path(path)
    with staged(image.absolute(), 0, force=True) as new:
        figure.savefig(new, format=image.suffix[1:].lower(), dpi=120)


def draw(source: str, verdict: str, fmt: Format | None, reports: Sequence[TensorReport]) -> Figure:
    require("matplotlib", "plot", "a plot")
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    tensors = [each for each in reports if fmt is None or each.headroom is not None]
    total: Counter[int] = Counter()
    for tensor in tensors:
        total.update(tensor.histogram)
    limits = [] if fmt is None else [math.frexp(x)[1] for x in (fmt.min_subnormal / 4, fmt.max)]
    seen = [*total, *limits] or [0]
    edges = np.arange(min(seen) - 2, max(seen) + 4)
    worst = tensors[:_MOST_ROWS]
    shares = np.full((max(len(worst), 1), len(edges) - 1), np.nan)
    for row, tensor in zip(shares, worst):
        for exponent, count in tensor.histogram.items():
            row[exponent - edges[0]] = count / math.prod(tensor.shape)

    heights = [2.6, 0.5 + 0.22 * len(shares)]
    figure = Figure(figsize=(11, sum(heights) + 1.4), layout="constrained")
    whole, each = figure.subplots(2, sharex=True, height_ratios=heights)
    title = [_text.label(source, _LONGEST_LABEL), *textwrap.wrap(verdict, 120, max_lines=3)]
    figure.suptitle("\n".join(title), fontsize=10, parse_math=False)

    whole.set(yscale="log", ylim=(0.5, 30 * max(total.values(), default=1)), ylabel="values")
    whole.bar(list(total), list(total.values()), width=1, align="edge", color="#3b6ea5")

    # The palest colour is still far from white, since one stray value is enough to overflow.
    mesh = each.pcolormesh(
        edges, np.arange(len(shares) + 1), shares, cmap="viridis_r", norm=LogNorm(1e-6, 1)
    )
    figure.colorbar(mesh, ax=each, label="share", pad=0.01)
    names = [_text.label(tensor.name, _LONGEST_LABEL) for tensor in worst]
    each.set_yticks(np.arange(len(worst)) + 0.5, names, fontsize=8, parse_math=False)
    for label, tensor in zip(each.get_yticklabels(), worst):
        label.set_color("black" if tensor.fits else _RED)
    each.set(xlim=(edges[0], edges[-1]), ylim=(len(shares), 0), xlabel="magnitude")
    each.set_title(f"The worst {len(worst)} of {len(tensors)} tensors", fontsize=9)
    each.xaxis.set_major_locator(MaxNLocator(12, integer=True))
    each.xaxis.set_major_formatter(lambda exponent, _: f"$2^{{{exponent:.0f}}}$")
    if fmt is not None:
        for axes in (whole, each):
            _shade_limits(axes, fmt, edges[0], edges[-1])
        whole.legend(loc="upper center", ncols=3, fontsize=8)
    return figure


def _shade_limits(axes: Axes, fmt: Format, low: float, high: float) -> None:
    zero, normal = math.log2(fmt.min_subnormal) - 1, math.log2(fmt.min_normal)
    for start, stop, color, label in (
        (low, zero, "#777777", f"zero in {fmt}"),
        (zero, normal, "#f0b030", "subnormal"),
        (math.log2(fmt.max), high, _RED, f"above {fmt.max:.5g}"),
    ):
        axes.axvspan(start, stop, color=color, alpha=0.2, linewidth=0, label=label, zorder=0)
