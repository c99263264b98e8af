"""All that a conversion will write, worked out from the headers alone, and the writing of it.

For a Llama and fp8, each weight gets a job. That of q_proj.weight lists two entries, the codes and
a scale. That of norm.weight lists one, a copy, with the reason "not a matrix". The entries
give every header and the size on disk, so whatever can't be written is refused before any of it is.
"""

from __future__ import annotations

import json
import shutil
from collections import Counter
from pathlib import Path
from typing import Callable

from lowbit.checkpoints import _compressed, _configs, _files, _layouts, _selection
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import CheckpointError, some, tensors_named
from lowbit.checkpoints._recoding import Job, Recoder
from lowbit.checkpoints._safetensors import Entry, Writer
from lowbit.checkpoints._selection import Patterns
from lowbit.checkpoints._source import CONFIG, SUFFIX
from lowbit.checkpoints._weights import Weight
from lowbit.formats import _BY_DTYPE, _DTYPE_NAMES, Format
from lowbit.overflow._text import counted
from lowbit.quantization import Scheme


class ConversionPlan:
    """With `is_file`, all the tensors go in one file. Otherwise it is for a folder.

    Attributes:
        cast_format: That of the weights that are cast, or that stop being quantized.
        sources: Every file that is read.
        notes: What the user should know before it is written.
    """

    def __init__(
        self, model: Model, to: Scheme | Format, skip: Patterns, include: Patterns, is_file: bool
    ) -> None:
        source = model.source
        if source.is_partial and not is_file:
            raise CheckpointError(
                f"{model.name} is one shard of several: name the model's folder, or else a "
                f"destination that ends in {SUFFIX}"
            )
        if source.index_file is not None and not model.weights:
            raise CheckpointError(f"{model.name} has no weights in its shards")
        self._model, self._is_file = model, is_file
        self._scheme = to if isinstance(to, Scheme) else None
        own_format = _BY_DTYPE[_configs.model_dtype(model.config)]
        self.cast_format = to if isinstance(to, Format) else own_format
        reasons = _selection.left_alone(model, self._scheme, skip, include)
        self.jobs = [self._job(weight, reasons.get(weight.name)) for weight in model.weights]
        self._check_names()
        self.carried, self.left_behind = ([], []) if is_file else source.other_files()
        names = filter(None, [*source.shards, *self.carried, source.index_file])
        self.sources = [*(source.folder / name for name in names), *filter(None, [source.config])]
        self.tensor_bytes = sum(entry.nbytes for job in self.jobs for entry in job.entries)
        self._has_config = not is_file and source.config is not None
        self._quantization, self.notes = None, self._notes()
        if self._scheme is not None:
            chosen = self._chosen(self._scheme)
            self._quantization = _compressed.quantization_config(model, self._scheme, chosen)
            self.notes += _compressed.loading_notes(model, self._scheme, chosen, self._has_config)

    def _job(self, weight: Weight, reason: str | None) -> Job:
        if self._scheme is not None and reason is None:
            return Job(weight, _compressed.entries(weight, self._scheme), self._scheme)
        # A cast that skips a quantized weight keeps its float32 values.
        keeps_dtype = reason and not (weight.is_encoded and self._scheme)
        dtype = weight.dtype if keeps_dtype else _DTYPE_NAMES[self.cast_format._spec]
        return Job(weight, [Entry(weight.name, dtype, weight.shape)], reason=reason)

    def _check_names(self) -> None:
        entries = [entry for job in self.jobs for entry in job.entries]
        names = Counter(entry.name for entry in entries)
        if taken := [name for name, count in names.items() if count > 1]:
            raise CheckpointError(
                f"{self._model.name} already has {some(taken)}, a name that a quantized weight "
                "needs: leave that weight alone with --skip"
            )
        others = [job.entries[0] for job in self.jobs if job.scheme is None]
        if found := [entry.name for entry in _layouts.strays(others, entries)]:
            raise CheckpointError(
                f"{some(found)} would look like the scale of a quantized weight beside it: leave "
                "that weight alone with --skip"
            )
        if self._scheme and (found := [e.name for e in others if _layouts.needs_a_scale(e)]):
            raise CheckpointError(
                f"{some(found)} looks like a packed weight whose scale is missing, so the model "
                "can't be quantized"
            )

    def _chosen(self, scheme: Scheme) -> list[Weight]:
        chosen = [job.weight for job in self.jobs if job.scheme is not None]
        if not chosen:
            reasons = Counter(job.reason for job in self.jobs).most_common()
            found = ", ".join(f"{reason}: {count}" for reason, count in reasons) or "no tensors"
            raise CheckpointError(
                f"{self._model.name} has nothing to quantize to {scheme} ({found}): --include "
                "names matrices that are by default left alone"
            )
        return chosen

    def _names(self, test: Callable[[Job], object]) -> list[str]:
        return [job.weight.name for job in self.jobs if test(job)]

    def _notes(self) -> list[str]:
        notes, fmt = [], self.cast_format
        if lost := self._model.activation_scales:
            notes.append(f"the result has no activation scales, and so drops {tensors_named(lost)}")
        if names := self._names(lambda job: job.reason == _selection.RAGGED):
            notes.append(
                f"transformers can't load {self._scheme} rows that are not whole blocks, so "
                f"{counted(len(names), 'tensor')} won't be quantized: {some(names)}"
            )
        if names := self._names(lambda job: job.reason and job.weight.is_encoded):
            dtype = _DTYPE_NAMES[fmt._spec] if self._scheme else "float32"
            notes.append(
                f"what is left alone can't stay quantized, and so becomes {dtype} in "
                f"{tensors_named(names)}"
            )
        names = self._names(
            lambda job: job.reason == _selection.SKIPPED and _BY_DTYPE[job.storage].max > fmt.max
        )
        if names and self._scheme is None and self._has_config:
            notes.append(
                f"a loader that casts the whole model to {fmt}, as transformers does, will narrow "
                f"the skipped tensors too: {some(names)}"
            )
        return notes

    def check_rounding(self, rounding: str) -> None:
        names = self._names(lambda job: (job.weight.dtype, job.storage) == ("float64", "float32"))
        if names and rounding != "nearest":
            raise CheckpointError(
                f"float64 is rounded to fp32 only to nearest, got {rounding}, and {some(names)} is "
                "float64: leave the rounding out"
            )

    @property
    def nbytes(self) -> int:
        folder = self._model.source.folder
        return self.tensor_bytes + sum((folder / name).stat().st_size for name in self.carried)

    def write(self, new: Path, recoder: Recoder) -> None:
        """Once `recoder` has failed, it only reads on, to find all the tensors at fault."""
        model, source = self._model, self._model.source
        recoder.meter.start(model.weights)
        if self._is_file:
            self._write_shard(new, self.jobs, recoder)
            return
        # Each weight goes, with its scales, in the shard that had its codes.
        names = {source.folder / name: name.removesuffix(SUFFIX) + SUFFIX for name in source.shards}
        shards: dict[str, list[Job]] = {name: [] for name in names.values()}
        for job in self.jobs:
            shards[names[job.weight.stored.path]].append(job)
        for name in (*shards, *self.carried):
            (new / name).parent.mkdir(parents=True, exist_ok=True)
        places = {}
        for shard, jobs in shards.items():
            self._write_shard(new / shard, jobs, recoder)
            places.update({entry.name: shard for job in jobs for entry in job.entries})
        for name in self.carried:
            with _files.reading(source.folder / name):  # So that an error names the right file.
                pass
            shutil.copyfile(source.folder / name, new / name)
        if source.index_file is not None:
            metadata = {"total_size": self.tensor_bytes}
            index = {"metadata": metadata, "weight_map": dict(sorted(places.items()))}
            _write_json(new / source.index_file, index)
        if self._has_config:
            dtype = _DTYPE_NAMES[self.cast_format._spec] if self._scheme is None else None
            _write_json(new / CONFIG, _configs.new_config(model.config, dtype, self._quantization))

    def _write_shard(self, path: Path, jobs: list[Job], recoder: Recoder) -> None:
        quantization = None if self._has_config else self._quantization
        metadata = _configs.new_metadata(self._model.metadata, quantization)
        with open(path, "xb") as file:
            writer = Writer(file, [entry for job in jobs for entry in job.entries], metadata)
            for job in jobs:
                for name, piece in recoder.pieces(job):
                    if not recoder.has_failed:
                        writer.append(name, piece)


def _write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="ascii")
