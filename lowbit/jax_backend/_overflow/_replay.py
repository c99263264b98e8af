"""Fills a ledger from the logs of a run, by walking the graph again with the measurements.

For ``tanh(x * x)`` at 300 in float16, the product's survey has an inf that its operands lack, so
an origin is entered there, and taints the product. The survey of `tanh` has none, so the taint
ends, and the overflow is harmless.

A loop is walked until its taints stop changing. Its log has the turns at which trouble plainly
began. What is less plain, such as a sum over a mask, is judged afterwards, from the extremes of all
turns and with those taints.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from lowbit.formats import _BY_DTYPE, FP16, Format
from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import Flow
from lowbit.jax_backend._overflow import _idioms, _places
from lowbit.jax_backend._overflow._graph import Graph
from lowbit.jax_backend._overflow._logs import NEVER, Logs
from lowbit.jax_backend._overflow._nodes import Block, Clamp, Node, Probe, Step
from lowbit.overflow._watching import origins
from lowbit.overflow._watching.families import VANISHING, F, Operation, ranks
from lowbit.overflow._watching.flow import Taint, bundled, explains, follow, merge
from lowbit.overflow._watching.ledger import Ledger, Origin
from lowbit.overflow._watching.measure import Measure, of_number
from lowbit.overflow._watching.origins import Finding

_REPAIR = " (in Flax, give it dtype=jnp.float32)"
_OPAQUE = {"xla_pmap", "pallas_call", "pure_callback", "io_callback", "ffi_call", "call_exported"}
_OPAQUE |= {"custom_partitioning", "call_tf"}
_FINITE_TROUBLE = ("erf", "lowbit_dequantize")
_ACROSS_DEVICES = {"psum", "psum_invariant", "reduce_scatter"}


def ledger_of(graph: Graph, logs: Logs) -> Ledger:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(logs)):
        raise TypeError("a report has no values while it is traced: return it, and read it outside")
    logs, ledger = jax.device_get(logs), Ledger(graph.fits, _REPAIR)
    examples = np.shape(logs[graph.main.number].runs)  # Of a vmap or scan around it.
    for example in np.ndindex(examples):
        _Replay(graph, jax.tree.map(lambda x, i=example: np.asarray(x)[i], logs), ledger).run()
    if graph.refused_eps is not None:
        finding = Finding("underflow", origins.REFUSED_EPS, 1, 1.0, harmful=True)
        op, ledger.in_optimizer = Operation("update", F.ADD, [], Measure(), FP16), True
        ledger.enter(graph.refused_eps, op, finding, when=(sys.maxsize,))
    ledger.doubts.update(dict.fromkeys(graph.doubts))
    for note in (*graph.notes, *_internals.missing_details()):
        ledger.note(note)
    return ledger


def _format_of(node: Node) -> Format:
    return node.probe.gauge.fmt if node.probe else _BY_DTYPE["float32"]


class _Replay:
    def __init__(self, graph: Graph, logs: Logs, ledger: Ledger) -> None:
        self.graph, self.logs, self.ledger = graph, logs, ledger
        self.measures = {
            probe: probe.gauge.read(survey, probe.size)
            for block in graph.main.nested()
            for probe, survey in zip(block.probes, logs[block.number].table.tolist())
        }
        self.taints: dict[Node, Taint | None] = {}
        self.born: dict[Node, list[Origin]] = {}
        self.sites = {
            node: i for block in graph.main.nested() for i, (_, node) in enumerate(block.sites)
        }
        self._settled = True  # The taints of the loops around this place are known.
        self._reviewed: set[Node] = set()
        self._bundles: dict[Node, tuple[Taint, Taint]] = {}

    def run(self) -> None:
        main = self.graph.main
        self._walk(main)
        for node in main.results:
            if node.converted and node not in self.born and main.steps:
                self._inherit(main, main.steps[0], node)
            self._condemn(node)
        # What is beyond the format has really become inf.
        self.ledger.check_results([self._measure(node)._replace(over=0) for node in main.results])

    def _condemn(self, node: Node) -> None:
        taint = self.taints.get(node)
        if taint is not None:
            taint.condemn(self._measure(node))

    def _read(self, probe: Probe, survey: list[int] | None = None) -> Measure:
        return self.measures[probe] if survey is None else probe.gauge.read(survey, probe.size)

    def _measure(self, node: Node, survey: list[int] | None = None) -> Measure:
        if node.probe is not None:
            return self._read(node.probe, survey)
        if node.literal is None or not node.is_float or node.aval.shape:
            return Measure()
        return of_number(float(node.literal.real))

    def _operation(
        self, step: Step, node: Node, rows: Sequence[list[int] | None] = ()
    ) -> Operation:
        """Of one turn of a loop, given its `rows`. Else it has the extremes of all turns."""
        own, exact, *others = rows or [None] * (2 + len(step.inputs))
        indices = node.probe is None and ranks(step.name, step.family)
        op = Operation(
            step.name,
            F.RANK if indices else step.family,
            [self._measure(each, survey) for each, survey in zip(step.inputs, others)],
            self._measure(node, own),
            _format_of(node),
            exact=self._read(node.exact, exact) if node.exact else None,
        )
        if step.loss is None:
            return op
        name, fmt, _ = step.loss
        return op._replace(name=name, family=F.CAST, operands=op.operands[:1], fmt=fmt)

    def _walk(self, block: Block) -> None:
        if not self.logs[block.number].runs:
            return
        for step in block.steps:
            for node in step.inputs:
                if node.label and node not in self.born:
                    self._inherit(block, step, node)
            if step.flow:
                self._control_flow(step, step.flow)
            elif step.blocks:
                (inner,) = step.blocks
                self.taints.update(zip(inner.params, map(self.taints.get, step.inputs)))
                self._walk(inner)
                self.taints.update(zip(step.outputs, map(self.taints.get, inner.results)))
            else:
                for node in step.outputs[:1] if step.loss else step.outputs:
                    self._result(block, step, node)

    def _result(self, block: Block, step: Step, node: Node) -> None:
        taints = [self.taints.get(each) for each in step.inputs[: 1 if step.loss else None]]
        if node not in self.taints:
            self.taints[node] = None
            self._tally(step, node)
        if not any(taints) and self._is_clean(step, node):
            return
        op = self._operation(step, node)
        if node not in self.born:
            self.born[node] = list(self._origins(block, step, node, op, taints))
        if self._settled and node not in self._reviewed:
            self._reviewed.add(node)
            self.born[node] += self._review(block, step, node, op, taints)
        incoming = [*map(merge, zip(taints, self._constants(block, step, op)))]
        taint = follow(op, incoming, self.born[node])
        self.taints[node] = taint and self._bounded(node, taint)
        if step.loss and not node.is_float:  # Codes are not followed, so they count as a result.
            self._condemn(node)

    def _tally(self, step: Step, node: Node) -> None:
        self.ledger.operations += step.family is not F.MOVE
        self._doubt(step)
        if node in self.sites and not (node.masked or step.loss or step.family is F.MOVE):
            found = self._measure(node)
            self.ledger.widen(step.module, step.phase, _format_of(node), found.absmin, found.absmax)

    def _is_clean(self, step: Step, node: Node) -> bool:
        """Whether no trouble can begin here, as is so at nearly every step. The extremes of a
        loop's turns can't tell."""
        if node.block.repeats or step.loss or step.clamp or step.name in _FINITE_TROUBLE:
            return False
        found = [self._read(probe) for probe in (node.probe, node.exact) if probe]
        return node.same or not any(each.bad or each.zero for each in found)

    def _bounded(self, node: Node, taint: Taint) -> Taint | None:
        """Each value is bundled only once, or the taints of a loop would never stop changing."""
        if node not in self._bundles:
            bundle = bundled(taint)
            if bundle is not taint and node.block.depth:
                self._bundles[node] = taint, bundle
            return bundle
        old, bundle = self._bundles[node]
        carried = {x: size for x, size in taint.carried.items() if x not in old.carried}
        return merge([bundle, Taint(carried, taint.hidden - old.hidden, taint.lost - old.lost)])

    def _find(self, step: Step, op: Operation, tainted: bool = True) -> Iterator[Finding]:
        if step.loss:
            return origins.of_rounding(op, step.loss.scaled)
        if step.family is F.MOVE:  # A gather.
            return (each for each in origins.find(op) if each.kind == "nan")
        if op.result.nan:  # The NaN of a softmax is born in one of its parts.
            op = op._replace(name=step.site.op)
        return _idioms.reviewed(step, op, origins.find(op, tainted), self.ledger)

    def _origins(
        self, block: Block, step: Step, node: Node, op: Operation, taints: list[Taint | None]
    ) -> Iterator[Origin]:
        if node.masked or node not in self.sites:
            return
        tainted = any(taint and taint.carried for taint in taints)
        moments = [((), op)]
        if block.repeats:
            log, site = self.logs[block.number], self.sites[node]
            kept = dict(zip(map(tuple, log.when[site].tolist()), log.rows[site].tolist()))
            moments = [
                (clock, self._operation(step, node, kept[clock]))
                for clock in sorted(kept)
                if clock[0] != NEVER
            ]
        for clock, moment in moments:
            if step.name in _ACROSS_DEVICES and (tainted or self.ledger.any_harmful()):
                moment = moment._replace(operands=op.operands)  # It may be another device's inf.
            for finding in self._find(step, moment):
                yield self._enter(block, step, moment, finding, clock, tainted)

    def _review(
        self, block: Block, step: Step, node: Node, op: Operation, taints: list[Taint | None]
    ) -> Iterator[Origin]:
        """The origins that a loop's log does not mark, or that depend on the taints."""
        if step.clamp:
            yield from self._clamped(block, step.clamp, self._measure(step.inputs[0]), op)
        if node.masked or node not in self.sites:
            return
        for finding in _idioms.of_lost_factor(step, op):
            yield self._enter(block, step, op, finding)
        quiet = block.repeats and (step.loss or step.name in (*VANISHING, *_FINITE_TROUBLE))
        if not (quiet or op.result.inf):
            return
        known = {origin.kind for origin in self.born[node]}
        for finding in self._find(step, op, explains(taints) or self.ledger.any_harmful()):
            unmarked = quiet and (step.loss or finding.kind == "underflow")
            unmarked = unmarked or finding.detail in (origins.MASK_COUNTED, origins.CLIPPED_BLOCK)
            if finding.kind not in known and unmarked:
                yield self._enter(block, step, op, finding)

    def _clamped(
        self, block: Block, clamp: Clamp, result: Measure, cast: Operation
    ) -> Iterator[Origin]:
        if cast.fmt in origins.ending_near(result.absmax):
            given = self._read(clamp.probe)
            op = Operation(clamp.step.name, F.CLAMP, [], result, cast.fmt)
            for finding in origins.clamped(given, cast.fmt):
                yield self._enter(block, clamp.step, op, finding)

    def _doubt(self, step: Step) -> None:
        if step.name not in _OPAQUE:
            return
        formats = [_format_of(node) for node in (*step.inputs, *step.outputs) if node.probe]
        if step.raised and self._read(step.raised).nan:
            self.ledger.doubt(step.site, "it raises on the narrow values")
        elif any(fmt.bits < 32 for fmt in formats):
            self.ledger.doubt(step.site, "it is seen only by its results, and may hide an overflow")
        elif formats:
            self.ledger.note(f"What happens inside {step.name} is seen only by its results.")

    def _enter(
        self,
        block: Block,
        step: Step,
        op: Operation,
        finding: Finding,
        clock: Sequence[int] = (),
        tainted: bool = False,
    ) -> Origin:
        """Without a `clock`, the turn of a loop is not known."""
        site, ledger = step.site, self.ledger
        forward = site._replace(phase="forward")
        recomputed = step.backward and _places.is_under(_internals.RECOMPUTED, step.path)
        if recomputed and (forward, finding.kind) in ledger.origins:
            site = forward
        turns = list(zip(block.repeats, clock or [0] * len(block.repeats)))
        when = (*(n for loop, i in turns for n in (loop.position, i)), step.position)
        ledger.in_optimizer = _places.in_optimizer(step.path)
        origin = ledger.enter(site, op, finding, tainted, when)
        if origin.when >= when:
            flow, turn = next(((x.flow, i) for x, i in turns if x.flow), (None, 0))
            origin.when = when
            if flow is not None and (clock or finding.inherited):
                origin.step = flow.length - 1 - turn if flow.reverse else turn
        return origin

    def _inherit(self, block: Block, step: Step, node: Node) -> None:
        found = self._measure(node)
        op = Operation(step.name, F.OTHER, [], found, _format_of(node))
        given = self._read(node.exact) if node.exact else found
        reads = node in step.inputs
        scales = reads and origins.is_scale(step.name, step.inputs.index(node), node.aval.ndim)
        findings = list(origins.inherited(given, op, node.label, scales))
        if given.positive_inf > given.over and _idioms.is_weight(node):
            findings.append(origins.of_weight(given))
        self.born[node] = [self._enter(block, step, op, finding) for finding in findings]
        self.taints[node] = follow(op, [], self.born[node])

    def _constants(self, block: Block, step: Step, op: Operation) -> Iterator[Taint | None]:
        for node in step.inputs[: len(op.operands)]:
            finding = _idioms.of_infinite_literal(step, op, node)
            if finding is None:
                yield None
            else:
                origin = self._enter(block, step, op, finding, [0] * len(block.repeats))
                yield Taint({origin: origin.size})

    def _control_flow(self, step: Step, flow: Flow) -> None:
        if not step.is_loop:
            self._condemn(step.inputs[0])
            ran = [branch for branch in step.blocks if self.logs[branch.number].runs]
            for branch in ran:
                self._walk(branch)
            for i, node in enumerate(step.outputs):
                self.taints[node] = merge([self.taints.get(branch.results[i]) for branch in ran])
            return
        taints = [self.taints.get(node) for node in step.inputs[flow.first :]]
        settled, self._settled = self._settled, False
        self._settle(step, taints)
        if settled:
            self._settled = True
            self._settle(step, taints)
        if step.name == "while":
            self._condemn(step.blocks[0].results[0])
            if self.logs[step.blocks[0].number].cut:
                reason = "the narrow loop did not end in ten times the turns of the wide one"
                self.ledger.doubt(step.site, reason)
        ys = [self.taints.get(node) for node in step.blocks[-1].results[flow.carried :]]
        self.taints.update(zip(step.outputs, [*taints[: flow.carried], *ys]))

    def _settle(self, loop: Step, taints: list[Taint | None]) -> None:
        """Adds to the `taints` of its parameters all that any turn hands on."""
        before = None
        while before != (known := [each and list(map(frozenset, each)) for each in taints]):
            before = known
            for block in loop.blocks:
                self.taints.update(zip(block.params, taints))
                self._walk(block)
            for i, node in enumerate(loop.carried(loop.blocks[-1])):
                taints[i] = merge([taints[i], self.taints.get(node)])
