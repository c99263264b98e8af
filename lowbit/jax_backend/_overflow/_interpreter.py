"""Runs a graph under `jax.jit`, and surveys what each step gives. There are no callbacks."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._equations import operand_counts
from lowbit.jax_backend._overflow import _logs
from lowbit.jax_backend._overflow._graph import Block, Graph, Node, Probe, Step
from lowbit.jax_backend._overflow._logs import Logs
from lowbit.overflow._ops import survey
from lowbit.overflow._watching.families import F, undefined

_DTYPES = ("new_dtype", "preferred_element_type")
_HALF_PRODUCTS = lax.DotAlgorithmPreset.F16_F16_F32  # XLA does not have it on a CPU.


def run(graph: Graph, constants: Sequence[Any], args: Sequence[Any]) -> tuple[list[Any], Logs]:
    frame = _Frame({}, {}, {}, ())
    frame.bind(list(graph.constants), constants)
    return frame.run(graph.main, args)


def _as(x: Any, dtype: Any) -> Any:
    return x if dtype is None or x.dtype == dtype else lax.convert_element_type(x, dtype)


class _Frame:
    def __init__(self, values: Any, words: Any, masks: Any, clock: tuple[Any, ...]) -> None:
        self.values: dict[Node, Any] = values
        self.words: dict[Probe, Any] = words
        self.masks: dict[Node, Any] = masks
        self.clock = clock

    def inside(self, *iteration: Any) -> _Frame:
        return _Frame({**self.values}, {**self.words}, {**self.masks}, self.clock + iteration)

    def read(self, node: Node) -> Any:
        return self.values[node] if node.literal is None else node.literal.astype(node.held)

    def survey(self, probe: Probe | None, x: Any) -> None:
        if probe is not None and probe not in self.words:
            parts = jnp.stack([x.real, x.imag]) if x.dtype.kind == "c" else x
            self.words[probe] = survey(ARRAYS, _as(parts, probe.gauge.dtype), probe.gauge.edges)

    def bind(self, nodes: Sequence[Node], values: Sequence[Any]) -> None:
        for node, value in zip(nodes, values):
            if node.probe is not None and not node.masked:
                self.survey(node.probe, value)
            self.values[node] = value if node.held is None else _as(jnp.asarray(value), node.held)

    def run(self, block: Block, args: Sequence[Any]) -> tuple[list[Any], Logs]:
        self.bind(block.params, args)
        logs: Logs = {}
        for step in block.steps:
            operands = [self.read(node) for node in step.inputs]
            if step.blocks:
                outputs, inner = getattr(self, f"_{step.name}")(step, operands)
                logs.update(inner)
            else:
                outputs = self._operation(step, operands)
            self.bind(step.outputs, outputs)
        logs[block.number] = _logs.record(block, self.words, self.clock)
        return [self.read(node) for node in block.results], logs

    def _operation(self, step: Step, operands: list[Any]) -> list[Any]:
        primitive, params = step.eqn.primitive, dict(step.eqn.params)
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
        prepared = primitive.get_bind_params(params)
        functions, params = prepared if isinstance(prepared, tuple) else ((), prepared)
        with step.eqn.ctx.manager:
            result = primitive.bind(*functions, *operands, **params)
        outputs = list(result) if primitive.multiple_results else [result]
        for node in step.outputs:
            if node.exact not in (None, node.probe):
                self.survey(node.exact, operands[0])
            if node.masked:
                self._mask(step, node, operands)
        return outputs

    def _mask(self, step: Step, node: Node, operands: list[Any]) -> None:
        masks = [self.masks.get(each) for each in step.inputs]
        if not any(each.masked for each in step.inputs):
            masks = [~jnp.isfinite(operands[0])]
        family = step.family if operands[0].dtype == bool else F.POINTWISE
        if family is F.SELECT:  # The false case comes first.
            masks = [masks[0], *masks[:0:-1]]
        mask = jnp.broadcast_to(undefined(jnp, family, operands, masks), node.aval.shape)
        self.masks[node] = mask
        self.survey(node.probe, jnp.where(mask, np.float32("nan"), np.float32(1)))

    def _cond(self, step: Step, operands: list[Any]) -> tuple[list[Any], Logs]:
        idle = {key: log for block in step.blocks for key, log in _logs.empty(block).items()}

        def branch(block: Block) -> tuple[list[Any], Logs]:
            results, logs = self.inside().run(block, ())
            return results, {**idle, **logs}

        return lax.switch(operands[0], [functools.partial(branch, each) for each in step.blocks])

    def _scan(self, step: Step, operands: list[Any]) -> tuple[list[Any], Logs]:
        params, (body,) = step.eqn.params, step.blocks
        constant, count = operand_counts(params)
        changing = operands[constant:]

        def once(state: Any, xs: Any) -> Any:
            iteration, carry, logs = state
            results, latest = self.inside(iteration).run(body, [*carry, *xs])
            return (iteration + 1, results[:count], _logs.merge(logs, latest)), results[count:]

        start = (np.int32(0), changing[:count], _logs.empty(body))
        (_, carry, logs), ys = lax.scan(
            once, start, changing[count:], params["length"], params["reverse"]
        )
        return [*carry, *ys], logs

    def _while(self, step: Step, operands: list[Any]) -> tuple[list[Any], Logs]:
        condition, body = step.blocks

        def tested(iteration: Any, carry: list[Any], logs: Logs) -> Any:
            (going,), latest = self.inside(iteration).run(condition, carry)
            return going, iteration, carry, _logs.merge(logs, latest)

        def once(state: Any) -> Any:
            going, iteration, carry, logs = state
            results, latest = self.inside(iteration).run(body, carry)
            if going.ndim:  # Under vmap, the examples that are done keep their values.
                axes = tuple(range(going.ndim))
                results = [
                    lax.select(lax.broadcast_in_dim(going, old.shape, axes), new, old)
                    for new, old in zip(results, carry)
                ]
            return tested(iteration + 1, results, _logs.merge(logs, latest))

        carry = operands[len(operands) - len(body.params) :]
        start = tested(np.int32(0), carry, {**_logs.empty(condition), **_logs.empty(body)})
        _, _, carry, logs = lax.while_loop(lambda state: state[0].any(), once, start)
        return carry, logs
