"""The portable path: the core's bytes from any backend's integer array operations."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from lowbit._arguments import as_uint64
from lowbit._conversion import Conversion
from lowbit.backend import Backend
from lowbit.rounding import _recode
from lowbit.rounding._stream import BLOCK, Stream, random_bits, row_major, words_of

# Elements at a time, where operations run one by one. Each int32 temporary is then 6 MB.
CHUNK = 3 * 2**19


def convert(
    backend: Backend, conversion: Conversion, x: Any, stream: Stream | None, shards: int = 1
) -> Any:
    """The conversion of all of `x` at once, for a compiler to fuse."""
    xp, shape, device = backend.xp, tuple(x.shape), backend.device(x)
    if 0 in shape:
        return xp.empty(shape, dtype=backend.dtype(conversion.result), device=device)
    if not (shape if stream is None else stream.strides):  # NumPy's scalars warn when they wrap.
        stream = None if stream is None else stream._replace(strides=(1,))
        return xp.reshape(convert(backend, conversion, x[..., None], stream, shards), shape)
    random = None if stream is None else random_bits(xp, shape, stream, device, shards)
    return _recode.apply(backend, conversion, x, random)


def convert_into(
    backend: Backend, conversion: Conversion, x: Any, stream: Stream | None, out: Any
) -> None:
    """Converts `x` a chunk at a time. `out` lies exactly on `x`, or does not overlap it."""
    for box in boxes(x.shape):
        part = None if stream is None else _stream_of_box(stream, box)
        out[(*box, ...)] = convert(backend, conversion, x[(*box, ...)], part)


def stream_at(backend: Backend, x: Any, key: int, offset: int) -> Stream:
    xp = backend.xp
    words = xp.asarray(words_of(key, offset), dtype=xp.int32, device=backend.device(x))
    return Stream(words, row_major(x.shape), offset % BLOCK == 0)


def convert_for_plugin(
    backend: Backend, conversion: Conversion, x: Any, key: Any, offset: Any, out: Any
) -> Any:
    """All that a rounding function does for a backend without operators of its own."""
    stream = None
    if conversion.reads_stream():
        offset = as_uint64("offset", offset)
        stream = stream_at(backend, x, backend.key(key), offset)

    def converted(x: Any) -> Any:
        if not backend.mutable:
            return convert(backend, conversion, x, stream)
        dtype = backend.dtype(conversion.result)
        result = backend.xp.empty(x.shape, dtype=dtype, device=backend.device(x))
        convert_into(backend, conversion, x, stream, result)
        return result

    result = backend.straight_through(converted, x) if conversion.has_gradient() else converted(x)
    if out is None:
        return result
    out[...] = result  # Only now, since nothing tells whether `out` overlaps `x`.
    return out


def boxes(shape: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Slices of the leading axes that cover an array in pieces of at most CHUNK elements."""
    if math.prod(shape) <= CHUNK:
        yield ()
        return
    strides = row_major(shape)
    axis = next(axis for axis, stride in enumerate(strides) if stride <= CHUNK)
    step = CHUNK // strides[axis]
    for position in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            last = slice(start, min(start + step, shape[axis]))
            yield (*(slice(i, i + 1) for i in position), last)


def _stream_of_box(stream: Stream, box: tuple[slice, ...]) -> Stream:
    examples = stream.words.shape[:-1]
    own = (part if size > 1 else slice(None) for part, size in zip(box, examples))
    start = sum(part.start * stride for part, stride in zip(box[len(examples) :], stream.strides))
    return stream._replace(words=stream.words[(*own, ...)], start=stream.start + start)
