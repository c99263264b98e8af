"""Where a tile's scales and packed codes lie.

A tile is cut into *cells*, the largest equal pieces that never straddle two blocks. In a tile 256
wide, blocks of 32 give cells of 32, blocks of 48 cells of 16, and whole rows one cell of 256.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lowbit._typing import Array, Shape
from lowbit.quantization import _blocks, _plan, _portable
from lowbit.quantization._blocks import Block
from lowbit.quantization._plan import Quantization
from lowbit.quantization._scheme import Scheme
from lowbit.rounding import _fields
from lowbit.torch_backend._triton._tiles import Argument, Axes, PerExample, Tile
from lowbit.torch_backend._triton._writer import Operand, Value


class Dense(NamedTuple):
    """Contiguous matrices that are smaller than those of the values."""

    data: Argument
    rows: Argument
    columns: Argument


class Parts(NamedTuple):
    codes: Dense
    scales: Dense
    global_scale: PerExample | None


def block_of(scheme: Scheme) -> Block:
    """Within one matrix of `axes_of`."""
    return scheme.block or (None, None)


def axes_of(scheme: Scheme, shape: Shape, examples: int) -> Axes:
    """No block spans two matrices, and no matrix two examples."""
    spans_rows = scheme.block is not None and scheme.block[0] != 1
    return Axes(
        tuple(shape), len(shape) - 2 if spans_rows else examples, max(len(shape) - 1, examples)
    )


def per_block(axes: Axes, block: Block, x: Tensor | None) -> Dense:
    return Dense(x, *map(_plan.blocks_in, (axes.rows, axes.columns), block))


def parts_of(scheme: Scheme, axes: Axes, parts: Sequence[Tensor]) -> Parts:
    codes, scales, *global_scale = (part.contiguous() for part in parts)
    return Parts(
        Dense(codes, axes.rows, _plan.codes_shape(scheme, (axes.columns,))[0]),
        per_block(axes, block_of(scheme), scales),
        axes.per_example(global_scale[0]) if global_scale else None,
    )


class Cells:
    def __init__(self, tile: Tile, block: Block) -> None:
        self.tile, self.block, self.writer = tile, block, tile.writer
        self.size = [math.gcd(side or length, length) for side, length in zip(block, tile.shape)]
        self.corners = tile.every(*self.size)

    def maxima(self, magnitudes: Array) -> Array:
        return _blocks.maxima(self.writer.xp, magnitudes, self.size)

    def spread(self, per_cell: Array) -> Array:
        for axis, (side, length) in enumerate(zip(self.size, self.tile.shape)):
            per_cell = _blocks.spread(self.writer.xp, per_cell, axis, side, length)
        return per_cell

    def load(self, x: Dense) -> Value:
        return self.writer.load(x.data, self._offset(x), self.corners.inside)

    def raise_to(self, x: Dense, values: Operand) -> None:
        """Keeps the largest that any cell of a block gives."""
        self.writer.store(x.data, self._offset(x), values, self.corners.inside, atomic="max")

    def store(self, x: Dense, values: Operand) -> None:
        """From the first cell of each block."""
        mask = self.corners.inside
        for side, size, place in zip(
            self.block, self.size, (self.corners.row, self.corners.column)
        ):
            if side != size:
                mask = mask & ((place if side is None else place.remainder(side)) == 0)
        self.writer.store(x.data, self._offset(x), values, mask)

    def _offset(self, x: Dense) -> Value:
        cells, (height, width) = self.corners, self.size
        row = _block_along(self.block[0], height, cells.top, cells.down)
        column = _block_along(self.block[1], width, cells.left, cells.across)
        return (cells.matrix * x.rows + row) * x.columns + column


def _block_along(side: int | None, size: int, start: Value, cell: Value) -> Value:
    if side is None:
        return cell * 0
    if side == size:  # Spelled so, Triton sees that neighbours are neighbours.
        return start.truncating_quotient(side) + cell
    return (start + cell * size).truncating_quotient(side)


def _groups(tile: Tile, bits: int, codes: Dense) -> list[tuple[Value, Value]]:
    """For each item of the fewest that hold whole codes: its offsets, and where it exists."""
    count, size = _fields.grain(bits) if bits < 8 else (1, 1)
    groups = tile.every(1, count)
    first = (groups.left.truncating_quotient(count) + groups.across) * size
    columns, has_row = [first + each for each in range(size)], groups.row < codes.rows
    return [(groups.row_of_all * codes.columns + x, has_row & (x < codes.columns)) for x in columns]


def load_codes(tile: Tile, bits: int, codes: Dense) -> Array:
    writer = tile.writer
    items = [writer.load(codes.data, *each) for each in _groups(tile, bits, codes)]
    if bits >= 8:
        return items[0]
    fields = _fields.regrouped(writer.xp, items, 8, bits)
    return writer.reshape(writer.stack(fields, axis=-1), tile.shape)


def store_codes(tile: Tile, bits: int, codes: Dense, values: Array) -> None:
    writer, items = tile.writer, [values]
    if bits < 8:
        grouped = writer.reshape(values, (tile.shape[0], -1, _fields.grain(bits)[0]))
        fields = [grouped[..., each] for each in range(grouped.shape[-1])]
        items = _fields.regrouped(writer.xp, fields, bits, 8)
    for item, (offset, mask) in zip(items, _groups(tile, bits, codes)):
        writer.store(codes.data, offset, item, mask)


def load_values(tile: Tile, plan: Quantization, parts: Parts) -> Array:
    """The tile, dequantized."""
    writer, scheme = tile.writer, plan.scheme
    cells, codes = Cells(tile, block_of(scheme)), load_codes(tile, scheme.element.bits, parts.codes)
    scales = cells.spread(_portable.scale_bits(writer, scheme, cells.load(parts.scales)))
    factor = parts.global_scale and tile.of_example(parts.global_scale)
    return _portable.values(writer, plan, codes, scales, factor)
