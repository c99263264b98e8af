"""torch's average pools, its sums over segments, and its Fourier transforms.

A pool of width 2 over [a, b, c, d] adds the elements 0, 1, 2, 3 to the results 0, 0, 1, 1, an axis
at a time. Its gradient reads the same two lists the other way round.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowbit.stable._numbers import Number, where
from lowbit.stable._rules import matrices, scatters
from lowbit.torch_backend._internals import Operator
from lowbit.torch_backend._stable._linalg import per_axis
from lowbit.torch_backend._stable._registry import adapts, axes_of, handles, name_of, run_plainly
from lowbit.torch_backend._stable._storage import Stored, as_stensor, converted


class _Spans(NamedTuple):
    """Along one axis: where each result's elements start and end, and what it is divided by."""

    starts: Tensor
    ends: Tensor
    widest: int
    divisors: Tensor


def _adaptive_spans(x: Number, length: int, count: int) -> _Spans:
    steps = x.arange(count)
    starts, ends = steps * length // count, ((steps + 1) * length + count - 1) // count
    return _Spans(starts, ends, length // count + 2, ends - starts)


def _sliding_spans(x: Number, length: int, count: int, slide: Sequence[int], pads: bool) -> _Spans:
    size, stride, padding = slide
    starts = x.arange(count) * stride - padding
    ends = (starts + size).clip(None, length + padding)
    inside = starts.clip(0, None), ends.clip(None, length)
    return _Spans(*inside, size, ends - starts if pads else inside[1] - inside[0])


def _pooling(
    operator: Operator, x: Number, counts: Sequence[int], settings: Sequence[Any]
) -> tuple[list[_Spans], Tensor | int]:
    """The spans of each of the last axes, and the divisor of each result."""
    rank = 3 if "3d" in name_of(operator) else 2
    lengths, counts, override = x.shape[-rank:], counts[-rank:], None
    if "adaptive" in name_of(operator):
        spans = [_adaptive_spans(x, *sizes) for sizes in zip(lengths, counts)]
    else:
        defaults: list[Any] = [[], [], [0], False, True, None]
        size, stride, padding, _, pads, override = [*settings, *defaults[len(settings) :]]
        slides = zip(*(per_axis(values, rank) for values in (size, stride or size, padding)))
        spans = [_sliding_spans(x, *sizes, pads) for sizes in zip(lengths, counts, slides)]
    divisors = (s.divisors.view(-1, *(1,) * (rank - 1 - axis)) for axis, s in enumerate(spans))
    return spans, override or math.prod(divisors)


def _summed(x: Number, spans: Sequence[_Spans], lengths: Sequence[int], back: bool) -> Number:
    for axis, (starts, ends, widest, _) in enumerate(spans, -len(spans)):
        places = starts[:, None] + x.arange(widest)
        inside = (places < ends[:, None]).reshape(-1, *(1,) * (x.ndim - 1))
        elements = places.minimum(ends[:, None] - 1).reshape(-1)
        results = x.arange(len(starts))[:, None].expand(places.shape).reshape(-1)
        source, target = (results, elements) if back else (elements, results)
        terms = where(inside, x.moveaxis(axis, 0)[source], 0)
        x = scatters.segment_sum(terms, target, lengths[axis]).moveaxis(0, axis)
    return x


_POOLS = "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d"


@adapts(_POOLS, complex=False, empty=False, with_operator=True)
def _pool(operator: Operator, x: Number, *settings: Any) -> Number:
    shape = operator(x.real.mantissa.to("meta"), *settings).shape  # It checks the arguments.
    if 0 in shape:
        return NotImplemented
    spans, divisor = _pooling(operator, x, shape, settings)
    return _summed(x, spans, shape, back=False) / divisor


@adapts(f"{_POOLS} ".replace(" ", "_backward "), complex=False, empty=False, with_operator=True)
def _pool_backward(operator: Operator, grad: Number, x: Number, *settings: Any) -> Number:
    spans, divisor = _pooling(operator, x, grad.shape, settings)
    return _summed(grad / divisor, spans, x.shape, back=True)


@adapts("_fft_c2c _fft_r2c _fft_c2r", empty=False, with_operator=True)
def _fft(operator: Operator, x: Number, dims: Sequence[int], *settings: object) -> Number:
    if not dims:
        return x
    axes = axes_of(dims, x.ndim)
    return matrices.linear_map(lambda f: run_plainly(operator, f, dims, *settings), x, axes)


@handles("bincount")
def _bincount(operator: Operator, x: Tensor, weights: Stored | None = None, *rest: int) -> Tensor:
    if isinstance(x, Stored) or weights is None:
        return NotImplemented
    like = operator(x, weights._mantissa, *rest)
    zeros = converted(torch.zeros_like(like), like.dtype)
    return zeros.index_add(0, x.long(), weights.to(like.dtype))


def _segments(data: Tensor, axis: int, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The segment of each element, with one more for those in none; and the length of each."""
    offsets = options.get("offsets")
    if offsets is None:
        offsets = torch.nn.functional.pad(options["lengths"].cumsum(-1), (1, 0))
    steps = torch.arange(data.shape[axis], device=data.device).expand(*offsets.shape[:-1], -1)
    index = torch.searchsorted(offsets.long().contiguous(), steps.contiguous(), right=True) - 1
    trailing = (..., *(None,) * (data.ndim - offsets.ndim))
    return (index % offsets.shape[-1])[trailing].expand(data.shape), offsets.diff()[trailing]


def _with_spare(x: Tensor, axis: int) -> Tensor:
    return torch.cat([x, x.new_zeros(*x.shape[:axis], 1, *x.shape[axis + 1 :])], axis)


# How `scatter_reduce` spells each reduction, and what that starts from.
_REDUCTIONS = {"sum": ("sum", 0), "mean": ("sum", 0), "prod": ("prod", 1)}
_REDUCTIONS |= {"max": ("amax", -math.inf), "min": ("amin", math.inf)}  # type: ignore[dict-item]


def _reduce_segments(data: Tensor, reduce: str, like: Tensor, axis: int, **options: Any) -> Tensor:
    name, start = _REDUCTIONS[reduce]
    start = start if options.get("initial") is None else options["initial"]
    base = _with_spare(converted(like, data.dtype), axis).fill_(start)
    found = base.scatter_reduce(axis, _segments(data, axis, options)[0], data, name)
    return found.narrow(axis, 0, like.shape[axis]).clone(memory_format=torch.contiguous_format)


@handles("segment_reduce")
def _segment_reduce(operator: Operator, data: Stored, reduce: str, **options: Any) -> Tensor:
    like = operator(data._mantissa, reduce, **options)  # It checks the arguments.
    if reduce not in _REDUCTIONS or like.numel() == 0:
        return NotImplemented
    axis = options.pop("axis", 0) % data.ndim
    found = _reduce_segments(data, reduce, like, axis, **options)
    if reduce != "mean":
        return found
    lengths = _segments(data, axis, options)[1]
    return found / (lengths if options.get("initial") is None else lengths.clip(1, None))


@handles("_segment_reduce_backward")
def _segment_reduce_backward(
    _: Operator, grad: Tensor, output: Tensor, data: Tensor, reduce: str, **options: Any
) -> Tensor:
    if reduce not in _REDUCTIONS or output.numel() == 0:
        return NotImplemented
    grad, data, axis = as_stensor(grad), as_stensor(data), options.pop("axis", 0) % data.ndim
    index, lengths = _segments(data, axis, options)

    def spread(x: Tensor) -> Tensor:
        return _with_spare(x, axis).gather(axis, index)

    def counted(mask: Tensor) -> Tensor:
        zeros = _with_spare(torch.zeros(output.shape, dtype=torch.int64, device=data.device), axis)
        return zeros.scatter_add(axis, index, mask.long()).gather(axis, index)

    if reduce in ("sum", "mean"):
        return spread(grad / lengths.clip(1, None) if reduce == "mean" else grad)
    if reduce == "prod":
        zero = data == 0
        nonzero = data.masked_fill(zero, 1)
        others = spread(grad * _reduce_segments(nonzero, reduce, output, axis, **options)) / nonzero
        return others.masked_fill(counted(zero) > zero, 0)
    wins = (data == spread(output)) | data.isnan()
    return torch.where(wins, spread(grad) / counted(wins).clip(1, None), 0)
