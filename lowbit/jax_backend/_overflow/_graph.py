"""A jaxpr as the watcher needs it: calls inlined, and a probe on each value worth measuring.

For ``(x * x).T`` in float16 there are three nodes and two steps. `x` has a probe. The product has
an exact one, which reads it in float32, before 300 * 300 has become inf. The transpose only
rearranges, so it shares that probe. A loop's body would be a block of its own.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import ClosedJaxpr

from lowbit._op import Loss
from lowbit.formats import _BY_DTYPE, Format
from lowbit.jax_backend import _internals, _register
from lowbit.jax_backend._internals import Flow, flow_of
from lowbit.jax_backend._overflow import _places
from lowbit.jax_backend._overflow._nodes import PARTS, Block, Clamp, Node, Probe, Step, name_of
from lowbit.jax_backend._overflow._rounding import Rounding
from lowbit.jax_backend._walk import Path, Walk
from lowbit.overflow._watching import families, origins
from lowbit.overflow._watching.families import ELEMENTWISE, SHRINKING, F
from lowbit.overflow._watching.ledger import Doubt, Site
from lowbit.overflow._watching.measure import gauge

# Their result has the values of their operand, so it needs no probe of its own.
_REARRANGING = {"reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "stop_gradient"}
_REARRANGING |= {"name", "sharding_constraint", "copy", "pvary", "reshard"}
# They hand on some of their operands' values, and compute none.
_OF_EQUINOX = {"select_if_vmap", "maybe_set", "nonbatchable", "nondifferentiable_backward"}


class Input(NamedTuple):
    aval: ShapedArray  # As it is given. The jaxpr may take it in a narrower dtype, or not at all.
    label: str


class Options(NamedTuple):
    measured: bool = True  # Without probes, it is only run.
    again: bool = False  # The program has run already, so what only prints or logs is left out.
    whole_draws: bool = False  # A random draw is one step.
    rounding: Rounding | None = None


class Graph(Walk[Node]):
    def __init__(
        self,
        closed: ClosedJaxpr,
        inputs: Sequence[Input],
        names: Mapping[int, str],
        options: Options,
    ) -> None:
        """`names` has those of constants, by `id`."""
        _internals.check_name_stacks()
        self.options, self._names = options, names
        self.constants: dict[Node, jax.Array] = {}
        # What a report on it has to say, whatever the values.
        self.fits: Format | None = None
        self.notes: list[str] = []
        self.doubts: list[Doubt] = []
        self.refused_eps: Site | None = None  # Where the real narrow run raises.
        self._numbers, self._positions = itertools.count(), itertools.count()
        self.main = self._block = Block(next(self._numbers), ())  # `_block` is being filled.
        taken = [self._given(aval, *each) for aval, each in zip(closed.in_avals, inputs)]
        self.main.params = taken + [self._node(each.aval) for each in inputs[len(taken) :]]
        self.main.results = self.run(closed, taken)
        _mark_backward(self.main, {node: [False] for node in self.main.results})

    def steps(self) -> Iterator[Step]:
        return (step for block in self.main.nested() for step in block.steps)

    def _format_for(self, aval: Any) -> Format | None:
        """The one that its dtype stands in for."""
        rounding, dtype = self.options.rounding, name_of(getattr(aval, "dtype", None))
        return rounding.fmt if rounding and dtype in rounding.stand_ins else None

    def _node(self, aval: Any) -> Node:
        held = aval.dtype if isinstance(aval, ShapedArray) else None
        if held is not None and self._format_for(aval) and held.itemsize < 4:
            held = np.dtype("float32")
        return Node(aval, held, self._block)

    def _probe(self, size: int, dtype: str, fmt: Format | None) -> Probe | None:
        if not self.options.measured:
            return None
        probes = self._block.probes
        probes.append(Probe(gauge(dtype, fmt), size))
        return probes[-1]

    def _measured(self, aval: AbstractValue, exact: bool = False) -> Node:
        """With `exact`, the probe reads the value in float32, before it is rounded."""
        node = self._node(aval)
        if node.is_float:
            dtype = PARTS.get(name_of(node.held), name_of(node.held))
            size = node.size * (2 if name_of(node.held) in PARTS else 1)
            fmt = self._format_for(aval) or _BY_DTYPE[dtype]
            node.probe = self._probe(size, "float32" if exact else dtype, fmt)
            node.exact = node.probe if exact else None
        return node

    def _given(self, aval: Any, given: Any, label: str) -> Node:
        outer, self._block = self._block, self.main
        before, after = (name_of(getattr(x, "dtype", None)) for x in (given, aval))
        narrows = before == "float32" and after in ("float16", "bfloat16")
        node = self._measured(aval, exact=narrows and not self._format_for(aval))
        node.label, node.rounded = label, self._format_for(aval) is not None
        node.converted = node.rounded or (node.is_float and aval.dtype != given.dtype)
        if node.converted and node.probe and not node.exact:
            dtype = node.held if node.rounded else given.dtype
            node.exact = self._probe(node.size, name_of(dtype), node.probe.gauge.fmt)
        self._block = outer
        return node

    def constant(self, value: jax.Array, aval: AbstractValue) -> Node:
        node = self._given(aval, aval, self._names.get(id(value), "a constant"))
        self.constants[node] = value
        return node

    def literal(self, value: complex, aval: AbstractValue) -> Node:
        node = self._node(aval)
        node.literal = np.asarray(value, node.aval.dtype)
        if self.options.rounding and self._format_for(aval):
            node.literal = self.options.rounding.number(node.literal)
        return node

    def call(self, path: Path, operands: list[Node]) -> Sequence[Node]:
        if self.options.whole_draws and _internals.is_draw(path[-1]):
            return self.equation(path, operands)
        return super().call(path, operands)

    def equation(self, path: Path, operands: list[Node]) -> list[Node]:
        eqn, name = path[-1], path[-1].primitive.name
        if self.options.again and not eqn.outvars and all(x.held is not None for x in operands):
            return []
        if name == "custom_linear_solve":
            solve, constants, sides = _internals.solver(eqn.params)
            return self.run(solve, operands[constants] + operands[sides], path)
        family = F.MOVE if name in _OF_EQUINOX else families.family_of(name.removeprefix("lowbit_"))
        if family is F.SELECT and _internals.NAN_TO_NUM in map(_internals.function_name, path):
            family = F.REPLACE
        step = Step(path, next(self._positions), family, operands, flow_of(eqn))
        step.backward = _places.is_under(_internals.TRANSPOSE, path)
        self._block.steps.append(step)
        for node in operands:
            node.readers.append(step)
        if step.flow:
            self._control_flow(step, step.flow)
        elif name == "shard_map":
            self._shard_map(step)
        else:
            self._operation(step)
        for node in step.outputs:
            node.maker = step
        return step.outputs

    def _operation(self, step: Step) -> None:
        family, declared = step.family, _register.declaration(step.eqn, step.inputs)
        step.loss = declared and declared[0].loss(declared[1].plan)
        if step.loss:
            self._own_rounding(step, step.loss)
            return
        if step.name == "pure_callback" and self.options.again:
            step.raised = self._probe(1, "float32", None)
        simple = family is not F.OTHER and not (declared or _internals.jaxprs_in(step.eqn))
        rounds = simple and (family in SHRINKING or family in (F.SUM, F.INVERT))
        step.outputs = [self._result(step, var.aval, rounds) for var in step.eqn.outvars]
        exact = any(node.exact is not None and node.exact is node.probe for node in step.outputs)
        step.widened = exact or (simple and self.options.rounding is not None)
        if family is F.CAST and not step.outputs[0].same and step.outputs[0].probe:
            self._cast(step, step.outputs[0], step.outputs[0].probe)

    def _result(self, step: Step, aval: Any, rounds: bool) -> Node:
        node, declared = self._node(aval), name_of(getattr(aval, "dtype", None))
        if step.inputs and _keeps_values(step, step.inputs[0], node):
            node.same, node.probe = True, step.inputs[0].probe
            return node
        fmt = self._format_for(aval)
        node = self._measured(aval, rounds and declared == "float16" and fmt is None)
        node.rounded = fmt is not None and step.family is not F.MOVE
        if node.rounded:
            node.exact = self._probe(node.size, name_of(node.held), fmt)
        if declared.startswith(("int", "uint", "bool")) and step.family in ELEMENTWISE:
            cast = step.family is F.CAST and step.inputs[0].is_float and declared != "bool"
            if cast or any(each.masked for each in step.inputs):
                node.probe = self._probe(node.size, "float32", None)
                node.masked = node.probe is not None
        return node

    def _cast(self, step: Step, node: Node, probe: Probe) -> None:
        if _BY_DTYPE[probe.gauge.dtype].bits <= 8:
            node.exact = self._probe(node.size, "float32", probe.gauge.fmt)
        self._find_clamp(step, probe.gauge.fmt)

    def _own_rounding(self, step: Step, loss: Loss) -> None:
        """The first result's probe reads the floats that are left, though that may hold codes."""
        step.outputs = [self._node(var.aval) for var in step.eqn.outvars]
        given, node = step.inputs[0], step.outputs[0]
        node.rounded = self._format_for(node.aval) is not None
        dtype = "float64" if name_of(given.held) == "float64" else "float32"
        node.probe = self._probe(given.size, dtype, None)
        node.exact = None if loss.scaled else self._probe(given.size, dtype, loss.fmt)
        if not loss.scaled:
            self._find_clamp(step, loss.fmt)

    def _find_clamp(self, cast: Step, fmt: Format) -> None:
        node, clamp = cast.inputs[0], None
        while node.maker and (node.same or node.maker.family is F.CLAMP):
            clamp = clamp if node.same else node.maker
            node = max(node.maker.inputs, key=lambda x: (not _is_spread(x), x.size))
        if clamp and node.probe and not node.masked and fmt in origins.ending_near(fmt.max):
            probe = self._probe(node.size, "float32", fmt)
            cast.clamp = Clamp(clamp, node, probe) if probe else None

    def _control_flow(self, step: Step, flow: Flow) -> None:
        outer = self._block
        repeats = (*outer.repeats, step) if step.is_loop else outer.repeats
        for jaxpr, start, stop in flow.bodies:
            inner = self._block = Block(next(self._numbers), repeats)
            inner.params = [self._measured(aval) for aval in jaxpr.in_avals[stop - start :]]
            inner.results = self.run(jaxpr, [*step.inputs[start:stop], *inner.params], step.path)
            step.blocks.append(inner)
        self._block = outer
        step.outputs = [self._measured(var.aval) for var in step.eqn.outvars]

    def _shard_map(self, step: Step) -> None:
        outer, jaxpr = self._block, _internals.shard_map_of(step.eqn.params)[0]
        inner = self._block = Block(next(self._numbers), (*outer.repeats, step))
        inner.params = [self._measured(var.aval) for var in jaxpr.invars]
        inner.results = self.run(jaxpr, inner.params, step.path)
        step.blocks, self._block = [inner], outer
        step.outputs = [self._measured(var.aval) for var in step.eqn.outvars]


