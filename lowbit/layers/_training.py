"""The three products of a linear layer under a recipe, written once for every backend.

Take 64 tokens of 32 features into 16 outputs, in MXFP8, whose blocks are 32 long:

    Y  = X Wᵀ    sums over the 32 features: a block is a row of X, or of W
    dX = G W     sums over the 16 outputs:  a block is a row of G, or a column of W
    dW = Gᵀ X    sums over the 64 tokens:   a block is half a column of G, or of X

So each matrix is quantized twice, from its wide values, and `_rounded` always takes it with the
summed axis last. X is quantized for dW during the forward pass, so that only its codes and scales
outlive that. A backend's `_train` multiplies the factors, as its framework's rule of
differentiation.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from lowbit._arguments import kind_of
from lowbit._dispatch import find_backend
from lowbit._op import Call
from lowbit._typing import Array, ArrayT, DType, Key
from lowbit.backend import Backend
from lowbit.layers._factors import Factors, Operand, factors, transposed
from lowbit.layers._recipes import Quantizer, Recipe
from lowbit.layers._rotation import ROTATE, Rotation
from lowbit.quantization import QTensor, _api, _qtensor
from lowbit.rounding import _checks, random_bits

NO_SECOND_DERIVATIVE = (
    "linear with a recipe has only first derivatives, in reverse mode: take this one with "
    "recipe=None"
)
# Each draws from the caller's key XOR its own mark, which is a multiple of 2**64 / golden ratio.
_DRAWS = ("input", "weight", "dx_gradient", "dx_weight", "dw_gradient", "dw_input", "signs")
_MARKS = {name: (place + 1) * 0x9E3779B97F4A7C15 % 2**64 for place, name in enumerate(_DRAWS)}


class Kept(NamedTuple):
    """What dW needs of the forward pass.

    The signs are kept and not drawn again, since a checkpoint may recompute these with another key.
    """

    signs: Array | None = None
    codes: Array | None = None
    """Or X itself, where the recipe leaves it wide."""
    scales: Array | None = None
    global_scale: Array | None = None


def linear(
    x: ArrayT, weight: QTensor[ArrayT] | ArrayT, bias: ArrayT | None, recipe: Recipe, key: Key
) -> ArrayT:
    if isinstance(weight, QTensor):
        raise TypeError(
            "a recipe quantizes a wide weight, and this one is a QTensor: leave recipe out, or "
            "pass weight.dequantize()"
        )
    backend = find_backend("x", x)
    _check(backend, x, weight, bias)
    xp = backend.xp
    key = backend._subkey(key, 0, x) if is_random(recipe) else None  # A generator's one draw.
    tokens = xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    if backend._train is not None:
        y = backend._train(recipe, tokens, weight, key)
    elif type(backend).straight_through is Backend.straight_through:  # It has no gradients.
        y = backend._dot(*output_factors(backend, recipe, tokens, weight, key)[:2])
    else:
        raise TypeError(
            f"a recipe can't set the gradients of {backend.name} arrays: use torch or JAX, or "
            "fake_quantize"
        )
    if bias is not None:
        y = y + xp.astype(bias, y.dtype, copy=False)[None, :]
    y = xp.astype(y, backend._product_dtype(x), copy=False)
    return xp.reshape(y, (*x.shape[:-1], weight.shape[0]))


def _check(backend: Backend, x: Array, weight: Array, bias: Array | None) -> None:
    for name, array in [("x", x), ("weight", weight), ("bias", x if bias is None else bias)]:
        if not backend.owns(array):
            raise TypeError(f"{name} must be a {backend.name} array, as x is, got {kind_of(array)}")
        _checks.float_dtype(backend, name, array)
        if backend.device(array) != backend.device(x):
            raise ValueError(
                f"{name} must be on the device of x, {backend.device(x)}, got "
                f"{backend.device(array)}: move one of them"
            )
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"x and weight must have the shapes [..., in] and [out, in], got {tuple(x.shape)} and "
            f"{tuple(weight.shape)}"
        )
    if bias is not None and tuple(bias.shape) != (weight.shape[0],):
        raise ValueError(f"bias must have shape {(weight.shape[0],)}, got {tuple(bias.shape)}")


def is_random(recipe: Recipe) -> bool:
    """Whether it needs a key."""
    return recipe.hadamard > 0 or any([_draws(each) for each in _quantizers(recipe).values()])  # noqa: C419


def output_factors(backend: Backend, recipe: Recipe, x: Array, weight: Array, key: Key) -> Factors:
    a = _rounded(backend, recipe, "input", x, key)
    b = _rounded(backend, recipe, "weight", weight, key)
    return factors(backend, a, b, _wide_dtype(backend, x))


def keep(backend: Backend, recipe: Recipe, x: Array, key: Key) -> Kept:
    signs = _signs(backend, recipe.hadamard, x, key) if recipe.hadamard else None
    quantizer = _quantizers(recipe)["dw_input"]
    if quantizer is None:
        return Kept(signs, x)
    packed = _quantized(backend, quantizer, "dw_input", _by_token(backend, x, signs), key)
    return Kept(signs, packed.codes, packed.stored_scales, packed.global_scale)


def dx_factors(backend: Backend, recipe: Recipe, g: Array, weight: Array, key: Key) -> Factors:
    b = _rounded(backend, recipe, "dx_weight", transposed(backend, weight), key)
    return factors(backend, _rounded(backend, recipe, "dx_gradient", g, key), b, g.dtype)


def dw_factors(backend: Backend, recipe: Recipe, g: Array, kept: Kept, key: Key) -> Factors:
    assert kept.codes is not None
    by_token = _by_token(backend, g, kept.signs)
    quantizer = _quantizers(recipe)["dw_input"]
    x: Operand
    if quantizer is None:
        x = _by_token(backend, backend.xp.astype(kept.codes, g.dtype, copy=False), kept.signs)
    else:
        parts = [part for part in kept[1:] if part is not None]
        padding = _qtensor.padding_of(quantizer.scheme, by_token.shape)
        x = _qtensor.assemble(parts, quantizer.scheme, "float32", padding)
    return factors(backend, _rounded(backend, recipe, "dw_gradient", by_token, key), x, g.dtype)


def _quantizers(recipe: Recipe) -> dict[str, Quantizer | None]:
    """That of each of the six operands."""

    def unless_same(own: Quantizer | str | None, same: Quantizer | None) -> Quantizer | None:
        return same if isinstance(own, str) else own

    return {
        "input": recipe.input,
        "weight": recipe.weight,
        "dx_gradient": recipe.gradient,
        "dx_weight": unless_same(recipe.dx_weight, recipe.weight),
        "dw_gradient": unless_same(recipe.dw_gradient, recipe.gradient),
        "dw_input": unless_same(recipe.dw_input, recipe.input),
    }


def _draws(quantizer: Quantizer | None) -> bool:
    return quantizer is not None and quantizer.rounding == "stochastic"


def _rounded(backend: Backend, recipe: Recipe, operand: str, matrix: Array, key: Key) -> Operand:
    """What enters a product, which sums over the last axis of `matrix`."""
    quantizer = _quantizers(recipe)[operand]
    return matrix if quantizer is None else _quantized(backend, quantizer, operand, matrix, key)


def _quantized(
    backend: Backend, quantizer: Quantizer, operand: str, matrix: Array, key: Key
) -> QTensor[Array]:
    # `quantize` would warn that a single token makes poor blocks.
    quietly = functools.partial(_api.quantize_with_peak, peak=None)
    return (quietly if 1 in matrix.shape else _api.quantize)(
        matrix,
        quantizer.scheme,
        rounding=quantizer.rounding,
        key=backend._subkey(key, _MARKS[operand], matrix) if _draws(quantizer) else None,
        scale_rule=quantizer.scale_rule,
    )


def _signs(backend: Backend, count: int, x: Array, key: Key) -> Array:
    xp = backend.xp
    places = xp.zeros((count,), dtype=xp.float32, device=backend.device(x))
    bits = random_bits(places, key=backend._subkey(key, _MARKS["signs"], x))
    return xp.astype(1 - 2 * (bits & 1), xp.float32)


def _by_token(backend: Backend, matrix: Array, signs: Array | None) -> Array:
    """An operand of dW, with its tokens last, and rotated if there are signs."""
    if signs is not None:
        (matrix,) = backend._run(ROTATE, Call(Rotation(int(signs.shape[0])), [matrix, signs]))
    return transposed(backend, matrix)


def _wide_dtype(backend: Backend, x: Array) -> DType:
    return backend.dtype("float64" if backend.dtype_name(x) == "float64" else "float32")
