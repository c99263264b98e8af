"""What `watch`, `fits=` and `drift` cost in JAX, on a Flax model with flan-t5-small's shape."""

import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import lowbit
from benchmarks._timing import best_times, print_table

WIDTH, HIDDEN, HEADS, HEAD_WIDTH, BUCKETS = 512, 1024, 6, 64, 32


def dense(width):
    return nn.Dense(width, use_bias=False)


class T5(nn.Module):
    layers: int = 8
    vocabulary: int = 32128

    @nn.compact
    def __call__(self, tokens, labels):
        embed = nn.Embed(self.vocabulary, WIDTH)
        memory = self.stack(embed(tokens), None)
        return dense(self.vocabulary)(self.stack(embed(labels), memory))

    @nn.nowrap
    def stack(self, x, memory):
        places = np.arange(x.shape[1])
        buckets = np.clip(places[:, None] - places + BUCKETS // 2, 0, BUCKETS - 1)
        bias = nn.Embed(BUCKETS, HEADS)(buckets).transpose(2, 0, 1)[None]
        mask = None if memory is None else nn.make_causal_mask(x[..., 0], dtype=bool)
        for _ in range(self.layers):
            h = nn.RMSNorm()(x)
            x += self.attend(h, h, bias, mask)
            if memory is not None:
                x += self.attend(nn.RMSNorm()(x), memory)
            h = nn.RMSNorm()(x)
            x += dense(WIDTH)(nn.gelu(dense(HIDDEN)(h)) * dense(HIDDEN)(h))
        return nn.RMSNorm()(x)

    @nn.nowrap
    def attend(self, x, memory, bias=None, mask=None):
        q, k, v = (
            dense(HEADS * HEAD_WIDTH)(each).reshape(*each.shape[:2], HEADS, HEAD_WIDTH)
            for each in (x, memory, memory)
        )
        return dense(WIDTH)(nn.dot_product_attention(q, k, v, bias, mask).reshape(*x.shape[:2], -1))


def arguments(model):
    rng = np.random.default_rng(0)
    batch = [rng.integers(model.vocabulary, size=(4, length)) for length in (128, 16)]
    shapes = jax.eval_shape(model.init, jax.random.key(0), *batch)

    def weight(x):
        return rng.standard_normal(x.shape, "float32") * WIDTH**-0.5 + (x.ndim == 1)

    return jax.device_put((jax.tree.map(weight, shapes), *batch))


def costs(model):
    wide, jitted = arguments(model), jax.jit(model.apply)

    def plain(dtype):
        params = jax.tree.map(lambda leaf: leaf.astype(dtype), wide[0])
        return lambda: jax.block_until_ready(jitted(params, *wide[1:]))

    def with_its_report(tool):
        return lambda: str(jax.block_until_ready(tool(*wide))[1])

    rows = []
    for name, tool, dtypes, target in (
        ("watch", lowbit.watch(jitted), ["float32"], 1.3),
        ("watch(fits=FP16)", lowbit.watch(jitted, fits="fp16"), ["float32", "float16"], 1.5),
        ("drift(BF16)", lowbit.drift(jitted, jnp.bfloat16), ["float32", "bfloat16"], 1.5),
    ):
        start = time.perf_counter()
        with_its_report(tool)()
        first = time.perf_counter() - start
        calls = {"tool": with_its_report(tool), **{dtype: plain(dtype) for dtype in dtypes}}
        times = best_times(calls, rounds=5)
        both = sum(times[dtype] for dtype in dtypes)
        rows.append([name, " + ".join(dtypes), both * 1e3, target, times["tool"] / both, first])
    header = ["tool", "plain runs", "plain, ms", "target", "with its report", "first call, s"]
    print_table("flan-t5-small's shape in Flax, 4 x 128: time over the plain runs'", header, rows)


if __name__ == "__main__":
    costs(T5())
