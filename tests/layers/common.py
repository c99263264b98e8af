"""Weights made of random codes, and the product that they should give, in float64."""

import numpy as np

import lowbit
from lowbit import QTensor, Scheme
from tests.frameworks import dtype_of

NAMED = ["fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
OTHERS = [
    Scheme("e3m2", 64, "e8m0"),
    Scheme("e2m1", (16, 16), "e4m3", global_scale=True),
    Scheme("e2m1", (1, None), "e8m0"),
    Scheme("e2m1", 8, "float32"),
    Scheme("e4m3", (None, 1)),
    Scheme("e4m3", (3, 48), "bf16"),
    Scheme("e4m3", (None, 32), "e4m3"),
    Scheme("e4m3fnuz", 32, "e8m0"),
    Scheme("e5m2", None),
    Scheme("fp16", (5, 7)),
]
TOLERANCE = {"float64": 1e-14, "float32": 1e-6, "float16": 6e-4, "bfloat16": 4e-3}


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype_of(dtype))


def packed(scheme, *shape, seed=1):
    """Its blocks have scales that differ, so that a wrong one shows."""
    sizes = np.exp2(np.random.default_rng(seed).integers(-2, 3, size=(*shape[:-1], 1)))
    columns = np.exp2(np.arange(shape[-1]) // 16 % 3)
    return lowbit.quantize((normal(*shape, seed=seed) * sizes * columns).astype(np.float32), scheme)


def parts(q):
    return [part for name, part in q.state_dict().items() if name != "header"]


def like(q, codes, scales, global_scale=None):
    return QTensor(codes, scales, q.scheme, q.shape, global_scale=global_scale)


def expected(x, q, bias=None, transposed=False):
    weight = q.dequantize("float32").astype(np.float64)
    with np.errstate(invalid="ignore"):
        y = x.astype(np.float64) @ (weight if transposed else weight.T)
    return y if bias is None else y + bias.astype(np.float64)


def error(got, want):
    assert got.shape == want.shape
    return np.linalg.norm(np.asarray(got).astype(np.float64) - want) / np.linalg.norm(want)
