"""The primitives behind scaled quantization. They choose a path when lowering, as rounding's does.

Under vmap the first axes of every operand count examples.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from lowbit.jax_backend import _xla
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._primitive import may_call_core, shard_count
from lowbit.quantization import _native, _plan, _portable
from lowbit.quantization._plan import Plan, Shape
from lowbit.rounding._stream import Stream, row_major

_Types = list[tuple[Shape, str]]


def _part_types(x: Any, words: Any, *, plan: Plan) -> _Types:
    return _plan.part_types(plan.scheme, x.shape, words.ndim - 1)


def _quantize_in_core(x: Any, words: Any, *, plan: Plan) -> list[Any]:
    types = _part_types(x, words, plan=plan)
    grid = _native.grid(plan.scheme, x.shape, words.ndim - 1)
    always_three = [*types, ((), "float32")][:3]
    return _custom_call("lowbit_quantize", always_three, plan, grid, x, words[..., :2])[
        : len(types)
    ]


def _quantize_portably(x: Any, words: Any, *, plan: Plan, shards: int) -> list[Any]:
    examples, stream = words.ndim - 1, None
    if plan.reads_stream():
        stream = Stream(ARRAYS.bitcast(words, jnp.int32), row_major(x.shape[examples:]), True)
    return _portable.quantize(ARRAYS, plan, x, stream, examples, shards)


def _value_types(*_: Any, plan: Plan, shape: Shape) -> _Types:
    return [(shape, plan.dtype)]


def _dequantize_in_core(*parts: Any, plan: Plan, shape: Shape) -> list[Any]:
    grid = _native.grid(plan.scheme, shape, _plan.examples_in(plan.scheme, parts))
    always_three = [*parts, parts[1]][:3]
    return _custom_call("lowbit_dequantize", [(shape, plan.dtype)], plan, grid, *always_three)


def _dequantize_portably(*parts: Any, plan: Plan, shape: Shape, shards: int) -> list[Any]:
    return [_portable.dequantize(ARRAYS, plan, parts, shape)]


def _custom_call(name: str, types: _Types, plan: Plan, grid: Shape, *operands: Any) -> list[Any]:
    results = [jax.ShapeDtypeStruct(shape, ARRAYS.dtype(dtype)) for shape, dtype in types]
    words, sizes = np.array(_native.words(plan), np.int32), np.array(grid, np.int64)
    return _xla.call(name, results, *operands, plan=words, grid=sizes)


def _define(
    name: str,
    types: Callable[..., _Types],
    in_core: Callable[..., list[Any]],
    portably: Callable[..., list[Any]],
) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.lru_cache(maxsize=256)
    def jitted(**params: Any) -> Any:
        return jax.jit(functools.partial(primitive.bind, **params))

    def run(*operands: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return jitted(**params)(*operands)

    def result_types(first: Any, *rest: Any, native: bool, **params: Any) -> list[Any]:
        whole = NamedSharding(first.sharding.mesh, PartitionSpec())
        return [
            first.update(
                shape=shape, dtype=np.dtype(ARRAYS.dtype(dtype)), weak_type=False, sharding=whole
            )
            for shape, dtype in types(first, *rest, **params)
        ]

    def batch(operands: Any, axes: Any, **params: Any) -> Any:
        count = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
        operands = [
            jax.lax.broadcast(x, (count,)) if axis is None else jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes)
        ]
        if "shape" in params:
            params["shape"] = (count, *params["shape"])
        results = primitive.bind(*operands, **params)
        return results, [0] * len(results)

    def lower(context: Any, *operands: Any, cpu: bool, native: bool, **params: Any) -> Any:
        path = functools.partial(portably, shards=shard_count(context), **params)
        if cpu and native and may_call_core(context) and 0 not in context.avals_in[0].shape:
            path = functools.partial(in_core, **params)
        return mlir.lower_fun(path, multiple_results=True)(context, *operands)

    primitive.def_impl(run)
    primitive.def_abstract_eval(result_types)
    ad.primitive_jvps[primitive] = lambda *_, **__: _plan.refuse_gradient()
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, functools.partial(lower, cpu=False))
    mlir.register_lowering(primitive, functools.partial(lower, cpu=True), platform="cpu")
    return primitive


quantize_p = _define("lowbit_quantize", _part_types, _quantize_in_core, _quantize_portably)
dequantize_p = _define("lowbit_dequantize", _value_types, _dequantize_in_core, _dequantize_portably)
