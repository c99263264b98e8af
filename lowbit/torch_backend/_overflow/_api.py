"""What `watch`, `drift` and `watching` do in torch: they make a watcher, and run a session."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Callable, TypeVar

import torch
from torch.optim import Optimizer

from lowbit._arguments import kind_of
from lowbit._interrupts import held
from lowbit.formats import Format, FormatLike
from lowbit.overflow._drifting.report import DriftReport
from lowbit.overflow._watch import checked_fits
from lowbit.overflow._watching.ledger import Ledger
from lowbit.overflow._watching.report import Report
from lowbit.torch_backend._overflow._precision import check_model
from lowbit.torch_backend._overflow._session import REPAIR, model_of, session

if TYPE_CHECKING:
    from lowbit.torch_backend._overflow._watcher import Watcher

Result = TypeVar("Result")


def claims(value: object) -> bool:
    return isinstance(value, (torch.Tensor, torch.nn.Module))


@functools.cache
def modes() -> ModuleType:
    with held():  # They build on a private class of torch's, which only watching may depend on.
        from lowbit.torch_backend._overflow import _modes
    return _modes


def _watcher_for(model: torch.nn.Module | None, fits: Format | None) -> Watcher:
    ledger = Ledger(fits, REPAIR)
    mode: Watcher
    mode = (
        modes().Watcher(ledger, model) if fits is None else modes().Predictor(ledger, model, fits)
    )
    return mode


def watcher(fn: Callable[..., Result], fits: Format | None) -> Callable[..., tuple[Result, Report]]:
    model = model_of(fn)

    def watched(*args: object, **kwargs: object) -> tuple[Result, Report]:
        mode = _watcher_for(model, fits)
        ledger, mode.places.roots = mode.ledger, (fn, args, kwargs)
        report = Report(lambda: ledger)
        try:
            with session(mode):
                result = fn(*args, **kwargs)
        except Exception as error:  # Sampling from NaNs raises, and no report is returned.
            mode.judge.taints.condemn_unused(dropped_too=True)
            if ledger.harmed:  # Errors have notes from Python 3.11.
                note = getattr(error, "add_note", logging.getLogger("lowbit").warning)
                note(f"lowbit.watch saw this before the error:\n{report}")
            raise
        mode.finish(dropped_too=mode.condemn_results(result))
        return result, report

    return watched


def drifter(fn: Callable[..., Result], fmt: Format) -> Callable[..., tuple[Result, DriftReport]]:
    drifted: Callable[..., tuple[Result, DriftReport]]
    drifted = functools.partial(modes().drifted, fn, fmt)
    return drifted


@contextlib.contextmanager
def watching(
    model: torch.nn.Module,
    fits: FormatLike | None = None,
    *,
    optimizer: Optimizer | None = None,
    scaler: torch.amp.GradScaler | None = None,
) -> Iterator[Report]:
    """Watches every operation in the block, such as a training loop, and gives the `Report`.

    A value does harm if it reaches the model's output, a gradient, a weight, a buffer or an
    optimizer's state, or is the last of its computation, as a loss is. The report can be read at
    any time, after an exception too.

    Args:
        model: Modules are named by their paths in it.
        fits: As in `watch`.
        optimizer: An event's `step` then counts its iterations from 0, skipped ones too.
        scaler: The overflows by which it finds its scale are then harmless.

    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False)).half()
    >>> _ = torch.nn.init.constant_(model[0].weight, 1e-3)
    >>> with watching(model) as report:
    ...     (model(torch.full((1, 2), 300.0).half()) * 300).sum().backward()
    >>> report.first.kind, report.first.module, report.first.phase
    ('overflow', '0', 'backward')
    """
    check_model(model)
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {kind_of(optimizer)}")
    if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, got {kind_of(scaler)}")
    mode = _watcher_for(model, checked_fits(fits))
    mode.judged, ledger = model, mode.ledger
    mode.judge.training.follow(optimizer, scaler)
    try:
        with session(mode):
            yield Report(lambda: ledger)
    finally:
        mode.finish(dropped_too=True)
