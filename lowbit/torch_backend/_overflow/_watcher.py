"""The dispatch mode that measures each result, and looks closer when one is suspect."""

from __future__ import annotations

import contextlib
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from lowbit.formats import _BY_DTYPE, Format
from lowbit.overflow._watching import flow, origins
from lowbit.overflow._watching.families import (
    ELEMENTWISE,
    SHRINKING,
    F,
    Operation,
    ranks,
    undefined,
)
from lowbit.overflow._watching.ledger import Ledger, Site
from lowbit.overflow._watching.measure import Measure, of_number
from lowbit.torch_backend._overflow import _schemas
from lowbit.torch_backend._overflow._measure import FLOATS, NARROW, format_of, measure
from lowbit.torch_backend._overflow._places import Places
from lowbit.torch_backend._overflow._prediction import Prediction
from lowbit.torch_backend._overflow._schemas import Plan
from lowbit.torch_backend._overflow._taints import Taints, storage_of

_RELABEL = Plan("to", F.CAST, reads=((0, "self"),))
_ALIAS = torch.ops.aten.alias.default
_BLANK = Measure()


class _Call:
    """An operator's arguments. Those that it overwrites are measured, or copied, before it runs."""

    def __init__(self, func: Any, plan: Plan, args: Any, kwargs: Any) -> None:
        self.func, self.plan, self.args, self.kwargs = func, plan, args, kwargs
        self.measures: dict[int, Measure] = {}
        self.copies: dict[int, torch.Tensor] = {}
        self.repeatable = plan.repeatable
        self.wide = False
        self.node: Any = None

    def operands(self) -> list[Any]:
        return _schemas.given(self.plan.reads, self.args, self.kwargs)

    def widened(self, dtype: torch.dtype, wider: torch.dtype) -> list[Any]:
        """The results in `wider`, or none if the operator has no such form."""

        def widen(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                # Always a copy: batch norm writes to its statistics, and does not declare it.
                return self.copies.get(id(value), value).to(wider, copy=True)
            return wider if value is dtype else value

        with contextlib.suppress(RuntimeError, TypeError):
            args, kwargs = tree_map(widen, (self.args, self.kwargs))
            return list(_schemas.flat([self.func(*args, **kwargs)]))
        return []


class Watcher(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, places: Places, prediction: Prediction | None) -> None:
        super().__init__()
        self.ledger, self.places, self.prediction = ledger, places, prediction
        self.taints = Taints()
        self.saw_trouble = False
        self.feeders: dict[Site, str] = {}  # The module that ran last before each origin.
        self._admitted: Any = weakref.WeakSet()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled while it watches, and the guard is dear.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind.__torch_dispatch__ is not _PLAIN for kind in types):
            return NotImplemented  # The subclass goes first, and its own operations come back here.
        kwargs, plan, prediction = kwargs or {}, _schemas.plan_of(func), self.prediction
        if plan.composite:
            with self:
                return _schemas.decomposed(func, args, kwargs)
        if func is _ALIAS and prediction is not None and prediction.asked is not None:
            plan = _RELABEL
        if not plan.computes:
            if prediction is None and not self.taints.live:
                self.places.note_new_nodes(False)
                return func._op(*args, **kwargs)
            return self._view(func, args, kwargs)
        call = _Call(func, plan, args, kwargs)
        call.node = self.places.backward_node()
        if prediction is not None:
            self._predict(prediction, call)
        self.places.note_new_nodes(call.wide)
        written = self._before_writes(call) if plan.writes else None
        returned = func(*args, **kwargs)
        self.ledger.operations += 1
        if written is None and type(returned) is torch.Tensor:
            self._examine(call, None, returned, 0)
        else:
            results = written if written and (plan.zipped or returned is None) else [returned]
            for index, piece in enumerate(_schemas.pieces(plan, call.operands(), results)):
                self._examine(call, *piece, index)
        return returned

    def _view(self, func: Any, args: Any, kwargs: Any) -> Any:
        source = args[0] if args and isinstance(args[0], torch.Tensor) else None
        prediction = self.prediction
        wide = prediction is not None and source is not None and prediction.is_wide(source)
        self.places.note_new_nodes(wide)
        result = func(*args, **kwargs)
        if prediction is not None and (wide or not func.is_view):
            for each in _schemas.flat([result]):
                if wide:
                    prediction.mark(each)
                if not func.is_view and storage_of(each) is not None:
                    self._admitted.add(storage_of(each))
        if self.taints.live and source is not None and func.is_view:
            if _is_accumulation(torch._C._current_autograd_node()):
                self.condemn(source)
            elif not isinstance(result, torch.Tensor) or result.numel() < source.numel():
                self.taints.use(source)
        return result

    def _predict(self, prediction: Prediction, call: _Call) -> None:
        operands = list(_schemas.flat(call.operands()))
        place = call.node and self.places.forward_place(call.node)
        call.wide = place.wide if place else prediction.result_is_wide(call.plan.family, operands)
        for x in operands:  # What no watched operation made is converted with the model.
            storage = storage_of(x)
            if storage is not None and storage not in self._admitted:
                self._admitted.add(storage)
                if x.dtype in FLOATS and call.node is None:
                    kept = call.wide and prediction.asked is None and prediction.is_wide(x)
                    whole = x if x._base is None or x._base.dtype != x.dtype else x._base
                    self._inherit(call, x, measure(whole, None if kept else prediction.fmt))

    def _before_writes(self, call: _Call) -> list[Any]:
        written = _schemas.given(call.plan.writes, call.args, call.kwargs)
        read = {id(x) for x in _schemas.flat(call.operands())}
        for x in _schemas.flat(written):
            if id(x) in read and x.dtype in FLOATS:
                self._measured(call, x)
                if call.repeatable and x.dtype in NARROW and call.plan.family in SHRINKING:
                    call.copies[id(x)] = x.clone()
                else:
                    call.repeatable = False
        return written

    def _measured(self, call: _Call, x: Any) -> Measure:
        if not isinstance(x, torch.Tensor):
            real = isinstance(x, (int, float))
            return of_number(x, self.prediction is not None) if real else _BLANK
        if id(x) not in call.measures:
            if x.dtype in FLOATS:
                narrow = self.prediction is not None and not self.prediction.is_wide(x)
                found = measure(x, self.ledger.fits if narrow else None)
            else:
                found = _of_mask(x, self.taints.mask_of(x))
                if call.plan.family in (F.DIVIDE, F.INVERT):
                    found = found._replace(zero=int((x == 0).sum()))
            call.measures[id(x)] = found
        return call.measures[id(x)]

    def _examine(self, call: _Call, operands: list[Any] | None, result: Any, index: int) -> None:
        """The whole cost of a healthy operation is here, so it looks at the result alone."""
        suspect, found, fmt = False, _BLANK, None
        if isinstance(result, torch.Tensor) and result.dtype in FLOATS:
            target = None
            if self.prediction is not None:
                if call.wide or (index and "norm" in call.plan.name):  # A norm's statistics.
                    self.prediction.mark(result)
                target = None if self.prediction.is_wide(result) else self.ledger.fits
                if storage_of(result) is not None:
                    self._admitted.add(storage_of(result))
            found, fmt = measure(result, target), format_of(result.dtype, target)
            phase = "forward" if call.node is None else "backward"
            self.ledger.widen(self.places.module(call.node), phase, fmt, found.absmin, found.absmax)
            suspect = bool(found.bad) or _may_have_lost(call.plan, found, fmt)
        if not suspect and not self.taints.live:
            return
        operands = list(_schemas.flat(call.operands())) if operands is None else operands
        if suspect or any(self.taints.of(x) for x in operands):
            self._judge(call, operands, result, index, found, fmt)
        elif call.plan.writes and isinstance(result, torch.Tensor):
            self.taints.set(result, None)

    def _judge(
        self,
        call: _Call,
        operands: list[Any],
        result: Any,
        index: int,
        found: Measure,
        fmt: Format | None,
    ) -> None:
        plan, born, mask = call.plan, [], None
        self.saw_trouble |= bool(found.bad) or bool(self.taints.live)
        measures = [self._measured(call, x) for x in operands]
        if found.nan and not self.ledger.any_harmful():
            for x, each in zip(operands, measures):
                if each.nan and getattr(x, "dtype", None) in FLOATS and self.taints.of(x) is None:
                    self._inherit(call, x, each)
        taints = [self.taints.of(x) for x in operands]
        op = Operation(plan.name, plan.family, measures, found, fmt or _BY_DTYPE["float32"])
        if fmt is not None:
            op = self._with_exact(call, op, operands, result, index)
            for finding in origins.find(op):
                site = self.places.site(plan.name, call.node)
                self.feeders.setdefault(site, self.places.finished)
                born.append(self.ledger.enter(site, op, finding, tainted=any(taints)))
        elif ranks(plan.name, plan.family):
            op = op._replace(family=F.RANK)
        elif isinstance(result, torch.Tensor) and plan.family in ELEMENTWISE:
            mask = self._undefined(plan, operands, result)
            op = op._replace(result=_of_mask(result, mask))
        taint = flow.follow(op, taints, born)
        if plan.family is not F.INSPECT:
            for x in operands:
                self.taints.use(x)
        if not isinstance(result, torch.Tensor) or _is_accumulation(call.node):
            if taint is not None:
                taint.condemn()
        elif taint is not None and isinstance(result, torch.nn.Parameter):
            taint.condemn()
        else:
            self.taints.set(result, taint, mask)

    def _with_exact(
        self, call: _Call, op: Operation, operands: list[Any], result: torch.Tensor, index: int
    ) -> Operation:
        """`op`, with its result before rounding where that is worth the work."""
        if op.fmt != format_of(result.dtype):
            return op._replace(predicted=True, exact=op.result)
        if op.family is F.CAST and isinstance(operands[0], torch.Tensor):
            source = operands[0].expand(result.shape) if call.plan.writes else operands[0]
            source = source if source.dtype in FLOATS else source.float()
            return op._replace(exact=measure(source, op.fmt))
        narrow = result.dtype in NARROW
        lost = narrow and _may_have_lost(call.plan, op.result, op.fmt)
        if not call.repeatable or not (lost or (op.result.inf and any(origins.find(op)))):
            return op
        wider = torch.float32 if narrow else torch.float64
        results = call.widened(result.dtype, wider)[index:]
        if not results or results[0].dtype != wider:
            return op
        return op._replace(exact=measure(results[0], op.fmt))

    def _undefined(self, plan: Plan, operands: list[Any], result: torch.Tensor) -> Any:
        masks = [self.taints.mask_of(x) for x in operands]
        if plan.family is F.CAST and operands[0].is_floating_point() and result.dtype != torch.bool:
            masks = [~torch.isfinite(operands[0].float())]
        if all(mask is None for mask in masks):
            return None
        return undefined(torch, plan.family, operands, masks).expand(result.shape)

    def _inherit(self, call: _Call, x: torch.Tensor, found: Measure) -> None:
        fmt = format_of(x.dtype, self.ledger.fits if found.over else None)
        op = Operation(call.plan.name, F.OTHER, [], found, fmt, predicted=bool(found.over))
        born = [
            self.ledger.enter(self.places.site(op.name, call.node), op, finding)
            for finding in origins.inherited(found, op)
        ]
        if born:
            self.taints.set(x, flow.follow(op, [], born))
            self.taints.use(x)

    def condemn(self, x: torch.Tensor) -> Measure:
        """`x` is a result."""
        taint = self.taints.of(x)
        found = measure(x) if x.dtype in FLOATS and storage_of(x) is not None else None
        if taint is not None:
            taint.condemn(found)
        return found or _BLANK


_PLAIN = torch.Tensor.__torch_dispatch__


def _may_have_lost(plan: Plan, result: Measure, fmt: Format) -> bool:
    """Whether to look for an underflow, or for a cast that saturated."""
    if not fmt.has_inf and plan.family is F.CAST and result.absmax == fmt.max:
        return True
    enough = result.zero and result.zero >= origins.LEAST_SHARE * (result.size - result.zero)
    return bool(enough) and plan.family in SHRINKING and bool(plan.reads)


def _of_mask(x: torch.Tensor, mask: torch.Tensor | None) -> Measure:
    """Integers whose undefined elements count as NaN."""
    return Measure(x.numel(), 0 if mask is None else int(mask.sum()))


def _is_accumulation(node: Any) -> bool:
    """Whether a gradient is being stored in its leaf."""
    return node is not None and type(node).__name__ == "AccumulateGrad"
