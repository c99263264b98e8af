"""Whether this thread is tracing a stabilized function, whose floats stand for STensors."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from lowbit.jax_backend._stable._dtypes import is_float
from lowbit.jax_backend._stable._substitutes import substituted

in_stabilize = contextvars.ContextVar("in_stabilize", default=False)


@contextlib.contextmanager
def stabilizing() -> Iterator[None]:
    before = in_stabilize.set(True)
    try:
        with substituted():
            yield
    finally:
        in_stabilize.reset(before)


def is_stabilized() -> bool:
    """Whether what JAX does now goes into a jaxpr that will have no limit on its exponents."""
    return in_stabilize.get() and isinstance(jnp.zeros(()) + 0, jax.core.Tracer)


def is_unlimited(x: jax.Array) -> bool:
    return isinstance(x, jax.core.Tracer) and is_float(x) and is_stabilized()
