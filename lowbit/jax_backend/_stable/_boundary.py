"""How floats of any size cross into and out of a stabilized function, and their derivatives too.

Take ``stensor(x).exp().log()`` at x = 1000, whose slope is 1. `exp` and `log` are stabilized apart,
and y = 0.81 * 2**1443 passes between them as a mantissa and an exponent. On the way back `log`
gives y the cotangent 1 / y, about 2**-1443, which no float holds. So it hands over that cotangent
times 2**1443, which is 1.24, and `exp` divides by the same power before it goes on.

Between functions a cotangent must be made of ordinary floats, since JAX itself adds those up. So
it is held relative to a power of two that each entry carries, and twice over:

- relative to the entry's probe, its derivative along one arbitrary direction of the plain inputs.
  This underflows only if it adds nothing to any plain gradient, even where the value is zero.
- relative to the entry's value. This serves when the first overflows, as it does if any one of
  those gradients is too large for plain floats.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Union

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.tree_util import PyTreeDef

from lowbit.jax_backend._stable import _unlimited
from lowbit.jax_backend._stable._dtypes import DType, is_float, working
from lowbit.jax_backend._stable._markers import channels, frexp, ldexp
from lowbit.stable._portable import MAX_EXPONENT, MIN_EXPONENT

SEAL = -1_234_567_891
"""The exponent of a probe of 0. Moving elements keeps it, and arithmetic on the leaves does not."""


class Part(NamedTuple):
    """Real numbers and their probes, which are 0 unless they are being differentiated.

    The tangents of `probe` and `mantissa` are the two forms of the numbers' own.
    """

    mantissa: Any  # Tree functions may put anything in these.
    exponent: Any
    probe: Any
    probe_exponent: Any

    def is_intact(self) -> jax.Array:
        """Where no arithmetic was done on the leaves. Those of all zeros are the number 0."""
        sealed = (self.probe_exponent == SEAL) | ((self.probe_exponent == 0) & (self.mantissa == 0))
        return ((self.probe != 0) | sealed) & ~(abs(self.probe) >= 1)

    def scales(self) -> tuple[jax.Array, jax.Array]:
        regular = (self.exponent >= MIN_EXPONENT) & (self.exponent <= MAX_EXPONENT)
        own = jnp.where(regular, self.exponent, 0)
        first = jnp.where(self.probe != 0, self.probe_exponent, own)
        return first, jnp.where(regular, self.exponent, first - 200)

    def read_tangent(self, tangent: Part) -> jax.Array:
        first, second = self.scales()
        return ldexp(tangent.probe, first) + ldexp(tangent.mantissa, second)

    def write_tangent(self, tangent: jax.Array) -> Part:
        first, second = channels(tangent, *self.scales())
        return Part(second, None, first, None)


Parts = tuple[Part, ...]
"""One part, or a real and an imaginary one."""
Operand = Union[Parts, jax.Array]


def _no_tangent(x: jax.Array) -> Any:
    return np.zeros(x.shape, jax.float0)


def _completed(tangent: Part) -> Part:
    nothing = _no_tangent(tangent.mantissa)
    return tangent._replace(exponent=nothing, probe_exponent=nothing)


@jax.custom_jvp
def _joined(part: Part) -> jax.Array:
    return ldexp(part.mantissa, part.exponent)


@_joined.defjvp
def _(primals: tuple[Part], tangents: tuple[Part]) -> tuple[jax.Array, jax.Array]:
    return _joined(*primals), primals[0].read_tangent(*tangents)


@jax.custom_jvp
def _split(x: jax.Array, probe: jax.Array, probe_exponent: jax.Array) -> Part:
    mantissa, exponent = frexp(x)
    return Part(mantissa, exponent, probe, probe_exponent)


@_split.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[Part, Part]:
    part = _split(*primals)
    return part, _completed(part.write_tangent(tangents[0]))


def _real_parts(x: jax.Array) -> list[jax.Array]:
    return [y.astype(working(x.dtype)) for y in ([x.real, x.imag] if x.dtype.kind == "c" else [x])]


def _of_parts(parts: list[jax.Array], dtype: DType) -> jax.Array:
    return (lax.complex(*parts) if len(parts) == 2 else parts[0]).astype(dtype)


def join(parts: Parts, dtype: DType) -> jax.Array:
    return _of_parts(list(map(_joined, parts)), dtype)


def _split_all(x: jax.Array, slope: jax.Array | None) -> Parts:
    parts = _real_parts(x)
    if slope is None:
        return tuple(_split(y, jnp.zeros_like(y), jnp.full(y.shape, SEAL, "int32")) for y in parts)

    def probed(y: jax.Array, probe: jax.Array) -> Part:
        m, e = frexp(probe)
        regular = (e >= MIN_EXPONENT) & (e <= MAX_EXPONENT)
        return _split(y, jnp.where(regular, m, 0), jnp.where(regular, e, SEAL))

    return tuple(map(probed, parts, _real_parts(slope)))


def _probe(x: Operand, aval: jax.core.ShapedArray, place: int) -> jax.Array:
    """That which an STensor carries, or for plain floats a new one, of about 1."""
    if isinstance(x, tuple):
        slopes = [ldexp(lax.stop_gradient(part.probe), part.probe_exponent) for part in x]
        return _of_parts(slopes, aval.dtype)
    slopes = []
    for salt, y in enumerate(_real_parts(x), 2 * place + 1):
        # No two are alike, so that no difference of entries has a probe of zero by chance.
        digits = (frexp(y)[0] * 2.0**24).astype(jnp.int32)
        mixed = (jnp.arange(y.size, dtype=jnp.int32).reshape(y.shape) + digits * 7919) * 1640531527
        mixed = (mixed ^ (mixed >> 15) ^ salt) * 1935289751
        slopes.append(((mixed >> 8 & 0x7FFFFF) + 2**23).astype(y.dtype) * 2.0**-24)
    return _of_parts(slopes, aval.dtype)


def _values(program: ClosedJaxpr, operands: list[Operand]) -> list[jax.Array]:
    pairs = zip(operands, program.in_avals)
    return [join(x, aval.dtype) if isinstance(x, tuple) else x for x, aval in pairs]


def _results(values: list[jax.Array], slopes: Sequence[jax.Array | None]) -> list[Operand]:
    return [_split_all(x, slope) if is_float(x) else x for x, slope in zip(values, slopes)]


@functools.lru_cache(maxsize=512)
def _primal(program: ClosedJaxpr, plain: bool, tree: PyTreeDef, avals: Any) -> _unlimited.Program:
    def function(operands: list[Operand]) -> list[Operand]:
        values = jaxpr_as_fun(program)(*_values(program, operands))
        return values if plain else _results(values, [None] * len(values))

    return _unlimited.traced(function, jax.tree.unflatten(tree, avals))


def _evaluate(program: ClosedJaxpr, plain: bool, operands: list[Operand]) -> list[Operand]:
    leaves, tree = jax.tree.flatten(operands)
    return _unlimited.bind(_primal(program, plain, tree, tuple(map(jax.typeof, leaves))), operands)


_differentiable = jax.custom_jvp(_evaluate, nondiff_argnums=(0, 1))


def apply(program: ClosedJaxpr, plain: bool, operands: list[Operand]) -> list[Operand]:
    """Operands are arrays or `Parts`. Float results are `Parts`, unless they are to be `plain`."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(operands)):
        return _differentiable(program, plain, operands)
    return _evaluate(program, plain, operands)


def _moving(tangents: list[Operand]) -> dict[int, Any]:
    """By operand, those that are not all known to be zero."""

    def floats(x: Any) -> Any:
        if not is_float(x):
            return None
        return jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x

    return {
        place: jax.tree.map(floats, tangent)
        for place, tangent in enumerate(tangents)
        if any(is_float(x) and not isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangent))
    }


def _jvp(program: ClosedJaxpr, plain: bool, primals: Any, tangents: Any) -> Any:
    (operands,), moving, avals = primals, _moving(tangents[0]), program.in_avals

    def lowbit_probed(operands: list[Operand]) -> list[Operand]:
        probes = {place: _probe(operands[place], avals[place], place) for place in moving}
        return _results(*_unlimited.pushed_forward(program, _values(program, operands), probes))

    def linear(operands: Any, moving: Any, results: Any) -> list[Any]:
        for place, tangent in moving.items():
            if isinstance(tangent, tuple):
                parts = list(map(Part.read_tangent, operands[place], tangent))
                moving[place] = _of_parts(parts, avals[place].dtype)
        _, slopes = _unlimited.pushed_forward(program, _values(program, operands), moving)
        return [
            tuple(map(Part.write_tangent, x, _real_parts(slope))) if isinstance(x, tuple) else slope
            for x, slope in zip(results, slopes)
        ]

    def completed(result: Any, slope: Any) -> Any:
        if isinstance(slope, tuple):
            return tuple(map(_completed, slope))
        return _no_tangent(result) if slope is None else slope

    if plain or not any(map(is_float, program.out_avals)):
        results = _evaluate(program, plain, operands)
    else:
        results = _unlimited.unlimited(jax.jit(lowbit_probed), operands)
    slopes = _unlimited.unlimited(linear, operands, moving, results)
    return results, list(map(completed, results, slopes))


_differentiable.defjvp(_jvp, symbolic_zeros=True)
