"""Measures each result, and looks closer when one is suspect.

Take ``x * torch.rsqrt((x * x).mean())`` on a float16 x of 300. The result of `mul` holds inf and
its operands do not, so it is run again in float32 for the true size, 90000, and entered in the
ledger as an origin. Its result is tainted, and `mean` passes the taint on. `rsqrt` gives a finite
zero, but its operand is tainted, so it is judged too: it hides the inf, and that does harm.

A healthy operation costs one pass over its result, in `examine`. The rest is in `_judge`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from lowbit._op import Loss
from lowbit.formats import _BY_DTYPE, Format
from lowbit.overflow._watching import families, flow, origins
from lowbit.overflow._watching.families import ELEMENTWISE, SHRINKING, VANISHING, F, Operation
from lowbit.overflow._watching.flow import Taint
from lowbit.overflow._watching.ledger import Doubt, Excuse, Ledger, Origin, Site
from lowbit.overflow._watching.measure import Measure, of_number
from lowbit.overflow._watching.origins import Finding
from lowbit.torch_backend import _internals
from lowbit.torch_backend._overflow import _places
from lowbit.torch_backend._overflow._clamps import Clamps
from lowbit.torch_backend._overflow._measure import (
    FLOATS,
    NARROW,
    format_of,
    holds_floats,
    measure,
    storage_of,
)
from lowbit.torch_backend._overflow._narrow import Narrow, same_draws_after
from lowbit.torch_backend._overflow._places import Places
from lowbit.torch_backend._overflow._schemas import Invocation
from lowbit.torch_backend._overflow._taints import Taints
from lowbit.torch_backend._overflow._training import Training
from lowbit.torch_backend._tensors import TENSORS

_BLANK = Measure()
_STENSOR = ("lowbit.stable", "lowbit.torch_backend._stable")
_MOST_DISAGREEMENT = 0.1  # Between an opaque kernel's narrow and wide results.


class Judge:
    def __init__(self, ledger: Ledger, places: Places, narrow: Narrow | None) -> None:
        self.ledger, self.places, self.narrow = ledger, places, narrow
        self.taints, self._clamps = Taints(), Clamps()
        self.training = Training(ledger, self.taints)
        self.saw_trouble = False
        # For each origin, the module that ran last before it, and the weights that it read.
        self.feeders: dict[Site, tuple[str, list[Tensor]]] = {}

    def format_of(self, dtype: torch.dtype) -> Format:
        return self.narrow.fmt if self.narrow and dtype is self.narrow.dtype else format_of(dtype)

    def prepare(self, call: Invocation) -> None:
        """Looks at what `call` is about to overwrite."""
        if call.traits.family is F.CLAMP:
            self._clamps.prepare(call, self.places)
        read = {id(x) for x in call.operands} if call.traits.writes else ()
        for x in call.written() if read else ():
            if id(x) in read and x.dtype in FLOATS:
                self.measured(call, x)
                if call.repeatable and x.dtype in NARROW and call.traits.family in SHRINKING:
                    call.copies[id(x)] = x.clone()
                else:
                    call.repeatable = False

    def measured(self, call: Invocation, x: object) -> Measure:
        if not isinstance(x, Tensor):
            return of_number(x) if isinstance(x, (int, float)) else _BLANK
        if id(x) not in call.measures:
            if x.dtype in FLOATS:
                found = measure(x)
            else:
                found = _of_mask(x, self.taints.mask_of(x))
                if call.traits.family in (F.DIVIDE, F.INVERT):
                    found = found._replace(zero=int((x == 0).sum()))
            call.measures[id(x)] = found
        return call.measures[id(x)]

    def examine(self, call: Invocation, result: object, index: int) -> None:
        """The whole cost of a healthy operation is here, so it looks at the result alone."""
        suspect, found, fmt, traits = False, _BLANK, None, call.traits
        if index and traits.single:
            return
        if isinstance(result, Tensor) and result.dtype in FLOATS:
            found, fmt = measure(result), self.format_of(result.dtype)
            span = measure(call.truth) if isinstance(call.truth, Tensor) else found
            phase = "forward" if call.node is None else "backward"
            self.ledger.widen(self.places.module(call.node), phase, fmt, span.absmin, span.absmax)
            suspect = bool(found.bad) or _may_have_lost(call, found, fmt)
            if self._clamps.in_use:
                self._follow_clamps(call, result, fmt)
            if traits.normalizes:
                self._check_variance(call, found, fmt, index)
            if traits.opaque and result.dtype in NARROW and not index:
                self._check_inside(call, result)
        if suspect or (self.taints.live and any(map(self.taints.of, call.operands))):
            self._judge(call, result, index, found, fmt)
        elif traits.writes and self.taints.live and isinstance(result, Tensor):
            self.taints.set(result, None)

    def _judge(
        self, call: Invocation, result: object, index: int, found: Measure, fmt: Format | None
    ) -> None:
        family, mask = call.traits.family, None
        op, taints = self._operation(call, found, fmt or _BY_DTYPE["float32"])
        findings: Iterable[Finding] = ()
        if fmt is not None and isinstance(result, Tensor):
            op = self._with_exact(op, call, result, index)
            findings = origins.find(op, self.ledger.harmed or flow.explains(taints))
        elif families.ranks(op.name, family):
            op = op._replace(family=F.RANK)
        elif isinstance(result, Tensor) and family in ELEMENTWISE:
            mask = self._undefined(call, result)
            op = op._replace(result=_of_mask(result, mask))
        taint = flow.follow(op, taints, self._entered(call, op, findings, taints))
        self._settle(call, result, taint, mask)
        if index and "norm" in op.name:  # Its statistics, which only a backward pass wants.
            self.taints.use(result if not any(result is x for x in call.written()) else None)

    def _operation(
        self, call: Invocation, found: Measure, fmt: Format
    ) -> tuple[Operation, list[Taint | None]]:
        operands = call.operands
        self.saw_trouble |= bool(found.bad) or bool(self.taints.live)
        measures = [self.measured(call, x) for x in operands]
        if found.bad and not self.ledger.harmed and not self.training.is_probing:
            for x, each in zip(operands, measures):
                taint = self.taints.of(x)
                if not holds_floats(x) or (taint and taint.carried):
                    continue
                if each.nan and found.nan:
                    self.inherit(call, x, each)
                elif _is_inf_weight(call, x, each):
                    self.inherit(call, x, each, is_weight=True)
        op = Operation(call.name, call.traits.family, measures, found, fmt)
        return op, [self.taints.of(x) for x in operands]

    def _settle(
        self, call: Invocation, result: object, taint: Taint | None, mask: Tensor | None = None
    ) -> None:
        if call.traits.family is not F.INSPECT:
            for x in call.operands:
                self.taints.use(x)
        # A taint's way ends in a Python number, a stored gradient or a weight.
        stored = isinstance(call.node, _internals.AccumulateGrad)
        weight = isinstance(result if call.truth is None else call.truth, torch.nn.Parameter)
        if taint is not None and (stored or weight or not isinstance(result, Tensor)):
            taint.condemn()
        if isinstance(result, Tensor):
            self.taints.set(result, taint, mask)
            self.taints.use(result if stored or weight else None)
            self.saw_trouble |= taint is not None

    def _entered(
        self,
        call: Invocation,
        op: Operation,
        findings: Iterable[Finding],
        taints: Sequence[Taint | None] = (),
    ) -> list[Origin]:
        born = []
        for finding in findings:
            site = self.places.site(op.name, call.node)
            if site not in self.feeders:
                self.feeders[site] = self.places.finished, _weights(call.operands)
            truth = measure(call.truth) if holds_floats(call.truth) else None
            if truth and finding.magnitude and op.fmt.max < truth.absmax < 1.1 * finding.magnitude:
                finding = finding._replace(magnitude=truth.absmax)
            self.ledger.in_optimizer = self.training.is_stepping(site)
            excuse = self._excuse(call, op, finding, taints, truth)
            spoilt = any(taint and (taint.carried or taint.hidden) for taint in taints)
            born.append(self.ledger.enter(site, op, finding, spoilt, excuse=excuse))
            self.training.note(born[-1])
        return born

    def _excuse(
        self,
        call: Invocation,
        op: Operation,
        finding: Finding,
        taints: Sequence[Taint | None],
        truth: Measure | None,
    ) -> Excuse:
        if truth and (truth.nan or (truth.inf and finding.kind == "divide_by_zero")):
            # The wide run has it too, perhaps from the scaler's overflow under autocast.
            probed = self.training.is_probing and any(each.bad for each in op.operands)
            return "probing" if probed else None
        before = [x.excuse for taint in taints if taint for x in (*taint.carried, *taint.hidden)]
        if before and all(before):
            return before[0]
        if self.ledger.fits is not None and _places.is_called_by(*_STENSOR):
            reason = "an STensor's own arithmetic can't be predicted"
            return Doubt(*self.places.site("STensor", call.node), reason)
        probes = self.training.probes(call, op, finding)
        return "probing" if probes else call.doubt

    def _with_exact(self, op: Operation, call: Invocation, result: Tensor, index: int) -> Operation:
        """`op`, with its result before rounding where that is worth the work."""
        if op.family is F.CAST and isinstance(source := call.operands[0], Tensor):
            source = source.expand(result.shape) if call.traits.writes else source
            source = source if source.dtype in FLOATS else source.float()
            return op._replace(exact=measure(source, op.fmt))
        narrow = op.fmt.max < 1e30
        lost = narrow and _may_have_lost(call, op.result, op.fmt)
        beyond = op.result.inf if op.fmt.has_inf else op.result.bad
        beyond = beyond and (any(origins.find(op)) or self._may_pass_for_a_mask(call, op))
        inside = op.family is F.OTHER and op.result.nan and not any(x.nan for x in op.operands)
        if not call.repeatable or not (lost or beyond or inside):
            return op
        if result.is_mps and not narrow:  # It has no float64.
            return op
        wider = torch.float32 if narrow else torch.float64
        results = call.widened(result.dtype, wider)[index:]
        if not results or results[0].dtype != wider:
            return op
        return op._replace(exact=measure(results[0], op.fmt))

    def _may_pass_for_a_mask(self, call: Invocation, op: Operation) -> bool:
        """Whether counts can't tell a new inf from those of the operands' masks."""
        if op.fmt.max > 1e30 or self.ledger.harmed or any(map(self.taints.of, call.operands)):
            return False
        mixes = op.family in (F.SUM, F.CONTRACT, F.OTHER)
        return mixes or (op.family is F.ADD and all(each.inf for each in op.operands))

    def _undefined(self, call: Invocation, result: Tensor) -> Tensor | None:
        """Which elements of an integer result stem from a cast of inf or NaN."""
        family, operands = call.traits.family, call.operands
        masks = [self.taints.mask_of(x) for x in operands]
        if family is F.CAST and operands[0].is_floating_point() and result.dtype != torch.bool:
            masks = [~torch.isfinite(operands[0].float())]
        if all(mask is None for mask in masks):
            return None
        return families.undefined(torch, family, operands, masks).expand(result.shape)

    def _follow_clamps(self, call: Invocation, result: Tensor, fmt: Format) -> None:
        for site, finding in self._clamps.follow(call, result, fmt):
            self.ledger.enter(site, Operation(site.op, F.CAST, [], _BLANK, fmt), finding)

    def _check_variance(self, call: Invocation, found: Measure, fmt: Format, index: int) -> None:
        """A norm that divides by an infinite variance gives zeros, which look healthy."""
        if index not in (0, 2) or self.ledger.harmed:
            return
        stored = call.stored_variance()
        if stored is not None:
            given = self.measured(call, stored)
            if not given.inf or self.taints.of(stored):
                return
            finding = origins.of_weight(given)
        elif index and found.zero and self.measured(call, call.args[0]).absmax > 1e15:
            finding = Finding("overflow", origins.INSIDE, found.zero, found.zero / found.size)
        else:
            return
        site = self.places.site(call.name, call.node)
        self.ledger.enter(site, Operation(site.op, F.OTHER, [], found, fmt), finding).blame()

    def _check_inside(self, call: Invocation, result: Tensor) -> None:
        """An opaque kernel may hide an overflow. It is trusted if it agrees with its wide self."""
        with same_draws_after(call):
            wide = call.widened(result.dtype, torch.float32)[:1] if call.repeatable else []
        if wide and wide[0].is_nested:
            wide, result = [wide[0].values()], result.values()
        if not wide or wide[0].shape != result.shape:
            reason = "it can't be seen into, nor be run again in float32"
        elif result.is_meta or measure(result).bad or not _disagree(wide[0], result):
            return
        else:
            reason = "it can't be seen into, and in float32 it gives another result"
        self.ledger.doubt(self.places.site(call.name, call.node), reason)

    def prepare_rounding(self, call: Invocation, x: Tensor, loss: Loss) -> Measure:
        """For one of lowbit's own operators, which is about to round `x`."""
        self.measured(call, x)
        return _BLANK if loss.scaled else measure(x, loss.fmt)

    def examine_rounding(
        self, call: Invocation, results: Sequence[Tensor], loss: Loss, exact: Measure
    ) -> None:
        assert call.traits.own is not None
        own, own_call = call.traits.own(call.args)
        kept: Tensor = own.kept(TENSORS, own_call, results)  # type: ignore[assignment]
        found, call.operands = measure(kept), call.operands[:1]
        phase, fmt = "forward" if call.node is None else "backward", self.format_of(kept.dtype)
        self.ledger.widen(self.places.module(call.node), phase, fmt, found.absmin, found.absmax)
        op, taints = self._operation(call, found, loss.fmt)
        op = op._replace(family=F.CAST, exact=None if loss.scaled else exact)
        if self._clamps.in_use and not loss.scaled:
            self._follow_clamps(call, kept, loss.fmt)
        born = self._entered(call, op, origins.of_rounding(op, loss.scaled), taints)
        self._settle(call, results[0], flow.follow(op, taints, born))

    def examine_step(self, call: Invocation, result: Tensor, before: Measure) -> None:
        """For a weight or its state, which one of lowbit's optimizers has written in one go."""
        found, gradient = measure(result), call.operands[-1]
        if found.bad > before.bad:
            call.operands = [gradient]
            op, (taint,) = self._operation(call, found, self.format_of(result.dtype))
            if isinstance(call.truth, Tensor):
                op = op._replace(exact=measure(call.truth, op.fmt))
            for origin in self._entered(call, op, origins.find(op), [taint]):
                origin.blame()
            if taint is not None:
                taint.condemn()

    def admit(self, call: Invocation, wide: Tensor, narrow: Tensor) -> None:
        """`narrow` is a weight or an argument that was converted, and that `call` first reads."""
        assert self.narrow is not None
        fmt = self.narrow.fmt
        if fmt.exponent_bits >= format_of(wide.dtype).exponent_bits and not self.narrow.carried:
            return
        found = measure(narrow)
        if found.bad or found.absmax in (0, fmt.max):
            self.inherit(call, narrow, measure(wide, fmt))

    def inherit(self, call: Invocation, x: Tensor, found: Measure, is_weight: bool = False) -> None:
        """Enters the trouble in `x`, which no watched operation made."""
        op = Operation(call.name, F.OTHER, [], found, self.format_of(x.dtype))
        site = self.places.site(op.name, call.node)
        index = next((i for i, each in enumerate(call.operands) if each is x), 0)
        findings = origins.inherited(found, op, scales=origins.is_scale(op.name, index, x.ndim))
        findings = iter([origins.of_weight(found)]) if is_weight else findings
        born = [self.ledger.enter(site, op, each) for each in findings]
        if born:
            self.saw_trouble = True
            self.taints.set(x, flow.follow(op, [], born))
            self.taints.use(x)

    def condemn(self, x: Tensor) -> Measure:
        """`x` is a result."""
        taint = self.taints.of(x)
        found = measure(x) if x.dtype in FLOATS and storage_of(x) is not None else None
        if taint is not None:
            taint.condemn(found)
        return found or _BLANK