def _keeps_values(step: Step, source: Node, result: Node) -> bool:
    if source.literal is not None or not (source.is_float and result.is_float and result.size):
        return False
    before, after = name_of(source.aval.dtype), name_of(result.aval.dtype)
    widens = after == before or (after == "float32" and before != "float64")
    return step.name in _REARRANGING or (step.family is F.CAST and widens and before in _BY_DTYPE)


def _is_spread(node: Node) -> bool:
    return not node.aval.shape or (node.maker is not None and node.maker.name == "broadcast_in_dim")


def _mark_backward(block: Block, uses: dict[Node, list[bool]]) -> None:
    """JAX computes the slopes of a gradient, such as 0.5 / sqrt(x), during the forward pass. They
    are the steps that only the backward pass uses. `uses` says of each use whether it is there."""
    for step in reversed(block.steps):
        for inner in step.blocks:
            for result, output in zip(inner.results, step.outputs):
                uses.setdefault(result, []).extend(uses.get(output, []))
            for result in step.carried(inner):
                uses.setdefault(result, []).append(step.backward)
            _mark_backward(inner, uses)
        found = [use for node in step.outputs for use in uses.get(node, [])]
        if found and all(found) and not step.blocks:
            step.backward |= _places.is_under(_internals.JVP, step.path)
        for node in step.inputs:
            uses.setdefault(node, []).append(step.backward)
