"""The survey's kernel. Each program surveys its tile, and adds that to an answer of zeros.

`tensor_stats` asks for 280 edges. A tile whose magnitudes lie between 2**-12 and 4 counts for only
the 14 in between: every edge below is reached by all that is not zero, and none above by anything.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from lowbit._op import Call
from lowbit._typing import Array
from lowbit.overflow import _survey
from lowbit.overflow._ops import Question
from lowbit.overflow._survey import EDGES, LARGEST, SMALLEST, ZERO
from lowbit.torch_backend._triton._launch import Fixed
from lowbit.torch_backend._triton._tiles import Cover, Strided, Tile, as_elements
from lowbit.torch_backend._triton._writer import Operand, Value, Writer, power_of_two


def survey(call: Call[Question], arrays: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
    (x,), (answers,), examples = arrays, results, call.examples
    in_memory_order = sorted(range(examples, x.ndim), key=x.stride, reverse=True)
    x = x.permute([*range(examples), *in_memory_order])
    axes = as_elements([x], examples, None)
    size = axes.tile_for(x, scale=2)
    axes.launch(_tally, size, Fixed(call.plan), axes.strided(x), answers.zero_())
    return True


def _tally(writer: Writer, cover: Cover, plan: Fixed[Question], x: Strided, answers: Value) -> None:
    tile, edges = Tile.of_program(writer, cover), plan.value.edges
    start = tile.matrix * (EDGES + len(edges))
    fields, finite = _survey.fields(writer, edges, tile.load(x))
    beyond = writer.count_nonzero(~tile.inside)  # They read as zeros.
    fields[ZERO] = fields[ZERO] - beyond
    finite = writer.where(tile.inside[None, ...], finite, -1)

    def merge(place: Operand, x: Array, mask: Value, how: str = "add") -> None:
        writer.store(answers, start + place, writer.astype(x, writer.int64), mask, atomic=how)

    # The smallest starts from the first that any program finds, as 0 stands for none.
    address, none = answers + start + SMALLEST, writer.zeros((), writer.int64)
    writer.write(f"tl.atomic_cas({address}, {none}, {fields[SMALLEST]}, sem='relaxed')")
    has_few = len(edges) <= _survey.MOST_COMPARISONS
    fields += [writer.count_nonzero(finite >= edge) for edge in edges if has_few]
    for at, field in enumerate(fields):
        merge(at, field, field > 0, {LARGEST: "max", SMALLEST: "min"}.get(at, "add"))
    if has_few:
        return

    places = writer.arange(power_of_two(len(edges)))
    each, is_edge = _edge(writer, edges, places), places < len(edges)
    not_above = [is_edge & (each <= fields[limit]) for limit in (SMALLEST, LARGEST)]
    counts = writer.where(not_above[0], writer.count_nonzero(finite > 0), 0)
    counts = writer.where(each > 0, counts, writer.count_nonzero(finite >= 0))
    place, end = map(writer.count_nonzero, not_above)
    with writer.while_below(place, end):
        count = writer.count_nonzero(finite >= _edge(writer, edges, place))
        writer.assign(counts, writer.where(places == place, count, counts))
    merge(places + EDGES, counts, is_edge & (counts > 0))


def _edge(writer: Writer, edges: Sequence[int], place: Value) -> Value:
    """`edges[place]`, from their even runs. A table would have to be copied from the host."""
    place = writer.astype(place, writer.int64 if edges[-1] >= 2**31 else writer.int32)
    found, start = place * 0, 0
    while start < len(edges):
        step, end = edges[min(start + 1, len(edges) - 1)] - edges[start], start + 1
        while end < len(edges) and edges[end] - edges[end - 1] == step:
            end += 1
        found = writer.where(place >= start, (place - start) * step + edges[start], found)
        start = end
    return found
