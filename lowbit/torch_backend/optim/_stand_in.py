"""The float32 copies that `stochastic` steps in a parameter's place, and their way back.

Resumed runs depend on the bits. Each write draws its own from the random stream at the step's key:
the weights' at the parameter's offset, and a state tensor's at that of the path (number, name).
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from lowbit._conversion import Conversion
from lowbit._op import Call
from lowbit._stream import Stream
from lowbit.formats import _BY_DTYPE
from lowbit.optimizers import _rounding
from lowbit.rounding._ops import CONVERT
from lowbit.torch_backend._state import is_dtensor
from lowbit.torch_backend._tensors import TENSORS
from lowbit.torch_backend.optim import _shards
from lowbit.torch_backend.optim._moments import NARROW, NARROW_MOMENTS, State

# Pairs that stay in float32. The largest of noisy values is too large (AMSGrad), and a difference
# of two may turn negative under a root (centered RMSprop).
_DELICATE = ({"exp_avg_sq", "max_exp_avg_sq"}, {"square_avg", "grad_avg"})


@dataclass
class StandIn:
    parameter: Tensor
    number: int
    key: int
    groups: list[State] = field(default_factory=list)  # Once for each time that it is listed.
    wide: Tensor = field(init=False)

    def widen(self, unscale: float) -> None:
        """A parameter that is wide already shares its memory with `wide`."""
        self.wide = _widened(self.parameter.detach()).requires_grad_(self.parameter.requires_grad)
        if type(self.parameter) is torch.nn.Parameter:  # Some optimizers read marks left on it.
            vars(self.wide).update(vars(self.parameter))
        self.widen_gradient(unscale)

    def widen_gradient(self, unscale: float) -> None:
        gradient = self.parameter.grad
        if gradient is not None:
            gradient = gradient.detach().to(self.wide.dtype)
            gradient = gradient if unscale == 1 else gradient * unscale
        self.wide.grad = gradient

    def widened_state(self, state: State) -> State:
        return {name: _widened(x) if isinstance(x, Tensor) else x for name, x in state.items()}

    def release(self) -> None:
        del self.wide

    @torch.no_grad()
    def write_weights(self) -> None:
        if self.parameter.dtype in NARROW:
            self._round(self.wide, self.parameter, _rounding.offset_of_number(self.number))
        elif not (is_dtensor(self.wide) or self.wide.is_set_to(self.parameter)):
            self.parameter.copy_(self.wide)  # The optimizer has assigned to `.data`.

    def write_state(self, wide: State, state: State) -> None:
        for name in state.keys() - wide.keys():
            del state[name]
        for name, x in wide.items():
            if not _is_kept_narrow(name, wide, self.parameter):
                state[name] = x
                continue
            if _form(state.get(name)) != (NARROW_MOMENTS, *_form(x)[1:]):
                state[name] = torch.empty_like(x, dtype=NARROW_MOMENTS)
            self._round(x, state[name], _rounding.offset_of_path([str(self.number), str(name)]))

    def _round(self, x: Tensor, out: Tensor, offset: int) -> None:
        stream, name = Stream((self.key, offset)), TENSORS.dtype_name(out)
        x, out = x.detach(), out.detach()
        if is_dtensor(out) and is_dtensor(x):
            torch.autograd.graph.increment_version(out)
            stream = _shards.stream_of(out, stream)
            x, out = _shards.placed_like(x, out).to_local(), out.to_local()
        plan = Conversion("encode", _BY_DTYPE[name], "float32", name, "stochastic")
        TENSORS._run(CONVERT, Call(plan, [x.float()], stream), [out])


def as_kept(state: State, parameter: Tensor) -> State:
    """A state from elsewhere, in the dtypes in which it is kept for `parameter`."""

    def converted(name: str, x: object) -> object:
        if not (isinstance(x, Tensor) and x.is_floating_point()) or name == "step":
            return x
        if _is_kept_narrow(name, state, parameter):
            return x.to(NARROW_MOMENTS)
        if parameter.dtype in NARROW or not parameter.is_floating_point():
            return _widened(x)
        return x.to(parameter.dtype) if x.shape == parameter.shape or x.ndim else _widened(x)

    return {name: converted(name, x) for name, x in state.items()}


def _is_kept_narrow(name: str, state: State, parameter: Tensor) -> bool:
    """True of floats for each element, row or column. Scalars and preconditioners stay wide."""
    x = state[name]
    return (
        parameter.dtype in NARROW
        and isinstance(x, Tensor)
        and x.dtype in (*NARROW, torch.float32)
        and x.layout is torch.strided
        and x.ndim == parameter.ndim > 0
        and name != "step"
        and all(size in (1, whole) for size, whole in zip(x.shape, parameter.shape))
        and not any(name in pair and pair <= state.keys() for pair in _DELICATE)
    )


def _form(x: object) -> tuple[object, ...]:
    return tuple(getattr(x, name, None) for name in ("dtype", "shape", "device", "placements"))


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in NARROW else x
