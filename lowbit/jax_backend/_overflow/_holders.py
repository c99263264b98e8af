"""One thing that holds others: its parts, a copy of it with other parts, and a write to it.

The parts of ``functools.partial(f, w)`` are ``{"func": f, "args": (w,), "keywords": {}}``, and
those of a function are the variables from outside that it names.
"""

from __future__ import annotations

import copy
import functools
import os
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterator, MappingView
from typing import Any

import jax

from lowbit.jax_backend import _nnx
from lowbit.overflow import _nests

JITTED = type(jax.jit(abs))
LIBRARIES = ("jax", "jaxlib", "flax", "optax", "equinox", "lowbit")
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_COLLECTIONS = (list, set, deque)

Parts = dict[Any, Any]


def is_packed(value: object) -> bool:
    """Whether it is lowbit's, such as a QTensor, whose floats are no values to be converted."""
    return type(value).__module__.partition(".")[0] == "lowbit" and not callable(value)


def is_iterator(value: object) -> bool:
    """Whether it is one of Python's own, such as a generator, whose state is out of sight."""
    return isinstance(value, Iterator) and type(value).__module__ in ("builtins", "itertools")


def is_installed(module: object) -> bool:
    """Whether the module of that name is a library's, and not the user's."""
    if str(module).partition(".")[0] in (*LIBRARIES, *sys.builtin_module_names):
        return True
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return file.startswith(_STANDARD) or f"-packages{os.sep}" in file


def _goes_by_attributes(value: object) -> bool:
    own = isinstance(value, types.SimpleNamespace) or not is_installed(type(value).__module__)
    return bool(getattr(value, "__dict__", None)) and (own or callable(value))


def _is_bound(value: Any) -> bool:
    """Whether it is a Linen module that has its variables."""
    kind = getattr(sys.modules.get("flax.linen"), "Module", ())
    return isinstance(value, kind) and value.scope is not None


def _flattened(value: object) -> tuple[list[Any], Any]:
    return jax.tree_util.tree_flatten_with_path(value, is_leaf=lambda x: x is not value)


def _prints(code: types.CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return "print" in code.co_names or any(map(_prints, inner))


def parts_of(value: Any, is_root: bool = False) -> Parts:
    """The globals of a library's function are left out, unless it is the one that is watched."""
    if isinstance(value, types.FunctionType):
        named = _nests.captured(value)
        if not is_root and is_installed(value.__globals__.get("__name__")):
            named = {name: named[name] for name in value.__code__.co_freevars if name in named}
        elif _prints(value.__code__):
            named.setdefault("print", print)
        return {**named, "__defaults__": value.__defaults__, "__kwdefaults__": value.__kwdefaults__}
    if isinstance(value, JITTED):
        return {"__wrapped__": value.__wrapped__}  # type: ignore[attr-defined]
    if isinstance(value, types.MethodType):
        return {"__func__": value.__func__, "__self__": value.__self__}
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, (tuple, *_COLLECTIONS)):
        return dict(enumerate(value))
    if is_packed(value) or is_iterator(value) or isinstance(value, MappingView):
        return {}
    if _is_bound(value):
        return {"variables": value.variables, "rng_counters": value.scope.rng_counters}
    if isinstance(value, type) or _goes_by_attributes(value):
        return dict(vars(value))
    return {path: part for path, part in _flattened(value)[0] if path}


def differ(old: Parts, new: Parts) -> bool:
    return old.keys() != new.keys() or any(old[key] is not new[key] for key in old)


def copy_with(value: Any, parts: Parts) -> object:
    if isinstance(value, types.FunctionType):
        return _function(value, parts)
    if isinstance(value, JITTED):  # Its trace has the old parts, and is inlined anyway.
        return parts["__wrapped__"]
    if isinstance(value, types.MethodType):
        return types.MethodType(parts["__func__"], parts["__self__"])
    if isinstance(value, functools.partial):
        return type(value)(parts["func"], *parts["args"], **parts["keywords"])
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts.values())
    if _is_bound(value):
        bound = value.unbind()[0].bind(parts["variables"], mutable=value.scope.mutable)
        bound.scope.rngs, bound.scope.rng_counters = value.scope.rngs, parts["rng_counters"]
        return bound
    if isinstance(value, (dict, *_COLLECTIONS)) or _goes_by_attributes(value):
        twin = copy.copy(value)
        write(twin, parts)
        return twin
    return jax.tree.unflatten(_flattened(value)[1], parts.values())


def write(value: Any, parts: Parts) -> None:
    """Gives it those parts, if it is of a kind that can change."""
    if isinstance(value, types.FunctionType):
        for name, part in _new_in(value, parts).items():
            _nests.rebind(value, name, part)
    elif isinstance(value, _COLLECTIONS):
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(parts.values())
    elif isinstance(value, dict) or (_goes_by_attributes(value) and not _is_bound(value)):
        table = value if isinstance(value, dict) else vars(value)
        for key in table.keys() - parts.keys():
            del table[key]
        for key, part in parts.items():
            if key not in table or table[key] is not part:
                table[key] = part


def _new_in(fn: types.FunctionType, parts: Parts) -> Parts:
    now = parts_of(fn, is_root=True)
    return {name: part for name, part in parts.items() if now.get(name, now) is not part}


def _function(fn: Any, parts: Parts) -> object:
    """It shares the variables that are the same."""
    changes = _new_in(fn, parts)
    defaults = changes.pop("__defaults__", fn.__defaults__)
    keywords = changes.pop("__kwdefaults__", fn.__kwdefaults__)
    new = _nnx.holding(fn, changes)
    twin = types.FunctionType(fn.__code__, new.__globals__, fn.__name__, defaults, new.__closure__)
    twin.__kwdefaults__ = keywords
    vars(twin).update(vars(fn))
    return twin


def name_of_part(holder_name: str, holder: object, key: Any) -> str:
    if isinstance(holder, types.FunctionType):
        return str(key)
    if isinstance(holder, (JITTED, types.MethodType)):
        return holder_name
    if isinstance(holder, (dict, tuple, *_COLLECTIONS)):
        return f"{holder_name}[{key!r}]"
    return holder_name + (f".{key}" if isinstance(key, str) else jax.tree_util.keystr(key))
