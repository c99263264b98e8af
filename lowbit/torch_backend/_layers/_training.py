"""Ties the products of a recipe to autograd."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor

from lowbit._typing import Key
from lowbit.layers import _training
from lowbit.layers._factors import Factors
from lowbit.layers._recipes import Recipe
from lowbit.layers._training import Kept
from lowbit.torch_backend import _fp8, _state
from lowbit.torch_backend._tensors import TENSORS


def train(recipe: Recipe, x: Tensor, weight: Tensor, key: Key) -> Tensor:
    if _state.is_dtensor(x) or _state.is_dtensor(weight):
        raise TypeError(
            "linear with a recipe takes no DTensors, so no tensor parallelism: shard the layer "
            "with FSDP2, pass local tensors, or leave the layer out with skip="
        )
    kept = Kept()
    # Under vmap a tensor doesn't show that it needs a gradient.
    if torch.is_grad_enabled() and (weight.requires_grad or _state.is_transformed()):
        kept = _training.keep(TENSORS, recipe, x.detach(), key)
    y = _Products.apply(x, weight, recipe, key, *kept)[0]
    if torch.compiler.is_compiling() and isinstance(key, Tensor):
        # Unless the result depends on the key, the compiler puts off its draw until the backward
        # pass, when the generator is in another state.
        y = torch.where(key == 0, y, y)
    return y


class _Products(torch.autograd.Function):
    """Its second result is empty: a hold on the graph, by which to refuse a second derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(  # torch.compile takes no *arguments here.
        x: Tensor,
        weight: Tensor,
        recipe: Recipe,
        key: Key,
        signs: Tensor | None,
        codes: Tensor | None,
        scales: Tensor | None,
        global_scale: Tensor | None,
    ) -> tuple[Any, Tensor]:
        factors = _training.output_factors(TENSORS, recipe, x.detach(), weight.detach(), key)
        return _product(factors), x.new_empty(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        _, weight, ctx.recipe, key, *kept = inputs
        ctx.key, key_tensor = (None, key) if isinstance(key, Tensor) else (key, None)
        ctx.save_for_backward(output[1], weight, key_tensor, *kept)

    @staticmethod
    def backward(ctx: Any, g: Tensor, _: Tensor) -> tuple[object, ...]:
        hold, weight, key_tensor, *kept = ctx.saved_tensors
        key = ctx.key if key_tensor is None else key_tensor
        dx = dw = None
        if ctx.needs_input_grad[0]:
            factors = _training.dx_factors(TENSORS, ctx.recipe, g.detach(), weight.detach(), key)
            dx = _final(_product(factors, hold.dtype).to(hold.dtype), hold, g)
        if ctx.needs_input_grad[1]:
            factors = _training.dw_factors(TENSORS, ctx.recipe, g.detach(), Kept(*kept), key)
            dw = _final(_product(factors, weight.dtype).to(weight.dtype), hold, g)
        return dx, dw, None, None, None, None, None, None


def _product(factors: Factors, wanted: torch.dtype = torch.float32) -> Tensor:
    """In the dtype of the sums, or in the `wanted` one where that spares a pass."""
    given: Any = factors
    a, b, a_scale, b_scale = given
    if a_scale is not None:
        return _fp8.product(a, b, a_scale, b_scale, wanted)
    if not _state.is_autocast(a):
        return a @ b
    with torch.autocast(a.device.type, enabled=False):
        return a @ b


def _final(gradient: Tensor, hold: Tensor, g: Tensor) -> Tensor:
    return _Final.apply(gradient, hold, g) if torch.is_grad_enabled() else gradient


class _Final(torch.autograd.Function):
    """A gradient that depends on the other two tensors, and raises if it is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(gradient: Tensor, hold: Tensor, g: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: object, output: object) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> NoReturn:
        raise NotImplementedError(_training.NO_SECOND_DERIVATIVE)
