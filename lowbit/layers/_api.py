"""`linear`: it documents and validates, and leaves the work to a backend."""

from __future__ import annotations

from lowbit._arguments import kind_of
from lowbit._dispatch import find_backend
from lowbit._op import Call
from lowbit._typing import ArrayT, Key
from lowbit.layers import _training
from lowbit.layers._native import prepare
from lowbit.layers._ops import LINEAR
from lowbit.layers._plan import Product, check_operands
from lowbit.layers._recipes import RecipeLike, as_recipe
from lowbit.quantization import QTensor
from lowbit.quantization._transposing import ActsAsQTensor
from lowbit.rounding import _checks


def linear(
    x: ArrayT,
    weight: QTensor[ArrayT] | ArrayT,
    bias: ArrayT | None = None,
    *,
    recipe: RecipeLike | None = None,
    key: Key = None,
) -> ArrayT:
    """``x @ weight.T + bias``, for a weight that may be packed.

    A `QTensor` is decoded a little at a time, and is never whole in a wide dtype, in the backward
    pass either. `x` is not quantized. The sums are float32, or float64 for float64, and the result
    has the dtype of `x`. Gradients go to `x` and `bias`. With a plain weight this is the
    framework's own linear map, unless there is a recipe.

    Args:
        x: Floats of shape [..., in].
        weight: A `QTensor` or an array, of shape [out, in].
        bias: Floats of shape [out].
        recipe: A `Recipe` or its name, for a plain weight. It quantizes the operands of this
            product, and of the two in the backward pass, for which `x` is kept packed.
        key: What the recipe draws from, as in `encode`. Each operand gets bits of its own.

    >>> import numpy as np, lowbit
    >>> weight = lowbit.quantize(np.array([[1.0, 2.0], [0.5, -6.0]]), "mxfp4")
    >>> linear(np.array([10.0, 1.0], np.float32), weight)
    array([12., -1.], dtype=float32)
    >>> linear(np.array([10.1, 0.9]), np.array([[1.0, 2.1]]), recipe="mxfp4")
    array([14.])
    """
    is_transposed = False
    if isinstance(weight, ActsAsQTensor):
        weight, is_transposed = weight.stored, weight.is_transposed
    if recipe is not None:
        return _training.linear(x, weight, bias, as_recipe(recipe), key)
    if isinstance(weight, QTensor):
        return packed_product(x, weight, bias, is_transposed)
    backend = find_backend("x", x)
    if not backend.owns(weight):
        raise TypeError(
            f"weight must be a QTensor or a {backend.name} array, as x is, got {kind_of(weight)}"
        )
    return backend._linear(x, weight, bias)


def packed_product(
    x: ArrayT, weight: QTensor[ArrayT], bias: ArrayT | None, transposed: bool
) -> ArrayT:
    """As `linear`, or if `transposed` ``x @ weight + bias``, for a weight stored [in, out]."""
    if weight._prepared is not None:
        y = weight._prepared.try_product(x, bias, transposed)
        if y is not None:
            return y

    backend = find_backend("x", x)
    plan = Product(weight.scheme, _checks.float_dtype(backend, "x", x), transposed)
    arrays = [x, *weight._parts] if bias is None else [x, *weight._parts, bias]
    check_operands(backend, plan, arrays, weight.shape)
    shape = (*x.shape[:-1], weight.shape[1 if transposed else 0])
    (y,) = backend._run(LINEAR, Call(plan, arrays, shape=shape))
    prepare(backend, weight)
    return y
