"""Operations, grouped by what they do with an inf. The names are ATen's and those of jax.lax."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from lowbit._typing import ArrayT
from lowbit.formats import Format
from lowbit.overflow._watching.measure import Measure


class Family(enum.Enum):
    ADD = "add sub rsub add_any"
    MULTIPLY = "mul"
    DIVIDE = "div floor_divide"
    INVERT = "reciprocal rsqrt"
    POWER = "pow integer_pow square"
    ROOT = "sqrt"
    LOG = "log log2 log10 log1p atanh logit lgamma digamma xlogy"
    EXP = "exp exp2 expm1 softplus elu celu log_sigmoid_forward"
    SATURATE = "tanh sigmoid logistic erf erfc sign sgn hardsigmoid"
    CLAMP = "clamp clamp_min clamp_max minimum maximum min max fmin fmax relu hardtanh threshold"
    REPLACE = "nan_to_num"
    COMPARE = "lt le gt ge"
    INSPECT = "eq ne isnan isinf isposinf isneginf is_finite signbit equal allclose survey warn"
    SELECT = "where select_n masked_fill"
    CAST = "to copy convert_element_type"
    POINTWISE = (
        "neg abs floor ceil round sin cos tan sinh cosh rem and or not xor addcmul addcdiv lerp"
    )
    MOVE = (
        "clone cat stack concatenate pad constant_pad_nd slice dynamic_slice dynamic_update_slice "
        "split gather index index_select embedding take masked_select index_put index_put_impl "
        "index_copy index_fill scatter masked_scatter slice_scatter select_scatter tril triu sort "
        "flip roll repeat nll_loss_forward nll_loss2d_forward threshold_backward "
        "hardtanh_backward slice_backward select_backward reshape unsafe_view squeeze transpose "
        "rev broadcast_in_dim stop_gradient name sharding_constraint device_put pvary reshard "
        "all_gather all_gather_invariant all_to_all ppermute pmax pmin optimization_barrier"
    )
    EXTREME = "amax amin aminmax reduce_max reduce_min nansum"
    SOFTMAX = (
        "softmax log_softmax safe_softmax masked_softmax log_softmax_backward_data logsumexp "
        "logaddexp logcumsumexp topk top_k cummax max_pool2d_with_indices reduce_window_max"
    )
    RANK = "argmax argmin"  # Also the indices that `ranks` names.
    CONTRACT = (
        "mm bmm addmm baddbmm addbmm mv addmv dot convolution convolution_backward dot_general "
        "conv_general_dilated"
    )
    SUM = "sum cumsum reduce_sum psum psum_invariant reduce_scatter"
    OTHER = ""


F = Family
_BY_NAME = {name: family for family in F for name in family.value.split()}

# Each element of the result comes from the same element of each operand.
ELEMENTWISE = frozenset(F) - {F.MOVE, F.EXTREME, F.SOFTMAX, F.RANK, F.CONTRACT, F.SUM, F.OTHER}
# The result may be much smaller than the operands, and is zero only where one of them is.
PRODUCTS = frozenset({F.MULTIPLY, F.DIVIDE, F.POWER, F.CAST})
# The result may be too small for the format.
SHRINKING = PRODUCTS | {F.ADD, F.EXP, F.CONTRACT, F.POINTWISE, F.OTHER}


# Only an underflow makes their result zero, unless an operand is zero or infinite.
VANISHING = frozenset(
    {"exp", "exp2", "erfc", "special_erfc", "sigmoid", "logistic", "igammac", "prod", "cumprod"}
    | {"reduce_prod"}
)


def accumulates(name: str) -> bool:
    """Whether the operation may add a small update to one of its operands."""
    return _BY_NAME.get(name) is F.ADD or name in ("addcmul", "addcdiv", "lerp", "step")


def divisor_of(name: str, family: Family) -> int:
    """The operand whose zeros may make an inf."""
    return 2 if name == "addcdiv" else 0 if family in (F.POWER, F.LOG, F.INVERT) else -1


def family_of(name: str, elementwise: bool = False) -> Family:
    if "attention" in name:
        return F.SOFTMAX
    return _BY_NAME.get(name, F.POINTWISE if elementwise else F.OTHER)


def ranks(name: str, family: Family) -> bool:
    """Whether the integers that the operation gives, beside its values, are places in an order."""
    return family is F.EXTREME or name in ("sort", "topk", "top_k")


class Operation(NamedTuple):
    """One result of one operation. Operands that are not floats have a blank measure."""

    name: str
    family: Family
    operands: Sequence[Measure]
    result: Measure
    fmt: Format  # The result's.
    exact: Measure | None = None  # The result before it was rounded to `fmt`, if that is known.


def repeats(family: Family, operand_size: int, result_size: int) -> float:
    """How many elements of the result one element of an operand can reach."""
    return result_size / operand_size if family in ELEMENTWISE and operand_size else result_size


def undefined(
    xp: ModuleType, family: Family, operands: Sequence[ArrayT], masks: Sequence[ArrayT | None]
) -> ArrayT:
    """Which elements of an integer result stem from a cast of inf or NaN.

    `masks` has the same for each operand, or None. A choice is `(condition, if true, if false)`.
    """
    if family is F.SELECT and len(masks) == 3:
        true, false = (False if mask is None else mask for mask in masks[1:])
        masks = [masks[0], (operands[0] & true) | (xp.logical_not(operands[0]) & false)]
    found, *others = [mask for mask in masks if mask is not None]
    for mask in others:
        found = found | mask
    return found
