"""Multiplies by a packed weight with the framework's own matrix product, a panel at a time.

A 4096 x 4096 weight is dequantized 256 rows at a time, which stay in cache. Each panel gives 256
columns of the result. Cut into columns instead, each panel gives a term of every sum. A smaller
weight is cut too, into four, so that no weight of any size to speak of is ever whole. On a GPU
a launch costs more than a cache miss, so panels are far larger.
"""

from __future__ import annotations

import math

from lowbit._op import Call, Cut
from lowbit._typing import Array, Shape
from lowbit.backend import Backend
from lowbit.layers._plan import Product, operands, weight_shape
from lowbit.quantization._ops import DEQUANTIZE, cuts
from lowbit.quantization._plan import Quantization, codes_shape, scales_shape

LARGEST, SMALLEST, LARGEST_ON_GPU = 2**20, 2**17, 2**26  # Elements of a panel.


def multiply(backend: Backend, call: Call[Product], of_columns: bool) -> Array:
    """`of_columns` is which way to cut the weight, if its blocks allow either."""
    xp, plan, shape = backend.xp, call.plan, weight_shape(call)
    x, _, bias = operands(plan, call.arrays)
    axis = -1 if of_columns else -2
    if cuts(plan.scheme, axis)[0][1] >= shape[axis]:
        axis = -3 - axis
    is_summed = (axis == -2) == plan.transposed
    dtype = "float64" if plan.dtype == "float64" else "float32"
    if plan.dtype == "bfloat16" and not is_summed and backend._multiplies_bfloat16(x):
        dtype = "bfloat16"

    def wide(array: Array) -> Array:
        return xp.astype(array, backend.dtype(dtype), copy=False)

    tokens = wide(xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1])))
    bias = None if bias is None else wide(bias)

    def add_panel(start: int, size: int, y: Array) -> Array:
        panel = wide(_dequantized(backend, call, dtype, axis, start, size))
        panel = panel if plan.transposed else xp.matrix_transpose(panel)
        if is_summed:
            return y + backend._dot(backend._window(tokens, 1, start, size), panel)
        share = None if bias is None else backend._window(bias, 0, start, size)
        return backend._put(
            y, 1, start, xp.astype(_affine(backend, tokens, panel, share), y.dtype, copy=False)
        )

    y = zeros(backend, (tokens.shape[0], call.shape[-1]), tokens if is_summed else x)
    largest = LARGEST if backend._is_on_cpu(x) else LARGEST_ON_GPU
    step = _step(cuts(plan.scheme, axis)[0], shape, largest)
    whole, rest = divmod(shape[axis], step)
    y = backend._fold(whole, lambda index, y: add_panel(index * step, step, y), y)
    if rest:
        y = add_panel(whole * step, rest, y)
    if is_summed and bias is not None:
        y = y + bias
    return xp.reshape(xp.astype(y, x.dtype, copy=False), call.shape)


def zeros(backend: Backend, shape: Shape, like: Array) -> Array:
    return backend.xp.zeros(shape, dtype=like.dtype, device=backend.device(like))


def _step(cut: Cut, shape: Shape, largest: int) -> int:
    axis, grain = cut
    elements = min(largest, max(SMALLEST, math.prod(shape) // 4))
    return max(elements // max(shape[-3 - axis], 1) // grain, 1) * grain


def _affine(backend: Backend, tokens: Array, panel: Array, bias: Array | None) -> Array:
    if backend.dtype_name(tokens) == "bfloat16":  # It adds the bias before it rounds.
        return backend._linear(tokens, backend.xp.matrix_transpose(panel), bias)
    return backend._dot(tokens, panel) if bias is None else backend._dot(tokens, panel) + bias


def _dequantized(
    backend: Backend, call: Call[Product], dtype: str, axis: int, start: int, size: int
) -> Array:
    """`size` of the weight's rows or columns. `start` lies between blocks and bytes."""
    scheme, (codes, scales, *global_scale) = call.plan.scheme, operands(call.plan, call.arrays)[1]
    rows, columns = weight_shape(call)
    shape = (rows, size) if axis == -1 else (size, columns)
    (_, grain), of_codes, of_scales = cuts(scheme, axis)
    first = start // grain
    codes = backend._window(codes, axis + 2, first * of_codes[1], codes_shape(scheme, shape)[axis])
    if of_scales is not None:
        count = scales_shape(scheme, shape)[axis]
        scales = backend._window(scales, axis + 2, first * of_scales[1], count)
    plan = Quantization(scheme, "bfloat16" if dtype == "bfloat16" else "float32")
    return backend._run(DEQUANTIZE, Call(plan, [codes, scales, *global_scale], shape=shape))[0]
