"""Ties the products of a recipe to JAX's differentiation."""

from __future__ import annotations

from typing import Any, Callable, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from lowbit.jax_backend import _shards
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.layers import _training
from lowbit.layers._factors import Factors
from lowbit.layers._recipes import Recipe
from lowbit.layers._training import Kept


def train(recipe: Recipe, x: Array, weight: Array, key: Array | None) -> Array:
    # Inside shard_map. The transpose of this sums the weight's gradient over the shards of x.
    x, weight, key = _shards.varying_alike(x, weight, key)
    return _products(recipe, jax.typeof(x), x, weight, key)


def _output(recipe: Recipe, x_type: Any, x: Array, weight: Array, key: Array | None) -> Array:
    factors = ARRAYS._staged(_training.output_factors)(ARRAYS, recipe, x, weight, key)
    tokens, outputs = x_type.sharding.spec[0], jax.typeof(weight).sharding.spec[0]
    spec = PartitionSpec(tokens, None if _names(tokens) & _names(outputs) else outputs)
    return _product(factors, NamedSharding(x_type.sharding.mesh, spec))


def _forward(
    recipe: Recipe, x_type: Any, x: Array, weight: Array, key: Array | None
) -> tuple[Array, tuple[Kept, Array, Array | None]]:
    x, weight = _final(x), _final(weight)
    kept = ARRAYS._staged(_training.keep)(ARRAYS, recipe, x, key)
    return _output(recipe, x_type, x, weight, key), (kept, weight, key)


def _backward(
    recipe: Recipe, x_type: Any, saved: tuple[Kept, Array, Array | None], g: Array
) -> tuple[Array, Array, None]:
    (kept, weight, key), g = saved, _final(g)

    def gradient(factors: Callable[..., Factors], other: object, like: Any) -> Array:
        found = ARRAYS._staged(factors)(ARRAYS, recipe, g, other, key)
        return _product(found, like.sharding).astype(like.dtype)

    dx = gradient(_training.dx_factors, weight, x_type)
    return dx, gradient(_training.dw_factors, kept, jax.typeof(weight)), None


_products = jax.custom_vjp(_output, nondiff_argnums=(0, 1))
_products.defvjp(_forward, _backward)


def _product(factors: Factors, sharding: NamedSharding) -> Array:
    """A mesh with explicit axes must be told how to split the result of a sum over one.

    XLA gives cuBLASLt a product of FP8 matrices, and a scalar that multiplies it. The highest
    precision turns fast accumulation off.
    """
    given: Any = factors
    a, b, *scales = given
    wanted = sharding if sharding.mesh.explicit_axes else None
    matrices, sums = (((1,), (0,)), ((), ())), jnp.float32 if a.itemsize == 1 else None
    y = lax.dot_general(a, b, matrices, lax.Precision.HIGHEST, sums, out_sharding=wanted)
    if scales[0] is None:
        return y
    if scales[0].ndim == scales[1].ndim == 0:
        return y * (scales[0] * scales[1])
    if wanted is not None:  # The rows of both operands may lie along one axis of the mesh.
        scales = [_shards.resharded(x, NamedSharding(wanted.mesh, PartitionSpec())) for x in scales]
    return y * scales[0] * scales[1]


def _names(axes: str | tuple[str, ...] | None) -> set[str]:
    return {axes} if isinstance(axes, str) else set(axes or ())


@jax.custom_jvp
def _final(x: Array) -> Array:
    """`x`, inside the rules. Those are differentiated only for a second derivative."""
    return x


@_final.defjvp
def _refuse(*_: object) -> NoReturn:
    raise NotImplementedError(_training.NO_SECOND_DERIVATIVE)
