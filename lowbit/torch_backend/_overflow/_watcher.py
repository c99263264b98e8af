"""The dispatch mode that sees each operation of a real run, and hands it to the `Judge`.

``y = layer(x)`` reaches `entering`, then `__torch_dispatch__` for the weight's transpose and for
the product, and then `leaving`. The transpose is a view, which computes nothing. The product is
run, and its result is examined, and for `drift` sampled too.
"""

from __future__ import annotations

import numbers
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowbit._op import Loss
from lowbit.overflow import _nests
from lowbit.overflow._watching.families import F
from lowbit.overflow._watching.ledger import Ledger
from lowbit.overflow._watching.measure import Measure
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, Operator
from lowbit.torch_backend._overflow import _training
from lowbit.torch_backend._overflow._judge import Judge
from lowbit.torch_backend._overflow._measure import FLOATS, holds_floats, measure, unobserved
from lowbit.torch_backend._overflow._narrow import Narrow
from lowbit.torch_backend._overflow._places import Places
from lowbit.torch_backend._overflow._schemas import Invocation, Traits, decomposed, traits_of

_PLAIN = Tensor.__torch_dispatch__
_STEP = Traits("step", F.POINTWISE, torch.clone, reads=((0, "self"), (1, "gradient")))
_OF_SCALERS = (_training.CHECK, _training.UPDATE)
Rounding = tuple[Loss, Measure]  # That of one of lowbit's operators, and what it starts from.


def loss_of(call: Invocation) -> Loss | None:
    """What one of lowbit's operators declares. The call then takes the name that users know."""
    if call.traits.own is None:
        return None
    op, own_call = call.traits.own(call.args)
    loss = op.loss(own_call.plan)
    call.name = call.name if loss is None else loss.name
    return loss


