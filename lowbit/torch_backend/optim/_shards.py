"""The part of a DTensor that this process steps, and where it lies in the random stream."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from torch import Tensor

from lowbit._stream import Stream
from lowbit._typing import Array
from lowbit.optimizers import _blocks
from lowbit.torch_backend import _distributed, _internals
from lowbit.torch_backend._state import is_dtensor
from lowbit.torch_backend._tensors import TENSORS

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def stream_of(x: DTensor, whole: Stream) -> Stream:
    # torch's own knows the placements that FSDP makes beside tensor parallelism too.
    _, corner = _internals.local_shape_and_corner(x.shape, x.device_mesh, x.placements)
    return _distributed.of_shard(TENSORS, whole, x, corner)


def of_whole_blocks(x: DTensor, row_axes: int) -> tuple[Placement, ...]:
    """The placements of `x`, with Replicate for those that cut a block. Its scales have these."""
    from torch.distributed.tensor import Replicate

    first = x.ndim - row_axes
    axes = [getattr(each, "dim", -1) for each in x.placements]  # -1 if it is replicated.
    parts = math.prod(x.device_mesh.size(i) for i, axis in enumerate(axes) if axis == first)
    length = _blocks.row_length(x.shape, row_axes)
    is_even = first in axes and x.shape[first] % parts == length % (parts * _blocks.BLOCK) == 0
    return tuple(
        each if axis < first or (axis == first and is_even) else Replicate()
        for each, axis in zip(x.placements, axes)
    )


def placed_like(x: DTensor, other: DTensor) -> DTensor:
    is_alike = x.placements == other.placements
    return x if is_alike else x.redistribute(other.device_mesh, other.placements)


def in_whole_blocks(x: Tensor, scales: Tensor) -> Tensor:
    """The elements of `x` that this process's `scales` cover. Only a cut block takes a copy."""
    return placed_like(x, scales).to_local() if is_dtensor(x) and is_dtensor(scales) else x


def write(target: Tensor, part: Array, scales: Tensor) -> None:
    """The inverse of `in_whole_blocks`. It takes no communication."""
    assert isinstance(part, Tensor)
    if is_dtensor(target) and is_dtensor(scales):
        whole = type(target).from_local(
            part, scales.device_mesh, scales.placements, shape=target.shape, stride=target.stride()
        )
        part, target = placed_like(whole, target).to_local(), target.to_local()
    target.copy_(part)
