"""The survey's kernel gives the core's answers."""

import pytest
import torch

from lowbit import E4M3
from lowbit.overflow import _stats
from lowbit.overflow._ops import survey
from lowbit.torch_backend._tensors import TENSORS
from tests.rounding.reference import FLOATS
from tests.torch_backend.common import noise
from tests.triton.common import assert_as_the_core

DTYPES = [*FLOATS, "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu"]


def asking(edges):
    return lambda x: survey(TENSORS, x, edges)


@pytest.mark.parametrize("name", DTYPES)
def test_any_bits(name):
    dtype, edges = getattr(torch, name), _stats.question(name, E4M3)[0]
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(256, (3001 * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    x = x.view(dtype)
    x[:4] = torch.tensor([0, -0.0, torch.inf, -torch.inf]).to(dtype)
    for question in ((), (0, edges[len(edges) // 2])):
        assert_as_the_core(asking(question), x)
    assert_as_the_core(asking(edges), noise(3001).mul(99).to(dtype) if dtype.itemsize > 2 else x)


@pytest.mark.parametrize("edges", [(5,), (0, 1, 2, 4, *range(0x3800, 0x4800, 0x200))])
def test_tiles_that_differ(edges):
    x = noise(3, 8200).half()
    x[0], x[2, :-1] = 0, torch.nan
    for view in (x, x[0], x[2, :9], x[1, 0], x[:, :500].T, x[:, :700:7], x[1, :40].expand(3, 40)):
        assert_as_the_core(asking(edges), view)
    assert_as_the_core(torch.vmap(asking(edges), 1), x[:, 8000:].T)
