"""The STensor kernels on JAX arrays: the core's custom call, or the portable path."""

from __future__ import annotations

import math
from typing import Any, Callable

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax

from lowbit.jax_backend._arrays import ARRAYS
from lowbit.stable._machine import MATMUL, TO_PLAIN, Machine, State
from lowbit.stable._numbers import Complex, Number, Real
from lowbit.stable._portable import Parts

PRECISION = {
    np.dtype(dtype): np.dtype(part)
    for dtype, part in [
        *((real, real) for real in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)),
        (jnp.complex64, jnp.float32),
        (jnp.complex128, jnp.float64),
    ]
}
"""The dtypes that an STensor can have, and that of each one's parts."""


def is_float(x: Any) -> bool:
    """Of an array or an abstract one."""
    dtype = getattr(x, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype in PRECISION


def working(dtype: Any) -> Any:
    return np.dtype(np.float64 if PRECISION[dtype] == np.float64 else np.float32)


def to_plain(x: Number, dtype: Any) -> Any:
    return x.plain().astype(dtype)


def _repeated(part: Parts, shape: tuple[int, ...]) -> Parts:
    """Short of `shape` by leading axes at most. An empty array stands for no exponents."""
    m, e = part
    ready = m.shape == shape[len(shape) - m.ndim :] and (e is None or e.shape == m.shape)
    if not ready:
        m, e = jnp.broadcast_to(m, shape), None if e is None else jnp.broadcast_to(e, shape)
    return m, jnp.zeros(0, jnp.int32) if e is None else e.astype(jnp.int32)


class JaxMachine(Machine):
    special = jax.scipy.special

    def __init__(self, in_core: bool) -> None:
        super().__init__(ARRAYS)
        self.in_core = in_core

    def native(self, operation: int, a: Parts, b: Parts | None) -> Parts | None:
        if not self.in_core:
            return None
        b = b or (jnp.zeros(0, a[0].dtype), None)
        if operation == MATMUL:
            shape = (*a[0].shape[:2], b[0].shape[2])
            operands = (*_repeated(a, a[0].shape), *_repeated(b, b[0].shape))
        else:
            given = (*a, *b) if operation > TO_PLAIN else a
            shape = jnp.broadcast_shapes(*(x.shape for x in given if x is not None))
            operands = (
                *_repeated(a, shape),
                *_repeated(b, shape if operation > TO_PLAIN else (0,)),
            )
        if math.prod(shape) == 0:
            return None
        results = (
            jax.ShapeDtypeStruct(shape, a[0].dtype),
            jax.ShapeDtypeStruct((0,) if operation == TO_PLAIN else shape, jnp.int32),
        )
        m, e = jax.ffi.ffi_call("lowbit_stable", results)(*operands, operation=np.int32(operation))
        return m, None if operation == TO_PLAIN else e

    def widest(self, like: Any) -> Any:
        return jax.dtypes.canonicalize_dtype(jnp.float64)

    def complex(self, real: Any, imag: Any) -> Any:
        return lax.complex(real, imag)

    def scatter(self, base: Any, index: Any, updates: Any, largest: bool) -> Any:
        return base.at[index].max(updates) if largest else base.at[index].add(updates)

    def choose(self, flag: Any, yes: Callable[[], State], no: Callable[[], State]) -> State:
        return lax.cond(flag, yes, no)

    def fold(self, count: int, step: Callable[[Any, State], State], state: State) -> State:
        return lax.fori_loop(0, count, step, state) if count else state

    def dot(self, a: Any, b: Any) -> Any:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


IN_CORE, PORTABLE = JaxMachine(True), JaxMachine(False)

jax.tree_util.register_pytree_node(
    Real, lambda x: ((x.mantissa, x.exponent), x.machine), lambda on, parts: Real(on, *parts)
)
jax.tree_util.register_pytree_node(
    Complex, lambda x: ((x.real, x.imag), None), lambda _, parts: Complex(*parts)
)
