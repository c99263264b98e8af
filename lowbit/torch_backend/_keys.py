"""A caller's key and offset as a stream, and a stream as the tensor that the operators take.

A CUDA graph replays only what the GPU did. So where one may be recorded, in a capture or under
`torch.compile`, the stream is drawn and built on the GPU. Elsewhere it stays on the CPU, whose
generator gives a seed the same bytes on every device, and the kernels take it as two ints.
"""

from __future__ import annotations

import torch
from torch import Tensor

from lowbit._arguments import as_uint64, is_int, signed
from lowbit._stream import BLOCK, Stream
from lowbit._typing import Key, Offset, Shape
from lowbit.torch_backend import _state
from lowbit.torch_backend._signatures import LIBRARY, TAGS

ON_THE_HOST = (
    "key and offset must not come from the CPU while a CUDA graph is captured, as every replay "
    "would get the same bits: use key=None, or a tensor or a generator on the GPU"
)
_CPU = torch.device("cpu")


def stream(key: Key, offset: Offset, x: Tensor) -> Stream:
    """With ints if they can be known now, or else with a tensor, on the CPU if it can be."""
    if is_int(offset) and not torch.compiler.is_compiling():
        index = as_uint64("offset", offset)
        if key is None and x.is_cpu and not _state.is_observed():
            return Stream((int(_draw(None, x)) % 2**64, index))
        if is_int(key):
            return Stream((as_uint64("key", key), index))
    device = _home(x, key, offset)
    second = _scalar("offset", offset, "an int64 scalar tensor", device)
    if is_drawn(key):
        first = _draw(key, x)  # type: ignore[arg-type]
    else:
        first = _scalar("key", key, "None, a torch.Generator or an int64 scalar tensor", device)
    if is_captured(x) and (first.is_cpu or second.is_cpu):
        raise RuntimeError(ON_THE_HOST)
    return Stream(torch.stack([first.to(device), second.to(device)]))


def is_captured(x: Tensor) -> bool:
    """Whether work on `x` now goes into a CUDA graph."""
    return (
        x.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_initialized()
        and torch.cuda.is_current_stream_capturing()
    )


def _may_be_replayed(x: Tensor) -> bool:
    return x.is_cuda and (torch.compiler.is_compiling() or is_captured(x))


def _home(x: Tensor, key: Key, offset: Offset) -> torch.device:
    """Where to build the stream."""
    if _may_be_replayed(x):
        return x.device
    for each in (key, offset):
        has_device = isinstance(each, Tensor) or (each is not None and is_drawn(each))
        if has_device and each.device.type != "cpu":  # type: ignore[union-attr]
            return each.device  # type: ignore[union-attr]
    return _CPU


def is_drawn(key: Key) -> bool:
    # torch.compile refuses to ask whether a tensor is a Generator, from torch 2.14 on.
    return key is None or (not isinstance(key, Tensor) and isinstance(key, torch.Generator))


def as_tensor(origin: tuple[int, int] | Tensor, x: Tensor | None = None) -> Tensor:
    """`x` is the tensor that an operator will round with it."""
    if not isinstance(origin, tuple):
        return origin
    numbers = [signed(number, 64) for number in origin]
    if x is not None and _may_be_replayed(x):
        return torch.stack([_int64_scalar(number, x.device) for number in numbers])
    return torch.tensor(numbers, dtype=torch.int64, device="cpu")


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
    if x.is_cuda and torch.compiler.is_compiling():
        # Inductor's GPU kernels may hold the bounds in 32 bits, as they do indices.
        upper, lower = torch.randint(2**31 - 1, (2,), device=x.device).unbind()
        return upper << 32 | lower
    return torch.randint(low, high, (), device=x.device if is_captured(x) else "cpu")


def _scalar(name: str, value: Key, alternatives: str, device: torch.device) -> Tensor:
    if not isinstance(value, Tensor):
        number = as_uint64(name, value, alternatives)
        if device.type != "cpu":
            as_signed = number - 2**64 if number >= 2**63 else number
            return torch.ops.lowbit._int64_scalar_on(as_signed, device)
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


def _int64_scalar(value: int, device: torch.device = _CPU) -> Tensor:
    return torch.full((), value, dtype=torch.int64, device=device)


# Opaque to Inductor, whose kernels can't take a symbolic key of 2**63 or more to subtract 2**64,
# and on a GPU may hold any in 32 bits.
for _schema in ("_int64_scalar(SymInt value)", "_int64_scalar_on(SymInt value, Device device)"):
    _name = LIBRARY.define(f"{_schema} -> Tensor", tags=TAGS)
    LIBRARY.impl(_name, _int64_scalar, "CompositeExplicitAutograd")
    torch.library.register_fake(f"lowbit::{_name}", _int64_scalar, lib=LIBRARY)
