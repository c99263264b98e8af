"""A model's tensor as its values, whatever the stored tensors that make it up, a slab at a time.

A slab is a run of about a million values. For a packed weight of [4096, 4096] that is 256 rows:
their codes are read, multiplied by their scales, and handed on as one float32 vector.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowbit._arguments import kind_of
from lowbit._conversion import FLOAT_DTYPES
from lowbit.checkpoints._safetensors import Stored, bits_of, numpy_dtype
from lowbit.formats import E8M0, Format
from lowbit.quantization import QTensor, Scheme
from lowbit.rounding import decode, unpack

# Elements: few enough to stay in the cache from one step to the next. Stochastic rounding has a key
# for each slab, so another size would give another file for the same seed.
SLAB = 2**20

Slab = NDArray[Any]  # Of the weight's dtype, which may be one of ml_dtypes'.


class Scaling(NamedTuple):
    """value = code's value * scale * `factor`, or with `divides` / `factor`.

    `block` has a side for each of the last two axes, and `shape` is that of the unpacked codes.
    With `transposed`, the values have those two axes swapped. A QTensor that was saved has its
    `scheme`, and `factors` holds its global scale, or one for each of its matrices.
    """

    layout: str
    element: Format
    shape: tuple[int, ...]
    scales: Stored
    block: tuple[int, int]
    factor: float | None = None
    divides: bool = False
    transposed: bool = False
    scheme: Scheme | None = None
    factors: Stored | None = None


class Weight(NamedTuple):
    name: str
    stored: Stored
    scaling: Scaling | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.scaling is None:
            return self.stored.shape
        shape = self.scaling.shape
        return (*shape[:-2], shape[-1], shape[-2]) if self.scaling.transposed else shape

    @property
    def transposed(self) -> bool:
        return self.scaling is not None and self.scaling.transposed

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.scaling is not None or self.stored.fmt is not None

    @property
    def is_encoded(self) -> bool:
        """Whether its values must be worked out from the stored bits. They come as float32."""
        return self.is_float and self.stored.dtype not in FLOAT_DTYPES

    @property
    def dtype(self) -> str:
        """That of its slabs."""
        return "float32" if self.is_encoded else self.stored.dtype

    @property
    def storage(self) -> str:
        return self.stored.dtype if self.scaling is None else self.scaling.layout

    def slabs(self, multiple: int = 1) -> Iterator[Slab]:
        """The values as vectors in row-major order, all but the last a multiple of `multiple`."""
        if self.size == 0:
            return
        if self.scaling is not None:
            yield from self._scaled_slabs(self.scaling, multiple)
            return
        bits, fmt = bits_of(self.stored.dtype), self.stored.fmt
        step = multiple * (2 if multiple * bits % 8 else 1)
        for start, stop in _spans(self.size, step * max(SLAB // step, 1)):
            data = self.stored.read_bytes(start * bits // 8, stop * bits // 8)
            if fmt is not None and self.is_encoded:
                yield decode(unpack(data, fmt) if bits < 8 else data, fmt)
            else:
                yield data.view(numpy_dtype(self.dtype))

    def _scaled_slabs(self, scaling: Scaling, multiple: int) -> Iterator[Slab]:
        height, width = (1, 1, *scaling.shape)[-2:]
        down, across = scaling.block
        row_bytes = self.stored.nbytes // (self.size // width)
        factors = None if scaling.factors is None else scaling.factors.read().reshape(-1)
        scales = scaling.scales.read().reshape(-1, -(-width // across))
        step = height if scaling.transposed else multiple // math.gcd(multiple, width)
        for start, stop in _spans(self.size // width, step * max(SLAB // (step * width), 1)):
            # Each row gets a copy of its blocks' scales, so that a slab can start at any row.
            matrix, row = np.divmod(np.arange(start, stop), height)
            places = (matrix * -(-height // down) + row // down) % len(scales)
            codes = self.stored.read_bytes(start * row_bytes, stop * row_bytes)
            rows = codes.reshape(-1, row_bytes)
            if scaling.scheme is None:
                values = _dequantize(scaling, rows, scales[places], width)
            else:
                by_row = Scheme(scaling.element, across, scaling.scheme.scale, factors is not None)
                each = None if factors is None else factors[matrix % len(factors)]
                parts: list[Slab] = [rows.view(self.stored.dtype), scales[places]]
                q = QTensor(parts[0], parts[1], by_row, (len(rows), width), global_scale=each)
                values = q.dequantize()
            if scaling.transposed:
                values = values.reshape(-1, height, width).swapaxes(1, 2)
            yield values.reshape(-1)


class Meter:
    """Counts the elements that have been read, for a caller's progress bar."""

    def __init__(self, progress: Callable[[int, int], object] | None) -> None:
        if progress is not None and not callable(progress):
            raise TypeError(
                f"progress must be a function of (done, total), got {kind_of(progress)}"
            )
        self._progress, self._done, self._total = progress, 0, 0

    def start(self, weights: Iterable[Weight]) -> None:
        self._total = sum(weight.size for weight in weights)
        self._report()

    def slabs(self, weight: Weight, multiple: int = 1) -> Iterator[Slab]:
        for slab in weight.slabs(multiple):
            yield slab
            self._done += slab.size
            self._report()

    def _report(self) -> None:
        if self._progress is not None:
            self._progress(self._done, self._total)


def _spans(size: int, step: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + step, size)) for start in range(0, size, step))


def _dequantize(
    scaling: Scaling, codes: NDArray[np.uint8], scales: Slab, width: int
) -> NDArray[np.float32]:
    global_scale = None
    if scaling.factor is not None and scaling.divides:
        with np.errstate(over="ignore"):
            scales = decode(scales.view(np.uint8), scales.dtype) / np.float32(scaling.factor)
    elif scaling.factor is not None:
        global_scale = np.array(scaling.factor, np.float32)
    elif scales.itemsize > 1:
        scales = scales.astype(np.float32)
    fmt = E8M0 if scales.dtype == np.uint8 else scales.dtype
    scheme = Scheme(scaling.element, scaling.block[1], fmt, global_scale is not None)
    return QTensor(
        codes, scales, scheme, (len(codes), width), global_scale=global_scale
    ).dequantize()
