"""torch's reductions and orderings, on the table of rules."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, Union

import torch
from torch import Tensor

from lowbit.stable._numbers import Number, Real
from lowbit.stable._rules import arithmetic, order, reductions
from lowbit.torch_backend._internals import Operator
from lowbit.torch_backend._stable._registry import (
    HANDLERS,
    adapts,
    axes_of,
    axis_of,
    handles,
    mapped,
    name_of,
)
from lowbit.torch_backend._stable._storage import converted, is_float

Dims = Union[int, Sequence[int], None]


def _reduce(
    rule: Callable[..., Any], x: Number, dim: Dims = None, keepdim: bool = False, *more: float
) -> Any:
    axes = axes_of(dim, x.ndim)
    result = rule(x, axes, *more)
    if keepdim:
        return result
    return result.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


adapts("sum")(functools.partial(_reduce, reductions.total))
adapts("mean")(functools.partial(_reduce, reductions.mean))
adapts("prod")(functools.partial(_reduce, reductions.product))
adapts("logsumexp", complex=False)(functools.partial(_reduce, reductions.logsumexp))


@adapts("var.correction std.correction var_mean.correction std_mean.correction", with_operator=True)
def _spread(operator: Operator, x: Number, dim: Dims = None, **options: Any) -> object:
    keepdim, correction = options.get("keepdim", False), options.get("correction")
    spread = _reduce(reductions.variance, x, dim, keepdim, 1 if correction is None else correction)
    spread = arithmetic.sqrt(spread) if "std" in operator.__name__ else spread
    if "mean" not in operator.__name__:
        return spread
    return spread, _reduce(reductions.mean, x, dim, keepdim)


@adapts("linalg_vector_norm norm.Scalar norm.ScalarOpt_dim", empty=False)
def _norm(x: Number, ord: float | None = 2, dim: Dims = None, keepdim: bool = False) -> Real:
    return _reduce(reductions.norm, x, dim, keepdim, 2 if ord is None else ord)


def _along(rule: Callable[..., Number], x: Number, dim: int) -> Number:
    return rule(x, axis_of(dim, x.ndim))


adapts("cumsum")(functools.partial(_along, reductions.cumsum))
adapts("cumprod")(functools.partial(_along, reductions.cumprod))
adapts("logcumsumexp _logcumsumexp", complex=False)(
    functools.partial(_along, reductions.logcumsumexp)
)


def _normalised(rule: Callable[..., Real], x: Real, dim: int, _: bool) -> Real:
    return rule(x, axes_of(dim, x.ndim))


adapts("_softmax", complex=False)(functools.partial(_normalised, reductions.softmax))
adapts("_log_softmax", complex=False)(functools.partial(_normalised, reductions.log_softmax))


@handles("_softmax.default _log_softmax.default")
def _softmax(operator: Operator, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """On CUDA, ``softmax(x, dtype=float32)`` leaves the cast of a float16 `x` to this operator."""
    x = converted(x, torch.float32) if half_to_float else x
    return HANDLERS[name_of(operator)](operator, x, dim, False)


def _extreme(rule: Callable[..., Real], x: Real, dim: Dims = None, keepdim: bool = False) -> Real:
    return _reduce(rule, x, dim, keepdim) if x.ndim else _reduce(lambda x, _: x, x, dim)


def _place(sign: int, x: Real, dim: int | None = None, keepdim: bool = False) -> Tensor:
    x, axes = x if sign > 0 else -x, axes_of(dim, x.ndim)
    return (order.contenders(x, axes)[0] if axes else x.mantissa).argmax(dim, keepdim)


def _extreme_and_place(sign: int, x: Real, dim: int, keepdim: bool = False) -> tuple[Real, Tensor]:
    index = _place(sign, x, dim, True)
    values = x.map(lambda part: part.gather(dim, index))
    if keepdim:
        return values, index
    return values.map(lambda part: part.squeeze(dim)), index.squeeze(dim)


_orders = functools.partial(adapts, complex=False, empty=False)
for _name, _sign, _extremum in (("max", 1, order.largest), ("min", -1, order.smallest)):
    _orders(f"a{_name} {_name}.default")(functools.partial(_extreme, _extremum))
    _orders(f"arg{_name}")(functools.partial(_place, _sign))
    _orders(f"{_name}.dim")(functools.partial(_extreme_and_place, _sign))


@adapts(
    "sort topk kthvalue median nanmedian mode cummax cummin aminmax _unique2 unique_dim "
    "unique_consecutive max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d "
    "adaptive_max_pool3d",
    complex=False,
    with_operator=True,
)
def _ordered(operator: Operator, x: Real, *args: object, **kwargs: object) -> object:
    (floats,), restore = order.ranked([x])
    return mapped(lambda y: restore(y) if is_float(y) else y, operator(floats, *args, **kwargs))


@_orders("multinomial", with_operator=True)
def _multinomial(
    operator: Operator, x: Real, count: int, replacement: bool = False, **rest: object
) -> Tensor:
    """A weight too small for floats beside the largest counts only once that has been drawn."""
    if x.ndim == 0 or (count > 1 and not replacement):
        return NotImplemented
    return operator(x.plain(arithmetic.largest_exponent(x, (-1,))), count, replacement, **rest)


@adapts(
    "searchsorted.Tensor bucketize.Tensor isin.Tensor_Tensor", complex=False, with_operator=True
)
def _looked_up(operator: Operator, a: Real | Tensor, b: Real | Tensor, **kwargs: object) -> Tensor:
    if not (isinstance(a, Real) and isinstance(b, Real)):
        return NotImplemented
    return operator(*order.ranked([a, b])[0], **kwargs)
