"""Which value of the wide program each value of the narrow one should equal.

Both come from the same lines, so the second product of this shape on that line is the counterpart
of the second such product. Only the narrow one has the cast in ``y.astype(x.dtype)``. Its
counterpart is the wide `y`, so the rounding is laid to that cast.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

from lowbit.formats import Format
from lowbit.jax_backend import _internals
from lowbit.jax_backend._overflow import _samples
from lowbit.jax_backend._overflow._graph import Graph
from lowbit.jax_backend._overflow._nodes import Block, Node, Step
from lowbit.overflow._watching.families import F


class Pairs:
    """It also settles what both runs sample, and gives the narrow one the wide random draws."""

    def __init__(self, narrow: Graph, wide: Graph) -> None:
        self.nodes: dict[Node, Node] = {}
        self.blocks: dict[Block, Block] = {}
        self._casts = {_cast(x, x.inputs[0]): x.outputs[0] for x in wide.steps() if _is_cast(x)}
        self._constants = narrow.constants, wide.constants
        self._pair(narrow.main.params, wide.main.params)
        self._match(narrow.main, wide.main)
        compared = [
            node
            for node, twin in self.nodes.items()
            if node.is_float and twin.is_float and node.size and not node.same
        ]
        _samples.choose(compared)
        _samples.choose(self.nodes[node] for node in compared)

    def _pair(self, nodes: Sequence[Node], twins: Sequence[Node]) -> None:
        for node, twin in zip(nodes, twins) if len(nodes) == len(twins) else ():
            if _shape(node) == _shape(twin):
                self.nodes.setdefault(node, twin)

    def _match(self, block: Block, twin: Block) -> None:
        self.blocks[block] = twin
        alike: dict[Hashable, list[Step]] = defaultdict(list)
        for step in twin.steps:
            alike[_key(step)].append(step)
        by_inputs = {(_key(step), *_variables(step)): step for step in twin.steps}
        counts, seen = Counter(map(_key, block.steps)), Counter[Hashable]()
        for step in block.steps:
            key = _key(step)
            if _is_cast(step):
                source = self.nodes.get(step.inputs[0])
                if source is not None:
                    self.nodes[step.outputs[0]] = self._casts.get(_cast(step, source), source)
            elif counts[key] == len(alike[key]):
                self._join(step, alike[key][seen[key]])
                seen[key] += 1
            else:  # The line takes a branch on the dtype.
                other = by_inputs.get((key, *map(self.nodes.get, _variables(step))))
                if other is not None:
                    self._join(step, other)

    def _join(self, step: Step, twin: Step) -> None:
        for node, other in zip(step.inputs, twin.inputs):
            if node in self._constants[0] and other in self._constants[1]:
                self._pair([node], [other])
        if step.is_loop and step.flow and twin.flow:  # What else it takes and gives may differ.
            own, others = step.flow.carried, twin.flow.carried
            self._pair(step.blocks[-1].params[:own], twin.blocks[-1].params[:others])
            self._pair(step.outputs[:own], twin.outputs[:others])
        else:
            self._pair(step.outputs, twin.outputs)
        if step.blocks and not step.flow:
            self._pair(step.blocks[0].params, twin.blocks[0].params)
        for block, other_block in zip(step.blocks, twin.blocks):
            self._match(block, other_block)
        if _internals.is_draw(step.eqn):
            step.stand_in = twin.eqn


def find_lost_numbers(narrow: Graph, wide: Graph, fmt: Format) -> None:
    """JAX rounds a Python number while it traces, so only the wide ``x * 1e-8`` has the 1e-8."""

    def numbers(graph: Graph) -> Iterator[tuple[Step, Node, float]]:
        for step in graph.steps():
            for node in step.inputs:
                if node.literal is not None and node.is_float and not node.aval.shape:
                    yield step, node, float(abs(node.literal))

    meant = {
        (step.site, step.name, size > 1): size
        for step, _, size in numbers(wide)
        if 0 < size < fmt.min_subnormal or fmt.max < size < math.inf
    }
    for step, node, size in numbers(narrow) if meant else ():
        if size in (0, math.inf):
            node.meant = meant.get((step.site, step.name, size > 1))


def _shape(node: Node) -> object:
    return getattr(node.aval, "shape", None)


def _key(step: Step) -> Hashable:
    if step.blocks:
        return step.site, len(step.blocks), step.flow and (step.flow.length, step.flow.reverse)
    return step.site, step.name, *map(_shape, (*step.inputs, *step.outputs))


def _variables(step: Step) -> list[Node]:
    return [node for node in step.inputs if node.literal is None]


def _is_cast(step: Step) -> bool:
    return step.family is F.CAST and all(x.is_float for x in (*step.inputs, *step.outputs))


def _cast(step: Step, source: Node) -> Hashable:
    return step.site, source, step.outputs[0].aval.dtype
