"""Runs an operator on DTensors: each process on its own shard, for the bytes of the whole.

Take a 4 x 128 DTensor whose columns lie on two processes, to be quantized in blocks of 32. Each
shard of 64 columns is two whole blocks, so nothing is gathered: the second process quantizes its
own, with the random numbers from 64 on and rows 128 apart. With 96 columns a block would be cut in
two, so the columns are gathered first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowbit._op import Call, Op, Plan
from lowbit._stream import Stream, row_major
from lowbit._typing import Key, Offset, Shape
from lowbit.backend import Backend
from lowbit.torch_backend import _keys
from lowbit.torch_backend._state import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor, Placement


def run(
    backend: Backend, op: Op[Plan], call: Call[Plan], out: Sequence[Tensor] | None
) -> Sequence[Tensor]:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    arrays = _checked(call.arrays, out)
    mesh, rank, asked = arrays[0].device_mesh, arrays[0].ndim, arrays[0].placements
    shapes = [shape for shape, _ in op.results(backend, call)]
    kept = asked if op.elementwise else _kept(op, call, arrays[0], shapes)

    def placed(shape: Shape) -> Sequence[Placement]:
        return kept if len(shape) == rank else [Replicate()] * mesh.ndim

    arrays = [
        x if x.placements == tuple(placed(x.shape)) else x.redistribute(mesh, placed(x.shape))
        for x in arrays
    ]
    local = Call(call.plan, [x.to_local() for x in arrays], None, call.examples)
    if call.stream is not None:
        local.stream = of_shard(
            backend, call.stream, arrays[0], _box(arrays[0], arrays[0].shape)[0]
        )
    if call.shape:
        local.shape = _box(arrays[0], call.shape)[1]
    peak = op.peak(backend, local)
    if peak is not None:
        largest = [each if each.is_replicate() else Partial("max") for each in kept]
        whole = DTensor.from_local(peak, mesh, largest, run_check=False)  # type: ignore[arg-type]
        local.arrays = [*local.arrays, whole.full_tensor()]

    if out is not None:
        backend._run(op, local, [x.to_local() for x in out])  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(out)
        return out
    results = [
        DTensor.from_local(x, mesh, placed(shape), shape=torch.Size(shape), stride=row_major(shape))
        for x, shape in zip(backend._run(op, local), shapes)
    ]
    if tuple(kept) != asked:  # Cutting it up again takes no communication.
        results[0] = results[0].redistribute(mesh, asked)
    return results


def stream(key: Key, offset: Offset, x: DTensor) -> Stream:
    """That of the whole. A drawn key is the first process's, however the others are seeded."""
    from torch.distributed.tensor import DTensor, Shard

    mesh, local = x.device_mesh, x.to_local()
    key = key.full_tensor() if is_dtensor(key) else key
    found = _keys.stream(key, offset.full_tensor() if is_dtensor(offset) else offset, local)
    if not _keys.is_drawn(key) or mesh.get_coordinate() is None:
        return found
    mine = _keys.as_tensor(found.origin).to(local.device)[None]
    everyone = DTensor.from_local(mine, mesh, [Shard(0)] * mesh.ndim, run_check=False)
    return Stream(everyone.full_tensor()[0])


def of_shard(backend: Backend, whole: Stream, x: DTensor, corner: Sequence[int]) -> Stream:
    """The stream of this process's shard of `x`, whose first element lies at `corner`."""
    strides = row_major(x.shape)
    start = sum([index * stride for index, stride in zip(corner, strides)])
    found = Stream(whole.origin, strides).advanced(backend.xp, start)
    return found if found.steps(x.to_local().shape) else Stream(found.origin)


def _checked(arrays: Sequence[object], out: Sequence[Tensor] | None) -> list[DTensor]:
    mine, theirs = (getattr(x, "placements", None) for x in (arrays[0], (out or arrays)[0]))
    meshes = [getattr(x, "device_mesh", None) for x in (*arrays, *(out or ()))]
    if mine != theirs or (out is not None and meshes[-1] != meshes[0]):
        raise ValueError(
            f"out must have the input's mesh and placements, {mine}, got {theirs}: redistribute it"
        )
    found = [x for x in arrays if is_dtensor(x) and x.device_mesh == meshes[0]]
    if len(found) < len(arrays):
        raise ValueError(f"the tensors must be DTensors on one mesh, got {meshes}: distribute them")
    for x in found:
        if any([each.is_partial() for each in x.placements]):  # noqa: C419
            raise ValueError(
                f"the input has the placements {x.placements}, and a sum of rounded parts is not "
                "the rounded sum: redistribute it to Replicate() or Shard() first"
            )
    return found


def _kept(op: Op[Plan], call: Call[Plan], x: DTensor, results: list[Shape]) -> list[Placement]:
    """The placements of `x`, less those that cut through what must be computed together."""
    from torch.distributed.tensor import Replicate, Shard

    def is_clean(axis: int) -> bool:
        """Whether each shard starts after the same whole number of grains, in every array."""
        grains = None if op.needs_whole(call.plan) else op.grains(call, axis - x.ndim)
        shapes = [*(each.shape for each in call.arrays), *results]
        starts = [
            [
                divmod(begin, grain) if size else (-1, 0)
                for begin, size in _cuts(x, axis, shape[axis])
            ]
            for shape, grain in zip(shapes, grains or ())
            if len(shape) == x.ndim
        ]
        return bool(starts) and all(
            each == starts[0] and not any(rest for _, rest in each) for each in starts
        )

    odd = [getattr(each, "dim", None) for each in x.placements if type(each) is not Shard]
    return [
        each if type(each) is Shard and each.dim not in odd and is_clean(each.dim) else Replicate()
        for each in x.placements
    ]


def _cuts(x: DTensor, axis: int, size: int) -> list[tuple[int, int]]:
    """The start and length of every shard of an axis of `size` that is cut as that of `x` is."""
    pieces = [(0, size)]
    for mesh_axis, placement in enumerate(x.placements):
        if placement.is_shard(axis):
            count = x.device_mesh.size(mesh_axis)
            pieces = [_piece(*whole, count, rank) for whole in pieces for rank in range(count)]
    return pieces


def _piece(begin: int, size: int, count: int, rank: int) -> tuple[int, int]:
    each = (size + count - 1) // count
    skipped = min(rank * each, size)
    return begin + skipped, min(each, size - skipped)


def _box(x: DTensor, shape: Shape) -> tuple[Shape, Shape]:
    """The corner and shape of this process's shard of an array of `shape`, placed as `x` is."""
    from torch.distributed.tensor import Shard

    corner, sizes = [0] * len(shape), list(shape)
    coordinates: Sequence[int] = x.device_mesh.get_coordinate() or []  # None outside the mesh.
    for mesh_axis, (placement, rank) in enumerate(zip(x.placements, coordinates)):
        if type(placement) is Shard:
            axis, count = placement.dim, x.device_mesh.size(mesh_axis)
            corner[axis], sizes[axis] = _piece(corner[axis], sizes[axis], count, rank)
        elif not placement.is_replicate():
            raise ValueError(
                f"stochastic rounding takes the placements Shard and Replicate, got {placement!r}: "
                "redistribute the input first"
            )
    return tuple(corner), tuple(sizes)
