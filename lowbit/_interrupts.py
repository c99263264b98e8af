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
    if threading.current_thread() is not threading.main_thread():  # Handlers run only there.
        yield
        return
    came: list[int] = []
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [signal.raise_signal(number) for number in came])
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler):
                stack.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: came.append(number))
        yield
