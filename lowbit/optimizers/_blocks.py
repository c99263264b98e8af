"""Adam's moments in 8 bits. Saved runs hold these bytes, so a change needs a new VERSION.

A moment is a byte for each element, its code, and a byte for each block of 32, its scale. The scale
is the float32 exponent field of s, the block's smallest normal value. The first moment's codes are
E4M3. The second has no sign, so it gets a fifth bit of exponent: E5M3 spans 2**34, which is what
the squares of E4M3's span need.

The arithmetic lifts a size y to ``y + max(y, s)``. That is 2y if y is normal, and puts the
subnormal ones evenly between s and 2s. So the lifted float's bits, less those of s, are the code
followed by 20 bits to round away. With s = 1, the size 0.25 is lifted to 1.25, or 1.010 in binary,
and has the code 0.010. The size 3 is lifted to 6, or 1.100 times 2**2, and has the code 10.100.

A second moment never rounds to zero, or the first one would be divided by eps alone. A block that
holds an inf, a NaN or a size near 2**127 has the scale 255, and is all NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType

from lowbit._arguments import is_int
from lowbit._typing import Array, Shape
from lowbit.backend import Backend
from lowbit.optimizers import _rounding

VERSION = 1
BLOCK = 32
NAN_SCALE = 255
_LEAST_SCALE = 4  # Every code is then a normal float32.
_MAGNITUDE = 0x7FFFFFFF
_HALFWAY = 0x8000  # The R that rounds to nearest.


def is_wanted(state_bits: object) -> bool:
    if state_bits is not None and not (is_int(state_bits) and state_bits == 8):
        raise ValueError(
            f"state_bits must be 8, or None for moments as wide as the weights, got {state_bits!r}"
        )
    return state_bits is not None


def check_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"the optimizer's 8-bit state has version {version}, and this lowbit reads version "
            f"{VERSION}: upgrade lowbit"
        )


def row_axes(shape: Sequence[int]) -> int:
    """How many of the last axes make a row, in which blocks start anew.

    One if its blocks hold 25 elements on average, which keeps the state within 2.08 bytes a
    parameter. Else as many more as that takes: a convolution's [out, in, 3, 3] needs two or three.
    """
    for axes in range(1, len(shape)):
        length = math.prod(shape[-axes:])
        if length >= 25 * _count(length):
            return axes
    return len(shape)


def row_length(shape: Sequence[int], axes: int) -> int:
    return math.prod(shape[len(shape) - axes :])


def scales_shape(shape: Sequence[int], axes: int) -> Shape:
    """It has the rank of `shape`, so that the two can be sharded alike."""
    blocks = (_count(row_length(shape, axes)), *[1] * axes)
    return (*shape[: len(shape) - axes], *blocks[:axes])


def decoded(backend: Backend, state: Sequence[Array], axes: int) -> list[Array]:
    """Both moments in float32. `state` is the codes of both, and then the scales of both."""
    return [_decoded(backend, state[i], state[2 + i], axes, signed=i == 0) for i in range(2)]


def encoded(
    backend: Backend, moments: Sequence[Array], axes: int, random: Array | None = None
) -> list[Array]:
    """The inverse of `decoded`. `random` is the weights' R, or None to round to nearest."""
    parts = []
    for write, moment in enumerate(moments, 1):
        threshold = _HALFWAY if random is None else _rounding.bits_of_write(random, write)
        wide = backend.xp.astype(moment, backend.xp.float32, copy=False)
        parts.append(_encoded(backend, wide, axes, threshold, signed=write == 1))
    return [codes for codes, _ in parts] + [scales for _, scales in parts]


def _decoded(backend: Backend, codes: Array, scales: Array, axes: int, signed: bool) -> Array:
    xp = backend.xp
    codes = xp.astype(codes, xp.int32)
    least = _spread(xp, xp.astype(scales, xp.int32) << 23, codes.shape, axes)
    lifted = backend.bitcast(least + ((codes & 0x7F if signed else codes) << 20), xp.float32)
    size = lifted - xp.maximum(lifted * 0.5, backend.bitcast(least, xp.float32))
    return xp.where(codes > 0x7F, -size, size) if signed else size


def _encoded(
    backend: Backend, x: Array, axes: int, random: Array | int, signed: bool
) -> tuple[Array, Array]:
    xp = backend.xp
    bits = backend.bitcast(x, xp.int32)
    peaks = _peaks(backend, xp.clip(bits & _MAGNITUDE, max=NAN_SCALE << 23), axes)
    exponents = (peaks + 0x1FFFFF) >> 23  # One more above 1.75, where the top binade's codes end.
    scales = xp.clip(exponents - (14 if signed else 30), min=_LEAST_SCALE)
    scales = xp.where(exponents > 253, NAN_SCALE, scales)

    least, size = _spread(xp, scales << 23, x.shape, axes), xp.abs(x)
    lifted = size + xp.maximum(size, backend.bitcast(least, xp.float32))
    codes = (((backend.bitcast(lifted, xp.int32) - least + 8) >> 4) + random) >> 16
    if signed:
        codes = xp.where(bits < 0, codes | 0x80, codes)
    else:
        codes = xp.where(bits >> 16 == 0, codes, xp.clip(codes, min=1))
    codes = xp.where(least == NAN_SCALE << 23, 0, codes)
    return xp.astype(codes, xp.uint8), xp.astype(scales, xp.uint8)


def _peaks(backend: Backend, sizes: Array, axes: int) -> Array:
    """The largest of each block, in the shape of the scales."""
    xp, outer, length = backend.xp, sizes.shape[: sizes.ndim - axes], row_length(sizes.shape, axes)
    rows = xp.reshape(sizes, (*outer, length))
    if length % BLOCK:
        room = (*outer, -length % BLOCK)
        zeros = xp.zeros(room, dtype=sizes.dtype, device=backend.device(sizes))
        rows = xp.concat([rows, zeros], axis=-1)
    peaks = xp.max(xp.reshape(rows, (*outer, _count(length), BLOCK)), axis=-1)
    return xp.reshape(peaks, scales_shape(sizes.shape, axes))


def _spread(xp: ModuleType, scales: Array, shape: Shape, axes: int) -> Array:
    """Each element's own."""
    outer, length = shape[: len(shape) - axes], row_length(shape, axes)
    count = _count(length)
    blocks = xp.broadcast_to(xp.reshape(scales, (*outer, count, 1)), (*outer, count, BLOCK))
    return xp.reshape(xp.reshape(blocks, (*outer, count * BLOCK))[..., :length], shape)


def _count(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK
