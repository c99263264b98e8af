"""Runs an operator's portable path in pieces, so that no temporary is as large as a large array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lowbit._op import Call, Op, Plan
from lowbit._stream import Stream, row_major
from lowbit._typing import Array

if TYPE_CHECKING:
    from lowbit.backend import Backend

# Elements at a time, where operations run one by one. Each int32 temporary is then 6 MB.
CHUNK = 3 * 2**19

_Box = tuple[slice, ...]


def run(
    backend: Backend, op: Op[Plan], call: Call[Plan], out: Sequence[Array] | None = None
) -> list[Array]:
    """Each of `out` lies exactly on one of the arrays, or overlaps none."""
    if not (op.elementwise and backend.mutable):
        results = op.portable(backend, call)
        for target, result in zip(out or (), results):
            target[...] = result
        return list(out or results)
    first = call.arrays[0]
    if out is None:
        out = [
            backend.xp.empty(shape, dtype=backend.dtype(dtype), device=backend.device(first))
            for shape, dtype in op.results(backend, call)
        ]
    for box in _boxes(first.shape):
        stream = None if call.stream is None else _stream_of(backend, call, call.stream, box)
        piece = Call(call.plan, [x[(*box, ...)] for x in call.arrays], stream, call.examples)
        for target, result in zip(out, op.portable(backend, piece)):
            target[(*box, ...)] = result
    return list(out)


def _boxes(shape: Sequence[int]) -> Iterator[_Box]:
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


def _stream_of(backend: Backend, call: Call[Plan], whole: Stream, box: _Box) -> Stream:
    examples = call.examples
    strides = whole.strides or row_major(call.arrays[0].shape[examples:])
    origin = whole.origin[(*box[:examples], ...)] if examples else whole.origin
    start = sum(part.start * stride for part, stride in zip(box[examples:], strides))
    return Stream(origin, strides, whole.aligned).advanced(backend.xp, start)
