"""The kernel that multiplies a few tokens by a packed weight, which it never writes out wide.

A program takes a strip of the weight that gives a few outputs, for up to four tokens. It walks
along the strip a tile at a time, and sums its products across the tile only at the end.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from lowbit._op import Call
from lowbit.layers._plan import Product, operands, weight_shape
from lowbit.quantization import _float32 as f32
from lowbit.quantization._plan import Quantization
from lowbit.torch_backend._triton import _blocks, _tiles
from lowbit.torch_backend._triton._blocks import Parts
from lowbit.torch_backend._triton._launch import Fixed, launch
from lowbit.torch_backend._triton._tiles import Axes, Cover, Size, Strided, Tile
from lowbit.torch_backend._triton._writer import Value, Writer, power_of_two

MOST_TOKENS = 16  # Each four decode the weight again, so more go to the framework's own product.
_TOKENS_AT_ONCE = 4


def linear(call: Call[Product], arrays: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    plan, (x, parts, bias), (out,) = call.plan, operands(call.plan, arrays), results
    tokens = math.prod(x.shape[:-1])
    is_wide = max(x.itemsize, 0 if bias is None else bias.itemsize) > 4
    if call.examples or is_wide or tokens > MOST_TOKENS:
        return False
    axes = Axes(weight_shape(call), 0, 1)
    # A strip is 4 rows. If the outputs are columns it is 32, so that it reads runs of bytes.
    size = Size(_tiles.TILE // 32, 32) if plan.transposed else Size(4, _tiles.TILE // 4)
    cover = axes.cover(size)
    group = min(power_of_two(tokens), _TOKENS_AT_ONCE)
    groups = -(-tokens // group)
    launch(
        _linear,
        groups * (cover.across if plan.transposed else cover.down),
        size.warps,
        cover,
        plan,
        (Fixed(group), groups, tokens),
        Axes(tuple(x.shape), 0, x.ndim - 1).strided(x),
        _blocks.parts_of(plan.scheme, axes, parts),
        None if bias is None else bias.contiguous(),
        out,
    )
    return True


def _linear(
    writer: Writer,
    cover: Cover,
    plan: Product,
    sharing: tuple[Fixed[int], Value, Value],
    x: Strided,
    parts: Parts,
    bias: Value | None,
    out: Value,
) -> None:
    group, groups, count = sharing  # The tokens of a program, how many such groups, and all tokens.
    axis = 0 if plan.transposed else 1  # The one that is summed.
    shape, lengths = (cover.size.height, cover.size.width), (cover.rows, cover.columns)
    program = writer.astype(writer.value("tl.program_id(0)"), writer.int64)
    tokens = [program.remainder(groups) * group.value + each for each in range(group.value)]
    strip = program.truncating_quotient(groups) * shape[1 - axis]

    sums = [writer.zeros(shape, writer.float32) for _ in tokens]
    matrix, start = writer.zeros((), writer.int64), writer.zeros((), writer.int64)
    with writer.while_below(start, lengths[axis], shape[axis]):
        corner = (matrix, start, strip) if plan.transposed else (matrix, strip, start)
        tile = Tile(writer, cover, corner)
        weights = _blocks.load_values(tile, Quantization(plan.scheme, "float32"), parts)
        weights, inputs = writer.where(tile.inside, weights, 0.0), (tile.row, tile.column)[axis]
        for token, total in zip(tokens, sums):
            offset = x.rows.offset(token) + x.columns.offset(inputs)
            factors = writer.load(x.data, offset, (inputs < lengths[axis]) & (token < count))
            factors = writer.broadcast_to(writer.astype(factors, writer.float32), shape)
            writer.assign(total, writer.call("fma", weights, factors, total))

    outputs = strip + writer.arange(shape[1 - axis])
    exists = outputs < lengths[1 - axis]
    for token, total in zip(tokens, sums):
        y = writer.sum(total, axis)
        if bias is not None:
            y = y + writer.astype(writer.load(bias, outputs, exists), writer.float32)
        rounded = f32.to_floats(writer, f32.canonical(writer, y), plan.dtype)
        writer.store(out, token * lengths[1 - axis] + outputs, rounded, exists & (token < count))
