"""Evaluates a jaxpr with no limit on the exponent of any float in it.

For ``log(sin(x) * exp(x))`` at 1000, `x` becomes a `Real`. `exp`, `mul` and `log` have rules in
`_primitives`, so 2**1442 passes between them unharmed. `sin` has none: it runs on plain floats,
which is an error, or NaN in traced code, if its operand does not fit them.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive

from lowbit import _native
from lowbit.jax_backend import _internals
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._internals import Flow, flow_of
from lowbit.jax_backend._stable._dtypes import PRECISION, DType, Value, is_float, is_number, working
from lowbit.jax_backend._stable._primitives import ADAPTERS, ldexp
from lowbit.jax_backend._walk import Path, Walk, rebuild
from lowbit.stable._errors import exponent_overflow, no_rule
from lowbit.stable._numbers import Complex, Number, Real, components, from_plain, number, where
from lowbit.stable._portable import FLOAT32, FLOAT64, OVERFLOW_EXPONENT

CALLS = _internals.CALLS | {"custom_vmap_call", "lowbit_unlimited"}

# Of the primitives that may lack a rule, those that mean the same in any float dtype.
_POINTWISE = {"sin", "cos", "tan", "asin", "acos", "atan", "atan2", "rem", "logistic"}
_POINTWISE |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "exp2", "expm1", "log1p"}
_POINTWISE |= {"lgamma", "digamma", "polygamma", "zeta", "igamma", "igammac", "igamma_grad_a"}
_POINTWISE |= {"erf_inv", "bessel_i0e", "bessel_i1e", "regularized_incomplete_beta"}
_ANY_DTYPE = _POINTWISE | {"fft", "qr", "geqrf", "geqp3", "householder_product", "ormqr", "schur"}
_ANY_DTYPE |= {"hessenberg", "tridiagonal", "tridiagonal_solve"}
_ANY_DTYPE |= {"cholesky_update", "symmetric_product"}


def evaluate(jaxpr: ClosedJaxpr, *arrays: jax.Array, eager: bool) -> list[jax.Array]:
    """If `eager`, the arrays are concrete: it runs an equation at a time, and raises errors."""

    def plain(x: Number, dtype: DType) -> jax.Array:
        ready = isinstance(x, Real) and x.exponent is None and x.mantissa.dtype == dtype
        return _staged(eager and not ready, _to_plain, dtype)(x)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        results = _run(jaxpr, *map(_value, arrays, jaxpr.in_avals), eager=eager)
        return [plain(x, a.dtype) if is_number(x) else x for x, a in zip(results, jaxpr.out_avals)]


def _run(jaxpr: ClosedJaxpr, *operands: Value, eager: bool = False) -> list[Value]:
    """Integers cannot show that they came from floats that did not fit, so the results do."""
    walk = _Interpreter(eager)
    results = walk.run(jaxpr, operands)
    if not walk.misread:
        return results
    spoiled = functools.reduce(jnp.logical_or, walk.misread)
    return [where(spoiled, math.nan, x) if is_number(x) else x for x in results]


class _Interpreter(Walk[Value]):
    calls = CALLS

    def __init__(self, eager: bool) -> None:
        self.eager = eager
        self.misread: list[jax.Array] = []

    def constant(self, value: Any, aval: Any) -> Value:
        return _value(value, aval)

    def call(self, path: Path, operands: list[Any]) -> Sequence[Value]:
        name, avals = _internals.function_name(path[-1]), _avals(path[-1])
        if name == _internals.SIGNBIT:  # jax.numpy reads the bits, but only the sign's.
            operands = [Real(ARRAYS, x.mantissa) if type(x) is Real else x for x in operands]
        # So do frexp and ldexp. The derivatives of frexp have its name, but not its signature.
        signature = [*map(type, operands)], [*map(is_float, avals)]
        if name in _internals.FREXP and signature == ([Real], [True, False]):
            m, e = operands[0].frexp()
            return [Real(ARRAYS, m), e.astype(avals[1].dtype)]
        if name == _internals.LDEXP:
            return [ldexp(*operands)]
        return super().call(path, operands)

    def equation(self, path: Path, operands: list[Any]) -> Sequence[Value]:
        equation, avals, flow = path[-1], _avals(path[-1]), flow_of(path[-1])
        name, params, results = equation.primitive.name, equation.params, None
        if name == _internals.CUSTOM_VJP_TANGENT:  # Met only by the probe, which can do without it.
            return [_conformed(jnp.zeros(a.shape, a.dtype), a) for a in avals]
        if name == "cond" and (cases := _internals.branches_by_platform(params)):
            return self._by_platform(cases, operands[1:])
        if flow and name == "cond" and self.eager:
            return _run(flow.bodies[int(operands[0])].jaxpr, *operands[1:], eager=True)
        if flow:
            results = _staged(self.eager, _control_flow, flow)(*operands)
        elif name == "custom_linear_solve":
            jaxpr, constants, vectors = _internals.solver(params)
            results = _staged(self.eager, _run, jaxpr)(*operands[constants], *operands[vectors])
        elif name in ADAPTERS and any(map(is_number, operands)):
            settings = equation.primitive, tuple(params.items()), avals
            results = _staged(self.eager, _by_rule, *settings)(*operands)
        if results is None:
            return self._on_plain_floats(equation, operands)
        if self.eager and _overflowed(results) and not _overflowed(operands):
            raise exponent_overflow(name)
        return results

    def _by_platform(self, cases: dict[str, ClosedJaxpr], operands: list[Value]) -> list[Value]:
        """The branch for any platform is the one made of ordinary primitives."""
        if "default" in cases:
            return _run(cases["default"], *operands, eager=self.eager)
        branches = {name: lambda *xs, b=b: _normal(_run(b, *xs)) for name, b in cases.items()}
        return lax.platform_dependent(*operands, **branches)

    def _on_plain_floats(self, equation: JaxprEqn, operands: list[Value]) -> list[Value]:
        """For a primitive without a scale rule."""
        name = equation.primitive.name
        wide = name in _ANY_DTYPE and ARRAYS._widest(None) == np.float64
        if self.eager and name in _ANY_DTYPE and not wide:
            with _internals.with_float64():
                return self._on_plain_floats(equation, operands)
        plain, lost = [], []
        for x, aval in zip(operands, _avals(equation, inputs=True)):
            if is_number(x):
                dtype = np.promote_types(aval.dtype, float) if wide else aval.dtype
                x, mask = _fitted(x.astype(working(dtype)), dtype, checked=name != "debug_print")
                if self.eager and mask is not None and mask.any():
                    raise no_rule(name, dtype.name)
                lost += [] if self.eager or mask is None else [mask]
            plain.append(x)
        results = _internals.bind(equation, plain, equation.params)
        if not all(map(is_float, results)):
            self.misread += [mask.any() for mask in lost]
        for mask in lost:
            mask = mask if name in _POINTWISE else mask.any()
            results = [jnp.where(mask, jnp.nan, x) if is_float(x) else x for x in results]
        return list(map(_conformed, results, _avals(equation)))


def _avals(equation: JaxprEqn, inputs: bool = False) -> tuple[Any, ...]:
    return tuple(x.aval for x in (equation.invars if inputs else equation.outvars))


def _staged(eager: bool, function: Callable[..., Any], *settings: Hashable) -> Callable[..., Any]:
    """With its first arguments filled in. Eager code compiles each such step once."""
    if eager:
        return _compiled(_native.enabled, function, *settings)
    return functools.partial(function, *settings)


@functools.lru_cache(maxsize=1024)
def _compiled(_path: bool, function: Callable[..., Any], *settings: Hashable) -> Callable[..., Any]:
    return jax.jit(functools.partial(function, *settings))


def _value(x: Any, aval: Any) -> Value:
    """Of an array or a Python scalar."""
    if not isinstance(getattr(aval, "dtype", None), np.dtype) or aval.dtype == jax.float0:
        return x
    if is_float(aval) and isinstance(x, (float, complex)):  # It may be out of range.
        like = Real(ARRAYS, np.zeros((), working(aval.dtype)))
        x = number(x if aval.dtype.kind == "c" else x.real, like)
    elif not isinstance(x, jax.Array):
        x = jnp.asarray(x, aval.dtype)
    return _conformed(x, aval) if is_float(aval) else x


def _conformed(x: Any, aval: ShapedArray) -> Value:
    """With the precision, the kind and the shape that the jaxpr expects."""
    if not is_float(aval):
        wrong = isinstance(getattr(x, "dtype", None), np.dtype) and x.dtype != aval.dtype
        return x.astype(aval.dtype) if wrong else x
    if not is_number(x):
        x = from_plain(ARRAYS, jnp.asarray(x))
    x = Complex(x.real, x.imag) if aval.dtype.kind == "c" else x.real
    x = x.astype(PRECISION[aval.dtype])
    return x if x.shape == x.imag.shape == aval.shape else x.broadcast_to(aval.shape)


def _by_rule(
    primitive: Primitive,
    params: Sequence[tuple[str, Any]],
    avals: Sequence[ShapedArray],
    *operands: Value,
) -> list[Value] | None:
    adapter, takes_complex = ADAPTERS[primitive.name]
    if not takes_complex and any(isinstance(x, Complex) for x in operands):
        return None
    found = adapter(primitive, *operands, **dict(params))
    results = found if isinstance(found, (list, tuple)) else [found]
    return None if found is NotImplemented else list(map(_conformed, results, avals))


def _normal(values: Sequence[Value]) -> list[Value]:
    """In the one structure that every turn of a loop, and every branch, can give."""
    return [x.normal() if is_number(x) else x for x in values]


def _control_flow(flow: Flow, *operands: Value) -> list[Value]:
    def body(number: int, changing: list[Value], _: None) -> tuple[list[Value], None]:
        jaxpr, start, stop = flow.bodies[number]
        results = _run(jaxpr, *operands[start:stop], *changing)
        joined = flow.carried if flow.name == "scan" else len(results)
        return [*_normal(results[:joined]), *results[joined:]], None

    ready, carry = list(operands), slice(flow.first, flow.first + flow.carried)
    ready[carry] = _normal(ready[carry])
    return rebuild(flow, ready, body, None)[0]


def _overflowed(values: Sequence[Value]) -> bool:
    exponents = [part.exponent for x in values if is_number(x) for part in components(x)]
    return any(e is not None and OVERFLOW_EXPONENT in np.asarray(e) for e in exponents)


def _to_plain(dtype: DType, x: Number) -> jax.Array:
    return x.plain().astype(dtype)


def _fitted(x: Number, dtype: DType, checked: bool) -> tuple[jax.Array, jax.Array | None]:
    """As plain floats, with NaN of the same sign for those that do not fit; and where those are."""
    plain = _to_plain(dtype, x)
    if not checked or all(part.exponent is None for part in components(x)):
        return plain, None
    mask = x.unfit(FLOAT64 if PRECISION[dtype] == np.float64 else FLOAT32)
    if dtype == np.float16:
        m = x.real.mantissa
        mask |= (jnp.isinf(plain) & jnp.isfinite(m)) | ((plain == 0) & (m != 0))
    return jnp.where(mask, jnp.copysign(jnp.nan, x.real.mantissa).astype(dtype), plain), mask
