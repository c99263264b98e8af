"""A product with a packed weight as plain data, and the arrays that it meets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lowbit._arguments import kind_of
from lowbit._conversion import FLOAT_DTYPES
from lowbit._op import Call
from lowbit._typing import Array, ArrayT, Shape
from lowbit.backend import Backend
from lowbit.quantization._plan import check_parts
from lowbit.quantization._scheme import Scheme, from_spec
from lowbit.rounding import _checks


class Product(NamedTuple):
    """``x @ weight.T + bias``, or if `transposed` ``x @ weight + bias``, for an x of `dtype`.

    A call's arrays are x, the weight's parts, and then the bias if there is one.
    """

    scheme: Scheme
    dtype: str
    transposed: bool

    def to_text(self) -> str:
        """The form that torch's operators take, and so that saved programs hold."""
        return f"{self.scheme._spec} {self.dtype} {'in,out' if self.transposed else 'out,in'}"

    @staticmethod
    def from_text(text: str) -> Product:
        fields = text.split(" ")
        if len(fields) != 3 or fields[1] not in FLOAT_DTYPES or fields[2] not in _LAYOUTS:
            raise ValueError(f"{text!r} describes no product")
        return Product(from_spec(fields[0]), fields[1], fields[2] == "in,out")


_LAYOUTS = ("out,in", "in,out")


def operands(
    plan: Product, arrays: Sequence[ArrayT]
) -> tuple[ArrayT, Sequence[ArrayT], ArrayT | None]:
    """x, the weight's parts and the bias."""
    end = 4 if plan.scheme.global_scale else 3
    return arrays[0], arrays[1:end], arrays[end] if len(arrays) > end else None


def weight_shape(call: Call[Product]) -> Shape:
    """As it is stored, for one example."""
    inputs, outputs = call.arrays[0].shape[-1], call.shape[-1]
    return (inputs, outputs) if call.plan.transposed else (outputs, inputs)


def check_operands(
    backend: Backend, plan: Product, arrays: Sequence[Array], shape: Shape, examples: int = 0
) -> None:
    """Checks all that the kernels trust. `shape` is the weight's, for one example."""
    x, parts, bias = operands(plan, arrays)
    layout = f"[{_LAYOUTS[plan.transposed].replace(',', ', ')}]"
    if len(shape) != 2:
        raise ValueError(
            f"weight must have two axes, {layout}, got shape {tuple(shape)}: index or vmap over a "
            "stack of weights"
        )
    inputs, outputs = shape if plan.transposed else shape[::-1]
    if x.ndim <= examples or x.shape[-1] != inputs:
        raise ValueError(
            f"x must have a last axis of {inputs} for a weight of shape {tuple(shape)}, which is "
            f"{layout}, got shape {tuple(x.shape)}"
        )
    for name, array in [("weight", part) for part in parts] + [("bias", b) for b in _given(bias)]:
        if not backend.owns(array):
            raise TypeError(f"{name} must be of {backend.name}, as x is, got {kind_of(array)}")
        if backend.device(array) != backend.device(x):
            raise ValueError(
                f"{name} must be on the device of x, {backend.device(x)}, got "
                f"{backend.device(array)}: move one of them"
            )
    each = tuple(x.shape[:examples])
    check_parts(backend, plan.scheme, parts, (*each, *shape))
    if bias is not None:
        _checks.float_dtype(backend, "bias", bias)
        if tuple(bias.shape) != (*each, outputs):
            raise ValueError(
                f"bias must have shape {(*each, outputs)} for a weight of shape {tuple(shape)}, "
                f"which is {layout}, got {tuple(bias.shape)}"
            )


def _given(bias: Array | None) -> list[Array]:
    return [] if bias is None else [bias]
