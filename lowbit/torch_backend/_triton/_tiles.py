"""How the programs of a kernel share an array, and reach their part of it and of the stream.

An array is seen as a batch of matrices, and each program takes one tile of one matrix. For a shape
of (2, 3, 5, 700), ``Axes(shape, 1, 3)`` gives 2 matrices of 15 rows and 700 columns, which 2 x 3
tiles of 8 x 256 cover. Places beyond the edge read as zero and are not written.

The tuples here are built of tensors and ints for `launch`, and reach a body with variables in them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from lowbit._arguments import signed
from lowbit._stream import BLOCK, Stream, row_major
from lowbit._typing import Array, Shape
from lowbit.rounding import _generator
from lowbit.torch_backend._triton._launch import Body, Int64, launch
from lowbit.torch_backend._triton._writer import Operand, Value, Writer, power_of_two

TILE = 2048  # Elements: with four warps, one block of the stream for each thread.
_MOST_WARPS = 16

Argument = Any
"""A tensor or an int before a launch, and a `Value` inside a body."""


class Walk(NamedTuple):
    """From a place in the row-major order of some axes to an offset. The last axis comes first."""

    sizes: tuple[Argument, ...]
    """Of all but the slowest axis."""
    steps: tuple[Argument, ...]

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def over(shape: Shape, strides: Shape) -> Walk:
        sizes: list[int] = []
        steps: list[int] = []
        for size, stride in zip(shape[::-1], strides[::-1]):
            if sizes and stride == steps[-1] * sizes[-1]:
                sizes[-1] *= size
            elif size > 1:
                sizes.append(size)
                steps.append(stride)
        return Walk(tuple(sizes[:-1]), tuple(steps))

    def offset(self, place: Value) -> Value:
        if not self.sizes:
            return place * (self.steps[0] if self.steps else 0)
        rest = Walk(self.sizes[1:], self.steps[1:]).offset(place.truncating_quotient(self.sizes[0]))
        return place.remainder(self.sizes[0]) * self.steps[0] + rest


class Strided(NamedTuple):
    """An array with the shape of the whole."""

    data: Argument
    rows: Walk
    """Over those of all the matrices."""
    columns: Walk


class PerExample(NamedTuple):
    """An array with one element for each example."""

    data: Argument
    matrices: Walk


class Draws(NamedTuple):
    """A stream. Each of `origin` is a number, or a `PerExample`."""

    origin: tuple[Argument, Argument]
    rows: Walk
    aligned: bool


@dataclass(frozen=True)
class Size:
    height: int
    width: int
    per_thread: int = BLOCK

    @property
    def warps(self) -> int:
        return min(max(self.height * self.width // (32 * self.per_thread), 1), _MOST_WARPS)


class Cover(NamedTuple):
    size: Size
    rows: Argument
    columns: Argument
    down: Argument
    across: Argument


class Axes(NamedTuple):
    """A shape, and which of its axes are the first to count rows and to count columns."""

    shape: Shape
    first_row: int
    first_column: int

    @property
    def matrices(self) -> int:
        return math.prod(self.shape[: self.first_row])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[self.first_row : self.first_column])

    @property
    def columns(self) -> int:
        return math.prod(self.shape[self.first_column :])

    def strided(self, x: Tensor) -> Strided:
        shape, strides, cut = self.shape, x.stride(), self.first_column
        rows, columns = Walk.over(shape[:cut], strides[:cut]), Walk.over(shape[cut:], strides[cut:])
        return Strided(x, rows, columns)

    def per_example(self, x: Tensor) -> PerExample:
        strides = (*x.stride(), *[0] * (self.first_row - x.ndim))
        return PerExample(x, Walk.over(self.shape[: self.first_row], strides))

    def has_runs(self, stream: Stream | None, examples: int) -> bool:
        """Whether each row is one run of the stream, as `draws` needs."""
        steps = [] if stream is None else stream.steps(self.shape[examples:])
        return examples + len(steps) <= self.first_column

    def draws(self, stream: Stream | None, examples: int, like: Tensor) -> Draws | None:
        if stream is None:
            return None
        strides = (*[0] * examples, *(stream.strides or row_major(self.shape[examples:])))
        rows = Walk.over(self.shape[: self.first_column], strides[: self.first_column])
        origin: tuple[Argument, ...]
        if isinstance(stream.origin, tuple):
            origin = tuple(Int64(signed(each, 64)) for each in stream.origin)
            aligned = stream.origin[1] % BLOCK == 0
        else:
            origin = tuple(map(self.per_example, stream.origin.to(like.device).unbind(-1)))
            aligned = stream.aligned
        key, index = origin
        return Draws((key, index), rows, aligned and not any(step % BLOCK for step in rows.steps))

    def tile_for(self, x: Tensor | None, least: Size | None = None, scale: int = 1) -> Size:
        """Wide where neighbours in a row of `x` are neighbours in memory, and else square.

        Each thread takes `scale` times as much as usual.
        """
        least, area = least or Size(1, 1), TILE * scale
        is_transposed = x is not None and self.columns > 1 and x.stride(-1) != 1
        widest = max(64 if is_transposed else 256, area // power_of_two(self.rows))
        width = min(power_of_two(self.columns), widest, area // least.height)
        width = max(width, least.width, BLOCK)
        return Size(max(area // width, least.height), width, BLOCK * scale)

    def cover(self, size: Size) -> Cover:
        down, across = -(-self.rows // size.height), -(-self.columns // size.width)
        return Cover(size, self.rows, self.columns, down, across)

    def launch(self, body: Body, size: Size, *arguments: object) -> None:
        """The body's first argument, after the writer, is a `Cover`."""
        cover = self.cover(size)
        launch(body, self.matrices * cover.down * cover.across, size.warps, cover, *arguments)


