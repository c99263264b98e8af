"""Optimizers that train 16-bit weights without a float32 copy, by rounding stochastically."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lowbit import _extras, rounding
from lowbit._arguments import as_uint64
from lowbit._typing import Key
from lowbit.jax_backend import _keys
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.optimizers import _rounding

if TYPE_CHECKING:
    import optax

__all__ = ["adamw", "apply_updates"]

_Path = tuple[object, ...]  # Of a parameter in its tree.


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

    def apply(path: _Path, parameter: Array | None, update: Array) -> Array | None:
        if parameter is None:
            return None
        dtype = jnp.asarray(parameter).dtype
        if not _is_narrow(dtype):
            return jnp.asarray(parameter + update).astype(dtype)
        total = _widened(jnp.asarray(parameter)) + _widened(update)
        return rounding.cast(total, dtype, rounding="stochastic", key=key, offset=_offset(path))

    return jax.tree_util.tree_map_with_path(apply, params, updates, is_leaf=_is_none)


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
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, computing in float32 and rounding each 16-bit write stochastically.

    The moments of bfloat16 and float16 parameters are bfloat16, which makes 6 bytes a parameter.
    Their updates lead to a stochastically rounded weight already, so they survive Flax's and
    optax's own `apply_updates` too, if no later transformation changes them. The state has the
    structure of optax's, and the other arguments are optax's.

    Args:
        seed: A JAX key or an int in [0, 2**64). With the step, a parameter's path in the tree and
            an element's index, it decides the random bits. Resume a run with the same one.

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

    seed = _keys.checked_key(seed if hasattr(seed, "dtype") else as_uint64("seed", seed, "a key"))
    for name, decay in (("b1", b1), ("b2", b2)):
        if _is_narrow(dtype := getattr(decay, "dtype", float)):
            raise TypeError(
                f"{name} is {dtype}, too coarse to tell 0.999 from 1: pass a float, or give "
                "optax.inject_hyperparams hyperparam_dtype=jnp.float32"
            )
    if mu_dtype is not None:
        _check_dtype("mu_dtype", jnp.dtype(mu_dtype))
    wide = optax.adamw(
        learning_rate, b1, b2, eps, eps_root, None, weight_decay, mask, nesterov=nesterov
    )

    def init(params: optax.Params) -> optax.OptState:
        adam, *rest = wide.init(params)
        mu = jax.tree.map(functools.partial(_new_moment, dtype=mu_dtype), adam.mu)
        return (adam._replace(mu=mu, nu=jax.tree.map(_new_moment, adam.nu)), *rest)

    def update(gradients: Any, state: Any, params: Any = None, **extra_args: Any) -> Any:
        if params is None:
            raise ValueError("params is missing: call update(gradients, state, params)")
        steps, (adam, *rest) = wide.update(
            *jax.tree.map(_widened, (gradients, state, params)), **extra_args
        )
        write = functools.partial(_written, _step_key(seed, adam.count))
        trees = (steps, gradients, params, adam.mu, adam.nu, state[0].mu, state[0].nu)
        written = jax.tree_util.tree_map_with_path(write, *trees, is_leaf=_is_none)
        updates, mu, nu = (
            jax.tree.map(lambda _, three, i=i: three[i], steps, written, is_leaf=_is_none)
            for i in range(3)
        )
        return updates, (adam._replace(mu=mu, nu=nu), *rest)

    return optax.GradientTransformationExtraArgs(init, update)


def _written(key: Array, path: _Path, step: Array | None, *leaves: Array) -> tuple[object, ...]:
    """One parameter's update and moments, from wide ones. The old moments give the dtypes."""
    gradient, parameter, mu, nu, old_mu, old_nu = leaves
    if step is None:
        return None, old_mu, old_nu
    dtype = jnp.result_type(parameter)
    if not any(map(_is_narrow, (dtype, old_mu.dtype, old_nu.dtype))):
        return step, mu, nu
    if old_nu.dtype == jnp.float16:
        raise TypeError(
            f"the second moment of {jax.tree_util.keystr(path)} is float16, in which it would "
            "vanish: take the state from this optimizer's init, or convert it to bfloat16"
        )
    random = rounding.random_bits(jnp.asarray(parameter), key=key, offset=_offset(path))
    if _is_narrow(dtype):
        before = _widened(parameter)
        step = _widened(_rounded(before + step, random, dtype, 0)) - before
        step = jnp.where(jnp.isinf(before), 0, step).astype(jnp.result_type(gradient, dtype))
    return step, _rounded(mu, random, old_mu.dtype, 1), _rounded(nu, random, old_nu.dtype, 2)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def _rounded(x: Array, random: Array, dtype: jnp.dtype[Any], write: int) -> Array:
    if not _is_narrow(dtype):
        return x.astype(dtype)
    return _rounding.rounded(ARRAYS, x.astype(jnp.float32), dtype.name, random, write)


@_rounded.defjvp
def _(dtype: DTypeLike, write: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _rounded(*primals, dtype, write), tangents[0].astype(dtype)


@jax.jit
def _step_key(seed: Array, count: Array) -> Array:
    words = ARRAYS.bitcast(_keys.stream_words(seed, count), jnp.int32)
    return ARRAYS.bitcast(jnp.stack(_rounding.step_key([*words[:2]], [*words[2:]])), jnp.uint32)


def _offset(path: _Path) -> int:
    return _rounding.offset_of_path([jax.tree_util.keystr((name,), simple=True) for name in path])


def _new_moment(zeros: Array, dtype: DTypeLike | None = None) -> Array:
    _check_dtype("each parameter", zeros.dtype)
    if dtype is None:
        dtype = _rounding.NARROW_MOMENTS if _is_narrow(zeros.dtype) else zeros.dtype
    return zeros.astype(dtype)


def _check_dtype(name: str, dtype: jnp.dtype[Any]) -> None:
    if _is_narrow(dtype) and dtype.name not in _rounding.NARROW_DTYPES:
        raise TypeError(f"{name} must have at least 16 bits, got {dtype}: use bfloat16")


def _is_narrow(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.dtype(dtype).itemsize < 4


def _widened(x: Array) -> Array:
    return x.astype(jnp.float32) if _is_narrow(getattr(x, "dtype", float)) else x


def _is_none(x: object) -> bool:
    return x is None
