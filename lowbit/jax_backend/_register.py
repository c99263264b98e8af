"""Turns each `Op` into a JAX primitive, which picks its path when it is lowered.

``lowbit.encode(x, "e4m3", rounding="stochastic", key=key)`` binds ``lowbit_convert`` to `x` and the
four words of its stream. On one CPU device that lowers to the core's custom call. Off the CPU, in
an exported program, or where XLA will split `x` among devices, it lowers to the portable path.
None of that is known sooner, which is why an operator is a primitive and not a plain function.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec

from lowbit import _native
from lowbit._op import Call, Op, Plan
from lowbit._stream import Stream
from lowbit._typing import Shape
from lowbit.backend import Backend
from lowbit.jax_backend import _internals, _keys, _shards, _xla


class _Settings(NamedTuple):
    """All of a call but its arrays: the one parameter of a primitive."""

    plan: Any
    examples: int
    shape: Shape
    aligned: bool
    native: bool  # So that JAX's caches keep the two paths apart.


def run(backend: Backend, op: Op[Plan], call: Call[Plan]) -> list[Any]:
    if op.seen_by != "all" and not all(jax.typeof(x).sharding.mesh.empty for x in call.arrays):
        return op.portable(backend, call)  # It has no rules for sharding or shard_map of its own.
    origin, aligned = (
        (None, True) if call.stream is None else (call.stream.origin, call.stream.aligned)
    )
    settings = _Settings(call.plan, call.examples, tuple(call.shape), aligned, _native.enabled)
    return _OPERATORS[op.name].bind(settings, origin, *call.arrays)


class _Operator(Generic[Plan]):
    """The operands are the call's arrays and then, if the plan reads a stream, its words."""

    def __init__(self, backend: Backend, op: Op[Plan]) -> None:
        self.backend, self.op = backend, op
        self.bind = jax.jit(self._bind, static_argnums=0, inline=True)
        self.primitive = primitive = Primitive(f"lowbit_{op.name}")
        self._compiled = jax.jit(primitive.bind, static_argnames="settings")
        primitive.multiple_results = True
        primitive.def_impl(self._eagerly)
        primitive.def_abstract_eval(self._types)
        mlir.register_lowering(primitive, functools.partial(self._lower, cpu=False))
        mlir.register_lowering(primitive, functools.partial(self._lower, cpu=True), platform="cpu")
        if op.seen_by == "all":
            ad.primitive_jvps[primitive] = self._differentiated
            ad.primitive_transposes[primitive] = self._transposed
            batching.primitive_batchers[primitive] = self._batched

    def _call(self, settings: _Settings, operands: Sequence[Any], shards: int = 1) -> Call[Plan]:
        stream = None
        if self.op.reads_stream(settings.plan):
            *operands, words = operands
            stream = Stream(words, (), settings.aligned, shards)
        return Call(settings.plan, operands, stream, settings.examples, settings.shape)

    def _bind(self, settings: _Settings, origin: Any, *operands: jax.Array) -> list[jax.Array]:
        if origin is not None:
            operands += (_keys.stream_words(*origin) if isinstance(origin, tuple) else origin,)
        bind = functools.partial(self.primitive.bind, settings=settings)
        meshes = [jax.typeof(x).sharding.mesh for x in operands]
        mesh = next((each for each in meshes if not each.empty), meshes[0])
        if mesh.manual_axes and self.op.maps_first:
            operands = tuple(_shards.varying_with(x, operands) for x in operands)
        if self.op.elementwise or not mesh.explicit_axes:
            return bind(*operands)
        call = self._call(settings, operands)
        shapes = [shape for shape, _ in self.op.results(self.backend, call)]
        return _shards.partitioned(bind, mesh, self._spec(call), shapes)(*operands)

    def _spec(self, call: Call[Plan]) -> Sequence[Any]:
        """How the results are split on a mesh with explicit axes: as the first array is.

        An axis that the second array gives them, as a weight's rows do, is split as it is there.
        """
        spec, *others = (list(jax.typeof(x).sharding.spec) for x in call.arrays)
        for first, second, *_, result in self.op.splits(call) if self.op.maps_first else ():
            if first is None and second is not None and result is not None:
                spec[result[0]], names = None, others[0][second[0]]
                if set(jax.tree.leaves(names)).isdisjoint(jax.tree.leaves(spec)):
                    spec[result[0]] = names
        return spec[: call.examples] if self.op.reduces else spec

    def _eagerly(self, *operands: jax.Array, settings: _Settings) -> list[jax.Array]:
        with jax.disable_jit(False):
            return self._compiled(*operands, settings=settings)

    def _types(self, *operands: Any, settings: _Settings) -> list[jax.core.ShapedArray]:
        first = operands[0]
        whole = NamedSharding(first.sharding.mesh, PartitionSpec())
        sharding = first.sharding if self.op.elementwise else whole
        return [
            first.update(
                shape=shape,
                dtype=np.dtype(self.backend.dtype(name)),
                weak_type=False,
                sharding=sharding,
            )
            for shape, name in self.op.results(self.backend, self._call(settings, operands))
        ]

    def _differentiated(
        self, primals: Sequence[jax.Array], tangents: Sequence[Any], *, settings: _Settings
    ) -> tuple[list[jax.Array], list[Any]]:
        call = self._call(settings, primals)
        variables = self.op.variables(call)
        moved = [at for at, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
        floats = [at for at in moved if tangents[at].dtype != jax.dtypes.float0]
        if self.op.gradient_error and not set(floats) <= set(variables):
            raise ValueError(self.op.gradient_error)
        results = self.primitive.bind(*primals, settings=settings)
        if not set(moved) & set(variables):
            return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]
        call.arrays = [
            ad.instantiate_zeros(tangents[at]) if at in variables else x
            for at, x in enumerate(call.arrays)
        ]
        return results, [
            self.backend.xp.astype(self.op.tangent(self.backend, call), results[0].dtype)
        ]

    def _transposed(
        self, of_results: Sequence[Any], *operands: Any, settings: _Settings
    ) -> list[jax.Array | None]:
        """For an operator whose `tangent` calls the operator itself."""
        call, of_result = self._call(settings, operands), ad.instantiate_zeros(of_results[0])
        variables = self.op.variables(call)
        arrays = [of_result if at in variables else x for at, x in enumerate(operands)]

        def gradient(at: int, like: Any) -> jax.Array:
            given = Call(call.plan, arrays, None, call.examples, like.shape)
            return self.backend.xp.astype(self.op.gradient(self.backend, given, at), like.dtype)

        return [
            gradient(at, x.aval) if ad.is_undefined_primal(x) else None
            for at, x in enumerate(operands)
        ]

    def _batched(
        self, operands: Sequence[jax.Array], axes: Sequence[int | None], *, settings: _Settings
    ) -> tuple[list[jax.Array], list[int]]:
        count = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
        settings = settings._replace(shape=(count, *settings.shape))
        if self.op.maps_first and not settings.examples and set(axes[1:]) == {None}:
            operands = [jnp.moveaxis(operands[0], axes[0] or 0, 0), *operands[1:]]
        else:
            settings = settings._replace(examples=settings.examples + 1)
            operands = [
                jax.lax.broadcast(x, (count,)) if axis is None else jnp.moveaxis(x, axis, 0)
                for x, axis in zip(operands, axes)
            ]
        results = self.primitive.bind(*operands, settings=settings)
        return results, [0] * len(results)

    def _lower(self, context: Any, *operands: object, settings: _Settings, cpu: bool) -> Any:
        shards = _internals.shard_count(context)
        in_core = (
            cpu
            and settings.native
            and shards == 1
            and not _internals.is_for_export(context)
            and 0 not in (*context.avals_in[0].shape, *context.avals_out[0].shape)
            and _xla.handlers_available()
        )

        def compute(*arrays: jax.Array) -> Sequence[object]:
            if not (cpu or self.op.elementwise or self.op.loss(settings.plan) is None):
                # Else XLA shares the work on x and on x.T, and transposes many int32 temporaries.
                arrays = (jax.lax.optimization_barrier(arrays[0]), *arrays[1:])
            call = self._call(settings, arrays, shards)
            if not in_core:
                return self.op.portable(self.backend, call)
            launch = functools.partial(_xla.launch, self.backend, self.primitive.name)
            return self.op.custom_call(self.backend, call, launch)

        return mlir.lower_fun(compute, multiple_results=True)(context, *operands)


_OPERATORS: dict[str, _Operator[Any]] = {}


def register(backend: Backend, op: Op[Plan]) -> None:
    _OPERATORS[op.name] = _Operator(backend, op)


def declaration(equation: JaxprEqn, operands: Sequence[Any]) -> tuple[Op[Any], Call[Any]] | None:
    """The operator and its call, if the equation is one of lowbit's."""
    operator = _OPERATORS.get(equation.primitive.name.removeprefix("lowbit_"))
    if operator is None or operator.primitive is not equation.primitive:
        return None
    return operator.op, operator._call(equation.params["settings"], operands)
