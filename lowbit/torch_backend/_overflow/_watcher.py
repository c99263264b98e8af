"""The dispatch mode that measures each result, and looks closer when one is suspect.

Take ``x * torch.rsqrt((x * x).mean())`` on a float16 x of 300. The result of `mul` holds inf and
its operands do not, so it is run again in float32 for the true size, 90000, and entered in the
ledger as an origin. Its result is tainted, and `mean` passes the taint on. `rsqrt` gives a finite
zero, but its operand is tainted, so it is judged too: it hides the inf, and that does harm.

A healthy operation costs one pass over its result, in `_examine`. The rest is in `_judge`.
"""

from __future__ import annotations

import numbers
import weakref

import numpy as np
import torch
from torch import Tensor

from lowbit.formats import _BY_DTYPE, Format
from lowbit.overflow import _nests
from lowbit.overflow._watching import families, flow, origins
from lowbit.overflow._watching.families import ELEMENTWISE, SHRINKING, F, Operation
from lowbit.overflow._watching.ledger import Ledger, Site
from lowbit.overflow._watching.measure import Measure, of_number
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, Operator
from lowbit.torch_backend._overflow._measure import FLOATS, NARROW, format_of, measure
from lowbit.torch_backend._overflow._places import Places
from lowbit.torch_backend._overflow._prediction import Prediction
from lowbit.torch_backend._overflow._schemas import Invocation, Traits, decomposed, flat, traits_of
from lowbit.torch_backend._overflow._taints import Taints, storage_of

_ALIAS = torch.ops.aten.alias.default
_RELABEL = Traits("to", F.CAST, _ALIAS, reads=((0, "self"),))
_BLANK = Measure()
_PLAIN = Tensor.__torch_dispatch__


