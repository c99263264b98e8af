"""Scaled quantization in JAX."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.export

from lowbit import _native
from lowbit.jax_backend import _keys
from lowbit.jax_backend._quantization._primitives import dequantize_p, quantize_p
from lowbit.jax_backend._quantization._sharding import partitioned
from lowbit.quantization import _qtensor
from lowbit.quantization._plan import Plan, part_types
from lowbit.quantization._qtensor import PART_NAMES, QTensor


def quantize(plan: Plan, x: jax.Array, key: Any) -> list[jax.Array]:
    return _quantize(x, _checked_key(plan, key), plan, _native.enabled)


def dequantize(plan: Plan, parts: Sequence[jax.Array], shape: Sequence[int]) -> jax.Array:
    return _dequantize(parts, tuple(shape), plan, _native.enabled)


def fake_quantize(plan: Plan, x: jax.Array, key: Any) -> jax.Array:
    return _fake_quantize(x, _checked_key(plan, key), plan, _native.enabled)


def _checked_key(plan: Plan, key: Any) -> Any:
    return _keys.checked_key(key) if plan.reads_stream() else None


@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _quantize(x: jax.Array, key: Any, plan: Plan, native: bool) -> list[jax.Array]:
    bind = functools.partial(quantize_p.bind, plan=plan, native=native)
    shapes = [shape for shape, _ in part_types(plan.scheme, x.shape, 0)]
    return partitioned(bind, shapes, jax.lax.stop_gradient(x), _keys.stream_words(key, None))


@functools.partial(jax.jit, static_argnums=(1, 2, 3), inline=True)
def _dequantize(parts: Any, shape: tuple[int, ...], plan: Plan, native: bool) -> jax.Array:
    bind = functools.partial(dequantize_p.bind, plan=plan, shape=shape, native=native)
    return partitioned(bind, [shape], *parts)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _straight_through(x: jax.Array, key: Any, plan: Plan, native: bool) -> jax.Array:
    def there_and_back(x: jax.Array, key: Any) -> list[jax.Array]:
        return [_dequantize(_quantize(x, key, plan, native), x.shape, plan, native)]

    return partitioned(there_and_back, [x.shape], x, key)[0]


@_straight_through.defjvp
def _(plan: Plan, native: bool, primals: Any, tangents: Any) -> Any:
    return _straight_through(*primals, plan, native), tangents[0]


_fake_quantize = jax.jit(_straight_through, static_argnums=(2, 3), inline=True)


def _flatten_with_keys(q: QTensor[Any]) -> tuple[list[Any], Any]:
    keys = map(jax.tree_util.GetAttrKey, PART_NAMES)
    return [*zip(keys, q._parts)], (q._scheme, q._dtype, q._padding)


def _unflatten(rest: Any, parts: Any) -> QTensor[Any]:
    return _qtensor.assemble(parts, *rest)


def _serialize(rest: Any) -> bytes:
    return _unflatten(rest, ())._header().encode()


def _deserialize(header: bytes) -> Any:
    return _qtensor.parse_header(header.decode())


jax.tree_util.register_pytree_with_keys(QTensor, _flatten_with_keys, _unflatten)
jax.export.register_pytree_node_serialization(
    QTensor,
    serialized_name="lowbit.QTensor",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
)
