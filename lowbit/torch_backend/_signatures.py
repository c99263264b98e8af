"""How a `Call` is spelled as the arguments of an operator under `torch.ops.lowbit`.

Saved programs hold these spellings, so they never change. A new operator has the general one, and
needs no entry here.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from lowbit._op import Call, Op, Plan
from lowbit._stream import Stream
from lowbit.overflow._ops import SURVEY, Question
from lowbit.overflow._warnings import WARN, Wording
from lowbit.quantization._ops import DEQUANTIZE, FAKE_QUANTIZE, QUANTIZE
from lowbit.rounding._ops import CONVERT
from lowbit.stable import _ops as stable

LIBRARY = torch.library.Library("lowbit", "FRAGMENT")
TAGS = (torch.Tag.pt2_compliant_tag,)
NOT_IN_CUDA_GRAPHS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()


class Signature(NamedTuple):
    name: str
    arguments: str
    returns: str
    write: Callable[[Call[Any]], tuple[object, ...]]
    """Its stream's origin is a tensor by now."""
    read: Callable[..., Call[Any]]
    holds: Callable[[Call[Any]], bool] | None = None
    """Whether a call can be spelled so, if some can't."""


def signatures(op: Op[Plan]) -> list[Signature]:
    """A call takes the first that holds it."""
    if op not in _SPECIAL:
        return [_general(op, f"_{op.name}")]
    special = _SPECIAL[op]
    return [special] if special.holds is None else [special, _general(op, f"_{op.name}_v2")]


@functools.lru_cache(maxsize=1024)
def _parsed(op: Op[Plan], text: str) -> Plan:
    return op.parse(text)


def _read(
    op: Op[Plan],
    arrays: Sequence[Tensor],
    text: str,
    origin: Tensor | None = None,
    strides: Sequence[int] = (),
    examples: int = 0,
    shape: Sequence[int] = (),
) -> Call[Plan]:
    stream = None if origin is None else Stream(origin, tuple(strides))
    return Call(_parsed(op, text), arrays, stream, examples, tuple(shape))


def _stream(call: Call[Plan]) -> tuple[Tensor | None, list[int]]:
    return (None, []) if call.stream is None else (call.stream.origin, list(call.stream.strides))


def _general(op: Op[Plan], name: str) -> Signature:
    return Signature(
        name,
        "Tensor[] arrays, str plan, Tensor? stream, SymInt[] index_strides, int examples, "
        "SymInt[] shape",
        "Tensor[]",
        lambda c: (list(c.arrays), c.plan.to_text(), *_stream(c), c.examples, list(c.shape)),
        functools.partial(_read, op),
    )


def _quantizing(op: Op[Plan], returns: str) -> Signature:
    return Signature(
        f"_{op.name}",
        "Tensor x, str plan, Tensor? stream, int examples",
        returns,
        lambda c: (c.arrays[0], c.plan.to_text(), _stream(c)[0], c.examples),
        lambda x, text, origin, examples: _read(op, [x], text, origin, (), examples),
        holds=lambda c: len(c.arrays) == 1 and not _stream(c)[1],
    )


_SPECIAL: dict[Op[Any], Signature] = {
    CONVERT: Signature(
        "_convert",
        "Tensor x, str conversion, Tensor? stream, SymInt[] index_strides",
        "Tensor",
        lambda c: (c.arrays[0], c.plan.to_text(), *_stream(c)),
        lambda x, text, origin, strides: _read(
            CONVERT, [x], text, origin, strides, 0 if origin is None else len(origin.shape[:-1])
        ),
    ),
    QUANTIZE: _quantizing(QUANTIZE, "Tensor[]"),
    FAKE_QUANTIZE: _quantizing(FAKE_QUANTIZE, "Tensor"),
    DEQUANTIZE: Signature(
        "_dequantize",
        "Tensor[] parts, str plan, SymInt[] shape",
        "Tensor",
        lambda c: (list(c.arrays), c.plan.to_text(), list(c.shape)),
        lambda parts, text, shape: _read(DEQUANTIZE, parts, text, shape=shape),
    ),
    SURVEY: Signature(
        "_survey",
        "Tensor x, int[] edges",
        "Tensor",
        lambda c: (c.arrays[0], c.plan.edges),
        lambda x, edges: Call(Question(tuple(edges)), [x]),
        holds=lambda c: c.examples == 0,
    ),
    WARN: Signature(
        "_warn",
        "Tensor counts, str ctx, str labels",
        "Tensor",
        lambda c: (c.arrays[0], c.plan.ctx, " ".join(c.plan.labels)),
        lambda counts, ctx, labels: Call(Wording(ctx, tuple(labels.split())), [counts]),
    ),
    stable.KERNEL: Signature(
        "_stable_kernel",
        "int operation, Tensor a, Tensor? a_exponent, Tensor? b, Tensor? b_exponent",
        "(Tensor, Tensor)",
        lambda c: (c.plan.operation, *stable.operands(c)[0], *stable.operands(c)[1]),
        stable.call_of,
    ),
}
