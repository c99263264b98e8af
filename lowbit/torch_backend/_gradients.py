"""An operator's declared gradient, as an autograd Function."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from lowbit._op import Call, Op, Plan
from lowbit.backend import Backend
from lowbit.torch_backend import _internals


class _Derivative:
    """That of one call. It keeps none of its arrays."""

    def __init__(self, backend: Backend, op: Op[Plan], call: Call[Plan]) -> None:
        self.backend, self.op, self.variables = backend, op, op.variables(call)
        self.plan, self.examples, self.shape = call.plan, call.examples, call.shape


class _Rules:
    @staticmethod
    def forward(compute: Callable[[], Tensor], _: _Derivative, *arrays: Tensor) -> Tensor:
        return compute()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.of, *arrays = inputs
        ctx.types, ctx.result = [(x.shape, x.dtype) for x in arrays], output.dtype
        constants = [None if at in ctx.of.variables else x for at, x in enumerate(arrays)]
        ctx.save_for_backward(*constants)
        ctx.save_for_forward(*constants)

    @staticmethod
    def backward(ctx: Any, of_result: Tensor) -> tuple[Tensor | None, ...]:
        of: _Derivative = ctx.of
        arrays = [of_result if x is None else x for x in ctx.saved_tensors]
        gradients: list[Any] = [None] * len(arrays)
        for at in of.variables:
            if ctx.needs_input_grad[2 + at]:
                call = Call(of.plan, arrays, None, of.examples, tuple(ctx.types[at][0]))
                gradients[at] = of.op.gradient(of.backend, call, at)
                gradients[at] = gradients[at].to(ctx.types[at][1])
        return None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor) -> Tensor:
        of: _Derivative = ctx.of
        arrays = [moved if x is None else x for x, moved in zip(ctx.saved_tensors, tangents)]
        tangent: Any = of.op.tangent(of.backend, Call(of.plan, arrays, None, of.examples, of.shape))
        return tangent.to(ctx.result, copy=tangent is tangents[0])


@functools.cache
def _for_one_level() -> Any:
    return type("LowbitOperator", (_Rules, _internals.SingleLevelFunction), {})


def at_once(
    compute: Callable[[], Tensor], backend: Backend, op: Op[Plan], call: Call[Plan]
) -> Tensor:
    """``compute()``, with the gradient of that call, where torch.func is not under way."""
    return _for_one_level().apply(compute, _Derivative(backend, op, call), *call.arrays)


def in_operator(
    redispatch: Callable[[], Tensor], backend: Backend, op: Op[Plan], call: Call[Plan]
) -> Tensor:
    """For an operator's autograd kernel, which torch.func calls once for each of its levels.

    There the gradient holds in exported programs too. `torch.library.register_autograd` has neither
    forward mode nor torch.func.
    """

    def compute() -> Tensor:
        # A Function switches both off, but outer levels have yet to differentiate.
        with torch.enable_grad(), _internals.set_forward_grad_enabled(True):
            return redispatch()

    with _internals.single_level_functions():
        return at_once(compute, backend, op, call)


class StraightThrough(torch.autograd.Function):
    """``function(x)``, with the gradient of a plain change of dtype."""

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return function(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[object, Tensor], output: Tensor) -> None:
        ctx.source, ctx.result = inputs[1].dtype, output.dtype

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient.to(ctx.source)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Tensor:
        return tangent.to(ctx.result, copy=True)
