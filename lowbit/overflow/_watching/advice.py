"""What to try, for the first harmful origin."""

from __future__ import annotations

from lowbit.overflow._watching import origins
from lowbit.overflow._watching.families import F
from lowbit.overflow._watching.ledger import Ledger, Origin

_NOUNS = {"nan": "NaN", "divide_by_zero": "division by zero"}
_SCALE_FIRST = "scale the values into range first, as quantize does"
_BY_DETAIL = {
    origins.ALL_MASKED: (
        "leave one position of each row unmasked, or mask with finfo(dtype).min, not -inf."
    ),
    origins.NO_LABELS: (
        "check the labels, which are all ignore_index (-100) or of weight 0: skip such a batch, or "
        "use reduction='sum' and divide by a count of at least 1."
    ),
    origins.NO_ALIGNMENT: (
        "check the lengths: a CTC input needs a frame for each label of its target, and one more "
        "between repeats. Drop such examples, or pass zero_infinity=True."
    ),
    origins.MASK_COUNTED: (
        "keep masked positions out of the sum. In a loss, no label may have a logit of -inf, and "
        "label smoothing reaches every logit, so mask those with a finite value."
    ),
    origins.OUT_OF_BOUNDS: (
        "check the indices. JAX has no ignore_index: replace a label such as -100 by 0 with "
        "`where` first, and leave its loss out. A token's id must be below the embedding's size."
    ),
    origins.INF_WEIGHT: (
        "detect_overflow(model) names it. If a conversion made the inf, load the weights again, "
        "and keep that module in float32 from the start."
    ),
    origins.NAN_BLOCK: (
        "mend the weight and quantize it again: one NaN or inf in it makes a whole block NaN. "
        "detect_overflow(model) names it."
    ),
    origins.CLIPPED_BLOCK: "dequantize to float32 or bf16, or rescale the values first.",
    origins.SQUARES: "take the norm in float32, or use bf16.",
    origins.SINGULAR: "add a small multiple of the identity, or use lstsq or pinv.",
    origins.INDEFINITE: "add a small multiple of the identity, and build the matrix in float32.",
    origins.BEYOND_FORMAT: f"{_SCALE_FIRST}, or pass saturate=True to clip them.",
    origins.CLAMPED: f"{_SCALE_FIRST}: the clamp only hides that they don't fit.",
    origins.SCALE_TOO_SMALL: "use a scheme whose scales reach further, as with a global_scale.",
    origins.SCALE_TOO_LARGE: "use a scheme whose scales reach further, as with a global_scale.",
}


def noun(origin: Origin) -> str:
    if origin.finding.detail in (origins.MASK_COUNTED, origins.NO_ALIGNMENT):
        return "infinity"
    return _NOUNS.get(origin.kind, origin.kind)


def lost_gradient(origin: Origin) -> bool:
    return origin.kind == "underflow" and origin.site.phase == "backward"


def effect_of(origin: Origin) -> Origin | None:
    """The first harm that follows from it."""
    effects = [x for x in origin.ledger.origins.values() if x.harmful and origin in x.causes]
    return min(effects, key=lambda each: each.when, default=None)


def on(origin: Origin, ledger: Ledger, scale: float | None) -> str:
    site, finding, effect = origin.site, origin.finding, effect_of(origin)
    if origin.mask and origin.kind == "overflow" and effect is not None:
        return _on_mask(effect)
    if finding.detail in _BY_DETAIL:
        return _BY_DETAIL[finding.detail]
    if origins.NAN_BLOCK in finding.detail:
        return "check the weight with detect_overflow. If it is finite, rescale the input."
    if finding.inherited:
        if origin.kind == "nan":
            return "watch the earlier step that made it. detect_overflow finds that step."
        return "rescale it, or keep it in float32. tensor_stats finds which array it is."
    if origin.in_optimizer or site.op == "addcdiv":
        return _in_optimizer(origin)
    if lost_gradient(origin) and scale:
        return f"scale the loss by {scale:.0f} and the gradients back, or use bf16."
    if origin.kind == "underflow" and effect is not None:
        return _on_lost_zeros(origin, effect)
    if origin.kind in ("overflow", "underflow") or finding.detail == origins.INSIDE:
        return _on_range(origin, ledger)
    if site.phase == "backward":
        return (
            "keep the forward input away from where the slope is infinite: add an epsilon, or "
            "apply `where` to the input too."
        )
    if origins.divides_by_zero(finding):
        logs = ", or take log_softmax or logsigmoid at once" if origin.family is F.LOG else ""
        return f"keep the argument away from zero{_least_epsilon(origin)}{logs}."
    if "inf" in finding.detail:
        return "select with `where` instead of computing with inf, and check the inputs for it."
    return "clamp the argument into the function's domain."


def _is_narrow(origin: Origin) -> bool:
    return origin.fmt.max < 1e30


def _least_epsilon(origin: Origin) -> str:
    text = f" (an epsilon below {origin.fmt.min_subnormal:.1g} is 0 in {origin.fmt})"
    return text if _is_narrow(origin) else ""


def _on_mask(effect: Origin) -> str:
    if effect.finding.detail == origins.MASK_COUNTED:
        return _BY_DETAIL[origins.MASK_COUNTED]
    return (
        "leave one position of each row unmasked, or put finfo(dtype).min in place with `where`: "
        "a larger mask, or one that is added to a score, becomes -inf."
    )


def _on_range(origin: Origin, ledger: Ledger) -> str:
    site = origin.site
    if origin.family is F.CAST and origin.fmt.bits <= 8:
        return f"{_SCALE_FIRST}."
    if origin.family is F.EXP:
        return "subtract the maximum first, as softmax and logsumexp do."
    if site.phase == "backward" and origin.kind == "overflow" and _is_narrow(origin):
        return "lower the loss scale, or compute this step in float32 or bf16."
    if not _is_narrow(origin):
        return "rescale, work with logarithms, or wrap the function in stabilize."
    repair = ledger.repair if site.module else ""
    return f"keep {site.module or 'this step'} in float32{repair}, or use bf16."


def _on_lost_zeros(origin: Origin, effect: Origin) -> str:
    if origin.family is F.ADD and _is_narrow(origin):
        return f"use a larger eps{_least_epsilon(origin)}, or compute this step in float32."
    if effect.family is F.LOG:
        wider = f", or use float32{_least_epsilon(origin)}" if _is_narrow(origin) else ""
        return (
            "work with logarithms from the start (log_ndtr, logcdf, log_softmax, logsigmoid, a sum "
            f"of logs), or wrap the function in stabilize{wider}."
        )
    if not _is_narrow(origin):
        return "rescale, work with logarithms, or wrap the function in stabilize."
    return f"compute this step in float32, or add a larger eps{_least_epsilon(origin)}."


def _in_optimizer(origin: Origin) -> str:
    fmt = origin.fmt
    if origin.kind == "overflow":
        wider = ", or keep weights and state in float32 or bf16" if _is_narrow(origin) else ""
        return f"lower the learning rate, or clip the gradients{wider}."
    if not _is_narrow(origin):
        return "give the optimizer an eps above zero, and check its gradients."
    return (
        f"keep the weights in float32 under autocast, or use lowbit's optimizers. In {fmt} an eps "
        f"below {fmt.min_subnormal:.1g} is 0, and so are the squares of small gradients. A larger "
        "eps only avoids the NaN."
    )
