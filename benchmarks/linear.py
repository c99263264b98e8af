"""`linear` on a packed weight, beside torch's dense and integer kernels and a plain read.

`python -m benchmarks.linear [TABLE ...]` prints some of the tables: tokens, threads, jax, small.
For AVX2 figures on a processor with AVX-512, set LOWBIT_ISA=avx2, ATEN_CPU_CAPABILITY=avx2,
MKL_ENABLE_INSTRUCTIONS=AVX2 and ONEDNN_MAX_CPU_ISA=AVX2.
"""

import copy
import itertools
import os
import sys

import torch
import torch.nn.functional as F

import lowbit
from benchmarks._timing import best_times, print_table
from lowbit.layers._api import packed_product

SIZE = 4096
SCHEMES = ("fp8_row", "mxfp4", "nvfp4")
OTHER_SCHEMES = ("fp8_block", "mxfp8", "mxfp6")
COLD = 2**28  # Bytes of other weights that pass before one is used again.


def in_turn(function, weight, nbytes, clone=copy.deepcopy):
    """A call of `function` on the next of so many copies of `weight` that none is in cache."""
    copies = [clone(weight) for _ in range(COLD // nbytes)]
    turns = itertools.cycle(copies)
    return lambda x: function(x, next(turns))


def layers(schemes):
    weight = torch.randn(SIZE, SIZE)
    half, codes = weight.bfloat16(), torch.randint(-8, 8, (SIZE, SIZE), dtype=torch.int8)
    four_bits = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes.int() + 8, 1)
    row_scales = torch.ones(SIZE, dtype=torch.bfloat16)
    block_scales = torch.ones(SIZE // 32, SIZE, 2, dtype=torch.bfloat16)

    def int8(x, w):
        return torch.ops.aten._weight_int8pack_mm(x, w, row_scales)

    def int4(x, w):
        return torch.ops.aten._weight_int4pack_mm_for_cpu(x, w, 32, block_scales)

    found = {
        "torch bf16": in_turn(F.linear, half, half.nbytes),
        "torch float32": in_turn(lambda x, w: F.linear(x.float(), w), weight, weight.nbytes),
        "torch int8": in_turn(int8, codes, codes.nbytes),
        "torch int4": in_turn(int4, four_bits, four_bits.nbytes),
        "read": in_turn(lambda _, w: w.max(), codes.view(torch.int32), codes.nbytes),
    }
    for scheme in schemes:
        q = lowbit.quantize(weight, scheme)
        found[scheme] = in_turn(lowbit.linear, q, q.nbytes)
    for scheme in SCHEMES[:2]:
        q = lowbit.quantize(weight, scheme)
        found[f"{scheme}, [in, out]"] = in_turn(
            lambda x, w: packed_product(x, w, None, True), q, q.nbytes
        )
    return found


def by_tokens(title, schemes, counts):
    each, columns = layers(schemes), []
    for tokens in counts:
        x = torch.randn(tokens, SIZE, dtype=torch.bfloat16)
        left_out = {"read"} if tokens > 1 else set()
        if tokens > 64:  # They take several times as long as float32.
            left_out |= {"torch int8", "torch int4"}
        calls = {name: lambda f=f, x=x: f(x) for name, f in each.items() if name not in left_out}
        times = best_times(calls)
        peer = min(times["torch bf16"], times["torch float32"] if tokens > 1 else 1)
        columns.append({name: f"{peer / t:.2f} ({t * 1e3:.3g} ms)" for name, t in times.items()})
    print_table(
        f"{title}: speed against torch's bf16 for one token, and else the faster of that and "
        f"float32. `read` takes the largest of {SIZE} x {SIZE} bytes.",
        ["", *(f"{tokens} tokens" for tokens in counts)],
        [[name, *(column.get(name, "") for column in columns)] for name in each],
    )


def tokens():
    by_tokens("One thread", SCHEMES + OTHER_SCHEMES, (1, 8, 64, 512))


def threads():
    torch.set_num_threads(2)
    by_tokens("Two threads", SCHEMES, (1, 8, 64))
    torch.set_num_threads(1)


def jax():
    if hasattr(os, "sched_setaffinity"):  # XLA makes a thread for each core that it may use.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import jax
    import jax.numpy as jnp

    def clone(weight):
        return jax.tree.map(jnp.copy, weight)

    linear, weight = jax.jit(lowbit.linear), jax.random.normal(jax.random.key(0), (SIZE, SIZE))
    weights = {"JAX bf16": weight.astype(jnp.bfloat16), "JAX float32": weight}
    weights.update({scheme: lowbit.quantize(weight, scheme) for scheme in SCHEMES})
    each = {name: in_turn(linear, w, w.nbytes, clone) for name, w in weights.items()}
    counts, columns = (1, 8, 64, 512), []
    for count in counts:
        x = weight[:count].astype(jnp.bfloat16)
        calls = {name: lambda f=f, x=x: f(x).block_until_ready() for name, f in each.items()}
        times = best_times(calls, rounds=3)
        peer = min(times["JAX bf16"], times["JAX float32"])
        columns.append([f"{peer / t:.2f} ({t * 1e3:.3g} ms)" for t in times.values()])
    print_table(
        "JAX, jitted, one core: speed against the faster of its bf16 and float32",
        ["", *(f"{count} tokens" for count in counts)],
        list(zip(each, *columns)),
    )


def small():
    rows = []
    for size, dtype in itertools.product((32, 64, 128, 256), (torch.bfloat16, torch.float32)):
        x, weight, bias = (
            torch.randn(shape, dtype=dtype) for shape in [(1, size), (size, size), size]
        )
        weights = {scheme: lowbit.quantize(weight, scheme) for scheme in SCHEMES}
        calls = {s: lambda x=x, q=q, b=bias: lowbit.linear(x, q, b) for s, q in weights.items()}
        times = best_times(
            {"dense": lambda x=x, w=weight, b=bias: F.linear(x, w, b), **calls}, least=0.005
        )
        dense = times.pop("dense")
        rows.append([f"{size} x {size}", dtype, dense * 1e6, *(dense / t for t in times.values())])
    print_table(
        "One token on a small layer with a bias: speed against F.linear",
        ["weight", "dtype", "F.linear, µs", *SCHEMES],
        rows,
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    tables = {table.__name__: table for table in (tokens, threads, small, jax)}
    for name in sys.argv[1:] or tables:
        tables[name]()
