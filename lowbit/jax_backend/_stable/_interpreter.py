"""Evaluates a jaxpr with no limit on the exponent of any float in it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Callable

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from lowbit.jax_backend import _equations
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._stable._dtypes import (
    PRECISION,
    is_float,
    to_plain,
    working,
)
from lowbit.jax_backend._stable._primitives import ADAPTERS, is_number
from lowbit.stable._errors import exponent_overflow, no_rule
from lowbit.stable._numbers import Complex, Number, Real, from_plain, number, where
from lowbit.stable._portable import FLOAT32, FLOAT64, OVERFLOW_EXPONENT

CALLS = _equations.CALLS | {"custom_vmap_call", "lowbit_unlimited"}
CONTROL_FLOW = ("cond", "custom_linear_solve", "scan", "while")

# Of the primitives that may lack a rule, those that mean the same in any float dtype.
_POINTWISE = frozenset(
    [
        "sin",
        "cos",
        "tan",
        "asin",
        "acos",
        "atan",
        "sinh",
        "cosh",
        "tanh",
        "asinh",
        "acosh",
        "atanh",
        "exp2",
        "expm1",
        "log1p",
        "logistic",
        "atan2",
        "rem",
        "lgamma",
        "digamma",
        "polygamma",
        "zeta",
        "igamma",
        "igammac",
        "igamma_grad_a",
        "erf_inv",
        "bessel_i0e",
        "bessel_i1e",
        "regularized_incomplete_beta",
    ]
)
_ANY_DTYPE = _POINTWISE | frozenset(
    [
        "fft",
        "qr",
        "geqrf",
        "geqp3",
        "householder_product",
        "ormqr",
        "hessenberg",
        "schur",
        "tridiagonal",
        "tridiagonal_solve",
        "cholesky_update",
        "symmetric_product",
    ]
)
_with_float64 = vars(jax if hasattr(jax, "enable_x64") else jax.experimental)["enable_x64"]


def _bind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    bound = primitive.get_bind_params(params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def _conformed(x: Any, aval: Any) -> Any:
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
    primitive: Any, params: Any, avals: Any, native: bool, *operands: Any
) -> list[Any] | None:
    results = ADAPTERS[primitive.name](primitive, *operands, **dict(params))
    if results is NotImplemented:
        return None
    results = results if primitive.multiple_results else [results]
    return [_conformed(x, aval) for x, aval in zip(results, avals)]


def _normal(values: Sequence[Any]) -> list[Any]:
    """In the one structure that every turn of a loop, and every branch, can give."""
    return [x.normal() if is_number(x) else x for x in values]


def _control_flow(primitive: Any, params: Any, avals: Any, native: bool, *xs: Any) -> Any:
    params, run = dict(params), Interpreter(native, eager=False).run
    if primitive.name == "cond":
        branches = [lambda *ys, b=b: _normal(run(b, ys)) for b in params["branches"]]
        return lax.switch(xs[0], branches, *xs[1:])
    if primitive.name == "custom_linear_solve":
        matvec, vecmat, solve, transposed = params["const_lengths"]
        start = matvec + vecmat
        operands = (*xs[start : start + solve], *xs[start + solve + transposed :])
        return run(params["jaxprs"].solve, operands)
    if primitive.name == "while":
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return _while(
            lambda state: run(params["cond_jaxpr"], (*xs[:first], *state))[0],
            lambda state: _normal(run(params["body_jaxpr"], (*xs[first:second], *state))),
            _normal(xs[second:]),
        )
    first, carried = _equations.operand_counts(params)

    def step(state: Any, inputs: Any) -> Any:
        results = run(params["jaxpr"], (*xs[:first], *state, *inputs))
        return _normal(results[:carried]), results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    state, ys = lax.scan(
        step, _normal(xs[first : first + carried]), xs[first + carried :], **options
    )
    return [*state, *ys]


def _while(test: Callable[[Any], Any], body: Callable[[Any], Any], start: Any) -> Any:
    """Under vmap the test has an answer for each example, and those that are done stand still."""

    def step(state: Any) -> Any:
        going = test(state)

        def chosen(new: Any, old: Any) -> Any:
            mask = going.reshape(going.shape + (1,) * (new.ndim - going.ndim))
            return (where if is_number(new) else jnp.where)(mask, new, old)

        return list(map(chosen, body(state), state)) if going.ndim else body(state)

    return lax.while_loop(lambda state: jnp.any(test(state)), step, start)


@functools.lru_cache(maxsize=1024)
def _compiled(function: Callable[..., Any], *settings: Any) -> Any:
    return jax.jit(functools.partial(function, *settings))


def _overflowed(values: Sequence[Any]) -> bool:
    parts = [part for x in values if is_number(x) for part in _parts(x)]
    exponents = [x.exponent for x in parts if x.exponent is not None]
    return any(OVERFLOW_EXPONENT in np.asarray(e) for e in exponents)


def _parts(x: Number) -> tuple[Real, ...]:
    return (x.real, x.imag) if isinstance(x, Complex) else (x,)


def _is_frexp(operands: Sequence[Any], avals: Any) -> bool:
    """Its derivatives have its name, but other operands or results."""
    return [type(x) for x in operands] == [Real] and list(map(is_float, avals)) == [True, False]


def _ldexp(x: Real, power: Any) -> Real:
    limits = jnp.iinfo(power.dtype)
    low, high = max(limits.min, 1 - 2**30), min(limits.max, 2**30)
    return x.shifted(jnp.clip(power, low, high).astype(jnp.int32))


class Interpreter:
    """If `eager`, its operands are concrete: it runs an equation at a time, and raises errors."""

    def __init__(self, native: bool, eager: bool) -> None:
        self.native, self.eager = native, eager  # `native` keeps the two paths apart in caches.

    def __call__(self, jaxpr: ClosedJaxpr, *arrays: Any) -> list[Any]:
        """From ordinary arrays to ordinary arrays."""
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            results = self.run(jaxpr, list(map(self._operand, arrays, jaxpr.in_avals)))
            pairs = zip(results, jaxpr.out_avals)
            return [self._plain(x, aval.dtype) if is_number(x) else x for x, aval in pairs]

    def _plain(self, x: Number, dtype: Any) -> Any:
        ready = isinstance(x, Real) and x.exponent is None and x.mantissa.dtype == dtype
        if self.eager and not ready:
            return _compiled(_plain_of, dtype)(x)
        return to_plain(x, dtype)

    def _operand(self, value: Any, aval: Any) -> Any:
        if not isinstance(getattr(aval, "dtype", None), np.dtype) or aval.dtype == jax.float0:
            return value
        if is_float(aval) and isinstance(value, (float, complex)):  # It may be out of range.
            like = Real(ARRAYS, np.zeros((), working(aval.dtype)))
            value = number(value if aval.dtype.kind == "c" else value.real, like)
        elif not isinstance(value, jax.Array):
            value = jnp.asarray(value, aval.dtype)
        return _conformed(value, aval) if is_float(aval) else value

    def run(self, jaxpr: Jaxpr | ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
        """Integers cannot show that they came from floats that did not fit, so the results do."""
        misread: list[Any] = []
        results = self._call(jaxpr, operands, misread)
        if not misread:
            return results
        spoiled = functools.reduce(jnp.logical_or, misread)
        return [where(spoiled, math.nan, x) if is_number(x) else x for x in results]

    def _call(self, jaxpr: Jaxpr | ClosedJaxpr, operands: Sequence[Any], misread: Any) -> list[Any]:
        values = {}
        if isinstance(jaxpr, ClosedJaxpr):
            for name, value in zip(jaxpr.jaxpr.constvars, jaxpr.consts):
                values[name] = self._operand(value, name.aval)
            jaxpr = jaxpr.jaxpr
        values.update(zip(jaxpr.invars, operands))

        def read(atom: Any) -> Any:
            return self._operand(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

        uses = [(place, x) for place, eqn in enumerate(jaxpr.eqns) for x in eqn.invars]
        uses += [(-1, x) for x in jaxpr.outvars]
        last_use = {x: place for place, x in uses if not isinstance(x, Literal)}
        for place, equation in enumerate(jaxpr.eqns):
            results = self._equation(equation, list(map(read, equation.invars)), misread)
            values.update(zip(equation.outvars, results))
            for x in equation.invars:
                if not isinstance(x, Literal) and last_use[x] == place:
                    values.pop(x, None)
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, operands: list[Any], misread: list[Any]) -> list[Any]:
        primitive, params = equation.primitive, equation.params
        avals = tuple(x.aval for x in equation.outvars)
        if primitive.name in CALLS:
            name = _equations.composite_name(equation) or params.get("name")
            if name == "signbit":  # jax.numpy reads the bits, but only the sign's.
                operands = [Real(x.backend, x.mantissa) if type(x) is Real else x for x in operands]
            if name in ("frexp", "Frexp") and _is_frexp(operands, avals):  # These read them too.
                m, e = operands[0].frexp()
                return [Real(ARRAYS, m), e.astype(avals[1].dtype)]
            if name == "Ldexp":
                return [_ldexp(*operands)]
            return self._call(_equations.called(equation), operands, misread)
        if primitive.name == "custom_lin":  # Met only by the probe, which can do without it.
            return [_conformed(jnp.zeros(a.shape, a.dtype), a) for a in avals]
        if primitive.name == "cond" and params.get("branches_platforms"):
            return self._platform_dependent(params, operands)
        if primitive.name == "cond" and self.eager:
            return self.run(params["branches"][int(operands[0])], operands[1:])
        results = None
        if primitive.name in CONTROL_FLOW:
            results = self._step(_control_flow, equation, avals, operands)
        elif primitive.name in ADAPTERS and any(map(is_number, operands)):
            results = self._step(_by_rule, equation, avals, operands)
        if results is None:
            return self._on_plain_floats(equation, avals, operands, misread)
        if self.eager and _overflowed(results) and not _overflowed(operands):
            raise exponent_overflow(primitive.name)
        return results

    def _platform_dependent(self, params: dict[str, Any], operands: list[Any]) -> list[Any]:
        """The branch for any platform is the one made of ordinary primitives."""
        run = Interpreter(self.native, eager=False).run
        pairs = zip(params["branches_platforms"], params["branches"])
        cases = {name: b for names, b in pairs for name in names or ["default"]}
        if "default" in cases:
            return self.run(cases["default"], operands[1:])
        branches = {name: lambda *ys, b=b: _normal(run(b, ys)) for name, b in cases.items()}
        return lax.platform_dependent(*operands[1:], **branches)

    def _step(self, function: Any, equation: Any, avals: Any, operands: list[Any]) -> Any:
        settings = equation.primitive, tuple(equation.params.items()), avals, self.native
        if self.eager:
            return _compiled(function, *settings)(*operands)
        return function(*settings, *operands)

    def _on_plain_floats(self, equation: Any, avals: Any, operands: Any, misread: Any) -> list[Any]:
        """For a primitive without a scale rule."""
        name = equation.primitive.name
        if self.eager and name in _ANY_DTYPE and not jax.config.jax_enable_x64:  # type: ignore[attr-defined]
            with _with_float64(True):
                return self._on_plain_floats(equation, avals, operands, misread)
        wide = name in _ANY_DTYPE and ARRAYS._widest(None) == np.float64
        plain, lost = [], []
        for x, atom in zip(operands, equation.invars):
            if is_number(x):
                dtype = np.promote_types(atom.aval.dtype, float) if wide else atom.aval.dtype
                x, mask = _fitted(x.astype(working(dtype)), dtype, checked=name != "debug_print")
                if self.eager and mask is not None and mask.any():
                    raise no_rule(name, dtype.name)
                lost += [] if self.eager or mask is None else [mask]
            plain.append(x)
        results = _bind(equation.primitive, plain, equation.params)
        if not all(map(is_float, results)):
            misread += [mask.any() for mask in lost]
        for mask in lost:
            mask = mask if name in _POINTWISE else mask.any()
            results = [jnp.where(mask, jnp.nan, x) if is_float(x) else x for x in results]
        return [_conformed(x, aval) for x, aval in zip(results, avals)]


def _plain_of(dtype: Any, x: Number) -> Any:
    return to_plain(x, dtype)


def _fitted(x: Number, dtype: Any, checked: bool) -> tuple[Any, Any]:
    """As plain floats, with NaN of the same sign for those that do not fit; and where those are."""
    plain = to_plain(x, dtype)
    if not checked or all(part.exponent is None for part in _parts(x)):
        return plain, None
    mask = x.unfit(FLOAT64 if PRECISION[dtype] == np.float64 else FLOAT32)
    if dtype == np.float16:
        m = x.real.mantissa
        mask |= (jnp.isinf(plain) & jnp.isfinite(m)) | ((plain == 0) & (m != 0))
    return jnp.where(mask, jnp.copysign(jnp.nan, x.real.mantissa).astype(dtype), plain), mask
