"""A report in words: what went wrong, where, by how much, and what to try."""

from __future__ import annotations

import os
from collections import Counter
from typing import Protocol

from lowbit.overflow._text import counted, percent
from lowbit.overflow._watching import advice
from lowbit.overflow._watching.ledger import Ledger, Origin
from lowbit.overflow._watching.origins import CLIPPED_BLOCK, SCALE_TOO_SMALL

_MOST_LISTED = 3


class Placed(Protocol):
    @property
    def op(self) -> str: ...
    @property
    def module(self) -> str: ...
    @property
    def phase(self) -> str: ...


def summary(ledger: Ledger, loss_scale: float | None) -> list[str]:
    origins = ledger.listed()
    harmful = [origin for origin in origins if origin.harmful]
    work = counted(ledger.operations, "operation")
    if harmful:
        lines = harm(ledger, loss_scale)
    elif ledger.unsure():
        lines = [f"No verdict{_predicted(ledger)}: not all of the {work} could be judged."]
    else:
        lines = [f"Nothing harmful{_predicted(ledger)} in {work}.", *_headroom(ledger)]
    lines += doubts(ledger)
    if loss_scale and not (harmful and advice.lost_gradient(harmful[0])):
        worst = max(filter(advice.lost_gradient, origins), key=lambda each: each.finding.share)
        lines.append(
            f"Gradients underflow, at worst {percent(worst.finding.share)} {_place(worst)}: "
            f"scale the loss by {loss_scale:.0f}."
        )
    harmless = [each for each in origins if not each.harmful and each.excuse in (None, "probing")]
    if harmless:
        counts = Counter(map(advice.noun, harmless)).most_common()
        lines.append(f"Harmless: {', '.join(f'{n} x {noun}' for noun, n in counts)} (see .events).")
    if any(origin.excuse == "probing" for origin in harmless):
        lines.append("The scaler found its scale by some of those, and skipped their steps.")
    return lines + ledger.notes


def harm(ledger: Ledger, loss_scale: float | None) -> list[str]:
    """On the harmful origins, of which there are some."""
    first, *later = [origin for origin in ledger.listed() if origin.harmful]
    predicted = _predicted(ledger) if first.fmt == ledger.fits else ""
    lines = [f"Harmful {advice.noun(first)}{predicted} {_place(first)}"]
    lines += source_lines(first.site.source)
    lines.append(f"  {extent(first)}{_outcome(first, ledger)}")
    lines.append(f"  Try: {advice.on(first, ledger, loss_scale)}")
    apart = [
        each for each in later if not (each.consequence or each.causes or each.finding.inherited)
    ][:_MOST_LISTED]
    lines += [f"Also harmful: {advice.noun(x)} {_place(x)}: {extent(x)}" for x in apart]
    if len(later) > len(apart):
        rest = counted(len(later) - len(apart), "later harmful event")
        lines.append(f"{rest} may follow from that.")
    return lines


def doubts(ledger: Ledger, in_drift: bool = False) -> list[str]:
    unsure, lines = ledger.unsure(), []
    for doubt in unsure[:_MOST_LISTED]:
        lines.append(f"Unsure{f' of {place(doubt)}' if doubt.op else ''}: {doubt.reason}.")
        lines += source_lines(doubt.source)
    if len(unsure) > _MOST_LISTED:
        lines.append(f"{counted(len(unsure) - _MOST_LISTED, 'more doubt')} (see .unsure).")
    if unsure and not in_drift:
        lines.append("lowbit.drift runs the function both wide and narrow, and compares the two.")
    return lines


def extent(origin: Origin) -> str:
    finding, fmt = origin.finding, origin.fmt
    struck = f"{counted(finding.elements, 'element')} ({percent(finding.share)})"
    if origin.kind == "underflow":
        if finding.detail:
            return f"{finding.detail} in {fmt}"
        least = "" if finding.magnitude is None else f", down to {finding.magnitude:.3g}"
        return f"{struck} lost to zero{least}, where {fmt} ends at {fmt.min_subnormal:.3g}"
    if finding.detail == SCALE_TOO_SMALL:
        return f"{finding.detail} for {finding.magnitude:.6g}"
    if origin.kind != "overflow":
        return f"{finding.detail}, in {struck}"
    limit = f"{fmt}'s largest value, {fmt.max:.6g}"
    if finding.detail == CLIPPED_BLOCK:
        text = f"it gave {limit}"
    elif finding.magnitude is None:
        text = f"{struck} beyond {limit}"
    else:
        times = finding.magnitude / fmt.max
        how = f"{times:.3g} times" if times >= 1.01 else "just beyond"
        text = f"{finding.magnitude:.6g} is {how} {limit}, in {struck}"
    return f"{finding.detail}: {text}" if finding.detail else text


def place(site: Placed) -> str:
    text = site.op + (f" of {site.module}" if site.module else "")
    return text + (", backward" if site.phase == "backward" else "")


def source_lines(source: str) -> list[str]:
    return [f"  at {shortened(source)}"] if source else []


def shortened(source: str) -> str:
    """A path from the current folder, or from that of installed packages."""
    here = os.getcwd() + os.sep
    return source.rpartition("site-packages" + os.sep)[2].removeprefix(here)


def _predicted(ledger: Ledger) -> str:
    return "" if ledger.fits is None else f" predicted for {ledger.fits}"


def _place(origin: Origin) -> str:
    return f"in {place(origin.site)}" + ("" if origin.step is None else f", at step {origin.step}")


def _outcome(origin: Origin, ledger: Ledger) -> str:
    """Why the harm does not show. Where it does, a side branch that hid it is beside the point."""
    effect = advice.effect_of(origin)
    if effect is not None and origin.kind == "underflow":
        return f"; then {effect.finding.detail} in {effect.site.op}"
    hidden = origin.hidden_by and not ledger.shows
    return f"; {origin.hidden_by} then made it a finite, wrong value" if hidden else ""


def _headroom(ledger: Ledger) -> list[str]:
    """On the largest value that is in range: those beyond it are events."""
    used = [
        (high / fmt.max, high, module, fmt)
        for (module, _, fmt), (_, high) in ledger.ranges.items()
        if high <= fmt.max < 1e30
    ]
    if not used:
        return []
    share, high, module, fmt = max(used, key=lambda each: each[0])
    where = f" in {module}" if module else ""
    return [f"The peak is {high:.6g}{where}, {percent(share)} of {fmt}'s largest value."]
