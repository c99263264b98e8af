"""The kernel that mixes groups of rows by a Hadamard matrix. A tile holds whole groups."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from lowbit._op import Call
from lowbit.layers._rotation import ROTATE, Rotation
from lowbit.torch_backend._triton._launch import Fixed
from lowbit.torch_backend._triton._tiles import Axes, Cover, Size, Strided, Tile
from lowbit.torch_backend._triton._writer import Value, Writer


def rotate(call: Call[Rotation], arrays: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    (x, signs), (out,) = arrays, results
    if x.itemsize > 4:
        return False
    given, padded = (Axes(tuple(each.shape), x.ndim - 2, x.ndim - 1) for each in (x, out))
    size = padded.tile_for(x, Size(call.plan.size, 1))
    source = given.strided(x), given.rows
    padded.launch(_rotate, size, Fixed(call.plan), *source, signs.contiguous(), padded.strided(out))
    return True


def _rotate(
    writer: Writer,
    cover: Cover,
    plan: Fixed[Rotation],
    x: Strided,
    rows: Value,
    signs: Value,
    out: Strided,
) -> None:
    tile, size = Tile.of_program(writer, cover), plan.value.size
    values = Tile(writer, cover._replace(rows=rows), tile.corner).load(x)
    arrays = [values, writer.load(signs, tile.matrix * size + writer.arange(size))]
    tile.store(out, ROTATE.portable(writer, Call(plan.value, arrays))[0])
