"""Lets threads share a setting that torch has only once for the whole process.

If A and then B each save a setting and change it, and A finishes first, B restores A's change for
good. Here A changes it, B finds it changed, and whichever finishes last restores it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Callable

from lowbit._interrupts import held

Switch = Callable[[], AbstractContextManager[object]]


def shared(switch: Switch) -> Switch:
    lock, undo, users = threading.RLock(), ExitStack(), set[object]()

    @contextmanager
    def use() -> Iterator[None]:
        user = object()
        with lock:
            if not users:
                undo.enter_context(switch())
            users.add(user)
        try:
            yield
        finally:
            with lock:
                users.remove(user)
                if not users:
                    undo.close()

    return use


@contextmanager
def switched(*switches: AbstractContextManager[object]) -> Iterator[None]:
    """Enters them all. Ctrl-C may stop the block, but neither their entry nor their exit."""
    with ExitStack() as undo:
        try:
            with held():
                for switch in switches:
                    undo.enter_context(switch)
            yield
        finally:
            with held():
                undo.close()
