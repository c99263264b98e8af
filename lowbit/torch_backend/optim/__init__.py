"""Optimizers that train 16-bit weights without a float32 copy, by rounding stochastically."""

from __future__ import annotations

from typing import Any

import torch

from lowbit.optimizers import _rules
from lowbit.torch_backend.optim._base import StochasticOptimizer, as_python, refuse_unsupported

# They are defined here because a pickled optimizer names its class's module.
__all__ = ["SGD", "AdamW"]


class AdamW(StochasticOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, computing in float32 and rounding each 16-bit write stochastically.

    The moments of bfloat16 and float16 parameters are bfloat16, which makes 6 bytes a parameter.
    Wider parameters are updated as torch updates them. The other arguments are torch's, except
    that `foreach` and `fused` change nothing, and `capturable` and `differentiable` are refused.

    Args:
        seed: An int in [0, 2**64). With the step, a parameter's place among the optimizer's
            parameters and an element's index, it decides the random bits. Give replicas the same
            one. Like `lr`, it can be set for each group, and `state_dict` holds it.

    >>> weight = torch.nn.Parameter(torch.ones(10_000, dtype=torch.bfloat16))
    >>> optimizer = AdamW([weight], lr=1e-4, weight_decay=0)  # A step is 1/39 of the spacing.
    >>> weight.grad = torch.ones_like(weight)
    >>> for _ in range(1000):
    ...     optimizer.step()
    >>> print(f"{weight.float().mean():.2f}")
    0.90
    """

    _MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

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
    ) -> None:
        refuse_unsupported(capturable=capturable, differentiable=differentiable)
        lr, betas = as_python(lr), as_python(tuple(betas))  # torch refuses NumPy's betas.
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)
        self._set_default_seed(seed)

    def _moment_names(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self._MOMENTS[: 3 if group["amsgrad"] else 2]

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

    def _moment_names(self, group: dict[str, Any]) -> tuple[str, ...]:
        return self._MOMENTS if group["momentum"] != 0 else ()

    def _rule(self, group: dict[str, Any], factor: float, step: int, new: bool) -> _rules.Sgd:
        momentum = float(group["momentum"])
        return _rules.Sgd(
            gradient_factor=factor,
            weight_decay=float(group["weight_decay"]),
            momentum=momentum,
            rest=1 if new else 1 - float(group["dampening"]),
            look_ahead=momentum if group["nesterov"] else 0,
            step_size=float(group["lr"]),
        )
