"""lowbit on a GPU, in torch and in JAX, against a copy or the framework's own on the same device.

`--rehearse` runs every case once on small arrays on the CPU, to show that the program works.
"""

import functools
import os
import sys

import torch

import lowbit
from benchmarks._timing import best_times, print_table
from lowbit.torch_backend.optim import SGD, AdamW

IS_REHEARSAL = "--rehearse" in sys.argv
SIDE, REPEATS = (128, 1) if IS_REHEARSAL else (2**14, 10)
RANDOM = {"rounding": "stochastic", "key": 1}
SCHEMES = ("fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4")


def passes(x):
    """Each is a function and its arguments, and makes one pass over a matrix like `x`."""
    codes = lowbit.encode(x, "e4m3")
    cases = {
        "stochastic `encode`": (lambda x: lowbit.encode(x, "e4m3", **RANDOM), x),
        "nearest `encode`": (lambda x: lowbit.encode(x, "e4m3"), x),
        "`decode`": (lambda codes: lowbit.decode(codes, "e4m3", dtype="bf16"), codes),
        "stochastic `round_to`": (lambda x: lowbit.round_to(x, "e4m3", **RANDOM), x),
        "`fake_quantize`, mxfp4": (lambda x: lowbit.fake_quantize(x, "mxfp4"), x),
        "`quantize`, mxfp8, transposed": (lambda x: lowbit.quantize(x.T, "mxfp8"), x),
        "`tensor_stats`": (lowbit.tensor_stats, x),
    }
    for name in SCHEMES:
        cases[f"`quantize`, {name}"] = (functools.partial(lowbit.quantize, scheme=name), x)
    for name in ("fp8_row", "nvfp4"):
        cases[f"`dequantize`, {name}"] = (lambda q: q.dequantize(), lowbit.quantize(x, name))
    return cases


def products(weight):
    packed = {name: lowbit.quantize(weight, name) for name in ("fp8_row", "mxfp4")}
    for tokens in (1, 8, 64):
        cases = {name: (lowbit.linear, weight[:tokens], q) for name, q in packed.items()}
        yield tokens, {"bf16": (lowbit.linear, weight[:tokens], weight), **cases}


def report(title, cases, wait, staged):
    """The first case is the peer."""

    def queued(function, *arguments):
        function = staged(function)

        def call():
            for _ in range(REPEATS):
                result = function(*arguments)
            wait(result)

        return call

    calls = {name: queued(*case) for name, case in cases.items()}
    seconds = best_times(calls, *([1, 0] if IS_REHEARSAL else [5]))
    peer = next(iter(seconds))
    rows = [(name, each / REPEATS * 1e3, seconds[peer] / each) for name, each in seconds.items()]
    print_table(title, [f"{SIDE} x {SIDE} in bf16", "ms", f"speed, {peer} = 1"], rows)


def report_all(where, x, own, wait, staged):
    report(f"{where}: one pass", {**own, **passes(x)}, wait, staged)
    for tokens, cases in products(x):
        report(f"{where}: `linear` on {tokens} tokens", cases, wait, staged)


def in_torch():
    if not (torch.cuda.is_available() or IS_REHEARSAL):
        return print("\ntorch has no CUDA device: nothing to measure.")
    x = torch.randn(SIDE, SIDE, dtype=torch.bfloat16, device="cpu" if IS_REHEARSAL else "cuda")
    where = f"torch on {torch.cuda.get_device_name() if x.is_cuda else 'the CPU, as a rehearsal'}"

    def wait(_):
        x[0, 0].item()  # It comes after all that is queued.

    def step(kind, **options):
        parameter = torch.nn.Parameter(x.clone())
        parameter.grad = x
        return (kind([parameter], **options).step,)

    own = {"copy": (torch.clone, x), "`.to`": (lambda x: x.to(torch.float8_e4m3fn), x)}
    report_all(where, x, own, wait, lambda function: function)
    adam = {
        "torch's fused": step(torch.optim.AdamW, fused=True),
        "lowbit": step(AdamW),
        "lowbit, 8-bit state": step(AdamW, state_bits=8),
    }
    sgd = {
        "torch's fused": step(torch.optim.SGD, momentum=0.9, fused=True),
        "lowbit": step(SGD, momentum=0.9),
    }
    for name, cases in (("AdamW", adam), ("SGD", sgd)):
        report(f"{where}: {name}", cases, wait, lambda function: function)


def in_jax():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the device.
    import jax
    import jax.numpy as jnp

    if jax.default_backend() == "cpu" and not IS_REHEARSAL:
        return print("\nJAX has no GPU or TPU: nothing to measure.")
    x = jax.random.normal(jax.random.key(0), (SIDE, SIDE), jnp.bfloat16)
    own = {"copy": (jnp.copy, x), "`astype`": (lambda x: x.astype(jnp.float8_e4m3fn), x)}
    report_all(f"JAX on {jax.devices()[0].device_kind}", x, own, jax.block_until_ready, jax.jit)


if __name__ == "__main__":
    in_torch()
    torch.cuda.empty_cache()
    in_jax()
