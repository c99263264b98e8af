"""Rounding on the CPU against its peers and a plain copy. `--chart FILE` draws the first table."""

import argparse
import logging

import gfloat
import gfloat.formats
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import torch

import lowbit
from benchmarks._timing import best_times, print_table
from lowbit import _native

LARGE, MEDIUM, IN_CACHE = 2**26, 2**22, 2**20
FP8 = torch.float8_e4m3fn


def weights(count, dtype=torch.bfloat16):
    return torch.randn(count, generator=torch.Generator().manual_seed(0)).to(dtype)


def stochastic(x, out=None, key=1):
    return lowbit.encode(x, "e4m3", rounding="stochastic", key=key, out=out)


def on(isa, call):
    def forced():
        before = _native.in_use()
        _native.use(isa)
        call()
        _native.use(before)

    return forced


def rates(calls, count):
    return {name: count / seconds / 1e9 for name, seconds in best_times(calls).items()}


def large():
    x, values = weights(LARGE), torch.zeros(LARGE, dtype=torch.bfloat16)
    codes, out = stochastic(x), torch.zeros(LARGE, dtype=torch.uint8)
    calls = {
        "bf16 copy": lambda: values.copy_(x),
        "lowbit stochastic": lambda: stochastic(x, out),
        "lowbit nearest": lambda: lowbit.encode(x, "e4m3", out=out),
        "lowbit decode": lambda: lowbit.decode(codes, "e4m3", out=values),
        "torch nearest": lambda: out.view(FP8).copy_(x),
        "torch decode": lambda: values.copy_(codes.view(FP8)),
    }
    if "avx2" in _native.choices():
        calls["lowbit stochastic, AVX2"] = on("avx2", calls["lowbit stochastic"])
    return rates(calls, LARGE)


def medium():
    logging.disable(logging.WARNING)  # torchao reports each CUDA library that it can't load.
    import pychop
    from torchao.optim.quant_utils import _fp32_to_bf16_sr

    x = weights(MEDIUM, torch.float32)
    half, array, narrow = x.bfloat16(), x.numpy(), x.numpy().astype(ml_dtypes.bfloat16)
    chop, generator = pychop.Chop(exp_bits=4, sig_bits=3, rmode=5), np.random.default_rng(0)

    def with_gfloat():
        bits = generator.integers(2**16, size=MEDIUM)
        e4m3, mode = gfloat.formats.format_info_ocp_e4m3, gfloat.RoundMode.StochasticFast
        gfloat.round_ndarray(e4m3, array, mode, srbits=bits, srnumbits=16)

    calls = {
        "lowbit float32 to bf16": lambda: lowbit.cast(x, "bf16", rounding="stochastic", key=1),
        "torchao float32 to bf16": lambda: _fp32_to_bf16_sr(x),
        "lowbit round_to": lambda: lowbit.round_to(x, "e4m3", rounding="stochastic", key=1),
        "gfloat round_to": with_gfloat,
        "pychop round_to": lambda: chop(x),
        "lowbit cast": lambda: lowbit.cast(half, FP8),
        "ml_dtypes cast": lambda: narrow.astype(ml_dtypes.float8_e4m3fn),
    }
    return rates(calls, MEDIUM)


def jitted():
    x, key = jnp.asarray(weights(MEDIUM, torch.float32), jnp.bfloat16), jax.random.key(0)
    ours = jax.jit(lambda x, key: stochastic(x, key=key))
    theirs = jax.jit(lambda x: x.astype(jnp.float8_e4m3fn))
    calls = {
        "lowbit stochastic, jit": lambda: ours(x, key).block_until_ready(),
        "JAX astype, jit": lambda: theirs(x).block_until_ready(),
    }
    return rates(calls, MEDIUM)


def small():
    x = weights(16)
    calls = {
        "lowbit, 16 elements": lambda: lowbit.encode(x, "e4m3"),
        "lowbit stochastic, 16 elements": lambda: stochastic(x),
        "torch, 16 elements": lambda: x.to(FP8),
    }
    return rates(calls, 16)


def threaded():
    x, out = weights(IN_CACHE), torch.zeros(IN_CACHE, dtype=torch.uint8)

    def with_threads(count):
        torch.set_num_threads(count)
        for _ in range(50):
            stochastic(x, out)

    calls = {"two threads": lambda: with_threads(2), "one thread": lambda: with_threads(1)}
    return rates(calls, 50 * IN_CACHE)


COMPARISONS = [  # Ours, theirs, and the least ratio of their speeds that we aim for.
    ("lowbit stochastic", "bf16 copy", 0.8),
    ("lowbit stochastic", "torch nearest", 3),
    ("lowbit stochastic, AVX2", "torch nearest", 1.5),
    ("lowbit nearest", "bf16 copy", 1),
    ("lowbit nearest", "torch nearest", 3.5),
    ("lowbit decode", "bf16 copy", 1),
    ("lowbit decode", "torch decode", 10),
    ("lowbit float32 to bf16", "torchao float32 to bf16", 10),
    ("lowbit round_to", "gfloat round_to", ""),
    ("lowbit round_to", "pychop round_to", ""),
    ("lowbit cast", "ml_dtypes cast", ""),
    ("lowbit stochastic, jit", "JAX astype, jit", 2),
    ("lowbit, 16 elements", "torch, 16 elements", 0.5),
    ("lowbit stochastic, 16 elements", "torch, 16 elements", ""),
    ("two threads", "one thread", 1.7),
]

PANELS = {
    "bf16 to E4M3 and back\n2^26 elements, into out=": [
        "bf16 copy", "lowbit stochastic", "lowbit nearest", "torch nearest", "lowbit decode",
        "torch decode",
    ],
    "Stochastic, from float32\n2^22 elements": [
        "lowbit float32 to bf16", "torchao float32 to bf16", "lowbit round_to", "gfloat round_to",
        "pychop round_to",
    ],
    "bf16 to E4M3\n2^22 elements, jit on all threads": [
        "lowbit stochastic, jit", "JAX astype, jit", "lowbit cast", "ml_dtypes cast",
    ],
}  # fmt: skip


def draw(rate, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    heights = [len(names) for names in PANELS.values()]
    axes = figure.subplots(len(PANELS), sharex=True, height_ratios=heights)
    for axis, (title, names) in zip(axes, PANELS.items()):
        colours = ["tab:blue" if name.startswith("lowbit") else "darkgray" for name in names]
        bars = axis.barh(names, [rate[name] for name in names], color=colours)
        axis.bar_label(bars, fmt="%.3g", padding=3)
        axis.set_title(title.replace("\n", ", "), loc="left", fontsize="medium")
        axis.invert_yaxis()
        axis.margins(x=0.08)
        axis.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("billions of elements a second, on one thread (more is better)")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", metavar="FILE")
    chart = parser.parse_args().chart
    torch.set_num_threads(1)
    rate = {**large(), **medium(), **jitted(), **small(), **threaded()}
    print_table(
        "Billions of elements a second",
        ["ours", "rate", "against", "rate", "ratio", "target"],
        [
            (ours, rate[ours], theirs, rate[theirs], rate[ours] / rate[theirs], target)
            for ours, theirs, target in COMPARISONS
            if ours in rate
        ],
    )
    if chart:
        draw(rate, chart)


if __name__ == "__main__":
    main()
