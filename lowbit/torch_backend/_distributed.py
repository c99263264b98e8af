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

from lowbit._op import Call, Op, Plan, Split
from lowbit._stream import Stream, row_major
from lowbit._typing import Key, Offset, Shape
from lowbit.backend import Backend
from lowbit.torch_backend import _keys
from lowbit.torch_backend._state import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement


def run(
    backend: Backend, op: Op[Plan], call: Call[Plan], out: Sequence[Tensor] | None
) -> Sequence[Tensor]:
    from torch.distributed.tensor import DTensor, Partial

    arrays = _checked(call.arrays, out)
    mesh, asked = arrays[0].device_mesh, arrays[0].placements
    shapes = [shape for shape, _ in op.results(backend, call)]
    placed = _placements(op, call, arrays, shapes)
    of_results = placed[len(arrays) :]
    arrays = [
        x if x.placements == wanted else x.redistribute(mesh, wanted)
        for x, wanted in zip(arrays, placed)
    ]
    local = Call(call.plan, [_local(x, of_results[0]) for x in arrays], None, call.examples)
    if call.stream is not None:
        corner, _ = _box(mesh, placed[0], arrays[0].shape)
        local.stream = of_shard(backend, call.stream, arrays[0], corner)
    if call.shape:
        _, local.shape = _box(mesh, of_results[0], call.shape)
    peak = op.peak(backend, local)
    if peak is not None:
        largest = [each if each.is_replicate() else Partial("max") for each in placed[0]]
        whole = DTensor.from_local(peak, mesh, largest, run_check=False)  # type: ignore[arg-type]
        local.arrays = [*local.arrays, whole.full_tensor()]

    if out is not None:
        backend._run(op, local, [x.to_local() for x in out])  # type: ignore[attr-defined]
        torch.autograd.graph.increment_version(out)
        return out
    results = [
        DTensor.from_local(x, mesh, placements, shape=torch.Size(shape), stride=row_major(shape))
        for x, placements, shape in zip(backend._run(op, local), of_results, shapes)
    ]
    if placed[0] != asked and not op.maps_first:  # Cutting it up again takes no communication.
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


def _local(x: DTensor, of_result: Sequence[Placement]) -> Tensor:
    """Where each process uses all of `x` for part of the result, it gets part of its gradient."""
    from torch.distributed.tensor import Partial

    of_gradient = [
        Partial() if mine.is_replicate() and not theirs.is_replicate() else mine
        for mine, theirs in zip(x.placements, of_result)
    ]
    return x.to_local(grad_placements=of_gradient)


def _placements(
    op: Op[Plan], call: Call[Plan], arrays: Sequence[DTensor], results: Sequence[Shape]
) -> list[tuple[Placement, ...]]:
    """Of each array and result: as the arrays lie, less what cuts through one piece of work."""
    from torch.distributed.tensor import Replicate, Shard

    shapes, mesh = [*[x.shape for x in arrays], *results], arrays[0].device_mesh
    if op.elementwise:
        return [arrays[0].placements] * len(shapes)
    chosen: dict[int, Split] = {}  # For each axis of the mesh that stays in use.
    for split in op.splits(call):
        for x, cut in zip(arrays, split):
            axes = [] if cut is None else _mesh_axes(x, x.ndim + cut[0])
            counts = [mesh.size(axis) for axis in axes]
            if axes and not set(axes) & set(chosen) and _is_clean(split, shapes, counts):
                chosen.update({axis: split for axis in axes})  # noqa: C420
                break

    def placement(at: int, mesh_axis: int) -> Placement:
        cut = chosen[mesh_axis][at] if mesh_axis in chosen else None
        return Replicate() if cut is None else Shard(len(shapes[at]) + cut[0])

    return [tuple([placement(at, axis) for axis in range(mesh.ndim)]) for at in range(len(shapes))]


def _mesh_axes(x: DTensor, axis: int) -> list[int]:
    """Those that cut this axis of `x`, unless one does it in some other way than `Shard`."""
    from torch.distributed.tensor import Shard

    found = [at for at, each in enumerate(x.placements) if getattr(each, "dim", None) == axis]
    return found if all([type(x.placements[at]) is Shard for at in found]) else []  # noqa: C419


def _is_clean(split: Split, shapes: Sequence[Shape], counts: Sequence[int]) -> bool:
    """Whether each shard starts after the same whole number of least pieces, in every array."""
    starts = []
    for cut, shape in zip(split, shapes):
        if cut is not None:
            shards = [(0, shape[cut[0]])]
            for count in counts:
                shards = [_piece(*whole, count, rank) for whole in shards for rank in range(count)]
            starts.append([divmod(begin, cut[1]) if size else (-1, 0) for begin, size in shards])
    return all([each == starts[0] for each in starts]) and not any([r for _, r in starts[0]])  # noqa: C419


def _piece(begin: int, size: int, count: int, rank: int) -> tuple[int, int]:
    each = (size + count - 1) // count
    skipped = min(rank * each, size)
    return begin + skipped, min(each, size - skipped)


def _box(mesh: DeviceMesh, placements: Sequence[Placement], shape: Shape) -> tuple[Shape, Shape]:
    """The corner and shape of this process's shard of an array of `shape`."""
    from torch.distributed.tensor import Shard

    corner, sizes = [0] * len(shape), list(shape)
    coordinates: Sequence[int] = mesh.get_coordinate() or []  # None outside the mesh.
    for mesh_axis, (placement, rank) in enumerate(zip(placements, coordinates)):
        if type(placement) is Shard:
            axis, count = placement.dim, mesh.size(mesh_axis)
            corner[axis], sizes[axis] = _piece(corner[axis], sizes[axis], count, rank)
        elif not placement.is_replicate():
            raise ValueError(
                f"stochastic rounding takes the placements Shard and Replicate, got {placement!r}: "
                "redistribute the input first"
            )
    return tuple(corner), tuple(sizes)
