"""Packing and unpacking in array operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType

from lowbit._typing import Array
from lowbit.backend import Backend


def grain(bits: int) -> tuple[int, int]:
    """The fewest codes of this width that fill whole bytes, and how many bytes."""
    common = math.gcd(bits, 8)
    return 8 // common, bits // common


def bytes_for(count: int, bits: int) -> int:
    """How many a row of `count` codes takes."""
    return (count * bits + 7) // 8


def regroup(backend: Backend, fields: Array, width: int, new_width: int, count: int) -> Array:
    """Reads rows of `width`-bit fields as one bit stream, and cuts `count` new fields from each."""
    xp = backend.xp
    group = math.lcm(width, new_width)  # The fewest bits that are whole fields of both kinds.
    old, new = group // width, group // new_width
    rows, length = fields.shape[:-1], fields.shape[-1]
    groups = (length + old - 1) // old
    if groups * old != length:
        padding = [xp.zeros_like(fields[..., :1])] * (groups * old - length)
        fields = xp.concat([fields, *padding], axis=-1)
    fields = xp.reshape(fields, (*rows, groups, old))

    columns = regrouped(xp, [fields[..., index] for index in range(old)], width, new_width)
    joined = xp.reshape(xp.stack(columns, axis=-1), (*rows, groups * new))
    if groups * new == count:
        return joined
    return xp.concat([joined[..., :count]], axis=-1)  # A copy, so that it is contiguous.


def regrouped(xp: ModuleType, fields: Sequence[Array], width: int, new_width: int) -> list[Array]:
    """One group: the new fields that hold the same bits as these."""

    def shifted(index: int, shift: int) -> Array:
        field = fields[index] & (2**width - 1)
        if shift < 0:
            return xp.bitwise_right_shift(field, -shift)
        return xp.bitwise_left_shift(field, shift)

    columns = []
    for start in range(0, len(fields) * width, new_width):
        column = 0
        for index in range(start // width, (start + new_width - 1) // width + 1):
            column = shifted(index, index * width - start) | column
        columns.append(column & (2**new_width - 1))
    return columns
