"""What a function holds beside its arguments, and copies of it that hold other things.

``jax.grad(lambda x: model.apply(params, x))`` holds the lambda, which holds the dict `params`,
which holds the weights. `Held` lists those. `replaced` gives a new function, lambda and dict around
other weights. Only what lies on the way to them is copied, and the originals are never touched.
"""

from __future__ import annotations

import copy
import functools
import os
import random
import sys
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from lowbit.jax_backend import _nnx
from lowbit.jax_backend._overflow import _scopes
from lowbit.overflow import _nests

JITTED = type(jax.jit(abs))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_EMPTY = (str, bytes, int, float, type(None), type, types.ModuleType, np.generic, np.dtype)
_INSTALLED = tuple(sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib"))


class Held:
    def __init__(self, fn: object) -> None:
        self.fn = fn
        self.objects: dict[str, object] = {}  # NNX's, by name.
        self.arrays: list[Any] = []
        self.modules: list[object] = []  # Equinox's.
        self.generators: list[object] = []
        self.names = {id(fn): "self"}
        self._parts: dict[int, tuple[object, dict[Any, Any]]] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        pending = deque([fn])
        while pending:
            value = pending.popleft()
            if _nnx.is_object(value):
                name = self.names[id(value)]
                while name in self.objects or name in ("args", "kwargs"):
                    name += "'"
                self.objects[name] = value
            elif isinstance(value, (jax.Array, np.ndarray)):
                self.arrays.append(value)
            elif isinstance(value, _GENERATORS):
                self.generators.append(value)
            else:
                pending += self._opened(value)

    def _opened(self, value: object) -> list[object]:
        """Those of its parts that are new."""
        if _scopes.is_equinox(value):
            self.modules.append(value)
        parts, found = _parts(value, value is self.fn), []
        self._parts[id(value)] = value, parts
        for key, part in parts.items():
            if not isinstance(part, _EMPTY):
                self._holders[id(part)].append(id(value))
                if id(part) not in self.names:
                    self.names[id(part)] = _name(self.names[id(value)], value, key)
                    found.append(part)
        return found

    def replaced(self, new: Mapping[int, object]) -> dict[int, Any]:
        """`new`, which goes by `id`, with a copy of all that holds one of those."""
        made, stale = dict(new), set[int]()
        pending = list(new)
        while pending:
            holders = set(self._holders.get(pending.pop(), ())) - stale
            stale |= holders
            pending += holders

        def copied(key: int) -> None:
            stale.remove(key)  # So a function that calls itself calls the original.
            value, parts = self._parts[key]
            for part in parts.values():
                if id(part) in stale:
                    copied(id(part))
            changes = {name: made[id(part)] for name, part in parts.items() if id(part) in made}
            made[key] = _changed(value, changes) if changes else value

        if id(self.fn) in stale:
            copied(id(self.fn))
        return made


def is_packed(value: object) -> bool:
    """Whether it is lowbit's, such as a QTensor, whose floats are no values to be converted."""
    return type(value).__module__.partition(".")[0] == "lowbit" and not callable(value)


def _is_installed(module: object) -> bool:
    file = getattr(sys.modules.get(str(module)), "__file__", None)
    return file is not None and file.startswith(_INSTALLED)


def _goes_by_attributes(value: object) -> bool:
    own = isinstance(value, types.SimpleNamespace) or not _is_installed(type(value).__module__)
    return bool(getattr(value, "__dict__", None)) and (own or callable(value))


def _flattened(value: object) -> tuple[list[Any], Any]:
    return jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda x: x is not value)


def _parts(value: Any, is_root: bool) -> dict[Any, Any]:
    if isinstance(value, types.FunctionType):
        named = _nests.captured(value)
        if not is_root and _is_installed(value.__globals__.get("__name__")):
            named = {name: named[name] for name in value.__code__.co_freevars if name in named}
        return {**named, "__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    if isinstance(value, JITTED):
        return {"__wrapped__": value.__wrapped__}  # type: ignore[attr-defined]
    if isinstance(value, types.MethodType):
        return {"__func__": value.__func__, "__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if is_packed(value):
        return {}
    if _goes_by_attributes(value):
        return dict(vars(value))
    return {path: part for path, part in _flattened(value)[0] if path}


def _changed(value: Any, changes: dict[Any, Any]) -> object:
    """A copy of `value` with other parts."""
    if isinstance(value, types.FunctionType):
        return _function(value, changes)
    parts = {**_parts(value, False), **changes}
    if isinstance(value, JITTED):  # Its trace has the old parts, and is inlined anyway.
        return parts["__wrapped__"]
    if isinstance(value, types.MethodType):
        return types.MethodType(parts["__func__"], parts["__self__"])
    if isinstance(value, functools.partial):
        return type(value)(parts["func"], *parts["args"], **parts["keywords"])
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts.values())
    if isinstance(value, (dict, list)):
        twin = copy.copy(value)
        for key, part in changes.items():
            twin[key] = part
        return twin
    if _goes_by_attributes(value):
        twin = copy.copy(value)
        vars(twin).update(changes)
        return twin
    return jax.tree.unflatten(_flattened(value)[1], parts.values())


def _function(fn: Any, changes: dict[str, Any]) -> object:
    defaults = changes.pop("__defaults__", fn.__defaults__)
    keywords = changes.pop("__kwdefaults__", fn.__kwdefaults__)
    fn = _nnx.holding(fn, changes)
    twin = types.FunctionType(fn.__code__, fn.__globals__, fn.__name__, defaults, fn.__closure__)
    twin.__kwdefaults__ = keywords
    return twin


def _name(holder_name: str, holder: object, key: Any) -> str:
    if isinstance(holder, types.FunctionType):
        return str(key)
    if isinstance(holder, (JITTED, types.MethodType)):
        return holder_name
    if isinstance(holder, (dict, list, tuple)):
        return f"{holder_name}[{key!r}]"
    return holder_name + (f".{key}" if isinstance(key, str) else jax.tree_util.keystr(key))
