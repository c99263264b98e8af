"""torch's pointwise operators, on the table of rules."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch._decomp import decomposition_table

from lowbit.stable._numbers import Complex, Number, Real, number, where
from lowbit.stable._rules import arithmetic, exponentials, order
from lowbit.stable._table import Rule, pointwise_rules
from lowbit.torch_backend._stable._registry import adapts, handles, mapped
from lowbit.torch_backend._stable._storage import Stored, as_stensor, converted


def numbers(*operands: Any) -> list[Any]:
    """Scalars and integer tensors too."""
    like = next(x for x in operands if isinstance(x, (Real, Complex)))
    return [number(x, like) for x in operands]


def _enter(name: str, rule: Rule) -> None:
    @adapts(name, complex=rule.complex)
    def _(*operands: Any, **options: Any) -> Any:
        if options or (not rule.complex and any(isinstance(x, complex) for x in operands)):
            return NotImplemented
        return rule.function(*numbers(*operands))


for _name, _rule in pointwise_rules().items():
    if hasattr(torch.ops.aten, _name):
        _enter(_name, _rule)


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


@adapts("add")
def _add(a: Any, b: Any, alpha: Any = 1) -> Any:
    a, b = numbers(a, b)
    return a + scaled(b, alpha)


@adapts("sub")
def _sub(a: Any, b: Any, alpha: Any = 1) -> Any:
    a, b = numbers(a, b)
    return a - scaled(b, alpha)


adapts("rsub")(lambda a, b, alpha=1: _sub(b, a, alpha))
adapts("addcmul")(lambda a, b, c, value=1: a + scaled(numbers(b, c, a)[0] * c, value))
adapts("addcdiv")(lambda a, b, c, value=1: a + scaled(numbers(b, c, a)[0] / c, value))
adapts("complex")(lambda real, imag: Complex(*_broadcast(real, imag)))
adapts("relu", complex=False)(lambda x: order.maximum(*numbers(x, 0)))
adapts("sign", complex=False)(lambda x: Real(x.backend, x.parts()[0].sign()))


@adapts("special_xlog1py", complex=False)
def _xlog1py(x: Any, y: Any) -> Real:
    x, y = numbers(x, y)
    return where((x.mantissa == 0) & ~y.mantissa.isnan(), 0, x * exponentials.log1p(y))


def _broadcast(*operands: Number) -> list[Any]:
    shape = torch.broadcast_tensors(*(x.real.mantissa for x in operands))[0].shape
    return [x.broadcast_to(shape) for x in operands]


@adapts("div")
def _div(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    a, b = numbers(a, b)
    if rounding_mode is None:
        return a / b
    if isinstance(a, Complex) or isinstance(b, Complex):
        return NotImplemented
    a, b = a.normal(), b.normal()
    near = torch.div(*arithmetic.aligned(a, b, 64), rounding_mode=rounding_mode)
    return where(a.exponent - b.exponent > 60, a / b, Real(a.backend, near))


adapts("floor_divide")(lambda a, b: _div(a, b, "floor"))


@adapts("pow")
def _pow(base: Any, power: Any) -> Any:
    both = numbers(base, power)
    return exponentials.power(both[0], power if isinstance(power, (int, float)) else both[1])


@adapts("where.self")
def _where(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, torch.Tensor):
        raise RuntimeError("where expected condition to be a boolean tensor, but got an STensor")
    return where(condition, *numbers(a, b))


@adapts("masked_fill")
def _masked_fill(x: Number, mask: Any, value: Any) -> Any:
    return _where(mask, value, x)


@adapts("clamp", complex=False)
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        return NotImplemented
    x, low, high = numbers(x, -math.inf if min is None else min, math.inf if max is None else max)
    x = x if min is None else order.maximum(x, low)
    return x if max is None else order.minimum(x, high)


adapts("clamp_min", complex=False)(_clamp)
adapts("clamp_max", complex=False)(lambda x, high: _clamp(x, None, high))


@adapts("lerp")
def _lerp(start: Any, end: Any, weight: Any) -> Any:
    start, end, weight = numbers(start, end, weight)
    early = order.less(abs(weight), number(0.5, start).real)
    return where(early, start, end) + where(early, weight, weight - 1) * (end - start)


@adapts("softplus", complex=False)
def _softplus(x: Real, beta: float = 1, threshold: float = 20) -> Real:
    smooth = exponentials.logaddexp(x * beta, number(0, x).real) / beta
    return where(order.greater(x * beta, number(threshold, x).real), x, smooth)


@adapts("softplus_backward", complex=False)
def _softplus_backward(grad: Real, x: Real, beta: float, threshold: float) -> Real:
    straight = order.greater(x * beta, number(threshold, x).real)
    return where(straight, grad, grad * exponentials.sigmoid(x * beta))


@adapts("frexp", complex=False)
def _frexp(x: Real) -> tuple[Real, Any]:
    m, e = x.frexp()
    return Real(x.backend, m), e


@adapts("ldexp", complex=False)
def _ldexp(x: Any, power: Any) -> Real:
    if isinstance(power, Real):
        return exponentials.ldexp(*numbers(x, power))
    return x.shifted(power.long().clip(1 - 2**30, 2**30).int())


@handles("nan_to_num")
def _nan_to_num(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = converted(args[0], args[0].dtype)
    if x.is_complex():
        return NotImplemented
    return torch.where(x._mantissa.isfinite(), x, operator(x._mantissa, *args[1:], **kwargs))


@handles(
    "isnan isinf isposinf isneginf signbit nonzero nonzero_static count_nonzero any all "
    "logical_not logical_and logical_or logical_xor is_same_size _assert_async "
    "_has_same_storage_numel is_pinned"
)
def _on_mantissas(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """These ask only what a mantissa tells as well as its number."""
    return operator(*mapped(lambda x: x._mantissa if isinstance(x, Stored) else x, args), **kwargs)


@handles("equal")
def _equal(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return args[0].shape == args[1].shape and bool(torch.eq(*args).all())


@handles("allclose")
def _allclose(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())


@handles(
    "sigmoid_backward tanh_backward _softmax_backward_data _log_softmax_backward_data "
    "threshold threshold_backward leaky_relu leaky_relu_backward hardtanh hardtanh_backward "
    "silu silu_backward gelu gelu_backward elu_backward glu glu_backward logit logit_backward "
    "log_sigmoid_forward log_sigmoid_backward special_entr heaviside deg2rad rad2deg "
    "mse_loss mse_loss_backward nll_loss_forward nll_loss_backward nll_loss2d_forward "
    "nll_loss2d_backward native_layer_norm native_layer_norm_backward native_group_norm "
    "native_group_norm_backward native_dropout_backward embedding_dense_backward "
    "unfold_backward linalg_cross addr nansum dist renorm _safe_softmax"
)
def _decomposed(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """By torch's own definition in terms of simpler operators."""
    if operator not in decomposition_table:
        return NotImplemented
    return decomposition_table[operator](*mapped(as_stensor, args), **kwargs)
