"""Flax NNX modules have no name scopes of their own.

While `watch` traces a model, `named_scopes` gives ``model.layers[0]`` the scope "layers/0".
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import jax

from lowbit.jax_backend import _nnx


class _Naming(NamedTuple):
    """One trace's state: the objects that it watches, their classes, and the calls under way."""

    objects: Sequence[object]
    kinds: set[type]
    callers: list[object]


_naming: contextvars.ContextVar[_Naming | None] = contextvars.ContextVar("naming", default=None)
# For each wrapped class, its own `__call__` and the number of traces that need the wrapper.
_wrapping: dict[type, tuple[Callable[..., Any], int]] = {}
_wrapping_lock = threading.Lock()
# Functions that were jitted earlier have no scopes, so they are traced anew, under another key.
_named = jax.make_user_context(False) if hasattr(jax, "make_user_context") else None


def _modules(root: object) -> list[tuple[tuple[str | int, ...], object]]:
    return [
        each for each in _nnx.module().iter_graph(root) if isinstance(each[1], _nnx.module().Module)
    ]


def _path(module: object, holders: Sequence[object]) -> str:
    """Transformations copy modules. A copy is known by its class, if no other part has that."""
    parts = [part for holder in holders for part in _modules(holder)]
    same = [path for path, each in parts if each is module]
    alike = [path for path, each in parts if type(each) is type(module)]
    return "/".join(map(str, same[0] if same else alike[0] if len(alike) == 1 else ()))


def _scoped(kind: type, call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def method(self: object, *args: Any, **kwargs: Any) -> Any:
        objects, kinds, callers = _naming.get() or _Naming((), set(), [])
        if kind not in kinds or (callers and callers[-1] is self):
            return call(self, *args, **kwargs)
        name = _path(self, callers[-1:] or objects) or type(self).__name__
        callers.append(self)
        try:
            with jax.named_scope(name):
                return call(self, *args, **kwargs)
        finally:
            callers.pop()

    return method


@contextlib.contextmanager
def _wrapped(kind: Any) -> Iterator[None]:
    """Flax has no hook, so `__call__` is replaced until the last trace that needs it has ended."""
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
        if objects:
            bases = {kind for _, each in _modules(tuple(objects)) for kind in type(each).__mro__}
            kinds = {
                k for k in bases if issubclass(k, _nnx.module().Module) and "__call__" in vars(k)
            }
            stack.callback(_naming.reset, _naming.set(_Naming(objects, kinds, [])))
            for context in [*map(_wrapped, kinds), *([_named(True)] if _named else [])]:
                stack.enter_context(context)
        yield
