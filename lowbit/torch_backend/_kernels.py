"""What the operators do with real tensors: the C++ core, Triton or the portable path."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence

import torch

from lowbit import _core, _native
from lowbit._arguments import check_no_self_overlap
from lowbit._conversion import Conversion
from lowbit.rounding import _checks, _portable
from lowbit.rounding._stream import BLOCK, Stream, row_major
from lowbit.torch_backend import _triton
from lowbit.torch_backend._tensors import TENSORS


def _torch_pool() -> _core.Threads | None:
    try:
        function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (AttributeError, OSError):  # Before torch 2.10.
        return None
    return _core.Threads.of_torch(ctypes.cast(function, ctypes.c_void_p).value or 0)


_POOL = _torch_pool()


def threads() -> _core.Threads:
    return _POOL or _core.Threads.new(torch.get_num_threads())


@functools.lru_cache(maxsize=1024)
def parsed(text: str) -> tuple[Conversion, _core.Conversion, torch.dtype | None, torch.dtype]:
    """The conversion, the core's form of it, the dtype it reads (if any) and the one it writes."""
    conversion = Conversion.from_text(text)
    result = TENSORS.dtype(conversion.result)
    if result is None:
        raise ValueError(f"{text!r} gives {conversion.result}, which torch does not have")
    source = None if conversion.operation == "random_bits" else TENSORS.dtype(conversion.source)
    return conversion, _native.compiled(conversion), source, result


def check(
    x: torch.Tensor, text: str, stream: torch.Tensor | None, index_strides: Sequence[int]
) -> torch.dtype:
    """Checks all that the core trusts, as anyone can call an operator. Gives the result dtype."""
    conversion, _, source, result = parsed(text)
    if source is not None and x.dtype != source:
        raise TypeError(f"x must be {source} for the conversion {text!r}, got {x.dtype}")
    if (stream is not None) != conversion.reads_stream():
        raise ValueError(f"stream must be given exactly when rounding is stochastic, got {text!r}")
    if stream is not None:
        examples = stream.shape[:-1]
        if (
            stream.dtype != torch.int64
            or stream.shape[-1:] != (2,)
            or len(examples) > x.ndim
            or any(count != 1 and count != size for count, size in zip(examples, x.shape))
            or len(index_strides) not in (0, x.ndim - len(examples))
        ):
            raise ValueError(
                f"stream must hold an int64 (key, offset) for each example of x {tuple(x.shape)}, "
                f"got {stream.dtype} {tuple(stream.shape)} with index_strides {index_strides}"
            )
        if not stream.is_cpu and stream.device != x.device:
            raise ValueError(
                f"key and offset must be on the CPU or {x.device}, got {stream.device}"
            )
    return result


def convert(
    x: torch.Tensor, text: str, stream: torch.Tensor | None, index_strides: Sequence[int]
) -> torch.Tensor:
    out = x.new_empty(x.shape, dtype=check(x, text, stream, index_strides))
    _write(x, text, stream, index_strides, out, True)
    return out


def convert_out(
    x: torch.Tensor,
    text: str,
    stream: torch.Tensor | None,
    index_strides: Sequence[int],
    out: torch.Tensor,
) -> None:
    check_out(x, text, stream, index_strides, out)
    if not out.is_contiguous():
        check_no_self_overlap(out.shape, out.stride(), 1)
    check_storage("out", out)
    _write(x, text, stream, index_strides, out, False)


def check_out(
    x: torch.Tensor,
    text: str,
    stream: torch.Tensor | None,
    index_strides: Sequence[int],
    out: torch.Tensor,
) -> None:
    check(x, text, stream, index_strides)
    _checks.out(TENSORS, out, x, parsed(text)[0].result)


def check_storage(name: str, tensor: torch.Tensor) -> None:
    """Refuses a tensor whose storage has been freed or shrunk under it, as FSDP does."""
    reach = tensor.numel()
    if reach == 0:
        return
    if not tensor.is_contiguous():
        reach = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    needed = (int(tensor.storage_offset()) + reach) * tensor.element_size()
    if tensor.untyped_storage().nbytes() < needed:
        raise ValueError(
            f"{name} needs {needed} bytes, but its storage has been cut to "
            f"{tensor.untyped_storage().nbytes()}: gather or reallocate it first"
        )


def _write(
    x: torch.Tensor,
    text: str,
    stream: torch.Tensor | None,
    index_strides: Sequence[int],
    out: torch.Tensor,
    out_is_new: bool,
) -> None:
    conversion, compiled, _, _ = parsed(text)
    check_storage("the input", x)
    if not (_native.enabled and x.is_cpu):
        x, out = x.detach().clone() if _clobbers(out, x) else x.detach(), out.detach()
        if not (_triton.serves(x) and _triton.write(conversion, x, stream, index_strides, out)):
            _write_portably(conversion, x, stream, index_strides, out)
        return
    streams, examples = 0, torch.Size()
    if stream is not None:
        stream = stream.clone(memory_format=torch.contiguous_format)  # `out` can't reach a copy.
        streams, examples = stream.data_ptr(), stream.shape[:-1]
    compiled.run(
        x.shape, x.data_ptr(), x.stride(), out.data_ptr(), out.stride(),
        False, out_is_new, streams, examples, tuple(index_strides), threads(),
    )  # fmt: skip


def _write_portably(
    conversion: Conversion,
    x: torch.Tensor,
    stream: torch.Tensor | None,
    index_strides: Sequence[int],
    out: torch.Tensor,
) -> None:
    place = None
    if stream is not None:
        aligned = stream.is_cpu and not (stream[..., 1] % BLOCK).any()
        halves = torch.stack([stream >> 32, stream], dim=-1).to(torch.int32)
        strides = tuple(index_strides) or row_major(x.shape[stream.ndim - 1 :])
        place = Stream(halves.flatten(-2).to(x.device), strides, aligned)
    _portable.convert_into(TENSORS, conversion, x, place, out)


def _clobbers(out: torch.Tensor, x: torch.Tensor) -> bool:
    """Whether `out` may overlap `x` without lying exactly on it."""

    def span(tensor: torch.Tensor) -> tuple[int, int]:
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()

    (x_begin, x_end), (out_begin, out_end) = span(x), span(out)
    coincide = (x_begin, x_end, x.stride()) == (out_begin, out_end, out.stride())
    return x_begin < out_end and out_begin < x_end and not coincide
