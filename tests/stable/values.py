"""Between STensors of either framework and arrays of mpmath numbers."""

import contextlib

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import torch

from lowbit import STensor

NAMESPACES = {"torch": torch, "jax": jnp}
slow_in_jax = pytest.mark.parametrize(
    "xp", ["torch", pytest.param("jax", marks=pytest.mark.whole)], indirect=True
)
_ldexp = np.frompyfunc(lambda m, e: mpmath.mpmathify(m) * mpmath.ldexp(1, e), 2, 1)


@contextlib.contextmanager
def precision(dtype):
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", np.dtype(dtype) in (np.float64, np.complex128))
    try:
        with mpmath.workprec(200):
            yield
    finally:
        jax.config.update("jax_enable_x64", before)


def exact(s):
    """The stored values, as an array of mpmath numbers."""
    if not isinstance(s, STensor):
        return np.asarray(_ldexp(np.array(s.tolist(), object), 0))
    if "complex" in str(s.dtype):
        return np.asarray(exact(s.real) + exact(s.imag) * 1j)
    return np.asarray(
        _ldexp(np.array(s.data.tolist(), object), np.array(s.exponent.tolist(), object))
    )


def draw(random, xp, shape, dtype="float32", reach=10_000, zeros=0.15, signs=True):
    """An STensor with signs, zeros, and exponents both near each other and far apart."""

    def mantissas():
        return random.uniform(0.5, 1, shape) * (random.choice([-1, 1], shape) if signs else 1)

    data = mantissas() + 1j * mantissas() if "complex" in dtype else mantissas()
    data = np.asarray(data * (random.random(shape) >= zeros), dtype)
    centres = random.integers(-reach, reach + 1, 3)
    scale = np.asarray(random.choice(centres, shape) + random.integers(-3, 4, shape), np.int32)
    return STensor(xp.asarray(data), xp.asarray(scale))


def assert_near(found, wanted, tolerance, scale=None):
    """Each entry, relative to its own size or to `scale`."""
    found = found if isinstance(found, np.ndarray) else exact(found)
    wanted = np.asarray(wanted, object)
    assert found.shape == wanted.shape
    scales = np.broadcast_to(np.asarray(wanted if scale is None else scale, object), wanted.shape)
    for x, y, size in zip(found.flat, wanted.flat, scales.flat):
        same = x == y or (mpmath.isnan(x) and mpmath.isnan(y))
        near = abs(x - y) <= tolerance * abs(size) < mpmath.inf  # Or all would be near to inf.
        assert same or near, (mpmath.nstr(x, 18), mpmath.nstr(y, 18))


def two_to(power):
    return mpmath.ldexp(1, power)
