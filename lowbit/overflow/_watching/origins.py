"""Whether an operation's result is worse than its operands, and how.

It goes by counts. If a product has 5 infs and its operands 2, then at least 3 are new: an overflow.
In a quotient whose divisor has zeros, they are a division by zero instead.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable, NamedTuple

from lowbit.overflow._watching.families import PRODUCTS, SHRINKING, F, Operation, repeats
from lowbit.overflow._watching.measure import Measure, is_mask

# A smaller loss to underflow is ordinary rounding: most float16 products have some.
LEAST_SHARE = 0.01
ALL_MASKED = "a row is all -inf"


class Finding(NamedTuple):
    kind: str
    detail: str
    elements: int
    share: float
    magnitude: float | None = None  # The largest true value, or for an underflow the smallest.
    harmful: bool = False  # Whatever comes of it.
    mask: bool = False  # It only made a mask, which stands for -inf, into -inf.
    inherited: bool = False  # It came from outside the watched operations.


def find(op: Operation) -> Iterator[Finding]:
    result = op.result
    overflowed = _overflowed(op)
    if overflowed:
        yield _overflow(op, overflowed)
    if _unexplained(op, lambda m: m.inf - m.over) > 0 and not (overflowed and op.exact is None):
        count = _exact_infs(op)
        if count:
            yield Finding("divide_by_zero", _EXACT_INFS[op.family], count, count / result.size)
    lost_to_nan = 0 if op.fmt.has_inf or op.predicted else overflowed
    count = _unexplained(op, lambda m: m.nan) - lost_to_nan
    if count > 0:
        yield Finding("nan", _why_nan(op), count, count / result.size)
    if result.zero and op.family in SHRINKING:
        yield from _underflow(op)


def inherited(measure: Measure, op: Operation, name: str = "an input") -> Iterator[Finding]:
    """The trouble in an array that no watched operation made: a weight, or an argument."""
    if measure.nan:
        share = measure.nan / measure.size
        yield Finding("nan", f"{name} already holds NaN", measure.nan, share, inherited=True)
    if measure.over and not is_mask(measure.absmax, op.fmt):
        share, detail = measure.over / measure.size, f"{name} does not fit"
        yield Finding("overflow", detail, measure.over, share, measure.absmax, inherited=True)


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
    if op.exact is not None and not op.predicted and op.exact.over:
        return op.exact.over
    if op.predicted:
        if any(each.over and not is_mask(each.absmax, op.fmt) for each in op.operands):
            return 0
        count = min(_unexplained(op, lambda m: m.inf), op.result.over)
        if count > 0:
            return count
    elif _unexplained(op, lambda m: m.inf) > 0 and not _exact_infs(op):
        return _unexplained(op, lambda m: m.inf)
    # A mask of -inf that is added explains no +inf.
    adds = op.family is F.CONTRACT and len(op.operands) == 3 and not op.operands[0].positive_inf
    if adds and not op.operands[1].inf and not op.operands[2].inf:
        return op.result.positive_inf
    return 0


def _overflow(op: Operation, count: int) -> Finding:
    exact = op.exact if op.exact is not None and op.exact.over else None
    mask = not (exact or op.result).positive_inf and any(
        is_mask(each.absmax, op.fmt) for each in op.operands
    )
    magnitude = None if exact is None or mask else exact.absmax
    detail = "a mask became -inf" if mask else ""
    saturated = not op.result.bad
    if saturated:
        detail = "the cast saturated"
    return Finding("overflow", detail, count, count / op.result.size, magnitude, saturated, mask)


_EXACT_INFS = {F.INVERT: "1 / 0", F.POWER: "0 to a negative power", F.LOG: "log(0)"}
_EXACT_INFS.update(dict.fromkeys((F.DIVIDE, F.POINTWISE, F.OTHER), "x / 0"))


def _exact_infs(op: Operation) -> int:
    """How many infs are exact, as that of 1 / 0 is, and so would be there in any format."""
    if op.family not in _EXACT_INFS or not op.operands:
        return 0
    count = _unexplained(op, lambda m: m.inf - m.over, op.exact)
    if op.family is F.LOG:
        return max(count, 0)
    divisor = op.operands[0 if op.family is F.POWER else -1]
    if op.exact is None and op.family in (F.POINTWISE, F.OTHER):
        return 0
    if op.exact is None and op.family is F.POWER and divisor.absmax > 1:
        return 0
    return max(count, 0) if divisor.zero else 0


def _why_nan(op: Operation) -> str:
    first, last = (op.operands[0], op.operands[-1]) if op.operands else (Measure(), Measure())
    inf, zero = any(m.inf for m in op.operands), any(m.zero for m in op.operands)
    if op.family is F.DIVIDE:
        cases = {"0/0": first.zero and last.zero, "inf/inf": first.inf and last.inf}
    elif op.name == "addcdiv" and len(op.operands) >= 3:
        cases = {"0/0": op.operands[1].zero and op.operands[2].zero}
    elif op.family is F.SOFTMAX or "softmax" in op.name:
        above = any(m.positive_inf for m in op.operands)
        cases = {"inf - inf": above, ALL_MASKED: inf and not above}
    elif op.family is F.CAST:
        cases = {f"{op.fmt} has no inf": inf}
    elif op.name in ("convert", "lowbit_convert"):  # lowbit's own rounding.
        cases = {"a value is beyond the format's range": True}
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
        if op.predicted:  # Nothing was rounded, so what was lost before is still here.
            lost -= exact.size * max((m.under / m.size for m in op.operands if m.size), default=0)
        kept = exact.size - exact.zero + exact.under
    elif op.predicted:
        return
    else:
        lost, smallest = _lost_by_counts(op), None
        kept = result.size - result.zero + round(lost)
    if lost >= 1 and lost >= LEAST_SHARE * kept:
        # Beside a normal value, the loss is less than that value's own rounding error.
        harmful = (exact or result).absmax < op.fmt.min_normal
        yield Finding("underflow", "", round(lost), lost / kept, smallest, harmful)


def _lost_by_counts(op: Operation) -> float:
    """The zeros that no zero operand explains, where no wider result says how many there are."""
    if not op.operands or any(each.bad for each in op.operands):
        return 0
    first, last = op.operands[0], op.operands[-1]
    if op.family is F.CONTRACT and op.result.zero == op.result.size and len(op.operands) == 2:
        tiny = first.absmin and last.absmin and first.absmin * last.absmin < op.fmt.min_normal
        return op.result.size if tiny else 0
    if op.family is F.EXP and op.result.zero == op.result.size:
        return 0 if first.zero or is_mask(first.absmax, op.fmt) else op.result.size
    if op.family not in PRODUCTS or not all(each.absmin for each in op.operands):
        return 0
    least = first.absmin
    if op.family is F.POWER:
        least = min(least, 1) ** (last.absmax if len(op.operands) > 1 else 2)
    elif op.family is not F.CAST:
        least *= 1 / last.absmax if op.family is F.DIVIDE else last.absmin
    return _unexplained(op, lambda m: m.zero) if least < op.fmt.min_normal else 0
