"""torch's pointwise operators, on the table of rules."""

from __future__ import annotations

import math
from typing import Any, Union

import torch
from torch import Tensor

from lowbit.stable._errors import no_rule
from lowbit.stable._numbers import Complex, Number, Real, number, where
from lowbit.stable._rules import arithmetic, exponentials, order
from lowbit.stable._table import RULES, Rule
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Operator
from lowbit.torch_backend._stable._registry import adapts, handles, mapped
from lowbit.torch_backend._stable._storage import Stored, as_stensor, converted, fitted, to_number

Operand = Union[Number, Tensor, complex]
"""What an adapter gets for a tensor of floats, a tensor of integers, or a Python number."""


def mantissas(args: tuple[object, ...]) -> tuple[object, ...]:
    return mapped(lambda x: x._mantissa if isinstance(x, Stored) else x, args)


def numbers(*operands: Operand) -> list[Any]:
    """Scalars and integer tensors too."""
    like = next(x for x in operands if isinstance(x, (Real, Complex)))
    return [number(x, like) for x in operands]


def _enter(name: str, rule: Rule) -> None:
    @adapts(name, complex=rule.complex)
    def _(*operands: Operand, **options: object) -> object:
        if options or (not rule.complex and any(isinstance(x, complex) for x in operands)):
            return NotImplemented
        return rule.function(*numbers(*operands))


for _name, _rule in RULES.items():
    if hasattr(torch.ops.aten, _name):
        _enter(_name, _rule)


def scaled(x: Number, factor: complex) -> Number:
    return x if factor == 1 else x * factor


@adapts("add")
def _add(a: Operand, b: Operand, alpha: complex = 1) -> Number:
    x, y = numbers(a, b)
    return x + scaled(y, alpha)


@adapts("sub")
def _sub(a: Operand, b: Operand, alpha: complex = 1) -> Number:
    x, y = numbers(a, b)
    return x - scaled(y, alpha)


adapts("rsub")(lambda a, b, alpha=1: _sub(b, a, alpha))
adapts("addcmul")(lambda a, b, c, value=1: a + scaled(numbers(b, c, a)[0] * c, value))
adapts("addcdiv")(lambda a, b, c, value=1: a + scaled(numbers(b, c, a)[0] / c, value))
adapts("relu", complex=False)(lambda x: order.maximum(*numbers(x, 0)))
adapts("sign", complex=False)(lambda x: Real(x.backend, x.parts()[0].sign()))


@adapts("complex")
def _complex(real: Real, imag: Real) -> Complex:
    shape = torch.broadcast_tensors(real.mantissa, imag.mantissa)[0].shape
    return Complex(real.broadcast_to(shape), imag.broadcast_to(shape))


@adapts("special_xlog1py", complex=False)
def _xlog1py(a: Operand, b: Operand) -> Number:
    x, y = numbers(a, b)
    return where((x.mantissa == 0) & ~y.mantissa.isnan(), 0, x * exponentials.log1p(y))


@adapts("div")
def _div(dividend: Operand, divisor: Operand, rounding_mode: str | None = None) -> Number:
    a, b = numbers(dividend, divisor)
    if rounding_mode is None:
        return a / b
    if isinstance(a, Complex) or isinstance(b, Complex):
        return NotImplemented
    a, b = a.normal(), b.normal()
    near = torch.div(*arithmetic.aligned(a, b, 64), rounding_mode=rounding_mode)
    return where(a.exponent - b.exponent > 60, a / b, Real(a.backend, near))


adapts("floor_divide")(lambda a, b: _div(a, b, "floor"))


@adapts("pow")
def _pow(base: Operand, power: Operand) -> Number:
    both = numbers(base, power)
    return exponentials.power(both[0], power if isinstance(power, (int, float)) else both[1])


@adapts("where.self")
def _where(condition: Operand, a: Operand, b: Operand) -> Number:
    if not isinstance(condition, Tensor):
        raise RuntimeError("where expected condition to be a boolean tensor, but got an STensor")
    return where(condition, *numbers(a, b))