def _may_have_lost(call: Invocation, result: Measure, fmt: Format) -> bool:
    """Whether to look for an underflow, or for a cast that saturated."""
    traits = call.traits
    if (
        result.absmax == fmt.max
        and not fmt.has_inf
        and (traits.family is F.CAST or not fmt.has_nan)
    ):
        return True
    if origins.is_clipped(traits.name, result, fmt):
        return True
    if not result.zero:
        return traits.name == "erf" and result.absmax == 1
    enough = result.zero >= origins.LEAST_SHARE * (result.size - result.zero)
    shrinks = enough and traits.family in SHRINKING and bool(traits.reads)
    return shrinks or traits.name in VANISHING or traits.name == "erf"


def _of_mask(x: Tensor, mask: Tensor | None) -> Measure:
    """Integers whose undefined elements count as NaN."""
    return Measure(x.numel(), 0 if mask is None else int(mask.sum()))


def _is_inf_weight(call: Invocation, x: Tensor, found: Measure) -> bool:
    """A weight's -inf may be a mask, unless it is a matrix in a product."""
    multiplies = call.traits.family is F.CONTRACT and x.ndim > 1
    if not (found.inf if multiplies else found.positive_inf):
        return False
    return bool(_weights([call.wide.get(id(x), x)]))


def _weights(operands: Sequence[object]) -> list[Tensor]:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    bases = [*tensors, *map(_internals.base_of, tensors)]
    return [x for x in bases if isinstance(x, torch.nn.Parameter)]


def _disagree(wide: Tensor, narrow: Tensor) -> bool:
    if wide.is_mps:  # It has no float64.
        wide, narrow = wide.cpu(), narrow.cpu()
    wide = wide.to_dense().double()
    return not (narrow.to_dense() - wide).norm() <= _MOST_DISAGREEMENT * wide.norm()
