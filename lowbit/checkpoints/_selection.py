"""Which weights a conversion leaves alone, and why. It has only names and shapes to go by."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Callable

from lowbit._arguments import kind_of
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._errors import CheckpointError
from lowbit.checkpoints._layouts import split
from lowbit.checkpoints._weights import Weight
from lowbit.quantization import Scheme

SKIPPED = "skipped"
RAGGED = "rows that are not whole blocks"
# Layers that transformers ties to the embeddings, so that a file often lacks them.
HEADS = (
    *("lm_head", "embed_out", "output_projection", "proj_out", "lm_loss"),
    *("lm_head.decoder", "predictions.decoder", "vocab_projector", "generator_lm_head"),
)
_ROLES = {
    "embedding": r"[^.]*(embed|emb(?![a-z])|relative_attention_bias)[^.]*(\.\d+)?|wte|wpe|shared",
    "norm": r"[^.]*norm[^.]*|ln(_[^.]*|\d*)",
    "output head": rf"{'|'.join(each for each in HEADS if each != 'proj_out')}|classifier|score"
    r"|qa_outputs",
    "router": r"gate|router|shared_expert_gate|router\.layer",
}
_TOP_HEADS = ("output", "head", "proj_out", "decoder")  # Deeper down, these are ordinary layers.


class Patterns:
    """Parts of tensor names, with shell wildcards, or regular expressions after "re:"."""

    def __init__(self, argument: str, patterns: str | Iterable[str]) -> None:
        if isinstance(patterns, str) or not isinstance(patterns, Iterable):
            patterns = [patterns]
        texts = list(patterns)
        for text in texts:
            if not isinstance(text, str):
                raise TypeError(f"{argument} must be a string or several, got {kind_of(text)}")
        self._argument = argument
        self._tests = {text: _as_test(argument, text) for text in texts}

    def __bool__(self) -> bool:
        return bool(self._tests)

    def matching(self, names: Sequence[str], absent: Sequence[str] = ()) -> set[str]:
        """A pattern that matches neither those nor the names in `absent` is taken for a mistake."""
        matched: set[str] = set()
        for text, test in self._tests.items():
            found = [name for name in names if test(name)]
            if not found and not any(map(test, absent)):
                raise CheckpointError(
                    f"the {self._argument} pattern {text!r} matches no tensor: give a part of a "
                    "name, with * for any text, or a regular expression after 're:'"
                )
            matched.update(found)
        return matched


def _as_test(argument: str, text: str) -> Callable[[str], bool]:
    if not text.removeprefix("re:"):
        raise ValueError(f"{argument} has an empty pattern, which would match every tensor")
    if text.startswith("re:"):
        try:
            expression = re.compile(text[3:])
        except re.error as error:
            raise ValueError(f"{argument} has the bad expression {text!r}: {error}") from None
        # compressed-tensors' patterns are for the layer's name, and end before ".weight".
        return lambda name: any(map(expression.search, (name, split(name)[0][:-1])))
    # So that "layers.1" is not a part of "layers.10".
    before, after = ("[!0-9]" if end.isdigit() else "" for end in (text[0], text[-1]))
    forms = [f"*{before}{form}{after}*" for form in {text, glob.escape(text)}]
    return lambda name: any(fnmatchcase(f".{name}.", form) for form in forms)


def left_alone(
    model: Model, scheme: Scheme | None, skip: Patterns, include: Patterns
) -> dict[str, str]:
    """The reason for each weight that is not to be quantized to `scheme`, or with None, cast."""
    names = [weight.name for weight in model.weights]
    skipped = skip.matching(names, [f"{head}.weight" for head in HEADS])
    included = include.matching(names)
    # safetensors' save_model drops all but one of the tied tensors, and notes which that is.
    tied = {name for pair in model.metadata.items() for name in pair}
    has_layers = any(split(name)[1] == "weight" for name in names)

    def reason(weight: Weight) -> str | None:
        if not weight.is_float:
            return "not floats"
        if weight.name in skipped:
            return SKIPPED
        if scheme is None:
            return None
        is_chosen = weight.name in included or weight.scaling is not None
        if weight.size == 0 or len(weight.shape) < 2:
            return "not a matrix"
        if not is_chosen and (role := _role(weight, tied, has_layers)):
            return role
        down, across = scheme.block or (None, None)
        return RAGGED if down == 1 and weight.shape[-1] % (across or 1) else None

    return {weight.name: why for weight in model.weights if (why := reason(weight))}


def _role(weight: Weight, tied: set[str], has_layers: bool) -> str | None:
    """What it is, unless it looks like the weight of an ordinary linear layer."""
    if len(weight.shape) > 2:
        return "not a matrix"
    role = named_role(weight.name)
    if role is None and has_layers and split(weight.name)[1] != "weight":
        return "not a layer's weight"
    return role or ("tied" if weight.name in tied else None)


def named_role(name: str) -> str | None:
    layer = name.removesuffix(".weight").lower()[-200:]
    for role, pattern in _ROLES.items():
        if re.search(rf"(^|\.)({pattern})$", layer):
            return role
    return "output head" if layer in _TOP_HEADS else None
