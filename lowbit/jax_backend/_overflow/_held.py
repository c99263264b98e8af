"""What a function holds beside its arguments, and copies of it that hold other things.

``jax.grad(lambda x: model.apply(params, x))`` holds the lambda, which holds the dict `params`,
which holds the weights. `Held` lists those. `replaced` gives a new function, lambda and dict around
other weights. Only what lies on the way to them is copied.
"""

from __future__ import annotations

import contextlib
import random
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from lowbit.jax_backend import _nnx
from lowbit.jax_backend._overflow import _holders, _scopes
from lowbit.jax_backend._overflow._holders import Parts

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_EMPTY = (str, bytes, int, float, type(None), types.ModuleType, np.generic, np.dtype)

Copies = Mapping[int, Any]  # By the `id` of what each stands for.


class Held:
    def __init__(self, fn: object, arguments: Sequence[object] = ()) -> None:
        """`arguments` are leaves of the call's. One that is no pytree may hold arrays too."""
        self.fn = fn
        self.objects: dict[str, object] = {}  # NNX's, by name.
        self.arrays: list[Any] = []
        self.modules: list[object] = []  # Equinox's.
        self.generators: list[object] = []
        self.iterators: list[Any] = []
        self.classes: list[type] = []  # The user's, once they are opened.
        self.parts: dict[int, tuple[object, Parts]] = {}  # As they were when it was made.
        self._holders: dict[int, list[int]] = defaultdict(list)
        roots = {id(x): x for x in (fn, *arguments) if x is fn or not isinstance(x, _EMPTY)}
        self.names = {key: "self" if x is fn else type(x).__name__ for key, x in roots.items()}
        self._met = list(roots.values())
        for value in self._met:
            if _nnx.is_object(value):
                name = self.names[id(value)]
                while name in self.objects or name in ("args", "kwargs"):
                    name += "'"
                self.objects[name] = value
            elif isinstance(value, (jax.Array, np.ndarray)):
                self.arrays.append(value)
            elif _holders.is_iterator(value):
                self.iterators.append(value)
            elif not isinstance(value, type):
                self.modules += [value] if _scopes.is_equinox(value) else []
                self._met += self._opened(value)

    def open_classes(self, instances: Iterable[object]) -> None:
        """Goes on into the user's classes. Arrays that are held only there are not listed."""
        pending = deque([*self._met, *instances])
        while pending:
            value = pending.popleft()
            for kind in (value if isinstance(value, type) else type(value)).__mro__:
                if id(kind) not in self.parts and not _holders.is_installed(kind.__module__):
                    self.names[id(kind)] = kind.__name__
                    self.classes.append(kind)
                    pending += self._opened(kind)
            if _nnx.is_object(value):
                pending += {type(each) for _, each in _nnx.module().iter_graph(value)}
            elif id(value) not in self.parts and not isinstance(value, (type, jax.Array)):
                self.names.setdefault(id(value), type(value).__name__)
                pending += self._opened(value)

    def _opened(self, value: object) -> list[object]:
        """Those of its parts that are new."""
        if isinstance(value, _GENERATORS):
            self.generators.append(value)
        parts, found = self._parts_now(value), []
        self.parts[id(value)] = value, parts
        for key, part in parts.items():
            if not isinstance(part, _EMPTY):
                self._holders[id(part)].append(id(value))
                if id(part) not in self.names:
                    self.names[id(part)] = _holders.name_of_part(self.names[id(value)], value, key)
                    found.append(part)
        return found

    def _parts_now(self, value: object) -> Parts:
        return {} if isinstance(value, _GENERATORS) else _holders.parts_of(value, value is self.fn)

    def changed(self) -> set[int]:
        """The `id` of each holder whose parts are no longer those that it had."""
        return {
            key
            for key, (value, parts) in self.parts.items()
            if _holders.differ(parts, self._parts_now(value))
        }

    def holders_of(self, keys: Iterable[int]) -> set[int]:
        """All on the way to those, but a class, which can't be copied."""
        found, pending = set[int](), list(keys)
        while pending:
            holders = set(self._holders.get(pending.pop(), ())) - found
            found |= holders
            pending += holders
        return found - set(map(id, self.classes))

    def replaced(self, new: Copies, changed: Mapping[int, Parts]) -> Copies:
        """`new`, with a copy of each `changed` holder, and of all that holds any of those. A copy
        has the parts that its original had at first, but for those that `changed` gives it."""
        made = dict(new)
        stale = (self.holders_of([*new, *changed]) | set(changed)) - set(map(id, self.classes))
        stale -= made.keys()

        def copied(key: int) -> None:
            stale.remove(key)  # So a function that calls itself calls the original.
            value, parts = self.parts[key]
            for part in parts.values():
                if id(part) in stale:
                    copied(id(part))
            if key in changed or any(id(part) in made for part in parts.values()):
                made[key] = _holders.copy_with(
                    value, {**_swapped(parts, made), **changed.get(key, {})}
                )

        for key in self.parts:
            if key in stale:
                copied(key)
        return made

    @contextlib.contextmanager
    def lent(self, new: Copies) -> Iterator[Copies]:
        """As `replaced`. What is written to a copy is then written to its original."""
        made = self.replaced(new, {})
        copies = [(self.parts[key][0], twin) for key, twin in made.items() if key not in new]
        before = [_holders.parts_of(twin) for _, twin in copies]
        yield made
        known = {id(each): each for each in self._met}
        originals = {id(twin): known[key] for key, twin in made.items() if key in known}
        for (value, twin), old in zip(copies, before):
            now = _holders.parts_of(twin)
            if type(value) is type(twin) and _holders.differ(old, now):
                if isinstance(value, types.FunctionType):  # Other functions share its variables.
                    now = {name: x for name, x in now.items() if old.get(name, old) is not x}
                _holders.write(value, _swapped(now, originals))


def _swapped(parts: Parts, copies: Copies) -> Parts:
    return {name: copies.get(id(part), part) for name, part in parts.items()}
