"""`drift` for torch: a narrow run that leaves no trace, then the wide run, and their comparison.

In the narrow run, a call that torch refuses is tried again. ``x @ table`` with a float32 table that
is no module's gets a narrow table. ``torch.fft.fft(x)``, which has no float16 kernel, is computed
in float32 and rounded.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowbit.formats import Format
from lowbit.overflow._drifting.analysis import Trace, analyse
from lowbit.overflow._drifting.gaps import Gap
from lowbit.overflow._drifting.report import DriftReport
from lowbit.overflow._drifting.results import Numbers, compare_results
from lowbit.overflow._watching.ledger import NOWHERE, Ledger
from lowbit.torch_backend._internals import Args, Kwargs, MissingInternal
from lowbit.torch_backend._overflow._conversion import Conversion
from lowbit.torch_backend._overflow._narrow import CONVERTIBLE, Narrow
from lowbit.torch_backend._overflow._recording import Recorder, numbers_of, paired
from lowbit.torch_backend._overflow._schemas import flat, mapped
from lowbit.torch_backend._overflow._session import REPAIR, model_of, session
from lowbit.torch_backend._switches import switched

Result = TypeVar("Result")
_ESCAPES = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
_NOT_REPEATED = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}


class Passing(TorchFunctionMode):
    """torch leaves its fused layers aside under any function mode, so both runs must have one."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Args, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        return func(*args, **kwargs or {})


class Retries(TorchFunctionMode):
    def __init__(self, recorder: Recorder, dtype: torch.dtype) -> None:
        super().__init__()
        self._recorder, self._dtype = recorder, dtype

    def __torch_function__(
        self, func: Callable[..., Any], types: Args, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        recorder, kwargs = self._recorder, kwargs or {}
        if recorder.conversion is not None:
            recorder.conversion.meet(args)
            recorder.conversion.meet(kwargs.values())
        if func in _ESCAPES:
            recorder.escapes(args[0])
        start = len(recorder.entries)
        try:
            return func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, MissingInternal) or func in _NOT_REPEATED:
                raise
            return self._again(func, args, kwargs, start, error)

    def _again(
        self, func: Callable[..., Any], args: Args, kwargs: Kwargs, start: int, error: Exception
    ) -> object:
        name, given = func.__name__, list(flat((*args, *kwargs.values())))
        dtypes = {x.dtype if isinstance(x, Tensor) else x for x in given if _has_float_dtype(x)}
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target = args[0] if writes and args and isinstance(args[0], Tensor) else None
        common = self._dtype if target is None else target.dtype
        tries = [common] * (len(dtypes) > 1) + [torch.float32] * (self._dtype in dtypes)
        for dtype in dict.fromkeys(tries):
            self._recorder.disown(start)
            cast_args, cast_kwargs = mapped(lambda x, to=dtype: _cast(x, to), (args, kwargs))  # type: ignore[misc]
            try:
                result = func(*cast_args, **cast_kwargs)
            except (RuntimeError, TypeError):
                continue
            if len(dtypes) == 1 and func not in _ESCAPES:
                self._recorder.ledger.note(f"torch refuses {name} here, so it ran in float32.")
            if target is not None:
                return target if cast_args[0] is target else target.copy_(cast_args[0])
            parts = list(result) if isinstance(result, tuple) else [result]
            parts = [_cast(x, self._dtype) if isinstance(x, Tensor) else x for x in parts]
            return type(result)(parts) if isinstance(result, tuple) else parts[0]
        raise error


def _has_float_dtype(x: object) -> bool:
    dtype = x.dtype if isinstance(x, Tensor) else x
    return isinstance(dtype, torch.dtype) and dtype in CONVERTIBLE


def _cast(x: object, dtype: torch.dtype) -> object:
    if not _has_float_dtype(x):
        return x
    return x.to(dtype) if isinstance(x, Tensor) else dtype


class Run:
    """One recorded call. An exception in it is kept, since NaNs can cause one."""

    def __init__(self, mode: Recorder, call: Callable[[], object]) -> None:
        self.mode, self.error = mode, None
        self.numbers: Numbers | None = None
        self.results: list[int] = []
        try:
            with session(mode):
                result = call()
        except MissingInternal:
            raise
        except Exception as error:
            self.error = error
            self.results = list(range(len(mode.entries)))[-1:]
            mode.finish(dropped_too=True)
        else:
            mode.finish(dropped_too=mode.condemn_results(result))
            self.numbers, self.results = numbers_of(result, copy=True), mode.steps_in(result)

    def against(self, wide: Recorder, numbers: Numbers, fmt: Format) -> DriftReport:
        ledger = self.mode.ledger
        if self.numbers is not None:
            outcome = compare_results(numbers, self.numbers, fmt, ledger)
        else:
            outcome = Gap(broken=True)
            ledger.note(f"The narrow run raised {type(self.error).__name__}: {self.error}")
        steps = paired(self.mode, wide, fmt)
        analysis = analyse(Trace(fmt, ledger, steps, self.results, outcome))
        return DriftReport(lambda: analysis)


def drifted(
    fn: Callable[..., Result], fmt: Format, /, *args: object, **kwargs: object
) -> tuple[Result, DriftReport]:
    narrow, model = Narrow(fmt), model_of(fn)
    mode = Recorder(Ledger(None, REPAIR), model, narrow, judges=True)
    mode.calls, mode.conversion = [Retries(mode, narrow.dtype)], Conversion(narrow)

    def watched(args: Args, kwargs: Kwargs) -> Result:  # `_places` knows it by this name.
        return fn(*args, **kwargs)

    with switched(mode.conversion):
        run = Run(mode, functools.partial(watched, *mode.conversion.take_call(fn, args, kwargs)))
    wide = Recorder(Ledger(None), model, None, judges=False)
    if any(isinstance(each, torch.nn.MultiheadAttention) for each in mode.places.modules()):
        wide.calls = [Passing()]
    wide.left_behind.update(mode.narrow_storages())
    with session(wide):
        result = watched(args, kwargs)
    mode.ledger.doubts.update(wide.ledger.doubts)
    if list(narrow.sources) == [narrow.dtype] and not narrow.carried:
        mode.ledger.doubt(NOWHERE, f"all was {fmt} already: convert the model to float32 first")
    elif narrow.dtype in narrow.sources and not narrow.carried:
        mode.ledger.note(f"Some weights or arguments were {fmt} already, in the wide run too.")
    if not narrow.sources and mode.ledger.operations:
        reason = "nothing was converted, as fn makes all its tensors itself: pass them as arguments"
        mode.ledger.doubt(NOWHERE, reason)
    return result, run.against(wide, numbers_of(result, copy=False), fmt)
