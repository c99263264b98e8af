"""The kernels that quantize and dequantize.

Where a tile can hold whole blocks, as with MX schemes, one launch finds their scales and codes.
Larger blocks, and a global scale, need a pass before it that gathers the largest magnitudes in a
buffer of zeros. That makes three launches.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowbit._op import Call
from lowbit._typing import Array
from lowbit.quantization import _float32 as f32
from lowbit.quantization import _plan, _portable
from lowbit.quantization._plan import Quantization
from lowbit.torch_backend._triton import _blocks
from lowbit.torch_backend._triton._blocks import Cells, Dense, Parts, block_of
from lowbit.torch_backend._triton._tiles import Axes, Cover, Draws, PerExample, Size, Strided, Tile
from lowbit.torch_backend._triton._writer import Writer, power_of_two

_LARGEST_BLOCK = 128 * 128  # That a tile holds.


class _Gathered(NamedTuple):
    """What a tile can't find by itself. Each is None where the scales don't need it."""

    maxima: Dense | None
    peak: PerExample | None


def quantize(call: Call[Quantization], arrays: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    """It is fake quantization if there is one result."""
    plan, (x, *peak), scheme = call.plan, arrays, call.plan.scheme
    axes = _blocks.axes_of(scheme, x.shape, call.examples)
    whole = _whole_block(plan, axes, x)
    if (whole is None and plan.rule == "mse") or not axes.has_runs(call.stream, call.examples):
        return False
    size, source = axes.tile_for(x, whole), axes.strided(x)

    shapes = [
        None if whole or scheme.block is None else _plan.scales_shape(scheme, x.shape),
        x.shape[: call.examples] if scheme._needs_peak and not peak else None,
    ]
    maxima, own_peak = _zeros(shapes, x.device)
    gathered = _Gathered(
        None if maxima is None else _blocks.per_block(axes, block_of(scheme), maxima),
        None if own_peak is None else axes.per_example(own_peak),
    )
    if any(gathered):
        axes.launch(_gather, size, plan, source, gathered)
    if peak:
        gathered = gathered._replace(peak=axes.per_example(peak[0]))

    out = axes.strided(results[0]) if len(results) == 1 else _blocks.parts_of(scheme, axes, results)
    draws = axes.draws(call.stream, call.examples, x)
    body = _fake_quantize if len(results) == 1 else _quantize
    axes.launch(body, size, plan, source, gathered, draws, out)
    return True


def _whole_block(plan: Quantization, axes: Axes, x: Tensor) -> Size | None:
    """The least tile that holds whole blocks, if they are better taken so."""
    block = plan.scheme.block
    if block is None:
        return None
    height, width = (side or power_of_two(n) for side, n in zip(block, (axes.rows, axes.columns)))
    is_scattered = (block[1] is None and x.stride(-1) != 1) or block[0] is None
    if is_scattered and plan.rule != "mse":  # A long, thin tile would use little of what it reads.
        return None
    area = height * width
    fits = area == power_of_two(area) and height * max(width, 16) <= _LARGEST_BLOCK
    return Size(height, width) if fits else None


def _zeros(shapes: Sequence[Sequence[int] | None], device: torch.device) -> list[Tensor | None]:
    """Those that are wanted, from one launch."""
    counts = [0 if shape is None else torch.Size(shape).numel() for shape in shapes]
    if not any(counts):
        return [None] * len(shapes)
    pieces = torch.zeros(sum(counts), dtype=torch.int32, device=device).split(counts)
    return [None if shape is None else x.view(shape) for x, shape in zip(pieces, shapes)]


def _gather(writer: Writer, cover: Cover, plan: Quantization, x: Strided, out: _Gathered) -> None:
    tile = Tile.of_program(writer, cover)
    values = tile.load(x)
    if out.maxima:
        cells = Cells(tile, block_of(plan.scheme))
        cells.raise_to(out.maxima, cells.maxima(_magnitudes(writer, plan, values)))
    if out.peak:
        peak = _portable.peak(writer, plan, values, 0)
        offset = out.peak.matrices.offset(tile.matrix)
        writer.store(out.peak.data, offset, peak, peak > 0, atomic="max")


def _magnitudes(writer: Writer, plan: Quantization, values: Array) -> Array:
    return f32.from_floats(writer, values, plan.dtype) & f32.MAGNITUDE


def _quantized(
    cells: Cells, plan: Quantization, x: Strided, gathered: _Gathered, draws: Draws | None
) -> tuple[Array, Array, Array | None]:
    """The codes, each cell's stored scale, and the bits of any global scale."""
    tile, writer, scheme = cells.tile, cells.writer, plan.scheme
    values = tile.load(x)
    peak = gathered.peak and writer.broadcast_to(tile.of_example(gathered.peak), (1, 1))
    maxima: Array
    if gathered.maxima:
        maxima = cells.load(gathered.maxima)
    elif scheme.block is None and peak is not None:
        maxima = peak
    else:
        maxima = cells.maxima(_magnitudes(writer, plan, values))
    scales, global_scale = _portable.scales_for(writer, plan, values, 0, maxima, peak)
    divisors = cells.spread(_portable.divisors_of(writer, scheme, global_scale, scales))
    codes = _portable.codes_of(writer, plan, values, divisors, draws and tile.random(draws))
    return codes, scales, global_scale


def _quantize(
    writer: Writer,
    cover: Cover,
    plan: Quantization,
    x: Strided,
    gathered: _Gathered,
    draws: Draws | None,
    out: Parts,
) -> None:
    tile = Tile.of_program(writer, cover)
    cells = Cells(tile, block_of(plan.scheme))
    codes, scales, global_scale = _quantized(cells, plan, x, gathered, draws)
    _blocks.store_codes(tile, plan.scheme.element.bits, out.codes, codes)
    cells.store(out.scales, scales)
    if out.global_scale and global_scale is not None:
        offset, is_first = out.global_scale.matrices.offset(tile.matrix), tile.top + tile.left == 0
        writer.store(out.global_scale.data, offset, global_scale, is_first)


def _fake_quantize(
    writer: Writer,
    cover: Cover,
    plan: Quantization,
    x: Strided,
    gathered: _Gathered,
    draws: Draws | None,
    out: Strided,
) -> None:
    cells = Cells(Tile.of_program(writer, cover), block_of(plan.scheme))
    codes, scales, global_scale = _quantized(cells, plan, x, gathered, draws)
    scales = cells.spread(_portable.scale_bits(writer, plan.scheme, scales))
    cells.tile.store(out, _portable.values(writer, plan, codes, scales, global_scale))


def dequantize(
    call: Call[Quantization], parts: Sequence[Tensor], results: Sequence[Tensor]
) -> bool:
    scheme, (out,) = call.plan.scheme, results
    axes = _blocks.axes_of(scheme, call.shape, _plan.examples_in(scheme, call.arrays))
    given = _blocks.parts_of(scheme, axes, parts)
    axes.launch(_dequantize, axes.tile_for(None), call.plan, given, axes.strided(out))
    return True


def _dequantize(
    writer: Writer, cover: Cover, plan: Quantization, parts: Parts, out: Strided
) -> None:
    tile = Tile.of_program(writer, cover)
    tile.store(out, _blocks.load_values(tile, plan, parts))
