"""Scaled quantization on the CPU against torchao and a plain copy."""

import functools
import logging
import warnings

import jax
import jax.numpy as jnp
import torch

import lowbit
from benchmarks._timing import best_times, print_table

SHAPE = (4096, 4096)
COUNT = SHAPE[0] * SHAPE[1]
SCHEMES = ["fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
ROW_LENGTHS = [1, 3, 8, 9, 33, 130, 1001, 2050]


def weights(dtype):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(0)).to(dtype)


def against_torchao(dtype):
    logging.disable(logging.WARNING)  # torchao reports each CUDA library that it can't load.
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

    x = weights(dtype)
    peers = {
        "mxfp8": (10, lambda: mx_tensor.to_mx(x, torch.float8_e4m3fn, 32)),
        "mxfp4": (30, lambda: mx_tensor.to_mx(x, torch.float4_e2m1fn_x2, 32)),
        "nvfp4": (
            30,
            lambda: nvfp4_tensor.nvfp4_quantize(
                x, 16, nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
            ),
        ),
    }
    for scheme, (target, peer) in peers.items():
        calls = {"lowbit": lambda scheme=scheme: lowbit.quantize(x, scheme), "torchao": peer}
        ours, theirs = best_times(calls, rounds=5, least=0.05).values()
        yield (
            scheme,
            str(dtype)[6:],
            COUNT / ours / 1e9,
            COUNT / theirs / 1e9,
            theirs / ours,
            target,
        )


def against_a_copy(dtype, scheme):
    x, out = weights(dtype), torch.zeros(SHAPE, dtype=dtype)
    q, array = lowbit.quantize(x, scheme), x.view(torch.uint8).numpy()
    calls = {
        "nearest": lambda: lowbit.quantize(x, scheme),
        "stochastic": lambda: lowbit.quantize(x, scheme, rounding="stochastic", key=1),
        "fake": lambda: lowbit.fake_quantize(x, scheme),
        "dequantize": q.dequantize,
        "clone": x.clone,
        "NumPy's copy": array.copy,  # Unlike torch, NumPy asks for huge pages.
        "copy_": lambda: out.copy_(x),
    }
    *ours, clone, copy, into_old = best_times(calls, rounds=7).values()
    rates = [COUNT / seconds / 1e9 for seconds in ours]
    return scheme, str(dtype)[6:], *rates, min(clone, copy) / ours[-1], into_old / ours[-1]


def corners(scheme):
    x, options = weights(torch.bfloat16), {"rounding": "stochastic", "key": 1}
    calls = {
        "default": lambda: lowbit.quantize(x, scheme),
        "mse": lambda: lowbit.quantize(x, scheme, scale_rule="mse"),
        "transposed": lambda: lowbit.quantize(x.T, scheme),
        "stochastic": lambda: lowbit.quantize(x, scheme, **options),
        "both": lambda: lowbit.quantize(x.T, scheme, **options),
    }
    default, mse, transposed, stochastic, both = best_times(calls, rounds=5).values()
    return scheme, mse / default, default / transposed, stochastic / both


def by_row_length(scheme):
    warnings.filterwarnings("ignore", "the blocks of .* hold one element")
    flat = weights(torch.bfloat16).flatten()[: COUNT // 4]
    arrays = {n: flat[: len(flat) // n * n].view(-1, n) for n in (4096, *ROW_LENGTHS)}
    calls = {n: functools.partial(lowbit.quantize, x, scheme) for n, x in arrays.items()}
    long, *others = best_times(calls, rounds=5, least=0.005).values()
    return scheme, *[long / seconds for seconds in others]


def under_jit(scheme):
    x = jnp.array(weights(torch.float32).numpy(), jnp.bfloat16)
    quantize, dequantize = (
        jax.jit(lambda x: lowbit.quantize(x, scheme)),
        jax.jit(lowbit.QTensor.dequantize),
    )
    q, cast = quantize(x), jax.jit(lambda x: x.astype(jnp.float8_e4m3fn))
    calls = {
        "quantize": lambda: jax.block_until_ready(quantize(x)),
        "dequantize": lambda: dequantize(q).block_until_ready(),
        "astype": lambda: cast(x).block_until_ready(),
    }
    return scheme, *[COUNT / seconds / 1e9 for seconds in best_times(calls).values()]


def main():
    torch.set_num_threads(1)
    dtypes = (torch.bfloat16, torch.float32)
    print_table(
        f"quantize against torchao eager, {SHAPE}, one thread, Gelem/s",
        ["scheme", "input", "lowbit", "torchao", "ratio", "target"],
        [row for dtype in dtypes for row in against_torchao(dtype)],
    )
    columns = ["nearest", "stochastic", "fake_quantize", "dequantize"]
    print_table(
        f"Every scheme, {SHAPE}, one thread, Gelem/s. The last columns give dequantize's speed "
        "over that of a copy of its output, into new memory (target 0.6) and into memory in use",
        ["scheme", "dtype", *columns, "over new copy", "over old copy"],
        [against_a_copy(dtype, scheme) for dtype in dtypes for scheme in SCHEMES],
    )
    print_table(
        f'bfloat16 {SHAPE}, one thread: the time of "mse" over the default rule\'s (at most 10), '
        "and the speed for a transposed matrix over a contiguous one's (target 0.5)",
        ["scheme", "mse", "transposed", "transposed, stochastic"],
        list(map(corners, SCHEMES)),
    )
    print_table(
        "quantize of bfloat16 by the length of its rows, over its speed for rows of 4096",
        ["scheme", *map(str, ROW_LENGTHS)],
        list(map(by_row_length, SCHEMES)),
    )
    print_table(
        f"Under jax.jit, bfloat16 {SHAPE}, all threads, Gelem/s",
        ["scheme", "quantize", "dequantize", "unscaled astype to E4M3"],
        [under_jit(scheme) for scheme in ("mxfp8", "nvfp4")],
    )


if __name__ == "__main__":
    main()
