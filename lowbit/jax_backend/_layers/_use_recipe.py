"""Puts a Flax NNX model's layers under a recipe, through the `dot_general` that each one has."""

from __future__ import annotations

import inspect
import math
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from lowbit._arguments import as_uint64
from lowbit._models._bypassed import warn_of_bypassed
from lowbit._models._choice import Layer, PatternsLike, warn_if_none
from lowbit.jax_backend import _shards
from lowbit.jax_backend._layers._choice import chosen_among, is_general, layers
from lowbit.layers import Recipe, as_recipe, linear
from lowbit.layers._recipes import RecipeLike
from lowbit.layers._training import is_random

_Axes = tuple[Sequence[int], Sequence[int]]


def use_recipe(
    model: nnx.Module,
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
        seed: With a layer's name, it starts that layer's stream of keys, which has the tag
            ``"recipe"``. A call advances the stream as it does dropout's, so the model's state
            must be carried from step to step, as `nnx.jit` does.
        skip: Patterns for the names of weights to leave alone, as in `quantize_model`.
        include: Patterns for those to take after all, such as ``"lm_head"``.

    >>> import jax.numpy as jnp
    >>> from flax import nnx
    >>> model = nnx.Sequential(nnx.Linear(32, 8, rngs=nnx.Rngs(0)))
    >>> use_recipe(model, "mxfp8")
    ['layers.0']
    >>> gradients = nnx.jit(nnx.grad(lambda model: model(jnp.ones((4, 32))).sum()))(model)
    >>> use_recipe(model, None)
    ['layers.0']
    """
    seed, found = as_uint64("seed", seed), _layers(model)
    taken = chosen_among(model, found, skip, include)
    if recipe is None:
        return _undo(model, found, skip)
    recipe = as_recipe(recipe)
    for layer in taken:
        _check_replaceable(layer)
    warn_if_none(taken, stacklevel=2)
    nodes = nnx.iter_graph(model)
    warn_of_bypassed(taken, {".".join(map(str, path)): node for path, node in nodes})
    for layer in taken:
        stream = _stream(layer, seed) if is_random(recipe) else None
        _set_dot(layer.module, RecipeDot(recipe, stream))
    return [layer.name for layer in taken]


class RecipeDot(nnx.Module):
    """The `dot_general` that `use_recipe` gives a layer. It is public because pickles name it."""

    __module__ = "lowbit.jax_backend"

    class Stream(nnx.RngStream):
        """It has a key for each of the layers that are stacked, yet can be drawn from as a whole.

        `nnx.split_rngs` does that, and so does a scan that carries the streams.
        """

        __module__ = "lowbit.jax_backend"

        def __call__(self) -> Array:
            key, count = self.key[...].reshape(-1)[0], self.count[...]
            self.count[...] = count + 1
            return jax.random.fold_in(key, count.reshape(-1)[0])

    def __init__(self, recipe: Recipe, stream: RecipeDot.Stream | None) -> None:
        self.recipe, self.rngs = recipe, stream

    def __call__(
        self,
        x: Array,
        kernel: Array,
        dimension_numbers: tuple[_Axes, _Axes],
        precision: object = None,
        preferred_element_type: Any = None,
        out_sharding: Any = None,
    ) -> Array:
        (summed, kernel_summed), (batch, _) = dimension_numbers
        count = len(summed)
        if batch or tuple(kernel_summed) != tuple(range(count)):
            raise NotImplementedError(
                f"a recipe can't serve the dimension numbers {dimension_numbers}: leave the layer "
                "out with use_recipe's skip="
            )
        x = jnp.moveaxis(x, summed, range(-count, 0)).astype(preferred_element_type or x.dtype)
        tokens, outputs = x.shape[:-count], kernel.shape[count:]
        x = x.reshape(*tokens, math.prod(x.shape[-count:]))
        weight = kernel.reshape(math.prod(kernel.shape[:count]), math.prod(outputs)).T
        key = None if self.rngs is None else _shards.own_key(self.rngs(), x)
        y = linear(x, weight, recipe=self.recipe, key=key).reshape(*tokens, *outputs)
        return y if out_sharding is None else _shards.resharded(y, out_sharding)


def _stream(layer: Layer[Any], seed: int) -> RecipeDot.Stream:
    words = jnp.asarray(np.array(divmod(seed, 2**32), np.uint32))
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    key = jax.random.fold_in(key, np.uint32(zlib.crc32(layer.name.encode())))
    rank = np.size(layer.module.in_features) + np.size(layer.module.out_features)
    stack = layer.module.kernel.shape[:-rank]
    return RecipeDot.Stream(jax.random.split(key, stack) if stack else key, tag="recipe")


def _layers(model: nnx.Module) -> list[Layer[nnx.Module]]:
    """The plain linear layers, and the general ones of which attention is made."""
    found = layers(model)
    return [x for x in found if isinstance(x.module, nnx.Linear) or is_general(x.module)]


def _undo(model: nnx.Module, found: list[Layer[nnx.Module]], skip: PatternsLike) -> list[str]:
    if not any(map(_has_recipe, found)):
        return []
    undone = list(filter(_has_recipe, chosen_among(model, found, skip, "*")))
    for layer in undone:
        end_recipe(layer.module)
    return [layer.name for layer in undone]


def end_recipe(module: nnx.Module) -> None:
    if isinstance(getattr(module, "dot_general", None), RecipeDot):
        _set_dot(module, lax.dot_general if isinstance(module, nnx.Linear) else None)


def _has_recipe(layer: Layer[Any]) -> bool:
    return isinstance(layer.module.dot_general, RecipeDot)


def _set_dot(module: Any, dot: object) -> None:
    del module.dot_general  # Or Flax would hold to whether the old one had state.
    module.dot_general = dot


def _check_replaceable(layer: Layer[Any]) -> None:
    module, name = layer.module, layer.name or "the model"
    has_own_dot = not (_has_recipe(layer) or module.dot_general in (None, lax.dot_general))
    if has_own_dot or getattr(module, "dot_general_cls", None):
        raise ValueError(
            f"{name} has a dot_general of its own, which a recipe would replace: leave it out with "
            "skip="
        )
    used = inspect.unwrap(type(module).__call__).__code__.co_names
    if "dot_general" not in used and "__call__" not in used:
        raise ValueError(
            f"{name} is a {type(module).__name__}, whose __call__ uses neither its base class's "
            "nor self.dot_general, so a recipe would have no effect: leave it out with skip="
        )
