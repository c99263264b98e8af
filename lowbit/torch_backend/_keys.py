"""A caller's key and offset as a stream, and a stream as the tensor that the operators take."""

from __future__ import annotations

import torch
from torch import Tensor

from lowbit._arguments import as_uint64, is_int, signed
from lowbit._stream import BLOCK, Stream
from lowbit._typing import Key, Offset, Shape
from lowbit.torch_backend import _state
from lowbit.torch_backend._signatures import LIBRARY, TAGS


def stream(key: Key, offset: Offset, x: Tensor) -> Stream:
    """With ints if they can be known now, or else with a tensor, on the CPU unless one wasn't."""
    if is_int(offset) and not torch.compiler.is_compiling():
        index = as_uint64("offset", offset)
        if key is None and x.is_cpu and not _state.is_observed():
            return Stream((int(_draw(None, x)) % 2**64, index))
        if is_int(key):
            return Stream((as_uint64("key", key), index))
    second = _scalar("offset", offset, "an int64 scalar tensor")
    if is_drawn(key):
        first = _draw(key, x)  # type: ignore[arg-type]
    else:
        first = _scalar("key", key, "None, a torch.Generator or an int64 scalar tensor")
    device = second.device if first.is_cpu else first.device
    return Stream(torch.stack([first.to(device), second.to(device)]))


def is_drawn(key: Key) -> bool:
    # torch.compile refuses to ask whether a tensor is a Generator, from torch 2.14 on.
    return key is None or (not isinstance(key, Tensor) and isinstance(key, torch.Generator))


def as_tensor(origin: tuple[int, int] | Tensor) -> Tensor:
    if not isinstance(origin, tuple):
        return origin
    return torch.tensor([signed(number, 64) for number in origin], dtype=torch.int64, device="cpu")


def for_kernels(given: Stream, examples: Shape) -> Stream:
    """A real tensor's stream, with ints where one pair does, or else a pair for each example."""
    origin = given.origin
    if origin.is_cpu and not examples:
        key, index = origin.tolist()
        return Stream((key % 2**64, index % 2**64), given.strides)
    aligned = origin.is_cpu and not (origin[..., 1] % BLOCK).any()
    return Stream(origin.expand(*examples, 2), given.strides, aligned)


def _draw(generator: torch.Generator | None, x: Tensor) -> Tensor:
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


def _scalar(name: str, value: Key, alternatives: str) -> Tensor:
    if not isinstance(value, Tensor):
        number = as_uint64(name, value, alternatives)
        if number >= 2**63:
            return torch.ops.lowbit._int64_scalar(number - 2**64)
        return _int64_scalar(number)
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


def _int64_scalar(value: int) -> Tensor:
    return torch.full((), value, dtype=torch.int64, device="cpu")


# Opaque to Inductor, whose kernels can't take a symbolic key of 2**63 or more to subtract 2**64.
LIBRARY.define("_int64_scalar(SymInt value) -> Tensor", tags=TAGS)
LIBRARY.impl("_int64_scalar", _int64_scalar, "CompositeExplicitAutograd")
torch.library.register_fake("lowbit::_int64_scalar", _int64_scalar, lib=LIBRARY)
