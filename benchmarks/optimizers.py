"""One optimizer step on the CPU against torch's and optax's, which round to nearest."""

import functools
import math

import jax
import jax.numpy as jnp
import optax
import torch
import torchao.optim

from benchmarks._timing import best_times, print_table
from lowbit.jax_backend import optim as jax_optim
from lowbit.torch_backend import optim

# The weights and biases of two transformer layers of width 768, and a net of many small ones.
LARGE = [(2304, 768), (768, 768), (3072, 768), (768, 3072), *[(768,)] * 6, (2304,), (3072,)] * 2
SMALL = [(64, 64), (64,)] * 100
SQUARE = [(2048, 2048)] * 4


def count(shapes):
    return sum(map(math.prod, shapes))


def torch_step(kind, shapes, dtype, **options):
    parameters = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in shapes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return kind(parameters, **options).step


def in_torch(name, shapes, dtype, **options):
    theirs = getattr(torch.optim, name)
    calls = {
        "lowbit": torch_step(getattr(optim, name), shapes, dtype, **options),
        "foreach": torch_step(theirs, shapes, dtype, foreach=True, **options),
        "fused": torch_step(theirs, shapes, dtype, fused=True, **options),
    }
    ours, foreach, fused = best_times(calls).values()
    size, rate = f"{count(shapes):,} in {len(shapes)}", count(shapes) / ours / 1e9
    return name, str(dtype)[6:], size, rate, foreach / ours, fused / ours


def in_eight_bits(dtype):
    """torchao compiles its step, for each shape, which takes a C++ compiler."""
    calls = {
        "lowbit, the usual state": torch_step(optim.AdamW, SQUARE, dtype),
        "lowbit, state_bits=8": torch_step(optim.AdamW, SQUARE, dtype, state_bits=8),
        "torchao's AdamW8bit": torch_step(torchao.optim.AdamW8bit, SQUARE, dtype),
        "torchao's AdamWFp8": torch_step(torchao.optim.AdamWFp8, SQUARE, dtype),
    }
    times = best_times(calls, rounds=5)
    first = times["lowbit, the usual state"]
    return [(name, count(SQUARE) / time / 1e9, time / first) for name, time in times.items()]


def wrapped_in_torch(name, **options):
    def wrapped(*arguments, **options):
        return optim.stochastic(getattr(torch.optim, name)(*arguments, **options))

    calls = {
        "lowbit": torch_step(wrapped, LARGE, torch.bfloat16, **options),
        "plain": torch_step(getattr(torch.optim, name), LARGE, torch.float32, **options),
    }
    ours, plain = best_times(calls, rounds=3).values()
    return name, count(LARGE) / ours / 1e9, plain / ours


def jax_step(optimizer, apply, dtype):
    @functools.partial(jax.jit, donate_argnums=0)
    def step(both, gradients):
        params, state = both
        updates, state = optimizer.update(gradients, state, params)
        return apply(params, updates, jax.tree.leaves(state)[0]), state

    params, gradients = (
        [jax.random.normal(jax.random.key(seed), shape, dtype) for shape in LARGE]
        for seed in (0, 1)
    )
    both = [params, optimizer.init(params)]

    def call():
        both[:] = jax.block_until_ready(step(tuple(both), gradients))

    return call


def in_jax():
    def plain(params, updates, _):
        return optax.apply_updates(params, updates)

    ours, theirs = jax_optim.adamw(1e-3), optax.adamw(1e-3)
    times = best_times(
        {
            "optax, bfloat16": jax_step(theirs, plain, jnp.bfloat16),
            "optax, float32": jax_step(theirs, plain, jnp.float32),
            "lowbit's adamw, bfloat16": jax_step(ours, plain, jnp.bfloat16),
            "the same with state_bits=8": jax_step(
                jax_optim.adamw(1e-3, state_bits=8), plain, jnp.bfloat16
            ),
            "stochastic(optax.adamw), bfloat16": jax_step(
                jax_optim.stochastic(theirs), plain, jnp.bfloat16
            ),
            "lowbit's apply_updates, bfloat16": jax_step(
                theirs, jax_optim.apply_updates, jnp.bfloat16
            ),
            "both of lowbit's, bfloat16": jax_step(ours, jax_optim.apply_updates, jnp.bfloat16),
        }
    )
    first = times["optax, bfloat16"]
    return [(name, count(LARGE) / time / 1e9, first / time) for name, time in times.items()]


def main():
    header = ["optimizer", "dtype", "weights", "Gelem/s", "over foreach", "over fused"]
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        dtypes = (torch.bfloat16, torch.float16, torch.float32)
        rows = [in_torch("AdamW", LARGE, dtype) for dtype in dtypes]
        rows.append(in_torch("AdamW", SMALL, torch.bfloat16))
        rows.append(in_torch("SGD", LARGE, torch.bfloat16, momentum=0.9))
        print_table(f"lowbit's step and its speed over torch's, threads: {threads}", header, rows)
    torch.set_num_threads(1)
    print_table(
        f"AdamW on {count(SQUARE):,} bfloat16 weights, one thread",
        ["state", "Gelem/s", "time over the usual state's"],
        in_eight_bits(torch.bfloat16),
    )
    print_table(
        f"stochastic(optimizer) on {count(LARGE):,} bfloat16 weights, one thread",
        ["optimizer", "Gelem/s", "over the optimizer on float32 weights"],
        [wrapped_in_torch("Adam"), wrapped_in_torch("Adafactor")],
    )
    print_table(
        f"AdamW under jax.jit, {count(LARGE):,} weights, all threads",
        ["step", "Gelem/s", "over optax in bfloat16"],
        in_jax(),
    )


if __name__ == "__main__":
    main()
