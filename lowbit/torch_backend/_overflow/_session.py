"""Starts and ends the watching of torch code."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Callable

import torch

from lowbit._interrupts import held
from lowbit.formats import Format, FormatLike
from lowbit.overflow._watch import checked_fits
from lowbit.overflow._watching.ledger import Ledger
from lowbit.overflow._watching.report import Report
from lowbit.torch_backend._overflow._precision import check_model

if TYPE_CHECKING:
    from lowbit.torch_backend._overflow._watcher import Watcher

_REPAIR = " (lowbit.torch_backend.keep_in_fp32, or repair to find all such modules)"


def claims(value: object) -> bool:
    return isinstance(value, (torch.Tensor, torch.nn.Module))


@functools.cache
def _installer() -> Callable[..., contextlib.AbstractContextManager[Watcher]]:
    with held():  # It builds on a private class of torch's, which only watching may depend on.
        from lowbit.torch_backend._overflow._hooks import installed
    return installed


def session(
    model: torch.nn.Module | None, fits: Format | None, judge: bool = False
) -> contextlib.AbstractContextManager[Watcher]:
    """With `judge`, the model's outputs count as results, and in the end whatever nothing used."""
    return _installer()(Ledger(fits, _REPAIR), model, judge)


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
        mode.taints.condemn_unused(dropped_too=mode.condemn_results(result))
        return result, Report(lambda: ledger)

    return watched


def _attach(error: Exception, text: str) -> None:
    getattr(error, "add_note", logging.getLogger("lowbit").warning)(text)  # From Python 3.11.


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
