"""Puts a watcher in place, and takes all of it away again.

The watcher itself belongs to one thread. But torch has module hooks, the compiler's stance and its
"a mode is on" flags only for the whole process, so all threads that watch share one set of them.
"""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lowbit.overflow._watching.ledger import Ledger
from lowbit.torch_backend import _internals
from lowbit.torch_backend._overflow._watcher import Watcher
from lowbit.torch_backend._switches import shared, switched

_NO_HOOK_WARNING = ("ignore", re.compile(".* when there are global hooks"), UserWarning, None, 0)
_eager_stance = shared(lambda: torch.compiler.set_stance("force_eager"))


def _before_module(module: torch.nn.Module, args: object) -> None:
    for mode in _internals.dispatch_modes():  # This thread's, which its backward pass inherits.
        if isinstance(mode, Watcher):
            mode.places.enter(module)


def _after_module(module: torch.nn.Module, args: object, output: object) -> None:
    for mode in _internals.dispatch_modes():
        if isinstance(mode, Watcher):
            mode.places.leave()
            if module is mode.judged:
                mode.condemn_results(output)


@shared
@contextlib.contextmanager
def _hooks_and_flags() -> Iterator[None]:
    push, pop = _internals.push_mode, _internals.pop_mode
    with contextlib.ExitStack() as undo:
        # A mode raises the flags as it is entered. This one then waits off the stack until the end.
        undo.enter_context(_internals.TorchDispatchMode())
        undo.callback(push, pop())
        # On the model itself, hooks would be copied and saved with it.
        undo.enter_context(register_module_forward_pre_hook(_before_module))
        undo.enter_context(register_module_forward_hook(_after_module, always_call=True))
        # `catch_warnings` would also take back the filters that others add meanwhile.
        filters = warnings.filters
        filters.insert(0, _NO_HOOK_WARNING)  # type: ignore[attr-defined]
        undo.callback(lambda: _NO_HOOK_WARNING in filters and filters.remove(_NO_HOOK_WARNING))  # type: ignore[attr-defined]
        yield


@contextlib.contextmanager
def _pushed(mode: Watcher) -> Iterator[None]:
    modes = _internals.dispatch_modes
    with mode.prediction or contextlib.nullcontext():
        _internals.push_mode(mode)
        try:
            yield
        finally:
            while mode in modes():  # It enters itself again, and Ctrl-C may cut that short.
                _internals.pop_mode()


@contextlib.contextmanager
def installed(ledger: Ledger, model: torch.nn.Module | None, judge: bool) -> Iterator[Watcher]:
    mode = Watcher(ledger, model, judge)
    # A compiled kernel would hide its operations.
    stance = _eager_stance() if _internals.compiler_is_loaded() else contextlib.nullcontext()
    try:
        with switched(stance, _hooks_and_flags(), _pushed(mode)):
            yield mode
    finally:
        mode.places.forget_nodes()
        if judge:
            mode.taints.condemn_unused(dropped_too=True)
