"""Measures a tensor for the watcher, without passing through the dispatcher."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import torch

from lowbit import _native
from lowbit.formats import _BY_DTYPE, Format
from lowbit.overflow._ops import compiled, survey
from lowbit.overflow._watching.measure import Gauge, Measure, gauge
from lowbit.torch_backend import _internals
from lowbit.torch_backend._kernels import threads
from lowbit.torch_backend._tensors import TENSORS

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

FLOATS = {getattr(torch, name): name for name in _BY_DTYPE if hasattr(torch, name)}
FLOATS.update({torch.complex32: "float16", torch.complex64: "float32", torch.complex128: "float64"})
NARROW = {dtype for dtype, name in FLOATS.items() if _BY_DTYPE[name].max < 1e30}
_PLAIN = torch.Tensor.__torch_dispatch__


@functools.lru_cache(maxsize=256)
def _compiled(dtype: torch.dtype, fmt: Format | None) -> tuple[Gauge, _native.core.Survey]:
    found = gauge(FLOATS[dtype], fmt)
    return found, compiled(found.dtype, found.edges)


def measure(x: torch.Tensor, fmt: Format | None = None) -> Measure:
    """A float tensor as `fmt` would hold it."""
    dtype = x.dtype
    scale, core = _compiled(dtype, fmt)
    if dtype.is_complex:
        return measure(torch.view_as_real(x.resolve_conj()), fmt)
    if x.layout is torch.strided and not x.is_nested:
        address = x.data_ptr()
        if not address:  # It is empty, on the meta device, or stands for zeros.
            return Measure(x.numel())
        if _native.enabled and x.is_cpu:
            return scale.read(core.run(address, x.shape, x.stride(), False, threads()), x.numel())
    if x.is_mkldnn:
        return Measure()
    return scale.read(cast(torch.Tensor, survey(TENSORS, x, scale.edges)).tolist(), x.numel())


def holds_floats(x: object) -> TypeGuard[torch.Tensor]:
    return isinstance(x, torch.Tensor) and x.dtype in FLOATS


def format_of(dtype: torch.dtype) -> Format:
    return _BY_DTYPE[FLOATS[dtype]]


def storage_of(x: object) -> torch.UntypedStorage | None:
    if not isinstance(x, torch.Tensor) or type(x).__torch_dispatch__ is not _PLAIN:
        return None
    return x.untyped_storage() if x.layout is torch.strided and _internals.has_storage(x) else None


def whole(x: torch.Tensor) -> torch.Tensor:
    """All of the storage of `x`, as a vector."""
    return x.new_empty(0).set_(x.untyped_storage())


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For lowbit's own work in a hook, where the watcher's modes are on."""
    with _internals.no_dispatch(), _internals.no_torch_function(), torch.no_grad():
        yield
