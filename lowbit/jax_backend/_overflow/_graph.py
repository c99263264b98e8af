"""A jaxpr as the watcher needs it: calls inlined, and a probe on each value worth measuring.

For ``(x * x).T`` in float16 there are three nodes and two steps. `x` has a probe. The product has
an exact one, which reads it in float32, before 300 * 300 has become inf. The transpose only
rearranges, so it shares that probe. A loop's body would be a block of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn

from lowbit.formats import _BY_DTYPE, Format
from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import Flow, flow_of
from lowbit.jax_backend._overflow import _places
from lowbit.jax_backend._walk import Path, Walk
from lowbit.overflow._watching import families
from lowbit.overflow._watching.families import ELEMENTWISE, SHRINKING, F, Family, Promoted
from lowbit.overflow._watching.measure import Gauge, gauge

# Their result has the values of their operand, so it needs no probe of its own.
_REARRANGING = {"reshape", "squeeze", "transpose", "rev", "broadcast_in_dim", "stop_gradient"}
_REARRANGING |= {"name", "sharding_constraint", "copy"}
_PARTS = {"complex64": "float32", "complex128": "float64"}
_UNSEEN = {"shard_map", "xla_pmap", "pallas_call", "custom_linear_solve"}


@dataclass(eq=False)
class Probe:
    """One survey, which is a row of its block's table."""

    gauge: Gauge
    size: int
    block: Block
    row: int


@dataclass(eq=False)
class Node:
    """A value."""

    aval: ShapedArray
    held: np.dtype[Any] | None  # Its dtype when the program runs. None if it is not an array.
    literal: np.ndarray[Any, Any] | None = None
    probe: Probe | None = None
    exact: Probe | None = None  # On the value before it was rounded. It may be `probe`.
    wide: bool = False  # In a prediction: it would stay in float32.
    weight: bool = False
    predicted: bool = False
    masked: bool = False  # It is made of integers, some of which may stem from a cast of inf.
    label: str = ""  # For an argument, its path.


@dataclass(eq=False)
class Step:
    path: Path
    position: int
    family: Family
    inputs: list[Node]
    flow: Flow | None
    outputs: list[Node] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    widened: bool = False  # It is computed in float32, to see the result before rounding.
    backward: bool = False

    @property
    def eqn(self) -> JaxprEqn:
        return self.path[-1]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def carried(self, block: Block) -> list[Node]:
        """The results of one of its blocks that the next turn of the loop reads."""
        return block.results[: self.flow.carried if self.flow else 0]


@dataclass(eq=False)
class Block:
    """Steps that run together: the program, a loop's body or condition, or a branch."""

    number: int
    loops: tuple[Step, ...]  # Those around it, outermost first.
    params: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)

    def sites(self) -> list[tuple[Step, Node]]:
        """The results at which trouble can begin."""
        computing = [step for step in self.steps if not step.blocks and step.family is not F.MOVE]
        return [
            (step, node)
            for step in computing
            for node in step.outputs
            if node.probe is not None and all(node.probe is not x.probe for x in step.inputs)
        ]

    def nested(self) -> Iterator[Block]:
        yield self
        for step in self.steps:
            for block in step.blocks:
                yield from block.nested()


