"""Flax NNX and Equinox modules have no name scopes that tell them apart.

While `watch` traces a model, `named_scopes` gives ``model.layers[0]`` the scope "layers/0".
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import jax

from lowbit.jax_backend import _nnx

_Parts = list[tuple[tuple[object, ...], object]]  # Modules, each after its path.


class _Naming(NamedTuple):
    """One trace's state: the objects that it watches, their classes, and the calls under way."""

    objects: Sequence[object]
    kinds: set[type]
    callers: list[object]
    parts: dict[int, _Parts]  # By the `id` of their holder, which is the first.


_naming: contextvars.ContextVar[_Naming | None] = contextvars.ContextVar("naming", default=None)
# For each wrapped class, its own `__call__` and the number of traces that need the wrapper.
_wrapping: dict[type, tuple[Callable[..., Any], int]] = {}
_wrapping_lock = threading.Lock()
# Functions that were jitted earlier have no scopes, so they are traced anew, under another key.
_named = jax.make_user_context(False) if hasattr(jax, "make_user_context") else None


def is_equinox(value: object) -> bool:
    """Whether it is such a module, and not one of those by which Equinox wraps a function."""
    base = getattr(sys.modules.get("equinox"), "Module", ())
    return isinstance(value, base) and not _is_wrapper(type(value))


def _is_wrapper(kind: type) -> bool:
    return kind.__module__.startswith(("equinox._", "equinox.internal"))


def _modules(root: object) -> _Parts:
    if not is_equinox(root):
        nnx = _nnx.module()
        return [each for each in nnx.iter_graph(root) if isinstance(each[1], nnx.Module)]
    found: _Parts = [((), root)]
    for path, holder in found:
        parts = jax.tree.leaves_with_path(
            holder, lambda x, it=holder: x is not it and is_equinox(x)
        )
        found += [
            ((*path, jax.tree_util.keystr(keys, simple=True, separator="/")), part)
            for keys, part in parts
            if is_equinox(part)
        ]
    return found


def _path(module: object, holders: Sequence[object], known: dict[int, _Parts]) -> str:
    """Transformations copy modules. A copy is known by its class, if no other part has that."""
    alike = []
    for holder in holders:
        if id(holder) not in known:
            known[id(holder)] = [((), holder), *(x for x in _modules(holder) if x[0])]
        for path, each in known[id(holder)]:
            if each is module:
                return "/".join(map(str, path))
            if type(each) is type(module):
                alike.append(path)
    return "/".join(map(str, alike[0] if len(alike) == 1 else ()))


def _kinds(objects: Sequence[object]) -> set[type]:
    """The classes whose calls are named. Equinox's modules are often put together inside fn."""
    found = [type(each) for x in objects if not is_equinox(x) for _, each in _modules(x)]
    kinds = {base for x in found for base in x.__mro__ if issubclass(base, _nnx.module().Module)}
    pending = [sys.modules["equinox"].Module] if "equinox" in sys.modules else []
    for kind in pending:
        pending += type.__subclasses__(kind)
        kinds |= set() if _is_wrapper(kind) else {kind}
    return {kind for kind in kinds if inspect.isfunction(vars(kind).get("__call__"))}


def _scoped(kind: type, call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        objects, kinds, callers, parts = _naming.get() or _Naming((), set(), [], {})
        if kind not in kinds or (callers and callers[-1] is self):
            return call(self, *args, **kwargs)
        name = _path(self, callers[-1:] or objects, parts) or type(self).__name__
        callers.append(self)
        try:
            with jax.named_scope(name):
                return call(self, *args, **kwargs)
        finally:
            callers.pop()

    return method


@contextlib.contextmanager
def _wrapped(kind: Any) -> Iterator[None]:
    """There is no hook, so `__call__` is replaced until the last trace that needs it has ended."""
    with _wrapping_lock:
        call, count = _wrapping.get(kind, (vars(kind)["__call__"], 0))
        _wrapping[kind], kind.__call__ = (call, count + 1), _scoped(kind, call)
    try:
        yield
    finally:
        with _wrapping_lock:
            call, count = _wrapping.pop(kind)
            if count > 1:
                _wrapping[kind] = call, count - 1
            else:
                kind.__call__ = call


@contextlib.contextmanager
def named_scopes(objects: Sequence[object]) -> Iterator[None]:
    """While it lasts, this thread calls each of their modules in the scope of its path."""
    with contextlib.ExitStack() as stack:
        if kinds := _kinds(objects):
            stack.callback(_naming.reset, _naming.set(_Naming(objects, kinds, [], {})))
            for context in [*map(_wrapped, kinds), *([_named(True)] if _named else [])]:
                stack.enter_context(context)
        yield
