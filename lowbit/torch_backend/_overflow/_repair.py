"""`repair`: finds the modules that must stay in float32, one run at a time.

If a run first overflows in "block.mlp.down", the next has that module in float32. If the same
overflow is still there, "block.mlp" is tried instead, and then "block". Once it is gone that name
is kept, and the search goes on with the next harmful origin.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Callable

from torch import nn

from lowbit._arguments import kind_of
from lowbit.overflow._watching import wording
from lowbit.overflow._watching.ledger import Origin
from lowbit.torch_backend._internals import MissingInternal
from lowbit.torch_backend._overflow import _precision, _session


def repair(model: nn.Module, run: Callable[[], object]) -> list[str]:
    """Keeps in float32 the few modules that `run` shows must be, and returns their names.

    It watches ``run()``, applies `keep_in_fp32` where the first harm began, and runs again until
    nothing is harmful. The names can be given to `keep_in_fp32` for another copy of the model.

    Args:
        model: A ``.half()`` model, or one that `run` calls under float16 autocast.
        run: Calls the model on inputs like the real ones. It should change no weights. What it
            does to gradients and running statistics is undone.

    Raises:
        RuntimeError: If float32 does not cure the trouble. The model is then as it was before.

    >>> import torch
    >>> model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.LayerNorm(2)).half()
    >>> model[0].weight.data = torch.tensor([[300.0, 0], [0, 400.0]]).half()
    >>> repair(model, lambda: model(torch.full((2,), 300.0).half()))
    ['0']
    """
    _precision.check_model(model)
    if not callable(run):
        raise TypeError(f"run must be a function without arguments, got {kind_of(run)}")
    snapshot = _precision.Snapshot(model)

    def attempt(names: list[str]) -> _Run:
        snapshot.restore(on_trial=True)
        _precision.keep_in_fp32(model, names)
        return _Run(model, run)

    names: list[str] = []
    try:
        latest = attempt(names)
        if not latest.ledger.operations:
            raise ValueError("run() did no torch operation: it must call the model")
        while latest.first is not None:
            names, latest = _cure(attempt, names, latest, latest.first)
    finally:
        snapshot.restore(on_trial=False)
    _precision.keep_in_fp32(model, names)
    return names


class _Run:
    def __init__(self, model: nn.Module, run: Callable[[], object]) -> None:
        self.error: Exception | None = None
        with _session.session(model, None, judge=True) as mode:
            try:
                mode.condemn_results(run())
            except Exception as error:  # Sampling from NaNs raises, for one.
                self.error = error
        self.ledger, self.feeders = mode.ledger, mode.feeders
        # Lost gradients call for a loss scale.
        self.harmful = [
            origin
            for origin in self.ledger.listed()
            if origin.harmful and (origin.kind, origin.site.phase) != ("underflow", "backward")
        ]
        self.first = next(iter(self.harmful), None)
        if isinstance(self.error, MissingInternal) or (self.error is not None and not self.first):
            raise self.error


def _cure(
    attempt: Callable[[list[str]], _Run], names: list[str], before: _Run, origin: Origin
) -> tuple[list[str], _Run]:
    """The names with one more, with which `origin` is gone, and the run that shows it."""
    for name in _candidates(origin, before.feeders.get(origin.site, "")):
        if any(_within(name, kept) for kept in names):
            continue
        extended = [*(kept for kept in names if not _within(kept, name)), name]
        try:
            after = attempt(extended)
        except RuntimeError as error:  # Its float32 output met a 16-bit operand outside a module.
            if not name or isinstance(error, MissingInternal):
                raise
            continue
        if all((each.site, each.kind) != (origin.site, origin.kind) for each in after.harmful):
            return extended, after
    lines = "\n".join(wording.summary(before.ledger, None))
    raise RuntimeError(
        f"float32 modules do not cure this, so the model is left as it was:\n{lines}"
    ) from before.error


def _candidates(origin: Origin, feeder: str) -> Iterator[str]:
    """Ever larger modules. A float32 term is enough to make a sum float32, so that comes first."""
    name = origin.site.module
    if _within(feeder, name) and feeder != name:
        yield feeder
    yield name
    while name:
        name = name.rpartition(".")[0]
        yield name


def _within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")
