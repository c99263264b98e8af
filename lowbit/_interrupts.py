"""Puts off Ctrl-C, for work that would be left half done by it."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator

# Ctrl-C, and those by which a scheduler or a timer has a program save its state or give up.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Runs the program's handlers for the signals that come during the block only after it."""
    came: list[int] = []
    handlers = {}
    try:
        if threading.current_thread() is threading.main_thread():  # Handlers run only there.
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    handlers[number] = handler
                    signal.signal(number, lambda number, _: came.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in came:
            signal.raise_signal(each)
