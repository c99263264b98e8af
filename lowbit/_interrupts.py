"""Puts off Ctrl-C, for work that would be left half done by it."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds enums, at ten times the cost.
import signal
import threading

# Ctrl-C, and those by which a scheduler or a timer has a program save its state or give up.
_SIGNALS = [int(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1)]


class held:
    """Runs the program's handlers for the signals that come during the block only after it."""

    def __enter__(self) -> None:
        came = self._came = list[int]()
        self._handlers: list[tuple[int, object]] = []
        if threading.get_ident() != threading.main_thread().ident:  # Handlers run only there.
            return
        try:
            for number in _SIGNALS:
                if callable(handler := _signal.getsignal(number)):
                    self._handlers.append((number, handler))
                    _signal.signal(number, lambda number, _: came.append(number))
        except BaseException:  # From a handler that is not yet held.
            self.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        for number, handler in reversed(self._handlers):
            _signal.signal(number, handler)
        for number in self._came:
            signal.raise_signal(number)