class Watcher(_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, ledger: Ledger, model: torch.nn.Module | None, judge: bool) -> None:
        super().__init__()
        self.ledger, self.places = ledger, Places(model)
        self.judged = model if judge else None  # The module whose outputs count as results.
        self.prediction = None if ledger.fits is None else Prediction(ledger.fits)
        self.taints = Taints()
        self.saw_trouble = False
        self.feeders: dict[Site, str] = {}  # The module that ran last before each origin.
        self._admitted = weakref.WeakSet[torch.UntypedStorage]()

    # torch's own two methods save and restore process-wide flags. `_session` sees to those.
    def __enter__(self) -> None:
        _internals.push_mode(self)

    def __exit__(self, *exception: object) -> None:
        _internals.pop_mode()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled while it watches, and the guard is dear.

    def __torch_dispatch__(
        self, func: Operator, types: Args, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if types and any(kind.__torch_dispatch__ is not _PLAIN for kind in types):
            return NotImplemented  # The subclass goes first, and its own operations come back here.
        kwargs, traits, prediction = kwargs or {}, traits_of(func), self.prediction
        if traits.composite:
            with self:
                return decomposed(func, args, kwargs)
        if func is _ALIAS and prediction is not None and prediction.asked is not None:
            traits = _RELABEL
        if not traits.computes:
            if prediction is None and not self.taints.live:
                self.places.note_new_nodes(False)
                return traits.run(*args, **kwargs)
            return self._view(func, args, kwargs)
        call = Invocation(traits, args, kwargs, self.places.backward_node())
        if prediction is not None:
            self._predict(prediction, call)
        self.places.note_new_nodes(call.wide)
        if traits.writes:
            self._before_writes(call)
        returned = traits.run(*args, **kwargs)
        self.ledger.operations += 1
        if type(returned) is Tensor and not traits.zipped:
            self._examine(call, returned, 0)
        else:
            for index, result in enumerate(call.results(returned)):
                self._examine(call, result, index)
        return returned

    def _view(self, func: Operator, args: Args, kwargs: Kwargs) -> object:
        source = args[0] if args and isinstance(args[0], Tensor) else None
        prediction = self.prediction
        wide = prediction is not None and source is not None and prediction.is_wide(source)
        self.places.note_new_nodes(wide)
        result = func(*args, **kwargs)
        if prediction is not None and (wide or not func.is_view):
            for each in flat([result]):
                if wide:
                    prediction.mark(each)
                if not func.is_view:
                    self._admit(each)
        if self.taints.live and source is not None and func.is_view:
            if isinstance(_internals.current_node(), _internals.AccumulateGrad):
                self.condemn(source)
            elif not isinstance(result, Tensor) or result.numel() < source.numel():
                self.taints.use(source)
        return result

    def _admit(self, x: object) -> bool:
        """Whether a prediction meets the storage of `x` for the first time."""
        storage = storage_of(x)
        if storage is None or storage in self._admitted:
            return False
        self._admitted.add(storage)
        return True

    def _predict(self, prediction: Prediction, call: Invocation) -> None:
        operands, place = call.operands, self.places.forward_place(call.node)
        call.wide = place.wide if place else prediction.result_is_wide(call.traits.family, operands)
        for x in operands:  # What no watched operation made is converted with the model.
            if self._admit(x) and x.dtype in FLOATS and call.node is None:
                kept = call.wide and prediction.asked is None and prediction.is_wide(x)
                base = _internals.base_of(x)
                whole = x if base is None or base.dtype != x.dtype else base
                self._inherit(call, x, measure(whole, None if kept else prediction.fmt))

    def _before_writes(self, call: Invocation) -> None:
        read = {id(x) for x in call.operands}
        for x in flat(call.given(call.traits.writes)):
            if id(x) in read and x.dtype in FLOATS:
                self._measured(call, x)
                if call.repeatable and x.dtype in NARROW and call.traits.family in SHRINKING:
                    call.copies[id(x)] = x.clone()
                else:
                    call.repeatable = False

    def _measured(self, call: Invocation, x: object) -> Measure:
        if not isinstance(x, Tensor):
            predicted = self.prediction is not None
            return of_number(x, predicted) if isinstance(x, (int, float)) else _BLANK
        if id(x) not in call.measures:
            if x.dtype in FLOATS:
                narrow = self.prediction is not None and not self.prediction.is_wide(x)
                found = measure(x, self.ledger.fits if narrow else None)
            else:
                found = _of_mask(x, self.taints.mask_of(x))
                if call.traits.family in (F.DIVIDE, F.INVERT):
                    found = found._replace(zero=int((x == 0).sum()))
            call.measures[id(x)] = found
        return call.measures[id(x)]

    def _examine(self, call: Invocation, result: object, index: int) -> None:
        """The whole cost of a healthy operation is here, so it looks at the result alone."""
        suspect, found, fmt = False, _BLANK, None
        if isinstance(result, Tensor) and result.dtype in FLOATS:
            target = None
            if self.prediction is not None:
                if call.wide or (index and "norm" in call.traits.name):  # A norm's statistics.
                    self.prediction.mark(result)
                target = None if self.prediction.is_wide(result) else self.ledger.fits
                self._admit(result)
            found, fmt = measure(result, target), format_of(result.dtype, target)
            phase = "forward" if call.node is None else "backward"
            self.ledger.widen(self.places.module(call.node), phase, fmt, found.absmin, found.absmax)
            suspect = bool(found.bad) or _may_have_lost(call.traits, found, fmt)
        if suspect or (self.taints.live and any(map(self.taints.of, call.operands))):
            self._judge(call, result, index, found, fmt)
        elif call.traits.writes and self.taints.live and isinstance(result, Tensor):
            self.taints.set(result, None)

    def _judge(
        self, call: Invocation, result: object, index: int, found: Measure, fmt: Format | None
    ) -> None:
        traits, operands, born, mask = call.traits, call.operands, [], None
        self.saw_trouble |= bool(found.bad) or bool(self.taints.live)
        measures = [self._measured(call, x) for x in operands]
        if found.nan and not self.ledger.any_harmful():
            for x, each in zip(operands, measures):
                if each.nan and getattr(x, "dtype", None) in FLOATS and self.taints.of(x) is None:
                    self._inherit(call, x, each)
        taints = [self.taints.of(x) for x in operands]
        op = Operation(traits.name, traits.family, measures, found, fmt or _BY_DTYPE["float32"])
        if fmt is not None and isinstance(result, Tensor):
            op = self._with_exact(op, call, result, index)
            for finding in origins.find(op):
                site = self.places.site(traits.name, call.node)
                self.feeders.setdefault(site, self.places.finished)
                born.append(self.ledger.enter(site, op, finding, tainted=any(taints)))
        elif families.ranks(traits.name, traits.family):
            op = op._replace(family=F.RANK)
        elif isinstance(result, Tensor) and traits.family in ELEMENTWISE:
            mask = self._undefined(call, result)
            op = op._replace(result=_of_mask(result, mask))
        taint = flow.follow(op, taints, born)
        if traits.family is not F.INSPECT:
            for x in operands:
                self.taints.use(x)
        # A taint's way ends in a Python number, a stored gradient or a weight.
        stored = isinstance(call.node, _internals.AccumulateGrad)
        if taint is not None and isinstance(result, torch.nn.Parameter):
            taint.condemn()
        elif isinstance(result, Tensor) and not stored:
            self.taints.set(result, taint, mask)
        elif taint is not None:
            taint.condemn()

    def _with_exact(self, op: Operation, call: Invocation, result: Tensor, index: int) -> Operation:
        """`op`, with its result before rounding where that is worth the work."""
        if op.fmt != format_of(result.dtype):
            return op._replace(predicted=True, exact=op.result)
        if op.family is F.CAST and isinstance(source := call.operands[0], Tensor):
            source = source.expand(result.shape) if call.traits.writes else source
            source = source if source.dtype in FLOATS else source.float()
            return op._replace(exact=measure(source, op.fmt))
        narrow = result.dtype in NARROW
        lost = narrow and _may_have_lost(call.traits, op.result, op.fmt)
        if not call.repeatable or not (lost or (op.result.inf and any(origins.find(op)))):
            return op
        wider = torch.float32 if narrow else torch.float64
        results = call.widened(result.dtype, wider)[index:]
        if not results or results[0].dtype != wider:
            return op
        return op._replace(exact=measure(results[0], op.fmt))

    def _undefined(self, call: Invocation, result: Tensor) -> Tensor | None:
        """Which elements of an integer result stem from a cast of inf or NaN."""
        family, operands = call.traits.family, call.operands
        masks = [self.taints.mask_of(x) for x in operands]
        if family is F.CAST and operands[0].is_floating_point() and result.dtype != torch.bool:
            masks = [~torch.isfinite(operands[0].float())]
        if all(mask is None for mask in masks):
            return None
        return families.undefined(torch, family, operands, masks).expand(result.shape)

    def _inherit(self, call: Invocation, x: Tensor, found: Measure) -> None:
        fmt = format_of(x.dtype, self.ledger.fits if found.over else None)
        op = Operation(call.traits.name, F.OTHER, [], found, fmt, predicted=bool(found.over))
        born = [
            self.ledger.enter(self.places.site(op.name, call.node), op, finding)
            for finding in origins.inherited(found, op)
        ]
        if born:
            self.taints.set(x, flow.follow(op, [], born))
            self.taints.use(x)

    def condemn(self, x: Tensor) -> Measure:
        """`x` is a result."""
        taint = self.taints.of(x)
        found = measure(x) if x.dtype in FLOATS and storage_of(x) is not None else None
        if taint is not None:
            taint.condemn(found)
        return found or _BLANK

    def condemn_results(self, nest: object) -> bool:
        """Blames what is wrong in the tensors of `nest`. True if it holds other numbers too."""
        values = list(_nests.walk(nest)) if self.saw_trouble else []
        with _internals.no_dispatch():
            measures = [self.condemn(x) for x in values if isinstance(x, Tensor)]
        self.ledger.check_results(measures)
        return any(isinstance(value, (numbers.Number, np.ndarray)) for value in values)


def _may_have_lost(traits: Traits, result: Measure, fmt: Format) -> bool:
    """Whether to look for an underflow, or for a cast that saturated."""
    if not fmt.has_inf and traits.family is F.CAST and result.absmax == fmt.max:
        return True
    enough = result.zero and result.zero >= origins.LEAST_SHARE * (result.size - result.zero)
    return bool(enough) and traits.family in SHRINKING and bool(traits.reads)


def _of_mask(x: Tensor, mask: Tensor | None) -> Measure:
    """Integers whose undefined elements count as NaN."""
    return Measure(x.numel(), 0 if mask is None else int(mask.sum()))
