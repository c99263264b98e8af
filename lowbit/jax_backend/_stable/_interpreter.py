"""Evaluates a jaxpr with no limit on the exponent of any float in it.

For ``log(sin(x) * exp(x))`` at 1000, `x` becomes a `Real`. `exp`, `mul` and `log` have rules in
`_primitives`, so 2**1442 passes between them unharmed. `sin` has none: it runs on plain floats,
which `_fallback` checks. A rule may also be a function of ordinary arrays, from `_expansions`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, Callable, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive

from lowbit import _native
from lowbit.jax_backend import _internals
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._internals import Flow, flow_of
from lowbit.jax_backend._stable import _fallback
from lowbit.jax_backend._stable._dtypes import (
    DType,
    Value,
    conformed,
    is_float,
    is_number,
    to_plain,
    working,
)
from lowbit.jax_backend._stable._expansions import USER_RULES, expansion
from lowbit.jax_backend._stable._primitives import ADAPTERS, ldexp
from lowbit.jax_backend._walk import Path, Walk, rebuild
from lowbit.stable._errors import exponent_overflow, refused
from lowbit.stable._numbers import Complex, Number, Real, components, number, where
from lowbit.stable._portable import OVERFLOW_EXPONENT

CALLS = _internals.CALLS | {"composite", "custom_vmap_call", "eval_jaxpr", "lowbit_unlimited"}
_STRICT = "lowbit_strict"


class Mode(NamedTuple):
    eager: bool = False
    """The arrays are concrete: it runs an equation at a time, and raises errors."""
    strict: bool = False
    in_rules: frozenset[Primitive] = frozenset()
    """Those whose users' rules it is inside of. A rule may call its own primitive."""

    @property
    def traced(self) -> Mode:
        return self._replace(eager=False)


def strict(function: Callable[..., Any]) -> Callable[..., Any]:
    """As a jitted function whose name asks for that. JAX's transformations keep the name."""

    def named(*operands: jax.Array) -> Any:
        return function(*operands)

    named.__name__ = _STRICT
    return jax.jit(named)


def forget_compiled() -> None:
    _compiled.cache_clear()
    jax.clear_caches()


def evaluate(jaxpr: ClosedJaxpr, *arrays: jax.Array, eager: bool) -> list[jax.Array]:
    def plain(x: Number, dtype: DType) -> jax.Array:
        ready = isinstance(x, Real) and x.exponent is None and x.mantissa.dtype == dtype
        return _staged(eager and not ready, to_plain, dtype)(x)

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        results = _run(jaxpr, Mode(eager), *map(_value, arrays, jaxpr.in_avals))
        return [plain(x, a.dtype) if is_number(x) else x for x, a in zip(results, jaxpr.out_avals)]


def _run(jaxpr: Jaxpr | ClosedJaxpr, mode: Mode, *operands: Value) -> list[Value]:
    """Integers cannot show that they came from floats that did not fit, so the results do."""
    misread: list[jax.Array] = []
    results = _Interpreter(mode, misread).run(jaxpr, operands)
    if not misread:
        return results
    spoiled = functools.reduce(jnp.logical_or, misread)
    return [where(spoiled, math.nan, x) if is_number(x) else x for x in results]


