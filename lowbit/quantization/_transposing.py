"""Swaps a QTensor's last two axes, without changing a value."""

from __future__ import annotations

from typing import Any

from lowbit._typing import ArrayT
from lowbit.quantization._qtensor import QTensor, assemble, padding_of
from lowbit.quantization._scheme import named
from lowbit.rounding import pack, unpack


class ActsAsQTensor:
    """A torch layer's weight: the values of `stored`, or with `is_transposed` its transpose's."""

    stored: QTensor[Any]
    is_transposed: bool


def transposed(q: QTensor[ArrayT]) -> QTensor[ArrayT]:
    """Blocks of 1 x 32 become blocks of 32 x 1. Codes of under 8 bits are packed anew."""
    given: tuple[Any, ...] = q._parts
    scheme, (codes, scales, *global_scale) = q.scheme, given
    if scheme.element.bits < 8:
        codes = pack(unpack(codes, scheme.element, q.shape[-1]).mT, scheme.element)
    else:
        codes = codes.mT
    if scheme.block is not None:
        scheme = scheme._with_block(scheme.block[::-1])
        scales = scales.mT
    # Reshaping to a vector and back lays them out in rows.
    parts = [part.reshape(-1).reshape(part.shape) for part in (codes, scales, *global_scale)]
    padding = padding_of(scheme, q.shape[:-1])
    return assemble(parts, named(scheme), q._dtype, padding)
