"""A caller's key and offset as the tensor that the operators take."""

from __future__ import annotations

from typing import Any

import torch

from lowbit._arguments import as_uint64, is_int, signed
from lowbit.torch_backend import _ops


def stream(key: Any, offset: Any, x: torch.Tensor) -> torch.Tensor:
    """int64 (key, offset), on the CPU unless one of them came on another device."""
    if is_int(key) and is_int(offset) and not torch.compiler.is_compiling():
        numbers = [signed(as_uint64("key", key), 64), signed(as_uint64("offset", offset), 64)]
        return torch.tensor(numbers, dtype=torch.int64, device="cpu")
    offset = _scalar("offset", offset, "an int64 scalar tensor")
    if is_drawn(key):
        key = draw(key, x)
    else:
        key = _scalar("key", key, "None, a torch.Generator or an int64 scalar tensor")
    device = offset.device if key.is_cpu else key.device
    return torch.stack([key.to(device), offset.to(device)])


def is_drawn(key: Any) -> bool:
    # torch.compile refuses to ask whether a tensor is a Generator, from torch 2.14 on.
    return key is None or (not isinstance(key, torch.Tensor) and isinstance(key, torch.Generator))


def draw(generator: torch.Generator | None, x: torch.Tensor) -> torch.Tensor:
    # Outside the operator, which stays pure: compilers merge or fold the draws inside one.
    low, high = -(2**63), 2**63 - 1
    if generator is not None:
        return torch.randint(low, high, (), generator=generator, device=generator.device)
    # The CPU's generator gives a seed the same bytes on every device, but a CUDA graph would
    # replay one draw from it for ever.
    captured = (
        x.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
    )
    return torch.randint(low, high, (), device=x.device if captured else "cpu")


def _scalar(name: str, value: Any, alternatives: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor):
        number = as_uint64(name, value, alternatives)
        if number >= 2**63:
            return _ops.int64_scalar(number - 2**64)
        return torch.full((), number, dtype=torch.int64, device="cpu")
    if value.dtype != torch.int64:
        raise TypeError(
            f"{name} must be an int64 tensor, got {value.dtype}: convert it with .long()"
        )
    if value.ndim != 0:
        raise ValueError(
            f"{name} must be a scalar tensor, got shape {tuple(value.shape)}: use torch.vmap to "
            "give each row its own"
        )
    return value
