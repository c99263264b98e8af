"""The Hadamard rotation, against the matrix itself, and the same on every path."""

import math

import numpy as np
import pytest

import lowbit
from lowbit._op import Call
from lowbit.layers._rotation import ROTATE, SIZES, Rotation
from tests.frameworks import FRAMEWORKS, dtype_of
from tests.training.common import error, normal


def rotate(x, signs):
    return lowbit.backend_of(x)._run(ROTATE, Call(Rotation(signs.shape[-1]), [x, signs]))[0]


@pytest.mark.parametrize("size", SIZES)
def test_it_is_sylvesters_matrix(size, isa):
    x, signs = normal(size + 3, 41), np.sign(normal(size))
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    groups = np.pad(x, [(0, -len(x) % size), (0, 0)]).reshape(-1, size, 41)
    right = (matrix * signs / math.sqrt(size)) @ groups
    assert error(rotate(x, signs), right.reshape(-1, 41)) < 2e-7


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_every_path_gives_the_same_bytes(dtype, isa, use_isa):
    x, signs = normal(70, 301).astype(dtype_of(dtype)), np.sign(normal(32))
    found = [FRAMEWORKS[name].run(rotate, x, signs) for name in ("numpy", "torch", "jax-jitted")]
    use_isa("portable")
    assert {each.tobytes() for each in found} == {rotate(x, signs).tobytes()}


def test_each_example_has_its_own_signs():
    import jax
    import torch

    x, signs = normal(3, 21, 5), np.sign(normal(3, 16))
    right = np.stack(list(map(rotate, x, signs)))
    assert (FRAMEWORKS["torch"].run(torch.vmap(rotate), x, signs) == right).all()
    assert (FRAMEWORKS["jax"].run(jax.vmap(rotate), x, signs) == right).all()


@pytest.mark.parametrize(
    ("x", "signs", "plan"),
    [((4, 4), (2,), "hadamard 4"), ((4,), (4,), "hadamard 4"), ((4, 4), (3,), "hadamard 3")],
)
def test_torchs_operator_checks_what_the_kernel_trusts(x, signs, plan):
    import torch

    import lowbit.torch_backend  # noqa: F401

    with pytest.raises(ValueError, match=r"must be|no rotation"):
        torch.ops.lowbit._rotate([torch.ones(x), torch.ones(signs)], plan, None, [], 0, [])
