"""Runs a graph under `jax.jit`, and surveys what each step gives. There are no callbacks.

For ``x * x`` in float16 it multiplies in float32, surveys that product, and only then rounds it.
The surveys leave the program as arrays beside its results: see `_logs`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from lowbit._typing import Array
from lowbit.jax_backend import _internals, _walk
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._internals import Flow
from lowbit.jax_backend._overflow import _logs
from lowbit.jax_backend._overflow._graph import Block, Graph, Node, Probe, Step
from lowbit.jax_backend._overflow._logs import Logs
from lowbit.overflow._ops import survey
from lowbit.overflow._watching.families import F, undefined

Ran = tuple[list[jax.Array], Logs]

_DTYPES = ("new_dtype", "preferred_element_type")
_HALF_PRODUCTS = lax.DotAlgorithmPreset.F16_F16_F32  # XLA does not have it on a CPU.


def run(graph: Graph, constants: Sequence[jax.Array], args: Sequence[jax.Array]) -> Ran:
    frame = _Frame({}, {}, {}, ())
    frame.bind(list(graph.constants), constants)
    return frame.run(graph.main, args)


def _as(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)


@dataclass
class _Frame:
    values: dict[Node, jax.Array]
    surveys: dict[Probe, Array]
    masks: dict[Node, jax.Array]
    clock: tuple[jax.Array, ...]  # The iteration of each loop around it.

    def inside(self, *iteration: jax.Array) -> _Frame:
        return _Frame({**self.values}, {**self.surveys}, {**self.masks}, self.clock + iteration)

    def read(self, node: Node) -> Any:
        return self.values[node] if node.literal is None else node.literal.astype(node.held)

    def survey(self, probe: Probe | None, x: jax.Array) -> None:
        if probe is not None and probe not in self.surveys:
            parts = jnp.stack([x.real, x.imag]) if x.dtype.kind == "c" else x
            self.surveys[probe] = survey(ARRAYS, _as(parts, probe.gauge.dtype), probe.gauge.edges)

    def bind(self, nodes: Sequence[Node], values: Sequence[jax.Array]) -> None:
        for node, value in zip(nodes, values):
            if not node.masked:
                self.survey(node.probe, value)
            self.values[node] = value if node.held is None else _as(jnp.asarray(value), node.held)

    def run(self, block: Block, args: Sequence[jax.Array]) -> Ran:
        self.bind(block.params, args)
        logs: Logs = {}
        for step in block.steps:
            operands = [self.read(node) for node in step.inputs]
            if step.flow:
                outputs, inner = self._control_flow(step.flow, step.blocks, operands)
                logs.update(inner)
            else:
                outputs = self._operation(step, operands)
            self.bind(step.outputs, outputs)
        logs[block.number] = _logs.record(block, self.surveys, self.clock)
        return [self.read(node) for node in block.results], logs

    def _control_flow(self, flow: Flow, blocks: list[Block], operands: list[jax.Array]) -> Ran:
        idle = {key: log for block in blocks for key, log in _logs.empty(block).items()}

        def branch(number: int, args: list[jax.Array], _: Logs) -> Ran:
            results, logs = self.inside().run(blocks[number], args)
            return results, {**idle, **logs}

        def turn(number: int, args: list[jax.Array], notes: Any) -> tuple[list[jax.Array], Any]:
            iteration, logs = notes
            results, latest = self.inside(iteration).run(blocks[number], args)
            iteration = iteration + 1 if blocks[number] is blocks[-1] else iteration  # The body.
            return results, (iteration, _logs.merge(logs, latest))

        if flow.name == "cond":
            return _walk.rebuild(flow, operands, branch, {})
        rolled = flow._replace(unroll=1)  # With its surveys, the body is long to compile.
        results, (_, logs) = _walk.rebuild(rolled, operands, turn, (np.int32(0), idle))
        return results, logs

    def _operation(self, step: Step, operands: list[jax.Array]) -> list[jax.Array]:
        params = dict(step.eqn.params)
        if not step.widened:
            operands = [
                x if node.held is None else _as(x, node.aval.dtype)
                for x, node in zip(operands, step.inputs)
            ]
        else:
            narrow = step.outputs[0].aval.dtype
            if step.outputs[0].exact is not None or step.outputs[0].held != narrow:
                params.update({key: np.dtype("float32") for key in _DTYPES if key in params})
            if step.outputs[0].exact is not None and step.family is not F.CONTRACT:
                operands = [_as(x, "float32") if x.dtype == "float16" else x for x in operands]
        if params.get("precision") is _HALF_PRODUCTS and jax.default_backend() == "cpu":
            params["precision"] = None  # As JAX's attention does, but only where it isn't traced.
        outputs = _internals.bind(step.eqn, operands, params)
        for node in step.outputs:
            if node.exact not in (None, node.probe):
                self.survey(node.exact, operands[0])
            if node.masked:
                self._mask(step, node, operands)
        return outputs

    def _mask(self, step: Step, node: Node, operands: list[jax.Array]) -> None:
        masks = [self.masks.get(each) for each in step.inputs]
        if not any(each.masked for each in step.inputs):
            masks = [~jnp.isfinite(operands[0])]
        family = step.family if operands[0].dtype == bool else F.POINTWISE
        if family is F.SELECT:  # The false case comes first.
            masks = [masks[0], *masks[:0:-1]]
        mask = jnp.broadcast_to(undefined(jnp, family, operands, masks), node.aval.shape)
        self.masks[node] = mask
        self.survey(node.probe, jnp.where(mask, np.float32("nan"), np.float32(1)))
