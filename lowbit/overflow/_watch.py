"""`watch` and `drift`: they run a function, and name the operations at which trouble began."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Callable, TypeVar

from lowbit import _dispatch
from lowbit._arguments import kind_of
from lowbit.backend import Backend
from lowbit.formats import Format, FormatLike, _as_format
from lowbit.overflow import _nests
from lowbit.overflow._drifting.report import DriftReport
from lowbit.overflow._watching.report import Report

Result = TypeVar("Result")
SomeReport = TypeVar("SomeReport", bound=Report)


def watch(
    fn: Callable[..., Result], *, fits: FormatLike | None = None
) -> Callable[..., tuple[Result, Report]]:
    """`fn`, made to return its result and a `Report` on every operation, backward ones too.

    Args:
        fn: A torch or JAX function, or a module. A JAX function is traced, as by `jax.jit`, and
            is watched inside `jit`, `grad`, `vmap`, `scan`, `while_loop` and `cond`.
        fits: A `Format`, its name or a dtype. The report then predicts, from this run in a wider
            dtype, what the model would do if it were converted whole, as by ``.half()``. Each
            operation then runs on narrow copies too, but `fn` is still called once.

    >>> import torch
    >>> def rms_norm(x):
    ...     return x * torch.rsqrt((x * x).mean())
    >>> result, report = watch(rms_norm)(torch.tensor([300.0, 300.0]).half())
    >>> result.tolist(), report.first.kind, report.first.op
    ([0.0, 0.0], 'overflow', 'mul')
    >>> watch(rms_norm, fits="fp16")(torch.tensor([300.0, 300.0]))[1].first.magnitude
    90000.0
    """
    _check_fn(fn, "watch(fn)(x)")
    target = checked_fits(fits)
    return _by_owner("watch", fn, lambda backend: backend._watcher(fn, target))


def drift(
    fn: Callable[..., Result], dtype: FormatLike
) -> Callable[..., tuple[Result, DriftReport]]:
    """`fn`, made to return its result and a `DriftReport` on how wrong `dtype` would be, and where.

    It calls `fn` twice from the same random state: as given, and with its arguments and the modules
    that it uses converted to `dtype`. The result is the wide run's, and the modules are left as
    that run alone would leave them.

    Args:
        fn: A torch or JAX function, or a module. To follow a backward pass, return the gradients.
        dtype: A dtype, a `Format` or its name. Rounding stands in where the framework lacks that
            dtype or a kernel.

    >>> import torch
    >>> def updated(w):
    ...     for _ in range(100):
    ...         w = w + 0.002
    ...     return w
    >>> result, report = drift(updated, torch.bfloat16)(torch.ones(3))
    >>> round(report.error, 2), report.worst.op, report.worst.runs
    (0.17, 'add', 100)
    """
    _check_fn(fn, "drift(fn, dtype)(x)")
    fmt = _as_format(dtype, "dtype")
    return _by_owner("drift", fn, lambda backend: backend._drifter(fn, fmt))


def _check_fn(fn: object, usage: str) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {kind_of(fn)}: use {usage}")


def _by_owner(
    name: str, fn: object, make: Callable[[Backend], Callable[..., tuple[Result, SomeReport]]]
) -> Callable[..., tuple[Result, SomeReport]]:
    """Hands each call to what `make` gives for the framework whose call it is."""
    made: dict[Backend, Callable[..., tuple[Result, SomeReport]]] = {}

    def runner(backend: Backend) -> Callable[..., tuple[Result, SomeReport]]:
        return made.get(backend) or made.setdefault(backend, make(backend))

    def watched(*args: object, **kwargs: object) -> tuple[Result, SomeReport]:
        backends = _dispatch.frameworks()
        owner = _owner_of(backends, (fn, *args)) or _owner(backends, (fn, args, kwargs))
        owner = owner or _owner(backends, _nests.held_by(fn))
        if owner is not None:
            return runner(owner)(*args, **kwargs)
        for backend in backends:  # Nothing says whose function it is, so each has a try.
            result, report = runner(backend)(*args, **kwargs)
            if report._ledger().operations or _owner([backend], result):
                return result, report
            if not _owner(backends, result):
                break
        raise TypeError(
            f"{name} saw no torch or JAX operation in fn: pass it tensors or JAX arrays. For "
            "NumPy, use numpy.errstate or detect_overflow"
        )

    return watched


def checked_fits(fits: FormatLike | None) -> Format | None:
    return None if fits is None else _as_format(fits, "fits")


def _owner(backends: list[Backend], nest: object) -> Backend | None:
    return _owner_of(backends, _nests.walk(nest))


def _owner_of(backends: list[Backend], values: Iterable[object]) -> Backend | None:
    for value in values:
        for backend in backends:
            if backend._claims(value):
                return backend
    return None
