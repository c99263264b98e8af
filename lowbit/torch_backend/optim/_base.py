"""What AdamW and SGD share: a step that checks everything before it writes, and the seed."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from lowbit import _interrupts, _native
from lowbit._arguments import as_uint64
from lowbit.optimizers import _rounding
from lowbit.optimizers._rules import Rule
from lowbit.torch_backend.optim import _moments
from lowbit.torch_backend.optim._moments import State
from lowbit.torch_backend.optim._saving import KeepsDtypes
from lowbit.torch_backend.optim._work import Checked, Group, Work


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
            # If some work fails, as for want of memory, that before it is complete.
            for work in self._listed_work(new_states):
                work.run()
                for parameter in work.parameters if new_states else ():
                    if state := new_states.get(id(parameter)):
                        self.state[parameter].clear()
                        self.state[parameter].update(state)
        return loss

    def _listed_work(self, new_states: dict[int, State]) -> list[Work]:
        """Fills `new_states` with those that are to be kept after the step, by parameter's id."""
        checked: dict[int, Checked] = vars(self).setdefault("_checked", {})
        if not _native.enabled:
            checked.clear()
        listed, first, state_of = [], 0, self.state.get
        for group in self.param_groups:
            names, params = self._state_names(group), group["params"]
            gradients = [parameter.grad for parameter in params]
            places = [place for place, gradient in enumerate(gradients) if gradient is not None]
            listed += Group(
                [first + place for place in places],
                [params[place] for place in places],
                [gradients[place] for place in places],
                [state_of(params[place]) or {} for place in places],
                names,
                functools.cache(functools.partial(self._rule_and_key, group)),
            ).work(checked, new_states)
            first += len(params)
        return listed

    def _rule_and_key(self, group: State, step: int, new: bool) -> tuple[Rule, int]:
        factor = -self._unscale() if group["maximize"] else self._unscale()
        return self._rule(group, factor, step, new), step_key(
            as_uint64("seed", group["seed"]), step
        )


@functools.lru_cache(maxsize=64)
def step_key(seed: int, step: int) -> int:
    high, low = _rounding.step_key(divmod(seed, 2**32), divmod(step, 2**32))
    return (high % 2**32) << 32 | low % 2**32