adapts("masked_fill")(lambda x, mask, value: _where(mask, value, x))


@adapts("clamp clamp_min", complex=False)
def _clamp(a: Operand, min: Operand | None = None, max: Operand | None = None) -> Real:
    if min is None and max is None:
        return NotImplemented
    x, low, high = numbers(a, -math.inf if min is None else min, math.inf if max is None else max)
    x = x if min is None else order.maximum(x, low)
    return x if max is None else order.minimum(x, high)


adapts("clamp_max", complex=False)(lambda x, high: _clamp(x, None, high))


@adapts("lerp")
def _lerp(*operands: Operand) -> Number:
    start, end, weight = numbers(*operands)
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
def _frexp(x: Real) -> tuple[Real, Tensor]:
    m, e = x.frexp()
    return Real(x.backend, m), e


@adapts("ldexp", complex=False)
def _ldexp(x: Real, power: Real | Tensor) -> Real:
    if isinstance(power, Real):
        return exponentials.ldexp(*numbers(x, power))
    return x.shifted(power.long().clip(1 - 2**30, 2**30).int())


@handles("nan_to_num")
def _nan_to_num(operator: Operator, x: Tensor, *replacements: float | None) -> Tensor:
    x = converted(x, x.dtype)
    if x.is_complex():
        return NotImplemented
    return torch.where(x._mantissa.isfinite(), x, operator(x._mantissa, *replacements))


@handles(
    "isnan isinf isposinf isneginf signbit nonzero nonzero_static count_nonzero any all "
    "logical_not logical_and logical_or logical_xor is_same_size _assert_async "
    "_has_same_storage_numel is_pinned"
)
def _on_mantissas(operator: Operator, *args: object, **kwargs: object) -> object:
    """These ask only what a mantissa tells as well as its number."""
    return operator(*mantissas(args), **kwargs)


@handles("_local_scalar_dense")
def _scalar(operator: Operator, x: Stored) -> complex:
    """Where an operator of torch's reads a tensor as a scalar. `item` does not come here."""
    dtype = torch.complex128 if x.is_complex() else torch.float64
    error = no_rule("an operator that reads a tensor as a Python number")
    return operator(fitted(to_number(x.cpu()), dtype, error))  # MPS has no float64.


@handles("native_dropout")
def _dropout(operator: Operator, x: Stored, *settings: object) -> tuple[Tensor, Tensor]:
    factors, mask = operator(torch.ones_like(x._mantissa), *settings)
    return x * factors, mask


handles("equal")(lambda _, a, b: a.shape == b.shape and bool(torch.eq(a, b).all()))
handles("allclose")(lambda _, *args: bool(torch.isclose(*args).all()))


@handles(
    "sigmoid_backward tanh_backward _softmax_backward_data _log_softmax_backward_data "
    "threshold threshold_backward leaky_relu leaky_relu_backward hardtanh hardtanh_backward "
    "silu silu_backward gelu gelu_backward elu_backward glu glu_backward logit logit_backward "
    "log_sigmoid_forward log_sigmoid_backward special_entr heaviside deg2rad rad2deg "
    "mse_loss mse_loss_backward nll_loss_forward nll_loss_backward nll_loss2d_forward "
    "nll_loss2d_backward native_layer_norm native_layer_norm_backward native_group_norm "
    "native_group_norm_backward native_dropout_backward embedding_dense_backward "
    "unfold_backward linalg_cross addr nansum dist renorm _safe_softmax im2col col2im mish "
    "mish_backward soft_margin_loss soft_margin_loss_backward binary_cross_entropy_with_logits "
    "_fused_rms_norm_backward"
)
def _decomposed(operator: Operator, *args: object, **kwargs: object) -> object:
    """By torch's own definition in terms of simpler operators."""
    if operator not in _internals.decompositions:
        return NotImplemented
    return _internals.decompositions[operator](*mapped(as_stensor, args), **kwargs)
