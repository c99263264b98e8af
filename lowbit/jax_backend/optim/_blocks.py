"""AdamW's 8-bit state in JAX: how it is made, and converted from and to optax's."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding

from lowbit.jax_backend import _shards
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.optimizers import _blocks

if TYPE_CHECKING:
    import optax


class AdamState8(NamedTuple):
    """What `adamw` keeps with `state_bits=8`, in place of optax's `ScaleByAdamState`.

    The codes and scales are trees like the parameters, of uint8 arrays of the same ranks.

    >>> from lowbit.jax_backend.optim import adamw
    >>> state, *_ = adamw(1e-3, state_bits=8).init({"w": jnp.ones((8, 64))})
    >>> state.mu_codes["w"].shape, state.mu_scales["w"].shape
    ((8, 64), (8, 2))
    """

    count: Array  # type: ignore[assignment]
    mu_codes: optax.Updates
    nu_codes: optax.Updates
    mu_scales: optax.Updates
    nu_scales: optax.Updates
    version: Array


AdamState8.__module__ = "lowbit.jax_backend.optim"  # Pickles name it.


def new_state(count: Array, *trees: optax.Updates) -> AdamState8:
    return AdamState8._make([count, *trees, jnp.asarray(_blocks.VERSION, jnp.int32)])


def zeros(count: Array, params: optax.Params) -> AdamState8:
    parts = (_zero_codes, _zero_codes, _zero_scales, _zero_scales)
    return new_state(count, *(jax.tree.map(part, params) for part in parts))


def is_readable(state: AdamState8) -> Array:
    """It raises instead if the version is known before the program runs."""
    if not isinstance(state.version, jax.core.Tracer):
        _blocks.check_version(int(state.version))
    return jnp.asarray(state.version) == _blocks.VERSION


def check_parameter(x: Array) -> None:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(
            f"state_bits=8 takes real float parameters, got {x.dtype}: keep this one out with "
            "optax.multi_transform"
        )


@jax.jit
def encoded(mu: Array, nu: Array) -> list[Array]:
    """The 8-bit state that is nearest to these moments."""
    axes = _blocks.row_axes(mu.shape)
    shapes = [mu.shape] * 2 + [_blocks.scales_shape(mu.shape, axes)] * 2
    return _shards.partitioned_like(mu, lambda *x: _blocks.encoded(ARRAYS, x, axes), shapes)(mu, nu)


@jax.jit
def decoded(*state: Array) -> list[Array]:
    shape = state[0].shape
    decode = functools.partial(_blocks.decoded, ARRAYS, axes=_blocks.row_axes(shape))
    return _shards.partitioned_like(state[0], lambda *x: decode(x), [shape] * 2)(*state)


def _zero_codes(x: Array) -> Array:
    check_parameter(jnp.asarray(x))
    return jnp.zeros_like(x, jnp.uint8)


def _zero_scales(x: Array) -> Array:
    """They are sharded as `x` is, as far as their shape allows."""
    shape = _blocks.scales_shape(jnp.shape(x), _blocks.row_axes(jnp.shape(x)))
    if isinstance(x, jax.core.Tracer):
        return _shards.partitioned_like(x, lambda: [jnp.zeros(shape, jnp.uint8)], [shape])()[0]
    sharding = getattr(x, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return jnp.zeros(shape, jnp.uint8)
    return jnp.zeros(
        shape, jnp.uint8, device=_shards.fitted(sharding.mesh, [*sharding.spec], shape)
    )