def as_elements(tensors: Sequence[Tensor], examples: int, stream: Stream | None) -> Axes:
    """For work on each element alone: rows as long as every tensor and the stream allow."""
    shape = tuple(tensors[0].shape)
    strides = [Stream((), x.stride()).steps(shape) for x in tensors if not x.is_contiguous()]
    in_memory = min(max(map(len, strides), default=0), len(shape) - 1)
    in_stream = 0 if stream is None else len(stream.steps(shape[examples:]))
    return Axes(shape, examples, max(in_memory, examples + in_stream))


class Tile:
    """The places of one program, as the variables `row` and `column`, which broadcast together."""

    def __init__(
        self, writer: Writer, cover: Cover, corner: Sequence[Value], step: Size | None = None
    ) -> None:
        """`corner` is the matrix, row and column of the first place. `step` leads to the next."""
        self.writer, self.cover, self.corner = writer, cover, corner
        (self.matrix, self.top, self.left), step = corner, step or Size(1, 1)
        self.shape = (cover.size.height // step.height, cover.size.width // step.width)
        self.down = writer.value(f"tl.arange(0, {self.shape[0]})[:, None]", (self.shape[0], 1))
        self.across = writer.value(f"tl.arange(0, {self.shape[1]})[None, :]", (1, self.shape[1]))
        self.row = self.top + self.down * step.height
        self.column = self.left + self.across * step.width
        self.row_of_all = self.matrix * cover.rows + self.row
        self.inside = (self.row < cover.rows) & (self.column < cover.columns)

    @staticmethod
    def of_program(writer: Writer, cover: Cover) -> Tile:
        program = writer.value("tl.program_id(0)")
        band = program.truncating_quotient(cover.across)
        places = band.truncating_quotient(cover.down), band.remainder(cover.down)
        matrix, top, left = (
            writer.astype(each, writer.int64) for each in (*places, program.remainder(cover.across))
        )
        return Tile(writer, cover, (matrix, top * cover.size.height, left * cover.size.width))

    def every(self, down: int, across: int) -> Tile:
        """The first place of each piece of this size."""
        return Tile(self.writer, self.cover, self.corner, Size(down, across))

    def load(self, x: Strided) -> Value:
        return self.writer.load(x.data, self._offset(x), self.inside)

    def store(self, x: Strided, values: Operand) -> None:
        self.writer.store(x.data, self._offset(x), values, self.inside)

    def _offset(self, x: Strided) -> Value:
        return x.rows.offset(self.row_of_all) + x.columns.offset(self.column)

    def of_example(self, x: PerExample) -> Value:
        return self.writer.load(x.data, x.matrices.offset(self.matrix))

    def random(self, draws: Draws) -> Array:
        """R for each place. The generator runs once for 16, or twice if they may be unaligned."""
        writer, runs = self.writer, self.every(1, BLOCK)

        def halves(number: Value) -> tuple[Value, Value]:
            wide = writer.astype(number, writer.int64)
            return writer.astype(wide >> 32, writer.int32), writer.astype(wide, writer.int32)

        key, first = (self.of_example(x) if isinstance(x, PerExample) else x for x in draws.origin)
        index = draws.rows.offset(runs.row_of_all) + runs.column + first
        index = writer.value(f"{index}[:, :, None]", (*runs.shape, 1))
        lane = writer.arange(BLOCK)[None, None, :]
        if not draws.aligned:
            lane = lane + writer.astype(index & (BLOCK - 1), writer.int32)
        bits = _generator.at_each_index(writer.xp, halves(key), halves(index), lane)
        if not draws.aligned:
            later = _generator.at_each_index(writer.xp, halves(key), halves(index + BLOCK), lane)
            bits = writer.where(lane < BLOCK, bits, later)
        return writer.reshape(bits, self.shape)
