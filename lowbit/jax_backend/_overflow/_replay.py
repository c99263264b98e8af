"""Fills a ledger from the logs of a run, by walking the graph again with the measurements.

For ``tanh(x * x)`` at 300 in float16, the product's survey has an inf that its operands lack, so
an origin is entered there, and taints the product. The survey of `tanh` has none, so the taint
ends, and the overflow is harmless. A loop is walked until its taints stop changing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from lowbit.formats import _BY_DTYPE, Format
from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import Flow
from lowbit.jax_backend._overflow import _places
from lowbit.jax_backend._overflow._graph import Block, Graph, Node, Probe, Step
from lowbit.jax_backend._overflow._logs import NEVER, Logs
from lowbit.overflow._watching import origins
from lowbit.overflow._watching.families import F, Operation, ranks
from lowbit.overflow._watching.flow import Taint, follow, merge
from lowbit.overflow._watching.ledger import Ledger, Origin
from lowbit.overflow._watching.measure import Measure, of_number
from lowbit.overflow._watching.origins import Finding


def _format_of(node: Node) -> Format:
    return node.probe.gauge.fmt if node.probe else _BY_DTYPE["float32"]


class Replay:
    def __init__(self, graph: Graph, logs: Logs, ledger: Ledger) -> None:
        self.graph, self.logs, self.ledger = graph, logs, ledger
        self.tables = {key: log.table.tolist() for key, log in logs.items()}
        self.taints: dict[Node, Taint | None] = {}
        self.born: dict[Node, list[Origin]] = {}
        self.sites = {
            node: i for block in graph.main.nested() for i, (_, node) in enumerate(block.sites())
        }

    def run(self) -> None:
        main = self.graph.main
        self._walk(main)
        for node in main.results:
            self._condemn(node)
        # Outside of a prediction, what is beyond the format has really become inf.
        results = [(self._measure(node), node.predicted) for node in main.results]
        self.ledger.check_results([x if kept else x._replace(over=0) for x, kept in results])
        for name in sorted(self.graph.unseen):
            self.ledger.note(f"What happens inside {name} is seen only by its results.")
        for note in _internals.missing_details():
            self.ledger.note(note)

    def _condemn(self, node: Node) -> None:
        taint = self.taints.get(node)
        if taint is not None:
            taint.condemn(self._measure(node))

    def _read(self, probe: Probe, survey: list[int] | None = None) -> Measure:
        survey = self.tables[probe.block.number][probe.row] if survey is None else survey
        return probe.gauge.read(survey, probe.size)

    def _measure(self, node: Node, survey: list[int] | None = None) -> Measure:
        if node.probe is not None:
            return self._read(node.probe, survey)
        if node.literal is None or node.literal.dtype.name not in _BY_DTYPE or node.aval.shape:
            return Measure()
        return of_number(float(node.literal), self.graph.fits is not None)

    def _operation(
        self, step: Step, node: Node, rows: Sequence[list[int] | None] = ()
    ) -> Operation:
        """Of one step of a loop, given its `rows`. Else it has the extremes of all steps."""
        own, exact, *others = rows or [None] * (2 + len(step.inputs))
        indices = node.probe is None and ranks(step.name, step.family)
        return Operation(
            step.name,
            F.RANK if indices else step.family,
            [self._measure(each, survey) for each, survey in zip(step.inputs, others)],
            self._measure(node, own),
            _format_of(node),
            node.predicted,
            self._read(node.exact, exact) if node.exact else None,
        )

    def _walk(self, block: Block) -> None:
        if not self.logs[block.number].ran:
            return
        for step in block.steps:
            for node in step.inputs:
                if node.label and node not in self.born:
                    self._inherit(block, step, node)
            if step.flow:
                self._control_flow(step, step.flow)
                continue
            taints = [self.taints.get(node) for node in step.inputs]
            for node in step.outputs:
                op = self._operation(step, node)
                if node not in self.born:
                    self.ledger.operations += step.family is not F.MOVE
                    self.born[node] = list(self._origins(block, step, node, op, any(taints)))
                incoming = [*map(merge, zip(taints, self._constants(block, step, op)))]
                self.taints[node] = follow(op, incoming, self.born[node])

    def _origins(
        self, block: Block, step: Step, node: Node, op: Operation, tainted: bool
    ) -> Iterator[Origin]:
        if node.masked or node not in self.sites:
            return
        module, phase = _places.scope(step.path), "backward" if step.backward else "forward"
        self.ledger.widen(module, phase, op.fmt, op.result.absmin, op.result.absmax)
        moments = [((), op)]
        if block.loops:
            log, site = self.logs[block.number], self.sites[node]
            kept = dict(zip(map(tuple, log.when[site].tolist()), log.rows[site].tolist()))
            moments = [
                (clock, self._operation(step, node, kept[clock]))
                for clock in sorted(kept)
                if clock[0] != NEVER
            ]
        for clock, moment in moments:
            if moment.result.nan:  # The NaN of a softmax is born in one of its parts.
                moment = moment._replace(name=_places.site(step.path, phase).op)
            for finding in origins.find(moment):
                yield self._enter(block, step, moment, finding, clock, tainted)

    def _enter(
        self,
        block: Block,
        step: Step,
        op: Operation,
        finding: Finding,
        clock: Sequence[int] = (),
        tainted: bool = False,
    ) -> Origin:
        site = _places.site(step.path, "forward")
        recomputed = _places.is_under(_internals.RECOMPUTED, step.path)
        if step.backward and not (recomputed and (site, finding.kind) in self.ledger.origins):
            site = site._replace(phase="backward")
        clock = clock or [0] * len(block.loops)
        when = [n for loop, i in zip(block.loops, clock) for n in (loop.position, i)]
        origin = self.ledger.enter(site, op, finding, tainted, (*when, step.position))
        if block.loops and origin.when >= (*when, step.position):
            flow = block.loops[0].flow
            origin.when = (*when, step.position)
            origin.step = flow.length - 1 - clock[0] if flow and flow.reverse else clock[0]
        return origin

    def _inherit(self, block: Block, step: Step, node: Node) -> None:
        found = self._measure(node)
        op = Operation(step.name, F.OTHER, [], found, _format_of(node), node.predicted)
        findings = origins.inherited(found, op, node.label)
        self.born[node] = [self._enter(block, step, op, finding) for finding in findings]
        self.taints[node] = follow(op, [], self.born[node])

    def _constants(self, block: Block, step: Step, op: Operation) -> Iterator[Taint | None]:
        """JAX converts a Python number while it traces, so ``x * 1e5`` holds a float16 inf."""
        for node, found in zip(step.inputs, op.operands):
            scales = step.family in (F.MULTIPLY, F.DIVIDE) or step.name == "add"
            masks = step.name == "add" and found.negative_inf
            lost = node.literal is not None and found.inf and math.isinf(node.literal)
            if lost and scales and not masks and op.fmt.max < 1e30 and not op.result.nan:
                finding = Finding("overflow", "a constant is inf, or became inf", 1, 1.0)
                origin = self._enter(block, step, op, finding)
                yield Taint({origin: origin.size})
            else:
                yield None

    def _control_flow(self, step: Step, flow: Flow) -> None:
        body = step.blocks[-1]
        if step.name == "cond":
            self._condemn(step.inputs[0])
            ran = [branch for branch in step.blocks if self.logs[branch.number].ran]
            for branch in ran:
                self._walk(branch)
            for i, node in enumerate(step.outputs):
                self.taints[node] = merge([self.taints.get(branch.results[i]) for branch in ran])
            return
        starts, carried = step.inputs[flow.first :], flow.carried
        taints, before = [self.taints.get(node) for node in starts], None
        while before != (known := [each and (set(each.carried), each.hidden) for each in taints]):
            before = known
            for block in step.blocks:
                self.taints.update(zip(block.params, taints))
                self._walk(block)
            for i, node in enumerate(body.results[:carried]):
                taints[i] = merge([taints[i], self.taints.get(node)])
        if step.name == "while":
            self._condemn(step.blocks[0].results[0])
        ys = [self.taints.get(node) for node in body.results[carried:]]
        self.taints.update(zip(step.outputs, [*taints[:carried], *ys]))
