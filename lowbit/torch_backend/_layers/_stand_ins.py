"""Runs a module's own code, with a recipe in place of its products by a weight.

A mixture of experts may compute ``x @ self.down_proj[3]``. With a `StandIn` as `down_proj`, the
index gives another stand-in, and the product becomes ``linear(x, down_proj[3].T, recipe=...)``.
Whatever else the code does with the weight is refused, so that nothing stays wide unnoticed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor, nn

_FACTS = ("shape", "size", "ndim", "dim", "dtype", "device", "requires_grad", "is_cuda")
_VIEWS = ("t", "transpose", "permute", "view", "reshape", "contiguous", "to", "type", "float")
_PRODUCTS = ("matmul", "__matmul__", "mm", "bmm")


def call_with(
    attributes: Mapping[str, object],
    forward: Callable[..., Any],
    module: nn.Module,
    /,
    *args: object,
    **kwargs: object,
) -> Any:
    """Calls `forward` on a twin of `module` that has these attributes, as no other thread sees."""
    twin, before = object.__new__(type(module)), {**module.__dict__, **attributes}
    twin.__dict__.update(before)
    result = forward(twin, *args, **kwargs)
    if not torch.compiler.is_compiling():
        for name, value in twin.__dict__.items():
            if name not in before or value is not before[name]:
                module.__dict__[name] = value
    return result


class StandIn:
    """A weight of a module of the class `owner`, or a view of one, whose products `linear` does."""

    def __init__(self, weight: Tensor, linear: Callable[..., Tensor], owner: type) -> None:
        self._weight, self._linear, self._owner = weight, linear, owner
        self._slices: tuple[Tensor, ...] = ()

    def __getattr__(self, name: str) -> Any:
        if name in _FACTS:
            return getattr(self._weight, name)
        if name in ("T", "mT"):
            return self._like(getattr(self._weight, name))
        if name in _VIEWS:
            return lambda *args, **kwargs: self._like(getattr(self._weight, name)(*args, **kwargs))
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse(name)

    def __getitem__(self, index: Any) -> StandIn:
        is_number = isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0)
        if self._weight.ndim != 3 or not is_number:
            return self._like(self._weight[index])
        # Indexing would make a gradient of the whole stack for each expert.
        self._slices = self._slices or self._weight.unbind()
        return self._like(self._slices[index])

    def __rmatmul__(self, x: Tensor) -> Tensor:
        weight = self._weight
        if weight.ndim == 2:
            return self._linear(x, weight.T)
        if not (weight.ndim == x.ndim == 3 and len(x) == len(weight)):
            self._refuse(f"a product of the shapes {tuple(x.shape)} and {tuple(weight.shape)}")
        return torch.stack([self._linear(rows, each.T) for rows, each in zip(x, weight)])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Tensor:
        name, named = function.__name__, kwargs or {}
        if len(args) > 1 and isinstance(args[0], Tensor) and isinstance(args[1], StandIn):
            if name == "linear":
                return args[1]._linear(args[0], args[1]._weight, *args[2:], **named)
            if name in _PRODUCTS and not named:
                return args[1].__rmatmul__(args[0])
        groups = [
            each if isinstance(each, (list, tuple)) else [each] for each in (*args, *named.values())
        ]
        next(each for group in groups for each in group if isinstance(each, StandIn))._refuse(name)

    def _like(self, view: Tensor) -> StandIn:
        return StandIn(view, self._linear, self._owner)

    def _refuse(self, what: str) -> NoReturn:
        raise NotImplementedError(
            f"{self._owner.__name__} uses its weight in {what}, where a recipe can't follow: leave "
            "the layer out with use_recipe's skip="
        )
