"""Puts a watcher in place, and takes all of it away again.

The watcher itself belongs to one thread. But torch has module hooks, the compiler's stance and its
"a mode is on" flags only for the whole process. So if A and then B start watching, A sets those up,
B finds them there, and whichever finishes last removes them. A hook serves its thread's watchers.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Callable, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from lowbit._interrupts import held
from lowbit.formats import Format, FormatLike
from lowbit.overflow._watch import checked_fits
from lowbit.overflow._watching.ledger import Ledger
from lowbit.overflow._watching.report import Report
from lowbit.torch_backend import _internals
from lowbit.torch_backend._overflow._precision import check_model
from lowbit.torch_backend._switches import shared, switched

if TYPE_CHECKING:
    from lowbit.torch_backend._overflow._watcher import Watcher

Result = TypeVar("Result")
_REPAIR = " (lowbit.torch_backend.keep_in_fp32, or repair to find all such modules)"
_NO_HOOK_WARNING = ("ignore", re.compile(".* when there are global hooks"), UserWarning, None, 0)
_eager_stance = shared(lambda: torch.compiler.set_stance("force_eager"))


def claims(value: object) -> bool:
    return isinstance(value, (torch.Tensor, torch.nn.Module))


@functools.cache
def _watcher_class() -> type[Watcher]:
    with held():  # It builds on a private class of torch's, which only watching may depend on.
        from lowbit.torch_backend._overflow._watcher import Watcher
    return Watcher


def _before_module(module: torch.nn.Module, args: object) -> None:
    for mode in _internals.dispatch_modes():  # This thread's, which its backward pass inherits.
        if isinstance(mode, _watcher_class()):
            mode.places.enter(module)


def _after_module(module: torch.nn.Module, args: object, output: object) -> None:
    for mode in _internals.dispatch_modes():
        if isinstance(mode, _watcher_class()):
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
    modes = _internals.dispatch_modes  # If it is missing, nothing must have been pushed yet.
    with mode.prediction or contextlib.nullcontext():
        _internals.push_mode(mode)
        try:
            yield
        finally:
            while mode in modes():  # It enters itself again, and Ctrl-C may cut that short.
                _internals.pop_mode()


@contextlib.contextmanager
def session(model: torch.nn.Module | None, fits: Format | None, judge: bool) -> Iterator[Watcher]:
    """With `judge`, the model's outputs count as results, and in the end whatever nothing used."""
    mode = _watcher_class()(Ledger(fits, _REPAIR), model, judge)
    # A compiled kernel would hide its operations.
    stance = _eager_stance() if _internals.compiler_is_loaded() else contextlib.nullcontext()
    try:
        with switched(stance, _hooks_and_flags(), _pushed(mode)):
            yield mode
    finally:
        mode.places.forget_nodes()
        if judge:
            mode.taints.condemn_unused(dropped_too=True)


def watcher(fn: Callable[..., Result], fits: Format | None) -> Callable[..., tuple[Result, Report]]:
    owner = getattr(fn, "__self__", fn)
    model = owner if isinstance(owner, torch.nn.Module) else None

    def watched(*args: object, **kwargs: object) -> tuple[Result, Report]:
        with session(model, fits, judge=False) as mode:
            ledger = mode.ledger
            report = Report(lambda: ledger)
            try:
                result = fn(*args, **kwargs)
            except Exception as error:  # Sampling from NaNs raises, and no report is returned.
                mode.taints.condemn_unused(dropped_too=True)
                if ledger.any_harmful():  # Errors have notes from Python 3.11.
                    note = getattr(error, "add_note", logging.getLogger("lowbit").warning)
                    note(f"lowbit.watch saw this before the error:\n{report}")
                raise
        mode.taints.condemn_unused(dropped_too=mode.condemn_results(result))
        return result, report

    return watched


@contextlib.contextmanager
def watching(model: torch.nn.Module, fits: FormatLike | None = None) -> Iterator[Report]:
    """Watches every operation in the block, such as a training step, and gives the `Report`.

    Modules are named by their paths in `model`, and `fits` is as in `watch`. A value does harm if
    it reaches the model's output, a gradient or a weight, or is the last of its computation, as a
    loss is. The report can be read at any time, after an exception too.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False)).half()
    >>> _ = torch.nn.init.constant_(model[0].weight, 1e-3)
    >>> with watching(model) as report:
    ...     (model(torch.full((1, 2), 300.0).half()) * 300).sum().backward()
    >>> report.first.kind, report.first.module, report.first.phase
    ('overflow', '0', 'backward')
    """
    check_model(model)
    with session(model, checked_fits(fits), judge=True) as mode:
        ledger = mode.ledger
        yield Report(lambda: ledger)
