"""Notices work that a watched thread hands to another, where no watcher sees it.

``pool.submit(model, x)`` and ``Thread(target=lambda: x * x).start()`` are caught as they are
called, and count if they hand over a module or a float tensor. A progress bar's thread does not.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

import torch

from lowbit.overflow import _nests
from lowbit.torch_backend._overflow._reach import reachable

REASON = "another thread computes too, and is not watched"
_HANDOVERS: tuple[tuple[type, str], ...] = (
    (threading.Thread, "start"),
    (ThreadPoolExecutor, "submit"),
)


def holds_work(*values: object) -> bool:
    return any(
        isinstance(x, torch.nn.Module) or (isinstance(x, torch.Tensor) and x.is_floating_point())
        for x in reachable(values, through_functions=True)
    )


@functools.lru_cache(maxsize=8)
def _noticing(
    method: Callable[..., object], notice: Callable[[str, list[object]], None]
) -> Callable[..., object]:
    @functools.wraps(method)
    def noticing(self: object, /, *args: object, **kwargs: object) -> object:
        if isinstance(self, threading.Thread):
            notice("start", [vars(self), _nests.held_by(type(self).run)])
        else:
            notice("submit", [args, kwargs])
        return method(self, *args, **kwargs)

    return noticing


@contextlib.contextmanager
def handovers(notice: Callable[[str, list[object]], None]) -> Iterator[None]:
    """Calls `notice` in any thread that hands something over, with the method's name and that."""
    found: list[tuple[type, str, Any, Any]] = []
    for kind, name in _HANDOVERS:
        method = getattr(kind, name)
        found.append((kind, name, method, _noticing(method, notice)))
        setattr(kind, name, found[-1][-1])
    try:
        yield
    finally:
        for kind, name, method, stand_in in found:
            if getattr(kind, name) is stand_in:  # Else another library has wrapped it meanwhile.
                setattr(kind, name, method)
