"""The values that `drift` keeps of a run, in arrays whose size is fixed.

Each value gives some of its elements, the same in the wide run and the narrow, and those of a block
make one vector. A loop has a row of such vectors. Of 1000 turns it keeps 32, evenly spaced: every
turn writes over the slot of the next that is kept, so the last slot ends with the last turn.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from lowbit.jax_backend import _internals
from lowbit.jax_backend._overflow._nodes import PARTS, Block, Node, Step, name_of
from lowbit.overflow._drifting import gaps

_IN_A_LOOP = 256  # Elements of a value, on each turn.
_MOST_TURNS = (64, 4, 2)  # By how many loops are around the loop.


class Sample(NamedTuple):
    """Both start with an axis of slots for each loop around the block."""

    turn: Any  # That of the innermost loop, from 1. It is 0 if the block did not run.
    values: Any  # [element, device]


Samples = dict[int, Sample]  # By the block's number.


def thinned(x: NDArray[Any]) -> NDArray[Any]:
    """What a loop keeps of a sample."""
    return x[:: max(math.ceil(len(x) / _IN_A_LOOP), 1)]


def _places(node: Node) -> NDArray[np.int64]:
    places = gaps.places(node.size)
    return thinned(places) if node.block.depth else places


def choose(nodes: Iterable[Node]) -> None:
    """Gives each a place in the sample of its block."""
    for node in dict.fromkeys(nodes):
        start = _width(node.block)
        count = len(_places(node)) * (2 if name_of(node.held) in PARTS else 1)
        node.block.sampled[node] = slice(start, start + count)


def _width(block: Block) -> int:
    return next(reversed(block.sampled.values()), slice(0)).stop or 0


def kept_turns(loop: Step) -> NDArray[np.int32]:
    depth, length = loop.blocks[0].depth - 1, loop.flow.length if loop.flow else 0
    most = _MOST_TURNS[min(depth, len(_MOST_TURNS) - 1)]
    if loop.name == "while":  # Its length is not known.
        return np.unique(np.geomspace(1, 10**6, most).astype(np.int32) - 1)
    count = length if length <= most else max(most // 2, min(most, 4))
    return np.linspace(0, max(length - 1, 0), max(count, 1)).round().astype(np.int32)


def taken(block: Block, values: Mapping[Node, jax.Array], clock: tuple[Any, ...]) -> Sample:
    dtype = jnp.result_type(float)
    parts = [jnp.zeros(0, dtype)]
    for node in block.sampled:
        x = _elements(values[node], _places(node))
        parts += [x.real, x.imag] if x.dtype.kind == "c" else [x.astype(dtype)]
    turn = jnp.asarray(clock[-1] + 1 if clock else 1, jnp.int32)
    return Sample(turn, jnp.concatenate(parts, dtype=dtype)[:, None])


def _elements(x: jax.Array, places: NDArray[np.int64]) -> jax.Array:
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):  # On a mesh with explicit axes.
        whole = NamedSharding(sharding.mesh, PartitionSpec())
        return x.at[np.unravel_index(places, x.shape)].get(out_sharding=whole)
    if len(places) == x.size:
        return x.reshape(-1)
    axes = tuple(range(x.ndim))
    index = np.stack(np.unravel_index(places, x.shape), -1).astype(np.int32)
    numbers = lax.GatherDimensionNumbers((), axes, axes)
    return lax.gather(x, index, numbers, (1,) * x.ndim, mode="promise_in_bounds")


def idle(step: Step) -> Samples:
    """Those of a step with blocks, before any has run."""
    found: Samples = {}
    for block in step.blocks:
        found[block.number] = Sample(np.int32(0), jnp.zeros((_width(block), 1), float))
        for inner in block.steps:
            found.update(idle(inner) if inner.blocks else {})
    if step.is_loop:
        return jax.tree.map(lambda x: lax.broadcast(x, kept_turns(step).shape), found)
    devices = 1 if step.flow else math.prod(_internals.mapped_axes(step.eqn.params).values())
    return {key: Sample(x.turn, jnp.repeat(x.values, devices, -1)) for key, x in found.items()}


def written(loop: Step, samples: Samples, latest: Samples, iteration: jax.Array) -> Samples:
    slot = (kept_turns(loop)[:-1] < iteration).sum()

    def write(old: jax.Array, new: jax.Array) -> jax.Array:
        return lax.dynamic_update_index_in_dim(old, new, slot, 0)

    return {**samples, **{key: jax.tree.map(write, samples[key], x) for key, x in latest.items()}}


def across(samples: Samples, axes: tuple[str, ...]) -> Samples:
    """Inside shard_map: those of all devices."""
    return {
        key: Sample(lax.pmax(turn, axes), lax.all_gather(x, axes, axis=x.ndim - 1, tiled=True))
        for key, (turn, x) in samples.items()
    }
