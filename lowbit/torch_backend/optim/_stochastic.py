"""Has any optimizer compute on float32 copies of 16-bit parameters, and rounds what it writes.

``stochastic(torch.optim.Adam([a, b]))`` gives that object a subclass of Adam with the `step` below.
That copies `a`, its gradient and its state to float32, shows the optimizer those copies in place of
all its parameters, and calls Adam's own step. It rounds the copies back, drops them, and goes on to
`b`. An optimizer that may compute across parameters, such as a norm, is shown all of them at once.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Callable, SupportsIndex

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowbit import _interrupts
from lowbit._arguments import as_uint64
from lowbit.torch_backend import _internals
from lowbit.torch_backend.optim import _update
from lowbit.torch_backend.optim._base import step_key
from lowbit.torch_backend.optim._moments import State
from lowbit.torch_backend.optim._saving import KeepsDtypes, refuse_unsupported
from lowbit.torch_backend.optim._stand_in import StandIn, as_kept

# Modules whose optimizers are known to step each parameter on its own.
_SEPARABLE = ("torch.optim.", "transformers.optimization.")
_LEAST_BUNDLE = 2**16  # Elements. Small parameters share a call of the optimizer's step.
_KEYS = ("rounding_seed", "rounding_step")


class Stochastic(KeepsDtypes):
    _plain: type[Optimizer]
    """The class that the optimizer had."""
    _separable: bool

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """The optimizer's own step. Ctrl-C takes effect when it is complete."""
        loss = None
        if closure is not None and self._separable:
            with torch.enable_grad():
                loss, closure = closure(), None
        if getattr(self, "found_inf", False):
            return loss
        with _interrupts.held(), torch.no_grad():
            for bundle in self._bundles(self._stand_ins()):
                result = self._step_bundle(bundle, closure)
                loss = loss if closure is None else result
        return loss

    def _stand_ins(self) -> list[StandIn]:
        """One for each parameter that takes part, yet without copies. It counts the step."""
        found: dict[int, StandIn] = {}
        number = -1
        for group in self.param_groups:
            refuse_unsupported(**{key: group.get(key) for key in ("capturable", "differentiable")})
            seed, step = (as_uint64(key, group.get(key, 0)) for key in _KEYS)
            for parameter in group["params"]:
                number += 1
                if parameter.grad is not None:
                    _update.check_parameter(number, parameter, parameter.grad)
                if parameter.grad is not None or not self._separable:
                    new = StandIn(parameter, number, step_key(seed, step + 1))
                    found.setdefault(id(parameter), new).groups.append(group)
        for group in self.param_groups:
            group["rounding_step"] = group.get("rounding_step", 0) + 1
        return list(found.values())

    def _bundles(self, stand_ins: list[StandIn]) -> list[list[StandIn]]:
        if not self._separable:
            return [stand_ins]
        bundles: list[list[StandIn]] = []
        room = -1
        for each in stand_ins:
            if each.parameter.numel() > room:
                bundles.append([])
                room = _LEAST_BUNDLE
            bundles[-1].append(each)
            room -= each.parameter.numel()
        return bundles

    def _step_bundle(self, bundle: list[StandIn], closure: Callable[[], Any] | None) -> object:
        unscale = self._unscale()
        states: dict[Any, Any] = defaultdict(dict)
        if not self._separable:  # It may keep state that is no parameter's.
            states.update({k: v for k, v in self.state.items() if not isinstance(k, Tensor)})
        lists: dict[int, list[Tensor]] = defaultdict(list)
        for each in bundle:
            each.widen(unscale)
            if each.parameter in self.state:
                states[each.wide] = each.widened_state(self.state[each.parameter])
            for group in each.groups:
                lists[id(group)].append(each.wide)
        groups = [x for x in self.param_groups if id(x) in lists or not self._separable]
        real = self.param_groups, [group["params"] for group in self.param_groups], self.state

        def on_the_model() -> object:
            assert closure is not None
            for each in bundle:
                each.write_weights()
            with self._showing(*real), torch.enable_grad():
                loss = closure()
            for each in bundle:
                each.widen_gradient(unscale)
            return loss

        step = _without_hooks(self._plain.step)
        with self._showing(groups, [lists[id(group)] for group in groups], states):
            result = step(self) if closure is None else step(self, on_the_model)
        for each in bundle:
            each.write_weights()
            if each.wide in states:
                each.write_state(states.pop(each.wide), self.state[each.parameter])
            each.release()
        self.state.update(states)
        return result

    @contextlib.contextmanager
    def _showing(
        self, groups: list[State], lists: list[list[Tensor]], states: dict[Any, Any]
    ) -> Iterator[None]:
        """Has the optimizer see only these, and no loss scale, which a fused step would apply."""
        names = ("param_groups", "state", "grad_scale", "found_inf")
        attributes = {name: vars(self).pop(name) for name in names if name in vars(self)}
        before = [group["params"] for group in groups]
        try:
            vars(self).update(param_groups=groups, state=states)
            for group, parameters in zip(groups, lists):
                group["params"] = parameters
            yield
        finally:
            vars(self).update(attributes)
            for group, parameters in zip(groups, before):
                group["params"] = parameters

    def _loaded_group(self, saved: State, own: State) -> State:
        return {**{key: own.get(key, 0) for key in _KEYS}, **saved}

    def _loaded_state(self, saved: State, group: State, parameter: Tensor) -> State:
        def copied(name: str, x: Tensor) -> Tensor:
            is_counter = name == "step" and not group.get("fused")  # As torch has it.
            return x.detach().to(x.device if is_counter else parameter.device, copy=True)

        state = {
            name: _internals.tree_map_only(Tensor, functools.partial(copied, name), value)
            for name, value in saved.items()
        }
        return as_kept(state, parameter)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        """A pickle holds the plain optimizer, and a call of the public `stochastic`."""
        from lowbit.torch_backend.optim import stochastic

        plain = object.__new__(self._plain)
        vars(plain).update(vars(self))
        vars(plain).pop("step", None)  # A scheduler's wrapper.
        return functools.partial(stochastic, separable=self._separable), (plain,)


