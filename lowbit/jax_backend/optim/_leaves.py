"""What JAX's optimizers share: the dtypes of a tree's leaves, and their places in the stream."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from lowbit._arguments import as_uint64
from lowbit._typing import Key
from lowbit.jax_backend import _keys
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.optimizers import _rounding

Path = tuple[object, ...]  # Of a leaf in its tree.


def checked_seed(seed: Key) -> ArrayLike:
    return _keys.checked_key(seed if hasattr(seed, "dtype") else as_uint64("seed", seed, "a key"))


@jax.jit
def step_key(seed: Array, count: Array) -> Array:
    words = ARRAYS.bitcast(_keys.stream_words(seed, count), jnp.int32)
    return ARRAYS.bitcast(jnp.stack(_rounding.step_key([*words[:2]], [*words[2:]])), jnp.uint32)


def offset(path: Path) -> int:
    return _rounding.offset_of_path([jax.tree_util.keystr((name,), simple=True) for name in path])


def require_params(params: object) -> None:
    if params is None:
        raise ValueError("params is missing: call update(gradients, state, params)")


def check_dtype(name: str, dtype: jnp.dtype[Any]) -> None:
    if is_narrow(dtype) and dtype.name not in _rounding.NARROW_DTYPES:
        raise TypeError(f"{name} must have at least 16 bits, got {dtype}: use bfloat16")


def is_narrow(dtype: DTypeLike) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.dtype(dtype).itemsize < 4


def is_narrow_array(x: object) -> bool:
    return is_narrow(getattr(x, "dtype", float))


def widened(x: Array) -> Array:
    return x.astype(jnp.float32) if is_narrow_array(x) else x


def is_none(x: object) -> bool:
    return x is None


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
@functools.partial(jax.jit, static_argnums=(2, 3), inline=True)
def rounded(x: Array, random: Array, dtype: jnp.dtype[Any], write: int) -> Array:
    """`write` is 0 for a weight, and 1 or 2 for a moment."""
    if not is_narrow(dtype):
        return x.astype(dtype)
    return jnp.asarray(_rounding.rounded(ARRAYS, x.astype(jnp.float32), dtype.name, random, write))


@rounded.defjvp
def _(dtype: DTypeLike, write: int, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return rounded(*primals, dtype, write), tangents[0].astype(dtype)


@jax.custom_jvp
@functools.partial(jax.jit, inline=True)
def update(weights: Array, step: Array, random: Array) -> Array:
    """In float32, what leads from 16-bit `weights` to ``weights + step``, as that is rounded."""
    return jnp.asarray(_rounding.update(ARRAYS, weights, step.astype(jnp.float32), random))


update.defjvps(None, lambda tangent, *_: tangent.astype(jnp.float32), None)
