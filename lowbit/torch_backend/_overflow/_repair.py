"""`repair`: finds the modules that must stay in float32, one run at a time.

If a run first overflows in "block.mlp.down", the next has that module in float32. If the same
overflow is still there, "block.mlp" is tried instead, and then "block". Once it is gone that name
is kept, and the search goes on with the next harmful origin.

When nothing is harmful, the result is compared with that of the whole model in float32, as `drift`
would. While they disagree, the modules in which the error begins are kept too, or else those of the
worst rows. In the end, any that turn out not to be needed are dropped again.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Callable

import torch
from torch import nn

from lowbit._arguments import as_float, kind_of
from lowbit.formats import BF16, FP16
from lowbit.overflow import _text
from lowbit.overflow._drifting import results
from lowbit.overflow._drifting.analysis import DriftRow
from lowbit.overflow._drifting.report import DriftReport
from lowbit.overflow._watching import wording
from lowbit.overflow._watching.ledger import Ledger, Origin
from lowbit.torch_backend._overflow import _api, _precision, _session
from lowbit.torch_backend._overflow._conversion import all_random_states
from lowbit.torch_backend._overflow._narrow import Narrow

if TYPE_CHECKING:
    from lowbit.torch_backend._overflow._drift import Run

_LEAST_SHARE = 0.02
_MOST_RETRIED = 16  # Of more names than this, none is dropped again: each takes a run.


def repair(model: nn.Module, run: Callable[[], object], *, rtol: float | None = 0.05) -> list[str]:
    """Keeps in float32 the few modules that `run` shows must be, and returns their names.

    It watches ``run()``, applies `keep_in_fp32` where the first harm began, and runs again until
    nothing is harmful. It then compares the floats that `run` returns with those of the same
    weights in float32, and goes on until they agree. The names can be given to `keep_in_fp32` for
    another copy of the model.

    Args:
        model: A float16 or bfloat16 model, or one that `run` calls under autocast.
        run: Calls the model on inputs like the real ones, the same each time, and returns its
            outputs. It should change no weights. What it does to gradients, running statistics and
            the random state is undone.
        rtol: The relative L2 error that counts as agreement, for the result and for each of its
            fields, such as the logits beside a cache. With None, or if `run` returns no floats, it
            is enough that nothing is harmful.

    Raises:
        RuntimeError: If float32 does not cure the trouble. The model is then as it was before.

    >>> model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.LayerNorm(2)).half()
    >>> model[0].weight.data = torch.tensor([[300.0, 0], [0, 400.0]]).half()
    >>> repair(model, lambda: model(torch.full((2,), 300.0).half()))
    ['0']
    """
    _precision.check_model(model)
    if not callable(run):
        raise TypeError(f"run must be a function without arguments, got {kind_of(run)}")
    if rtol is not None and not (rtol := as_float("rtol", rtol, "None")) >= 0:
        raise ValueError(f"rtol must be 0 or more, or None, got {rtol}")
    search = _Search(model, run, rtol)
    try:
        names = search.names()
    finally:
        search.restore(on_trial=False)
    _precision.keep_in_fp32(model, names)
    return names


class _Trial:
    def __init__(self, names: list[str], run: Run) -> None:
        self.names, self.run, self.ledger = names, run, run.mode.ledger
        # Lost gradients call for a loss scale.
        self.harmful = [
            origin
            for origin in self.ledger.listed()
            if origin.harmful and (origin.kind, origin.site.phase) != ("underflow", "backward")
        ]
        if run.error is not None and not self.harmful:  # Sampling from NaNs raises, for one.
            raise run.error


class _Search:
    def __init__(self, model: nn.Module, run: Callable[[], object], rtol: float | None) -> None:
        self._model, self._run, self._rtol = model, run, rtol
        self._snapshot, self._rewind = _precision.Snapshot(model), all_random_states()
        self._fmt = BF16 if any(x.dtype is torch.bfloat16 for x in model.parameters()) else FP16
        self._modules = {_precision.uncompiled(path): x for path, x in model.named_modules()}
        self._reference: Run | None = None

    def restore(self, on_trial: bool) -> None:
        self._snapshot.restore(on_trial)
        self._rewind()

    def names(self) -> list[str]:
        trial = self._attempt([])
        if not trial.ledger.operations:
            raise ValueError("run() did no torch operation: it must call the model")
        for_accuracy = False
        while True:
            if trial.harmful:
                trial = self._cure(trial, trial.harmful[0])
            elif (report := self._disagreement(trial)) is not None:
                trial, for_accuracy = self._refine(trial, report), True
            else:
                return self._fewest(trial.names) if for_accuracy else trial.names

    def _recorded(self, names: list[str], judges: bool) -> Run:
        self.restore(on_trial=True)
        _precision.keep_in_fp32(self._model, names)
        modes = _api.modes()
        mode = modes.Recorder(Ledger(None, _session.REPAIR), self._model, Narrow(self._fmt), judges)
        mode.judged = self._model
        mode.calls = [] if judges else [modes.Retries(mode, torch.float32)]
        run: Run = modes.Run(mode, self._run)
        return run

    def _attempt(self, names: list[str]) -> _Trial:
        return _Trial(names, self._recorded(names, judges=True))

    def _extended(self, names: list[str], more: Iterable[str]) -> _Trial | None:
        """None if a float32 output then meets a 16-bit operand outside any module."""
        wanted = list(dict.fromkeys([*names, *more]))
        outermost = [x for x in wanted if not any(_within(x, y) for y in wanted if y != x)]
        run = self._recorded(outermost, judges=True)
        try:
            return _Trial(outermost, run)
        except RuntimeError:
            if outermost == [""]:
                raise
            return None

    def _cure(self, before: _Trial, origin: Origin) -> _Trial:
        """A trial with more names, in which `origin` is gone."""
        for more in self._candidates(before, origin):
            if not all(_is_kept(name, before.names) for name in more):
                after = self._extended(before.names, more)
                again = (origin.site, origin.kind)
                if after is not None and all((x.site, x.kind) != again for x in after.harmful):
                    return after
        lines = "\n".join(wording.summary(before.ledger, None))
        raise RuntimeError(
            f"float32 modules do not cure this, so the model is left as it was:\n{lines}"
        ) from before.run.error

    def _candidates(self, trial: _Trial, origin: Origin) -> Iterator[list[str]]:
        """Ever larger modules. A float32 term is enough to make a sum float32, so that comes first.
        A product with another module's weight, as in a tied head, needs both of them wide."""
        name = origin.site.module
        feeder, weights = trial.run.mode.judge.feeders.get(origin.site, ("", []))
        owners = [
            path
            for path, module in self._modules.items()
            if path != name and any(x is y for x in module.parameters(False) for y in weights)
        ]
        if _within(feeder, name) and feeder != name:
            yield [feeder]
            if owners:
                yield owners[:1]
                yield [feeder, owners[0]]
        yield from ([each] for each in self._outwards(name))

    def _outwards(self, name: str) -> Iterator[str]:
        """Modules that are not the model's, such as a loss, have paths of their own."""
        while name:
            if name in self._modules:
                yield name
            name = name.rpartition(".")[0]
        yield name

    def _disagreement(self, trial: _Trial) -> DriftReport | None:
        if self._rtol is None or trial.run.numbers is None or not trial.run.numbers.floats:
            return None
        if self._reference is None:
            self._reference = self._recorded(list(self._modules), judges=False)
        if self._reference.numbers is None:
            raise RuntimeError(
                "run() raises when the model is in float32, so its result can't be checked: mend "
                "that, or pass rtol=None"
            ) from self._reference.error
        report = trial.run.against(self._reference.mode, self._reference.numbers, self._fmt)
        if not report.error <= self._rtol:
            return report
        fields = results.by_field(self._reference.numbers, trial.run.numbers, self._fmt)
        return None if results.worst_field(fields)[1] <= self._rtol else report

    def _refine(self, before: _Trial, report: DriftReport) -> _Trial:
        """A trial that also keeps what the worst rows ask for."""
        if "" in before.names:
            raise RuntimeError(
                f"with every module in float32 the result is still {_text.percent(report.error)} "
                f"off, beyond rtol={self._rtol}, so the model is left as it was. Does run() give "
                f"the same result each time?\n{report}"
            )
        rows = [row for row in report.rows if row.added > 0]
        asked = [(row.added, name) for row in rows if (name := self._asked(row, before.names))]
        notable = max(asked[0][0] / 2, rows[0].added / 20) if asked else 0
        more = [name for added, name in asked if added >= notable] or [""]
        begun = [(share, name) for name, share in report.modules.items() if name in self._modules]
        begun = [each for each in begun if each[1] and not _is_kept(each[1], before.names)]
        if begun and begun[0][0] >= _LEAST_SHARE:  # The worst rows may only amplify these.
            more = [name for share, name in begun if share >= begun[0][0] / 4]
        while (after := self._extended(before.names, more)) is None:
            more = [next(self._outwards(name.rpartition(".")[0])) for name in more]
        return after

    def _asked(self, row: DriftRow, names: list[str]) -> str:
        """The least module that is not yet kept: the row's, its cause's, or one around it."""
        own, *around = self._outwards(row.module)
        cause = next(self._outwards(row.cause.module)) if row.cause is not None else ""
        return next((x for x in (own, cause, *around) if x and not _is_kept(x, names)), "")

    def _fewest(self, names: list[str]) -> list[str]:
        for name in names[::-1] if 1 < len(names) <= _MOST_RETRIED else ():
            trial = self._extended([each for each in names if each != name], [])
            if trial is not None and not trial.harmful and self._disagreement(trial) is None:
                names = trial.names
        return names


def _is_kept(name: str, names: list[str]) -> bool:
    return any(_within(name, kept) for kept in names)


def _within(name: str, outer: str) -> bool:
    return not outer or name == outer or name.startswith(f"{outer}.")
