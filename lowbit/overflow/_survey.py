"""The one pass over an array that every overflow tool is built on.

A survey reads floats as integer codes, and answers with one integer array: the fields named below,
then for each of the given edges how many finite magnitudes reach it. In float16, [nan, 0, 1, -4]
with the edge 0x4000, which is 2, gives [1, 0, 0, 1, 0x4400, 0x3C00, 1] and then [1].
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lowbit._chunks import CHUNK
from lowbit._typing import Array, ArrayT
from lowbit.backend import Backend
from lowbit.formats import _BY_DTYPE, Format
from lowbit.rounding._recode import integer_like

# LARGEST and SMALLEST are the codes of finite magnitudes above zero, or 0 if there are none.
# FAR_NEGATIVE counts the finite elements below zero whose magnitudes reach the last edge.
NAN, POSITIVE_INF, NEGATIVE_INF, ZERO, LARGEST, SMALLEST, FAR_NEGATIVE, EDGES = range(8)

MOST_COMPARISONS = 8  # With more edges than this, the portable path sorts.


def count_dtype(backend: Backend) -> str:
    return "int32" if backend.dtype("int64") is None else "int64"


def magnitude_mask(fmt: Format) -> int:
    return (1 << (fmt.bits - fmt._sign_bits)) - 1


def codes_of(backend: Backend, x: Array) -> Array:
    """The bits of each element as an integer, which is signed only from 16 bits."""
    return backend.bitcast(x, backend.dtype(integer_like(backend.dtype_name(x))))


def arranged(wanted: Sequence[int]) -> tuple[tuple[int, ...], list[int]]:
    """The edges to ask for, and the place in the answer for each of the `wanted` ones."""
    edges = sorted(set(wanted))
    places = {edge: EDGES + place for place, edge in enumerate(edges)}
    return tuple(edges), [places[edge] for edge in wanted]


def portably(backend: Backend, edges: Sequence[int], x: Array) -> Array:
    """The answer for `x`, which is not empty, from the backend's own array operations."""
    xp, integer = backend.xp, backend.dtype(count_dtype(backend))
    found, finite = fields(backend, edges, x)
    if len(edges) <= MOST_COMPARISONS:
        return xp.stack(found + [_count(backend, finite >= each) for each in edges])
    flat = xp.reshape(finite, (-1,))
    table = xp.asarray(list(edges), dtype=flat.dtype, device=backend.device(x))

    def reaching(piece: Array) -> Array:
        below = xp.searchsorted(xp.sort(piece, stable=False), table)
        return piece.shape[0] - xp.astype(below, integer)

    def add_piece(number: int, counts: Array) -> Array:
        return counts + reaching(backend._window(flat, 0, number * CHUNK, CHUNK))

    # A sort takes many times the memory of what it sorts. A symbolic size can't be cut.
    pieces = (flat.shape[0] - 1) // CHUNK if isinstance(flat.shape[0], int) else 0
    counts = reaching(flat[pieces * CHUNK :])
    return xp.concat(
        [xp.stack(found), backend._fold(pieces, add_piece, counts) if pieces else counts]
    )


def _count(backend: Backend, chosen: Array) -> Array:
    xp = backend.xp
    return xp.astype(xp.asarray(xp.count_nonzero(chosen)), backend.dtype(count_dtype(backend)))


def fields(backend: Backend, edges: Sequence[int], x: Array) -> tuple[list[Array], Array]:
    """The answer's first fields, and along a new first axis each magnitude, or -1 if not finite."""
    xp, fmt = backend.xp, _BY_DTYPE[backend.dtype_name(x)]
    integer = backend.dtype(count_dtype(backend))
    codes = codes_of(backend, x[None, ...])
    codes = xp.astype(codes, xp.int16) if fmt.bits <= 8 else codes
    magnitude = codes & magnitude_mask(fmt)
    if fmt.specials == "fnuz":
        magnitude = xp.where(codes == 0x80, 0xFF, magnitude)

    count = functools.partial(_count, backend)
    top = fmt._max_code
    inf = magnitude == (top + 1 if fmt.has_inf else -1)
    negative_inf = count(inf & (codes != magnitude))
    finite = xp.where(magnitude > top, -1, magnitude)
    largest = xp.clip(xp.max(finite), min=0)
    found = [
        count(magnitude > top + fmt.has_inf),
        count(inf) - negative_inf,
        negative_inf,
        count(magnitude == 0),
        xp.astype(largest, integer),
        xp.astype(xp.min(xp.where(finite > 0, finite, largest)), integer),
        count((finite >= max(edges[-1] if edges else top + 1, 1)) & (codes != magnitude)),
    ]
    return found, finite


def as_floats(backend: Backend, argument: str, x: ArrayT) -> ArrayT:
    """`x` as real floats: integers widened, and a complex number as its two parts."""
    xp, name = backend.xp, backend.dtype_name(x)
    if name in _BY_DTYPE:
        return x
    if name in ("complex32", "complex64", "complex128"):
        return xp.stack([xp.real(x), xp.imag(x)])
    if name.startswith(("bool", "int", "uint", "longlong", "ulonglong")):
        exact_in_float32 = name in ("bool", "int8", "uint8", "int16", "uint16")
        return xp.astype(x, xp.float32 if exact_in_float32 else backend._widest(x))
    raise TypeError(
        f"{argument} must hold floats, integers or complex numbers, one to an element, got {name}: "
        "convert it first"
    )
