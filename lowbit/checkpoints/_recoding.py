"""Turns a weight's slabs into the bytes of its new tensors, and sees what that would damage.

Cast to fp16, each slab is surveyed and then rounded: one 1e5 in any of them puts the weight among
the `overflowing`. For fp8, the weight is read twice: for its largest magnitude, and for the codes.
For nvfp4, the first reading takes in the weights that an engine fuses with it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lowbit._dispatch import find_backend
from lowbit.checkpoints._errors import DoesNotFitError, some, tensors_named
from lowbit.checkpoints._losses import Losses
from lowbit.checkpoints._safetensors import Entry, numpy_dtype
from lowbit.checkpoints._tensor_report import MOST_LOST
from lowbit.checkpoints._weights import Meter, Slab, Weight
from lowbit.formats import _BY_DTYPE, Format
from lowbit.overflow._ops import survey_if_known
from lowbit.overflow._text import counted
from lowbit.overflow._watching.measure import Measure, gauge
from lowbit.quantization import Scheme
from lowbit.quantization._api import quantize_with_peak
from lowbit.rounding import cast, decode

# With a smaller one, the reciprocal of NVFP4's global scale could overflow float32.
_LEAST_ABSMAX = 2.0**-114
_MOST_NAMED = 12


class Job(NamedTuple):
    """A weight and the tensors that it becomes: quantized with a `scheme`, copied, or else cast."""

    weight: Weight
    entries: Sequence[Entry]
    scheme: Scheme | None = None
    reason: str | None = None  # Why it is left alone, if it is.
    sharing: Sequence[Weight] = ()  # All that have its global scale, itself among them.

    @property
    def storage(self) -> str:
        return self.entries[0].dtype if self.scheme is None else self.scheme.name


@dataclass
class Recoder:
    """Four of its fields collect the tensors that were damaged, or would be.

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
    losses: Losses
    overflowing: dict[str, float] = field(default_factory=dict)
    not_finite: list[str] = field(default_factory=list)
    vanishing: list[str] = field(default_factory=list)
    unscalable: list[str] = field(default_factory=list)
    _peaks: dict[str, Slab] = field(default_factory=dict)  # By the first weight of each group.

    @property
    def has_failed(self) -> bool:
        return bool(self.unscalable or (self.overflowing and not self.saturate))

    def findings(self, fmt: Format) -> list[str]:
        """What to warn of, after casts to `fmt`. If it has failed, this raises instead."""
        if names := self.unscalable:
            raise DoesNotFitError(
                f"NaN or inf in {counted(len(names), 'tensor')} would spread over whole blocks: "
                f"{some(names, _MOST_NAMED)}; nothing was written: leave them alone with --skip",
                names,
            )
        names = sorted(self.overflowing, key=self.overflowing.__getitem__, reverse=True)
        shown = some([f"{name} ({self.overflowing[name]:.5g})" for name in names], _MOST_NAMED)
        overflow = f"{counted(len(names), 'tensor')} would overflow {fmt} ({fmt.max:.5g}): {shown}"
        if self.has_failed:
            raise DoesNotFitError(
                f"{overflow}; nothing was written: choose a wider dtype, leave them alone with "
                "--skip, or clamp them with --saturate",
                names,
            )
        others = {
            "the source has NaN or inf": self.not_finite,
            f"most values are too small for {fmt}, and become zero,": self.vanishing,
        }
        notes = [f"{what} in {tensors_named(x, _MOST_NAMED)}" for what, x in others.items() if x]
        return [f"{overflow}; they are clamped", *notes] if names else notes

    def pieces(self, job: Job) -> Iterator[tuple[str, Slab]]:
        """Each piece of each new tensor in order, with the tensor's name."""
        weight, entry = job.weight, job.entries[0]
        if job.scheme is not None:
            return self._quantized(job, job.scheme)
        if job.reason and not weight.is_encoded:
            return ((entry.name, slab) for slab in self.meter.slabs(weight))
        return self._cast(weight, entry)

    def _key(self, weight: Weight, slab: int) -> int:
        """Each slab has a stream of its own, which no other tensor, shard or thread affects."""
        text = f"{self.seed} {slab} {weight.name}".encode()
        return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")

    def _cast(self, weight: Weight, entry: Entry) -> Iterator[tuple[str, Slab]]:
        fmt, absmax = _BY_DTYPE[entry.dtype], 0.0
        overflows, special, lost, nonzero = False, 0, 0, 0
        # Then an inf is the product of a finite code and its scale.
        has_no_inf = weight.scaling is not None and not weight.scaling.element.has_inf
        for number, slab in enumerate(self.meter.slabs(weight)):
            seen = _measure(slab, fmt)
            inf, zero = seen.inf - seen.over, seen.zero - seen.under  # Those of the slab itself.
            piece = self._rounded(slab, entry.dtype, self._key(weight, number))
            # The other modes overflow and underflow at other magnitudes.
            after = seen if self.rounding == "nearest" else _measure(piece, fmt)
            overflows |= seen.over > 0 or after.inf > inf or (has_no_inf and inf > 0)
            # Dequantizing clamps a product that float32 can't hold.
            overflows |= weight.scaling is not None and seen.absmax == _BY_DTYPE["float32"].max
            lost += after.zero - zero
            absmax = max(absmax, math.inf if has_no_inf and inf else seen.absmax)
            special += seen.nan + inf
            nonzero += slab.size - seen.nan - inf - zero
            if piece is not slab:
                self.losses.add_cast(weight.name, slab, piece)
            yield entry.name, piece
        if overflows:
            self.overflowing[weight.name] = absmax
        if special:
            self.not_finite.append(weight.name)
        if lost > MOST_LOST * nonzero:
            self.vanishing.append(weight.name)

    def _rounded(self, slab: Slab, dtype: str, key: int) -> Slab:
        if slab.dtype.name == dtype and not self.saturate:
            return slab
        if dtype != "float32":
            return cast(slab, dtype, rounding=self.rounding, saturate=self.saturate, key=key)
        if slab.itemsize == 2:
            slab = decode(slab.view(np.uint16), slab.dtype)
        top = _BY_DTYPE[dtype].max
        with np.errstate(all="ignore"):
            return (slab.clip(-top, top) if self.saturate else slab).astype(dtype, copy=False)

    def _peak(self, group: Sequence[Weight], scheme: Scheme) -> Slab:
        """The largest finite magnitude in all of them, in a dtype that holds all their values."""
        if group[0].name not in self._peaks:
            slabs = (slab for weight in group for slab in weight.slabs())
            absmax = max(_measure(slab, scheme.element).absmax for slab in slabs)
            absmax = max(absmax, _LEAST_ABSMAX) if scheme.global_scale else absmax
            dtypes = {weight.dtype for weight in group}
            widest = "float64" if "float64" in dtypes else "float32"
            dtype = dtypes.pop() if len(dtypes) == 1 else widest
            self._peaks[group[0].name] = np.array([absmax], numpy_dtype(dtype))
        return self._peaks[group[0].name]

    def _quantized(self, job: Job, scheme: Scheme) -> Iterator[tuple[str, Slab]]:
        weight, entries = job.weight, job.entries
        multiple, shape = _unit(weight, scheme)
        # A scale of the whole tensor comes out right for each slab if that ends in one more block,
        # which holds the tensor's largest magnitude.
        last = None
        if scheme.block is None and self.scale_rule == "mse":  # Every value has a say in the scale.
            multiple = weight.size
        elif scheme.block is None or scheme.global_scale:
            last = self._peak(job.sharing or [weight], scheme).repeat(multiple)

        is_finite = True
        for number, slab in enumerate(self.meter.slabs(weight, multiple)):
            values = slab if last is None else np.concatenate([slab, last], dtype=last.dtype)
            q = quantize_with_peak(  # The plan has given the warnings that `quantize` would.
                values.reshape(shape),
                scheme,
                None,
                rounding=self.rounding,
                key=self._key(weight, number),
                scale_rule=self.scale_rule,
            )
            is_finite = is_finite and not np.isnan(q.scales).any()
            self.losses.add_quantized(weight.name, slab, q)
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


def _measure(slab: Slab, fmt: Format) -> Measure:
    """What `tensor_stats` would count, without its histogram, which is most of its time."""
    how = gauge(slab.dtype.name, fmt)
    tally = survey_if_known(find_backend("slab", slab), slab, how.edges)
    assert isinstance(tally, list)  # NumPy is never traced.
    return how.read(tally, slab.size)
