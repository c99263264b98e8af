"""The places of a model that a checkpoint fills: its parameters, buffers and packed weights."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit._models import _transformers
from lowbit._models._choice import joined
from lowbit.torch_backend import _internals, _state
from lowbit.torch_backend._layers._holding import packings
from lowbit.torch_backend._layers._weight import PackedWeight


class Place(NamedTuple):
    """`tensor` is what is there now, and for a packed weight, in its first parameter's shape."""

    name: str
    module: nn.Module
    attribute: str
    tensor: Tensor
    is_buffer: bool = False
    is_saved: bool = True

    @property
    def is_packed(self) -> bool:
        return isinstance(self.tensor, PackedWeight)

    @property
    def identity(self) -> object:
        """Equal for the places that are tied."""
        return (id(self.module), self.attribute) if self.is_packed else id(self.tensor)


def places_of(model: nn.Module) -> dict[str, Place]:
    places = []
    for path, module in model.named_modules(remove_duplicate=False):
        parts, unsaved = set(), _internals.unsaved_buffers_of(module)
        for name, packing in packings(module).items():
            weight = getattr(module, name)
            weight = weight.swapped() if packing.was_conv1d else weight
            places.append(Place(joined(path, name), module, name, weight))
            parts.update(packing.buffers)
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            places.append(Place(joined(path, name), module, name, tensor))
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in parts:
                places.append(
                    Place(joined(path, name), module, name, buffer, True, name not in unsaved)
                )
    for place in places:
        if _state.is_dtensor(place.tensor) or nn.parameter.is_lazy(place.tensor):
            raise TypeError(
                f"{place.name} is sharded or lazy, and load_quantized fills only plain tensors: "
                "load the model first"
            )
    return {place.name: place for place in places}


def tied_groups(places: Mapping[str, Place], pairs: Iterable[tuple[str, str]]) -> list[list[str]]:
    """Each name is in one group. `pairs` tells of ties that the meta device may have undone."""
    groups: dict[object, list[str]] = {}
    for name, place in places.items():
        groups.setdefault(place.identity, []).append(name)
    group_of = {name: group for group in groups.values() for name in group}
    for a, b in pairs:
        if a in places and b in places and group_of[a] is not group_of[b]:
            both = group_of[a] + group_of[b]
            group_of.update(dict.fromkeys(both, both))
    return list({id(group): group for group in group_of.values()}.values())


def stray_meta_tensors(model: nn.Module) -> list[str]:
    """Plain attributes, which no file holds. `weight_norm` makes its own anew at each call."""
    return [
        joined(path, name)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_meta and not hasattr(module, f"{name}_g")
    ]


def rebuilt(model: nn.Module, place: Place) -> Tensor | None:
    """What transformers would initialize there, as it does a rotary embedding's frequencies.

    It is run on copies of the module, which start from zeros and from ones. A tensor that it
    doesn't write comes out different in the two. So does a random one, which no buffer may be.
    """
    steps = place.name.split(".")[:-1]
    above = [model.get_submodule(".".join(steps[:depth])) for depth in range(len(steps), -1, -1)]
    owner = next(filter(_transformers.is_model, above), None)
    if owner is None:
        return None
    # A module's tensor may be written when its parent is initialized.
    for depth, module in enumerate(above[: above.index(owner) + 1]):
        path = [*steps[len(steps) - depth :], place.attribute]
        zeros, ones = (_initialized(owner, module, place.tensor, path, start) for start in (0, 1))
        if zeros.is_meta:
            continue
        if torch.equal(zeros, ones) or (zeros.any() and not place.is_buffer):
            return zeros.detach()
    return None


def _initialized(
    owner: nn.Module, module: nn.Module, tensor: Tensor, path: list[str], start: int
) -> Tensor:
    def stand_in(each: Tensor) -> Tensor:
        new = torch.full_like(each, start, device="cpu" if each is tensor else "meta")
        return nn.Parameter(new, False) if isinstance(each, nn.Parameter) else new

    memo: dict[int, Any] = {id(each): stand_in(each) for each in module.parameters()}
    memo |= {id(each): stand_in(each) for each in module.buffers()}
    twin = copy.deepcopy(module, memo)
    with torch.no_grad(), torch.device("cpu"):
        _transformers.initialize(owner, twin)
    return getattr(twin.get_submodule(".".join(path[:-1])), path[-1])
