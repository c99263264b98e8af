"""Finds a Flax NNX model's linear layers, and chooses among them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import flax
from flax import nnx

from lowbit._arguments import kind_of
from lowbit._models._choice import Layer, PatternsLike, choose, joined


def chosen(model: nnx.Module, skip: PatternsLike, include: PatternsLike) -> list[Layer[nnx.Module]]:
    """The layers to pack, in the model's order."""
    found = [layer for layer in layers(model) if not _has_batch_axes(layer.module)]
    return chosen_among(model, found, skip, include)


def chosen_among(
    model: nnx.Module, found: list[Layer[nnx.Module]], skip: PatternsLike, include: PatternsLike
) -> list[Layer[nnx.Module]]:
    tensors = [(joined(path, name), x, holder) for path, holder, name, x in variables(model)]
    return choose(found, tensors, skip, include)


def layers(model: nnx.Module) -> list[Layer[nnx.Module]]:
    """Every `Linear`, `LinearGeneral` and `Embed` not yet packed, under each of its names."""
    if not isinstance(model, nnx.Module):
        raise TypeError(f"model must be a flax.nnx.Module, got {kind_of(model)}")
    found: list[Layer[nnx.Module]] = []
    for path, holder, attribute, variable in variables(model):
        if isinstance(holder, nnx.Linear) and attribute == "kernel":
            found.append(Layer(path, holder, attribute, True, stacked=len(variable.shape) > 2))
        elif isinstance(holder, nnx.LinearGeneral) and attribute == "kernel":
            found.append(Layer(path, holder, attribute, True))
        elif isinstance(holder, nnx.Embed) and attribute == "embedding":
            found.append(Layer(path, holder, attribute, is_embedding=True))
    return found


def matrix_shape(layer: nnx.LinearGeneral) -> tuple[int, ...]:
    """That of its kernel as [in, out], after any axes that a scan runs over."""
    inputs, outputs = layer.in_features, layer.out_features
    stack = layer.kernel.shape[: -len(inputs) - len(outputs)]
    return (*stack, math.prod(inputs), math.prod(outputs))


def is_general(module: object) -> bool:
    """Whether it is an `nnx.LinearGeneral` whose kernel is one matrix, with its axes split."""
    return isinstance(module, nnx.LinearGeneral) and not _has_batch_axes(module)


def _has_batch_axes(module: object) -> bool:
    return isinstance(module, nnx.LinearGeneral) and bool(module.batch_axis)


def variables(
    node: object,
    leaves: tuple[type, ...] = (nnx.Variable,),
    path: str = "",
    above: tuple[int, ...] = (),
) -> Iterator[tuple[str, object, str, Any]]:
    """Each variable, after its holder's name, its holder and its attribute there.

    Flax's own walks visit what is shared only once, and so can't tell that it is tied.
    """
    if not hasattr(nnx, "Pytree"):
        raise ImportError(
            f"lowbit's Flax layers need a newer Flax than {flax.__version__}: "
            "install 0.12.1 or later, on Python 3.11 or later"
        )
    if isinstance(node, Mapping):
        children = dict(node)
    elif isinstance(node, (list, tuple)):
        children = dict(enumerate(node))
    else:
        children = vars(node) if isinstance(node, nnx.Pytree) else {}
    for key, child in children.items():
        if isinstance(child, leaves):
            yield path, node, str(key), child
        elif id(child) not in above:
            yield from variables(child, leaves, joined(path, str(key)), (*above, id(node)))
