"""The files of a converted model: laid out, and known to be readable, before any is made."""

from __future__ import annotations

import json
import math
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lowbit.checkpoints import _claims, _configs, _declared, _files, _foreign
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import CheckpointError, some
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._recoding import Job, Recoder
from lowbit.checkpoints._safetensors import Entry, Stored, Writer, new_header, numpy_dtype
from lowbit.checkpoints._source import CONFIG, SUFFIX


class Output:
    """One file with `is_file`, or else a folder. `dtype` and `quantization` are for its config.

    Attributes:
        carried: The other files, which are copied.
        sources: Every file that is read.
    """

    def __init__(
        self,
        model: Model,
        jobs: Sequence[Job],
        is_file: bool,
        dtype: str | None,
        quantization: JsonObject | None,
    ) -> None:
        source = model.source
        self._model, self._is_file = model, is_file
        _check_read_back(model, jobs, quantization)
        self.carried, self.left_behind = ([], []) if is_file else source.other_files()
        names = filter(None, [*source.shards, *self.carried, source.index_file])
        self.sources = [*(source.folder / name for name in names), *filter(None, [source.config])]
        self.tensor_bytes = sum(entry.nbytes for entry in _entries(jobs))
        self._shards = {"the file": list(jobs)} if is_file else self._by_shard(jobs)

        documents = {}
        if not is_file and source.index_file is not None:
            places = {e.name: shard for shard, own in self._shards.items() for e in _entries(own)}
            index = _configs.new_index(source.rest_of_index, places, self.tensor_bytes)
            documents[source.index_file] = index
        if not is_file and source.config is not None:
            documents[CONFIG] = _configs.new_config(model.config, dtype, quantization)
            quantization = None
        self._texts = {name: json.dumps(each, indent=2) + "\n" for name, each in documents.items()}
        self._metadata = _configs.new_metadata(model.metadata, model.stored, quantization)
        self._check_limits()

    def _by_shard(self, jobs: Sequence[Job]) -> dict[str, list[Job]]:
        """Each weight goes, with its scales, in the shard that had its codes."""
        source = self._model.source
        names = {source.folder / name: name.removesuffix(SUFFIX) + SUFFIX for name in source.shards}
        shards: dict[str, list[Job]] = {name: [] for name in names.values()}
        for job in jobs:
            shards[names[job.weight.stored.path]].append(job)
        return shards

    def _check_limits(self) -> None:
        try:
            for name, text in self._texts.items():
                _files.check_limits(text, name)
            for name, jobs in self._shards.items():
                header = new_header(_entries(jobs), self._metadata)[0]
                _files.check_limits(header + " " * 7, f"the header of {name}")  # It is padded.
        except CheckpointError as error:
            raise CheckpointError(
                f"the result could not be read back, as {error}: convert fewer tensors, or a "
                "source in more shards to a folder"
            ) from None

    @property
    def nbytes(self) -> int:
        folder = self._model.source.folder
        return self.tensor_bytes + sum((folder / name).stat().st_size for name in self.carried)

    def write(self, new: Path, recoder: Recoder) -> None:
        """Once `recoder` has failed, it only reads on, to find all the tensors at fault."""
        recoder.meter.start(self._model.weights)
        for name, jobs in self._shards.items():
            with open(new if self._is_file else _with_parents(new / name), "xb") as file:
                writer = Writer(file, _entries(jobs), self._metadata)
                for job in jobs:
                    for tensor, piece in recoder.pieces(job):
                        if not recoder.has_failed:
                            writer.append(tensor, piece)
        for name in self.carried:
            path = self._model.source.folder / name
            with _files.reading(path):  # So that an error names the right file.
                pass
            shutil.copyfile(path, _with_parents(new / name))
        for name, text in self._texts.items():
            (new / name).write_text(text, encoding="ascii")

    def rehearse(self, recoder: Recoder) -> None:
        """Does the work of `write`, and keeps nothing."""
        recoder.meter.start(self._model.weights)
        for job in (job for jobs in self._shards.values() for job in jobs):
            for _ in recoder.pieces(job):
                pass


def _entries(jobs: Sequence[Job]) -> list[Entry]:
    return [entry for job in jobs for entry in job.entries]


def _with_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class _Planned(Stored):
    """A tensor that is not written yet. Ones are a sound value for every scale."""

    def read_bytes(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.ones(math.prod(self.shape), numpy_dtype(self.dtype)).view(np.uint8)[start:stop]


def _check_read_back(model: Model, jobs: Sequence[Job], quantization: JsonObject | None) -> None:
    """Gives the reader the names that will be written: it must find the same weights in them."""
    entries, advice = _entries(jobs), "leave that weight alone with --skip"
    tensors: dict[str, Stored] = {
        each.name: _Planned(each.name, each.dtype, each.shape, Path(), 0, ()) for each in entries
    }
    if len(tensors) < len(entries):
        counts = Counter(entry.name for entry in entries)
        taken = some([name for name, count in counts.items() if count > 1])
        raise CheckpointError(
            f"{model.name} already has {taken}, a name that a quantized weight needs: {advice}"
        )
    configs = {} if quantization is None else {"the new config": quantization}
    try:
        _foreign.refuse_known(tensors, {})
        weights = _claims.find_weights(
            tensors, _declared.declared(configs, model.config, {}), False
        )
    except CheckpointError as error:
        raise CheckpointError(f"in the result, {error}: {advice}") from None
    found = {weight.name: weight.shape for weight in weights[0]}
    if lost := [job.weight.name for job in jobs if found.get(job.weight.name) != job.weight.shape]:
        raise CheckpointError(
            f"in the result, {some(lost)} would be taken for a part of a quantized weight: {advice}"
        )
