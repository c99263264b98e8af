"""The kernel that encodes, decodes or rounds each element."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from lowbit._conversion import Conversion
from lowbit._op import Call
from lowbit.rounding import _recode
from lowbit.torch_backend._triton._tiles import Cover, Draws, Strided, Tile, as_elements
from lowbit.torch_backend._triton._writer import Writer


def convert(call: Call[Conversion], arrays: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    (out,) = results
    # The compiler drops a load that nothing uses, but the array might have any dtype.
    x = out if call.plan.operation == "random_bits" else arrays[0]
    axes = as_elements([x, out], call.examples, call.stream)
    draws = axes.draws(call.stream, call.examples, x)
    axes.launch(_convert, axes.tile_for(x), call.plan, axes.strided(x), axes.strided(out), draws)
    return True


def _convert(
    writer: Writer, cover: Cover, plan: Conversion, x: Strided, out: Strided, draws: Draws | None
) -> None:
    tile = Tile.of_program(writer, cover)
    tile.store(out, _recode.apply(writer, plan, tile.load(x), draws and tile.random(draws)))