class Graph(Walk[Node]):
    """With `lifted`, the jaxpr was traced in bfloat16 only to learn which values would be narrow.
    They are held in float32."""

    def __init__(
        self, closed: ClosedJaxpr, fits: Format | None, lifted: bool, labels: list[str]
    ) -> None:
        _internals.check_name_stacks()
        self.fits, self.lifted = fits, lifted
        self.constants: dict[Node, jax.Array] = {}
        self.unseen: set[str] = set()
        self._numbers, self._positions = itertools.count(), itertools.count()
        self.main = self._block = Block(next(self._numbers), ())  # `_block` is being filled.
        self.main.params = [self._measured(self.main, aval) for aval in closed.in_avals]
        for node, label in zip(self.main.params, labels):
            node.label = label
        self.main.results = self.run(closed, self.main.params)
        _mark_backward(self.main, {node: [False] for node in self.main.results})

    def _node(self, aval: Any, **fields: Any) -> Node:
        dtype = aval.dtype if isinstance(aval, ShapedArray) else None
        lifts = self.lifted and _name(dtype) == "bfloat16"
        return Node(aval, np.dtype("float32") if lifts else dtype, **fields)

    def _measured(
        self, block: Block, aval: AbstractValue, wide: bool = False, exact: bool = False
    ) -> Node:
        """With `exact`, the probe reads the value in float32, before it is rounded."""
        node = self._node(aval, wide=wide)
        dtype = _PARTS.get(_name(node.held), _name(node.held))
        if dtype in _BY_DTYPE:
            fmt = gauge(dtype, None if wide else self.fits).fmt
            node.predicted = fmt != _BY_DTYPE[dtype]
            node.probe = _probe(block, node, "float32" if exact else dtype, fmt)
            node.exact = node.probe if exact or node.predicted else None
        return node

    def constant(self, value: jax.Array, aval: AbstractValue) -> Node:
        node = self._measured(self.main, aval)
        node.weight, node.label, self.constants[node] = True, "a constant", value
        return node

    def literal(self, value: complex, aval: AbstractValue) -> Node:
        node = self._node(aval)
        node.literal = np.asarray(value, node.aval.dtype)
        return node

    def equation(self, path: Path, operands: list[Node]) -> list[Node]:
        if self.lifted and _internals.is_debugging(path[-1]):
            return []  # The function itself runs too, and prints.
        family = families.family_of(path[-1].primitive.name)
        if family is F.SELECT and _internals.NAN_TO_NUM in map(_internals.function_name, path):
            family = F.REPLACE
        step = Step(path, next(self._positions), family, operands, flow_of(path[-1]))
        step.backward = _places.is_under(_internals.TRANSPOSE, path)
        self._block.steps.append(step)
        if step.flow:
            self._control_flow(self._block, step, step.flow)
        else:
            self._operation(self._block, step)
        return step.outputs

    def _operation(self, block: Block, step: Step) -> None:
        family, avals = step.family, [var.aval for var in step.eqn.outvars]
        self.unseen |= _UNSEEN & {step.name}
        floats = [node for node in step.inputs if _name(node.held) in _BY_DTYPE]
        narrow = [_BY_DTYPE[_name(node.aval.dtype)].bits <= 16 for node in floats]
        promoted = [Promoted(node.wide, not node.aval.shape, node.weight) for node in floats]
        wide = (bool(floats) and all(narrow)) or families.stays_wide(family, promoted)
        simple = family is not F.OTHER and not _internals.jaxprs_in(step.eqn)
        rounds = simple and (family in SHRINKING or family in (F.SUM, F.INVERT))
        for aval in avals:
            declared = _name(getattr(aval, "dtype", None))
            stays = self.fits is not None and wide and declared in ("float32", "float64")
            source = step.inputs[0] if step.inputs else None
            if source is not None and _keeps_values(step, source, self._node(aval)):
                node = self._node(aval, probe=source.probe, wide=stays, weight=source.weight)
                node.predicted = source.predicted
            else:
                exact = rounds and declared == "float16"
                node = self._measured(block, aval, stays, exact)
                step.widened |= exact
                if family is F.CAST and node.probe and _BY_DTYPE[node.probe.gauge.dtype].bits <= 8:
                    node.exact = _probe(block, node, "float32", node.probe.gauge.fmt)
            if declared.startswith(("int", "uint", "bool")) and family in ELEMENTWISE:
                cast = family is F.CAST and bool(floats) and declared != "bool"
                node.masked = cast or any(each.masked for each in step.inputs)
                node.probe = _probe(block, node, "float32", None) if node.masked else None
            step.outputs.append(node)
        step.widened |= simple and self.lifted

    def _control_flow(self, block: Block, step: Step, flow: Flow) -> None:
        loops = block.loops if flow.name == "cond" else (*block.loops, step)
        for jaxpr, start, stop in flow.bodies:
            inner = self._block = Block(next(self._numbers), loops)
            for aval, like in zip(jaxpr.in_avals[stop - start :], step.inputs[flow.first :]):
                inner.params.append(self._measured(inner, aval, like.wide))
            inner.results = self.run(jaxpr, [*step.inputs[start:stop], *inner.params], step.path)
            step.blocks.append(inner)
        self._block = block
        for var, result in zip(step.eqn.outvars, inner.results):
            step.outputs.append(self._measured(block, var.aval, result.wide))


def _keeps_values(step: Step, source: Node, result: Node) -> bool:
    if source.probe is None or source.masked or result.held is None or 0 in result.aval.shape:
        return False
    before, after = _name(source.aval.dtype), _name(result.aval.dtype)
    widens = after == before or (after == "float32" and before != "float64")
    return step.name in _REARRANGING or (step.family is F.CAST and widens and before in _BY_DTYPE)


def _name(dtype: object) -> str:
    return getattr(dtype, "name", "")


def _probe(block: Block, node: Node, dtype: str, fmt: Format | None) -> Probe:
    size = math.prod(node.aval.shape) * (2 if _name(node.held) in _PARTS else 1)
    block.probes.append(Probe(gauge(dtype, fmt), size, block, len(block.probes)))
    return block.probes[-1]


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
