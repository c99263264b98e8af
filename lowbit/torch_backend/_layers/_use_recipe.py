"""Puts a torch model's layers under a recipe, by giving each a `forward` of its own.

The class, the parameters and the hooks of a layer stay as they are, so nothing else notices.
"""

from __future__ import annotations

import functools
import types
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowbit._arguments import as_uint64, signed
from lowbit._models._bypassed import warn_of_bypassed
from lowbit._models._choice import PatternsLike, joined, warn_if_none
from lowbit.layers import Recipe, as_recipe, linear
from lowbit.layers._recipes import RecipeLike
from lowbit.layers._training import is_random
from lowbit.torch_backend._layers._choice import chosen, is_conv1d, layers
from lowbit.torch_backend._layers._stand_ins import StandIn, call_with
from lowbit.torch_backend._tensors import TENSORS

# In inference these take a fast path, which reads their layers' weights for itself.
_ENCODERS = (nn.TransformerEncoderLayer, nn.TransformerEncoder)
_RANK_MARK = 0x2545F4914F6CDD1D  # Any large odd number would do.
_VERSION = "lowbit.RecipeForward/1"


def use_recipe(
    model: nn.Module,
    recipe: RecipeLike | None,
    *,
    seed: int = 0,
    skip: PatternsLike = (),
    include: PatternsLike = (),
) -> list[str]:
    """Makes the model's linear layers compute as `linear` does with `recipe`, and names them.

    It works in place, and keeps the parameters and their names. The layers are those that
    `quantize_model` takes. Any others stay as they are, with an earlier recipe if they have one.
    It warns of a layer whose weight the model uses without calling it: that product stays wide.

    Args:
        recipe: A `Recipe` or its name. None undoes it, in every layer that is not skipped.
        seed: With the process's rank and one draw from torch's generator, it gives the key of each
            call of a layer. So bits repeat where dropout's do.
        skip: Patterns for the names of weights to leave alone, as in `quantize_model`.
        include: Patterns for those to take after all, such as ``"lm_head"``.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.Linear(64, 8))
    >>> use_recipe(model, "nvfp4", skip="1")
    ['0']
    >>> model(torch.randn(16, 32)).sum().backward()
    >>> use_recipe(model, None)
    ['0']
    """
    seed, taken = as_uint64("seed", seed), chosen(model, skip, include)
    if recipe is None:
        return _undo(model, skip)
    use = _Use(as_recipe(recipe), signed(seed, 64))
    warn_if_none(taken, stacklevel=2)
    modules = dict(model.named_modules(remove_duplicate=False))
    served = {each.out_proj for each in modules.values() if _is_attention(each)}
    warn_of_bypassed([layer for layer in taken if layer.module not in served], modules)
    uses = _uses_in(model)
    for layer in taken:
        uses.setdefault(layer.module, {})[layer.attribute] = use
    _install(model, uses)
    return [layer.name for layer in taken]


class _Use(NamedTuple):
    recipe: Recipe
    seed: int


_Uses = dict[nn.Module, dict[str, _Use]]
"""By the module, and its attribute that holds the weight."""


class RecipeForward:
    """The `forward` that `use_recipe` gives a layer. It is public because pickles name it."""

    __module__ = "lowbit.torch_backend"

    def __init__(self, module: nn.Module, uses: dict[str, _Use]) -> None:
        self._module, self._uses = module, uses

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module
        forward = type(module).forward
        if not self._uses:
            return _call_reader(module, *args, **kwargs)
        if forward is nn.Linear.forward or is_conv1d(_owner_of_forward(module)):
            (x,) = (*args, *kwargs.values())
            weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
            return _linear(self._uses["weight"], x, weight, module.bias)
        if hasattr(module, "is_transposed"):  # Under transformers' choice of kernels lies a loop.
            forward = getattr(forward, "__wrapped__", forward)
        stand_ins = {
            name: StandIn(getattr(module, name), functools.partial(_linear, use), type(module))
            for name, use in self._uses.items()
        }
        return call_with(stand_ins, forward, module, *args, **kwargs)

    def __repr__(self) -> str:
        return f"RecipeForward({ {name: use.recipe for name, use in self._uses.items()} })"

    def __getstate__(self) -> tuple[str, nn.Module, dict[str, tuple[Recipe, int]]]:
        return _VERSION, self._module, {name: (*use,) for name, use in self._uses.items()}

    def __setstate__(self, state: tuple[str, nn.Module, dict[str, tuple[Recipe, int]]]) -> None:
        if state[0] != _VERSION:
            raise ValueError(f"this is no {_VERSION}: the file is damaged, or needs a newer lowbit")
        self._module, self._uses = state[1], {name: _Use(*use) for name, use in state[2].items()}


