"""The kernel of one parameter's step, which reads and writes each of its tensors once."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from lowbit._op import Call
from lowbit.optimizers._blocks import BLOCK
from lowbit.optimizers._ops import Step, stepped
from lowbit.optimizers._rules import Rule
from lowbit.torch_backend._triton._blocks import Cells, Dense, per_block
from lowbit.torch_backend._triton._tiles import Axes, Cover, Draws, Size, Strided, Tile, as_elements
from lowbit.torch_backend._triton._writer import Writer


def step(call: Call[Step], arrays: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    """It works in place: the results are the weights and the state."""
    (rule, row_axes), weights = call.plan, arrays[0]
    if row_axes is None:
        axes, full, scales = as_elements(arrays, 0, call.stream), arrays, arrays[:0]
    else:
        axes = Axes(tuple(weights.shape), 0, weights.ndim - row_axes)
        full, scales = arrays[:-2], arrays[-2:]
    if not (
        weights.itemsize <= 4
        and all(a is b for a, b in zip(results, [weights, *arrays[2:]]))
        and all(x.is_contiguous() for x in scales)
        and axes.has_runs(call.stream, 0)
    ):
        return False
    axes.launch(
        _step,
        axes.tile_for(weights, Size(1, BLOCK) if scales else None),
        type(rule)(*map(float, rule)),
        tuple(map(axes.strided, full)),
        tuple(per_block(axes, (1, BLOCK), x) for x in scales),
        axes.draws(call.stream, 0, weights),
    )
    return True


def _step(
    writer: Writer,
    cover: Cover,
    rule: Rule,
    full: Sequence[Strided],
    scales: Sequence[Dense],
    draws: Draws,
) -> None:
    tile = Tile.of_program(writer, cover)
    cells = Cells(tile, (1, BLOCK))
    arrays = [*map(tile.load, full), *map(cells.load, scales)]
    results = stepped(writer, Step(rule, 1 if scales else None), arrays, lambda: tile.random(draws))
    writer.write("tl.debug_barrier()")  # Several threads may read a scale that one of them writes.
    for target, result in zip([full[0], *full[2:]], results):
        tile.store(target, result)
    for each, result in zip(scales, results[-2:]):
        cells.store(each, result)
