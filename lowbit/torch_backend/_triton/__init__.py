"""The Triton kernels of the operators that have one."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import linecache
import math
import warnings
from typing import Any, Callable

import torch

from lowbit import _native
from lowbit._conversion import Conversion
from lowbit._op import Call, Op
from lowbit._stream import BLOCK
from lowbit.rounding._ops import CONVERT
from lowbit.rounding._recode import integer_like
from lowbit.torch_backend import _keys
from lowbit.torch_backend._triton._source import TILE, Variant, source

_SHORTEST_ROW = 64  # With shorter ones, nearly all of each program would idle.

# The kinds of device that take the kernel: none once it has failed.
devices = {"cuda"} if importlib.util.find_spec("triton") else set()


def serves(x: torch.Tensor) -> bool:
    return _native.enabled and x.device.type in devices


@functools.lru_cache(maxsize=1024)
def kernel(variant: Variant) -> Any:
    text = source(variant) + "\n"
    name = f"lowbit_kernel_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    path = f"{name}.py"  # Triton reads the source through `inspect`, which asks this cache.
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    module: dict[str, Any] = {"__name__": name}
    exec(compile(text, path, "exec"), module)
    return module["kernel"]


def _convert(call: Call[Conversion], out: torch.Tensor) -> bool:
    x: torch.Tensor = call.arrays[0]  # type: ignore[assignment]
    if x.numel() == 0:
        return True
    conversion, length, key, offset, streams, aligned = call.plan, x.numel(), 0, 0, None, True
    if call.stream is not None:
        stream, steps = (
            _keys.as_tensor(call.stream.origin),
            call.stream.steps(x.shape[call.examples :]),
        )
        length = math.prod(x.shape[call.examples + len(steps) :])
        if length < min(_SHORTEST_ROW, x.numel()):
            return False
        offsets = stream[..., 1].flatten().tolist() if stream.is_cpu else None
        aligned = offsets is not None and not any(each % BLOCK for each in (*offsets, *steps))
        if stream.is_cpu and length == x.numel():
            key, offset = stream.flatten().tolist()
        else:
            streams = _stream_of_each_row(x, stream, steps)

    dense = x.is_contiguous() and out.is_contiguous()
    variant = Variant(conversion, 0 if dense else x.ndim, streams is not None, aligned)
    layout = () if dense else (*x.shape, *x.stride(), *out.stride())
    tiles = -(-(length + (0 if aligned else BLOCK - 1)) // TILE)
    if conversion.operation == "random_bits":
        x = out  # It is not read, and may have any dtype.
    else:
        x = x.view(getattr(torch, integer_like(conversion.source)))
        out = out.view(getattr(torch, integer_like(conversion.result)))
    try:
        with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
            launch = kernel(variant)[(x.numel() // length * tiles,)]
            launch(x, out, streams, key, offset, length, tiles, *layout)
    except Exception as error:  # Such as a GPU that is too old, or no C compiler for the launcher.
        devices.clear()
        warnings.warn(
            f"Triton could not run lowbit's kernel ({type(error).__name__}: {error}), so CUDA "
            "tensors take the slower portable path, which gives the same bytes",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _stream_of_each_row(x: torch.Tensor, stream: torch.Tensor, steps: list[int]) -> torch.Tensor:
    examples = stream.ndim - 1
    streams = x.new_empty((*x.shape[: examples + len(steps)], 2), dtype=torch.int64)
    streams.copy_(stream.reshape(*stream.shape[:-1], *[1] * len(steps), 2))
    for axis, step in enumerate(steps, examples):
        offsets = streams[..., 1].movedim(axis, -1)
        offsets += torch.arange(x.shape[axis], device=x.device) * step
    return streams


KERNELS: dict[Op[Any], Callable[..., bool]] = {CONVERT: _convert}
"""Each takes a call and the tensors to write, which lie exactly on its arrays or off them. It does
the work, or does nothing and returns False."""
