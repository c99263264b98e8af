"""What becomes of an inf or a NaN, and so whether its origin did harm.

An operation passes it on, or absorbs it and gives the right answer (`tanh`, a branch of `where`
that is not taken), or hides it in a finite answer that is wrong (`rsqrt`). An origin is harmful
once its value is hidden and then used, or reaches a result.

In float16, x * rsqrt(mean(x * x)) overflows at x = 300. The product is the origin, and its inf is
*carried* through the mean. rsqrt makes it 0, so it is now *hidden*, and the last product, a result,
condemns it. In tanh(x * x) the same origin is absorbed, since 1 is right, and stays harmless.

The zeros that an underflow leaves are followed too. In log(erfc(x)), the inf of log(0) has the
underflow of erfc for its cause, so that is blamed with it, and comes first.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from lowbit.overflow._watching.families import ELEMENTWISE, F, Operation, divisor_of
from lowbit.overflow._watching.ledger import NOWHERE, Origin
from lowbit.overflow._watching.measure import LEAST_MASK, Measure, is_mask
from lowbit.overflow._watching.origins import MASK_COUNTED, SQUARES, divides_by_zero

_MOST_FOLLOWED = 16


class Taint(NamedTuple):
    """The origins, not yet known to be harmful, of what is wrong with an array."""

    # For each, about how large the value would be that the inf stands for.
    carried: dict[Origin, float]
    hidden: frozenset[Origin] = frozenset()
    lost: frozenset[Origin] = frozenset()  # Underflows, of which its zeros may come.

    def condemn(self, measure: Measure | None = None) -> None:
        """Blames the origins, as the array is a result. `measure` may show a slice to be clean."""
        for origin in self.hidden:
            origin.blame()
        for origin in self.carried:
            if is_right(origin):
                if measure is not None and (measure.nan or measure.positive_inf):
                    origin.blame()
            elif measure is None or measure.bad or origin.kind == "underflow":
                origin.blame()


def is_right(origin: Origin) -> bool:
    """Whether its -inf is the right value, as it stands for a mask."""
    return origin.mask and origin.kind == "overflow"


def explains(taints: Sequence[Taint | None]) -> bool:
    """Whether the infs of the operands may be more than masks."""
    return any(not is_right(origin) for taint in taints if taint for origin in taint.carried)


def merge(taints: Sequence[Taint | None]) -> Taint | None:
    carried: dict[Origin, float] = {}
    hidden = lost = frozenset[Origin]()
    for taint in taints:
        if taint is not None:
            hidden, lost = hidden | taint.hidden, lost | taint.lost
            for origin, size in taint.carried.items():
                carried[origin] = min(size, carried.get(origin, size))
    return Taint(carried, hidden, lost) if carried or hidden or lost else None


def bundled(taint: Taint) -> Taint:
    """The same with few origins, so that a sum of thousands of bad terms is followed as fast as
    one. Origins that would fare alike are replaced by one, whose causes they are."""
    if max(map(len, taint)) <= _MOST_FOLLOWED:
        return taint
    carried = {
        bundle: min(taint.carried[origin] for origin in bundle.causes)
        for bundle in _bundles(taint.carried)
    }
    return Taint(carried, frozenset(_bundles(taint.hidden)), frozenset(_bundles(taint.lost)))


def _bundles(origins: Iterable[Origin]) -> Iterable[Origin]:
    bundles: dict[object, Origin] = {}
    for each in origins:
        key = each.kind, each.mask, each.family is F.EXP, each.fmt, each.excuse
        if key not in bundles:
            bundles[key] = Origin(each.ledger, NOWHERE, each.family, each.fmt, each.finding)
            bundles[key].mask, bundles[key].excuse = each.mask, each.excuse
        bundles[key].causes.add(each)
    return bundles.values()


class _Fate(enum.Enum):
    PASSED = enum.auto()
    ABSORBED = enum.auto()
    HIDDEN = enum.auto()


PASSED, ABSORBED, HIDDEN = _Fate


def follow(op: Operation, taints: Sequence[Taint | None], born: Sequence[Origin]) -> Taint | None:
    """The result's taint, from those of the operands and the origins that `op` is."""
    carried = {x: x.size for x in born if x.kind != "underflow" or x.finding.pending}
    lost = {origin for origin in born if origin.kind == "underflow"}
    hidden: set[Origin] = set()
    for index, taint in enumerate(taints):
        if taint is None:
            continue
        for origin in born:
            origin.follows(_causes(origin, op, index, taint))
        if op.result.zero and op.family in _KEEPING_ZEROS:
            lost |= taint.lost
        if op.family in ELEMENTWISE or op.family is F.MOVE:
            hidden |= taint.hidden
        else:
            Taint({}, taint.hidden).condemn()
        for origin, size in taint.carried.items():
            if origin.harmful:
                continue
            fate = _fate(op, index, origin, size)
            if fate is HIDDEN:
                hidden.add(origin)
                origin.hidden_by = origin.hidden_by or op.name
            elif fate is PASSED:
                size = _resized(op, index, size)
                carried[origin] = min(size, carried.get(origin, size))
    hidden = {origin for origin in hidden if not origin.harmful}
    lost = {origin for origin in lost if not origin.harmful}
    found = Taint(carried, frozenset(hidden), frozenset(lost))
    return found if any(found) else None


_DROPPING = (F.SELECT, F.MOVE, F.CLAMP, F.REPLACE, F.EXTREME)
_KEEPING_ZEROS = {F.ADD, F.MULTIPLY, F.DIVIDE, F.POWER, F.ROOT, F.CAST, F.POINTWISE, F.MOVE, F.SUM}
_KEEPING_ZEROS |= {F.CLAMP, F.SELECT, F.OTHER}


def _causes(origin: Origin, op: Operation, index: int, taint: Taint) -> list[Origin]:
    """Those origins in one operand's taint from which `origin`, which `op` is, follows."""
    operand, causes = op.operands[index], []
    if operand.inf and (origin.kind == "nan" or origin.finding.detail == MASK_COUNTED):
        causes += [each for each in taint.carried if each.kind != "underflow"]
    divides = index == divisor_of(op.name, op.family) % len(op.operands)
    if divides and operand.zero and divides_by_zero(origin.finding):
        causes += taint.lost
    return causes


def _fate_of_zeros(op: Operation, index: int, origin: Origin) -> _Fate:
    """Of an array that a cast has lost. As a bias beside normal values, it was nothing anyway."""
    if op.family in (F.MOVE, F.CAST) and op.result.absmax < origin.fmt.min_normal:
        return PASSED
    first = op.name in ("addmm", "addmv", "addbmm", "baddbmm")
    third = (op.family is F.CONTRACT or "norm" in op.name) and not op.name.endswith("backward")
    adds = op.family is F.ADD or (index == 0 if first else third and index == 2)
    if not adds or op.result.absmax < origin.fmt.min_normal:
        origin.blame()
    return ABSORBED


def _fate_of_squares(op: Operation, index: int, origin: Origin) -> _Fate:
    """Of those that a sum has lost. That is nothing beside a far larger term, such as an epsilon,
    or to a norm that is only held to a far larger limit, as in gradient clipping."""
    most = origin.finding.elements * origin.fmt.min_subnormal
    other = op.operands[1 - index] if len(op.operands) == 2 else Measure()
    if op.family in (F.COMPARE, F.CLAMP) and other.absmin > max(most, math.sqrt(most)):
        origin.finding = origin.finding._replace(pending=False)
    if not origin.finding.pending or (op.family is F.ADD and other.absmin > 20 * most):
        return ABSORBED
    if op.family in (F.MOVE, F.CAST, F.SUM, F.ADD, F.ROOT) or (op.family, index) == (F.DIVIDE, 0):
        return PASSED
    origin.blame()
    return ABSORBED


