"""A jaxpr as the watcher needs it: calls inlined, and a probe on each value worth measuring."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from lowbit.formats import _BY_DTYPE, Format
from lowbit.jax_backend._equations import CALLS, called, operand_counts
from lowbit.jax_backend._overflow import _places
from lowbit.overflow._watching.families import (
    ELEMENTWISE,
    SHRINKING,
    F,
    Family,
    Promoted,
    family_of,
    stays_wide,
)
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

    aval: Any
    held: Any  # The dtype that it has when the program runs.
    literal: Any = None
    probe: Probe | None = None
    exact: Probe | None = None  # On the value before it was rounded. It may be `probe`.
    wide: bool = False  # In a prediction: it would stay in float32.
    weight: bool = False
    predicted: bool = False
    masked: bool = False  # It is made of integers, some of which may stem from a cast of inf.
    label: str = ""  # For an argument, its path.


@dataclass(eq=False)
class Step:
    equations: tuple[Any, ...]  # Those of the calls around it, then its own.
    position: int
    family: Family
    inputs: list[Node]
    outputs: list[Node] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)
    widened: bool = False  # It is computed in float32, to see the result before rounding.
    backward: bool = False

    @property
    def eqn(self) -> Any:
        return self.equations[-1]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    def carried(self, block: Block) -> list[Node]:
        """The results of one of its blocks that the next turn of the loop reads."""
        if self.name == "scan":
            return block.results[: operand_counts(self.eqn.params)[1]]
        return [] if self.name == "cond" else block.results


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


class Graph:
    """With `lifted`, the jaxpr was traced in bfloat16 only to learn which values would be narrow.
    They are held in float32."""

    def __init__(self, closed: Any, fits: Format | None, lifted: bool, labels: list[str]) -> None:
        self.fits, self.lifted = fits, lifted
        self.constants: dict[Node, Any] = {}
        self.unseen: set[str] = set()
        self._numbers, self._positions = itertools.count(), itertools.count()
        self.main = Block(next(self._numbers), ())
        self.main.params = [self._measured(self.main, var.aval) for var in closed.jaxpr.invars]
        for node, label in zip(self.main.params, labels):
            node.label = label
        self.main.results = self._inline(self.main, closed, self.main.params, ())
        _mark_backward(self.main, {node: [False] for node in self.main.results})

    def _node(self, aval: Any, **fields: Any) -> Node:
        dtype = getattr(aval, "dtype", None) if hasattr(aval, "to_tangent_aval") else None
        if "Ref" in type(aval).__name__:
            dtype = None
        lifts = self.lifted and _name(dtype) == "bfloat16"
        return Node(aval, np.dtype("float32") if lifts else dtype, **fields)

    def _measured(self, block: Block, aval: Any, wide: bool = False, exact: bool = False) -> Node:
        """With `exact`, the probe reads the value in float32, before it is rounded."""
        node = self._node(aval, wide=wide)
        dtype = _PARTS.get(_name(node.held), _name(node.held))
        if dtype in _BY_DTYPE:
            fmt = gauge(dtype, None if wide else self.fits).fmt
            node.predicted = fmt != _BY_DTYPE[dtype]
            node.probe = _probe(block, node, "float32" if exact else dtype, fmt)
            node.exact = node.probe if exact or node.predicted else None
        return node

    def _inline(self, block: Block, program: Any, inputs: Sequence[Node], calls: Any) -> list[Node]:
        jaxpr = program.jaxpr if hasattr(program, "consts") else program
        nodes = dict(zip(jaxpr.invars, inputs))
        for var, value in zip(jaxpr.constvars, getattr(program, "consts", ())):
            node = nodes[var] = self._measured(self.main, var.aval)
            node.weight, node.label, self.constants[node] = True, "a constant", value

        def read(atom: Any) -> Node:
            if isinstance(atom, Literal):
                aval: Any = atom.aval
                return self._node(aval, literal=np.asarray(atom.val, aval.dtype))
            return nodes[atom]

        for eqn in jaxpr.eqns:
            operands, equations = [read(atom) for atom in eqn.invars], (*calls, eqn)
            if self.lifted and eqn.primitive.name.startswith("debug_"):
                continue  # The function itself runs too, and prints.
            if eqn.primitive.name in CALLS:
                outputs = self._inline(block, called(eqn), operands, equations)
            else:
                outputs = self._step(block, equations, operands).outputs
            nodes.update(zip(eqn.outvars, outputs))
        return [read(atom) for atom in jaxpr.outvars]

    def _step(self, block: Block, equations: Any, inputs: list[Node]) -> Step:
        name = equations[-1].primitive.name
        family = family_of(name)
        if family is F.SELECT and any(e.params.get("name") == "nan_to_num" for e in equations):
            family = F.REPLACE
        step = Step(equations, next(self._positions), family, inputs)
        step.backward = _places.is_transposed(equations)
        block.steps.append(step)
        if name in ("scan", "while", "cond"):
            self._control_flow(block, step)
        else:
            self._operation(block, step)
        return step

    def _operation(self, block: Block, step: Step) -> None:
        family, avals = step.family, [var.aval for var in step.eqn.outvars]
        if step.name in _UNSEEN:
            self.unseen.add(step.name)
        floats = [node for node in step.inputs if _name(node.held) in _BY_DTYPE]
        narrow = [_BY_DTYPE[_name(node.aval.dtype)].bits <= 16 for node in floats]
        promoted = [Promoted(node.wide, not node.aval.shape, node.weight) for node in floats]
        wide = (bool(floats) and all(narrow)) or stays_wide(family, promoted)
        simple = family is not F.OTHER and not _holds_a_program(step.eqn.params)
        rounds = simple and (family in SHRINKING or family in (F.SUM, F.INVERT))
        for aval in avals:
            declared = _name(getattr(aval, "dtype", None))
            stays = self.fits is not None and wide and declared in ("float32", "float64")
            source = step.inputs[0] if step.inputs else None
            if source is not None and self._keeps_values(step, source, declared):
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

    def _keeps_values(self, step: Step, source: Node, declared: str) -> bool:
        if source.probe is None or source.masked or not math.prod(step.eqn.outvars[0].aval.shape):
            return False
        before = _name(source.aval.dtype)
        widens = declared == before or (declared == "float32" and before != "float64")
        return step.name in _REARRANGING or (
            step.family is F.CAST and widens and before in _BY_DTYPE
        )

    def _control_flow(self, block: Block, step: Step) -> None:
        params, inputs = step.eqn.params, step.inputs
        loops = block.loops if step.name == "cond" else (*block.loops, step)

        def add(closed: Any, outer: Sequence[Node]) -> Block:
            """The jaxpr's first arguments are `outer`. The others change from step to step."""
            inner = Block(next(self._numbers), loops)
            fresh = closed.jaxpr.invars[len(outer) :]
            for var, like in zip(fresh, inputs[len(inputs) - len(fresh) :]):
                inner.params.append(self._measured(inner, var.aval, like.wide))
            inner.results = self._inline(inner, closed, [*outer, *inner.params], step.equations)
            step.blocks.append(inner)
            return inner

        if step.name == "cond":
            for branch in params["branches"]:
                body = add(branch, inputs[1:])
        elif step.name == "scan":
            body = add(params["jaxpr"], inputs[: operand_counts(params)[0]])
        else:
            split = params["cond_nconsts"]
            add(params["cond_jaxpr"], inputs[:split])
            body = add(params["body_jaxpr"], inputs[split : split + params["body_nconsts"]])
        for var, result in zip(step.eqn.outvars, body.results):
            step.outputs.append(self._measured(block, var.aval, result.wide))


def _name(dtype: Any) -> str:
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
        if found and all(found) and not step.blocks and _places.is_differentiated(step.equations):
            step.backward = True
        for node in step.inputs:
            uses.setdefault(node, []).append(step.backward)


def _holds_a_program(params: dict[str, Any]) -> bool:
    return any(isinstance(leaf, (Jaxpr, ClosedJaxpr)) for leaf in jax.tree.leaves(params))