class Watcher(_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, ledger: Ledger, model: nn.Module | None, narrow: Narrow | None = None
    ) -> None:
        super().__init__()
        self.ledger, self.places = ledger, Places(model)
        self.judge = Judge(ledger, self.places, narrow)
        self.judged: nn.Module | None = None  # The module whose outputs count as results.
        self.calls: list[AbstractContextManager[object]] = []  # Function modes to go with it.
        self._weights_before: dict[int, Measure] | None = None  # While lowbit's optimizer steps.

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
        kwargs, traits = kwargs or {}, traits_of(func)
        if traits.composite:
            with self:
                return decomposed(func, args, kwargs)
        if not traits.computes:
            return self._view(func, traits, args, kwargs)
        node = self.places.backward_node()
        if node is not None:
            self.judge.training.backward_ran = True
        elif self._weights_before is not None and self._is_in_own_step():
            return traits.run(*args, **kwargs)  # The whole step counts as one operation.
        return self._compute(Invocation(traits, args, kwargs, node))

    def _is_in_own_step(self) -> bool:
        """Not in its closure, nor after a step that raised, of which no hook tells."""
        computes = not torch.is_grad_enabled() and self.places.is_outside_modules
        return computes and self.judge.training.is_in_step()

    def _compute(self, call: Invocation) -> object:
        self.places.note_new_nodes()
        rounding = self._prepare(call)
        returned = self._run(call)
        self._examine(call, returned, rounding)
        return returned

    def _run(self, call: Invocation) -> object:
        return call.traits.run(*call.args, **call.kwargs)

    def _prepare(self, call: Invocation) -> Rounding | None:
        traits = call.traits
        if traits.writes or traits.family is F.CLAMP:
            self.judge.prepare(call)
        loss = traits.own and loss_of(call)
        return loss and (loss, self.judge.prepare_rounding(call, call.operands[0], loss))

    def _examine(self, call: Invocation, returned: object, rounding: Rounding | None) -> None:
        self.ledger.operations += 1
        if rounding is not None:
            results: list[Any] = list(call.results(returned))
            self.judge.examine_rounding(call, results, *rounding)
            for index, result in enumerate(results):
                self._saw(call, result, index)
        elif type(returned) is Tensor and not call.traits.writes:
            self._examine_one(call, returned, 0)
        else:
            for index, result in enumerate(call.results(returned)):
                self._examine_one(call, result, index)
            if call.name in _OF_SCALERS:
                self.judge.training.after_scaler(call)

    def _examine_one(self, call: Invocation, result: object, index: int) -> None:
        self.judge.examine(call, result, index)
        self._saw(call, result, index)

    def _saw(self, call: Invocation, result: object, index: int) -> None:
        """For a subclass: `result` has been examined."""

    def _view(self, func: Operator, traits: Traits, args: Args, kwargs: Kwargs) -> object:
        self.places.note_new_nodes()
        result = traits.run(*args, **kwargs)
        if self.judge.taints.live and func.is_view and isinstance(args[0], Tensor):
            self._viewed(args[0], result)
        if traits.name == "lift_fresh" and holds_floats(result) and result.ndim:
            self.judge.taints.note_import()
        return result

    def _viewed(self, source: Tensor, result: object) -> None:
        if isinstance(_internals.current_node(), _internals.AccumulateGrad):
            self.judge.condemn(self.judged_as(source))
        elif not isinstance(result, Tensor) or result.numel() < source.numel():
            self.judge.taints.use(self.judged_as(source))

    def judged_as(self, x: Tensor) -> Tensor:
        """The tensor whose values the judge has seen for the program's `x`."""
        return x

    def entering(self, module: nn.Module) -> None:
        if self.places.is_outside_modules:
            self.judge.training.before_model()
        self.places.enter(module)

    def leaving(self, module: nn.Module, output: object) -> None:
        self.places.leave()
        if self.judge.taints.live:
            self._condemn_state([module])
        if module is self.judged:
            self.condemn_results(output)

    def before_step(self, optimizer: Optimizer, frame: FrameType) -> None:
        """`frame` is that of the step."""
        self.judge.training.step_frame, self._weights_before = frame, None
        if _training.is_lowbits(optimizer):
            with unobserved():
                weights = [x for x in _training.parameters_of(optimizer) if x.dtype in FLOATS]
                local = {id(x): self.judged_as(_training.local(x)) for x in weights}
                self._weights_before = {key: measure(x) for key, x in local.items()}

    def after_step(self, optimizer: Optimizer) -> None:
        before, self._weights_before = self._weights_before, None
        with unobserved():
            for weight in _training.parameters_of(optimizer) if before else ():
                if before is not None and weight.grad is not None and id(weight) in before:
                    self._stepped(weight, optimizer.state.get(weight, {}), before[id(weight)])
            if self.judge.taints.live:
                self._condemn_tensors(list(_nests.walk(list(optimizer.state.values()))))
            self.judge.training.after_step(optimizer)

    def _stepped(self, weight: Tensor, state: dict[str, object], before: Measure) -> None:
        assert weight.grad is not None
        gradient, weight = self.judged_as(_training.local(weight.grad)), _training.local(weight)
        self.ledger.operations += 1
        call = Invocation(_STEP, (weight, gradient), {}, None)
        self.judge.examine_step(call, self._rewritten(call, weight), before)
        self._saw(Invocation(_STEP, (weight, gradient), {}, None), weight, 0)
        call.truth = None
        for x in () if self.ledger.harmed else _training.floats_in(state):
            self.judge.examine_step(call, x, Measure())

    def _rewritten(self, call: Invocation, weight: Tensor) -> Tensor:
        """`judged_as`, for a weight that was written where no operator shows."""
        return weight

    def _condemn_state(self, modules: list[nn.Module]) -> None:
        buffers = [x for module in modules for x in _internals.buffers_of(module).values()]
        if buffers:
            with unobserved():
                self._condemn_tensors(buffers)

    def _condemn_tensors(self, values: list[Any]) -> None:
        for x in (self.judged_as(x) for x in values if isinstance(x, Tensor)):
            if self.judge.taints.of(x) is not None:
                self.judge.condemn(x)

    def condemn_results(self, nest: object) -> bool:
        """Blames what is wrong in the tensors of `nest`. True if it holds other numbers too."""
        if not self.judge.saw_trouble:
            return False
        with unobserved():
            values = list(_nests.walk(nest))
            tensors = [self.judged_as(x) for x in values if isinstance(x, Tensor)]
            self.ledger.check_results([self.judge.condemn(x) for x in tensors])
        return any(isinstance(value, (numbers.Number, np.ndarray)) for value in values)

    def finish(self, dropped_too: bool) -> None:
        """Blames what is left in buffers, and what nothing has used."""
        if self.judge.taints.live:
            self._condemn_state(self.places.modules())
        self.judge.taints.condemn_unused(dropped_too)
