"""Optimizers that train 16-bit weights without a float32 copy, by rounding stochastically."""

from __future__ import annotations

from typing import Any, TypeVar

import torch

from lowbit._arguments import as_bool, as_uint64, kind_of
from lowbit.optimizers import _blocks, _rules
from lowbit.torch_backend.optim import _moments, _stochastic
from lowbit.torch_backend.optim._base import StochasticOptimizer
from lowbit.torch_backend.optim._saving import as_python, refuse_unsupported

# They are defined here because a pickled optimizer names its class's module.
__all__ = ["SGD", "AdamW", "stochastic"]

_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


def stochastic(
    optimizer: _Optimizer, seed: int = 0, *, separable: bool | None = None
) -> _Optimizer:
    """Has any optimizer step in float32, and round its 16-bit writes stochastically.

    The state of bfloat16 and float16 parameters is bfloat16. `optimizer` is changed in place and
    returned, and is still an instance of its class. LBFGS, and optimizers that wrap another, are
    refused. This module's own are stochastic already: they only take a `seed` other than 0.

    Args:
        seed: As in `AdamW`. Each group holds it as `rounding_seed`, and so does `state_dict`.
        separable: Whether the optimizer steps each parameter without regard to the others. Then
            only one is in float32 at a time, and else all are. By default it is true for the
            optimizers of torch and transformers.

    >>> weight = torch.nn.Parameter(torch.ones(10_000, dtype=torch.bfloat16))
    >>> optimizer = stochastic(torch.optim.Adamax([weight], lr=1e-3))
    >>> weight.grad = -torch.ones_like(weight)
    >>> for _ in range(100):
    ...     optimizer.step()
    >>> print(f"{weight.float().mean():.2f}")
    1.10
    """
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer, got {kind_of(optimizer)}: pass an "
            "instance, as in stochastic(torch.optim.Adam(model.parameters()))"
        )
    seed = as_uint64("seed", seed)
    separable = None if separable is None else as_bool("separable", separable, "None")
    if not isinstance(optimizer, (StochasticOptimizer, _stochastic.Stochastic)):
        _stochastic.convert(optimizer, separable)
    elif separable is not None and separable != getattr(optimizer, "_separable", separable):
        raise ValueError(
            f"optimizer is stochastic already, with separable={not separable}: pass "
            "separable in the first call"
        )
    if seed:
        name = "seed" if isinstance(optimizer, StochasticOptimizer) else "rounding_seed"
        for settings in (optimizer.defaults, *optimizer.param_groups):
            settings[name] = seed
    return optimizer


class AdamW(StochasticOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, computing in float32 and rounding each 16-bit write stochastically.

    The moments of bfloat16 and float16 parameters are bfloat16, which makes 6 bytes a parameter.
    Wider parameters are updated as torch updates them. The other arguments are torch's, except
    that `foreach` and `fused` change nothing, and `capturable` and `differentiable` are refused.

    Args:
        seed: An int in [0, 2**64). With the step, a parameter's place among the optimizer's
            parameters and an element's index, it decides the random bits. Give replicas the same
            one. Like `lr`, it can be set for each group, and `state_dict` holds it.
        state_bits: 8 keeps both moments in block-scaled FP8, whatever the parameters' dtype, at
            2.06 bytes a parameter. It too can be set for each group. It excludes `amsgrad`.

    >>> weight = torch.nn.Parameter(torch.ones(10_000, dtype=torch.bfloat16))
    >>> optimizer = AdamW([weight], lr=1e-4, weight_decay=0)  # A step is 1/39 of the spacing.
    >>> weight.grad = torch.ones_like(weight)
    >>> for _ in range(1000):
    ...     optimizer.step()
    >>> print(f"{weight.float().mean():.2f}")
    0.90
    """

    _MOMENTS = _moments.ADAM

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float | torch.Tensor, float | torch.Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int = 0,
        state_bits: int | None = None,
    ) -> None:
        refuse_unsupported(capturable=capturable, differentiable=differentiable)
        lr, betas = as_python(lr), as_python(tuple(betas))  # torch refuses NumPy's betas.
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
        self._set_default_seed(seed)
        if _blocks.is_wanted(state_bits):  # Else the groups keep the keys that saved runs have.
            self.defaults["state_bits"] = 8
            for group in self.param_groups:
                group.setdefault("state_bits", 8)
        for group in self.param_groups:
            self._state_names(group)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            self._state_names(param_group)
        except ValueError:
            self.param_groups.pop()
            raise

    def _state_names(self, group: dict[str, Any]) -> tuple[str, ...]:
        _blocks.check_version(group.get("state_version", _blocks.VERSION))
        if not _blocks.is_wanted(group.get("state_bits")):
            return self._MOMENTS[: 3 if group.get("amsgrad") else 2]
        if group.get("amsgrad"):
            raise ValueError(
                "amsgrad=True can't have state_bits=8, as the largest of noisy moments is far too "
                "large: leave out one of the two"
            )
        group["state_version"] = _blocks.VERSION
        return _moments.IN_BLOCKS

    def _rule(self, group: dict[str, Any], factor: float, step: int, new: bool) -> _rules.Adam:
        lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        return _rules.Adam(
            gradient_factor=factor,
            beta1=beta1,
            rest1=1 - beta1,
            beta2=beta2,
            rest2=1 - beta2,
            root_correction=(1 - beta2**step) ** -0.5,
            eps=float(group["eps"]),
            step_size=lr / (1 - beta1**step),
            kept=1 - lr * float(group["weight_decay"]),
        )


class SGD(StochasticOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, computing in float32 and rounding each 16-bit write stochastically.

    The momentum of bfloat16 and float16 parameters is bfloat16. `seed` and the other arguments are
    as in `AdamW`.

    >>> weight = torch.nn.Parameter(torch.ones(10_000, dtype=torch.bfloat16))
    >>> optimizer = SGD([weight], lr=2**-10)
    >>> weight.grad = -torch.ones_like(weight)
    >>> for _ in range(512):
    ...     optimizer.step()
    >>> print(f"{weight.float().mean():.2f}")
    1.50
    """

    _MOMENTS = ("momentum_buffer",)

    def __init__(
        self,
        params: Any,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | torch.Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        seed: int = 0,
    ) -> None:
        refuse_unsupported(differentiable=differentiable)
        lr = as_python(lr)  # A scheduler saves it too.
        super().__init__(params, lr, momentum, dampening, weight_decay, nesterov, maximize=maximize)
        self._set_default_seed(seed)

    def _state_names(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self._MOMENTS if group.get("momentum") else ()

    def _rule(self, group: dict[str, Any], factor: float, step: int, new: bool) -> _rules.Sgd:
        momentum = float(group["momentum"])
        return _rules.Sgd(
            gradient_factor=factor,
            weight_decay=float(group["weight_decay"]),
            momentum=0 if new else momentum,
            rest=1 if new else 1 - float(group["dampening"]),
            look_ahead=momentum if group["nesterov"] else 0,
            step_size=float(group["lr"]),
        )
