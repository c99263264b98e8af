"""What AdamW and SGD share: the walk over the parameters, and the seed.

A step first checks every parameter and lists the work, and only then writes. A model may have
thousands of small parameters, whose checks would cost more than their arithmetic. So neighbours go
to the core in one call, and one that lies where it did at the last step is not checked again.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from lowbit import _interrupts, _native
from lowbit._arguments import as_uint64
from lowbit.optimizers import _rounding
from lowbit.optimizers._ops import run_tasks
from lowbit.optimizers._rules import Rule
from lowbit.torch_backend import _internals
from lowbit.torch_backend._kernels import HOST
from lowbit.torch_backend.optim import _moments, _update
from lowbit.torch_backend.optim._moments import State
from lowbit.torch_backend.optim._saving import KeepsDtypes


class _Checked(NamedTuple):
    """A parameter at the last step. Both are None unless the core took it as it was."""

    mark: list[object] | None = None
    task: bytes | None = None


_UNCHECKED = _Checked()


@dataclass
class _Work:
    """Neighbours with one rule: any number for the core, or one that has a function of its own."""

    rule: Rule
    key: int
    function: Callable[[], object] | None = None
    tasks: list[bytes] = field(default_factory=list)
    gradients: list[int] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    def run(self) -> None:
        if self.function is None:
            run_tasks(HOST, self.rule, self.key, self.tasks, self.gradients)
        else:
            self.function()


class StochasticOptimizer(KeepsDtypes):
    _MOMENTS: tuple[str, ...]

    def _state_names(self, group: State) -> tuple[str, ...]:
        """Those of the tensors that a step takes. It refuses a group that makes no sense."""
        raise NotImplementedError

    def _rule(self, group: State, factor: float, step: int, new: bool) -> Rule:
        """`factor` multiplies the gradients. `new` tells that the moments were yet to be made."""
        raise NotImplementedError

    def _set_default_seed(self, seed: int) -> None:
        self.defaults["seed"] = as_uint64("seed", seed)
        for group in self.param_groups:
            group["seed"] = as_uint64("seed", group.get("seed", seed))

    def _loaded_group(self, saved: State, own: State) -> State:
        group = {"seed": own["seed"], **saved}
        if own.get("state_bits") and not saved.get("state_bits"):
            group["state_bits"] = own["state_bits"]
        self._state_names(group)
        return group

    def _loaded_state(self, saved: State, group: State, parameter: Tensor) -> State:
        names = self._state_names(group)
        return _moments.loaded(saved, names, self._MOMENTS, parameter)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. If any is refused, none is changed.

        Ctrl-C takes effect when the step is complete.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if getattr(self, "found_inf", False):
            return loss
        with _interrupts.held(), torch.no_grad():
            new_states: dict[int, State] = {}
            parameters: list[Tensor] = []
            states: list[State] = []
            try:
                for work in self._listed_work(new_states):
                    work.run()
                    parameters += work.parameters
                    states += work.states
            finally:  # If some fails, as for want of memory, that before it is counted.
                self._count(parameters, states, new_states)
        return loss

    def _count(self, parameters: list[Tensor], states: list[State], new: dict[int, State]) -> None:
        if not parameters:
            return
        torch.autograd.graph.increment_version(parameters)
        counters = [state["step"] for state in states]
        _internals.add_to_each(counters, _moments.step_tensor(1), alpha=1)
        for parameter in parameters if new else ():
            if id(parameter) in new:
                self.state[parameter].clear()
                self.state[parameter].update(new[id(parameter)])

    def _listed_work(self, new_states: dict[int, State]) -> list[_Work]:
        """Fills `new_states` with those that are to be kept after the step, by parameter's id."""
        loss_scale = getattr(self, "grad_scale", None)
        unscale = 1.0 if loss_scale is None else 1 / float(loss_scale)
        checked: dict[int, _Checked] = vars(self).setdefault("_checked", {})
        if not _native.enabled:
            checked.clear()
        listed: list[_Work] = []
        number, state_of = -1, self.state.get
        for group in self.param_groups:
            seed, names = as_uint64("seed", group["seed"]), self._state_names(group)
            factor = -unscale if group["maximize"] else unscale
            open_to = None  # The kind of parameter that the last work has room for.
            # A parameter that is listed twice takes two steps, as in torch.
            has_twins = len(set(map(id, group["params"]))) < len(group["params"])
            repeats: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)
            for parameter in group["params"]:
                number += 1
                gradient = parameter.grad
                if gradient is None:
                    continue
                state, is_new = state_of(parameter) or {}, False
                mark, task = checked.get(number, _UNCHECKED)
                if mark is None or mark != _mark(parameter, gradient, state, names):
                    is_new = bool(names) and state.get(names[0]) is None
                    state, tensors = _checked(number, parameter, state, names, new_states)
                    task = _update.task_for(number, tensors)
                    mark = None if task is None else _mark(parameter, gradient, state, names)
                    checked[number] = _Checked(mark, task)
                step = state["step"].item() + 1
                if has_twins:
                    step += next(repeats[id(parameter)])
                if task is None or open_to != (step, is_new):
                    work = _Work(self._rule(group, factor, int(step), is_new), step_key(seed, step))
                    listed.append(work)
                    open_to = None if task is None else (step, is_new)
                if task is None:
                    work.function = _update.prepare(work.rule, work.key, tensors, number)
                else:
                    work.tasks.append(task)
                    work.gradients.append(gradient.data_ptr())
                work.parameters.append(parameter)
                work.states.append(state)
        return listed


def _checked(
    number: int, parameter: Tensor, state: State, names: tuple[str, ...], new: dict[int, State]
) -> tuple[State, list[Tensor]]:
    """The complete state, and the tensors that a step takes."""
    assert parameter.grad is not None
    _update.check_parameter(number, parameter, parameter.grad)
    complete = new.get(id(parameter)) or _moments.completed(state, names, parameter)
    if complete is not state:
        new[id(parameter)] = complete
    moments = [complete[name] for name in names]
    _update.check_state(number, parameter, names, *moments)
    return complete, [parameter, parameter.grad, *moments]


def _mark(
    parameter: Tensor, gradient: Tensor, state: State, names: tuple[str, ...]
) -> list[object] | None:
    """What must be as it was for a task to hold. A new gradient may lie anywhere."""
    try:
        mark = [
            parameter.data_ptr(), parameter.shape, parameter.dtype, parameter.is_contiguous(),
            type(gradient), gradient.shape, gradient.dtype, gradient.is_contiguous(),
            gradient.is_cpu, gradient.is_neg(), gradient.storage_offset(),
            gradient.untyped_storage().nbytes(), "step" in state,
        ]  # fmt: skip
        for name in names:
            moment = state[name]
            mark += moment.data_ptr(), moment.nbytes
    except (AttributeError, KeyError, RuntimeError):  # A moment is gone, or a tensor is sparse.
        return None
    return mark


@functools.lru_cache(maxsize=64)
def step_key(seed: int, step: float) -> int:
    high, low = _rounding.step_key(divmod(seed, 2**32), divmod(int(step), 2**32))
    return (high % 2**32) << 32 | low % 2**32
