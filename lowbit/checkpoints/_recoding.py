"""Turns a weight's slabs into the bytes of its new tensors, and sees what that would damage."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lowbit._dispatch import find_backend
from lowbit.checkpoints._inspection import MOST_LOST
from lowbit.checkpoints._progress import Meter
from lowbit.checkpoints._safetensors import Entry, numpy_dtype
from lowbit.checkpoints._weights import Weight
from lowbit.formats import _BY_DTYPE, Format
from lowbit.overflow import _limits, _ops, _survey
from lowbit.quantization import Scheme, quantize
from lowbit.rounding import cast, decode

# With a smaller one, the reciprocal of NVFP4's global scale could overflow float32.
_LEAST_ABSMAX = 2.0**-114


class Job(NamedTuple):
    """A weight and the tensors that it becomes: quantized with a `scheme`, copied, or else cast."""

    weight: Weight
    entries: Sequence[Entry]
    scheme: Scheme | None = None
    is_copied: bool = False


@dataclass
class Recoder:
    """Its last four fields collect the tensors that were damaged, or would be.

    Attributes:
        overflowing: Those that a cast overflows, with their largest magnitudes.
        not_finite: Those that are cast, and hold NaN or inf.
        vanishing: Those that a cast makes mostly zero.
        unscalable: Those to be quantized that hold NaN or inf, which would spread over a block.
    """

    meter: Meter
    rounding: str
    seed: int
    scale_rule: str | None
    saturate: bool
    overflowing: dict[str, float] = field(default_factory=dict)
    not_finite: list[str] = field(default_factory=list)
    vanishing: list[str] = field(default_factory=list)
    unscalable: list[str] = field(default_factory=list)

    @property
    def has_failed(self) -> bool:
        return bool(self.unscalable or (self.overflowing and not self.saturate))

    def pieces(self, job: Job) -> Iterator[tuple[str, Any]]:
        """Each piece of each new tensor in order, with the tensor's name."""
        weight, entry = job.weight, job.entries[0]
        if job.scheme is not None:
            return self._quantized(weight, job.entries, job.scheme)
        if job.is_copied:
            return ((entry.name, slab) for slab in self.meter.slabs(weight))
        return self._cast(weight, entry)

    def _key(self, weight: Weight, slab: int) -> int:
        """Each slab has a stream of its own, which no other tensor, shard or thread affects."""
        text = f"{self.seed} {slab} {weight.name}".encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")

    def _cast(self, weight: Weight, entry: Entry) -> Iterator[tuple[str, Any]]:
        fmt, absmax = _BY_DTYPE[entry.dtype], 0.0
        overflow = special = lost = nonzero = 0
        # Then an inf is the product of a finite code and its scale.
        has_no_inf = weight.scaling is not None and not weight.scaling.element.has_inf
        for number, slab in enumerate(self.meter.slabs(weight)):
            stats = _glance(slab, fmt)
            piece = self._rounded(slab, entry.dtype, self._key(weight, number))
            overflow += stats.overflow + (stats.inf if has_no_inf else 0)
            if self.rounding == "nearest":
                lost += stats.underflow
            else:  # The other modes overflow and underflow at other magnitudes.
                result = _glance(piece, fmt)
                overflow += max(result.inf - stats.inf, 0)
                lost += result.zero - stats.zero
            absmax = max(absmax, math.inf if has_no_inf and stats.inf else stats.absmax)
            special += stats.nan + stats.inf
            nonzero += stats.nonzero
            yield entry.name, piece
        if overflow:
            self.overflowing[weight.name] = absmax
        if special:
            self.not_finite.append(weight.name)
        if lost > MOST_LOST * nonzero:
            self.vanishing.append(weight.name)

    def _rounded(self, slab: Any, dtype: str, key: int) -> Any:
        if slab.dtype.name == dtype and not self.saturate:
            return slab
        if dtype != "float32":
            return cast(slab, dtype, rounding=self.rounding, saturate=self.saturate, key=key)
        if slab.itemsize == 2:
            slab = decode(slab.view(np.uint16), slab.dtype)
        top = _BY_DTYPE[dtype].max
        with np.errstate(all="ignore"):
            return (slab.clip(-top, top) if self.saturate else slab).astype(dtype, copy=False)

    def _quantized(
        self, weight: Weight, entries: Sequence[Entry], scheme: Scheme
    ) -> Iterator[tuple[str, Any]]:
        multiple, shape = _unit(weight, scheme)
        # A scale of the whole tensor comes out right for each slab if that ends in one more block,
        # which holds the tensor's largest magnitude.
        last = None
        if scheme.block is None or scheme.global_scale:
            absmax = max(_glance(slab, scheme.element).absmax for slab in weight.slabs())
            absmax = max(absmax, _LEAST_ABSMAX) if scheme.global_scale else absmax
            last = np.full(multiple, absmax, numpy_dtype(weight.dtype))

        is_finite = True
        for number, slab in enumerate(self.meter.slabs(weight, multiple)):
            values = slab if last is None else np.concatenate([slab, last])
            q = quantize(
                values.reshape(shape),
                scheme,
                rounding=self.rounding,
                key=self._key(weight, number),
                scale_rule=self.scale_rule,
            )
            is_finite = is_finite and not np.isnan(q.scales).any()
            yield entries[0].name, q.codes if last is None else q.codes[:-1]
            if scheme.block is not None:
                yield entries[1].name, q.stored_scales if last is None else q.stored_scales[:-1]
        if q.global_scale is not None:  # compressed-tensors divides by it.
            yield entries[2].name, np.float32(1) / q.global_scale
        elif scheme.block is None:
            yield entries[1].name, q.stored_scales
        if not is_finite:
            self.unscalable.append(weight.name)


def _unit(weight: Weight, scheme: Scheme) -> tuple[int, tuple[int, ...]]:
    """The fewest elements that can be quantized on their own, and the shape for a run of them."""
    height, width = weight.shape[-2:]
    down, across = scheme.block or (1, 1)
    if down == 1:
        return across or width, (-1, across or width)
    if down is not None and (len(weight.shape) == 2 or height % down == 0):
        return down * width, (-1, width)
    return height * width, (-1, height, width)  # A block never spans two matrices.


class _Glance(NamedTuple):
    nan: int
    inf: int
    zero: int
    nonzero: int
    absmax: float
    underflow: int
    overflow: int


def _glance(slab: Any, fmt: Format) -> _Glance:
    """What `tensor_stats` would count, without its histogram, which is most of its time."""
    source = _BY_DTYPE[slab.dtype.name]
    words = _ops.survey(find_backend("slab", slab), slab, _edges(source, fmt)).tolist()
    nan, inf = words[_survey.NAN], words[_survey.POSITIVE_INF] + words[_survey.NEGATIVE_INF]
    zero = words[_survey.ZERO]
    nonzero = slab.size - nan - inf - zero
    surviving, overflow = words[_survey.EDGES :]
    absmax = source._value(words[_survey.LARGEST])
    return _Glance(nan, inf, zero, nonzero, absmax, nonzero - surviving, overflow)


@functools.cache
def _edges(source: Format, fmt: Format) -> tuple[int, int]:
    return _limits.nonzero_edge(source, fmt), _limits.overflow_edge(source, fmt)
