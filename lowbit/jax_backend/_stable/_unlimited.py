"""A primitive that calls a jaxpr with no limit on the exponents inside it.

Its operands and results are ordinary arrays. JAX's transformations apply to the jaxpr as it was
written, and only then is it interpreted, so derivatives have no limit either and the kernels need
no rules of their own. So the gradient of ``unlimited(f, x)`` is again one such call, of the jaxpr
of ``jax.grad(f)``, and `vmap` of it one of ``jax.vmap(f)``.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.tree_util import PyTreeDef

from lowbit import _native
from lowbit.jax_backend import _internals
from lowbit.jax_backend._stable._dtypes import is_float
from lowbit.jax_backend._stable._interpreter import evaluate
from lowbit.jax_backend._stable._substitutes import substituted

Arrays = Sequence[jax.Array]

unlimited_p = Primitive("lowbit_unlimited")
unlimited_p.multiple_results = True
_internals.leave_composites_to(unlimited_p)


class Program(NamedTuple):
    jaxpr: ClosedJaxpr
    consts: list[jax.Array]  # What the function closes over. They are the jaxpr's first operands.
    results: PyTreeDef


def traced(function: Callable[..., Any], *operands: object) -> Program:
    with substituted():  # Differentiation runs users' code too: their custom derivatives.
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*operands)
    jaxpr = _internals.with_constants_as_arguments(closed)
    return Program(jaxpr, list(closed.consts), jax.tree.structure(shapes))


def bind(program: Program, *operands: object) -> Any:
    jaxpr, consts, tree = program
    arrays = (*consts, *jax.tree.leaves(operands))
    return jax.tree.unflatten(tree, unlimited_p.bind(*arrays, jaxpr=jaxpr, native=_native.enabled))


def unlimited(function: Callable[..., Any], *operands: object) -> Any:
    return bind(traced(function, *operands), *operands)


@functools.lru_cache(maxsize=1024)
def _refuse_forward_custom_vjp(jaxpr: Jaxpr) -> None:
    """As JAX does. Only a probe can do without that derivative, and takes it for zero."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == _internals.CUSTOM_VJP_TANGENT:
            raise TypeError(
                "a custom_vjp function has no forward-mode derivative: use jax.grad or jax.vjp"
            )
        if _internals.function_name(equation) != "lowbit_probed":
            for inner in _internals.jaxprs_in(equation):
                _refuse_forward_custom_vjp(inner)


@unlimited_p.def_impl
def _run(*arrays: jax.Array, jaxpr: ClosedJaxpr, native: bool) -> list[jax.Array]:
    _refuse_forward_custom_vjp(jaxpr.jaxpr)
    with jax.disable_jit(False):
        return evaluate(jaxpr, *arrays, eager=True)


def _lower(
    context: mlir.LoweringRuleContext, *operands: Any, jaxpr: ClosedJaxpr, native: bool
) -> Any:
    _refuse_forward_custom_vjp(jaxpr.jaxpr)
    run = functools.partial(evaluate, jaxpr, eager=False)
    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _partial(jaxpr: ClosedJaxpr, operands: Arrays, places: list[int]) -> Callable[..., Arrays]:
    """As a function of the operands at `places` alone."""

    def function(*chosen: jax.Array) -> Arrays:
        given = dict(zip(places, chosen))
        return jaxpr_as_fun(jaxpr)(*(given.get(place, x) for place, x in enumerate(operands)))

    return function


def pushed_forward(jaxpr: ClosedJaxpr, operands: Arrays, tangents: dict[int, jax.Array]) -> Any:
    """The results, and the tangents of those that are floats, for tangents by operand."""
    places = list(tangents)
    moving = [operands[place] for place in places]
    results, slopes = jax.jvp(_partial(jaxpr, operands, places), moving, list(tangents.values()))
    return results, [slope if is_float(slope) else None for slope in slopes]


def _jvp(primals: Arrays, tangents: Any, *, jaxpr: ClosedJaxpr, native: bool) -> Any:
    results = unlimited_p.bind(*primals, jaxpr=jaxpr, native=native)
    moving = {place: x for place, x in enumerate(tangents) if not isinstance(x, ad.Zero)}
    slopes = unlimited(lambda xs, ts: pushed_forward(jaxpr, xs, ts)[1], list(primals), moving)
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals)
    return results, [zero if slope is None else slope for zero, slope in zip(zeros, slopes)]


def _transpose(cotangents: Any, *operands: Any, jaxpr: ClosedJaxpr, native: bool) -> Any:
    places = [place for place, x in enumerate(operands) if ad.is_undefined_primal(x)]
    shapes = [jax.ShapeDtypeStruct(operands[i].aval.shape, operands[i].aval.dtype) for i in places]
    given = {place: x for place, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def pulled_back(known: Arrays, given: dict[int, jax.Array]) -> Any:
        function = _partial(jaxpr, known, places)

        def used(*chosen: jax.Array) -> dict[int, jax.Array]:
            results = function(*chosen)
            return {place: results[place] for place in given}

        return jax.linear_transpose(used, *shapes)(given)

    known = [None if ad.is_undefined_primal(x) else x for x in operands]
    found = dict(zip(places, unlimited(pulled_back, known, given)))
    return [found.get(place) for place in range(len(operands))]


def _batch(axis: Any, operands: Arrays, dims: Any, *, jaxpr: ClosedJaxpr, native: bool) -> Any:
    if all(dim is None for dim in dims) and not jaxpr.effects:
        results = unlimited_p.bind(*operands, jaxpr=jaxpr, native=native)
        return results, [None] * len(results)
    mapped = jax.vmap(jaxpr_as_fun(jaxpr), tuple(dims), axis_name=axis.name, axis_size=axis.size)
    return unlimited(mapped, *operands), [0] * len(jaxpr.out_avals)


unlimited_p.def_effectful_abstract_eval(lambda *_, jaxpr, native: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[unlimited_p] = _jvp
ad.primitive_transposes[unlimited_p] = _transpose
batching.fancy_primitive_batchers[unlimited_p] = _batch
mlir.register_lowering(unlimited_p, _lower)
