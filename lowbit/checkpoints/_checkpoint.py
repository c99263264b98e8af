"""A checkpoint, opened and checked."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowbit._arguments import kind_of
from lowbit.checkpoints import _configs, _files, _layouts, _source
from lowbit.checkpoints._errors import CheckpointError, some
from lowbit.checkpoints._packed import as_stored
from lowbit.checkpoints._safetensors import Stored, numpy_dtype, read_header
from lowbit.quantization import QTensor
from lowbit.quantization._transposing import transposed


class Model:
    """All that can be known of a checkpoint without reading its weights."""

    def __init__(
        self, source: str | os.PathLike[str], revision: str | None, whole: bool = False
    ) -> None:
        if not isinstance(source, (str, os.PathLike)):
            raise TypeError(f"source must be a path or a Hugging Face name, got {kind_of(source)}")
        self.name = os.fspath(source)
        self.source = _source.locate(source, revision, whole)
        self.config = _files.read_json(self.source.config) if self.source.config else {}
        self.metadata: dict[str, str] = {}
        self.stored: dict[str, Stored] = {}
        for shard in self.source.shards:
            tensors, metadata = read_header(self.source.folder / shard)
            self.metadata.update(metadata)
            for new in tensors:
                if (first := self.stored.setdefault(new.name, new)) is not new:
                    raise CheckpointError(f"{new.name} is in both {first.path} and {new.path}")
        if missing := [name for name in self.source.listed if name not in self.stored]:
            raise CheckpointError(
                f"{self.name}: {self.source.index_file} lists {some(missing)}, which no shard holds"
            )

        _configs.check_comfy_formats(self.stored.values(), self.metadata, self.name)
        declared = _configs.declared(self.config, self.metadata, self.name)
        try:
            found = _layouts.find_weights(self.stored, declared, self.source.is_partial)
            self.weights, self.activation_scales = found
        except CheckpointError as error:
            raise CheckpointError(f"{self.name}: {error}") from None


class Checkpoint(Mapping[str, NDArray[Any]]):
    """The tensors of a model by name, as NumPy arrays, each read when it is asked for.

    A quantized weight comes as its float32 values, under its plain name, and its scales don't
    appear. Any other tensor has its stored dtype.

    Args:
        source: A safetensors file, a model's folder, sharded or not, or a Hugging Face name.
        revision: The branch, tag or commit of a Hugging Face model.

    Raises:
        CheckpointError: If a file is damaged, or holds a scale in no known layout.

    >>> import numpy as np, safetensors.numpy
    >>> path = getfixture("tmp_path") / "model.safetensors"
    >>> codes, scale = np.full((1, 16), 0x21, np.uint8), np.array([[128]], np.uint8)
    >>> safetensors.numpy.save_file({"fc.weight_packed": codes, "fc.weight_scale": scale}, path)
    >>> checkpoint = Checkpoint(path)
    >>> list(checkpoint), checkpoint["fc.weight"][0, :4].tolist()
    (['fc.weight'], [1.0, 2.0, 1.0, 2.0])
    """

    def __init__(self, source: str | os.PathLike[str], *, revision: str | None = None) -> None:
        model = Model(source, revision)
        self._name = model.name
        self._weights = {weight.name: weight for weight in model.weights}

    def __getitem__(self, name: str) -> NDArray[Any]:
        weight = self._weights[name]
        if not weight.is_encoded:
            return weight.stored.read()
        values, start = np.empty(weight.size, numpy_dtype(weight.dtype)), 0
        for slab in weight.slabs():
            values[start : start + slab.size] = slab
            start += slab.size
        return values.reshape(weight.shape)

    def quantized(self, name: str) -> QTensor[NDArray[Any]]:
        """A quantized weight as a `QTensor` of NumPy arrays, with the file's own codes.

        It has the shape and the values of ``checkpoint[name]``. Where the file divides by a global
        scale, the QTensor multiplies by its reciprocal, so they may differ in the last bit or two.

        >>> import numpy as np, safetensors.numpy
        >>> path = getfixture("tmp_path") / "model.safetensors"
        >>> codes, scale = np.full((1, 16), 0x21, np.uint8), np.array([[128]], np.uint8)
        >>> safetensors.numpy.save_file({"w_packed": codes, "w_scale": scale}, path)
        >>> Checkpoint(path).quantized("w")
        QTensor(mxfp4, shape=(1, 32), dtype=float32, nbytes=17)
        """
        weight = self._weights[name]
        return transposed(as_stored(weight)) if weight.transposed else as_stored(weight)

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return f"Checkpoint({self._name!r})"
