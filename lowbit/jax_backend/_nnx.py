"""Flax NNX modules hold state that a call changes, which a traced call must take and give back.

For ``lambda x: model(x)``, `held_by` finds `model`, whose arrays become arguments, and `holding`
runs the lambda on a traced copy of it. Afterwards `update` writes new state, such as batch
statistics, back.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Sequence
from typing import Any, Callable

import jax

from lowbit.overflow import _nests

Setting = tuple[object, str, object]  # An object's path, and an attribute's name and value.


def module() -> Any:
    """`flax.nnx`, or None if it is not imported."""
    return sys.modules.get("flax.nnx")


def is_object(value: object) -> bool:
    nnx = module()
    return nnx is not None and isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object)


def has_state(value: object) -> bool:
    return is_object(value) or (module() is not None and isinstance(value, module().Variable))


def held_by(fn: Callable[..., Any]) -> dict[str, object]:
    """The objects that `fn` is, is bound to, or names in its code."""
    if type(fn) is functools.partial:
        parts = enumerate((fn.func, *fn.args))
        return {f"part {place}": held for place, part in parts if (held := held_by(part))}
    found = {"self": fn.__self__ if inspect.ismethod(fn) else fn}
    if module() is not None and inspect.isfunction(fn):
        found = _nests.captured(fn)
    return {name: value for name, value in found.items() if is_object(value)}


def holding(fn: Callable[..., Any], objects: dict[str, Any]) -> Callable[..., Any]:
    """`fn` with other objects in the place of those that it holds."""
    if not objects:
        return fn
    if type(fn) is functools.partial:
        parts = enumerate((fn.func, *fn.args))
        first, *args = (holding(part, objects.get(f"part {place}", {})) for place, part in parts)
        return functools.partial(first, *args, **fn.keywords)
    if not inspect.isfunction(fn):
        owner = objects["self"]
        return types.MethodType(fn.__func__, owner) if inspect.ismethod(fn) else owner
    cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or ()))
    named = {name: value for name, value in objects.items() if name not in cells}
    cells.update({name: types.CellType(objects[name]) for name in cells if name in objects})
    scope = {**fn.__globals__, **named} if named else fn.__globals__
    twin = types.FunctionType(fn.__code__, scope, fn.__name__, fn.__defaults__, (*cells.values(),))
    twin.__kwdefaults__ = fn.__kwdefaults__
    return twin


def split(objects: Sequence[object]) -> tuple[object, object]:
    """What is static in them, and their arrays."""
    return module().split(tuple(objects)) if objects else (None, None)


def merge(static: object, state: object) -> Sequence[object]:
    return () if static is None else module().merge(static, state)


def changed(objects: Sequence[object], before: Sequence[object]) -> object:
    """The part of their state that has other leaves than those `before`."""
    if not objects:
        return None
    known, state = set(map(id, before)), module().to_flat_state(split(objects)[1])
    new = [(path, x) for path, x in state if not known.issuperset(map(id, jax.tree.leaves(x)))]
    return module().from_flat_state(new)


def to_write_back(objects: Sequence[object], before: Sequence[object]) -> object:
    """Their variables and new arrays. An old array may lie in a QTensor, which is read-only."""
    if not objects:
        return None
    known, state = set(map(id, before)), module().to_flat_state(split(objects)[1])
    return module().from_flat_state([(path, x) for path, x in state if id(x) not in known])


def _parts(objects: Sequence[object]) -> dict[object, object]:
    found = module().iter_graph(tuple(objects)) if objects else ()
    return {path: each for path, each in found if is_object(each)}


def settings(objects: Sequence[object]) -> set[Setting]:
    """Their attributes that are Python numbers or text, which are no part of their state."""
    return {
        (path, name, value)
        for path, each in _parts(objects).items()
        for name, value in vars(each).items()
        if isinstance(value, (int, float, str))
    }


def configure(objects: Sequence[object], changes: Sequence[Setting]) -> None:
    parts = _parts(objects) if changes else {}
    for path, name, value in changes:
        if path in parts:
            setattr(parts[path], name, value)


def update(objects: Sequence[object], state: object) -> None:
    if objects:
        module().update(tuple(objects), state)
