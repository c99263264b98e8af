"""Codes of fewer than 8 bits to a little-endian bit stream and back, along the last axis."""

from __future__ import annotations

from typing import Any, TypeVar

from lowbit._arguments import as_int
from lowbit._conversion import Regrouping
from lowbit._dispatch import find_backend
from lowbit.backend import Backend
from lowbit.formats import Format, _as_format
from lowbit.rounding import _checks

Array = TypeVar("Array")


def pack(codes: Array, fmt: Any) -> Array:
    """Packs uint8 `codes` along the last axis, the first in the low bits of the first byte.

    Each row is padded with zeros to a whole byte. A code too wide for `fmt` is an error where the
    values can be read (eagerly, on a CPU); elsewhere only its low bits are kept.

    >>> import numpy as np, lowbit
    >>> pack(lowbit.encode(np.array([0.5, 1.0, -6.0]), "e2m1"), "e2m1").tobytes().hex(" ")
    '21 0f'
    """
    backend, fmt, length = _checked("codes", codes, fmt)
    if fmt.bits < 8 and backend.is_concrete(codes) and _largest(backend, codes) >> fmt.bits:
        raise ValueError(
            f"codes must be below {2**fmt.bits} for {fmt.name}, got {_largest(backend, codes)}: "
            "encode them in this format, and pack them only once"
        )
    return regroup(backend, Regrouping(fmt.bits, 8, _bytes_for(length, fmt)), codes)


def unpack(packed: Array, fmt: Any, size: int | None = None) -> Array:
    """The uint8 codes that `pack` packed.

    `size` is the length of a row before packing. Without it, padding that is as wide as a code
    comes back as a zero.

    >>> import numpy as np
    >>> unpack(np.array([0x21, 0x0F], np.uint8), "e2m1", size=3).tolist()
    [1, 2, 15]
    """
    backend, fmt, length = _checked("packed", packed, fmt)
    size = length * 8 // fmt.bits if size is None else as_int("size", size, "None")
    if size < 0 or _bytes_for(size, fmt) != length:
        raise ValueError(
            f"size={size} does not fit packed, whose rows of {length} bytes hold "
            f"{max(0, (length - 1) * 8 // fmt.bits + 1)} to {length * 8 // fmt.bits} codes of "
            f"{fmt.name}: pass the length that the rows had before packing"
        )
    return regroup(backend, Regrouping(8, fmt.bits, size), packed)


def _checked(argument: str, array: Any, fmt: Any) -> tuple[Backend, Format, int]:
    backend = find_backend(argument, array)
    fmt = _as_format(fmt, "fmt")
    if fmt.bits > 8:
        raise ValueError(f"fmt must have at most 8 bits, got {fmt.name}, which needs no packing")
    _checks.codes_dtype(backend, argument, array, fmt)
    if array.ndim == 0:
        raise ValueError(f"{argument} must have a last axis, got shape (): reshape it to (1,)")
    return backend, fmt, array.shape[-1]


def _largest(backend: Backend, codes: Any) -> int:
    return 0 if 0 in codes.shape else int(backend.xp.max(codes))


def _bytes_for(count: int, fmt: Format) -> int:
    return (count * fmt.bits + 7) // 8


def regroup(backend: Backend, regrouping: Regrouping, fields: Any) -> Any:
    if regrouping.width != regrouping.new_width:
        result = backend._regroup(regrouping, fields)
        if result is not NotImplemented:
            return result
    return regroup_portably(backend, fields, *regrouping)


def regroup_portably(backend: Backend, fields: Any, width: int, new_width: int, count: int) -> Any:
    """Reads rows of `width`-bit fields as one bit stream, and cuts `count` new fields from each."""
    xp = backend.xp
    group = width  # The fewest bits that are whole fields of both kinds.
    while group % new_width:
        group += width
    old, new = group // width, group // new_width
    rows, length = fields.shape[:-1], fields.shape[-1]
    groups = (length + old - 1) // old
    if groups * old != length:
        padding = [xp.zeros_like(fields[..., :1])] * (groups * old - length)
        fields = xp.concat([fields, *padding], axis=-1)
    fields = xp.reshape(fields, (*rows, groups, old))

    def shifted(index: int, shift: int) -> Any:
        field = fields[..., index] & (2**width - 1)
        return (
            xp.bitwise_left_shift(field, shift)
            if shift >= 0
            else xp.bitwise_right_shift(field, -shift)
        )

    columns = []
    for start in range(0, group, new_width):
        column = 0
        for index in range(start // width, (start + new_width - 1) // width + 1):
            column = shifted(index, index * width - start) | column
        columns.append(column & (2**new_width - 1))
    joined = xp.reshape(xp.stack(columns, axis=-1), (*rows, groups * new))
    if groups * new == count:
        return joined
    return xp.concat([joined[..., :count]], axis=-1)  # A copy, so that it is contiguous.
