"""`inspect`, and what it returns: a verdict, a table, JSON and a plot."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Callable

import numpy as np

from lowbit.checkpoints import _plot
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import one_line, some
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._fused import fused_groups
from lowbit.checkpoints._tensor_report import MOST_LOST, TensorReport, badness, report_on
from lowbit.checkpoints._weights import Meter, Weight
from lowbit.formats import _DTYPE_NAMES, E8M0, Format, FormatLike, _as_format
from lowbit.overflow import _text
from lowbit.overflow._text import counted
from lowbit.quantization._scheme import NAMED_SCHEMES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SCOPE = "This judges weights only. To judge activations, run the model under lowbit.watch."
_JSON_VERSION = 1


@dataclass(frozen=True, repr=False)
class Inspection:
    """What `inspect` found. It prints as a table with a verdict, in notebooks too.

    Attributes:
        source: The checkpoint, as it was named.
        format: What it was judged against, or None.
        tensors: All of them, worst first. A scale is among them only if it holds NaN or inf.
        notes: What else is amiss, or was not judged. The verdict ends with them.

    >>> import lowbit
    >>> tensor = TensorReport("w", "float32", (2,), 1, 0, 0, 1.0, 1.0, {0: 1}, 0, 0, 0, 16.0)
    >>> Inspection("model.safetensors", lowbit.FP16, (tensor,)).verdict
    'Does not fit fp16: NaN or inf in 1 tensor (w).'
    """

    source: str
    format: Format | None
    tensors: tuple[TensorReport, ...]
    notes: tuple[str, ...] = ()

    @property
    def fits(self) -> bool:
        """Whether every tensor fits. Without a format, whether all are finite."""
        return all(tensor.fits for tensor in self.tensors)

    @property
    def verdict(self) -> str:
        """One line that says whether it fits, and if not, which tensors don't."""
        return " ".join([self._finding(), *(f"Note: {note}." for note in self.notes)])

    def _finding(self) -> str:
        kinds = {
            "NaN or inf": [t.name for t in self.tensors if t.nan or t.inf],
            "overflow": [t.name for t in self.tensors if t.overflow],
            "most values become zero": [t.name for t in self.tensors if t._share_lost > MOST_LOST],
        }
        faults = "; ".join(
            f"{kind} in {counted(len(names), 'tensor')} ({some(names)})"
            for kind, names in kinds.items()
            if names
        )
        if faults:
            outcome = "Not finite" if self.format is None else f"Does not fit {self.format}"
            return one_line(f"{outcome}: {faults}.")
        if self.format is None:
            return f"Finite: no NaN or inf in {counted(len(self.tensors), 'tensor')}."
        judged = [tensor for tensor in self.tensors if tensor.headroom is not None]
        largest = max((tensor.absmax for tensor in judged), default=0)
        lost = sum(tensor.underflow or 0 for tensor in judged)
        size = sum(math.prod(tensor.shape) for tensor in judged)
        return (
            f"Fits {self.format}: the largest magnitude is {largest:.5g} and the limit "
            f"{self.format.max:.5g}; {lost:,} of {counted(size, 'value')} would become zero."
        )

    def to_json(self, indent: int | None = None) -> str:
        """Strict JSON in ASCII. An infinite headroom, that of a tensor of zeros, is null."""

        def entry(tensor: TensorReport) -> JsonObject:
            headroom = None if tensor.headroom == math.inf else tensor.headroom
            return {**asdict(tensor), "headroom": headroom, "fits": tensor.fits}

        report = {
            "version": _JSON_VERSION,
            "source": self.source,
            "format": None if self.format is None else self.format.name,
            "fits": self.fits,
            "verdict": self.verdict,
            "scope": SCOPE,
            **({"notes": self.notes} if self.notes else {}),
            "tensors": list(map(entry, self.tensors)),
        }
        return json.dumps(report, indent=indent, allow_nan=False)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """A matplotlib figure: the histogram of all magnitudes, and that of each worst tensor.

        Args:
            path: An image file to write it to. Its suffix, such as .png or .svg, gives the kind.
        """
        figure = _plot.draw(self.source, self.verdict, self.format, self.tensors)
        if path is not None:
            _plot.save(figure, path)
        return figure

    def _table(self, most: int | None = None) -> tuple[list[str], list[list[str]]]:
        def cells(tensor: TensorReport) -> list[str]:
            counts = (tensor.nan, tensor.inf, tensor.overflow, tensor.underflow)
            return [
                one_line(tensor.name),
                tensor.storage,
                "x".join(map(str, tensor.shape)) or "scalar",
                f"{tensor.absmin:.3g}",
                f"{tensor.absmax:.5g}",
                *("-" if count is None else f"{count:,}" for count in counts),
            ]

        header = ["tensor", "storage", "shape", "absmin", "absmax", "NaN", "inf"]
        header += [] if self.format is None else ["overflow", "underflow"]
        return header, [cells(tensor)[: len(header)] for tensor in self.tensors[:most]]

    def __repr__(self) -> str:
        return "\n".join([_text.text_table(*self._table()), "", self.verdict, SCOPE])

    def _repr_html_(self) -> str:
        return _text.html_lines([self.verdict, SCOPE]) + _text.html_table(*self._table())


