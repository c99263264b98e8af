"""Fills a torch model from a checkpoint, whose quantized weights stay packed.

All is read and checked first. Only then is anything put in the model.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lowbit import _interrupts
from lowbit._arguments import kind_of
from lowbit._conversion import FLOAT_DTYPES
from lowbit._models import _reading, _transformers
from lowbit._models._transformers import Converter, Routes
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import CheckpointError
from lowbit.checkpoints._packed import as_stored
from lowbit.formats import FormatLike
from lowbit.quantization._qtensor import _float_name
from lowbit.torch_backend._kernels import DTYPE_NAMES
from lowbit.torch_backend._layers import _places
from lowbit.torch_backend._layers._holding import pack, ready_to_save
from lowbit.torch_backend._layers._places import Place
from lowbit.torch_backend._layers._weight import PackedWeight
from lowbit.torch_backend._tensors import TENSORS


def load_quantized(
    source: str | os.PathLike[str],
    *,
    model: nn.Module | None = None,
    dtype: FormatLike | None = None,
    device: torch.device | str | int | None = None,
    revision: str | None = None,
) -> nn.Module:
    """Loads a checkpoint into a model, with the file's own codes. No quantized weight is held wide.

    Args:
        source: A safetensors file, a model's folder or a Hugging Face name, in any layout that
            `Checkpoint` reads.
        model: The model to fill and return, which may be on the meta device. By default it is the
            transformers model that the config names, in evaluation mode.
        dtype: What the model computes in, and so the dtype of all that isn't quantized. By default
            that of `model`, or else of the config.
        device: By default where the model's tensors are, or for meta ones, torch's default device.
        revision: The branch, tag or commit of a Hugging Face model.

    Raises:
        CheckpointError: If a tensor is missing, is left over or has another shape, or if a buffer
            can be neither loaded nor rebuilt. Then `model` is as it was.

    >>> import safetensors.torch, lowbit.checkpoints
    >>> folder = getfixture("tmp_path")
    >>> safetensors.torch.save_file(nn.Linear(64, 8).state_dict(), folder / "a.safetensors")
    >>> _ = lowbit.checkpoints.convert(folder / "a.safetensors", folder / "b.safetensors", "mxfp4")
    >>> load_quantized(folder / "b.safetensors", model=nn.Linear(64, 8, device="meta"))
    QuantizedLinear(in_features=64, out_features=8, bias=True, scheme=mxfp4)
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module or None, got {kind_of(model)}")
    wanted = None if dtype is None else getattr(torch, _float_name(TENSORS, dtype))
    where = None if device is None else torch.empty(0, device=device).device
    checkpoint = Model(source, revision, whole=model is None)
    is_built = model is None
    if model is None:
        dtypes = (each.dtype for each in checkpoint.weights if not each.is_encoded)
        stored = next((each for each in dtypes if each in FLOAT_DTYPES), "float32")
        build = _transformers.builder(checkpoint, wanted, getattr(torch, stored))
        with torch.device("meta"):
            model = build()
        _transformers.read_generation_config(model, checkpoint)
        wanted = model.config.dtype
    loader = _Loader(checkpoint, model, wanted, where, converts=not is_built)
    with torch.no_grad():
        loader.read()
        with _interrupts.held():
            loader.install()
    return model


