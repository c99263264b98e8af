"""The primitive behind every rounding function.

It lowers to the core's custom call where that is right, and to the portable path everywhere else:
off the CPU, in an exported program, and where XLA will partition the array among devices. All of
that is known only when lowering, which is why this is a primitive and not a plain function.

Its operands are the array and its stream's words. Under vmap the array's first axes count
examples, and the words have those axes too, of size 1 where the examples share a stream.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from lowbit import _native
from lowbit._conversion import Conversion
from lowbit.jax_backend import _keys, _xla
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.rounding import _portable
from lowbit.rounding._stream import Stream, row_major

convert_p = Primitive("lowbit_convert")


@convert_p.def_impl
def _run(x: Any, words: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(x, words, **params)


_jitted = jax.jit(convert_p.bind, static_argnames=("conversion", "aligned", "native"))


@convert_p.def_abstract_eval
def _result_type(x: Any, words: Any, *, conversion: Conversion, **_: Any) -> Any:
    return x.update(dtype=np.dtype(ARRAYS.dtype(conversion.result)), weak_type=False)


def _jvp(primals: Any, tangents: Any, *, conversion: Conversion, **params: Any) -> Any:
    result = convert_p.bind(*primals, conversion=conversion, **params)
    if not conversion.has_gradient() or isinstance(tangents[0], ad.Zero):
        return result, ad.Zero(jax.typeof(result).to_tangent_aval())
    return result, tangents[0].astype(result.dtype)


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[Any, int]:
    (x, words), (x_axis, words_axis) = operands, axes
    words = words[None] if words_axis is None else jnp.moveaxis(words, words_axis, 0)
    x = jax.lax.broadcast(x, words.shape[:1]) if x_axis is None else jnp.moveaxis(x, x_axis, 0)
    return convert_p.bind(x, words, **params), 0


def _custom_call(conversion: Conversion, x: Any, words: Any) -> Any:
    result = jax.ShapeDtypeStruct(x.shape, ARRAYS.dtype(conversion.result))
    described = np.array(_native.words(conversion), np.int32)
    return _xla.call("lowbit_convert", [result], x, words, conversion=described)[0]


def _array_operations(
    conversion: Conversion, x: Any, words: Any, aligned: bool, shards: int
) -> Any:
    stream = None
    if conversion.reads_stream():
        strides = row_major(x.shape[words.ndim - 1 :])
        stream = Stream(ARRAYS.bitcast(words, jnp.int32), strides, aligned)
    result = _portable.convert(ARRAYS, conversion, x, stream, shards)
    if conversion.operation == "random_bits" and shards > 1:  # Nothing else ties it to `x`.
        return result + _zeros_that_depend_on(x)
    return result


def _zeros_that_depend_on(x: Any) -> Any:
    """The sharding spreads through these, as the compiler does not see that they are all 0."""
    numbers = jax.random.key_data(x)[..., 0] if _keys.is_typed_key(x) else jnp.real(x)
    return ((numbers > 1) & (numbers < 1)).astype(jnp.int32)


def shard_count(context: Any) -> int:
    """Among how many devices XLA may yet split the operands."""
    axes = context.module_context.axis_context
    if hasattr(axes, "mesh"):  # Inside shard_map.
        sizes = [size for name, size in axes.mesh.shape.items() if name not in axes.manual_axes]
        return int(np.prod(sizes))
    return getattr(axes, "num_devices", 1)


def may_call_core(context: Any) -> bool:
    exported = context.module_context.lowering_parameters.for_export
    return shard_count(context) == 1 and not exported and _xla.handlers_available()


def _lower(
    context: Any, *operands: Any, cpu: bool, conversion: Conversion, aligned: bool, native: bool
) -> Any:
    if cpu and native and may_call_core(context):
        path: Any = _custom_call
    else:
        path = functools.partial(_array_operations, aligned=aligned, shards=shard_count(context))

    def converted(x: Any, words: Any) -> Any:
        if conversion.result != "float4_e2m1fn":
            return path(conversion, x, words)
        codes = path(conversion._replace(result="uint8"), x, words)  # XLA packs 4-bit buffers.
        return ARRAYS.bitcast(codes.astype(jnp.uint4), jnp.float4_e2m1fn)

    return mlir.lower_fun(converted, multiple_results=False)(context, *operands)


ad.primitive_jvps[convert_p] = _jvp
batching.primitive_batchers[convert_p] = _batch
mlir.register_lowering(convert_p, functools.partial(_lower, cpu=False))
mlir.register_lowering(convert_p, functools.partial(_lower, cpu=True), platform="cpu")
