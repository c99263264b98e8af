"""Differentiates `linear` in each framework, from NumPy to NumPy."""

import numpy as np
import pytest

import lowbit
from tests.frameworks import FRAMEWORKS

NAMES = ["fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp4", "nvfp4"]
each_recipe = pytest.mark.parametrize("recipe", NAMES)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def operands(tokens=70, inputs=45, outputs=37):
    """X, W and G. By default no axis is whole blocks."""
    return normal(tokens, inputs), normal(outputs, inputs, seed=1), normal(tokens, outputs, seed=2)


def error(got, right):
    got, right = np.asarray(got, np.float64), np.asarray(right, np.float64)
    assert got.shape == right.shape
    return np.linalg.norm(got - right) / np.linalg.norm(right)


def in_torch(function, *arrays):
    """The result, and the gradients of the arrays for the last one as the result's."""
    import torch

    *leaves, g = map(FRAMEWORKS["torch"].array, arrays)
    y = function(*[leaf.requires_grad_() for leaf in leaves])
    return tuple(map(FRAMEWORKS["torch"].numpy, (y, *torch.autograd.grad(y, leaves, g))))


def in_jax(function, *arrays):
    import jax

    def both(*arrays):
        y, backward = jax.vjp(function, *arrays[:-1])
        return (y, *backward(arrays[-1]))

    return FRAMEWORKS["jax-jitted"].run(both, *arrays)


each_framework = pytest.mark.parametrize("run", [in_torch, in_jax])


def layer(recipe, key=0):
    return lambda *arrays: lowbit.linear(*arrays, recipe=recipe, key=key)
