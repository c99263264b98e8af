"""Runs a primitive that has no scale rule on plain floats, and checks both sides of it.

``zeta(x, 2)`` at x = 2**5000 is refused, as no float holds x. At x = 5000 it runs and gives 0 for
2**-5000, which is refused too. Eager code raises. Traced code cannot, and gives NaN.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from lowbit._op import Call
from lowbit.jax_backend import _internals, _register
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._stable._dtypes import (
    PRECISION,
    DType,
    Value,
    conformed,
    is_float,
    is_number,
    refuse_references,
    to_plain,
    working,
)
from lowbit.layers._ops import LINEAR
from lowbit.stable import _losses
from lowbit.stable._errors import lost_result, no_rule
from lowbit.stable._numbers import Number, components
from lowbit.stable._portable import FLOAT32, FLOAT64

# Of the primitives that may lack a rule, those that mean the same in any float dtype.
_POINTWISE = {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "rem", "logistic"}
_POINTWISE |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "exp2", "expm1", "log1p"}
_POINTWISE |= {"lgamma", "digamma", "polygamma", "zeta", "igamma_grad_a"}
_POINTWISE |= {"regularized_incomplete_beta"}
_ANY_DTYPE = _POINTWISE | {"qr", "geqrf", "geqp3", "householder_product", "ormqr", "schur"}
_ANY_DTYPE |= {"hessenberg", "tridiagonal", "tridiagonal_solve"}
_ANY_DTYPE |= {"cholesky_update", "symmetric_product"}
# Each step of these builds on the last, so ordinary operands can take them out of range.
_RECURRENCES = {"tridiagonal_solve", "spsolve"}
_OF_JAX = {x for space in (lax, lax.linalg) for x in vars(space).values() if type(x) is Primitive}
_DTYPE_PARAMETERS = "dtype", "new_dtype", "preferred_element_type"
_SURVEY = "lowbit_survey"  # That of `detect_overflow`.


def only_looks(equation: JaxprEqn) -> bool:
    """Whether no float of the program comes out of it, so that it needs no rule."""
    return equation.primitive.name.startswith(("debug_", _SURVEY))


def made(equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    """For one that takes no floats. float16 holds few integers, so it is made by way of float32."""
    refuse_references(x.aval for x in equation.outvars)
    params = dict(equation.params)
    if equation.primitive.name in ("iota", "convert_element_type", "dot_general"):
        narrow = [name for name in _DTYPE_PARAMETERS if params.get(name) == np.dtype("float16")]
        params.update(dict.fromkeys(narrow, np.dtype("float32")))
    return _as_values(_internals.bind(equation, operands, params), equation)


def run(
    equation: JaxprEqn, operands: Sequence[Value], eager: bool
) -> tuple[list[Value], list[jax.Array]]:
    """The results, and flags of the losses that they cannot show as they are not all floats."""
    refuse_references(x.aval for x in equation.outvars)
    name = equation.primitive.name
    wide = name in _ANY_DTYPE and ARRAYS._widest(None) == np.float64
    if eager and name in _ANY_DTYPE and not wide:
        with _internals.with_float64():
            return run(equation, operands, eager)
    plain, unfit = [], []
    for x, variable in zip(operands, equation.invars):
        if is_number(x):
            dtype = variable.aval.dtype  # type: ignore[attr-defined]
            dtype = np.promote_types(dtype, float) if wide else dtype
            x, mask = _fitted(x.astype(working(dtype)), dtype, name)
            if eager and mask is not None and mask.any():
                raise no_rule(name, dtype.name)
            unfit += [] if eager or mask is None else [mask]
        plain.append(x)
    results = _internals.bind(equation, plain, equation.params)
    results = [_checked(equation, plain, x, eager) if is_float(x) else x for x in results]
    misread = [] if all(map(is_float, results)) else [mask.any() for mask in unfit]
    for mask in unfit:
        mask = mask if name in _POINTWISE else mask.any()
        results = [jnp.where(mask, jnp.nan, x) if is_float(x) else x for x in results]
    return _as_values(results, equation), misread


def _as_values(results: Sequence[jax.Array], equation: JaxprEqn) -> list[Value]:
    avals: list[Any] = [x.aval for x in equation.outvars]
    return list(map(conformed, results, avals))


def _is_known(equation: JaxprEqn) -> bool:
    """Whether it is no code of a user's, and holds none."""
    name = equation.primitive.name
    listed = name in _ANY_DTYPE or name in _RECURRENCES or name.startswith("lowbit_")
    return (listed or equation.primitive in _OF_JAX) and not _internals.jaxprs_in(equation)


def _checked(
    equation: JaxprEqn, operands: Sequence[Any], result: jax.Array, eager: bool
) -> jax.Array:
    name, floats = equation.primitive.name, list(filter(is_float, operands))
    if not _is_known(equation):
        _warn_if(_losses.suspect(jnp, floats, result), name, eager)
        return result
    declared = _register.declaration(equation, operands)
    if declared and declared[0] is LINEAR:
        mask = _lost_in_packed_product(declared[1], result, eager)
    else:
        mask = _losses.lost(jnp, name, floats, result, name in _POINTWISE, degree=2)
    if mask is None:
        return result
    if name in _RECURRENCES:
        finite = functools.reduce(operator.and_, (jnp.isfinite(x).all() for x in floats))
        fading = _losses.lost(jnp, name, [jnp.nan_to_num(result)], result, False, degree=2)
        mask |= fading | (finite & jnp.isinf(result))
    if eager and mask.any():
        raise lost_result(name, result.dtype.name)
    return result if eager else jnp.where(mask, jnp.nan, result)


def _lost_in_packed_product(call: Call[Any], result: jax.Array, eager: bool) -> jax.Array:
    """The weight is dequantized only if some result is suspect."""

    def look() -> Any:
        weight = LINEAR.weight(ARRAYS, call)
        return _losses.lost_in_packed_product(jnp, call.arrays, weight, result)

    suspect = ~jnp.isfinite(result) | (abs(result) < jnp.finfo(result.dtype).smallest_normal)
    if eager:
        return look() if suspect.any() else suspect
    return lax.cond(suspect.any(), look, lambda: suspect)


def _warn_if(flag: jax.Array, name: str, eager: bool) -> None:
    warn = functools.partial(_losses.warn_of_unknown, name)
    if not eager:
        lax.cond(flag, lambda: jax.debug.callback(warn), lambda: None)
    elif flag:
        warn()


def _fitted(x: Number, dtype: DType, name: str) -> tuple[jax.Array, jax.Array | None]:
    """As plain floats, with NaN of the same sign for those that do not fit; and where those are."""
    plain = to_plain(dtype, x)
    if name == "debug_print" or all(part.exponent is None for part in components(x)):
        return plain, None
    if name == _SURVEY:  # A number that is only too large is no inf.
        m = x.real.mantissa
        largest = (jnp.sign(m) * jnp.finfo(dtype).max).astype(dtype)
        return jnp.where(jnp.isinf(plain) & jnp.isfinite(m), largest, plain), None
    mask = x.unfit(FLOAT64 if PRECISION[dtype] == np.float64 else FLOAT32)
    if dtype == np.float16:
        m = x.real.mantissa
        mask |= (jnp.isinf(plain) & jnp.isfinite(m)) | ((plain == 0) & (m != 0))
    return jnp.where(mask, jnp.copysign(jnp.nan, x.real.mantissa).astype(dtype), plain), mask
