"""What the operators do with real tensors: the C++ core on a CPU, the portable path elsewhere."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from lowbit.quantization import _native, _plan, _portable
from lowbit.quantization._plan import Plan
from lowbit.rounding._stream import Stream, row_major
from lowbit.torch_backend._kernels import check_storage, threads
from lowbit.torch_backend._tensors import TENSORS

parsed = functools.lru_cache(maxsize=256)(Plan.from_text)


def empty_parts(
    x: torch.Tensor, text: str, stream: torch.Tensor | None, examples: int
) -> list[torch.Tensor]:
    """Checks all that the core trusts, as anyone can call an operator."""
    plan = parsed(text)
    if x.dtype != TENSORS.dtype(plan.dtype):
        raise TypeError(f"x must be {plan.dtype} for the plan {text!r}, got {x.dtype}")
    if not 0 <= examples <= x.ndim:
        raise ValueError(f"examples must count axes of x, which has {x.ndim}, got {examples}")
    _plan.check_rank(plan.scheme, "x", x.ndim - examples)
    wanted = (torch.int64, (*x.shape[:examples], 2)) if plan.reads_stream() else None
    given = None if stream is None else (stream.dtype, tuple(stream.shape))
    if given != wanted:
        raise ValueError(f"stream must be {wanted} for the plan {text!r}, got {given}")
    types = _plan.part_types(plan.scheme, x.shape, examples)
    return [x.new_empty(shape, dtype=TENSORS.dtype(dtype)) for shape, dtype in types]


def empty_values(parts: Sequence[torch.Tensor], text: str, shape: Sequence[int]) -> torch.Tensor:
    plan = parsed(text)
    _plan.check_parts(TENSORS, plan.scheme, parts, tuple(shape))
    if any(part.device != parts[0].device for part in parts):
        devices = ", ".join(str(part.device) for part in parts)
        raise ValueError(f"the codes and scales must be on one device, got {devices}: move them")
    return parts[0].new_empty(shape, dtype=TENSORS.dtype(plan.dtype))


def quantize(
    x: torch.Tensor, text: str, stream: torch.Tensor | None, examples: int
) -> list[torch.Tensor]:
    plan, parts = parsed(text), empty_parts(x, text, stream, examples)
    x = _in_order("x", x)
    if x.is_cpu and _native.serves(x.shape):
        stream = None if stream is None else stream.cpu().contiguous()
        _native.compiled(plan).quantize(
            _native.grid(plan.scheme, x.shape, examples),
            x.data_ptr(),
            0 if stream is None else stream.data_ptr(),
            [part.data_ptr() for part in parts],
            threads(),
        )
        return parts
    place = None
    if stream is not None:
        words = torch.stack([stream >> 32, stream], dim=-1).to(x.device, torch.int32).flatten(-2)
        place = Stream(words, row_major(x.shape[examples:]), aligned=True)
    results = _portable.quantize(TENSORS, plan, x.detach(), place, examples)
    return [part.copy_(result) for part, result in zip(parts, results)]


def dequantize(parts: Sequence[torch.Tensor], text: str, shape: Sequence[int]) -> torch.Tensor:
    plan, out = parsed(text), empty_values(parts, text, shape)
    parts = [_in_order("a part of the QTensor", part) for part in parts]
    if not (out.is_cpu and _native.serves(shape)):
        return out.copy_(_portable.dequantize(TENSORS, plan, parts, shape))
    grid = _native.grid(plan.scheme, shape, _plan.examples_in(plan.scheme, parts))
    addresses = [part.data_ptr() for part in parts]
    _native.compiled(plan).dequantize(grid, addresses, out.data_ptr(), threads())
    return out


def fake_quantize(
    x: torch.Tensor, text: str, stream: torch.Tensor | None, examples: int
) -> torch.Tensor:
    return dequantize(quantize(x, text, stream, examples), text, x.shape)


def _in_order(name: str, tensor: torch.Tensor) -> torch.Tensor:
    check_storage(name, tensor)
    return tensor.contiguous()
