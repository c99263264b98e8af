"""Whether an operation's result is worse than its operands, and how.

It goes by counts. If a product has 5 infs and its operands 2, then at least 3 are new: an overflow.
In a quotient whose divisor has zeros, they are a division by zero instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable, NamedTuple

from lowbit.formats import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16, Format
from lowbit.overflow._watching.families import (
    PRODUCTS,
    SHRINKING,
    VANISHING,
    F,
    Operation,
    divisor_of,
    repeats,
)
from lowbit.overflow._watching.measure import Measure, is_mask, is_sentinel

# A smaller loss to underflow is ordinary rounding: most float16 products have some.
LEAST_SHARE = 0.01
# To clip a few outliers is what a clamp before a cast is for.
_LEAST_CLAMPED = 0.05

# The details that have advice of their own.
ALL_MASKED = "a row is all -inf"
NO_LABELS = "0/0, as no label counts"
NO_ALIGNMENT = "no alignment fits, as a target is longer than its input"
MASK_COUNTED = "a masked, infinite value counts in the total"
BEYOND_FORMAT = "a value is beyond the format's range"
OUT_OF_BOUNDS = "an index is out of bounds, so JAX filled in NaN"
INF_WEIGHT = "a weight or a running statistic already holds inf"
NAN_BLOCK = "the packed weight is not finite"
CLIPPED_BLOCK = "dequantize clamps what does not fit"
INSIDE = "a value inside it leaves the range"
SQUARES = "all the squares of a norm are lost to zero"
REFUSED_EPS = "optax refuses an eps that is too small to be normal"
SINGULAR = "the matrix is singular"
INDEFINITE = "the matrix is not positive definite"
CLAMPED = "clamped before a cast"
SCALE_TOO_SMALL = "no scale is large enough"
SCALE_TOO_LARGE = "no scale is small enough, so all is lost to zero"

_DEQUANTIZE = ("dequantize", "lowbit_dequantize")
_PACKED_PRODUCTS = ("linear", "lowbit_linear", "grouped_product")
_ORDINARY = 1e15  # A larger x may leave float32 inside a packed product, and so make NaN itself.


class Finding(NamedTuple):
    kind: str
    detail: str
    elements: int
    share: float
    magnitude: float | None = None  # The largest true value, or for an underflow the smallest.
    harmful: bool = False  # Whatever comes of it.
    mask: bool = False  # It only made a mask, which stands for -inf, into -inf.
    inherited: bool = False  # It came from outside the watched operations.
    quiet: bool = False  # It is so common that it is listed only if it does harm.
    pending: bool = False  # An underflow of everything: harmful unless it was only a bias.


def find(op: Operation, tainted: bool = True) -> Iterator[Finding]:
    """Without `tainted`, the infs of the operands are known to be masks, or to have come in."""
    result = op.result
    if result.inf and "ctc_loss" in op.name and not op.name.endswith("backward"):
        yield Finding("divide_by_zero", NO_ALIGNMENT, result.inf, result.inf / result.size)
        return
    if result.inf and not tainted and _counts_a_mask(op):
        share = result.inf / result.size
        yield Finding("divide_by_zero", MASK_COUNTED, result.inf, share, mask=True)
    if is_clipped(op.name, result, op.fmt):
        yield Finding("overflow", CLIPPED_BLOCK, 1, 1 / result.size, harmful=True)
    overflowed = _overflowed(op)
    if "attention" in op.name and not (tainted or overflowed):  # A mask puts no inf in its results.
        overflowed = result.inf
    if overflowed:
        yield _overflow(op, overflowed)
    if _unexplained(op, lambda m: m.inf - m.over) > 0 and not (overflowed and op.exact is None):
        count = _exact_infs(op)
        if count:
            yield Finding("divide_by_zero", _EXACT_INFS[op.family], count, count / result.size)
    lost_to_nan = 0 if op.fmt.has_inf else overflowed
    count = _unexplained(op, lambda m: m.nan) - lost_to_nan
    if count > 0:
        yield Finding("nan", _why_nan(op), count, count / result.size)
    if result.zero and op.family in SHRINKING:
        yield from _underflow(op)
    elif result.zero and op.name in VANISHING:
        yield from _vanished(op)
    elif op.name == "erf" and result.absmax == 1:  # As in 1 + erf(x), a normal distribution.
        yield Finding("underflow", "its tail is lost", 1, 1 / result.size, quiet=True)


def is_clipped(name: str, result: Measure, fmt: Format) -> bool:
    """Dequantizing makes no inf. It gives the format's last value for all beyond that."""
    return name in _DEQUANTIZE and result.absmax == fmt.max


