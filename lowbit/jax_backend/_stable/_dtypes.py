"""The dtypes that an STensor can have in JAX, and numbers as pytrees."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Union

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from lowbit.jax_backend import _internals
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.stable._numbers import Complex, Number, Real, from_plain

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


def conformed(x: Any, aval: ShapedArray) -> Value:
    """With the precision, the kind and the shape that the jaxpr expects."""
    if not is_float(aval):
        wrong = isinstance(getattr(x, "dtype", None), np.dtype) and x.dtype != aval.dtype
        return x.astype(aval.dtype) if wrong else x
    if not is_number(x):
        x = from_plain(ARRAYS, jnp.asarray(x))
    x = Complex(x.real, x.imag) if aval.dtype.kind == "c" else x.real
    x = x.astype(PRECISION[aval.dtype])
    return x if x.shape == x.imag.shape == aval.shape else x.broadcast_to(aval.shape)


def to_plain(dtype: DType, x: Number) -> jax.Array:
    return x.plain().astype(dtype)


def refuse_references(avals: Iterable[object]) -> None:
    if any(_internals.is_reference(aval) and is_float(aval) for aval in avals):
        raise TypeError(
            "stabilize cannot follow floats into a jax.Ref, which holds no exponents: pass the "
            "array in, and return its new value"
        )


jax.tree_util.register_pytree_node(
    Real, lambda x: ((x.mantissa, x.exponent), x.backend), lambda on, parts: Real(on, *parts)
)
jax.tree_util.register_pytree_node(
    Complex, lambda x: ((x.real, x.imag), None), lambda _, parts: Complex(*parts)
)
