"""Takes a call's arguments and results apart: arrays for `jax.jit`, and a key for all else.

``(x, "train", model)`` becomes `x` and the model's weights, and a shell that remembers the tuple,
the string and the model's structure. Calls with equal shells share one compiled program.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any, Callable

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from lowbit.jax_backend import _nnx
from lowbit.jax_backend._overflow import _scopes

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)


class _Slot(enum.Enum):
    ARRAY = enum.auto()
    OBJECT = enum.auto()


@jax.tree_util.register_static
class Shell:
    """A nest without its arrays, and without the state of its NNX objects."""

    def __init__(self, tree: PyTreeDef, slots: tuple[object, ...], graph: object, state: PyTreeDef):
        self.tree, self.slots, self.graph, self.state = tree, slots, graph, state
        self._key: object = (tree, slots, tuple(map(type, slots)), graph, state)  # 1 == 1.0 == True
        try:
            hash(self._key)
        except TypeError:  # It may change unnoticed, so it is traced each time.
            self._key = object()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shell) and self._key == other._key

    def filled(self, arrays: Sequence[jax.Array]) -> tuple[Any, Sequence[object]]:
        """The nest again, and its NNX objects."""
        plain, state = jax.tree.unflatten(self.state, arrays)
        objects = _nnx.merge(self.graph, state)
        sources = {_Slot.ARRAY: iter(plain), _Slot.OBJECT: iter(objects)}
        leaves = [next(sources[x]) if isinstance(x, _Slot) else x for x in self.slots]
        return jax.tree.unflatten(self.tree, leaves), objects


def emptied(nest: object, traced: tuple[type, ...]) -> tuple[Shell, list[jax.Array], list[object]]:
    """The shell, the arrays that fill it, and the NNX objects whose state is among those."""
    leaves, tree = jax.tree.flatten(nest, is_leaf=_nnx.is_object)
    slots = tuple(
        _Slot.ARRAY if isinstance(x, traced) else _Slot.OBJECT if _nnx.is_object(x) else x
        for x in leaves
    )
    objects = [x for x, slot in zip(leaves, slots) if slot is _Slot.OBJECT]
    graph, state = _nnx.split(objects)
    plain = [x for x, slot in zip(leaves, slots) if slot is _Slot.ARRAY]
    arrays, both = jax.tree.flatten((plain, state))
    return Shell(tree, slots, graph, both), arrays, objects


def labels(shell: Shell, arrays: Sequence[jax.Array]) -> list[str]:
    paths = {
        id(leaf): name + jax.tree_util.keystr(path)
        for name, nest in shell.filled(arrays)[0].items()
        for path, leaf in jax.tree_util.tree_leaves_with_path(nest)
    }
    return [paths.get(id(x), "an input") for x in arrays]


def trace(
    fn: Callable[..., Any], shell: Shell, arrays: Sequence[jax.Array]
) -> tuple[ClosedJaxpr, Shell]:
    """The call's jaxpr, and the shell of what that gives: the result, and the new NNX state."""
    shells = []

    def flat(*leaves: jax.Array) -> list[jax.Array]:
        nest, objects = shell.filled(leaves)
        args, kwargs = nest.pop("args"), nest.pop("kwargs")
        with _scopes.named_scopes(objects):
            result = _nnx.holding(fn, nest)(*args, **kwargs)
        outer, outputs, _ = emptied((result, _nnx.split(objects)[1]), (jax.Array,))
        shells.append(outer)
        return outputs

    return jax.make_jaxpr(flat)(*arrays), shells[-1]
