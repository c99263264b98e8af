"""torch's reductions and orderings, on the table of rules."""

from __future__ import annotations

import functools
from typing import Any, Callable

from lowbit.stable._numbers import Number, Real
from lowbit.stable._rules import arithmetic, order, reductions
from lowbit.torch_backend._stable._registry import adapts, axes_of, axis_of, mapped
from lowbit.torch_backend._stable._storage import is_float


def _reduce(
    rule: Callable[..., Any], x: Number, dim: Any = None, keepdim: bool = False, *more: Any
) -> Any:
    axes = axes_of(dim, x.ndim)
    result = rule(x, axes, *more)
    if keepdim:
        return result
    return result.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


for _name, _rule in {
    "sum": reductions.total,
    "mean": reductions.mean,
    "prod": reductions.product,
}.items():
    adapts(_name)(functools.partial(_reduce, _rule))
adapts("logsumexp", complex=False)(functools.partial(_reduce, reductions.logsumexp))


def _variance(x: Number, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Real:
    return _reduce(reductions.variance, x, dim, keepdim, 1 if correction is None else correction)


def _deviation(x: Number, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Real:
    return arithmetic.sqrt(_variance(x, dim, correction, keepdim))


def _with_mean(
    spread: Any, x: Any, dim: Any = None, correction: Any = None, keepdim: Any = 0
) -> Any:
    return spread(x, dim, correction, keepdim), _reduce(reductions.mean, x, dim, keepdim)


for _name, _spread in (("var", _variance), ("std", _deviation)):
    adapts(f"{_name}.correction")(_spread)
    adapts(f"{_name}_mean.correction")(functools.partial(_with_mean, _spread))


@adapts("linalg_vector_norm")
def _norm(x: Number, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    if 0 in x.shape:
        return NotImplemented
    return _reduce(reductions.norm, x, dim, keepdim, 2 if ord is None else ord)


adapts("norm.Scalar norm.ScalarOpt_dim")(_norm)


def _along(rule: Callable[..., Any], x: Number, dim: int) -> Any:
    return rule(x, axis_of(dim, x.ndim))


adapts("cumsum")(functools.partial(_along, reductions.cumsum))
adapts("cumprod")(functools.partial(_along, reductions.cumprod))
adapts("logcumsumexp _logcumsumexp", complex=False)(
    functools.partial(_along, reductions.logcumsumexp)
)


def _normalised(rule: Callable[..., Any], x: Real, dim: int, half_to_float: bool) -> Any:
    return NotImplemented if half_to_float else rule(x, axes_of(dim, x.ndim))


adapts("_softmax", complex=False)(functools.partial(_normalised, reductions.softmax))
adapts("_log_softmax", complex=False)(functools.partial(_normalised, reductions.log_softmax))


def _extreme(rule: Callable[..., Any], x: Real, dim: Any = None, keepdim: bool = False) -> Any:
    if 0 in x.shape:
        return NotImplemented
    return _reduce(rule, x, dim, keepdim) if x.ndim else _reduce(lambda x, _: x, x, dim)


def _place(sign: int, x: Real, dim: int | None = None, keepdim: bool = False) -> Any:
    if 0 in x.shape:
        return NotImplemented
    x, axes = x if sign > 0 else -x, axes_of(dim, x.ndim)
    return (order.contenders(x, axes)[0] if axes else x.mantissa).argmax(dim, keepdim)


def _extreme_and_place(sign: int, x: Real, dim: int, keepdim: bool = False) -> Any:
    if 0 in x.shape:
        return NotImplemented
    index = _place(sign, x, dim, True)
    values = x.map(lambda part: part.gather(dim, index))
    if keepdim:
        return values, index
    return values.map(lambda part: part.squeeze(dim)), index.squeeze(dim)


for _name, _sign, _extremum in (("max", 1, order.largest), ("min", -1, order.smallest)):
    adapts(f"a{_name} {_name}.default", complex=False)(functools.partial(_extreme, _extremum))
    adapts(f"arg{_name}", complex=False)(functools.partial(_place, _sign))
    adapts(f"{_name}.dim", complex=False)(functools.partial(_extreme_and_place, _sign))


@adapts(
    "sort topk kthvalue median nanmedian mode cummax cummin aminmax _unique2 unique_dim "
    "unique_consecutive max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d "
    "adaptive_max_pool3d",
    complex=False,
    with_operator=True,
)
def _ordered(operator: Any, x: Real, *args: Any, **kwargs: Any) -> Any:
    (floats,), restore = order.ranked([x])
    return mapped(lambda y: restore(y) if is_float(y) else y, operator(floats, *args, **kwargs))


@adapts("multinomial", complex=False, with_operator=True)
def _multinomial(operator: Any, x: Real, count: int, replacement: bool = False, **rest: Any) -> Any:
    """A weight too small for floats beside the largest counts only once that has been drawn."""
    if x.ndim == 0 or 0 in x.shape or (count > 1 and not replacement):
        return NotImplemented
    return operator(x.plain(arithmetic.largest_exponent(x, (-1,))), count, replacement, **rest)


@adapts(
    "searchsorted.Tensor bucketize.Tensor isin.Tensor_Tensor", complex=False, with_operator=True
)
def _looked_up(operator: Any, a: Any, b: Any, **kwargs: Any) -> Any:
    if not (isinstance(a, Real) and isinstance(b, Real)):
        return NotImplemented
    return operator(*order.ranked([a, b])[0], **kwargs)
