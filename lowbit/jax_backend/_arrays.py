"""The array operations that shared code does on JAX arrays."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from lowbit.backend import Backend


class Arrays(Backend):
    """The backend without its primitive, which is itself built on this."""

    name = "jax"
    xp = jnp
    mutable = False

    def owns(self, x: object) -> bool:
        return isinstance(x, jax.Array)

    def bitcast(self, x: Any, dtype: Any) -> Any:
        return jax.lax.bitcast_convert_type(x, dtype)

    def dtype(self, name: str) -> Any:
        dtype = None if name.startswith("float6_") else getattr(jnp, name, None)  # XLA has no FP6.
        return dtype if dtype is None or jax.dtypes.canonicalize_dtype(dtype) == dtype else None

    def dtype_name(self, x: Any) -> str:
        return x.dtype.name

    def device(self, x: Any) -> Any:
        return None

    def is_concrete(self, x: Any) -> bool:
        # Inside a trace, an operation on a constant is traced too.
        return (
            not isinstance(x, jax.core.Tracer)
            and not isinstance(jnp.zeros(()) + 0, jax.core.Tracer)
            and [device.platform for device in x.devices()] == ["cpu"]
        )


ARRAYS = Arrays()
