"""The operators and methods of JAX's STensor: those of an array, and torch's names beside them."""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np

from lowbit.jax_backend._stable._array import STensor, constant, is_array, operate
from lowbit.jax_backend._stable._calls import call

_TORCH_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}
_SCALARS = (int, float, complex)


def _exact(value: object, like: STensor) -> Any:
    """JAX would round a Python scalar to the range of its dtype."""
    value = value.item() if isinstance(value, np.generic) else value
    return constant(value, like) if isinstance(value, _SCALARS) else value


def _keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_TORCH_KEYWORDS.get(name, name): value for name, value in kwargs.items()}


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: STensor, *args: Any, **kwargs: Any) -> Any:
        kwargs = _keywords(kwargs)
        if all(x is None or isinstance(x, (int, float, str)) for x in (*args, *kwargs.values())):
            return operate(function, (self,), args, kwargs)
        return call(function, self, *args, **kwargs)

    return method


def _of_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a method whose arguments are all values."""

    def method(self: STensor, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = jax.tree.map(
            lambda x: _exact(x, self), (args, kwargs), is_leaf=lambda x: isinstance(x, STensor)
        )
        if not kwargs and all(map(is_array, args)):
            return operate(function, (self, *args))
        return call(function, self, *args, **kwargs)

    return method


def _operator(function: Callable[[Any, Any], Any], reflected: bool) -> Callable[..., Any]:
    def method(self: STensor, other: object) -> Any:
        if function is operator.pow and type(other) is int and not reflected:
            return operate(function, (self,), (other,))
        array = _exact(other, self)
        if not is_array(array):
            return NotImplemented
        return operate(function, (array, self) if reflected else (self, array))

    return method


def _moving(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: STensor, *args: Any, **kwargs: Any) -> Any:
        return self._moved(lambda x: function(x, *args, **_keywords(kwargs)))

    return method


def _norm(x: jax.Array, p: Any = 2, axis: int | None = None, keepdims: bool = False) -> jax.Array:
    return jnp.linalg.vector_norm(x, ord=2 if p == "fro" else p, axis=axis, keepdims=keepdims)


def _named(namespace: object, names: str) -> dict[str, Any]:
    return {name: getattr(namespace, name) for name in names.split()}


_METHODS = {
    **_named(
        jnp,
        "abs sign negative reciprocal square sqrt cbrt conj conjugate angle floor ceil trunc round "
        "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh "
        "atanh isnan isinf isfinite all any sum mean var std prod max min amax amin ptp argmax "
        "argmin cumsum cumprod sort argsort trace diag tril triu take astype copy",
    ),
    **_named(jax.nn, "sigmoid relu softmax log_softmax logsumexp"),
    **_named(jax.scipy.special, "erf erfc"),
    **_named(jnp.linalg, "det slogdet matrix_power inv qr svd"),
    "neg": jnp.negative,
    "rsqrt": jax.lax.rsqrt,
    "norm": _norm,
    "logcumsumexp": lambda x, axis: jax.lax.cumlogsumexp(x, axis % x.ndim),
    "inverse": jnp.linalg.inv,
    "to": jnp.astype,
    "clone": jnp.copy,
}
_OF_NUMBERS = {
    **_named(jnp, "add maximum minimum clip hypot atan2 logaddexp matmul dot vdot outer kron"),
    "sub": jnp.subtract,
    "mul": jnp.multiply,
    "div": jnp.divide,
    "mm": jnp.matmul,
    "clamp": jnp.clip,
}
_MOVING = {
    **_named(jnp, "ravel squeeze swapaxes moveaxis diagonal repeat flip roll broadcast_to"),
    "reshape": lambda x, *shape: x.reshape(*shape),
    "transpose": lambda x, *axes: x.transpose(*axes),
    "permute": lambda x, *axes: x.transpose(axes[0] if len(axes) == 1 else axes),
    "flatten": jnp.ravel,
    "unsqueeze": jnp.expand_dims,
    "detach": jax.lax.stop_gradient,
}


class _At:
    """``s.at[index].add(values)`` and its like."""

    def __init__(self, array: STensor, index: object = ()) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: object) -> _At:
        return _At(self._array, index)

    def _update(self, name: str, *values: object, **options: object) -> STensor:
        def update(x: jax.Array, *values: jax.Array) -> jax.Array:
            return getattr(x.at[self._index], name)(*values, **options)

        return call(update, self._array, *(_exact(value, self._array) for value in values))


def _install() -> None:
    members: dict[str, Any] = {}
    for make, functions in ((_method, _METHODS), (_of_numbers, _OF_NUMBERS), (_moving, _MOVING)):
        members.update({name: make(function) for name, function in functions.items()})
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]:
        members[f"__{name}__"] = _operator(getattr(operator, name), False)
        members[f"__r{name}__"] = _operator(getattr(operator, name), True)
    for name in ["lt", "le", "gt", "ge", "eq", "ne"]:
        members[name] = members[f"__{name}__"] = _operator(getattr(operator, name), False)
    for name in ("neg", "pos", "abs"):
        members[f"__{name}__"] = _method(getattr(operator, name))
    members.update(
        pow=members["__pow__"],
        T=property(_moving(jnp.transpose)),
        mT=property(_moving(jnp.matrix_transpose)),
        real=property(_method(jnp.real)),
        imag=property(_method(jnp.imag)),
        at=property(_At),
    )
    for name, member in members.items():
        setattr(STensor, name, member)
    for name in ["get", "set", "add", "subtract", "multiply", "divide", "power", "min", "max"]:
        setattr(_At, name, functools.partialmethod(_At._update, name))


_install()
