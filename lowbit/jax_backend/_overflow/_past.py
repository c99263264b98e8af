"""What a function holds, as it was before its one call. The narrow trace is made of a copy of that.

If `fn` does ``calls.append(1)``, the list is longer after the wide trace. So the narrow trace calls
a copy of `fn` that holds a copy of the list, as it was. Both traces then see the same counters,
draws and batches, and the user's objects change once. A pure function is not copied for this.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import random
import threading
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable

import numpy as np

from lowbit.jax_backend._overflow._held import Copies, Held
from lowbit.jax_backend._overflow._holders import Parts

_class_lock = threading.RLock()


class Past:
    def __init__(self, held: Held, arguments: Iterable[object]) -> None:
        held.open_classes(arguments)
        self._held, self._changed = held, set[int]()
        self._random = _random_state()
        self._generators = {id(each): copy.deepcopy(each) for each in held.generators}
        self._iterators = {id(each): itertools.tee(each, 1)[0] for each in held.iterators}

    def _rewound_iterators(self) -> Copies:
        return {key: copy.copy(each) for key, each in self._iterators.items()}

    @contextlib.contextmanager
    def call(self, new: Copies) -> Iterator[Copies]:
        """For the call that counts."""
        with self._held.lent({**new, **self._rewound_iterators()}) as made:
            yield made
        self._changed = self._held.changed()

    @contextlib.contextmanager
    def rehearsal(self, edits: Mapping[int, Parts], new: Copies) -> Iterator[Copies]:
        """For a later trace, which starts where that call did, and leaves nothing behind. `edits`
        has other parts for some holders, by their `id`."""
        held, generators = self._held, copy.deepcopy(self._generators)
        spare = {**generators, **self._rewound_iterators(), id(print): lambda *_, **__: None}
        made = held.replaced({**new, **spare}, {**{x: {} for x in self._changed}, **edits})
        impure = held.holders_of([*spare, *self._changed]) | self._changed | spare.keys()
        with contextlib.ExitStack() as stack:
            for kind in held.classes:
                for name, old in held.parts[id(kind)][1].items():
                    counted = not callable(old) and vars(kind).get(name, old) is not old
                    if counted or id(old) in impure:
                        stack.enter_context(_in_class(kind, name, made.get(id(old), old)))
            stack.enter_context(_drawing_from(self._random))
            yield made


@contextlib.contextmanager
def _in_class(kind: type, name: str, twin: object) -> Iterator[None]:
    """A class can't be copied, so it has `twin` for a while. Other threads keep their methods."""
    with _class_lock:
        own, threads = vars(kind)[name], {threading.get_ident()}
        if isinstance(own, types.FunctionType) and callable(twin):
            twin = _by_thread(own, twin, threads)
        setattr(kind, name, twin)
        try:
            yield
        finally:
            threads.clear()
            setattr(kind, name, own)


def _by_thread(
    own: Callable[..., object], twin: Callable[..., object], threads: set[int]
) -> Callable[..., object]:
    @functools.wraps(own)
    def method(*args: object, **kwargs: object) -> object:
        return (twin if threading.get_ident() in threads else own)(*args, **kwargs)

    return method


def _random_state() -> Sequence[Any]:
    return random.getstate(), np.random.get_state()


@contextlib.contextmanager
def _drawing_from(state: Sequence[Any]) -> Iterator[None]:
    """For the draws that a function makes in Python while it is traced."""

    def restore(state: Sequence[Any]) -> None:
        random.setstate(state[0])
        np.random.set_state(state[1])

    now = _random_state()
    try:
        restore(state)
        yield
    finally:
        restore(now)
