"""`convert`: checks its arguments, makes a plan, says what there is to know, and writes."""

from __future__ import annotations

import math
import os
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Literal, NamedTuple

from lowbit._arguments import as_bool, as_uint64, kind_of
from lowbit.checkpoints import _compressed, _selection, _staging
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import CheckpointError, CheckpointWarning, one_line, size_text, some
from lowbit.checkpoints._losses import Losses
from lowbit.checkpoints._plan import ENGINES, ConversionPlan
from lowbit.checkpoints._recoding import Recoder
from lowbit.checkpoints._selection import Patterns
from lowbit.checkpoints._source import SUFFIX
from lowbit.checkpoints._weights import Meter
from lowbit.formats import _BY_NAME, Format, FormatLike, _name_of
from lowbit.overflow._text import counted
from lowbit.quantization import Scheme
from lowbit.quantization._plan import rule_of
from lowbit.quantization._scheme import NAMED_SCHEMES, SchemeLike
from lowbit.rounding import _checks

DTYPES = ("bf16", "fp16", "fp32")
TARGETS = (*_compressed.FORMATS, *DTYPES)
_NAMED: dict[str, Scheme | Format] = {**_BY_NAME, **NAMED_SCHEMES}


class TensorChange(NamedTuple):
    """What a conversion does with one tensor.

    Attributes:
        before: Its dtype, or the scheme that it is quantized in.
        after: The same for the result.
        reason: Why it is not converted as asked, or None if it is.

    >>> TensorChange("lm_head.weight", (8, 4), "bfloat16", "bfloat16", "output head").reason
    'output head'
    """

    name: str
    shape: tuple[int, ...]
    before: str
    after: str
    reason: str | None


@dataclass(frozen=True, repr=False)
class Conversion:
    """What `convert` did, or in a dry run would do. It prints as a summary.

    Attributes:
        dest: The file or the folder.
        to: The name of the scheme or the dtype.
        tensors: Each of the source's, in its order.
        source_bytes: The size of the source's tensors.
        dest_bytes: That of the new ones.
        carried: The other files, which are copied.
        left_behind: Those that are not, such as the same weights in another format.
        notes: The text of each warning.
        written: False after a dry run.
        errors: If they were asked for, each tensor's relative L2 error, worst first.
        errors_are_sampled: Whether they are estimates, from a part of each large tensor.

    >>> change = TensorChange("w", (2,), "float32", "float16", None)
    >>> Conversion(Path("out"), "fp16", (change,), 8, 4, (), (), (), True)
    Wrote out: 1 tensor as fp16 (100.0% of the values), 4 bytes from 8 bytes.
    """

    dest: Path
    to: str
    tensors: tuple[TensorChange, ...]
    source_bytes: int
    dest_bytes: int
    carried: tuple[str, ...]
    left_behind: tuple[str, ...]
    notes: tuple[str, ...]
    written: bool
    errors: dict[str, float] = field(default_factory=dict, hash=False)
    errors_are_sampled: bool = False

    def __repr__(self) -> str:
        sizes = [math.prod(tensor.shape) for tensor in self.tensors]
        changed = [size for size, tensor in zip(sizes, self.tensors) if tensor.reason is None]
        lines = [
            f"{'Wrote' if self.written else 'Would write'} {self.dest}: "
            f"{counted(len(changed), 'tensor')} as {self.to} "
            f"({sum(changed) / max(sum(sizes), 1):.1%} of the values), "
            f"{size_text(self.dest_bytes)} from {size_text(self.source_bytes)}."
        ]
        reasons = Counter(tensor.reason for tensor in self.tensors if tensor.reason)
        for reason, _ in reasons.most_common():
            alone = [tensor.name for tensor in self.tensors if tensor.reason == reason]
            most = 8 if reason == _selection.WIDE else 1
            lines.append(f"Left alone ({reason}): {some(alone, most)}")
        if any(self.errors.values()):
            worst, error = next(iter(self.errors.items()))
            how = " (from a sample: --errors measures all)" if self.errors_are_sampled else ""
            lines.append(f"Worst relative error{how}: {error:.3g}, in {worst}")
        for what, names in (("Carried over", self.carried), ("Left behind", self.left_behind)):
            lines += [f"{what}: {some(names, 8)}"] if names else []
        return "\n".join(map(one_line, lines))


