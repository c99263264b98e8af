"""Sums, products and what is built from them. Each keeps the reduced axes, with size 1."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, Callable

from lowbit.stable._numbers import Complex, Number, Real, concatenate, rearranged, where
from lowbit.stable._rules.arithmetic import largest_exponent, sqrt
from lowbit.stable._rules.exponentials import exp, log, logaddexp, power
from lowbit.stable._rules.order import largest, smallest

Axes = tuple[int, ...]
Combine = Callable[[Any, Any], Any]


def count(x: Number, axes: Axes) -> int:
    return math.prod(x.shape[axis] for axis in axes)


def _kept(x: Number, axes: Axes) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


def _filled(x: Number, axes: Axes, value: float) -> Real:
    like, backend = x.real.mantissa, x.real.backend
    device = backend.device(like)
    return Real(backend, x.xp.full(tuple(_kept(x, axes)), value, dtype=like.dtype, device=device))


def total(x: Number, axes: Axes) -> Any:
    if isinstance(x, Complex):
        return Complex(total(x.real, axes), total(x.imag, axes))
    if count(x, axes) <= 1:
        return x if count(x, axes) else _filled(x, axes, 0)
    x = x.normal()
    top = largest_exponent(x, axes) - x.kind.bias // 2
    return x.new(x.xp.sum(x.plain(top), axis=axes, keepdims=True), top)


def mean(x: Number, axes: Axes) -> Number:
    return total(x, axes) / count(x, axes)


def variance(x: Number, axes: Axes, correction: float) -> Real:
    return total((x - mean(x, axes)).squared_size(), axes) / max(0, count(x, axes) - correction)


def product(x: Number, axes: Axes) -> Number:
    size, shape = count(x, axes), _kept(x, axes)
    if size == 0:
        return _filled(x, axes, 1)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    x = x.permute([*axes, *others]).reshape((size, math.prod(shape)))
    while size > 1:
        half = size // 2
        paired = x[:half] * x[half : 2 * half]
        x, size = (concatenate([paired, x[-1:]], 0) if size % 2 else paired), size - half
    return x.reshape(shape)


def _running(combine: Combine, x: Number) -> Number:
    """Along the first axis: of the pairs first, so that the work is linear in its length."""
    size = x.shape[0]
    if size < 2:
        return x
    odd = _running(combine, combine(x[0 : size - 1 : 2], x[1::2]))
    even = concatenate([x[:1], combine(odd[: (size - 1) // 2], x[2::2])], 0)
    woven = rearranged(lambda *both: x.xp.stack(both, axis=1), even[: size // 2], odd)
    woven = woven.reshape((size - size % 2, *x.shape[1:]))
    return concatenate([woven, even[-1:]], 0) if size % 2 else woven


def _cumulative(combine: Combine, x: Number, axis: int) -> Number:
    return _running(combine, x.moveaxis(axis, 0)).moveaxis(0, axis) if x.ndim else x


cumsum = functools.partial(_cumulative, operator.add)
cumprod = functools.partial(_cumulative, operator.mul)
logcumsumexp = functools.partial(_cumulative, logaddexp)


def norm(x: Number, axes: Axes, order: float) -> Real:
    if count(x, axes) == 0:
        return _filled(x, axes, 0)
    if order == 2:
        return sqrt(total(x.squared_size(), axes))
    size = abs(x).normal()
    if order == 0:
        return total(where(size.mantissa == 0, size, 1), axes)
    if order == 1:
        return total(size, axes)
    scale = (largest if order > 0 else smallest)(size, axes)
    if math.isinf(order):
        return scale
    regular = x.xp.isfinite(scale.mantissa) & (scale.mantissa != 0)
    return where(regular, scale * power(total(power(size / scale, order), axes), 1 / order), scale)


def logsumexp(x: Real, axes: Axes) -> Real:
    if count(x, axes) == 0:
        return _filled(x, axes, -math.inf)
    top = largest(x, axes)
    return where(x.xp.isfinite(top.mantissa), top + log(total(exp(x - top), axes)), top)


def softmax(x: Real, axes: Axes) -> Real:
    if count(x, axes) == 0:
        return x
    weights = exp(x - largest(x, axes))
    return weights / total(weights, axes)


def log_softmax(x: Real, axes: Axes) -> Real:
    if count(x, axes) == 0:
        return x
    x = x - largest(x, axes)
    return x - log(total(exp(x), axes))
