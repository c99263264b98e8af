"""All that a conversion will write, worked out from the headers alone.

For a Llama and fp8, each weight gets a job. That of q_proj.weight lists two entries, the codes and
a scale. That of norm.weight lists one, a copy, with the reason "not a matrix". The entries
give every header and the size on disk, so whatever can't be written is refused before any of it is.
"""

from __future__ import annotations

from collections import Counter
from typing import Callable

from lowbit.checkpoints import _compressed, _configs, _foreign, _keys, _selection, _vllm
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import CheckpointError, some, tensors_named
from lowbit.checkpoints._fused import fused_groups
from lowbit.checkpoints._output import Output
from lowbit.checkpoints._recoding import Job
from lowbit.checkpoints._safetensors import Entry
from lowbit.checkpoints._selection import Patterns
from lowbit.checkpoints._source import SUFFIX
from lowbit.checkpoints._weights import Weight
from lowbit.formats import _BY_DTYPE, _DTYPE_NAMES, Format
from lowbit.overflow._text import counted
from lowbit.quantization import Scheme

ENGINES = ("transformers", "vllm")
_SMALL = 64  # With fewer values, the size of the scales is of no account.


def _has_tiny_blocks(job: Job) -> bool:
    """As a convolution's weight of [out, in, 1, 1] has."""
    if job.scheme is None or job.weight.size < _SMALL:
        return False
    return job.entries[1].nbytes > job.entries[0].nbytes


class ConversionPlan:
    """With `is_file`, all the tensors go in one file. Otherwise it is for a folder.

    Attributes:
        cast_format: That of the weights that are cast, or that stop being quantized.
        notes: What the user should know before it is written.
    """

    def __init__(
        self,
        model: Model,
        to: Scheme | Format,
        skip: Patterns,
        include: Patterns,
        is_file: bool,
        engine: str | None,
    ) -> None:
        self._model, self._is_file = model, is_file
        self._scheme = to if isinstance(to, Scheme) else None
        self._has_config = not is_file and model.source.config is not None
        self._check_source(skip)
        own_format = _BY_DTYPE[_configs.model_dtype(model.config)]
        self.cast_format = to if isinstance(to, Format) else own_format
        self.jobs = self._jobs(_selection.left_alone(model, to, skip, include))
        chosen, quantization, dtype = self._chosen(), None, None
        if self._scheme is None:
            dtype = _DTYPE_NAMES[self.cast_format._spec]
        else:
            maker = _vllm if engine == "vllm" else _compressed
            quantization = maker.quantization_config(model, self._scheme, chosen)
        self.notes = [*self._notes(), *self._loading_notes(engine, chosen), *model.doubts()]
        self.output = Output(model, self.jobs, is_file, dtype, quantization)

    def _check_source(self, skip: Patterns) -> None:
        model = self._model
        if model.source.is_partial and not self._is_file:
            raise CheckpointError(
                f"{model.name} is one shard of several: name the model's folder, or else a "
                f"destination that ends in {SUFFIX}"
            )
        if model.source.index_file is not None and not model.weights:
            raise CheckpointError(f"{model.name} has no weights in its shards")
        if self._scheme is not None and model.is_adapter:
            raise CheckpointError(
                f"{model.name} is {_foreign.ADAPTER}, and peft can't load it quantized: merge it "
                "into the base model (peft's merge_and_unload), and convert that"
            )
        if model.declared.is_pruned and self._has_config:
            raise CheckpointError(
                f"only the {_keys.PRUNED} of {model.name} says how many experts each layer has, "
                "and a new config would lose it: convert the model before it is pruned"
            )
        if packed := [name for name in model.integer_weights if not skip.matches(name)]:
            raise CheckpointError(
                f"{some(packed)} looks like a packed weight: it holds integers, and nothing says "
                "how they are quantized. Convert the unquantized model, or if they are plain "
                "integers, copy them with --skip"
            )

    def _jobs(self, reasons: dict[str, str]) -> list[Job]:
        weights, scheme = {weight.name: weight for weight in self._model.weights}, self._scheme
        sharing: dict[str, tuple[Weight, ...]] = {}
        if scheme is not None and scheme.global_scale:
            for group in fused_groups(name for name in weights if name not in reasons):
                sharing.update(dict.fromkeys(group, tuple(weights[name] for name in group)))

        def job(weight: Weight, reason: str | None) -> Job:
            if scheme is not None and reason is None:
                entries = _compressed.entries(weight, scheme)
                return Job(weight, entries, scheme, sharing=sharing.get(weight.name, ()))
            # A cast that skips a quantized weight keeps its float32 values.
            keeps_dtype = reason and not (weight.is_encoded and scheme)
            dtype = weight.dtype if keeps_dtype else _DTYPE_NAMES[self.cast_format._spec]
            return Job(weight, [Entry(weight.name, dtype, weight.shape)], reason=reason)

        return [job(weight, reasons.get(name)) for name, weight in weights.items()]

    def _chosen(self) -> list[Weight]:
        chosen = [job.weight for job in self.jobs if job.scheme is not None]
        if self._scheme is not None and not chosen:
            reasons = Counter(job.reason for job in self.jobs).most_common()
            found = ", ".join(f"{reason}: {count}" for reason, count in reasons) or "no tensors"
            raise CheckpointError(
                f"{self._model.name} has nothing to quantize to {self._scheme} ({found}): "
                "--include names matrices that are by default left alone"
            )
        return chosen

    def _loading_notes(self, engine: str | None, chosen: list[Weight]) -> list[str]:
        """What may keep transformers from loading the result. With an engine, it is an error."""
        model, scheme = self._model, self._scheme
        if not self._has_config or not _configs.model_types(model.config):
            cause = "can't load the result, which has no config.json with a model_type"
            if engine is not None:
                raise CheckpointError(
                    f"{engine} {cause}: convert a model's folder to a folder, or leave --engine out"
                )
            then = "lowbit can read it, and convert it back"
            return [] if scheme is None else [f"transformers {cause}; {then}"]
        if engine == "vllm":
            if problem := _vllm.obstacle(model, scheme, chosen):
                raise CheckpointError(f"nothing was written for vLLM, as {problem}")
            return []
        problem = _compressed.obstacle(model, scheme, chosen)
        if engine is not None and model.source.stem != "model":
            problem = f"transformers looks for model{SUFFIX} or its index: rename the source's"
        if engine is not None and problem:
            raise CheckpointError(f"{problem}. To write it all the same, leave --engine out")
        return [*filter(None, [problem]), *_compressed.doubts(model, scheme)]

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
        if names := self._names(_has_tiny_blocks):
            notes.append(
                "blocks run along the last axis, and so hold one element or a few in "
                f"{tensors_named(names)}; their scales take more room than their codes"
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
