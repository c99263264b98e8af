"""Starts and ends the watching of torch code."""

from __future__ import annotations

import contextlib
import logging
import numbers
import sys
import warnings
from collections.abc import Iterator
from typing import Any, Callable

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from lowbit.formats import Format
from lowbit.overflow import _nests
from lowbit.overflow._watch import checked_fits
from lowbit.overflow._watching.ledger import Ledger
from lowbit.overflow._watching.report import Report
from lowbit.torch_backend._overflow._places import Places
from lowbit.torch_backend._overflow._precision import check_model
from lowbit.torch_backend._overflow._prediction import Prediction
from lowbit.torch_backend._overflow._watcher import Watcher

_REPAIR = " (lowbit.torch_backend.keep_in_fp32, or repair to find all such modules)"


def claims(value: object) -> bool:
    return isinstance(value, (torch.Tensor, torch.nn.Module))


@contextlib.contextmanager
def session(model: torch.nn.Module | None, fits: Format | None) -> Iterator[Watcher]:
    places, prediction = Places(model), None if fits is None else Prediction(fits)
    mode = Watcher(Ledger(fits, _REPAIR), places, prediction)
    with contextlib.ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # A compiled kernel would hide its operations.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if places.has_compiled_modules():
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".* when there are global hooks")
        stack.enter_context(places.following_modules())
        stack.enter_context(prediction or contextlib.nullcontext())
        yield stack.enter_context(mode)


def condemn_results(mode: Watcher, nest: Any) -> bool:
    """Blames what is wrong in the tensors of `nest`. True if it holds numbers of other kinds."""
    values = list(_nests.walk(nest)) if mode.saw_trouble else []
    with _disable_current_modes():
        measures = [mode.condemn(x) for x in values if isinstance(x, torch.Tensor)]
    mode.ledger.check_results(measures)
    return any(isinstance(value, (numbers.Number, np.ndarray)) for value in values)


def watcher(fn: Callable[..., Any], fits: Format | None) -> Callable[..., tuple[Any, Report]]:
    owner = getattr(fn, "__self__", fn)
    model = owner if isinstance(owner, torch.nn.Module) else None

    def watched(*args: Any, **kwargs: Any) -> tuple[Any, Report]:
        with session(model, fits) as mode:
            ledger = mode.ledger
            try:
                result = fn(*args, **kwargs)
            except Exception as error:  # Sampling from NaNs raises, and no report is returned.
                mode.taints.condemn_unused(dropped_too=True)
                if ledger.any_harmful():
                    _attach(
                        error, f"lowbit.watch saw this before the error:\n{Report(lambda: ledger)}"
                    )
                raise
        mode.taints.condemn_unused(dropped_too=condemn_results(mode, result))
        return result, Report(lambda: ledger)

    return watched


def _attach(error: Exception, text: str) -> None:
    getattr(error, "add_note", logging.getLogger("lowbit").warning)(text)  # From Python 3.11.


@contextlib.contextmanager
def watching(model: torch.nn.Module, fits: Any = None) -> Iterator[Report]:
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
    with session(model, checked_fits(fits)) as mode, judging(mode, model):
        ledger = mode.ledger
        yield Report(lambda: ledger)


@contextlib.contextmanager
def judging(mode: Watcher, model: torch.nn.Module) -> Iterator[None]:
    """Takes the model's outputs for results, and in the end whatever nothing used."""

    def blame(module: torch.nn.Module, _: Any, output: Any) -> None:
        if module is model:
            condemn_results(mode, output)

    # On the model itself, a hook would be copied and saved with it.
    with torch.nn.modules.module.register_module_forward_hook(blame):
        try:
            yield
        finally:
            mode.taints.condemn_unused(dropped_too=True)
