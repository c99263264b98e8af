"""Runs a graph under `jax.jit`, and surveys what each step gives. There are no callbacks.

For ``x * x`` in float16 it multiplies in float32, surveys that product, and only then rounds it.
The surveys leave the program as arrays beside its results: see `_logs`, and for `drift` `_samples`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from lowbit._typing import Array
from lowbit.jax_backend import _internals, _register, _walk
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._internals import Flow
from lowbit.jax_backend._overflow import _logs, _samples
from lowbit.jax_backend._overflow._graph import Graph, Options
from lowbit.jax_backend._overflow._logs import Logs
from lowbit.jax_backend._overflow._nodes import Block, Node, Probe, Step
from lowbit.jax_backend._overflow._rounding import as_dtype
from lowbit.jax_backend._overflow._samples import Samples
from lowbit.overflow._ops import survey
from lowbit.overflow._watching.families import F, undefined


class Notes(NamedTuple):
    logs: Logs
    samples: Samples


Ran = tuple[list[jax.Array], Notes]

_DTYPES = ("new_dtype", "preferred_element_type")
_HALF_PRODUCTS = lax.DotAlgorithmPreset.F16_F16_F32  # XLA does not have it on a CPU.
_NO_16_BIT_KERNEL = {"cholesky", "lu", "qr", "geqrf", "geqp3", "householder_product", "svd", "eigh"}
_NO_16_BIT_KERNEL |= {"triangular_solve", "tridiagonal_solve", "tridiagonal", "hessenberg", "schur"}


def run(
    graph: Graph, args: Sequence[jax.Array], sampling: bool = False, most_turns: object = None
) -> Ran:
    """A while loop is cut short after `most_turns`."""

    @jax.custom_jvp
    def surveyed(constants: list[jax.Array], args: list[jax.Array], most_turns: Any) -> Ran:
        frame = _Frame(graph.options, sampling, most_turns, {}, {}, {}, ())
        frame.bind(list(graph.constants), constants)
        return frame.run(graph.main, args)

    @surveyed.defjvp
    def _(*_: object) -> NoReturn:
        raise TypeError("watch must be outside of differentiation: use watch(jax.grad(fn))")

    return surveyed(list(graph.constants.values()), list(args), most_turns)


@dataclasses.dataclass
class _Frame:
    options: Options
    sampling: bool
    most_turns: jax.Array | None
    values: dict[Node, jax.Array]
    surveys: dict[Probe, Array]
    masks: dict[Node, jax.Array]
    clock: tuple[Any, ...]  # The iteration of each loop around it, and 0 for a shard_map.

    def inside(self, *iteration: object) -> _Frame:
        values, surveys, masks = {**self.values}, {**self.surveys}, {**self.masks}
        clock = self.clock + iteration
        return _Frame(self.options, self.sampling, self.most_turns, values, surveys, masks, clock)

    def read(self, node: Node) -> Any:
        return self.values[node] if node.literal is None else node.literal.astype(node.held)

    def survey(self, probe: Probe | None, x: jax.Array) -> None:
        if probe is not None and probe not in self.surveys:
            parts = jnp.stack([x.real, x.imag]) if x.dtype.kind == "c" else x
            floats = as_dtype(parts, probe.gauge.dtype)
            self.surveys[probe] = survey(ARRAYS, floats, probe.gauge.edges)

    def bind(self, nodes: Sequence[Node], values: Sequence[jax.Array]) -> None:
        for node, value in zip(nodes, values):
            self.values[node] = value if node.held is None else self._held(node, node.held, value)

    def _held(self, node: Node, dtype: np.dtype[Any], value: jax.Array) -> jax.Array:
        value, rounding = jnp.asarray(value), self.options.rounding if node.rounded else None
        if rounding:
            value = as_dtype(value, dtype)
            value = rounding.with_masks(value) if node.converted else value
        self.survey(node.exact, value)
        if rounding:
            value = rounding.array(value)
        if node.converted and (value.dtype, dtype) == (jnp.float32, jnp.bfloat16):
            value = lax.reduce_precision(value, 8, 7).astype(dtype)  # One pass, unlike a barrier.
        else:
            value = as_dtype(value, dtype)
            narrow = node.is_float and not node.same and dtype.itemsize < 4
            if narrow and (self.sampling or self.options.again):
                value = lax.optimization_barrier(value)  # Or XLA keeps more bits, or regroups sums.
        self.survey(node.probe, value)
        return value

    def run(self, block: Block, args: Sequence[jax.Array]) -> Ran:
        self.bind(block.params, args)
        notes = Notes({}, {})
        for step in block.steps:
            operands = [self.read(node) for node in step.inputs]
            if step.blocks:
                outputs, inner = self._nested(step, operands)
                notes.logs.update(inner.logs)
                notes.samples.update(inner.samples)
            else:
                outputs = self._operation(step, operands)
            self.bind(step.outputs, outputs)
        notes.logs[block.number] = _logs.record(block, self.surveys, self.clock)
        if self.sampling:
            notes.samples[block.number] = _samples.taken(block, self.values, self.clock)
        return [self.read(node) for node in block.results], notes

    def _nested(self, step: Step, operands: list[jax.Array]) -> Ran:
        if step.flow is None:
            return self._shard_map(step, operands)
        logs = {key: log for block in step.blocks for key, log in _logs.empty(block).items()}
        idle = Notes(logs, _samples.idle(step) if self.sampling else {})
        if step.is_loop:
            return self._loop(step, step.flow, operands, idle)

        def branch(number: int, args: list[jax.Array], _: Notes) -> Ran:
            results, (logs, samples) = self.inside().run(step.blocks[number], args)
            return results, Notes({**idle.logs, **logs}, {**idle.samples, **samples})

        return _walk.rebuild(step.flow, operands, branch, Notes({}, {}))

    def _loop(self, step: Step, flow: Flow, operands: list[jax.Array], idle: Notes) -> Ran:
        def turn(number: int, args: list[jax.Array], state: Any) -> tuple[list[jax.Array], Any]:
            block, (iteration, notes) = step.blocks[number], state
            results, (logs, samples) = self.inside(iteration).run(block, args)
            is_body = block is step.blocks[-1]
            if not is_body and self.most_turns is not None:
                cut = jnp.any(results[0]) & (iteration >= self.most_turns)
                logs[block.number] = logs[block.number]._replace(cut=cut)
                results = [results[0] & ~cut]
            if self.sampling:
                samples = _samples.written(step, notes.samples, samples, iteration)
            return results, (iteration + is_body, Notes(_logs.merge(notes.logs, logs), samples))

        rolled = flow._replace(unroll=1)  # With its surveys, the body is long to compile.
        results, (_, notes) = _walk.rebuild(rolled, operands, turn, (np.int32(0), idle))
        return results, notes

    def _shard_map(self, step: Step, operands: list[jax.Array]) -> Ran:
        mapped = _internals.shard_map_of(step.eqn.params)[1]
        axes = tuple(_internals.mapped_axes(step.eqn.params))

        def shard(*args: jax.Array) -> tuple[tuple[jax.Array, ...], Notes]:
            results, (logs, samples) = self.inside(np.int32(0)).run(step.blocks[0], args)
            return tuple(results), Notes(_logs.across(logs, axes), _samples.across(samples, axes))

        specs = tuple(mapped.keywords["out_specs"]), PartitionSpec()  # type: ignore[attr-defined]
        # JAX has checked the program. The logs differ among devices where it may not.
        results, notes = mapped(shard, out_specs=specs, check_vma=False)(*operands)
        return list(results), notes

    def _operation(self, step: Step, operands: list[jax.Array]) -> list[jax.Array]:
        eqn, given = step.stand_in or step.eqn, operands
        params = dict(eqn.params)
        if not step.widened:
            operands = [
                x if node.held is None else as_dtype(x, var.aval.dtype)  # type: ignore[attr-defined]
                for x, node, var in zip(operands, step.inputs, eqn.invars)
            ]
        elif step.outputs:
            first = step.outputs[0]
            exact = first.exact is not None and first.exact is first.probe
            if exact or first.held != first.aval.dtype:
                params.update({key: np.dtype("float32") for key in _DTYPES if key in params})
            if exact and step.family is not F.CONTRACT:
                operands = _widened(operands, "float16")
        if step.name in _NO_16_BIT_KERNEL:
            operands = _widened(given, "float16", "bfloat16")
        if params.get("precision") is _HALF_PRODUCTS and jax.default_backend() == "cpu":
            params["precision"] = None  # As JAX's attention does, but only where it isn't traced.
        params = _internals.guarded_callback(params) if step.raised else params
        outputs = _internals.bind_unchecked(eqn, operands, params)
        if step.raised:
            self.survey(step.raised, outputs.pop())
        self._survey_rounding(step, operands, outputs)
        for node in step.outputs:
            if node.masked:
                self._mask(step, node, operands)
        return outputs

    def _survey_rounding(self, step: Step, given: list[Any], outputs: list[jax.Array]) -> None:
        if step.clamp:
            self.survey(step.clamp.probe, self.read(step.clamp.given))
        if step.loss or step.family is F.CAST:
            self.survey(step.outputs[0].exact, given[0])
        declared = step.loss and step.outputs[0].probe and _register.declaration(step.eqn, given)
        if declared:
            op, call = declared
            self.survey(step.outputs[0].probe, jnp.asarray(op.kept(ARRAYS, call, outputs)))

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


def _widened(operands: list[jax.Array], *dtypes: str) -> list[jax.Array]:
    return [as_dtype(x, "float32") if x.dtype.name in dtypes else x for x in operands]
