"""Lets threads share a setting that torch has only once for the whole process.

If A and then B each save a setting and change it, and A finishes first, B restores A's change for
good. Here A changes it, B finds it changed, and whichever finishes last restores it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Callable

from lowbit._interrupts import held

Switch = Callable[[], AbstractContextManager[object]]


class _Shared:
    def __init__(self, switch: Switch) -> None:
        self._switch, self._lock = switch, threading.RLock()
        self._users, self._entered = 0, list[AbstractContextManager[object]]()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                _enter([self._switch()], self._entered)
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                _leave(self._entered)


def shared(switch: Switch) -> Switch:
    one = _Shared(switch)
    return lambda: one


@contextmanager
def switched(*switches: AbstractContextManager[object]) -> Iterator[None]:
    """Enters them all. Ctrl-C may stop the block, but neither their entry nor their exit."""
    entered: list[AbstractContextManager[object]] = []
    try:
        try:
            with held():
                _enter(switches, entered)
            yield
        finally:
            with held():
                _leave(entered)
    finally:  # For a Ctrl-C just before it was held.
        _leave(entered)


# An `ExitStack` would do, but takes as long as watching a small operation.
def _enter(
    switches: Iterable[AbstractContextManager[object]],
    entered: list[AbstractContextManager[object]],
) -> None:
    for switch in switches:
        switch.__enter__()
        entered.append(switch)


def _leave(entered: list[AbstractContextManager[object]]) -> None:
    if entered:
        try:
            entered.pop().__exit__(None, None, None)
        finally:
            _leave(entered)
