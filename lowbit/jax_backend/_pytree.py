"""Lets JAX's tree functions and `jax.export` look into a QTensor."""

from __future__ import annotations

from collections.abc import Iterable

import jax
import jax.export
from jax import Array

from lowbit.quantization import Scheme, _qtensor
from lowbit.quantization._qtensor import PART_NAMES, QTensor

_Rest = tuple[Scheme, str, int]


def _flatten_with_keys(q: QTensor[Array]) -> tuple[list[tuple[object, Array]], _Rest]:
    keys = map(jax.tree_util.GetAttrKey, PART_NAMES)
    return [*zip(keys, q._parts)], (q._scheme, q._dtype, q._padding)


def _unflatten(rest: _Rest, parts: Iterable[Array]) -> QTensor[Array]:
    return _qtensor.assemble(list(parts), *rest)


def _serialize(rest: _Rest) -> bytes:
    return _unflatten(rest, ())._header().encode()


def _deserialize(header: bytes) -> _Rest:
    return _qtensor.parse_header(header.decode())


jax.tree_util.register_pytree_with_keys(QTensor, _flatten_with_keys, _unflatten)
jax.export.register_pytree_node_serialization(
    QTensor,
    serialized_name="lowbit.QTensor",
    serialize_auxdata=_serialize,
    deserialize_auxdata=_deserialize,
)
