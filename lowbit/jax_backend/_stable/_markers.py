"""Primitives that take numbers apart and put them together. Only the interpreter runs them.

They let a program with no limit on its exponents take and give ordinary arrays. The operands of
each have one shape. ``frexp(ldexp(m, e) ** 2)`` takes 0.75 and 500, and gives 0.5625 and 1000: the
numbers between them exist only in the interpreter. The exponential of a matrix is here too, as its
rule is no jaxpr that JAX could differentiate.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._stable._primitives import matrix_exp
from lowbit.stable._numbers import from_plain

# What an overflowed cotangent stands for: times zero it is zero, and otherwise still too large.
_HUGE_EXPONENT = 2**27

_ldexp_p = Primitive("lowbit_ldexp")
_frexp_p = Primitive("lowbit_frexp")
_channels_p = Primitive("lowbit_channels")
_expm_p = Primitive("lowbit_expm")
_expm_slope_p = Primitive("lowbit_expm_slope")
_frexp_p.multiple_results = _channels_p.multiple_results = True


def ldexp(x: jax.Array, shift: jax.Array) -> jax.Array:
    return _ldexp_p.bind(x, shift)


def frexp(x: jax.Array) -> list[jax.Array]:
    """The mantissas and the exponents, as they are stored. Neither has a derivative."""
    return _frexp_p.bind(x)


def channels(tangent: jax.Array, first: jax.Array, second: jax.Array) -> list[jax.Array]:
    """Floats a and b with ``tangent = a * 2**first + b * 2**second``, of which b is zero.

    Each of their cotangents tells the whole of the true one, and the transpose reads whichever
    has not left the range of plain floats.
    """
    return _channels_p.bind(tangent, first, second)


def expm(a: jax.Array) -> jax.Array:
    return _expm_p.bind(a)


def _plain_expm(a: jax.Array) -> jax.Array:
    """For a constant that a stabilized function has JAX compute while it is traced."""
    return matrix_exp(None, from_plain(ARRAYS, a)).plain().astype(a.dtype)


def _blocks(a: jax.Array, corner: jax.Array) -> jax.Array:
    return jnp.block([[a, corner], [jnp.zeros_like(a), a]])


def _size(x: jax.Array) -> jax.Array:
    largest = jax.lax.stop_gradient(jnp.abs(x).max((-2, -1), keepdims=True, initial=0))
    return jnp.where(largest == 0, 1, largest).astype(x.dtype)


def expm_slope_by_blocks(a: jax.Array, direction: jax.Array) -> jax.Array:
    """The derivative along E is the upper right block of the exponential of [[A, E], [0, A]]."""
    size, n = _size(direction), a.shape[-1]
    return expm(_blocks(a, direction / size))[..., :n, n:] * size


def _expm_curvature(tangent: jax.Array, a: jax.Array, direction: jax.Array) -> jax.Array:
    size, n = _size(direction), a.shape[-1]
    moved = _blocks(tangent, jnp.zeros_like(a))
    return _expm_slope_p.bind(_blocks(a, direction / size), moved)[..., :n, n:] * size


def _transpose_expm_slope(cotangent: Any, a: jax.Array, _: object) -> list[Any]:
    return [None, None if isinstance(cotangent, ad.Zero) else _expm_slope_p.bind(a.mT, cotangent)]


def _transpose_ldexp(cotangent: Any, _: object, shift: jax.Array) -> list[Any]:
    return [None if isinstance(cotangent, ad.Zero) else ldexp(cotangent, shift), None]


def _transpose_channels(cotangents: Any, _: object, first: jax.Array, second: jax.Array) -> Any:
    a, b = map(ad.instantiate_zeros, cotangents)
    usable = jnp.isfinite(b) & (jnp.abs(b) >= jnp.finfo(b.dtype).tiny)
    mantissa = jnp.where(jnp.isfinite(a), a, jnp.where(usable, b, jnp.sign(a)))
    shift = jnp.where(jnp.isfinite(a), -first, jnp.where(usable, -second, _HUGE_EXPONENT))
    return [ldexp(mantissa, shift), None, None]


def _frexp_jvp(primals: Any, tangents: Any) -> Any:
    results = frexp(*primals)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _channels_jvp(primals: Any, tangents: Any) -> Any:
    return channels(*primals), channels(ad.instantiate_zeros(tangents[0]), *primals[1:])


def _batch(primitive: Primitive, operands: Any, axes: Any) -> Any:
    size = next(x.shape[axis] for x, axis in zip(operands, axes) if axis is not None)
    results = primitive.bind(*(batching.bdim_at_front(x, a, size) for x, a in zip(operands, axes)))
    return results, [0] * len(results) if primitive.multiple_results else 0


def _outside(*_: object) -> NoReturn:
    """Reached through a jitted function whose trace was kept from inside `stabilize`."""
    raise TypeError("jax.numpy takes an STensor only inside stabilize(fn): wrap the function")


def _like(x: jax.core.ShapedArray, dtype: str | None = None) -> jax.core.ShapedArray:
    return x.update(dtype=jnp.dtype(dtype or x.dtype), weak_type=False)


_ldexp_p.def_abstract_eval(lambda x, shift: _like(x))
_frexp_p.def_abstract_eval(lambda x: [_like(x), _like(x, "int32")])
_channels_p.def_abstract_eval(lambda x, first, second: [_like(x)] * 2)
ad.defjvp(_ldexp_p, lambda tangent, x, shift: ldexp(tangent, shift), None)
ad.primitive_jvps.update({_frexp_p: _frexp_jvp, _channels_p: _channels_jvp})
ad.primitive_transposes.update({_ldexp_p: _transpose_ldexp, _channels_p: _transpose_channels})
_expm_p.def_abstract_eval(_like)
_expm_slope_p.def_abstract_eval(lambda a, direction: _like(a))
ad.defjvp(_expm_p, lambda tangent, a: _expm_slope_p.bind(a, tangent))
ad.defjvp(_expm_slope_p, _expm_curvature, lambda tangent, a, _: _expm_slope_p.bind(a, tangent))
ad.primitive_transposes[_expm_slope_p] = _transpose_expm_slope
for _primitive in (_ldexp_p, _frexp_p, _channels_p, _expm_p, _expm_slope_p):
    batching.primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    _primitive.def_impl(_outside)
    mlir.register_lowering(_primitive, _outside)
mlir.register_lowering(_expm_p, mlir.lower_fun(_plain_expm, multiple_results=False))
