"""Primitives that take numbers apart and put them together. Only the interpreter runs them.

They let a program with no limit on its exponents take and give ordinary arrays. The operands of
each have one shape. ``frexp(ldexp(m, e) ** 2)`` takes 0.75 and 500, and gives 0.5625 and 1000: the
numbers between them exist only in the interpreter.
"""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

# What an overflowed cotangent stands for: times zero it is zero, and otherwise still too large.
_HUGE_EXPONENT = 2**27

_ldexp_p = Primitive("lowbit_ldexp")
_frexp_p = Primitive("lowbit_frexp")
_channels_p = Primitive("lowbit_channels")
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
for _primitive in (_ldexp_p, _frexp_p, _channels_p):
    batching.primitive_batchers[_primitive] = functools.partial(_batch, _primitive)
    _primitive.def_impl(_outside)
    mlir.register_lowering(_primitive, _outside)
