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
from lowbit.checkpoints._safetensors import bits_of
from lowbit.checkpoints._weights import Weight
from lowbit.formats import Format
from lowbit.quantization import Scheme

SKIPPED = "skipped"
WIDE = "kept wide in the source"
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

    def matches(self, name: str) -> bool:
        return any(test(name) for test in self._tests.values())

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
    model: Model, to: Scheme | Format, skip: Patterns, include: Patterns
) -> dict[str, str]:
    """The reason for each weight that is not to be quantized or cast."""
    names = [weight.name for weight in model.weights]
    skipped = skip.matching(names, [f"{head}.weight" for head in HEADS])
    included = include.matching(names)
    # safetensors' save_model drops all but one of the tied tensors, and notes which that is.
    tied = {name for pair in model.metadata.items() for name in pair}
    has_layers = any(split(name)[1] == "weight" for name in names)
    has_16_bits = any(_wide_bits(weight) == 16 for weight in model.weights)

    def reason(weight: Weight) -> str | None:
        if not weight.is_float:
            return "not floats"
        if weight.name in skipped:
            return SKIPPED
        if isinstance(to, Format):
            is_wide = has_16_bits and _wide_bits(weight) > max(to.bits, 16)
            return WIDE if is_wide and weight.name not in included else None
        is_chosen = weight.name in included or weight.scaling is not None
        if weight.size == 0 or len(weight.shape) < 2:
            return "not a matrix"
        if not is_chosen and (role := _role(weight, tied, has_layers)):
            return role
        down, across = to.block or (None, None)
        return RAGGED if down == 1 and weight.shape[-1] % (across or 1) else None

    reasons = {weight.name: why for weight in model.weights if (why := reason(weight))}
    if isinstance(to, Scheme) and has_16_bits:
        layers = [weight for weight in model.weights if weight.name not in reasons]
        reasons.update(dict.fromkeys(_wider_layers(model, layers) - included, WIDE))
    return reasons


def _wide_bits(weight: Weight) -> int:
    """The size of its floats, or 0 if it is quantized or has none."""
    is_plain = weight.is_float and weight.scaling is None and not weight.is_encoded
    return bits_of(weight.dtype) if is_plain else 0


def _wider_layers(model: Model, layers: Sequence[Weight]) -> set[str]:
    """Those that a quantization passed over, or else those of 32 bits among narrower ones."""
    is_quantized = model.declared.is_quantized and any(each.scaling for each in layers)
    usual = 0 if is_quantized else 16
    wider = {each.name for each in layers if _wide_bits(each) > usual}
    return wider if len(wider) < len(layers) else set()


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
