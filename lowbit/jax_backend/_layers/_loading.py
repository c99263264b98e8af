"""Fills a Flax NNX model from a checkpoint, whose quantized weights stay packed.

A file may use Flax's names or torch's. ``fc.kernel`` is read from ``fc.kernel``, which is
[in, out], or else from ``fc.weight``, which is [out, in]. All is read and checked first. Only then
is anything put in the model.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from lowbit import _interrupts
from lowbit._arguments import kind_of
from lowbit._conversion import FLOAT_DTYPES
from lowbit._models import _reading
from lowbit._models._choice import joined
from lowbit.checkpoints import _compressed
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._packed import as_stored
from lowbit.checkpoints._weights import Weight
from lowbit.formats import FormatLike
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._layers._choice import is_general, matrix_shape, variables
from lowbit.jax_backend._layers._holding import PackedVariable, pack
from lowbit.quantization import QTensor
from lowbit.quantization._qtensor import _float_name

_TORCH_NAMES = {
    "embedding": "weight",
    "scale": "weight",
    "mean": "running_mean",
    "var": "running_var",
}
_CONV1D_LAYERS = ("c_attn", "q_attn", "c_proj", "c_fc")


class _Place(NamedTuple):
    path: str
    holder: Any
    attribute: str
    variable: Any

    @property
    def name(self) -> str:
        return joined(self.path, self.attribute)


class _Source(NamedTuple):
    """With `is_swapped`, the weight is the other way round from the place that it fills."""

    weight: Weight
    is_swapped: bool = False


def load_quantized(
    source: str | os.PathLike[str],
    *,
    model: nnx.Module | None = None,
    dtype: FormatLike | None = None,
    device: jax.Device | jax.sharding.Sharding | None = None,
    revision: str | None = None,
) -> nnx.Module:
    """Loads a checkpoint into `model`, with the file's own codes. No quantized weight is held wide.

    Args:
        source: A safetensors file, a model's folder or a Hugging Face name, in any layout that
            `Checkpoint` reads. Its tensors have the model's paths, with Flax's names or torch's.
        model: The model to fill and return. It may be abstract, from `nnx.eval_shape`.
        dtype: That of the model's floats. By default each keeps its own.
        device: By default a wide tensor lies as the model's did, and a packed one on JAX's default.
        revision: The branch, tag or commit of a Hugging Face model.

    Raises:
        CheckpointError: If a tensor is missing, is left over or has another shape. Then `model` is
            as it was.

    >>> import numpy as np, safetensors.numpy, lowbit.checkpoints
    >>> a, b = (getfixture("tmp_path") / f"{name}.safetensors" for name in "ab")
    >>> safetensors.numpy.save_file({"weight": np.ones((8, 64), np.float32)}, a)
    >>> _ = lowbit.checkpoints.convert(a, b, "mxfp4")
    >>> model = nnx.eval_shape(lambda: nnx.Linear(64, 8, use_bias=False, rngs=nnx.Rngs(0)))
    >>> load_quantized(b, model=model).weight
    QTensor(mxfp4, shape=(8, 64), dtype=float32, nbytes=272)
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"model must be the flax.nnx.Module to fill, got {kind_of(model)}: only in torch can "
            "it be built from a config"
        )
    wanted = None if dtype is None else _float_name(ARRAYS, dtype)
    places = list(_places_of(model))
    sources = _sources(Model(source, revision), places)
    found: dict[tuple[str, bool], Any] = {}
    for place in places:
        if (each := sources.get(place.name)) and (each.weight.name, each.is_swapped) not in found:
            found[each.weight.name, each.is_swapped] = _read(each, place.variable, wanted, device)
    with _interrupts.held():
        for place in places:
            if each := sources.get(place.name):
                _install(place, each, found[each.weight.name, each.is_swapped])
    return model


def _places_of(model: nnx.Module) -> Iterator[_Place]:
    for each in variables(model, leaves=(nnx.Variable, PackedVariable)):
        yield _Place(*each)


def _sources(checkpoint: Model, places: list[_Place]) -> dict[str, _Source]:
    """What fills each place, unless it keeps what it has. It raises if anything doesn't fit."""
    weights = {weight.name.replace("/", "."): weight for weight in checkpoint.weights}
    has_conv1d = _compressed.has_conv1d(checkpoint)
    own = {place.name: _source_of(place, weights, has_conv1d) for place in places}
    by_variable = {id(x.variable): own[x.name] for x in reversed(places) if own[x.name]}
    misfits, sources = _reading.Misfits(checkpoint.name), {}
    for place in places:
        variable, mine = place.variable, own[place.name]
        source = by_variable.get(id(variable))  # Tied places share it.
        if source is None:
            if isinstance(variable, (nnx.Param, nnx.BatchStat, PackedVariable)):
                misfits.missing(place.name)
            elif any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(variable)):
                misfits.add("nothing loads or rebuilds the abstract variable", place.name)
            continue
        if (
            mine
            and mine.weight is not source.weight
            and not _reading.are_equal(mine.weight, source.weight)
        ):
            misfits.add("it has other values than the model ties to", place.name)
        misfits.compare(source.weight, _shape_in_file(place, source), str(variable.dtype))
        if isinstance(variable, PackedVariable) and not _reading.stays_packed(source.weight):
            misfits.add("the model is packed already, and the file is not, in", place.name)
        sources[place.name] = source
    used = {source.weight.name for source in own.values() if source}
    for weight in checkpoint.weights:
        if weight.name not in used and not weight.name.endswith("num_batches_tracked"):
            misfits.left_over(weight.name)
    misfits.check()
    return sources


def _shape_in_file(place: _Place, source: _Source) -> tuple[int, ...]:
    """An `nnx.LinearGeneral` is packed as a matrix, and so is saved as one."""
    shape = place.variable.shape
    if is_general(place.holder) and place.attribute == "kernel":
        is_matrix = isinstance(place.variable, PackedVariable) and place.variable.features
        if is_matrix or (_reading.stays_packed(source.weight) and source.weight.shape != shape):
            shape = matrix_shape(place.holder)
    return (*shape[:-2], shape[-1], shape[-2]) if source.is_swapped else shape


def _source_of(place: _Place, weights: Mapping[str, Weight], has_conv1d: bool) -> _Source | None:
    if place.name in weights:
        return _Source(weights[place.name])
    is_kernel = isinstance(place.holder, nnx.Linear) and place.attribute == "kernel"
    leaf = "weight" if is_kernel else _TORCH_NAMES.get(place.attribute, place.attribute)
    weight = weights.get(joined(place.path, leaf))
    is_conv1d = has_conv1d and place.path.endswith(_CONV1D_LAYERS)  # These are [in, out] too.
    return None if weight is None else _Source(weight, is_kernel and not is_conv1d)


def _read(source: _Source, variable: Any, wanted: str | None, device: Any) -> Any:
    dtype = str(variable.dtype)
    dtype = wanted if wanted and dtype in FLOAT_DTYPES else dtype
    if _reading.stays_packed(source.weight):
        return jax.device_put(as_stored(source.weight, dtype), device)
    values = _reading.read_values(source.weight, dtype)
    sharding = getattr(jax.tree.leaves(variable)[0], "sharding", None)
    is_placed = isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh)
    return jax.device_put(
        values.mT if source.is_swapped else values, device or (sharding if is_placed else None)
    )


def _install(place: _Place, source: _Source, value: Any) -> None:
    # An embedding gives the dtype that its table first had.
    if isinstance(place.holder, nnx.Embed) and place.holder.dtype == place.variable.dtype:
        place.holder.dtype = value.dtype
    if isinstance(value, QTensor):
        pack(place.holder, place.attribute, value, source.is_swapped != source.weight.transposed)
    else:
        place.variable.set_value(value)
