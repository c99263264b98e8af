"""How the optimizers round what they write. Resumed runs depend on it, so it can never change.

Each element draws one R a step, from the random stream at `step_key` and its parameter's offset.
The weight is rounded with R, the first moment with R * NEXT_WRITE and the second with
R * NEXT_WRITE**2, modulo 2**16. Each of those is exactly uniform, so each write is unbiased, for a
third of the generator's work. NEXT_WRITE is the multiplier that spreads the triples most evenly
(by the spectral test), which leaves the three errors all but uncorrelated.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from lowbit._conversion import Conversion
from lowbit._stream import BLOCK
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import _BY_DTYPE
from lowbit.rounding import _recode
from lowbit.rounding._generator import threefry4x32

NEXT_WRITE = 15677
NARROW_DTYPES = ("bfloat16", "float16")
# For float16 weights too, where the square of any gradient below 2e-4 would vanish.
NARROW_MOMENTS = "bfloat16"
_STEP_PLANE = 2  # The random stream itself has the planes 0 and 1.


def step_key(seed: Sequence[Any], step: Sequence[Any]) -> tuple[Any, Any]:
    """Each number is its (high, low) words: int32 arrays, or ints of which 32 bits count."""
    low, high, _, _ = threefry4x32([step[1], step[0], _STEP_PLANE, 0], [seed[1], seed[0], 0, 0])
    return high, low


def offset_of_number(number: int) -> int:
    """For a parameter that is known by its place in a list."""
    return number << 40


def offset_of_path(path: Sequence[str]) -> int:
    """For a parameter that is known by the names on its way down a tree."""
    digest = hashlib.sha256("\0".join(path).encode()).digest()
    return int.from_bytes(digest[:8], "little") // BLOCK * BLOCK


def bits_of_write(random: Array, write: int) -> Array:
    """`write` is 0 for a weight, and 1 or 2 for a moment."""
    return (random * (NEXT_WRITE**write % 2**16)) & 0xFFFF if write else random


def rounded(backend: Backend, x: Array, dtype: str, random: Array, write: int) -> Array:
    """float32 `x` in `dtype` if that has 16 bits. Else `x` has that dtype already."""
    if dtype not in NARROW_DTYPES:
        return x
    xp, random = backend.xp, bits_of_write(random, write)
    if dtype != "bfloat16":
        conversion = Conversion("encode", _BY_DTYPE[dtype], "float32", dtype, "stochastic")
        return _recode.apply(backend, conversion, x, random)
    high_half = xp.where(xp.isnan(x), 0x7FC0, (backend.bitcast(x, xp.int32) + random) >> 16)
    return backend.bitcast(xp.astype(high_half, xp.int16), backend.dtype(dtype))


def update(backend: Backend, weights: Array, step: Array, random: Array) -> Array:
    """What to add to `weights` to get ``weights + step``, rounded stochastically to their dtype."""
    xp, dtype = backend.xp, backend.dtype_name(weights)
    if dtype not in NARROW_DTYPES:
        return step
    before = xp.astype(weights, xp.float32)
    after = xp.astype(rounded(backend, before + step, dtype, random, 0), xp.float32)
    return xp.where(xp.isinf(before), 0, after - before)
