"""Codes of fewer than 8 bits to a little-endian bit stream and back, along the last axis."""

from __future__ import annotations

from lowbit._arguments import as_int
from lowbit._conversion import Regrouping
from lowbit._dispatch import find_backend
from lowbit._op import Call
from lowbit._typing import Array, ArrayT
from lowbit.backend import Backend
from lowbit.formats import Format, FormatLike, _as_format
from lowbit.rounding import _checks
from lowbit.rounding._fields import bytes_for
from lowbit.rounding._ops import REGROUP


def pack(codes: ArrayT, fmt: FormatLike) -> ArrayT:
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
    shape = (*codes.shape[:-1], bytes_for(length, fmt.bits))
    return backend._run(REGROUP, Call(Regrouping(True, fmt.bits), [codes], shape=shape))[0]


def unpack(packed: ArrayT, fmt: FormatLike, size: int | None = None) -> ArrayT:
    """The uint8 codes that `pack` packed.

    `size` is the length of a row before packing. Without it, padding that is as wide as a code
    comes back as a zero.

    >>> import numpy as np
    >>> unpack(np.array([0x21, 0x0F], np.uint8), "e2m1", size=3).tolist()
    [1, 2, 15]
    """
    backend, fmt, length = _checked("packed", packed, fmt)
    size = length * 8 // fmt.bits if size is None else as_int("size", size, "None")
    if size < 0 or bytes_for(size, fmt.bits) != length:
        raise ValueError(
            f"size={size} does not fit packed, whose rows of {length} bytes hold "
            f"{max(0, (length - 1) * 8 // fmt.bits + 1)} to {length * 8 // fmt.bits} codes of "
            f"{fmt.name}: pass the length that the rows had before packing"
        )
    shape = (*packed.shape[:-1], size)
    return backend._run(REGROUP, Call(Regrouping(False, fmt.bits), [packed], shape=shape))[0]


def _checked(argument: str, array: Array, fmt: FormatLike) -> tuple[Backend, Format, int]:
    backend = find_backend(argument, array)
    fmt = _as_format(fmt, "fmt")
    if fmt.bits > 8:
        raise ValueError(f"fmt must have at most 8 bits, got {fmt.name}, which needs no packing")
    _checks.codes(argument, backend.dtype_name(array), fmt)
    if array.ndim == 0:
        raise ValueError(f"{argument} must have a last axis, got shape (): reshape it to (1,)")
    return backend, fmt, array.shape[-1]


def _largest(backend: Backend, codes: Array) -> int:
    return 0 if 0 in codes.shape else int(backend.xp.max(codes))