def _fate(op: Operation, index: int, origin: Origin, size: float) -> _Fate:
    operand, family = op.operands[index], op.family
    if origin.finding.detail == SQUARES:
        return _fate_of_squares(op, index, origin)
    if origin.kind == "underflow":
        return _fate_of_zeros(op, index, origin)
    if family is F.INSPECT or not operand.bad:
        return ABSORBED
    if op.name == "ctc_loss_backward" and not op.result.bad:  # It was told to zero infinities.
        return ABSORBED
    if operand.nan and op.result.nan:
        return PASSED
    if origin.kind == "nan" or (operand.nan and not operand.inf):
        return HIDDEN if operand.nan and family not in _DROPPING else ABSORBED
    others = [each for i, each in enumerate(op.operands) if i != index]
    bound = max((each.absmax for each in others), default=0.0)

    def right_if(condition: bool) -> _Fate:
        return ABSORBED if condition else HIDDEN

    saturated = right_if(size > -math.log(op.fmt.unit_roundoff))
    if family is F.SATURATE:
        return saturated
    if family is F.COMPARE:
        both = not origin.mask and any(each.inf for each in others)
        return right_if(size > bound and not both)
    if family is F.INVERT or (family is F.DIVIDE and index > 0):
        # 1 / (1 + exp(x)) is a sigmoid. Any other sum or square that is inverted sets a scale.
        sigmoid = origin.family is F.EXP and max(bound, 1) < size * op.fmt.eps
        return PASSED if op.result.nan else right_if(math.isinf(size) or sigmoid)
    if op.result.bad:
        return PASSED
    if family is F.EXP:
        return saturated
    if family is F.SOFTMAX or family is F.RANK:
        if operand.positive_inf and not origin.mask:
            return HIDDEN
        return HIDDEN if _may_tie(op, operand, origin) else saturated
    if family is F.REPLACE:
        return right_if(origin.mask)
    if family is F.CLAMP:
        # To a bound so near the format's end, the value is cut only because it doesn't fit.
        near = min(size, origin.fmt.max) / 4
        return right_if(origin.mask or min(bound, op.result.absmax) < near)
    if family in _DROPPING:
        return ABSORBED
    if family is F.POWER:
        return right_if(math.isinf(size))
    return HIDDEN


def _may_tie(op: Operation, operand: Measure, origin: Origin) -> bool:
    """Whether an answer may rest on values that differed, and are now all -inf.

    A plain softmax of such a row is NaN. Attention gives zeros, and a ranking the first of them.
    """
    quiet = op.family is F.RANK or op.name == "safe_softmax" or "attention" in op.name
    masks = origin.mask or (origin.finding.magnitude or 0) >= LEAST_MASK
    return quiet and operand.inf > 1 and not masks


def _resized(op: Operation, index: int, size: float) -> float:
    """How large, at least, the true value is after `op`."""
    if math.isinf(size):
        return size
    if op.family is F.ROOT:
        return math.sqrt(size)
    if op.family is F.LOG:
        return math.log(max(size, 1))
    if op.family is F.CONTRACT:  # Its terms may be tiny, or cancel.
        return size if len(op.operands) == 3 and index == 0 else 0
    if op.name == "mean":
        return size * op.result.size / max(op.operands[index].size, 1)
    if len(op.operands) != 2 or op.operands[1 - index].inf:
        return size
    other = op.operands[1 - index]
    if op.family is F.MULTIPLY and other.absmin:
        return size * min(other.absmin, 1)
    if op.family is F.DIVIDE:
        return size / max(other.absmax, 1)
    if op.family is F.ADD:
        # A term of ordinary size most often grows with the other, as x does with x**3 in a GELU.
        large = other.absmax > op.fmt.max / 4 and not is_mask(other.absmax, op.fmt)
        return max(size - (other.absmax if large else other.absmin), 0)
    return size
