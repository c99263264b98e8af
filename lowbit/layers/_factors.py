"""The two operands of a recipe's product, in the form in which the device multiplies them.

Take X in `fp8_row`, with codes A and a column of scales a, and W with B and b. Most devices get
the floats A·a and B·b. But no scale changes along a sum, so ``(A·a) (B·b)ᵀ = (A Bᵀ) · a · bᵀ``, and
a GPU with FP8 units gets the codes as they are, and the scales apart.
"""

from __future__ import annotations

from typing import NamedTuple, Union

from lowbit._typing import Array, DType
from lowbit.backend import Backend
from lowbit.formats import E4M3, E5M2
from lowbit.quantization import QTensor

Operand = Union[QTensor[Array], Array]
"""A matrix with the summed axis last, which is wide if the recipe leaves it so."""

_DTYPES = {E4M3._spec: "float8_e4m3fn", E5M2._spec: "float8_e5m2"}
_MULTIPLE = 16  # Of the second factor's sides, for cuBLASLt.


class Factors(NamedTuple):
    """Two matrices to multiply: in the dtype of the sums, or else in FP8, with scales."""

    a: Array
    b: Array
    a_scale: Array | None = None
    """A float32 scalar or column, which multiplies the product."""
    b_scale: Array | None = None
    """A scalar or a row."""


def factors(backend: Backend, a: Operand, b: Operand, dtype: DType) -> Factors:
    """Those of ``a @ b.T``, with sums in `dtype`."""
    if isinstance(a, QTensor) and isinstance(b, QTensor) and _suit_units(backend, a, b, dtype):
        b_scale = b.scales if b.scheme.block is None else transposed(backend, b.scales)
        return Factors(_fp8(backend, a), transposed(backend, _fp8(backend, b)), a.scales, b_scale)
    return Factors(_wide(backend, a, dtype), transposed(backend, _wide(backend, b, dtype)))


def transposed(backend: Backend, matrix: Array) -> Array:
    return backend.xp.permute_dims(matrix, (1, 0))


def _suit_units(backend: Backend, a: QTensor[Array], b: QTensor[Array], dtype: DType) -> bool:
    for scheme in (a.scheme, b.scheme):
        is_plain_fp8 = scheme.element._spec in _DTYPES and scheme._has_float32_scales
        if not is_plain_fp8 or scheme.block not in (None, (1, None)):
            return False
    both_e5m2 = a.scheme.element._spec == b.scheme.element._spec == E5M2._spec
    if both_e5m2 or dtype != backend.xp.float32:
        return False
    # The sizes come last, since a compiler would make a program for each answer.
    return (
        backend._has_fp8_units(a.codes)
        and a.shape[0] != 0
        and all([size != 0 and size % _MULTIPLE == 0 for size in b.shape])  # noqa: C419
    )


def _fp8(backend: Backend, matrix: QTensor[Array]) -> Array:
    return backend.bitcast(matrix.codes, backend.dtype(_DTYPES[matrix.scheme.element._spec]))


def _wide(backend: Backend, matrix: Operand, dtype: DType) -> Array:
    if isinstance(matrix, QTensor):
        return matrix.dequantize(dtype)
    return backend.xp.astype(matrix, dtype, copy=False)