def is_scale(name: str, index: int, ndim: int) -> bool:
    """Whether a float operand is part of a packed weight, and neither x nor the bias."""
    return name in _DEQUANTIZE or (name in _PACKED_PRODUCTS and index > 0 and ndim != 1)


def of_rounding(op: Operation, scaled: bool) -> Iterator[Finding]:
    """For lowbit's own operators, whose one operand is rounded to `op.fmt`, perhaps with scales."""
    (given,), kept = op.operands, op.result
    if kept.nan > given.nan and not (scaled and given.nan):
        count = kept.nan - given.nan
        if given.inf and (scaled or op.exact is None or not op.exact.over):
            yield Finding("nan", "an input holds inf", count, count / kept.size)
        else:
            detail = SCALE_TOO_SMALL if scaled else BEYOND_FORMAT
            yield Finding("nan", detail, count, count / kept.size, given.absmax)
    elif scaled and given.absmax > 2 * kept.absmax > 0 and not kept.bad:
        yield Finding("overflow", SCALE_TOO_SMALL, 1, 1 / kept.size, given.absmax, harmful=True)
    elif kept.inf > given.inf or (not scaled and op.exact is not None and op.exact.over):
        yield _overflow(op, max(kept.inf - given.inf, op.exact.over if op.exact else 0))
    lost, nonzero = kept.zero - given.zero, given.size - given.zero
    if lost <= 0:
        return
    if not scaled:
        yield _lost(op, lost, nonzero, given.absmin)
    elif lost == nonzero:
        yield Finding("underflow", SCALE_TOO_LARGE, lost, 1.0, given.absmin, harmful=True)
    else:
        yield Finding("underflow", "", lost, lost / nonzero, quiet=True)


def ending_near(bound: float) -> list[Format]:
    """The formats for which a clamp to `bound` prepares a cast."""
    formats = (E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, FP16)
    return [fmt for fmt in formats if 0.9 * fmt.max <= abs(bound) <= fmt.max]


def clamped(given: Measure, fmt: Format) -> Iterator[Finding]:
    """For an array, gauged for `fmt`, that was clamped to that format's end and then cast to it."""
    masks = not given.positive_inf and (is_mask(given.absmax, fmt) or is_sentinel(given.absmax))
    if given.over >= max(_LEAST_CLAMPED * given.size, 2) and not masks:
        share = given.over / given.size
        yield Finding("overflow", CLAMPED, given.over, share, given.absmax, harmful=True)


def divides_by_zero(finding: Finding) -> bool:
    return finding.detail in _EXACT_INFS.values() or "0/0" in finding.detail


def _counts_a_mask(op: Operation) -> bool:
    totals = op.name in ("sum", "reduce_sum", "mean") or op.name.startswith("nll_loss")
    if op.name == "neg":  # As from a log-probability to a loss.
        return bool(op.result.positive_inf and not op.result.negative_inf)
    if op.name == "sub" and op.result.positive_inf:  # As from the label's logit to a loss.
        return not op.operands[0].positive_inf and bool(op.operands[1].negative_inf)
    return totals and not op.name.endswith("backward") and any(x.inf for x in op.operands)


def inherited(
    measure: Measure, op: Operation, name: str = "an input", scales: bool = False
) -> Iterator[Finding]:
    """The trouble in an array that no watched operation made: a weight, or an argument."""
    if measure.nan:
        detail = NAN_BLOCK if scales else f"{name} already holds NaN"
        yield Finding("nan", detail, measure.nan, measure.nan / measure.size, inherited=True)
    if measure.over and not is_mask(measure.absmax, op.fmt):
        share, detail = measure.over / measure.size, f"{name} does not fit"
        mask = is_sentinel(measure.absmax) and not measure.positive_inf
        found = Finding("overflow", detail, measure.over, share, measure.absmax)
        yield found._replace(mask=mask, harmful=not (op.fmt.has_nan or mask), inherited=True)
    if measure.under and measure.zero == measure.size:
        found = Finding("underflow", f"{name} is lost to zero", measure.under, 1.0, measure.absmin)
        yield found._replace(inherited=True, pending=True)