class _Loader:
    """With `converts`, the model's floats take `dtype`. One that was built in it already has."""

    def __init__(
        self,
        checkpoint: Model,
        model: nn.Module,
        dtype: torch.dtype | None,
        device: torch.device | None,
        converts: bool,
    ) -> None:
        self.checkpoint, self.model, self.dtype, self.device = checkpoint, model, dtype, device
        self.converts, self.is_transformers = converts, _transformers.is_model(model)
        self.places = _places.places_of(model)
        # Savers drop the codes of a packed weight that is tied to another, and leave its header.
        headers = {f"{name}{way}.header" for name in self.places for way in ("", ".transposed")}
        self.weights = {each.name: each for each in checkpoint.weights if each.name not in headers}
        self.misfits = _reading.Misfits(checkpoint.name)
        self.found: dict[str, Tensor] = {}

    def read(self) -> None:
        routes = self._routes()
        self._check(routes)
        for first, converter in routes.converters.items():
            self._convert(first, converter)
        pairs = list(self.checkpoint.metadata.items())  # Where safetensors' save_model notes ties.
        pairs += _transformers.tied_pairs(self.model) if self.is_transformers else []
        groups = _places.tied_groups(self.places, pairs)
        for group in groups:
            if not any(name in routes.direct or name in self.found for name in group):
                self._do_without(self.places[group[0]])
        self.misfits.check()
        for group in groups:
            self._read_group(group, routes.direct)

    def _routes(self) -> Routes:
        # What a packed model saved is under the model's own names.
        is_own = any(each.stored.name.endswith(".codes") for each in self.weights.values())
        left_over = [name for name in self.weights if name not in self.places]
        if not self.is_transformers or (is_own and not left_over):
            direct = {name: name for name in self.weights if name in self.places}
            return Routes(direct, {}, left_over)
        # A file's copy of a buffer that transformers no longer saves may be stale, or rounded.
        saved = [name for name, place in self.places.items() if place.is_saved]
        return _transformers.route(self.model, self.weights, saved, self._read)

    def _check(self, routes: Routes) -> None:
        for target, name in routes.direct.items():
            place, weight = self.places[target], self.weights[name]
            self.misfits.compare(weight, place.tensor.shape, DTYPE_NAMES[self._dtype_of(place)])
            if place.is_packed and not _reading.stays_packed(weight):
                self.misfits.add("the model is packed already, and the file is not, in", name)
        for name in _places.stray_meta_tensors(self.model):
            self.misfits.add("no file can fill the plain attribute on the meta device", name)
        left_over = routes.left_over
        if self.is_transformers:
            computed = [name for name, place in self.places.items() if not place.is_saved]
            left_over = _transformers.not_excused(self.model, left_over, computed)
        for name in left_over:
            self.misfits.left_over(name)

    def _convert(self, first: str, converter: Converter) -> None:
        """transformers makes the model's tensors from others."""
        was_packed = any(_reading.stays_packed(self.weights[name]) for name in converter.sources)
        try:
            results = converter.run()
        except CheckpointError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            self.misfits.add("the pieces don't join in", f"{first} ({error})")
            return
        for name, tensor in results.items():
            tensor = tensor[0] if isinstance(tensor, list) else tensor
            if name not in self.places:
                self.misfits.left_over(name)
                continue
            place = self.places[name]
            self.misfits.compare_shapes(name, tensor.shape, place.tensor.shape)
            if (was_packed or place.is_packed) and not isinstance(tensor, PackedWeight):
                self.misfits.add("the file's pieces can't be rearranged as packed weights in", name)
            self.found[name] = _owned(tensor).to(self._device_of(place))

    def _do_without(self, place: Place) -> None:
        """For a place that the file has nothing for."""
        is_optional = not place.is_saved or place.attribute == "num_batches_tracked"
        is_optional |= self.is_transformers and _transformers.may_be_missing(self.model, place.name)
        if not is_optional or (isinstance(place.module, nn.Linear) and not place.is_buffer):
            return self.misfits.missing(place.name)
        tensor: Tensor | None = place.tensor
        if place.attribute == "num_batches_tracked" and place.tensor.is_meta:
            tensor = torch.zeros_like(place.tensor, device="cpu")
        elif place.tensor.is_meta:
            tensor = _places.rebuilt(self.model, place)
        if tensor is None:
            return self.misfits.add("nothing loads or rebuilds the meta buffer", place.name)
        self.found[place.name] = tensor.to(self._device_of(place), self._dtype_of(place))
        return None

    def _read_group(self, group: list[str], direct: dict[str, str]) -> None:
        """Tied places get one tensor, unless the file has different values for them."""
        present = [name for name in group if name in direct]
        for name in present:
            weight, first = self.weights[direct[name]], self.weights[direct[present[0]]]
            if name != present[0] and _reading.are_equal(weight, first):
                self.found[name] = self.found[present[0]]
            else:
                self.found[name] = self._read(weight.name, name).to(
                    self._device_of(self.places[name])
                )
        shared = next(self.found[name] for name in group if name in self.found)
        for name in group:
            self.found.setdefault(name, shared)

    def _read(self, name: str, target: str) -> Tensor:
        weight, place = self.weights[name], self.places[target]
        dtype = self._dtype_of(place)
        if place.is_buffer or not _reading.stays_packed(weight):
            return _as_tensor(_reading.read_values(weight, DTYPE_NAMES[dtype]), dtype)
        q = as_stored(weight, DTYPE_NAMES[dtype])
        parts = [torch.from_numpy(part) for part in q._parts]
        return PackedWeight.of(q._with_parts(parts), weight.transposed)

    def _dtype_of(self, place: Place) -> torch.dtype:
        if self.dtype is None or not place.tensor.is_floating_point():
            return place.tensor.dtype
        if self.is_transformers and _transformers.keeps_float32(
            self.model, place.name, DTYPE_NAMES[self.dtype]
        ):
            return torch.float32
        # Rounded frequencies would turn far positions by the wrong angle.
        is_frequency = place.is_buffer and "freq" in place.attribute
        return self.dtype if self.converts and not is_frequency else place.tensor.dtype

    def _device_of(self, place: Place) -> torch.device:
        choices = (place.tensor.device, torch.get_default_device(), torch.device("cpu"))
        return self.device or next(each for each in choices if each.type != "meta")

    def install(self) -> None:
        parameters: dict[int, nn.Parameter] = {}  # By the id of what was read.
        refilled: set[int] = set()
        for name, place in self.places.items():
            old, new = place.tensor, self.found[name]
            if isinstance(new, PackedWeight):
                pack(name.rpartition(".")[0], place.module, place.attribute, new)
            elif place.is_buffer:
                setattr(place.module, place.attribute, new)
            else:
                if id(new) not in parameters:
                    is_free = id(old) not in refilled and old.device == new.device
                    parameters[id(new)] = _parameter(old, new, is_free)
                    refilled.add(id(old))
                setattr(place.module, place.attribute, parameters[id(new)])
        if self.is_transformers:
            _transformers.mark_loaded(self.model.modules(), self.dtype)
        ready_to_save(self.model)


def _parameter(old: Any, values: Tensor, refills: bool) -> nn.Parameter:
    """The old object where it can be, since an optimizer may hold it."""
    if not refills:
        return nn.Parameter(values, old.requires_grad)
    old.grad, old.data = None, values.detach()
    return old


def _as_tensor(values: NDArray[Any], dtype: torch.dtype) -> Tensor:
    """By way of bytes, since torch takes no NumPy bfloat16."""
    if values.size == 0:
        return torch.empty(values.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(values.reshape(-1).view(np.uint8)).view(dtype).reshape(values.shape)


def _owned(tensor: Tensor) -> Tensor:
    """With memory of its own: safetensors refuses to save the pieces of one tensor."""
    if not isinstance(tensor, PackedWeight):
        is_whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        return tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)
    q = tensor.stored
    parts = [_owned(q.codes), *[part.clone() for part in q._parts[1:]]]
    return PackedWeight.of(q._with_parts(parts), tensor.is_transposed)
