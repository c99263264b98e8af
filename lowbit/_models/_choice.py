"""Which layers of a live model are quantized: those whose weights `convert` would take."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, Union

from lowbit.checkpoints._selection import HEADS, Patterns, named_role

ModuleT = TypeVar("ModuleT")
PatternsLike = Union[str, Iterable[str]]
Held = tuple[str, object, object]
"""A tensor's name, the tensor, and the module that holds it under that name."""

# What torch.compile, checkpointing, DistributedDataParallel and peft add to a layer's name.
_WRAPPERS = re.compile(
    r"^((_orig_mod|module|base_model\.model)\.)+"
    r"|\.(_orig_mod|_checkpoint_wrapped_module)(?=\.|$)"
    r"|\.(base_layer|original_module|modules_to_save\.[^.]+)$"
)
_ADAPTER = re.compile(r"(^|\.)lora_[AB]\.")


@dataclass(frozen=True)
class Layer(Generic[ModuleT]):
    """A weight that inputs are multiplied by, or an embedding's table.

    Attributes:
        path: The module's name in the model, which is "" for the model itself.
        attribute: Which attribute of `module` holds the weight.
        transposed: Whether its last two axes are [in, out].
        stacked: Whether a first axis counts experts, or layers that are scanned over.
    """

    path: str
    module: ModuleT
    attribute: str
    transposed: bool = False
    stacked: bool = False
    is_embedding: bool = False

    @property
    def weight_name(self) -> str:
        return joined(self.path, self.attribute)

    @property
    def is_wide(self) -> bool:
        """Whether its floats have more than 16 bits."""
        return getattr(self.module, self.attribute).dtype.itemsize > 2

    @property
    def name(self) -> str:
        """What users call it: the module's name, or the weight's where a module has several."""
        is_only = self.attribute in ("weight", "kernel", "embedding")
        return self.path if is_only else self.weight_name


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def choose(
    layers: Sequence[Layer[ModuleT]],
    tensors: Iterable[Held],
    skip: PatternsLike,
    include: PatternsLike,
) -> list[Layer[ModuleT]]:
    """Each chosen layer once. A module with several names is in `layers` under each of them.

    `tensors` are all of the model's, likewise. A pattern must match one.
    """
    holders: dict[int, dict[str, int]] = {}
    for name, tensor, holder in tensors:
        holders.setdefault(id(tensor), {})[name] = id(holder)
    names = [name for each in holders.values() for name in each]
    tied = {name for each in holders.values() if len(set(each.values())) > 1 for name in each}
    skipped = Patterns("skip", skip).matching(names, [f"{head}.weight" for head in HEADS])
    included = Patterns("include", include).matching(names)
    aliases: dict[tuple[int, str], list[Layer[ModuleT]]] = {}
    for layer in layers:
        aliases.setdefault((id(layer.module), layer.attribute), []).append(layer)

    def is_chosen(same: list[Layer[ModuleT]]) -> bool:
        own = {layer.weight_name for layer in same}
        is_ordinary = own.isdisjoint(tied) and not any(map(_has_a_role, same))
        return own.isdisjoint(skipped) and (is_ordinary or not own.isdisjoint(included))

    if included and included.isdisjoint(layer.weight_name for layer in layers):
        raise ValueError(
            f"include matches only tensors that can't be quantized here, such as {min(included)}: "
            "name a linear layer"
        )
    taken = list(filter(is_chosen, aliases.values()))
    # A 16-bit model has its reasons for a layer in float32, as T5 has for its `wo`.
    keeps_wide = not all(same[0].is_wide for same in taken)
    return [
        same[0]
        for same in taken
        if not (keeps_wide and same[0].is_wide) or any(x.weight_name in included for x in same)
    ]


def warn_if_none(layers: Sequence[Layer[ModuleT]], stacklevel: int) -> None:
    if not layers:
        warnings.warn(
            "the model has no layer to quantize: embeddings, heads, routers and tied weights are "
            "left alone unless include names them, and packed layers always",
            stacklevel=stacklevel + 1,
        )


def _has_a_role(layer: Layer[ModuleT]) -> bool:
    name = _WRAPPERS.sub("", layer.name)
    return layer.is_embedding or bool(named_role(name) or _ADAPTER.search(name))
