"""The Hadamard kernel gives the core's bytes, and so a recipe's gradients are the core's."""

import pytest
import torch

import lowbit
from lowbit._op import Call
from lowbit.layers._rotation import ROTATE, SIZES, Rotation
from lowbit.torch_backend._tensors import TENSORS
from tests.torch_backend.common import noise
from tests.triton.common import assert_as_the_core, by_kernels


def rotated(x, signs):
    return TENSORS._run(ROTATE, Call(Rotation(signs.shape[-1]), [x, signs]))


def test_ragged_and_transposed(sample):
    for size in [32, *sample(SIZES, 1)]:
        for x in (noise(70, 41), noise(20, 33).bfloat16().T):
            assert_as_the_core(rotated, x, noise(size).sign())


def test_each_example_has_its_own_signs():
    assert_as_the_core(torch.vmap(rotated), noise(2, 19, 5).half(), noise(2, 16).sign())


@pytest.mark.parametrize("recipe", ["nvfp4", pytest.param("mxfp4", marks=pytest.mark.whole)])
def test_a_recipe_needs_no_portable_path(recipe):
    def gradients(x, weight):
        x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
        y = lowbit.linear(x, weight, recipe=recipe, key=3)
        return y, *torch.autograd.grad(y, [x, weight], x.detach()[:, :32])

    arrays = noise(40, 64), noise(64, 32).T
    torch.testing.assert_close(by_kernels(gradients, *arrays), gradients(*arrays))
