"""What JAX spells out in several steps, or under a name that says too little.

`jnp.logaddexp` computes ``log1p(exp(-abs(a - b)))``. Where `a` and `b` are far apart that `exp` is
all zeros, which for an `exp` on its own is harmful, and here is the plan.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator

from lowbit.jax_backend import _internals
from lowbit.jax_backend._overflow._nodes import Node, Step
from lowbit.overflow._watching import origins
from lowbit.overflow._watching.families import F, Operation
from lowbit.overflow._watching.ledger import Ledger
from lowbit.overflow._watching.origins import Finding

# What Flax, Equinox and Haiku call their arrays.
_WEIGHT = re.compile(r"\b(params|batch_stats|kernel|weight|bias|embedding|mean|var)\b")


def is_weight(node: Node) -> bool:
    return bool(_WEIGHT.search(node.label))


def reviewed(
    step: Step, op: Operation, findings: Iterable[Finding], ledger: Ledger
) -> Iterator[Finding]:
    for found in findings:
        all_lost = found.kind == "underflow" and found.harmful
        if all_lost and step.family is F.EXP and _is_a_correction(step):
            yield found._replace(harmful=False, quiet=True)
        elif all_lost and _is_square(step) and _is_summed(step):
            yield found._replace(harmful=False, pending=True, detail=origins.SQUARES)
        elif step.name == "cholesky" and found.kind == "nan" and not op.operands[0].bad:
            yield found._replace(detail=origins.INDEFINITE)
        elif found.kind == "overflow" and step.name == "triangular_solve" and _is_singular(op):
            yield found._replace(kind="divide_by_zero", detail=origins.SINGULAR)
        elif not (found.detail == "log(0)" and _sums_only_masks(step, ledger)):
            yield found


def of_infinite_literal(step: Step, op: Operation, node: Node) -> Finding | None:
    """JAX converts a Python number while it traces, so ``x * 1e5`` holds a float16 inf."""
    if node.literal is None or not node.is_float or node.aval.shape or op.fmt.max > 1e30:
        return None
    number = float(node.literal.real)
    scales = step.family in (F.MULTIPLY, F.DIVIDE) or (step.name == "add" and number > 0)
    is_no_mask = node.meant is not None and number > 0 and not op.result.negative_inf
    if math.isinf(number) and (scales or is_no_mask) and not op.result.nan:
        return Finding("overflow", "a constant is inf, or became inf", 1, 1.0)
    return None


def of_lost_factor(step: Step, op: Operation) -> Iterator[Finding]:
    """As in ``x * 1e-8``. An epsilon that is lost is known by the division by zero that follows."""
    factors = {F.MULTIPLY: step.inputs, F.DIVIDE: step.inputs[:1]}.get(step.family, [])
    for node in factors:
        if node.meant is not None and node.meant < 1 and any(each.absmax for each in op.operands):
            detail = f"the constant {node.meant:.3g} is 0"
            yield Finding("underflow", detail, op.result.zero, 1.0, node.meant, pending=True)


def _readers(step: Step) -> Iterator[Step]:
    """Those that only cast or move its result are looked through."""
    for reader in step.outputs[0].readers:
        if reader.family in (F.CAST, F.MOVE) and reader.outputs:
            yield from _readers(reader)
        else:
            yield reader


def _is_a_correction(exp: Step) -> bool:
    """Whether it is one of two shares, as in `logaddexp` or a softmax that goes block by block, or
    is only added to a number, as in a sigmoid."""
    maker, readers = exp.inputs[0].maker, list(_readers(exp))
    if maker is not None and maker.name == "sub" and _is_a_maximum(maker.inputs[1], 4):
        return True
    return bool(readers) and all(map(_adds_a_number, readers))


def _adds_a_number(step: Step) -> bool:
    has_one = any(each.literal is not None and each.literal.all() for each in step.inputs)
    return step.name == "log1p" or (step.family is F.ADD and has_one)


def _is_a_maximum(node: Node, depth: int) -> bool:
    """Whether it is the larger of two arrays, give or take `depth` sums and choices."""
    step = node.maker
    if step is None or step.name == "max":
        return step is not None and all(each.literal is None for each in step.inputs)
    passes = depth > 0 and (node.same or step.family in (F.ADD, F.SELECT))
    return passes and any(_is_a_maximum(each, depth - 1) for each in step.inputs)


def _is_square(step: Step) -> bool:
    by_itself = step.family is F.MULTIPLY and step.inputs[0] is step.inputs[1]
    return by_itself or step.name == "square" or _internals.whole_exponent(step.eqn) == 2


def _is_summed(step: Step) -> bool:
    return all(each.family in (F.SUM, F.ADD) for each in _readers(step))


def _is_singular(solve: Operation) -> bool:
    return bool(solve.operands[0].zero) and solve.fmt.max > 1e30


def _sums_only_masks(step: Step, ledger: Ledger) -> bool:
    """The logsumexp of a row that is all -inf is -inf, which is right unless those overflowed."""
    overflows = (x for x in ledger.origins.values() if x.kind == "overflow" and not x.mask)
    return step.site.op == "logsumexp" and not any(overflows)
