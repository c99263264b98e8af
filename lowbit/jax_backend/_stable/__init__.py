"""STensor in JAX."""

from lowbit.jax_backend._stable import _autoray, _methods  # noqa: F401
from lowbit.jax_backend._stable._array import STensor

__all__ = ["STensor"]

_autoray.register()
