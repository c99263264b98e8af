"""Runs an operator on real tensors, by the best path: the C++ core, Triton or the portable one."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from lowbit import _chunks, _native
from lowbit._arguments import check_no_self_overlap
from lowbit._op import Call, Op, Plan
from lowbit.backend import Backend
from lowbit.torch_backend import _internals, _state, _triton

DTYPE_NAMES = {
    dtype: str(dtype).removeprefix("torch.")
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


@functools.cache
def _torch_pool() -> _native.core.Threads | None:
    try:
        function = ctypes.CDLL(_internals.extension_path).torch_parallel_for
    except (AttributeError, OSError, _internals.MissingInternal):  # It came with torch 2.10.
        return None
    return _native.core.Threads.of_torch(ctypes.cast(function, ctypes.c_void_p).value or 0)


def threads() -> _native.core.Threads:
    return _torch_pool() or _native.core.Threads.new(torch.get_num_threads())


def wants_gradient(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def is_ready(x: Tensor) -> bool:
    return (
        _state.is_plain(x)
        and x.is_cpu
        and x.is_contiguous()
        and not (x.requires_grad and torch.is_grad_enabled())
        and 0 < x.storage_offset() * x.itemsize + x.nbytes <= x.untyped_storage().nbytes()
    )


HOST = _native.Host(
    dtype_name=lambda x: DTYPE_NAMES[x.dtype],
    address=Tensor.data_ptr,
    size=Tensor.numel,
    strides=Tensor.stride,
    strides_in_bytes=False,
    is_contiguous=Tensor.is_contiguous,
    contiguous=Tensor.contiguous,
    broadcast=Tensor.expand,
    empty=lambda x, shape, name: x.new_empty(size=shape, dtype=_DTYPES[name]),  # Faster by name.
    empty_like=lambda name: functools.partial(
        torch.empty_like, dtype=_DTYPES[name], memory_format=torch.contiguous_format
    ),
    wants_gradient=wants_gradient,
    is_observed=_state.is_observed,
    is_ready=is_ready,
    threads=threads,
)


def execute(
    backend: Backend, op: Op[Plan], call: Call[Plan], out: Sequence[Tensor] | None = None
) -> Sequence[Tensor]:
    """The call has been checked, and its tensors are plain."""
    x: Tensor = call.arrays[0]  # type: ignore[assignment]
    if _native.enabled and x.is_cpu and op.fits_core(call):
        results = out or empty_results(backend, op, call)
        op.core(HOST, call, results, out is None)
        return results
    if out is not None and _clobbers(out[0], x):
        call = dataclasses.replace(call, arrays=[x.clone(), *call.arrays[1:]])
    if _triton.serves(op, x):
        results = out or empty_results(backend, op, call)
        if _triton.run(op, call, results):
            return results
    return _portably(backend, op, call, out)


def _portably(
    backend: Backend, op: Op[Plan], call: Call[Plan], out: Sequence[Tensor] | None
) -> Sequence[Tensor]:
    device = backend.device(call.arrays[0]).type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        with torch.autocast(device, enabled=False):
            return _portably(backend, op, call, out)
    results = _chunks.run(backend, op, call, out)
    return out or list(map(HOST.contiguous, results))


def empty_results(backend: Backend, op: Op[Plan], call: Call[Plan]) -> list[Tensor]:
    return [HOST.empty(call.arrays[0], shape, name) for shape, name in op.results(backend, call)]


def check_storage(name: str, tensor: Tensor) -> None:
    """Refuses a tensor whose storage has been freed or shrunk under it, as FSDP does."""
    reach = tensor.numel() if tensor.is_contiguous() else _reach(tensor)
    needed = (tensor.storage_offset() + reach) * tensor.itemsize
    if reach and tensor.untyped_storage().nbytes() < needed:
        raise ValueError(
            f"{name} needs {needed} bytes, but its storage has been cut to "
            f"{tensor.untyped_storage().nbytes()}: gather or reallocate it first"
        )


def check_writable(out: Tensor) -> None:
    if not out.is_contiguous():
        check_no_self_overlap(out.shape, out.stride(), 1)
    check_storage("out", out)


def _reach(x: Tensor) -> int:
    """How many elements lie from the first of `x` to its last."""
    return 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride()))


def _clobbers(out: Tensor, x: Tensor) -> bool:
    """Whether `out` may overlap `x` without lying exactly on it."""
    (x_begin, x_end), (out_begin, out_end) = (
        (each.data_ptr(), each.data_ptr() + _reach(each) * each.itemsize) for each in (x, out)
    )
    coincide = (x_begin, x_end, x.stride()) == (out_begin, out_end, out.stride())
    return x_begin < out_end and out_begin < x_end and not coincide