def of_weight(measure: Measure) -> Finding:
    """For one that holds inf, as ``.half()`` leaves those that don't fit."""
    return Finding("overflow", INF_WEIGHT, measure.inf, measure.inf / measure.size, inherited=True)


def _unexplained(
    op: Operation, count: Callable[[Measure], int], result: Measure | None = None
) -> int:
    """At least how many of the counted elements the operands don't account for."""
    result = result or op.result
    found = count(result)
    if not found:
        return 0
    return found - round(
        sum(count(each) * repeats(op.family, each.size, result.size) for each in op.operands)
    )


def _overflowed(op: Operation) -> int:
    if op.exact is not None and op.exact.over:
        return op.exact.over
    if _unexplained(op, lambda m: m.inf) > 0 and not _exact_infs(op):
        return _unexplained(op, lambda m: m.inf)
    # A mask of -inf that is added explains no +inf.
    adds = op.family is F.CONTRACT and len(op.operands) == 3 and not op.operands[0].positive_inf
    if adds and not op.operands[1].inf and not op.operands[2].inf:
        return op.result.positive_inf
    return 0


def _overflow(op: Operation, count: int) -> Finding:
    exact = op.exact if op.exact is not None and op.exact.over else None
    mask = not (exact or op.result).positive_inf and any(
        is_mask(each.absmax, op.fmt) or _is_passed_on(each, exact, op.fmt) for each in op.operands
    )
    magnitude = None if exact is None or mask else exact.absmax
    detail = "a mask became -inf" if mask else ""
    saturated = not op.result.bad
    if saturated:
        detail = "the cast saturated"
    share = count / op.result.size
    return Finding("overflow", detail, count, share, magnitude, saturated and not mask, mask)


def _is_passed_on(operand: Measure, exact: Measure | None, fmt: Format) -> bool:
    """Whether what overflowed is the operand's own mask, such as -1e9."""
    same = exact is None or 0.99 * operand.absmax < exact.absmax < 1.01 * operand.absmax
    return same and operand.absmax > fmt.max and is_sentinel(operand.absmax)


_EXACT_INFS = {F.INVERT: "1 / 0", F.POWER: "0 to a negative power", F.LOG: "log(0)"}
_EXACT_INFS.update(dict.fromkeys((F.DIVIDE, F.POINTWISE, F.OTHER), "x / 0"))


def _exact_infs(op: Operation) -> int:
    """How many infs are exact, as that of 1 / 0 is, and so would be there in any format."""
    if op.family not in _EXACT_INFS or not op.operands:
        return 0
    count = _unexplained(op, lambda m: m.inf - m.over, op.exact)
    if op.family is F.LOG:
        return max(count, 0)
    divisor = op.operands[min(divisor_of(op.name, op.family), len(op.operands) - 1)]
    if op.exact is None and op.family in (F.POINTWISE, F.OTHER) and op.name != "addcdiv":
        return 0
    if op.exact is None and op.family is F.POWER and divisor.absmax > 1:
        return 0
    return max(count, 0) if divisor.zero else 0