def _linear(use: _Use, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    key = None
    if is_random(use.recipe):
        # Also without gradients: a checkpoint's first pass must draw what its second does.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = torch.distributed.get_rank() if distributed else 0
        key = TENSORS._subkey(None, (use.seed + rank * _RANK_MARK) % 2**64, x)
    return linear(x, weight, bias, recipe=use.recipe, key=key)


def _call_reader(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls torch's attention, or one of `_ENCODERS`, so that its layers are called too."""
    forward = type(module).forward
    if isinstance(module, _ENCODERS):
        no_fast_path = {"activation_relu_or_gelu": 0, "use_nested_tensor": False}
        return call_with(no_fast_path, forward, module, *args, **kwargs)
    weight = module.out_proj.weight
    identity = _Projection(
        torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device),
        torch.zeros(weight.shape[1], dtype=weight.dtype, device=weight.device),
    )
    mixed, *rest = call_with({"out_proj": identity}, forward, module, *args, **kwargs)
    return module.out_proj(mixed), *rest


class _Projection(NamedTuple):
    weight: Tensor
    bias: Tensor


def _owner_of_forward(module: nn.Module) -> type:
    return next(cls for cls in type(module).__mro__ if "forward" in vars(cls))


def _slot(module: nn.Module) -> str:
    """The attribute that is called. accelerate's hooks have taken `forward`, and call another."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _uses_in(model: nn.Module) -> _Uses:
    forwards = {module: getattr(module, _slot(module)) for module in model.modules()}
    return {
        module: dict(forward._uses)
        for module, forward in forwards.items()
        if isinstance(forward, RecipeForward)
    }


def _undo(model: nn.Module, skip: PatternsLike) -> list[str]:
    every = {(layer.module, layer.attribute) for layer in layers(model)}
    unskipped = chosen(model, skip, "*") if every else []
    skipped = every - {(layer.module, layer.attribute) for layer in unskipped}
    uses, names = _uses_in(model), []
    for path, module in model.named_modules():
        for attribute in list(uses.get(module, ())):
            if (module, attribute) not in skipped:
                del uses[module][attribute]
                names.append(path if attribute == "weight" else joined(path, attribute))
    _install(model, uses)
    return names


def _install(model: nn.Module, uses: _Uses) -> None:
    """Gives each module the `forward` that it needs, or none of them if one can't take it."""
    wanted: _Uses = {}
    for path, module in model.named_modules():
        if uses.get(module) or _reads_for_itself(module, uses):
            _check_replaceable(path, module)
            wanted[module] = uses.get(module, {})
    for module in model.modules():
        if module in wanted:
            setattr(module, _slot(module), RecipeForward(module, wanted[module]))
        elif isinstance(getattr(module, _slot(module)), RecipeForward):
            _restore(module)


def end_recipe(module: nn.Module, attribute: str) -> None:
    """For a weight that is about to be packed, and so can't be trained."""
    forward = getattr(module, _slot(module))
    if isinstance(forward, RecipeForward):
        forward._uses.pop(attribute, None)
        if not forward._uses:
            _restore(module)


def _restore(module: nn.Module) -> None:
    if _slot(module) == "forward":
        del module.forward
    else:
        setattr(module, _slot(module), types.MethodType(type(module).forward, module))


def _reads_for_itself(module: nn.Module, uses: _Uses) -> bool:
    is_reader = isinstance(module, _ENCODERS) or _is_attention(module)
    return is_reader and any(map(uses.get, module.modules()))


def _is_attention(module: nn.Module) -> bool:
    """Whether it runs torch's own, which reads `out_proj.weight` and ends with that product."""
    return _owner_of_forward(module) is nn.MultiheadAttention


def _check_replaceable(path: str, module: nn.Module) -> None:
    now = getattr(module, _slot(module))
    if not (
        isinstance(now, RecipeForward) or now == types.MethodType(type(module).forward, module)
    ):
        raise ValueError(
            f"the forward of {path or 'the model'} has been replaced, by {now!r}, and a recipe "
            "would undo that: call use_recipe first, or leave the layer out with skip="
        )
