"""Compares the samples of two runs, and lists the narrow run's steps with their errors.

A loop gives its body's steps once for each turn that was kept. In ``w += small``, `w` may be 1% off
after turn 32, and 2% off before turn 64. One more step bridges that gap. It bears the site that
added most to the error of `w` in the turns that were kept, which here is the sum.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from lowbit.formats import Format
from lowbit.jax_backend._internals import Flow
from lowbit.jax_backend._overflow import _samples
from lowbit.jax_backend._overflow._graph import Graph
from lowbit.jax_backend._overflow._nodes import Block, Node, Step
from lowbit.jax_backend._overflow._pairs import Pairs
from lowbit.jax_backend._overflow._samples import Samples
from lowbit.overflow._drifting import analysis, gaps
from lowbit.overflow._drifting.gaps import Gap
from lowbit.overflow._watching.ledger import Ledger, Site

Slots = tuple[int, ...]  # One for each loop around a block.


class Course:
    def __init__(
        self, pairs: Pairs, wide: Samples, narrow: Samples, fmt: Format, ledger: Ledger
    ) -> None:
        self.pairs, self.wide, self.narrow, self.fmt, self.ledger = pairs, wide, narrow, fmt, ledger
        self.steps: list[analysis.Step] = []
        self.made: dict[Node, int | None] = {}  # The step that each value last came from.
        self._gaps: list[Gap] = []  # Of each step, or else of its worst input.

    def follow(self, graph: Graph) -> None:
        for node in (*graph.main.params, *graph.constants):
            gap = self._gap(node, (), True)
            if gap is not None:
                site = Site("conversion", node.label, "", "forward")
                self.made[node] = self._add(site, [], gap, converted=True)
        self._block(graph.main, (), True)

    def _add(
        self, site: Site, inputs: Iterable[int | None], gap: Gap | None, converted: bool = False
    ) -> int:
        known = [each for each in inputs if each is not None]
        self.steps.append(analysis.Step(site, known, gap, converted))
        self._gaps.append(gap or max((self._gaps[each] for each in known), default=Gap()))
        return len(self.steps) - 1

    def _gap(self, node: Node, slots: Slots, alike: bool) -> Gap | None:
        """Without `alike`, the wide run did not come here."""
        if not alike or node not in node.block.sampled:
            return None
        twin = self.pairs.nodes[node]
        narrow = self.narrow[node.block.number].values[slots][node.block.sampled[node]]
        wide = self.wide[twin.block.number].values[slots[: twin.block.depth]]
        wide = wide[twin.block.sampled[twin]]
        wide = wide if len(wide) == len(narrow) else _samples.thinned(wide)
        if wide.shape != narrow.shape:
            return None
        return gaps.compare(wide.ravel(), narrow.ravel(), self.fmt, node.size * wide.shape[1])

    def _turns(self, block: Block, slots: Slots) -> tuple[int, int]:
        """Which turn lies in those slots, in the narrow run and in the wide."""
        twin = self.pairs.blocks.get(block)
        wide = -1 if twin is None else self.wide[twin.number].turn[slots]
        return int(self.narrow[block.number].turn[slots]), int(wide)

    def _block(self, block: Block, slots: Slots, alike: bool) -> list[int | None]:
        for step in block.steps:
            inputs = [self.made.get(node) for node in step.inputs]
            if step.flow and step.is_loop:
                outputs = self._loop(step, step.flow, inputs, slots, alike)
            elif step.blocks:
                outputs = self._choice(step, inputs, slots, alike)
            else:
                outputs = [
                    inputs[0]
                    if x.same
                    else self._add(step.site, inputs, self._gap(x, slots, alike))
                    for x in step.outputs
                ]
            self.made.update(zip(step.outputs, outputs))
        return [self.made.get(node) for node in block.results]

    def _choice(
        self, step: Step, inputs: list[int | None], slots: Slots, alike: bool
    ) -> list[int | None]:
        """Of a cond, or of a shard_map, whose one block always runs."""
        block = max(step.blocks, key=lambda each: self._turns(each, slots)[0])
        narrow, wide = self._turns(block, slots)
        self.made.update(zip(block.params, inputs))
        results = self._block(block, slots, alike and narrow == wide)
        if narrow == wide or not alike:
            return results
        return self._parted(step, [[inputs[0], each] for each in results], slots, wide >= 0)

    def _parted(
        self, step: Step, inputs: Sequence[Sequence[int | None]], slots: Slots, has_twin: bool
    ) -> list[int | None]:
        if has_twin:
            how = "ends after other turns" if step.is_loop else "takes another branch"
            at = f" at {step.site.source}" if step.site.source else ""
            self.ledger.note(f"The {step.name}{at} {how} in the narrow run.")
        return [
            self._add(step.site, each, self._gap(node, slots, True))
            for node, each in zip(step.outputs, inputs)
        ]

    def _loop(
        self, step: Step, flow: Flow, inputs: list[int | None], slots: Slots, alike: bool
    ) -> list[int | None]:
        body, count = step.blocks[-1], flow.carried
        carry, scanned = inputs[flow.first :][:count], inputs[flow.first + count :]
        turns = [self._turns(body, (*slots, i)) for i in range(len(_samples.kept_turns(step)))]
        last = np.max(turns, axis=0)
        skips = last[0] > sum(narrow > 0 for narrow, _ in turns)
        added: list[dict[Site, float]] = [defaultdict(float) for _ in carry]
        bridges, stacked, previous = [], [], 0
        for slot, (narrow, wide) in enumerate(turns):
            if not narrow:
                break
            inner, same = (*slots, slot), alike and narrow == wide
            if narrow > previous + 1:
                found = [self._gap(node, inner, same) for node in body.params[:count]]
                carry = [self._add(step.site, [x], gap) for x, gap in zip(carry, found)]
                bridges.append(carry)
            start, previous = len(self.steps), narrow
            self.made.update(zip(body.params, [*carry, *scanned]))
            results = self._block(body, inner, same)
            carry = results[:count]
            stacked.append(results[count:])
            for index, sums in zip(carry, added) if skips else ():
                self._tally(index, start, sums)
        for bridge in bridges:
            for index, sums in zip(bridge, added):
                if index is not None and sums:
                    site = max(sums, key=sums.__getitem__)
                    self.steps[index] = self.steps[index]._replace(site=site)
        if alike and last[0] != last[1]:
            carry = self._parted(step, [[each] for each in carry], slots, last[1] >= 0)
        return [*carry, *(self._add(step.site, each, None) for each in zip(*stacked))]

    def _tally(self, index: int | None, start: int, sums: dict[Site, float]) -> None:
        """What each step from `start` on adds, along the way by which most of the error came."""
        while index is not None and index >= start:
            step = self.steps[index]
            parent = max(step.inputs, key=lambda each: self._gaps[each].off, default=None)
            before = Gap() if parent is None else self._gaps[parent]
            if step.gap is not None and step.gap.norm:
                sums[step.site] += step.gap.finite_error - (before.norm and before.finite_error)
            index = parent
