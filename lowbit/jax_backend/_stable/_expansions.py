"""Primitives whose rule is a function of ordinary arrays, which the interpreter goes inside of.

A sparse product is a gather, a multiplication and a scatter, and JAX has a Python function that
says so. All three have scale rules, so that function is the sparse product's rule.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun

from lowbit.jax_backend import _internals
from lowbit.jax_backend._stable._markers import expm_slope_by_blocks
from lowbit.jax_backend._stable._primitives import scattered_to
from lowbit.stable._table import Rule, rule

EXPANSIONS: dict[str, Rule] = {}
"""By a primitive's name. Each takes the primitive, its operands and its parameters."""
_expands = functools.partial(rule, table=EXPANSIONS, complex=True)

USER_RULES: dict[Primitive, Callable[..., Any]] = {}
"""Those of `register_scale_rule`, which take the same, and win over all others."""


@_expands(
    "bcoo_dot_general bcoo_dot_general_sampled bcoo_extract bcoo_fromdense bcoo_sort_indices "
    "bcoo_spdot_general bcoo_sum_duplicates bcoo_todense bcoo_transpose bcsr_dot_general "
    "bcsr_extract bcsr_fromdense bcsr_todense coo_fromdense coo_matmat coo_matvec coo_todense "
    "csr_fromdense csr_matmat csr_matvec csr_todense"
)
def _sparse(primitive: Primitive, *operands: jax.Array, **params: Any) -> Any:
    return _internals.sparse_function(primitive)(*operands, **params)


@_expands("linear_call random_gamma remat_opt todense")
@_expands(  # Of equinox and lineax.
    "linear_solve maybe_set nonbatchable nondifferentiable_backward nontraceable select_if_vmap "
    "vprim"
)
def _as_it_runs(primitive: Primitive, *operands: jax.Array, **params: Any) -> Any:
    return primitive.impl(*operands, **params)


_expands("lowbit_expm_slope")(lambda _, a, direction: expm_slope_by_blocks(a, direction))


def expansion(equation: JaxprEqn) -> Callable[..., Any] | None:
    name = equation.primitive.name
    if name == "scatter" and _internals.scatter_function(equation.params):
        return _scatter_in_turn
    return EXPANSIONS[name].function if name in EXPANSIONS else None


def _scatter_in_turn(
    _: Primitive, x: jax.Array, index: jax.Array, updates: jax.Array, **params: Any
) -> jax.Array:
    """For ``x.at[index].apply(function)``, where a place may be named more than once."""
    combine = jaxpr_as_fun(_internals.scatter_function(params))

    def step(flat: jax.Array, pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        place, update = pair
        (combined,) = combine(flat[place], update)
        return flat.at[place].set(combined, mode="drop"), None

    if 0 in (x.size, updates.size):
        return x
    places = scattered_to(x.shape, index, updates.shape, params)
    return lax.scan(step, x.ravel(), (places.ravel(), updates.ravel()))[0].reshape(x.shape)


def _folded(
    jaxpr: Jaxpr | ClosedJaxpr, stacks: Sequence[jax.Array], starts: Sequence[jax.Array]
) -> list[jax.Array]:
    """Reduces the first axis by pairs, with a jaxpr that combines two sets of scalars."""
    combine = jaxpr_as_fun(jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ()))
    for _ in stacks[0].shape:
        combine = jax.vmap(combine)
    stacks = [
        jnp.concatenate([jnp.broadcast_to(start, (1, *x.shape[1:])), x])
        for start, x in zip(starts, stacks)
    ]
    while (count := len(stacks[0])) > 1:
        even = count - count % 2
        pairs = combine(*(x[0:even:2] for x in stacks), *(x[1:even:2] for x in stacks))
        stacks = [jnp.concatenate([paired, x[even:]]) for paired, x in zip(pairs, stacks)]
    return [x[0] for x in stacks]


def _stacked(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """With `axes` merged into one, which comes first."""
    x = jnp.moveaxis(x, axes, range(len(axes)))
    return x.reshape((math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :]))


@_expands("reduce")
def _reduce(_: Primitive, *operands: jax.Array, jaxpr: ClosedJaxpr, **params: Any) -> Any:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    return _folded(jaxpr, [_stacked(x, params["dimensions"]) for x in arrays], starts)


@_expands("reduce_window")
def _reduce_window(_: Primitive, *operands: jax.Array, jaxpr: Jaxpr, **params: Any) -> Any:
    arrays, starts = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    padding = [(*ends, gap - 1) for ends, gap in zip(params["padding"], params["base_dilation"])]
    windows = params["window_dimensions"], params["window_strides"], params["window_dilation"]

    def patches(x: jax.Array, start: jax.Array) -> jax.Array:
        x = lax.pad(x, start, padding)
        for done, (size, stride, dilation) in enumerate(zip(*windows)):
            steps = np.arange(size) * dilation
            places = steps[:, None] + np.arange(0, x.shape[2 * done] - steps[-1], stride)
            x = jnp.take(x, places, 2 * done)
        return _stacked(x, range(0, x.ndim, 2))

    return _folded(jaxpr, list(map(patches, arrays, starts)), starts)
