"""The overflow utilities in JAX."""

from lowbit.jax_backend._overflow._ops import (  # noqa: F401
    staged,
    survey,
    warn_when_run,
    words_if_known,
)
from lowbit.jax_backend._overflow._watcher import claims, watcher  # noqa: F401

__all__: list[str] = []