def _why_nan(op: Operation) -> str:
    first, last = (op.operands[0], op.operands[-1]) if op.operands else (Measure(), Measure())
    inf, zero = any(m.inf for m in op.operands), any(m.zero for m in op.operands)
    if op.family is F.OTHER and op.exact is not None and not op.exact.nan:
        return INSIDE
    if op.family is F.DIVIDE:
        cases = {"0/0": first.zero and last.zero, "inf/inf": first.inf and last.inf}
    elif op.name == "addcdiv" and len(op.operands) >= 3:
        cases = {"0/0": op.operands[1].zero and op.operands[2].zero}
    elif op.name == "gather":
        cases = {OUT_OF_BOUNDS: True}
    elif op.name in _DEQUANTIZE:
        cases = {NAN_BLOCK: True}
    elif op.name in _PACKED_PRODUCTS:  # Codes have no measure, so the rest must be clear.
        cases = {NAN_BLOCK: not inf, INSIDE: not inf and first.absmax > _ORDINARY}
    elif op.name.startswith("nll_loss"):
        cases = {NO_LABELS: not inf}
    elif op.family is F.SOFTMAX or "softmax" in op.name:
        above = any(m.positive_inf for m in op.operands)
        cases = {"inf - inf": above, ALL_MASKED: inf and not above}
    elif op.family is F.CAST:
        cases = {f"{op.fmt} has no inf": inf}
    elif op.name in ("convert", "lowbit_convert"):  # lowbit's own rounding.
        cases = {BEYOND_FORMAT: True}
    elif op.family in (F.ROOT, F.LOG, F.INVERT, F.POWER):
        cases = {"a negative argument": True}
    else:
        cases = {
            "0 * inf": inf and zero and op.family in (F.MULTIPLY, F.CONTRACT),
            "inf - inf": inf and op.family in (F.ADD, F.SUM, F.CONTRACT),
        }
    otherwise = "an input holds inf" if inf else "an argument is outside the domain"
    return " or ".join(case for case, possible in cases.items() if possible) or otherwise


def _underflow(op: Operation) -> Iterator[Finding]:
    result, exact = op.result, op.exact
    if exact is not None and exact.under:
        lost, smallest = float(exact.under), exact.absmin
        kept = exact.size - exact.zero + exact.under
    else:
        lost, smallest = _lost_by_counts(op), None
        kept = result.size - result.zero + round(lost)
    if lost >= 1 and lost >= LEAST_SHARE * kept:
        yield _lost(op, round(lost), kept, smallest)
    elif op.name in VANISHING:
        yield from _vanished(op)


def _lost(op: Operation, lost: int, nonzero: int, smallest: float | None) -> Finding:
    """Beside a normal value, the loss is less than that value's own rounding error."""
    grave = (op.exact or op.result).absmax < op.fmt.min_normal and (lost > 1 or nonzero == 1)
    pending = grave and op.family is F.CAST and op.fmt.bits >= 16
    quiet = lost < LEAST_SHARE * nonzero
    found = Finding("underflow", "", lost, lost / nonzero, smallest)
    return found._replace(harmful=grave and not (pending or quiet), quiet=quiet, pending=pending)


def _vanished(op: Operation) -> Iterator[Finding]:
    """Zeros from a function that has none. Most are right enough, unless a logarithm follows."""
    result, products = op.result, op.name.endswith("prod")
    for each in op.operands:
        if each.inf or is_mask(each.absmax, op.fmt) or is_sentinel(each.absmax):
            return
        if products and each.zero:
            return
    if any(each.absmax for each in op.operands):
        harmful = products and result.zero == result.size
        found = Finding("underflow", "", result.zero, result.zero / result.size)
        yield found._replace(harmful=harmful, quiet=not harmful)


def _lost_by_counts(op: Operation) -> float:
    """The zeros that no zero operand explains, where no wider result says how many there are."""
    if not op.operands or any(each.bad for each in op.operands):
        return 0
    first, last = op.operands[0], op.operands[-1]
    if op.family is F.CONTRACT and op.result.zero == op.result.size and len(op.operands) == 2:
        tiny = first.absmin and last.absmin and first.absmin * last.absmin < op.fmt.min_normal
        return op.result.size if tiny else 0
    if op.family is F.EXP and op.result.zero == op.result.size:
        masked = is_mask(first.absmax, op.fmt) or is_sentinel(first.absmax)
        return 0 if first.zero or masked else op.result.size
    if op.family not in PRODUCTS or not all(each.absmin for each in op.operands):
        return 0
    least = first.absmin
    if op.family is F.POWER:
        least = min(least, 1) ** (last.absmax if len(op.operands) > 1 else 2)
    elif op.family is not F.CAST:
        least *= 1 / last.absmax if op.family is F.DIVIDE else last.absmin
    return _unexplained(op, lambda m: m.zero) if least < op.fmt.min_normal else 0
