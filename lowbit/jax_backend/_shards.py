"""What operators, layers and optimizers need to know of meshes, in each JAX's spelling.

Inside `shard_map` a type says over which of the mesh's axes its array varies from shard to shard,
unless that check is off.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import Any, Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from lowbit._typing import Shape


def varying_with(x: Array, others: Sequence[Array]) -> Array:
    """Inside shard_map: `x`, typed as differing among devices wherever one of `others` does."""
    for other in others:
        x = jnp.where(jnp.ones_like(other, bool, shape=()), x, x)
    return x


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
    return _from_sharding("reshard")(x, sharding)


def partitioned(
    function: Callable[..., list[Array]], mesh: Any, spec: Sequence[Any], shapes: list[Shape]
) -> Callable[..., list[Array]]:
    """For a mesh with explicit axes: leaves it to XLA how to split the work of `function`.

    The results, of these `shapes`, are split by `spec` along each axis that allows.
    """
    results = [fitted(mesh, spec, shape) for shape in shapes]
    return _from_sharding("auto_axes")(function, axes=mesh.explicit_axes, out_sharding=results)


def partitioned_like(
    x: Array, function: Callable[..., Any], shapes: list[Shape]
) -> Callable[..., list[Array]]:
    """`function`, with results of these `shapes` split as `x` is, if its mesh has explicit axes."""
    sharding = jax.typeof(x).sharding
    is_explicit = sharding.mesh.explicit_axes
    return partitioned(function, sharding.mesh, sharding.spec, shapes) if is_explicit else function


def fitted(mesh: Any, spec: Sequence[Any], shape: Shape) -> NamedSharding:
    """It splits an array of `shape` by `spec` along each axis that allows."""

    def kept(names: str | tuple[str, ...] | None, size: int) -> object:
        each = (names,) if isinstance(names, str) else names or ()
        return None if size % math.prod(mesh.shape[name] for name in each) else names

    return NamedSharding(mesh, PartitionSpec(*map(kept, spec, shape)))


def _from_sharding(name: str) -> Any:
    home = "jax.sharding" if hasattr(jax.sharding, name) else "jax.experimental.shard"
    return getattr(importlib.import_module(home), name)


def _varying(x: Array) -> frozenset[Any]:
    kind: Any = jax.typeof(x)
    return kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma
