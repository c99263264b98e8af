"""JAX's primitives, on the shared rules.

An adapter turns a primitive's parameters into a rule's arguments: ``reduce_sum[axes=(0,)]`` becomes
``total(x, (0,))``, less the axis that `total` keeps. A primitive that only moves elements needs no
rule, as it can run on the mantissas and again on the exponents.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from lowbit._typing import Shape
from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import Params
from lowbit.jax_backend._stable._dtypes import PRECISION, DType, Value, is_number
from lowbit.stable import _numbers
from lowbit.stable._numbers import (
    Complex,
    Number,
    Real,
    components,
    concatenate,
    number,
    scalar_parts,
    where,
)
from lowbit.stable._rules import (
    arithmetic,
    exponentials,
    factorisations,
    matrices,
    order,
    products,
    reductions,
    scatters,
)
from lowbit.stable._rules.products import Window
from lowbit.stable._rules.reductions import Combine
from lowbit.stable._table import RULES, Rule, rule

OverAxes = Callable[[Any, Any], Number]

ADAPTERS: dict[str, Rule] = {}
"""By a primitive's name. Each takes the primitive, its operands and its parameters.

Floats come as numbers. Results are brought to the right dtype and shape by the interpreter.
NotImplemented asks for plain floats.
"""
_adapts = functools.partial(rule, table=ADAPTERS, complex=True)


def _alike(*operands: Value) -> list[Any]:
    """As numbers of one precision."""
    like = max(filter(is_number, operands), key=lambda x: x.real.mantissa.dtype.itemsize)
    return [number(x, like).astype(like.real.mantissa.dtype) for x in operands]


def _pointwise(function: Callable[..., Any], _: Primitive, *operands: Value, **params: Any) -> Any:
    return function(*_alike(*operands))


for _name, _rule in RULES.items():
    _adapts(_name, complex=_rule.complex)(functools.partial(_pointwise, _rule.function))
_adapts("max", complex=False)(functools.partial(_pointwise, order.maximum))
_adapts("min", complex=False)(functools.partial(_pointwise, order.minimum))
_adapts("pow")(functools.partial(_pointwise, exponentials.power))
_adapts("integer_pow")(lambda _, x, y: exponentials.power(x, y))
_adapts("real")(lambda _, x: x.real)
_adapts("imag")(lambda _, x: x.imag)
_adapts("complex")(lambda _, real, imag: Complex(real, imag))
_adapts("is_finite")(lambda _, x: jnp.isfinite(x.mantissa))
_adapts("clamp")(lambda _, low, x, high: order.minimum(order.maximum(x, low), high))
_adapts("round")(lambda p, x, **params: arithmetic.to_whole(lambda y: p.bind(y, **params), x))
_adapts("eq_to lt_to le_to", complex=False)(lambda p, a, b: p.bind(*order.comparable(a, b)))
_adapts("stop_gradient copy name stage")(lambda _, x, **params: x)
_adapts("device_put optimization_barrier")(lambda _, *operands, **params: list(operands))
_adapts("lowbit_frexp")(lambda _, x: [Real(x.backend, (x := x.normal()).mantissa), x.exponent])


def ldexp(x: Real, shift: jax.Array) -> Real:
    """For shifts of any size and integer dtype, which must not wrap around in int32."""
    if x.exponent is None and shift.dtype == jnp.int32:
        return x.new(x.mantissa, shift)
    limits = jnp.iinfo(shift.dtype)
    low, high = max(limits.min, 1 - 2**30), min(limits.max, 2**30)
    return x.shifted(jnp.clip(shift, low, high).astype(jnp.int32))


_adapts("lowbit_ldexp")(lambda _, x, shift: ldexp(x, shift))
_adapts("lowbit_channels")(lambda _, x, first, second: [ldexp(x, -first), x.imag])


@_adapts("convert_element_type")
def _convert(primitive: Primitive, x: Number, new_dtype: DType, **params: Any) -> Value:
    if new_dtype == jnp.bool_:
        return ~order.equal(x, number(0, x))
    if new_dtype in PRECISION:
        return x
    # Integers and narrow floats: all that is far out of range converts alike.
    return primitive.bind(x.real.clamped(-100, 100), new_dtype=new_dtype, **params)


@_adapts("reduce_precision", complex=False)
def _reduce_precision(primitive: Primitive, x: Real, exponent_bits: int, **params: Any) -> Real:
    """`jax.checkpoint` asks for the range of the dtype, which is no wish to lose anything."""
    if exponent_bits not in (5, 8, 11):
        return Real(x.backend, primitive.bind(x.plain(), exponent_bits=exponent_bits, **params))
    m, e = x.parts()
    return x.new(primitive.bind(m, exponent_bits=exponent_bits, **params), e)


@_adapts("erf_inv", complex=False)
def _erf_inv(primitive: Primitive, x: Real) -> Real:
    return exponentials.odd(primitive.bind, x, math.sqrt(math.pi) / 2)


@_adapts(
    "broadcast_in_dim reshape squeeze transpose rev slice split unstack stack tile concatenate "
    "dynamic_slice dynamic_update_slice select_n pad sharding_constraint reshard pvary all_gather "
    "all_gather_invariant all_to_all layout_constraint"
)
def _moved(primitive: Primitive, *operands: Value, fills: bool = False, **params: Any) -> Any:
    """Runs the primitive on the mantissas, and again on the exponents."""

    def move(*parts: jax.Array) -> Any:
        rest = iter(parts)
        return primitive.bind(*(next(rest) if is_number(x) else x for x in operands), **params)

    return _numbers.rearranged(move, *filter(is_number, operands), fills=fills)


_adapts("ppermute")(functools.partial(_moved, fills=True))


@_adapts("gather")
def _gather(primitive: Primitive, x: Number, indices: jax.Array, **params: Any) -> Number:
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return _moved(primitive, x, indices, **params)
    value = params["fill_value"]
    fill = math.nan if value is None else complex(value)

    def gather(array: jax.Array, filler: float) -> jax.Array:
        return primitive.bind(array, indices, **{**params, "fill_value": filler})

    def filled(part: Real, filler: float) -> Real:
        if part.exponent is None and abs(math.frexp(filler)[1]) < 100:
            return Real(part.backend, gather(part.mantissa, filler))
        m, e = map(gather, part.parts(), scalar_parts(filler, part.kind))
        return Real(part.backend, m, e)

    parts = list(map(filled, components(x), (fill.real, fill.imag)))
    return Complex(*parts) if isinstance(x, Complex) else parts[0]


_adapts("scatter")(_moved)


def _accumulated(combine: Combine | None, x: Number, places: jax.Array, updates: Number) -> Number:
    """A place of `x.size` is none at all."""
    size = math.prod(x.shape)
    flat = concatenate([x.reshape((size,)), number(0, x).reshape((1,))], 0)
    put = functools.partial(scatters.scatter_reduce, combine) if combine else scatters.scatter_add
    return put(flat, places.reshape(-1), updates.reshape((places.size,)))[:size].reshape(x.shape)


def _places(shape: Shape) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)


def scattered_to(shape: Shape, index: jax.Array, updates: Shape, params: Params) -> jax.Array:
    """The place of each update in the flat operand, or the size of that if it has none."""
    dims, size = params["dimension_numbers"], math.prod(shape)
    single = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    window = iter(updates[axis] for axis in dims.update_window_dims)
    clips = params["mode"] == lax.GatherScatterMode.CLIP
    return lax.gather(
        _places(shape),
        index,
        lax.GatherDimensionNumbers(*dims),
        [1 if axis in single else next(window) for axis in range(len(shape))],
        mode="clip" if clips else "fill",
        fill_value=size,
    )


def _scattered(
    combine: Combine | None, _: object, x: Number, index: jax.Array, updates: Number, **params: Any
) -> Number:
    if 0 in (*x.shape, *updates.shape):
        return x
    return _accumulated(combine, x, scattered_to(x.shape, index, updates.shape, params), updates)


_adapts("scatter-add")(functools.partial(_scattered, None))
_adapts("scatter-sub")(lambda p, x, i, updates, **k: _scattered(None, p, x, i, -updates, **k))
_adapts("scatter-mul")(functools.partial(_scattered, operator.mul))
_adapts("scatter-max", complex=False)(functools.partial(_scattered, order.maximum))
_adapts("scatter-min", complex=False)(functools.partial(_scattered, order.minimum))


def _reduced(reduce: OverAxes, _: Primitive, x: Number, axes: Sequence[int], **params: Any) -> Any:
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return reduce(x, tuple(map(int, axes))).reshape(kept) if len(axes) else x


_adapts("reduce_sum")(functools.partial(_reduced, reductions.total))
_adapts("reduce_prod")(functools.partial(_reduced, reductions.product))
_adapts("reduce_max", complex=False)(functools.partial(_reduced, order.largest))
_adapts("reduce_min", complex=False)(functools.partial(_reduced, order.smallest))


@_adapts("argmax argmin", complex=False)
def _place(primitive: Primitive, x: Real, axes: Sequence[int], index_dtype: DType) -> jax.Array:
    floats = order.contenders(x if primitive.name == "argmax" else -x, tuple(axes))[0]
    return lax.argmax(floats, axes[0], index_dtype)


@_adapts("psum psum_invariant", complex=False)
def _psum(primitive: Primitive, *operands: Any, axes: Sequence[Hashable], **params: Any) -> Any:
    if not all(map(is_number, operands)):
        return NotImplemented
    positional = [axis for axis in axes if isinstance(axis, int)]  # As vmap leaves them.
    named, sums = tuple(axis for axis in axes if axis not in positional), []
    for x in operands:
        x = _reduced(reductions.total, primitive, x, positional)
        if named:
            top = lax.pmax(x.parts()[1], named, **params)
            x = x.new(lax.psum(x.plain(top), named, **params), top)
        sums.append(x)
    return sums


def _cumulative(scan: OverAxes, _: Primitive, x: Number, axis: int, reverse: bool) -> Number:
    return scan(x.flip(axis), axis).flip(axis) if reverse else scan(x, axis)


_adapts("cumsum")(functools.partial(_cumulative, reductions.cumsum))
_adapts("cumprod")(functools.partial(_cumulative, reductions.cumprod))
_adapts("cumlogsumexp", complex=False)(functools.partial(_cumulative, reductions.logcumsumexp))


@_adapts("sort top_k approx_top_k cummax cummin reduce_window_max reduce_window_min", complex=False)
def _ordered(primitive: Primitive, *operands: Value, **params: Any) -> Any:
    """Each float result holds values of the operand in the same place."""
    ranks = [order.ranked([x.real]) if is_number(x) else ([x], None) for x in operands]
    results = primitive.bind(*(floats for (floats,), _ in ranks), **params)
    results = list(results) if primitive.multiple_results else [results]
    for place, (_, restore) in enumerate(ranks):
        results[place] = restore(results[place]) if restore else results[place]
    return results


def _windows(params: dict[str, Any]) -> list[Window]:
    names = "window_dimensions", "window_strides", "padding", "window_dilation", "base_dilation"
    ones = [1] * len(params["padding"])
    return list(map(Window, *(params.get(name, ones) for name in names)))


@_adapts("reduce_window_sum")
def _window_sum(_: Primitive, x: Number, **params: Any) -> Any:
    if 0 in x.shape or x.ndim == 0:
        return NotImplemented
    found = products.patches(x, _windows(params))
    return reductions.total(found, tuple(range(x.ndim, 2 * x.ndim))).reshape(found.shape[: x.ndim])


def _winners(x: Real, params: dict[str, Any]) -> jax.Array:
    """The place in `x` of each window's first largest element, or first smallest."""
    windows, size = _windows(params), math.prod(x.shape)
    # The places pass through `patches` as the bits of normal floats.
    marks = Real(x.backend, lax.bitcast_convert_type(_places(x.shape) + 2**23, jnp.float32))
    found = products.patches(marks, windows).real.mantissa
    bits = lax.bitcast_convert_type(found, jnp.int32)
    places = bits.reshape((*found.shape[: x.ndim], -1)) - 2**23
    values = (x if _internals.pool_takes_largest(params) else -x).reshape((size,))[places.clip(0)]
    best = order.contenders(where(places >= 0, values, -math.inf), (x.ndim,))[0].argmax(-1)
    chosen = jnp.take_along_axis(places, best[..., None], -1)[..., 0]
    return jnp.where(chosen >= 0, chosen, size)


@_adapts("select_and_scatter_add", complex=False)
def _pool_transposed(_: Primitive, source: Real, x: Real, **params: Any) -> Number:
    zeros = Real(x.backend, jnp.zeros_like(x.mantissa))
    return _accumulated(None, zeros, _winners(x, params), source)


@_adapts("select_and_gather_add", complex=False)
def _pool_tangent(_: Primitive, tangent: Real, x: Real, **params: Any) -> Number:
    places, size = _winners(x, params), math.prod(x.shape)
    return where(places < size, tangent.reshape((size,))[places.clip(0, size - 1)], 0)


@_adapts("dot_general")
def _dot(_: Primitive, a: Value, b: Value, dimension_numbers: Any, **params: Any) -> Number:
    return products.contract(*_alike(a, b), *dimension_numbers)


@_adapts("conv_general_dilated")
def _convolution(_: Primitive, x: Number, weight: Number, **params: Any) -> Any:
    if 0 in (*x.shape, *weight.shape):
        return NotImplemented
    inputs, filters, outputs = params["dimension_numbers"]
    x, weight = x.permute(inputs), weight.permute(filters)
    split = params["batch_group_count"]
    if split > 1:  # Each part of the batch is as a group of channels.
        batch, channels, *rest = x.shape
        x = x.reshape((split, batch // split, channels, *rest)).moveaxis(0, 1)
        x = x.reshape((batch // split, split * channels, *rest))
    names = "window_strides", "padding", "rhs_dilation", "lhs_dilation"
    windows = list(map(Window, weight.shape[2:], *(params[name] for name in names)))
    result = products.convolve(x, weight, windows, split * params["feature_group_count"])
    return result.permute([outputs.index(axis) for axis in range(x.ndim)])


@_adapts("fft")
def _fft(primitive: Primitive, x: Number, fft_lengths: Sequence[int], **params: Any) -> Any:
    if 0 in x.shape:
        return NotImplemented
    run = functools.partial(primitive.bind, fft_lengths=fft_lengths, **params)
    return matrices.linear_map(run, x, tuple(range(x.ndim - len(fft_lengths), x.ndim)))


@_adapts("lowbit_expm")
def matrix_exp(_: object, a: Number) -> Number:
    return a if 0 in a.shape else matrices.matrix_exp(a)


@_adapts("lu")
def _lu(_: Primitive, a: Number) -> Any:
    return NotImplemented if 0 in a.shape else factorisations.lu(a)


@_adapts("triangular_solve")
def _triangular_solve(_: Primitive, a: Number, b: Number, left_side: bool, **flags: bool) -> Number:
    if 0 in b.shape:
        return b
    flipped = flags["transpose_a"] == left_side
    a = a.conj() if flags["conjugate_a"] else a
    x = factorisations.solve_triangular(
        a.transposed if flipped else a,
        b if left_side else b.transposed,
        flags["lower"] != flipped,
        flags["unit_diagonal"],
    )
    return x if left_side else x.transposed


@_adapts("qr svd eigh eig cholesky")
def _factorised(primitive: Primitive, a: Number, **params: Any) -> Any:
    if 0 in a.shape or params.get("pivoting"):
        return NotImplemented
    run = functools.partial(primitive.bind, **params)
    if primitive.name == "qr":
        return factorisations.qr(run, a)
    if primitive.name == "cholesky":
        lower = factorisations.triangle(a, False)
        return factorisations.cholesky(lambda x: [run(x)], lower, False)[0]
    if primitive.name == "eigh":
        return factorisations.spectral(run, factorisations.triangle(a, not params["lower"]), 1, 2)
    return factorisations.spectral(run, a, 0, 3)
