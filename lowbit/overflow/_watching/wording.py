"""A report in words: what went wrong, where, by how much, and what to try."""

from __future__ import annotations

import os
from collections import Counter

from lowbit.overflow._text import counted
from lowbit.overflow._watching.families import F
from lowbit.overflow._watching.ledger import Ledger, Origin
from lowbit.overflow._watching.origins import ALL_MASKED

_MOST_LISTED = 3
_NOUNS = {"nan": "NaN", "divide_by_zero": "division by zero"}


def summary(ledger: Ledger, loss_scale: float | None) -> list[str]:
    origins = ledger.listed()
    harmful = [origin for origin in origins if origin.harmful]
    harmless = [origin for origin in origins if not origin.harmful]
    predicted = "" if ledger.fits is None else f" predicted for {ledger.fits}"
    if harmful:
        first, *later = harmful
        lines = [f"Harmful {_noun(first)}{predicted if first.forecast else ''} {_place(first)}"]
        if first.site.source:
            lines.append(f"  at {_shortened(first.site.source)}")
        lines.append(f"  {extent(first)}{_outcome(first, ledger)}")
        lines.append(f"  Try: {_advice(first, origins, ledger, loss_scale)}")
        apart = [
            origin for origin in later if not (origin.consequence or origin.finding.inherited)
        ][:_MOST_LISTED]
        lines += [f"Also harmful: {_noun(each)} {_place(each)}: {extent(each)}" for each in apart]
        if len(later) > len(apart):
            lines.append(
                f"{counted(len(later) - len(apart), 'later harmful event')} may follow from that."
            )
    else:
        lines = [f"Nothing harmful{predicted} in {counted(ledger.operations, 'operation')}."]
        lines += _headroom(ledger)
    if loss_scale and not (harmful and _lost_gradient(harmful[0])):
        worst = max(filter(_lost_gradient, origins), key=lambda each: each.finding.share)
        lines.append(
            f"Gradients underflow, at worst {_percent(worst.finding.share)} {_place(worst)}: "
            f"scale the loss by {loss_scale:.0f}."
        )
    if harmless:
        counts = Counter(_noun(origin) for origin in harmless).most_common()
        lines.append(f"Harmless: {', '.join(f'{n} x {noun}' for noun, n in counts)} (see .events).")
    return lines + ledger.notes


def extent(origin: Origin) -> str:
    finding, fmt = origin.finding, origin.fmt
    struck = f"{counted(finding.elements, 'element')} ({_percent(finding.share)})"
    if origin.kind == "underflow":
        least = "" if finding.magnitude is None else f", down to {finding.magnitude:.3g}"
        return f"{struck} lost to zero{least}, where {fmt} ends at {fmt.min_subnormal:.3g}"
    if origin.kind != "overflow":
        return f"{finding.detail}, in {struck}"
    limit = f"{fmt}'s largest value, {fmt.max:.6g}"
    if finding.magnitude is None:
        text = f"{struck} beyond {limit}"
    else:
        times = finding.magnitude / fmt.max
        how = f"{times:.3g} times" if times >= 1.01 else "just beyond"
        text = f"{finding.magnitude:.6g} is {how} {limit}, in {struck}"
    return f"{finding.detail}: {text}" if finding.detail else text


def _noun(origin: Origin) -> str:
    return _NOUNS.get(origin.kind, origin.kind)


def _place(origin: Origin) -> str:
    site = origin.site
    text = f"in {site.op}" + (f" of {site.module}" if site.module else "")
    text += ", backward" if site.phase == "backward" else ""
    return text + ("" if origin.step is None else f", at step {origin.step}")


def _outcome(origin: Origin, ledger: Ledger) -> str:
    """Why the harm does not show. Where it does, a side branch that hid it is beside the point."""
    hidden = origin.hidden_by and not ledger.shows
    return f"; {origin.hidden_by} then made it a finite, wrong value" if hidden else ""


def _lost_gradient(origin: Origin) -> bool:
    return origin.kind == "underflow" and origin.site.phase == "backward"


def _advice(origin: Origin, origins: list[Origin], ledger: Ledger, scale: float | None) -> str:
    site, finding = origin.site, origin.finding
    narrow = origin.fmt.max < 1e30
    if finding.inherited:
        if origin.kind == "nan":
            return "watch the earlier step that made it. detect_overflow finds that step."
        return "rescale it, or keep it in float32. tensor_stats finds which array it is."
    if _lost_gradient(origin) and scale:
        return f"scale the loss by {scale:.0f} and the gradients back, or use bf16."
    if origin.kind in ("overflow", "underflow"):
        if origin.family is F.CAST and origin.fmt.bits <= 8:
            return "scale the values into range first, as quantize does."
        if origin.family is F.EXP:
            return "subtract the maximum first, as softmax and logsumexp do."
        if not narrow:
            return "rescale, work with logarithms, or wrap the function in stabilize."
        if site.phase == "backward" and origin.kind == "overflow":
            return "lower the loss scale, or compute this step in float32 or bf16."
        repair = ledger.repair if site.module else ""
        return f"keep {site.module or 'this step'} in float32{repair}, or use bf16."
    earlier = origins[: origins.index(origin)]
    cause = next((each for each in reversed(earlier) if each.site.module == site.module), None)
    if origin.consequence and cause is not None and cause.kind != "underflow":
        return f"avoid the {_noun(cause)} {_place(cause)}, which this follows from."
    if finding.detail == ALL_MASKED:
        return "leave one position of each row unmasked, or mask with finfo(dtype).min, not -inf."
    if site.phase == "backward":
        return (
            "keep the forward input away from where the slope is infinite: add an epsilon, or "
            "apply `where` to the input too."
        )
    if origin.kind == "divide_by_zero" or "0/0" in finding.detail:
        floor = f" (an epsilon below {origin.fmt.min_subnormal:.1g} is 0 in {origin.fmt})"
        return f"keep the argument away from zero{floor if narrow else ''}."
    if "inf" in finding.detail:
        return "select with `where` instead of computing with inf, and check the inputs for it."
    return "clamp the argument into the function's domain."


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
    place = f" in {module}" if module else ""
    return [f"The peak is {high:.6g}{place}, {_percent(share)} of {fmt}'s largest value."]


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def _shortened(source: str) -> str:
    """A path from the current folder, or from that of installed packages."""
    here = os.getcwd() + os.sep
    return source.rpartition("site-packages" + os.sep)[2].removeprefix(here)