class _Interpreter(Walk[Value]):
    calls = CALLS

    def __init__(self, mode: Mode, misread: list[jax.Array]) -> None:
        self.mode, self.misread = mode, misread

    def constant(self, value: Any, aval: Any) -> Value:
        return _value(value, aval)

    def call(self, path: Path, operands: list[Any]) -> Sequence[Value]:
        name, avals = _internals.function_name(path[-1]), _avals(path[-1])
        if name == _STRICT and not self.mode.strict:
            return _Interpreter(self.mode._replace(strict=True), self.misread).call(path, operands)
        # jax.numpy reads the bits, but only the sign's.
        if name == _internals.SIGNBIT and type(operands[0]) is Real:
            return [jnp.signbit(operands[0].mantissa)]
        # So do frexp and ldexp. The derivatives of frexp have its name, but not its signature.
        signature = [*map(type, operands)], [*map(is_float, avals)]
        if name in _internals.FREXP and signature == ([Real], [True, False]):
            m, e = operands[0].frexp()
            return [Real(ARRAYS, m), e.astype(avals[1].dtype)]
        if name == _internals.LDEXP:
            return [ldexp(*operands)]
        return super().call(path, operands)

    def equation(self, path: Path, operands: list[Any]) -> Sequence[Value]:
        equation, mode = path[-1], self.mode
        primitive, name = equation.primitive, equation.primitive.name
        if name == _internals.CUSTOM_VJP_TANGENT:  # Met only by the probe, which can do without it.
            return [conformed(jnp.zeros(a.shape, a.dtype), a) for a in _avals(equation)]
        takes_floats, excused = any(map(is_number, operands)), primitive in mode.in_rules
        has_floats = takes_floats or any(map(is_float, _avals(equation)))
        if primitive in USER_RULES and has_floats and not excused:
            inside = _Interpreter(mode._replace(in_rules=mode.in_rules | {primitive}), self.misread)
            return inside.run(_expanded(USER_RULES[primitive], equation), operands)
        if takes_floats and (rule := expansion(equation)):
            return self.run(_expanded(rule, equation), operands)
        results = self._by_own_rule(equation, operands)
        if results is not None:
            if mode.eager and _overflowed(results) and not _overflowed(operands):
                raise exponent_overflow(name)
            return results
        if not takes_floats:
            return _fallback.made(equation, operands)
        if mode.strict and not (excused or _fallback.only_looks(equation)):
            raise refused(name)
        results, misread = _fallback.run(equation, operands, mode.eager)
        self.misread += misread
        return results

    def _by_own_rule(self, equation: JaxprEqn, operands: list[Any]) -> list[Value] | None:
        name, params, mode = equation.primitive.name, equation.params, self.mode
        if name == "cond" and (cases := _internals.branches_by_platform(params)):
            return self._by_platform(cases, operands[1:])
        if flow := flow_of(equation):
            if name == "cond" and mode.eager and not mode.strict:
                return self.run(flow.bodies[int(operands[0])].jaxpr, operands[1:])
            results, misread = _staged(mode.eager, _control_flow, flow, mode.traced)(*operands)
            self.misread += misread
            return results
        if name == "custom_linear_solve":
            jaxpr, constants, vectors = _internals.solver(params)
            solve = _staged(mode.eager, _run, jaxpr, mode.traced)
            return solve(*operands[constants], *operands[vectors])
        if name == "shard_map":
            body, mapped = _internals.shard_map_of(params)
            return list(jax.jit(mapped(lambda *xs: tuple(_run(body, mode.traced, *xs))))(*operands))
        if name in ADAPTERS and any(map(is_number, operands)):
            settings = equation.primitive, tuple(params.items()), _avals(equation)
            return _staged(mode.eager, _by_rule, *settings)(*operands)
        return None

    def _by_platform(self, cases: dict[str, ClosedJaxpr], operands: list[Value]) -> list[Value]:
        """The branch for any platform is the one made of ordinary primitives."""
        if "default" in cases:
            return self.run(cases["default"], operands)
        mode = self.mode.traced
        branches = {name: lambda *xs, b=b: _normal(_run(b, mode, *xs)) for name, b in cases.items()}
        return lax.platform_dependent(*operands, **branches)


def _expanded(rule: Callable[..., Any], equation: JaxprEqn) -> ClosedJaxpr:
    """The jaxpr of a rule that is written with ordinary operations."""
    wanted = _avals(equation)

    def function(*operands: jax.Array) -> list[jax.Array]:
        results = jax.tree.leaves(rule(equation.primitive, *operands, **equation.params))
        found, shapes = [jnp.shape(x) for x in results], [aval.shape for aval in wanted]
        if found != shapes:
            raise TypeError(
                f"the scale rule of {equation.primitive.name} must give results of the shapes "
                f"{shapes}, got {found}"
            )
        return [jnp.asarray(x, a.dtype) if is_float(a) else x for x, a in zip(results, wanted)]

    return jax.make_jaxpr(function)(*_avals(equation, inputs=True))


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
    return conformed(x, aval) if is_float(aval) else x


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
    return None if found is NotImplemented else list(map(conformed, results, avals))


def _normal(values: Sequence[Value]) -> list[Value]:
    """In the one structure that every turn of a loop, and every branch, can give."""
    return [x.normal() if is_number(x) else x for x in values]


def _control_flow(flow: Flow, mode: Mode, *operands: Value) -> tuple[list[Value], list[jax.Array]]:
    """The results, and a flag if a body may have misread floats, which it tells by a note."""
    flags: list[jax.Array] = []

    def body(number: int, changing: list[Value], note: Any) -> tuple[list[Value], Any]:
        jaxpr, start, stop = flow.bodies[number]
        walk = _Interpreter(mode, [])
        results = walk.run(jaxpr, [*operands[start:stop], *changing])
        flags.extend(walk.misread)
        joined = flow.carried if flow.name == "scan" else len(results)
        note = functools.reduce(jnp.logical_or, walk.misread, note)
        return [*_normal(results[:joined]), *results[joined:]], note

    ready, carry = list(operands), slice(flow.first, flow.first + flow.carried)
    ready[carry] = _normal(ready[carry])
    results, note = rebuild(flow, ready, body, jnp.zeros((), bool))
    return results, [note] if flags else []


def _overflowed(values: Sequence[Value]) -> bool:
    exponents = [part.exponent for x in values if is_number(x) for part in components(x)]
    return any(e is not None and OVERFLOW_EXPONENT in np.asarray(e) for e in exponents)
