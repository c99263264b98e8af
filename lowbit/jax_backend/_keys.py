"""A caller's key and offset as the words that the primitive takes."""

from __future__ import annotations

from typing import Any, Union

import jax
import jax.numpy as jnp
import numpy as np

from lowbit._arguments import as_uint64, is_int
from lowbit._typing import Key, Offset

_Checked = Union[jax.Array, np.ndarray]


def checked_key(key: Key) -> _Checked:
    """A JAX key, two uint32 words or an integer scalar array."""
    if key is None:
        raise TypeError(
            "key is missing: JAX has no global generator, so pass key=jax.random.key(seed)"
        )
    if not isinstance(key, (jax.Array, np.ndarray)):
        return _words(as_uint64("key", key, "a JAX key"))
    if is_typed_key(key):
        if key.shape != ():
            raise ValueError(
                f"key must be one key, got shape {key.shape}: use jax.vmap to give each row its own"
            )
    elif not (_is_integer_scalar(key) or (key.shape == (2,) and key.dtype == np.uint32)):
        raise TypeError(
            f"key must be an int or one JAX key (typed, or two uint32 words), got {key.dtype} of "
            f"shape {key.shape}"
        )
    return _words(as_uint64("key", int(key))) if _is_numpy_scalar(key) else key


def checked_offset(offset: Offset) -> _Checked | None:
    """None for zero, two uint32 words or an integer scalar array."""
    if isinstance(offset, jax.Array):
        if not _is_integer_scalar(offset):
            raise TypeError(
                f"offset must be an integer scalar, got {offset.dtype} of shape {offset.shape}"
            )
        return offset
    if is_int(offset) and offset == 0:
        return None
    return _words(as_uint64("offset", offset, "an integer scalar JAX array"))


def stream_words(key: _Checked, offset: _Checked | None) -> jax.Array:
    """uint32 (key high, key low, offset high, offset low), from checked arguments."""
    return jnp.concatenate([_halves(key), _halves(offset)])


def _halves(value: Any) -> jax.Array:
    if value is None:
        return jnp.zeros(2, jnp.uint32)
    if is_typed_key(value):
        words = jax.random.key_data(value)
        if words.shape != (2,):
            raise TypeError(
                f"key must have two words, got {value.dtype} with {words.size}: pass "
                "jax.random.bits(key, (2,), 'uint32'), or make it with impl='threefry2x32'"
            )
        return words
    if value.ndim == 1:
        return value
    if value.dtype.itemsize == 8:
        high = (value >> 32).astype(jnp.uint32)
    else:  # Extended as 64-bit mode would, so that both modes give the same bits.
        high = -(value < 0).astype(jnp.uint32)
    return jnp.stack([high, value.astype(jnp.uint32)])


def _words(number: int) -> np.ndarray:
    return np.array([number >> 32, number & 0xFFFFFFFF], np.uint32)


def is_typed_key(array: _Checked) -> bool:
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _is_integer_scalar(array: _Checked) -> bool:
    return array.shape == () and jax.dtypes.issubdtype(array.dtype, np.integer)


def _is_numpy_scalar(array: _Checked) -> bool:
    """JAX would cut it to 32 bits."""
    return isinstance(array, np.ndarray) and array.ndim == 0
