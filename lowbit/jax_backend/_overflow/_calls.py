"""Takes a call's arguments and results apart: arrays for `jax.jit`, and a key for all else.

``(x, "train", model)`` becomes `x` and the model's weights, and a shell that remembers the tuple,
the string and the model's structure. Calls with equal shells share one compiled program.
"""

from __future__ import annotations

import contextlib
import enum
import weakref
from collections.abc import MutableMapping, Sequence
from typing import Any, Callable, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef

from lowbit import _native
from lowbit.jax_backend import _nnx
from lowbit.jax_backend._overflow import _scopes
from lowbit.jax_backend._overflow._held import Copies, Held
from lowbit.jax_backend._overflow._holders import JITTED

ARRAY_TYPES = (jax.Array, np.ndarray, np.generic)
# A jitted function promises not to change, so `watch(jitted)(x)` compiles once.
_of_jitted: MutableMapping[object, jax.stages.Wrapped] = weakref.WeakKeyDictionary()

Setting = TypeVar("Setting")
Found = TypeVar("Found")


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


class Call(NamedTuple):
    held: Held
    shell: Shell
    arrays: Sequence[jax.Array]
    numbers: tuple[int, ...]  # Which of the arrays were Python floats.


class Traced(NamedTuple):
    closed: ClosedJaxpr
    shell: Shell  # Of what the jaxpr gives: the result, and new NNX state and settings.
    returned: list[int]  # Which of those arrays are the result's.


def labels(call: Call) -> list[str]:
    paths = {
        id(leaf): name + jax.tree_util.keystr(path)
        for name, nest in call.shell.filled(call.arrays)[0].items()
        for path, leaf in jax.tree_util.tree_leaves_with_path(nest)
    }
    return [paths.get(id(x), "an input") for x in call.arrays]


def trace(
    call: Call,
    extras: Sequence[tuple[object, jax.Array]] = (),
    lend: Callable[[Copies], contextlib.AbstractContextManager[Copies]] | None = None,
    prepare: Callable[[object, Sequence[object]], Copies] = lambda nest, objects: {},
) -> Traced:
    """`extras` are more arguments, each after the array that fn holds and it replaces, or None.
    `lend` takes the place of `Held.lent`. `prepare` may change the copied nest and its NNX objects,
    and gives copies of more that fn holds."""
    held, found = call.held, []

    def flat(leaves: list[jax.Array], weights: list[jax.Array]) -> list[jax.Array]:
        nest, objects = call.shell.filled(leaves)
        new = dict(prepare(nest, objects))
        settings = _nnx.settings(objects)
        args, kwargs = nest.pop("args"), nest.pop("kwargs")
        new.update((id(held.objects[name]), each) for name, each in nest.items())
        new.update((id(old), x) for (old, _), x in zip(extras, weights) if old is not None)
        with (lend or held.lent)(new) as made:

            def copy_of(x: Any) -> Any:
                return made.get(id(x), x)

            given = jax.tree.map(copy_of, (args, kwargs), is_leaf=_nnx.is_object)
            modules = filter(_scopes.is_equinox, jax.tree.leaves(given, _scopes.is_equinox))
            with _scopes.named_scopes([*objects, *map(copy_of, held.modules), *modules]):
                result = copy_of(held.fn)(*given[0], **given[1])
        changes = list(_nnx.settings(objects) - settings)
        state = _nnx.to_write_back(objects, leaves)
        shell, outputs, _ = emptied((result, state, changes), (jax.Array,))
        own = set(map(id, emptied(result, (jax.Array,))[1]))
        found.append((shell, [i for i, x in enumerate(outputs) if id(x) in own]))
        return outputs

    return Traced(jax.make_jaxpr(flat)(list(call.arrays), [x for _, x in extras]), *found[-1])


class _Constants:
    """The arrays that fn holds. They are compiled in, so others need another program."""

    def __init__(self, held: Held) -> None:
        self._arrays = [x for x in held.arrays if not isinstance(x, jax.core.Tracer)]
        self._key = tuple(map(id, self._arrays))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constants) and self._key == other._key


def _opaque(leaves: Sequence[object]) -> list[object]:
    return [x for x in leaves if not (isinstance(x, (_Slot, *ARRAY_TYPES)) or _nnx.is_object(x))]


def _program(get_fn: Callable[[], object]) -> jax.stages.Wrapped:
    def watched(key: tuple[Any, ...], shell: Shell, arrays: list[jax.Array]) -> Any:
        run, setting, numbers, *_ = key
        return run(Call(Held(get_fn(), _opaque(shell.slots)), shell, arrays, numbers), setting)

    return jax.jit(watched, static_argnums=0)


def compiled(
    fn: Callable[..., Any],
    run: Callable[[Call, Setting], tuple[Shell, list[jax.Array], Found]],
    setting: Setting,
) -> Callable[..., tuple[Any, Found]]:
    """Hands each call of `fn` to `run`, under `jax.jit`. That gives the shell and the arrays of a
    `Traced`, and what it found."""
    if type(fn) is JITTED and fn not in _of_jitted:
        _of_jitted[fn] = _program(weakref.ref(fn))
    program = _of_jitted[fn] if type(fn) is JITTED else _program(lambda: fn)

    def attempt(held: Held, nest: object, traced: tuple[type, ...]) -> tuple[Any, Found]:
        shell, arrays, objects = emptied(nest, traced)
        numbers = tuple(i for i, x in enumerate(arrays) if not isinstance(x, ARRAY_TYPES))
        key = run, setting, numbers, _native.enabled, _Constants(held)
        results, outputs, found = program(key, shell, arrays)
        (result, state, changes), _ = results.filled(outputs)
        _nnx.update(objects, state)
        _nnx.configure(objects, changes)
        return result, found

    def called(*args: Any, **kwargs: Any) -> tuple[Any, Found]:
        leaves = jax.tree.leaves((args, kwargs), is_leaf=_nnx.is_object)
        held = Held(fn, _opaque(leaves))  # What it holds may change.
        nest = {**held.objects, "args": args, "kwargs": kwargs}
        if any(type(leaf) is float for leaf in jax.tree.leaves(nest)):
            # Traced, a learning rate can change without a new compilation. But it may be static.
            with contextlib.suppress(TypeError, ValueError):
                return attempt(held, nest, (*ARRAY_TYPES, float))
        try:
            return attempt(held, nest, ARRAY_TYPES)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise TypeError(
                "lowbit traces fn as jax.jit does, but fn needs an array's value in Python (see "
                "above): watch the part that can be jitted, and use detect_overflow for the rest"
            ) from error

    return called
