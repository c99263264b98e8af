"""torch's STensors in other people's packages, unaided."""

import math

import autoray
import cotengra
import numpy as np
import opt_einsum
import pytest
import quimb.tensor as qtn
import torch
import torch_struct

from lowbit import STensor, stabilize, stensor
from tests.stable.values import assert_near, draw, exact, two_to

pytestmark = pytest.mark.filterwarnings("ignore:.*arg_constraints", "ignore:Couldn't import")


def ring(count=4):
    matrices = [draw(np.random.default_rng(n), torch, (3, 3), signs=False) for n in range(count)]
    names = [opt_einsum.get_symbol(n % count) for n in range(count + 1)]
    equation = ",".join(a + b for a, b in zip(names, names[1:])) + "->"
    return equation, matrices, np.linalg.multi_dot(list(map(exact, matrices))).trace()


CONTRACTIONS = {
    "opt_einsum": opt_einsum.contract,
    "expression": lambda text, *xs: opt_einsum.contract_expression(text, *(x.shape for x in xs))(
        *xs
    ),
    "cotengra": cotengra.einsum,
    "autoray": lambda text, *xs: autoray.do("einsum", text, *xs),
}


@pytest.mark.parametrize("name", CONTRACTIONS)
def test_contractions(name):
    equation, matrices, wanted = ring()
    found = CONTRACTIONS[name](equation, *matrices)
    assert isinstance(found, STensor)
    assert_near(found, wanted, 1e-5)


@pytest.mark.parametrize("first", [stensor, torch.clone, torch.Tensor.numpy])
def test_opt_einsum_whatever_comes_first(first):
    tiny = torch.full((2, 2), 2.0**-100)
    s = stensor(tiny).requires_grad_()
    for equation, wanted in [("ij,jk->ki", 2), ("ij,ij->ij", 1)]:
        found = opt_einsum.contract(equation, first(tiny), s)
        assert_near(found, np.full((2, 2), wanted * two_to(-200)), 0)
    found.sum().log().backward()
    assert_near(s.grad, np.full((2, 2), two_to(98)), 0)


def test_cotengra_in_slices():
    equation, matrices, wanted = ring(6)
    tree = cotengra.einsum_tree(equation, *(x.shape for x in matrices), optimize="greedy")
    assert_near(tree.slice(target_slices=9).contract(matrices), wanted, 1e-5)


def test_autoray_finds_every_function():
    x = torch.tensor([[2.0, 1], [1, 3]])
    s = STensor(x, -900)
    for name, degree in [("conj", 1), ("trace", 1), ("linalg.norm", 1), ("linalg.inv", -1)]:
        found = STensor(autoray.do(name, s), 900 * degree).to_array()
        torch.testing.assert_close(found, autoray.do(name, x))
    assert autoray.size(s) == 4
    assert autoray.astype(s, "float64").dtype is torch.float64
    with pytest.raises(OverflowError, match="numpy"):
        autoray.to_numpy(s)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_matrix_product_state_in_quimb(dtype):
    torch.manual_seed(0)
    shapes = [(4, 2), *[(4, 4, 2)] * 4, (4, 2)]
    plain = qtn.MatrixProductState([torch.randn(shape, dtype=dtype) for shape in shapes])
    far = plain.copy()
    far.apply_to_arrays(lambda x: STensor(x, -700))
    norm = two_to(-700 * 6)
    assert_near(far.H @ far, norm**2 * (plain.H @ plain).item(), 1e-10)
    assert_near(far.norm(), norm * plain.norm().item(), 1e-10)
    for state in (plain, far):
        state.compress(max_bond=2)
    assert_near(far.norm(), norm * plain.norm().item(), 1e-8)
    far.normalize()
    assert_near(far.norm(), 1, 1e-10)


@pytest.mark.parametrize("name", ["LinearChain", "SemiMarkov"])
def test_torch_struct_in_probabilities_gives_what_it_does_in_logarithms(name):
    torch.manual_seed(0)
    shape = (2, 7, 3, 3) if name == "LinearChain" else (2, 7, 3, 2, 2)
    logs, model = (torch.randn(shape) * 30 - 200).requires_grad_(), getattr(torch_struct, name)
    wanted = model(torch_struct.LogSemiring).sum(logs)
    found = stabilize(lambda: model(torch_struct.StdSemiring).sum(logs.exp()).log(), data="value")()
    torch.testing.assert_close(found.to_array(), wanted)
    grads = [torch.autograd.grad(y.sum(), logs)[0] for y in (found, wanted)]
    torch.testing.assert_close(*grads, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["CheckpointSemiring", "CheckpointShardSemiring"])
def test_torch_struct_recomputes_in_range(name):
    logs = (torch.linspace(-230, -200, 36).view(1, 4, 3, 3)).requires_grad_()
    wanted = torch_struct.LinearChain(torch_struct.LogSemiring).marginals(logs)
    semiring = getattr(torch_struct, name)(torch_struct.StdSemiring, 1)
    total = stabilize(lambda: torch_struct.LinearChain(semiring).sum(logs.exp()), data="value")()
    (found,) = torch.autograd.grad(total.log().sum(), logs)
    assert total.log().item() < math.log(1e-300)
    torch.testing.assert_close(found, wanted.detach(), atol=1e-3, rtol=0)


def test_by_default_each_line_of_torch_struct_that_reads_data_warns():
    chain = torch_struct.LinearChain(torch_struct.StdSemiring)
    with pytest.warns(UserWarning, match=r"linearchain\.py:\d+ reads \.data"):
        stabilize(chain.sum)(torch.ones(1, 4, 3, 3))
