"""The primitive behind `tensor_stats`, `detect_overflow` and the watcher's measurements.

Like the rounding primitive, it lowers to the core's custom call on one CPU device, and to the
portable path elsewhere. Under vmap the operand's first `examples` axes each get their own answer.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from lowbit import _native
from lowbit.jax_backend import _xla
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._primitive import may_call_core
from lowbit.overflow import _detect, _survey
from lowbit.overflow._native import question

survey_p = Primitive("lowbit_survey")


def survey(x: Any, edges: tuple[int, ...] = ()) -> jax.Array:
    if x.size >= 2**31 and word() == np.int32:
        raise ValueError(
            f"the array has {x.size} elements, too many to count in int32: set jax_enable_x64, or "
            "pass it in parts"
        )
    return _surveyed(x, edges, _native.enabled)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _surveyed(x: jax.Array, edges: tuple[int, ...], native: bool) -> jax.Array:
    return survey_p.bind(jax.lax.stop_gradient(x), edges=edges, examples=0, native=native)


def words_if_known(x: Any, edges: tuple[int, ...]) -> list[int] | jax.Array:
    """The survey as a list, or as an array if its values are known only when the program runs."""
    words = survey(x, edges)
    return words if isinstance(words, jax.core.Tracer) else words.tolist()


def staged(function: Any) -> Any:
    """`function`, whose first two arguments are not arrays, as one program."""
    return _staged(function, _native.enabled)


@functools.cache
def _staged(function: Any, native: bool) -> Any:
    # A new callable, so that JAX keeps the traces of the two paths apart.
    return jax.jit(functools.partial(function), static_argnums=(0, 1), inline=True)


def warn_when_run(traced: list[jax.Array], known: list[int], ctx: str, labels: list[str]) -> Any:
    def warn(each: Any) -> None:
        totals = np.asarray(each, np.int64).sum(0) + known
        _detect.warn(totals.tolist(), ctx, labels)

    counts = jnp.stack(traced)
    noteworthy = counts.any() | any(known)  # A callback is dear, so most runs should skip it.
    jax.lax.cond(noteworthy, lambda: jax.debug.callback(warn, counts), lambda: None)
    return counts[:, :2].any() | any(known[:2])


def word() -> Any:
    return jax.dtypes.canonicalize_dtype(np.int64)


@survey_p.def_impl
def _run(x: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(x, **params)


_jitted = jax.jit(survey_p.bind, static_argnames=("edges", "examples", "native"))


def _array_operations(x: Any, edges: tuple[int, ...], examples: int) -> Any:
    function = functools.partial(_survey.portably, ARRAYS, edges=edges)
    for _ in range(examples):
        function = jax.vmap(function)
    return function(x)


@survey_p.def_abstract_eval
def _result_type(x: Any, *, edges: tuple[int, ...], examples: int, **_: Any) -> Any:
    spec = x.sharding.spec[:examples]
    sharding = x.sharding.update(spec=jax.sharding.PartitionSpec(*spec, None))
    shape = (*x.shape[:examples], _survey.EDGES + len(edges))
    return x.update(shape=shape, dtype=word(), weak_type=False, sharding=sharding)


def _batch(operands: Any, axes: Any, *, examples: int, **params: Any) -> tuple[Any, int]:
    x = jnp.moveaxis(operands[0], axes[0], 0)
    return survey_p.bind(x, examples=examples + 1, **params), 0


def _custom_call(x: Any, edges: tuple[int, ...], examples: int) -> Any:
    fields = np.array(question(x.dtype.name, edges), np.int64)
    result = jax.ShapeDtypeStruct((*x.shape[:examples], _survey.EDGES + len(edges)), word())
    if x.dtype == jnp.float4_e2m1fn:  # XLA packs 4-bit buffers.
        x = _survey.codes_of(ARRAYS, x)
    return _xla.call("lowbit_survey", [result], x, question=fields)[0]


def _lower(context: Any, x: Any, *, cpu: bool, native: bool, **params: Any) -> Any:
    in_core = cpu and native and may_call_core(context) and math.prod(context.avals_in[0].shape) > 0
    path = _custom_call if in_core else _array_operations
    return mlir.lower_fun(functools.partial(path, **params), multiple_results=False)(context, x)


batching.primitive_batchers[survey_p] = _batch
mlir.register_lowering(survey_p, functools.partial(_lower, cpu=False))
mlir.register_lowering(survey_p, functools.partial(_lower, cpu=True), platform="cpu")
