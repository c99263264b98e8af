"""A checkpoint, opened and checked."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowbit._arguments import kind_of
from lowbit.checkpoints import _claims, _configs, _declared, _files, _foreign, _keys, _source
from lowbit.checkpoints._errors import CheckpointError, some
from lowbit.checkpoints._layouts import split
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
        self.config = _read_config(self.source)
        self.metadata: dict[str, str] = {}
        self.stored = self._read_headers()

        has_codes = any(map(_claims.is_codes, self.stored.values()))
        configs = _declared.find_configs(
            self.source, self.config, self.metadata, has_codes, self.name
        )
        _declared.check_methods(configs, self.name)
        _declared.check_comfy_formats(self.stored.values(), self.metadata, self.name)
        with self._named_in_errors():
            _foreign.refuse_known(self.stored, self.config)
        for what, config in configs.items():
            _keys.check(config, what, has_codes)
        index = _configs.index_metadata(self.source.rest_of_index)
        self.declared = _declared.declared(configs, self.config, index)
        with self._named_in_errors():
            found = _claims.find_weights(self.stored, self.declared, self.source.is_partial)
        self.weights, self.activation_scales = found
        if not configs and not self.source.owns_folder:
            self._check_neighbours()

    @contextlib.contextmanager
    def _named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            raise CheckpointError(f"{self.name}: {error}") from None

    def _read_headers(self) -> dict[str, Stored]:
        """A later shard may replace a weight of an earlier one. The index says which counts."""
        source = self.source
        copies: dict[str, list[Stored]] = {}
        for shard in source.shards:
            tensors, metadata = read_header(source.folder / shard)
            self.metadata.update(metadata)
            for tensor in tensors:
                copies.setdefault(tensor.name, []).append(tensor)
        if missing := [name for name in source.listed if name not in copies]:
            raise CheckpointError(
                f"{self.name}: {source.index_file} lists {some(missing)}, which no shard holds"
            )
        replaced = set()
        for name, same in copies.items():
            if len(same) > 1:
                path = source.folder / source.listed.get(name, "")
                if path not in [each.path for each in same]:
                    raise CheckpointError(
                        f"{name} is in both {same[0].path} and {same[1].path}, and no index says "
                        "which counts: list it under one of them in the index's weight_map"
                    )
                old = (each for each in same if each.path != path and _claims.is_codes(each))
                replaced |= {(split(name)[0], each.path) for each in old}
                same[:] = [each for each in same if each.path == path]

        def is_current(tensor: Stored) -> bool:
            """The scales of a weight that was replaced are still in its shard, but not listed."""
            module, leaf = split(tensor.name)
            is_leftover = replaced and (module, tensor.path) in replaced and "scale" in leaf
            return not is_leftover or tensor.name in source.listed

        return {name: same[0] for name, same in copies.items() if is_current(same[0])}

    def _check_neighbours(self) -> None:
        """A config beside a lone file may be another model's, or may say how to read this one."""
        if any(name.endswith("_scale_2") for name in self.stored):
            beside, where = self.source._replace(is_file=False), str(self.source.folder)
            configs = _declared.find_configs(beside, _read_config(beside), {}, True, where)
            if options := sorted(_declared.options(configs)):
                raise CheckpointError(
                    f"a config beside {self.name} has {some(options)}: name the folder if it is "
                    "this file's, and else move the file"
                )

    def doubts(self) -> list[str]:
        """Why the weights that are read may not be the whole model."""
        doubts = []
        if unlisted := self.source.unlisted():
            doubts.append(f"{some(unlisted, 8)} went unread, as no index of this model lists it")
        if self.is_adapter:
            doubts.append(f"this is {_foreign.ADAPTER}")
        return doubts

    @property
    def integer_weights(self) -> list[str]:
        """Those that can only be quantized, in some way that nothing in the files explains."""
        others = (each for each in self.weights if not each.is_float and len(each.shape) > 1)
        named = (each for each in others if each.name.endswith(("weight", "_blocks", ".blocks")))
        return [each.name for each in named if "int" in each.dtype]

    @property
    def is_adapter(self) -> bool:
        matrices = {weight.name for weight in self.weights if len(weight.shape) > 1}
        return self.source.stem == "adapter_model" or _foreign.is_adapter(matrices)


def _read_config(source: _source.Source) -> _files.JsonObject:
    return _files.read_json(source.config) if source.config else {}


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
