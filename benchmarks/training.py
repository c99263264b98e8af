"""A linear layer's forward and backward pass under each recipe, against the plain float32 layer."""

import functools

import jax
import jax.numpy as jnp
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training
from torchao.prototype.moe_training import mxfp8_linear as mx

import lowbit
from benchmarks._timing import best_times, print_table
from lowbit.torch_backend import use_recipe

TOKENS, WIDTH = 2048, 1024
RECIPES = ["fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"]


def layer():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False))


def ours(recipe):
    model = layer()
    use_recipe(model, recipe)
    return model, model[0].weight


def torchao_float8(name):
    config = Float8LinearConfig.from_recipe_name(name)
    config = Float8LinearConfig(**{**vars(config), "emulate": True})
    model = convert_to_float8_training(layer(), config=config)
    return model, model[0].weight


def torchao_mx(element):
    weight = layer()[0].weight
    casts = mx.MXFP8Dim0CastKernelChoice.TORCH, mx.MXFP8Dim1CastKernelChoice.TORCH
    options = (*[element] * 3, 32, mx.KernelPreference.EMULATED, *casts)
    return lambda x: mx.mx_mm.apply(
        x, weight, *options, mx.ScaleCalculationMode.RCEIL, False
    ), weight


def in_torch():
    """torchao has no emulated training in blocks of 128, or in NVFP4."""
    x, g = torch.randn(TOKENS, WIDTH, requires_grad=True), torch.randn(TOKENS, WIDTH)

    def step(function, weight):
        return lambda: torch.autograd.grad(function(x), (x, weight), g)

    def times(layers):
        calls = {name: step(*each) for name, each in {None: ours(None), **layers}.items()}
        found = best_times(calls, rounds=5)
        return {name: time / found[None] for name, time in found.items()}, found[None]

    peers = {
        "fp8": torchao_float8("tensorwise"),
        "fp8_row": torchao_float8("rowwise"),
        "mxfp8": torchao_mx(torch.float8_e4m3fn),
        "mxfp4": torchao_mx(torch.float4_e2m1fn_x2),
    }
    return *times({name: ours(name) for name in RECIPES}), times(peers)[0]


def in_jax():
    x, g = jax.random.normal(jax.random.key(0), (2, TOKENS, WIDTH))
    weight = jax.random.normal(jax.random.key(1), (WIDTH, WIDTH))

    def step(function):
        @jax.jit
        def both(x, weight, g):
            y, backward = jax.vjp(function, x, weight)
            return y, backward(g)

        return lambda: jax.block_until_ready(both(x, weight, g))

    calls = {name: step(functools.partial(lowbit.linear, recipe=name, key=0)) for name in RECIPES}
    found = best_times({None: step(lambda x, w: jnp.matmul(x, w.T)), **calls}, rounds=5)
    return {name: time / found[None] for name, time in found.items()}, found[None]


def main():
    (torch_ratios, torch_time, peers), (jax_ratios, jax_time) = in_torch(), in_jax()
    print_table(
        f"Forward and backward at {TOKENS} x {WIDTH} x {WIDTH}, as a multiple of the float32 "
        f"layer's time (target 1.3): {1e3 * torch_time:.0f} ms in torch with threads: "
        f"{torch.get_num_threads()}, and {1e3 * jax_time:.0f} ms under jax.jit with all threads",
        ["recipe", "torch", "jax.jit", "torchao, emulated"],
        [(name, torch_ratios[name], jax_ratios[name], peers.get(name, "")) for name in RECIPES],
    )


if __name__ == "__main__":
    main()
