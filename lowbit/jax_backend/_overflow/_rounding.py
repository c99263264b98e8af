"""A narrow run in a format that JAX can't compute in, or that the program does not name.

For E4M3, the function is traced in bfloat16, which only *stands in*: it shows which values follow
the model, and which the code casts to float32. The former are computed in float32 and then rounded.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from lowbit.formats import Format
from lowbit.rounding import round_to

_MASK = 2.0**120  # A constant so large is made from the end of its dtype, as a mask is.


class Rounding(NamedTuple):
    fmt: Format
    stand_ins: frozenset[str]  # The dtypes whose values are rounded to `fmt`.

    def number(self, value: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
        """What is left of a literal. The ends of its dtype stand for those of the format."""
        x, fmt = value.astype(np.float64), self.fmt
        size = np.where(abs(x) == float(jnp.finfo(value.dtype).tiny), fmt.min_normal, abs(x))
        size = np.where(np.isfinite(size) & (size >= _MASK), np.minimum(size, fmt.max), size)
        size = np.where(size >= fmt.max + fmt.ulp(fmt.max) / 2, math.inf, np.minimum(size, fmt.max))
        return np.asarray(np.copysign(np.where(size <= fmt.min_subnormal / 2, 0, size), x))

    def with_masks(self, x: jax.Array) -> jax.Array:
        """An argument or a constant, whose masks are now the format's."""
        end = min(self.fmt.max, float(jnp.finfo(x.dtype).max))
        return jnp.where(jnp.isfinite(x) & (x <= -max(_MASK, end)), -end, x)

    def array(self, x: jax.Array) -> jax.Array:
        """An inf or a NaN stays, though the format may have none: a softmax starts from -inf."""
        fmt, finite = self.fmt, jnp.isfinite(x)
        if fmt._is_narrow:
            return jnp.where(finite, round_to(jnp.where(finite, x, 0), fmt), x)
        info = jnp.finfo(x.dtype)
        x = lax.reduce_precision(x, info.nexp, min(fmt.mantissa_bits, info.nmant))
        x = jnp.where(abs(x) > min(fmt.max, float(info.max)), x * math.inf, x)
        return jnp.where(abs(x) < fmt.min_subnormal, x * 0, x)


def as_dtype(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    return x if x.dtype == dtype else lax.convert_element_type(x, dtype)
