"""DTensors: each process converts its own shard, with the random bits of its place in the whole."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch

from lowbit._conversion import Conversion, Regrouping
from lowbit.backend import Backend
from lowbit.rounding import _packing
from lowbit.rounding._stream import row_major
from lowbit.torch_backend import _keys, _ops


def is_dtensor(x: object) -> bool:
    if x is None or type(x) is torch.Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def convert(conversion: Conversion, x: Any, key: Any, offset: Any, out: Any) -> Any:
    from torch.distributed.tensor import DTensor

    if out is not None and not (
        isinstance(x, DTensor)
        and isinstance(out, DTensor)
        and (out.device_mesh, out.placements) == (x.device_mesh, x.placements)
    ):
        raise ValueError(
            f"out must have the input's mesh and placements, {getattr(x, 'placements', None)}, "
            f"got {getattr(out, 'placements', None)}: redistribute it"
        )
    _check_not_partial(x)
    local, stream, strides = x.to_local(), None, row_major(x.shape)
    if conversion.reads_stream():
        start = sum(corner * stride for corner, stride in zip(_corner(x), strides))
        stream = _shared_stream(key, offset, x.device_mesh, local)
        stream = torch.stack([stream[0], stream[1] + start])
    local_out = None if out is None else out.to_local()
    result = _ops.call(conversion, local, stream, list(strides), local_out)
    if out is not None:
        torch.autograd.graph.increment_version(out)
        return out
    return DTensor.from_local(
        result, x.device_mesh, x.placements, run_check=False, shape=x.shape, stride=strides
    )


def regroup(backend: Backend, regrouping: Regrouping, x: Any) -> Any:
    """Gathers the rows only if their shards don't end where both a code and a byte do."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    _check_not_partial(x)
    width, new_width, length = regrouping
    mesh, placements, last = x.device_mesh, x.placements, x.ndim - 1
    cutting = [axis for axis, each in enumerate(placements) if getattr(each, "dim", -1) == last]
    parts = math.prod([mesh.size(axis) for axis in cutting])
    if cutting and not (
        x.shape[-1] * width == length * new_width
        and x.shape[-1] % parts == length % parts == 0
        and all(type(placements[axis]) is Shard for axis in cutting)
    ):
        whole = [Replicate() if axis in cutting else each for axis, each in enumerate(placements)]
        x, parts = x.redistribute(mesh, whole), 1
    local = _packing.regroup(backend, Regrouping(width, new_width, length // parts), x.to_local())
    shape = torch.Size((*x.shape[:-1], length))
    result = DTensor.from_local(local, mesh, x.placements, shape=shape, stride=row_major(shape))
    return result.redistribute(mesh, placements)


def _check_not_partial(x: Any) -> None:
    if any(placement.is_partial() for placement in x.placements):
        raise ValueError(
            f"the input has the placements {x.placements}, and a sum of rounded parts is not the "
            "rounded sum: redistribute it to Replicate() or Shard() first"
        )


def _corner(x: Any) -> list[int]:
    """The position in the whole tensor of this process's first element."""
    from torch.distributed.tensor import Shard

    corner, sizes = [0] * x.ndim, list(x.shape)
    coordinates = x.device_mesh.get_coordinate() or []  # None on a process outside the mesh.
    for axis, (placement, rank) in enumerate(zip(x.placements, coordinates)):
        if placement.is_replicate():
            continue
        if type(placement) is not Shard:
            raise ValueError(
                f"stochastic rounding takes the placements Shard and Replicate, got {placement!r}: "
                "redistribute the input first"
            )
        size, parts = sizes[placement.dim], x.device_mesh.size(axis)
        each = (size + parts - 1) // parts
        begin = min(rank * each, size)
        corner[placement.dim] += begin
        sizes[placement.dim] = min(each, size - begin)
    return corner


def _shared_stream(key: Any, offset: Any, mesh: Any, local: torch.Tensor) -> torch.Tensor:
    """The stream. A key that is drawn is the first process's, however the others are seeded."""
    from torch.distributed.tensor import DTensor, Shard

    key, offset = (v.full_tensor() if isinstance(v, DTensor) else v for v in (key, offset))
    stream = _keys.stream(key, offset, local)
    if _keys.is_drawn(key) and mesh.get_coordinate() is not None:
        mine = stream.to(local.device)[None]
        everyone = DTensor.from_local(mine, mesh, [Shard(0)] * mesh.ndim, run_check=False)
        return everyone.full_tensor()[0]
    return stream
