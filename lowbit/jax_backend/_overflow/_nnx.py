"""Flax NNX modules hold state that a call changes, and have no name scopes of their own.

In ``watch(lambda x: model(x))``, `held_by` finds `model`, whose arrays become arguments, and
`holding` runs the lambda on a traced copy of it. Meanwhile `named_scopes` gives ``model.layers[0]``
the scope "layers/0". Afterwards `update` writes new state, such as batch statistics, back.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import inspect
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any, Callable, NamedTuple

import jax

from lowbit.overflow import _nests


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


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")


def is_object(value: object) -> bool:
    nnx = _nnx()
    return nnx is not None and isinstance(value, getattr(nnx, "Pytree", None) or nnx.Object)


def held_by(fn: Callable[..., Any]) -> dict[str, object]:
    """The objects that `fn` is, is bound to, or names in its code."""
    found = {"self": fn.__self__ if inspect.ismethod(fn) else fn}
    if _nnx() is not None and inspect.isfunction(fn):
        found = _nests.captured(fn)
    return {name: value for name, value in found.items() if is_object(value)}


def holding(fn: Callable[..., Any], objects: dict[str, Any]) -> Callable[..., Any]:
    """`fn` with other objects in the place of those that it holds."""
    if not objects:
        return fn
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
    return _nnx().split(tuple(objects)) if objects else (None, None)


def merge(static: object, state: object) -> Sequence[object]:
    return () if static is None else _nnx().merge(static, state)


def update(objects: Sequence[object], state: object) -> None:
    if objects:
        _nnx().update(tuple(objects), state)


def _modules(root: object) -> list[tuple[tuple[str | int, ...], object]]:
    return [each for each in _nnx().iter_graph(root) if isinstance(each[1], _nnx().Module)]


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
            kinds = {k for k in bases if issubclass(k, _nnx().Module) and "__call__" in vars(k)}
            stack.callback(_naming.reset, _naming.set(_Naming(objects, kinds, [])))
            for context in [*map(_wrapped, kinds), *([_named(True)] if _named else [])]:
                stack.enter_context(context)
        yield
