"""`inspect`: one pass over a checkpoint's weights."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, Callable

import numpy as np

from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._inspection import Inspection, TensorReport
from lowbit.checkpoints._progress import Meter
from lowbit.checkpoints._weights import Weight
from lowbit.formats import Format, _as_format
from lowbit.overflow import tensor_stats
from lowbit.quantization._scheme import NAMED_SCHEMES


def inspect(
    source: str | os.PathLike[str],
    fits: Any = None,
    *,
    revision: str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Inspection:
    """Finds each tensor's range, NaNs and infs, and what rounding it to a format would lose.

    It judges weights only. A model whose weights fit may still overflow in its activations, which
    `lowbit.watch` judges. A quantized weight is judged by its values, with its scales applied.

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
    tensors = [_report(weight, meter.slabs(weight), fmt) for weight in model.weights]
    return Inspection(model.name, fmt, tuple(sorted(tensors, key=_badness, reverse=True)))


def _format(fits: Any) -> Format | None:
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


def _report(weight: Weight, slabs: Iterable[Any], fmt: Format | None) -> TensorReport:
    fmt = fmt if weight.is_float else None  # Nothing casts the others.
    names = ["nan", "inf", "zero", *(["overflow", "underflow", "subnormal"] if fmt else [])]
    counts: dict[str, Any] = dict.fromkeys(names, 0)
    histogram: Counter[int] = Counter()
    absmax, absmin = 0.0, math.inf
    for slab in slabs:
        stats = tensor_stats(slab, fmt)
        for name in names:
            counts[name] += int(getattr(stats, name))
        absmax, absmin = (
            max(absmax, float(stats.absmax)),
            min(absmin, float(stats.absmin) or absmin),
        )
        for place in np.flatnonzero(stats.histogram).tolist():
            histogram[stats.exponents[place]] += int(stats.histogram[place])
    if fmt is not None:
        counts["headroom"] = math.log2(fmt.max) - math.log2(absmax) if absmax else math.inf
    return TensorReport(
        name=weight.name,
        storage=weight.storage,
        shape=weight.shape,
        absmax=absmax,
        absmin=absmin if absmax else 0.0,
        histogram=dict(sorted(histogram.items())),
        **counts,
    )


def _badness(tensor: TensorReport) -> tuple[float, ...]:
    """First NaN and inf, then overflow by how far, then underflow by its share, then size."""
    return (
        tensor.nan + tensor.inf,
        tensor.absmax if tensor.overflow else 0,
        tensor._share_lost,
        tensor.headroom is not None,
        tensor.absmax,
    )
