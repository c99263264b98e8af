"""The straight-through gradient: that of a plain change of dtype."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from lowbit.torch_backend import _internals


class _Rules:
    @staticmethod
    def forward(x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return function(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, object], output: Tensor) -> None:
        ctx.source, ctx.result = inputs[0].dtype, output.dtype

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.to(ctx.source), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.to(ctx.result, copy=True)


class StraightThrough(_Rules, torch.autograd.Function):
    generate_vmap_rule = True


@functools.cache
def _for_one_level() -> Any:
    return type("StraightThrough", (_Rules, _internals.SingleLevelFunction), {})


def in_operator(redispatch: Callable[[], Tensor], x: Tensor) -> Tensor:
    """For an operator's autograd kernel, which torch.func calls once for each of its levels.

    There the gradient holds in exported programs too. `torch.library.register_autograd` has neither
    forward mode nor torch.func.
    """

    def function(_: Tensor) -> Tensor:
        # A Function switches both off, but outer levels have yet to differentiate.
        with torch.enable_grad(), _internals.set_forward_grad_enabled(True):
            return redispatch()

    with _internals.single_level_functions():
        return _for_one_level().apply(x, function)
