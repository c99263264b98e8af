"""Finds a torch model's linear layers, and chooses among them."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from lowbit._arguments import kind_of
from lowbit._models._choice import Layer, PatternsLike, choose, joined

_EXPERT_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def chosen(
    model: nn.Module, skip: PatternsLike = (), include: PatternsLike = (), embeddings: bool = False
) -> list[Layer[nn.Module]]:
    """The layers to quantize, in the model's order. With `embeddings`, `include` may name those.

    The model may multiply by a layer's weight without calling it, as `nn.MultiheadAttention` does.
    """
    found = [layer for layer in layers(model) if embeddings or not layer.is_embedding]
    tensors = [
        (name, tensor, module)
        for path, module in model.named_modules(remove_duplicate=False)
        for named in (module.named_parameters, module.named_buffers)
        for name, tensor in named(path, False, remove_duplicate=False)
    ]
    return choose(found, tensors, skip, include)


def layers(model: nn.Module) -> list[Layer[nn.Module]]:
    """Every layer whose weight is a float parameter, under each of its names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {kind_of(model)}")
    modules = model.named_modules(remove_duplicate=False)
    return [layer for path, module in modules for layer in _layers_of(path, module)]


def is_conv1d(cls: type) -> bool:
    """Whether it is GPT-2's linear layer, without importing transformers."""
    return cls.__name__ == "Conv1D" and cls.__module__.startswith("transformers.")


def _layers_of(path: str, module: nn.Module) -> Iterator[Layer[nn.Module]]:
    shapes = {}
    for name, parameter in module.named_parameters(recurse=False):
        if isinstance(parameter, nn.UninitializedParameter):
            raise ValueError(f"{joined(path, name)} has no shape yet: call the lazy model once")
        if parameter.is_floating_point() and parameter.numel():
            shapes[name] = tuple(parameter.shape)

    rank = len(shapes.get("weight", ()))
    if rank == 2 and isinstance(module, (nn.Linear, nn.Embedding)):
        yield Layer(path, module, "weight", is_embedding=isinstance(module, nn.Embedding))
    elif rank == 2 and any(map(is_conv1d, type(module).__mro__)):
        yield Layer(path, module, "weight", transposed=True)
    elif rank == 3 and type(module).__name__.endswith("ParallelExperts"):
        yield Layer(path, module, "weight", stacked=True)

    stacks = {name: shapes[name] for name in _EXPERT_WEIGHTS if len(shapes.get(name, ())) == 3}
    if stacks and (transposed := _are_transposed(module, stacks)) is not None:
        for name in stacks:
            yield Layer(path, module, name, transposed, stacked=True)


def _are_transposed(experts: nn.Module, stacks: dict[str, tuple[int, ...]]) -> bool | None:
    """transformers' experts mostly say. Else the shapes do: gate and up have twice down's width."""
    if hasattr(experts, "is_transposed"):
        return bool(experts.is_transposed)
    if "gate_up_proj" not in stacks or "down_proj" not in stacks:
        return None
    count, rows, columns = stacks["down_proj"]
    orders = {(count, 2 * columns, rows): False, (count, columns, 2 * rows): True}
    return next((way for shape, way in orders.items() if shape == stacks["gate_up_proj"]), None)
