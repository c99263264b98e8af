"""The dtypes that an STensor can have in JAX, and numbers as pytrees."""

from __future__ import annotations

from typing import TYPE_CHECKING, Union

import jax
import jax.numpy as jnp
import numpy as np

from lowbit.stable._numbers import Complex, Number, Real

if TYPE_CHECKING:
    from typing_extensions import TypeIs

DType = np.dtype[np.generic]
Value = Union[Number, jax.Array]
"""What a variable holds in a stabilized function. Floats are numbers, and the rest arrays."""

_DTYPES = jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64, jnp.complex64, jnp.complex128
PRECISION: dict[DType, DType] = {np.dtype(x): jnp.finfo(x).dtype for x in _DTYPES}
"""The dtypes that an STensor can have, and that of each one's parts."""


def is_float(x: object) -> bool:
    """Of an array or an abstract one."""
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype in PRECISION


def working(dtype: DType) -> DType:
    return np.dtype(np.float64 if PRECISION[dtype] == np.float64 else np.float32)


def is_number(x: object) -> TypeIs[Number]:
    return isinstance(x, (Real, Complex))


jax.tree_util.register_pytree_node(
    Real, lambda x: ((x.mantissa, x.exponent), x.backend), lambda on, parts: Real(on, *parts)
)
jax.tree_util.register_pytree_node(
    Complex, lambda x: ((x.real, x.imag), None), lambda _, parts: Complex(*parts)
)
