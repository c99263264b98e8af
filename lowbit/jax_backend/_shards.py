"""What a layer needs to know of meshes, in the spelling of each JAX version.

Inside `shard_map` a type says over which of the mesh's axes its array varies from shard to shard,
unless that check is off.
"""

from __future__ import annotations

import importlib
from typing import Any

import jax
from jax import Array, lax

from lowbit.jax_backend._register import varying_with


def varying_alike(*arrays: Array | None) -> list[Any]:
    """The arrays, each marked as varying over all the axes that any of them does."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    given = [x for x in arrays if x is not None]
    return [None if x is None else varying_with(x, given) for x in arrays]


def own_key(key: Array, x: Array) -> Array:
    """A key that differs between any two shards whose `x` may."""
    for axis in jax.sharding.get_abstract_mesh().manual_axes:
        index = lax.axis_index(axis)
        if axis in _varying(x) or not _varying(index):  # Then the check is off.
            key = jax.random.fold_in(key, index)
    return key


def resharded(x: Array, sharding: object) -> Array:
    home = "jax.sharding" if hasattr(jax.sharding, "reshard") else "jax.experimental.shard"
    return importlib.import_module(home).reshard(x, sharding)


def _varying(x: Array) -> frozenset[Any]:
    kind: Any = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma
