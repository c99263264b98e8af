"""What all the optimizers here do about saving and loading, and about options they can't serve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from lowbit.torch_backend.optim._moments import State


@dataclass
class _Uncast:
    """A parameter's saved state, hidden from torch, which would cast it to the weights' dtype."""

    state: State


class KeepsDtypes(torch.optim.Optimizer):
    # A GradScaler then sets `grad_scale` and `found_inf`, and doesn't refuse float16 gradients.
    _step_supports_amp_scaling = True

    def _unscale(self) -> float:
        """What undoes a GradScaler's scale."""
        loss_scale = getattr(self, "grad_scale", None)
        return 1.0 if loss_scale is None else 1 / float(loss_scale)

    def _loaded_group(self, saved: State, own: State) -> State:
        raise NotImplementedError

    def _loaded_state(self, saved: State, group: State, parameter: torch.Tensor) -> State:
        """A copy that shares no tensor with `saved`."""
        raise NotImplementedError

    def state_dict(self) -> State:
        """torch's, with NumPy's numbers as Python's: `torch.load` refuses those."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            group.update({name: as_python(value) for name, value in group.items()})
        return saved

    def load_state_dict(self, state_dict: State) -> None:
        """Loads a copy of this optimizer's state, or of that of its counterpart in torch."""
        last_hook = self.register_load_state_dict_pre_hook(lambda _, saved: self._protected(saved))
        try:
            super().load_state_dict(state_dict)
        finally:
            last_hook.remove()

    @torch.no_grad()
    def _protected(self, state_dict: State) -> State:
        groups, states = [*state_dict["param_groups"]], {**state_dict["state"]}
        for index, (saved, own) in enumerate(zip(groups, self.param_groups)):
            group = groups[index] = self._loaded_group(saved, own)
            for name, parameter in zip(saved["params"], own["params"]):
                if state := state_dict["state"].get(name):
                    states[name] = _Uncast(self._loaded_state(state, group, parameter))
        return {**state_dict, "param_groups": groups, "state": states}

    def __setstate__(self, state: State) -> None:
        states = state["state"]
        states.update({key: v.state for key, v in states.items() if isinstance(v, _Uncast)})
        super().__setstate__(state)


def as_python(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(as_python, value))
    return value.item() if isinstance(value, np.generic) else value


def refuse_unsupported(**options: object) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(
                f"{name}=True is not supported, as the step runs outside autograd and CUDA "
                "graphs: leave it out, or use torch's optimizer"
            )
