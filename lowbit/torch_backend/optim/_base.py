"""What AdamW and SGD share: the walk over the parameters, the seed, and saving and loading."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Callable

import numpy as np
import torch

from lowbit import _interrupts
from lowbit._arguments import as_uint64
from lowbit.optimizers import _rounding
from lowbit.optimizers._rules import Rule
from lowbit.torch_backend import _internals
from lowbit.torch_backend.optim import _update

_STEP = torch.float64  # torch's optimizers can load it, and unlike float32 it counts past 2**24.
_State = dict[str, Any]


@dataclass
class _Uncast:
    """A parameter's saved state, hidden from torch, which would cast it to the weights' dtype."""

    state: _State


class StochasticOptimizer(torch.optim.Optimizer):
    _MOMENTS: tuple[str, ...]
    # A GradScaler then sets `grad_scale` and `found_inf`, and doesn't refuse float16 gradients.
    _step_supports_amp_scaling = True

    def _moment_names(self, group: _State) -> tuple[str, ...]:
        raise NotImplementedError

    def _rule(self, group: _State, factor: float, step: int, new: bool) -> Rule:
        """`factor` multiplies the gradients. `new` tells that the moments are yet to be made."""
        raise NotImplementedError

    def _set_default_seed(self, seed: int) -> None:
        self.defaults["seed"] = as_uint64("seed", seed)
        for group in self.param_groups:
            group["seed"] = as_uint64("seed", group.get("seed", seed))

    def state_dict(self) -> _State:
        """torch's, with NumPy's numbers as Python's: `torch.load` refuses those."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group.update({name: as_python(value) for name, value in group.items()})
        return saved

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
            updates, parameters, counters = self._checked_updates(), [], []
            try:
                for update, parameter, state, is_new in updates:
                    update()
                    parameters.append(parameter)
                    counters.append(state["step"])
                    if is_new:
                        self.state[parameter].update(state)
            finally:  # If one fails, as for want of memory, those before it are counted.
                if counters:
                    torch.autograd.graph.increment_version(parameters)
                    _internals.add_to_each(counters, _step_tensor(1), alpha=1)
        return loss

    def _checked_updates(self) -> list[tuple[Callable[[], object], torch.Tensor, _State, bool]]:
        """Each with its parameter, its state, and whether that is yet to be kept."""
        loss_scale = getattr(self, "grad_scale", None)
        unscale = 1.0 if loss_scale is None else 1 / float(loss_scale)
        updates, number = [], -1
        new_states: dict[int, _State] = {}
        for group in self.param_groups:
            seed, names = as_uint64("seed", group["seed"]), self._moment_names(group)
            factor = -unscale if group["maximize"] else unscale
            rules: dict[tuple[float, bool], tuple[Rule, int]] = {}
            for parameter in group["params"]:
                number += 1
                gradient = parameter.grad
                if gradient is None:
                    continue
                state = new_states.get(id(parameter)) or self.state.get(parameter, {})
                added = _missing_state(parameter, state, names)
                if added:
                    state = new_states[id(parameter)] = {**state, **added}
                kind = state["step"].item(), bool(added and names) and names[0] in added
                if kind not in rules:
                    step = int(kind[0]) + 1
                    rules[kind] = self._rule(group, factor, step, kind[1]), _step_key(seed, step)
                tensors = [parameter, gradient, *map(state.__getitem__, names)]
                update = _update.prepare(*rules[kind], tensors, number)
                updates.append((update, parameter, state, bool(added)))
        return updates

    def load_state_dict(self, state_dict: _State) -> None:
        """Loads a copy of this optimizer's state, or of that of its counterpart in torch."""
        last_hook = self.register_load_state_dict_pre_hook(lambda _, saved: self._protected(saved))
        try:
            super().load_state_dict(state_dict)
        finally:
            last_hook.remove()

    def _protected(self, state_dict: _State) -> _State:
        groups, states = [*state_dict["param_groups"]], {**state_dict["state"]}
        for index, (saved, group) in enumerate(zip(groups, self.param_groups)):
            groups[index] = {"seed": group["seed"], **saved}
            for name, parameter in zip(saved["params"], group["params"]):
                if states.get(name):
                    states[name] = _Uncast(self._copied(states[name], parameter))
        return {**state_dict, "param_groups": groups, "state": states}

    def _copied(self, saved: _State, parameter: torch.Tensor) -> _State:
        state = {**saved, "step": _step_tensor(float(saved.get("step", 0)))}
        dtype, layout = _update.moment_dtype(parameter), torch.contiguous_format
        for name in self._MOMENTS:
            if state.get(name) is not None:
                moment = state[name].detach()
                state[name] = moment.to(parameter.device, dtype, copy=True, memory_format=layout)
        return state

    def __setstate__(self, state: _State) -> None:
        states = state["state"]
        states.update({key: v.state for key, v in states.items() if isinstance(v, _Uncast)})
        super().__setstate__(state)


def as_python(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(as_python, value))
    return value.item() if isinstance(value, np.generic) else value


def refuse_unsupported(**options: bool) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(
                f"{name}=True is not supported, as the step runs outside autograd and CUDA "
                "graphs: leave it out, or use torch's optimizer"
            )


def _missing_state(parameter: torch.Tensor, state: _State, names: tuple[str, ...]) -> _State:
    added = {} if "step" in state else {"step": _step_tensor(0)}
    for name in names:
        if state.get(name) is None:
            added[name] = torch.zeros_like(
                parameter,
                dtype=_update.moment_dtype(parameter),
                memory_format=torch.contiguous_format,
            )
    return added


def _step_tensor(step: float) -> torch.Tensor:
    return torch.tensor(step, dtype=_STEP, device="cpu")


@functools.lru_cache(maxsize=64)
def _step_key(seed: int, step: int) -> int:
    high, low = _rounding.step_key(divmod(seed, 2**32), divmod(step, 2**32))
    return (high % 2**32) << 32 | low % 2**32
