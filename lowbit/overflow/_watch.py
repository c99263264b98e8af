"""`watch`: runs a function, and names the operations at which trouble began."""

from __future__ import annotations

import functools
import inspect
from typing import Callable, TypeVar

from lowbit import _dispatch
from lowbit._arguments import kind_of
from lowbit.backend import Backend
from lowbit.formats import Format, FormatLike, _as_format
from lowbit.overflow import _nests
from lowbit.overflow._watching.report import Report

Result = TypeVar("Result")


def watch(
    fn: Callable[..., Result], *, fits: FormatLike | None = None
) -> Callable[..., tuple[Result, Report]]:
    """`fn`, made to return its result and a `Report` on every operation, backward ones too.

    Args:
        fn: A torch or JAX function, or a module. A JAX function is traced, as by `jax.jit`, and
            is watched inside `jit`, `grad`, `vmap`, `scan`, `while_loop` and `cond`.
        fits: A `Format`, its name or a dtype. The report then predicts, from this run in a wider
            dtype, what the model would do if it were converted whole, as by ``.half()``.

    >>> import torch
    >>> def rms_norm(x):
    ...     return x * torch.rsqrt((x * x).mean())
    >>> result, report = watch(rms_norm)(torch.tensor([300.0, 300.0]).half())
    >>> result.tolist(), report.first.kind, report.first.op
    ([0.0, 0.0], 'overflow', 'mul')
    >>> watch(rms_norm, fits="fp16")(torch.tensor([300.0, 300.0]))[1].first.magnitude
    90000.0
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {kind_of(fn)}: use watch(fn)(x)")
    target = checked_fits(fits)

    @functools.cache
    def watcher(backend: Backend) -> Callable[..., tuple[Result, Report]]:
        return backend._watcher(fn, target)

    def watched(*args: object, **kwargs: object) -> tuple[Result, Report]:
        backends = _dispatch.frameworks()
        owner = _owner(backends, (fn, args, kwargs)) or _owner(backends, _captured(fn))
        if owner is not None:
            return watcher(owner)(*args, **kwargs)
        for backend in backends:  # Nothing says whose function it is, so each has a try.
            result, report = watcher(backend)(*args, **kwargs)
            if report._ledger().operations or _owner([backend], result):
                return result, report
            if not _owner(backends, result):
                break
        raise TypeError(
            "watch saw no torch or JAX operation in fn: pass it tensors or JAX arrays. For NumPy, "
            "use numpy.errstate or detect_overflow"
        )

    return watched


def checked_fits(fits: FormatLike | None) -> Format | None:
    return None if fits is None else _as_format(fits, "fits")


def _owner(backends: list[Backend], nest: object) -> Backend | None:
    for value in _nests.walk(nest):
        for backend in backends:
            if backend._claims(value):
                return backend
    return None


def _captured(fn: object) -> list[object]:
    """What a function refers to, or what a partial or a bound method holds."""
    if isinstance(fn, functools.partial):
        return [fn.func, fn.args, fn.keywords, _captured(fn.func)]
    if inspect.ismethod(fn):
        return [fn.__self__]
    return [_nests.captured(fn)] if inspect.isfunction(fn) else []
