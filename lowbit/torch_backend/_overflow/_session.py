"""Puts a watcher in place, and takes all of it away again.

The watcher itself belongs to one thread. But torch has its hooks, the compiler's stance and its
"a mode is on" flags only for the whole process. So if A and then B start watching, A sets those up,
B finds them there, and whichever finishes last removes them. A hook serves its thread's watchers.
"""

from __future__ import annotations

import contextlib
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lowbit.overflow._watching.ledger import NOWHERE
from lowbit.torch_backend import _internals
from lowbit.torch_backend._overflow import _threads
from lowbit.torch_backend._switches import shared, switched

if TYPE_CHECKING:
    from lowbit.torch_backend._overflow._watcher import Watcher

REPAIR = " (lowbit.torch_backend.keep_in_fp32, or repair to find all such modules)"
_NO_HOOK_WARNING = ("ignore", re.compile(".* when there are global hooks"), UserWarning, None, 0)
_eager_stance = shared(lambda: torch.compiler.set_stance("force_eager"))
_active: dict[int, Watcher] = {}  # Those of all threads, by id.


def _watchers() -> list[Watcher]:
    """This thread's, which its backward pass inherits."""
    return [mode for mode in _internals.dispatch_modes() if id(mode) in _active]


def _before_module(module: torch.nn.Module, args: object) -> None:
    watchers = _watchers()
    for mode in watchers:
        mode.entering(module)
    if not watchers and threading.current_thread() is not threading.main_thread():
        for mode in list(_active.values()):
            if mode.places.is_elsewhere(module):
                mode.ledger.doubt(NOWHERE, _threads.REASON)


def _after_module(module: torch.nn.Module, args: object, output: object) -> None:
    for mode in _watchers():
        mode.leaving(module, output)


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for mode in _watchers():
        mode.before_step(optimizer, sys._getframe(1))


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for mode in _watchers():
        mode.after_step(optimizer)


def _handed_over(method: str, work: list[object]) -> None:
    for mode in _watchers():
        if _threads.holds_work(*work):
            mode.ledger.doubt(mode.places.site(method, None), _threads.REASON)


@shared
@contextlib.contextmanager
def _hooks_and_flags() -> Iterator[None]:
    push, pop, flags = _internals.push_mode, _internals.pop_mode, _internals.TorchDispatchMode()
    filters = warnings.filters
    # On the model itself, hooks would be copied and saved with it.
    with flags, register_module_forward_pre_hook(_before_module), _threads.handovers(_handed_over):
        pop()  # A mode raises the flags as it is entered. This one then waits off the stack.
        handles = [
            register_module_forward_hook(_after_module, always_call=True),
            register_optimizer_step_pre_hook(_before_step),
            register_optimizer_step_post_hook(_after_step),
        ]
        # `catch_warnings` would also take back the filters that others add meanwhile.
        filters.insert(0, _NO_HOOK_WARNING)  # type: ignore[attr-defined]
        try:
            yield
        finally:
            if _NO_HOOK_WARNING in filters:
                filters.remove(_NO_HOOK_WARNING)  # type: ignore[attr-defined]
            for handle in handles:
                handle.remove()
            push(flags)


class _Pushed:
    def __init__(self, mode: Watcher) -> None:
        self._mode = mode
        self._modes = _internals.dispatch_modes  # If it is missing, nothing must be pushed yet.

    def __enter__(self) -> None:
        _internals.push_mode(self._mode)
        _active[id(self._mode)] = self._mode

    def __exit__(self, *exception: object) -> None:
        while self._mode in self._modes():  # It enters itself again, and Ctrl-C may cut that short.
            _internals.pop_mode()
        del _active[id(self._mode)]
        self._mode.places.forget_nodes()


def session(mode: Watcher) -> contextlib.AbstractContextManager[None]:
    # A compiled kernel would hide its operations.
    stance = [_eager_stance()] if _internals.compiler_is_loaded() else []
    return switched(*stance, _hooks_and_flags(), *mode.calls, _Pushed(mode))


def model_of(fn: object) -> torch.nn.Module | None:
    owner = getattr(fn, "__self__", fn)
    return owner if isinstance(owner, torch.nn.Module) else None
