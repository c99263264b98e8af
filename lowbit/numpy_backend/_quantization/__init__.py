"""Scaled quantization in NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowbit.numpy_backend._backend import NUMPY, THREADS, address_of
from lowbit.quantization import _native, _portable
from lowbit.quantization._plan import Plan, examples_in, part_types
from lowbit.rounding._portable import stream_at


def quantize(plan: Plan, x: Any, key: Any) -> list[Any]:
    x, key = np.asarray(x, order="C"), NUMPY.key(key) if plan.reads_stream() else 0
    if not _native.serves(x.shape):
        place = stream_at(NUMPY, x, key, 0) if plan.reads_stream() else None
        return [np.asarray(part) for part in _portable.quantize(NUMPY, plan, x, place)]
    parts = [np.empty(*kind) for kind in part_types(plan.scheme, x.shape, 0)]
    grid, stream = _native.grid(plan.scheme, x.shape), np.array([key, 0], np.uint64)
    addresses = [*map(address_of, parts)]
    _native.compiled(plan).quantize(grid, address_of(x), address_of(stream), addresses, THREADS)
    return parts


def dequantize(plan: Plan, parts: Sequence[Any], shape: Sequence[int]) -> Any:
    parts = [np.asarray(part, order="C") for part in parts]
    if not _native.serves(shape):
        return _portable.dequantize(NUMPY, plan, parts, shape)
    out = np.empty(shape, NUMPY.dtype(plan.dtype))
    grid = _native.grid(plan.scheme, shape, examples_in(plan.scheme, parts))
    _native.compiled(plan).dequantize(grid, [*map(address_of, parts)], address_of(out), THREADS)
    return out


def fake_quantize(plan: Plan, x: Any, key: Any) -> Any:
    return dequantize(plan, quantize(plan, x, key), x.shape)