def inspect(
    source: str | os.PathLike[str],
    fits: FormatLike | None = None,
    *,
    revision: str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Inspection:
    """Finds each tensor's range, NaNs and infs, and what rounding it to a format would lose.

    It judges weights only. A model whose weights fit may still overflow in its activations, which
    `lowbit.watch` judges. A quantized weight is judged by its values, with its scales applied.
    The scales of activations and of the key-value cache must be finite too.

    Args:
        source: A safetensors file, a model's folder, sharded or not, or a Hugging Face name.
        fits: A `Format`, its name or a dtype, to judge a plain cast to it, with no scale.
        revision: The branch, tag or commit of a Hugging Face model.
        progress: Called again and again with how many elements are done, and how many there are.

    Raises:
        CheckpointError: If a file is damaged, or holds a scale in no known layout.

    >>> import numpy as np, safetensors.numpy
    >>> path = getfixture("tmp_path") / "model.safetensors"
    >>> safetensors.numpy.save_file({"a": np.float32([1, 2]), "b": np.float32([3, 1e5])}, path)
    >>> report = inspect(path, fits="fp16")
    >>> report.fits, [(tensor.name, tensor.overflow) for tensor in report.tensors]
    (False, [('b', 1), ('a', 0)])
    """
    fmt, meter = _format(fits), Meter(progress)
    model = Model(source, revision)
    meter.start(model.weights)
    tensors = [report_on(weight, meter.slabs(weight), fmt) for weight in model.weights]
    scales, notes = _faulty_scales(model, tensors), model.doubts()
    if names := _not_positive(model):
        notes.append(f"activations would be divided by zero or a negative scale in {some(names)}")
    if names := _unshared(model):
        notes.append(
            f"vLLM would misread {some(names)}, which it joins under one global scale though "
            "theirs differ: convert the model again"
        )
    if names := model.integer_weights:
        notes.append(f"the integers of {some(names)} are in no known layout, and were not judged")
    worst_first = sorted([*scales, *tensors], key=badness, reverse=True)
    return Inspection(model.name, fmt, tuple(worst_first), tuple(map(one_line, notes)))


def _faulty_scales(model: Model, reports: Sequence[TensorReport]) -> list[TensorReport]:
    """A weight's scale shows in its values, so it is read again only if they are not finite."""
    scales = [model.stored[name] for name in model.activation_scales]
    for weight, report in zip(model.weights, reports):
        if weight.scaling is not None and (report.nan or report.inf):
            stored, scheme = model.stored[weight.scaling.scales.name], weight.scaling.scheme
            dtype = _DTYPE_NAMES.get((E8M0 if scheme is None else scheme.scale)._spec, stored.dtype)
            scales.append(replace(stored, dtype=dtype) if stored.dtype == "uint8" else stored)
    weights = (Weight(stored.name, stored) for stored in scales)
    judged = (report_on(weight, weight.slabs(), None) for weight in weights)
    return [report for report in judged if not report.fits]


def _unshared(model: Model) -> list[str]:
    factors = {w.name: w.scaling.factor for w in model.weights if w.scaling and w.scaling.factor}
    joined: dict[tuple[str, str], list[str]] = {}
    for group in fused_groups(factors, surely=True):
        for name in group:  # Each expert may have its own.
            joined.setdefault((group[0], ".".join(name.split(".")[:-2])), []).append(name)
    mixed = (names for names in joined.values() if len({factors[name] for name in names}) > 1)
    return [name for names in mixed for name in names]


def _not_positive(model: Model) -> list[str]:
    """What calibration leaves for a layer that it never reached."""
    scales = [Weight(name, model.stored[name]) for name in model.activation_scales]
    floats = [each for each in scales if each.is_float and not each.name.endswith("zero_point")]
    with np.errstate(invalid="ignore"):
        return [each.name for each in floats if any((slab <= 0).any() for slab in each.slabs())]


def _format(fits: FormatLike | None) -> Format | None:
    if fits is None:
        return None
    if isinstance(fits, str) and fits.lower() in NAMED_SCHEMES:
        raise ValueError(
            f"fits takes a format, and {fits} is a scheme, whose scales fit any finite weights: "
            "leave it out to look for NaN and inf, or give "
            f"{NAMED_SCHEMES[fits.lower()].element} to judge a cast with no scale"
        )
    fmt = _as_format(fits, "fits")
    if not fmt._sign_bits:
        raise ValueError(f"fits must be a format with a sign and a zero, got {fmt}")
    return fmt
