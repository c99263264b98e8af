"""Optimizers that train 16-bit weights without a float32 copy, by rounding stochastically."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lowbit import _extras, rounding
from lowbit._arguments import kind_of
from lowbit._typing import Key
from lowbit.jax_backend import _keys
from lowbit.jax_backend.optim import _leaves
from lowbit.jax_backend.optim._blocks import AdamState8
from lowbit.jax_backend.optim._stochastic import Stochastic, StochasticState
from lowbit.optimizers._blocks import is_wanted

if TYPE_CHECKING:
    import optax

__all__ = ["AdamState8", "StochasticState", "adamw", "apply_updates", "stochastic"]


def apply_updates(params: optax.Params, updates: optax.Updates, key: Key) -> optax.Params:
    """`optax.apply_updates`, adding in float32 and rounding narrow parameters stochastically.

    Args:
        params: A tree of arrays. Those of 32 bits or more are updated as optax updates them.
        updates: A tree of the same structure, from any optax transformation.
        key: A JAX key or an int. Pass a new one at every step, such as
            ``jax.random.fold_in(key, step)``: with one key each element always rounds the same
            way. With a parameter's path in the tree and an element's index, it decides the bits.

    >>> params = {"w": jnp.ones(10_000, jnp.bfloat16)}
    >>> for step in range(512):
    ...     params = apply_updates(params, {"w": 2**-10}, key=step)
    >>> print(f"{params['w'].astype(jnp.float32).mean():.2f}")
    1.50
    """
    key = _keys.checked_key(key)

    def apply(path: _leaves.Path, parameter: Array | None, update: Array) -> Array | None:
        if parameter is None:
            return None
        dtype = jnp.asarray(parameter).dtype
        if not _leaves.is_narrow(dtype):
            return jnp.asarray(parameter + update).astype(dtype)
        total = _leaves.widened(jnp.asarray(parameter)) + _leaves.widened(update)
        return rounding.cast(
            total, dtype, rounding="stochastic", key=key, offset=_leaves.offset(path)
        )

    return jax.tree_util.tree_map_with_path(apply, params, updates, is_leaf=_leaves.is_none)


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: float | Array = 0.9,
    b2: float | Array = 0.999,
    eps: float | Array = 1e-8,
    eps_root: float | Array = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: object = None,
    *,
    nesterov: bool = False,
    seed: Key = 0,
    state_bits: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, computing in float32 and rounding each 16-bit write stochastically.

    The moments of bfloat16 and float16 parameters are bfloat16, which makes 6 bytes a parameter.
    Their updates lead to a stochastically rounded weight already, so they survive Flax's and
    optax's own `apply_updates` too, if no later transformation changes them. The state has the
    structure of optax's, and the other arguments are optax's.

    Args:
        seed: A JAX key or an int in [0, 2**64). With the step, a parameter's path in the tree and
            an element's index, it decides the random bits. Resume a run with the same one.
        state_bits: 8 keeps both moments in block-scaled FP8, whatever the parameters' dtype, at
            2.06 bytes a parameter, in an `AdamState8`. `update` converts a state of the other kind.

    >>> params, optimizer = jnp.ones(10_000, jnp.bfloat16), adamw(1e-4, weight_decay=0)
    >>> @jax.jit
    ... def step(params, state, key):
    ...     updates, state = optimizer.update(jnp.ones_like(params), state, params)
    ...     return apply_updates(params, updates, key), state
    >>> state = optimizer.init(params)
    >>> for number in range(1000):
    ...     params, state = step(params, state, jax.random.key(number))
    >>> print(f"{params.astype(jnp.float32).mean():.2f}")
    0.90
    """
    _extras.require("optax", "jax", "lowbit.jax_backend.optim.adamw")
    import optax

    from lowbit.jax_backend.optim._adamw import AdamW

    for name, decay in (("b1", b1), ("b2", b2)):
        if _leaves.is_narrow(dtype := getattr(decay, "dtype", float)):
            raise TypeError(
                f"{name} is {dtype}, too coarse to tell 0.999 from 1: pass a float, or give "
                "optax.inject_hyperparams hyperparam_dtype=jnp.float32"
            )
    # optax.inject_hyperparams makes an array of it, which `init` sees before `update` traces it.
    bits: object = state_bits
    in_blocks = isinstance(bits, jax.core.Tracer) or is_wanted(
        bits.tolist() if isinstance(bits, Array) else bits
    )
    if mu_dtype is not None:
        if in_blocks:
            raise ValueError("mu_dtype and state_bits both set the moments' type: pass only one")
        _leaves.check_dtype("mu_dtype", jnp.dtype(mu_dtype))
    optimizer = AdamW(
        learning_rate, b1, b2, eps, eps_root, mu_dtype, weight_decay, mask, nesterov,
        _leaves.checked_seed(seed), in_blocks,
    )  # fmt: skip
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


def stochastic(
    optimizer: optax.GradientTransformation, seed: Key = 0
) -> optax.GradientTransformationExtraArgs:
    """Has any optax transformation step in float32, and round its 16-bit writes stochastically.

    Give it the whole chain: its updates lead to stochastically rounded weights, so nothing may
    change them before `optax.apply_updates`. The state of bfloat16 and float16 parameters is
    bfloat16, and scalars in it are float32. Its `update` needs `params`.

    Args:
        seed: As in `adamw`.

    >>> import optax
    >>> params, optimizer = jnp.ones(10_000, jnp.bfloat16), stochastic(optax.adamax(1e-3))
    >>> @jax.jit
    ... def step(params, state):
    ...     updates, state = optimizer.update(-jnp.ones_like(params), state, params)
    ...     return optax.apply_updates(params, updates), state
    >>> state = optimizer.init(params)
    >>> for _ in range(100):
    ...     params, state = step(params, state)
    >>> print(f"{params.astype(jnp.float32).mean():.2f}")
    1.10
    """
    _extras.require("optax", "jax", "lowbit.jax_backend.optim.stochastic")
    import optax

    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be an optax.GradientTransformation, got {kind_of(optimizer)}: pass "
            "one, as in stochastic(optax.adam(1e-3))"
        )
    wrapped = Stochastic(optax.with_extra_args_support(optimizer), _leaves.checked_seed(seed))
    return optax.GradientTransformationExtraArgs(wrapped.init, wrapped.update)