def convert(optimizer: Optimizer, separable: bool | None) -> None:
    """Makes `optimizer` stochastic in place. If it is refused, it is left as it was."""
    plain: Any = type(optimizer)
    _check(optimizer)
    if separable is None:
        separable = f"{plain.step.__module__}.".startswith(_SEPARABLE)
    is_watched = "step" in vars(optimizer)
    optimizer.__class__ = _subclass(plain, separable)
    Optimizer.__setstate__(optimizer, {})  # torch puts its hooks around the new class's step.
    if is_watched:
        _internals.tell_scheduler_of_steps(optimizer)
    for settings in (optimizer.defaults, *optimizer.param_groups):
        for key in _KEYS:
            settings.setdefault(key, 0)
    for parameter, state in optimizer.state.items():
        if isinstance(parameter, Tensor):
            state.update(as_kept(state, parameter))


def _check(optimizer: Optimizer) -> None:
    def refuse(reason: str) -> TypeError:
        return TypeError(f"stochastic can't serve {type(optimizer).__name__}: {reason}")

    if isinstance(optimizer, torch.optim.LBFGS):
        raise refuse(
            "it learns from the differences between steps, which rounding would swamp. Keep its "
            "parameters in float32"
        )
    parameters = {id(x) for group in optimizer.param_groups for x in group["params"]}
    for name, value in vars(optimizer).items():
        if name in ("param_groups", "state"):
            continue
        held = _internals.tree_leaves([value, [*value] if isinstance(value, (dict, set)) else []])
        if any(isinstance(x, Optimizer) for x in held):
            raise refuse(f"it wraps the optimizer `{name}`. Make that one stochastic instead")
        if any(id(x) in parameters or isinstance(x, torch.nn.Module) for x in held):
            raise refuse(f"it reaches its parameters through `{name}`, past their float32 copies")
    if "step" in vars(optimizer) and not _internals.is_schedulers_wrapper(optimizer.step):
        raise refuse("its `step` has been replaced. Call stochastic before whatever did that")
    try:
        inspect.signature(type(optimizer).step).bind(optimizer)
    except TypeError as error:
        raise refuse(f"its `step` needs arguments ({error})") from None
    for group in optimizer.param_groups:
        refuse_unsupported(**{key: group.get(key) for key in ("capturable", "differentiable")})


def _without_hooks(step: Any) -> Callable[..., object]:
    """They have run once already, around the whole step."""
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


@functools.cache
def _subclass(plain: type[Optimizer], separable: bool) -> type[Optimizer]:
    members = {
        "_plain": plain,
        "_separable": separable,
        "step": torch.compiler.disable(Stochastic.step),
    }
    return type(f"Stochastic{plain.__name__}", (Stochastic, plain), members)