def convert(
    source: str | os.PathLike[str],
    dest: str | os.PathLike[str],
    to: SchemeLike | FormatLike,
    *,
    rounding: str = "nearest",
    seed: int = 0,
    scale_rule: str | None = None,
    saturate: bool = False,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    engine: str | None = None,
    errors: bool | Literal["sample"] = False,
    force: bool = False,
    dry_run: bool = False,
    revision: str | None = None,
    progress: Callable[[int, int], object] | None = None,
) -> Conversion:
    """Writes a model again, quantized in the compressed-tensors layout or in another float dtype.

    `dest` appears whole or not at all. Without an `engine`, if transformers can't load the result,
    a `CheckpointWarning` says so before anything is written.

    Args:
        source: A safetensors file, a model's folder, sharded or not, or a Hugging Face name.
        dest: One file if its name ends in .safetensors. Otherwise a folder, which also gets the
            config, the tokenizer and the other files.
        to: A named scheme, for the weights of the linear layers; or bf16, fp16 or fp32, for the
            float tensors.
        rounding: As in `lowbit.encode`.
        seed: For stochastic rounding. The same seed gives the same bytes on any machine.
        scale_rule: ``"floor"``, ``"ceil"`` or ``"mse"``, as in `lowbit.quantize`.
        saturate: Whether to clamp what would overflow a dtype, and inf, instead of refusing.
        skip: Tensors to leave alone: each pattern is a part of a name, with ``*`` and ``?`` as in a
            shell, or a regular expression after ``re:``.
        include: Patterns for tensors to convert that are by default left alone: what the source
            keeps wider than the rest, and for a scheme embeddings, output heads, routers and tied
            weights. `skip` goes first.
        engine: ``"transformers"`` or ``"vllm"``, to write what that engine loads, or else refuse.
        errors: Whether to measure each tensor's relative error, even in a dry run. ``"sample"``
            costs next to nothing: in a large model it measures a part of each tensor.
        force: Whether to replace `dest`, and all that it holds, if it exists.
        dry_run: Whether to stop after the plan, with no weight read and nothing written.
        revision: The branch, tag or commit of a Hugging Face model.
        progress: Called again and again with how many elements are done, and how many there are.

    Raises:
        DoesNotFitError: If a tensor would overflow the dtype, or one to quantize has NaN or inf.
        CheckpointError: If the source can't be read, `engine` couldn't load the result, or `dest`
            can't be written.

    >>> import numpy as np, safetensors.numpy
    >>> folder = getfixture("tmp_path")
    >>> safetensors.numpy.save_file({"w": np.float32([0.1, 3])}, folder / "a.safetensors")
    >>> convert(folder / "a.safetensors", folder / "b.safetensors", "fp16").dest_bytes
    4
    >>> safetensors.numpy.load_file(folder / "b.safetensors")
    {'w': array([0.1, 3. ], dtype=float16)}
    """
    target, path = _target(to), _path(dest)
    _checks.mode(rounding, saturate)
    _check_scale_rule(scale_rule, target)
    force, dry_run = as_bool("force", force), as_bool("dry_run", dry_run)
    if engine not in (None, *ENGINES):
        raise ValueError(f"engine must be one of {', '.join(ENGINES)}, got {engine!r}")
    is_exact = errors != "sample" and as_bool("errors", errors)
    meter, seed = Meter(progress), as_uint64("seed", seed)
    skipped, included = Patterns("skip", skip), Patterns("include", include)
    is_file = path.suffix.lower() == SUFFIX

    model = Model(source, revision, whole=not is_file)
    plan = ConversionPlan(model, target, skipped, included, is_file, engine)
    plan.check_rounding(rounding)
    place = _staging.check_destination(path, plan.output.sources, is_file, force)
    if model.source.would_be_hidden_by(place):
        raise CheckpointError(f"{path} would be loaded in place of the source: choose another name")
    notes = _warn(plan.notes)
    losses = Losses(model.weights, is_exact, is_wanted=is_exact or (bool(errors) and not dry_run))
    recoder = Recoder(meter, rounding, seed, scale_rule, saturate, losses)
    if not dry_run:
        with _staging.staged(place, plan.output.nbytes, force) as new:
            plan.output.write(new, recoder)
            notes += _warn(recoder.findings(plan.cast_format))
    elif is_exact:
        plan.output.rehearse(recoder)
        notes += _warn(recoder.findings(plan.cast_format))
    changes = [
        TensorChange(weight.name, weight.shape, weight.storage, job.storage, job.reason)
        for weight, job in zip(model.weights, plan.jobs)
    ]
    return Conversion(
        dest=path,
        to=target.name,
        tensors=tuple(changes),
        source_bytes=sum(stored.nbytes for stored in model.stored.values()),
        dest_bytes=plan.output.tensor_bytes,
        carried=tuple(plan.output.carried),
        left_behind=tuple(plan.output.left_behind),
        notes=tuple(notes),
        written=not dry_run,
        errors=losses.worst_first(),
        errors_are_sampled=losses.is_sampled,
    )


def _target(to: object) -> Scheme | Format:
    named = to if isinstance(to, (Scheme, Format)) else _NAMED.get(_name_of(to) or "")
    for name in TARGETS:
        if named == _NAMED[name]:
            return _NAMED[name]
    raise ValueError(f"to must be one of {', '.join(TARGETS)}, got {to!r}")


def _path(dest: object) -> Path:
    if not isinstance(dest, (str, os.PathLike)):
        raise TypeError(f"dest must be a path, got {kind_of(dest)}")
    if not os.fspath(dest):
        raise CheckpointError("dest is empty: name a folder, or a file that ends in .safetensors")
    return Path(os.path.expanduser(dest))


def _check_scale_rule(scale_rule: str | None, target: Scheme | Format) -> None:
    if isinstance(target, Scheme):
        rule_of(target, scale_rule)
    elif scale_rule is not None:
        raise ValueError(f"scale_rule is for a scheme, and {target} has no scales: leave it out")


def _warn(notes: Sequence[str]) -> list[str]:
    lines = list(map(one_line, notes))
    for line in lines:
        warnings.warn(line, CheckpointWarning, stacklevel=3)
    return lines
