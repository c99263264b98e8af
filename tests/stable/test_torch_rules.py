"""The rules that only torch's operators need: sparse products, pools, segments, and others."""

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from lowbit import STensor, stabilize, stensor
from tests.stable.values import assert_near, draw, exact, precision

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

LENGTHS, BINS = torch.tensor([1, 0, 3]), torch.tensor([0, 3, 3, 1])
SPARSE = torch.tensor([[0.0, 2, 0, 1], [0, 0, 0, 0], [3, 0, 0, 4]], dtype=torch.float64)


def segments(reduce, **options):
    return lambda x: torch.segment_reduce(x, reduce, lengths=LENGTHS, **options)[::2]


# Each is homogeneous, of this degree, in a 4 x 4 matrix.
HOMOGENEOUS = {
    "fft": (1, lambda x: torch.view_as_real(torch.fft.fft(x, 6))),
    "rfft2": (2, lambda x: torch.fft.irfft2(torch.fft.rfft2(x) ** 2, x.shape)),
    "segment sum": (1, segments("sum")),
    "segment mean": (1, segments("mean")),
    "segment max": (1, segments("max")),
    "segment prod": (3, lambda x: segments("prod")(x)[1]),
    "offsets": (
        1,
        lambda x: torch.segment_reduce(x, "min", offsets=torch.tensor([[0, 1, 4]] * 4), axis=1),
    ),
    "bilinear": (3, lambda x: F.bilinear(x, x[:, :2], x.view(2, 4, 2))),
    "cholesky_solve": (-1, lambda x: torch.cholesky_solve(x, x.tril())),
    "cholesky_inverse": (-2, lambda x: torch.cholesky_inverse(x.triu(), upper=True)),
    "lu": (1, lambda x: torch.linalg.lu(x).U),
    "avg_pool1d": (1, lambda x: F.avg_pool1d(x, 3, 2, 1, True, False)),
    "avg_pool2d": (1, lambda x: F.avg_pool2d(x[None], (2, 3), 2, 1, ceil_mode=True)),
    "avg_pool3d": (1, lambda x: F.avg_pool3d(x.view(1, 2, 2, 4), 2, 1, divisor_override=3)),
    "adaptive": (1, lambda x: F.adaptive_avg_pool2d(x[None], (3, 5))),
    "unfold": (1, lambda x: F.unfold(x[None, None], 2, padding=1)),
    "fold": (1, lambda x: F.fold(x, 3, 2)),
    "coo": (1, lambda x: SPARSE.to_sparse() @ x),
    "csr": (1, lambda x: SPARSE.to_sparse_csr() @ x[0]),
    "on the right": (1, lambda x: x @ SPARSE.T.to_sparse()),
    "sparse.mm": (1, lambda x: torch.sparse.mm(SPARSE.to_sparse(), x)),
    "sparse.addmm": (1, lambda x: torch.sparse.addmm(x[:3], SPARSE.to_sparse_csr(), x, alpha=2)),
}


@pytest.mark.parametrize("name", HOMOGENEOUS)
def test_values_and_gradients_far_out_of_range(name):
    degree, function = HOMOGENEOUS[name]
    torch.manual_seed(0)
    x = (torch.rand(4, 4, dtype=torch.float64) + torch.eye(4)).requires_grad_()
    s = STensor(x.detach(), -3000).requires_grad_()
    wanted, found = function(x), stabilize(function, strict=True)(s)
    torch.testing.assert_close(STensor(found, 3000 * degree).to_array(), wanted)
    seed = torch.rand_like(wanted)
    wanted.backward(seed)
    found.backward(seed)
    torch.testing.assert_close(STensor(s.grad, 3000 * (degree - 1)).to_array(), x.grad)


def test_each_sum_keeps_its_own_scale():
    s = draw(np.random.default_rng(0), torch, (4,), signs=False, zeros=0)
    a, b, c, d = exact(s)
    assert_near(torch.bincount(BINS, s, 5), [a, d, 0, b + c, 0], 1e-6)
    assert_near(segments("sum")(s), [a, b + c + d], 1e-6)
    assert_near(F.avg_pool1d(s[None], 2)[0], [(a + b) / 2, (c + d) / 2], 1e-6)
    assert_near(SPARSE.float().to_sparse() @ s, [2 * b + d, 0, 3 * a + 4 * d], 1e-6)
    assert_near(torch._foreach_mul([s], [s])[0], exact(s) ** 2, 1e-6)


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_a_sparse_matrix_applied_until_1e_minus_100(layout):
    matrix = (torch.eye(3) * 0.1).to_sparse(layout=layout)

    def applied(x):
        for _ in range(100):
            x = matrix @ x
        return x.log()

    assert stabilize(applied)(torch.ones(3)).tolist() == pytest.approx([-230.2585] * 3)


def test_the_gradient_of_a_sparse_matrix():
    values = torch.tensor([2.0, 4], requires_grad=True)

    def function(x):
        matrix = torch.sparse_coo_tensor([[0, 1], [1, 0]], values, (2, 2))
        return torch.sparse.mm(matrix, x.exp()).log().sum()

    stabilize(function)(torch.tensor([[-1000.0], [1000]])).backward()
    assert values.grad.tolist() == pytest.approx([0.5, 0.25])


def test_a_sparse_tensor_takes_no_value_that_it_cannot_hold():
    small = (torch.eye(2) * 1e-30).to_sparse()
    for function in [
        lambda: small @ small,
        lambda: torch.sparse_csr_tensor([0, 1], [0], [1e-60]),
        lambda: small * 1e-30,
        lambda: small.clone().mul_(1e-30),
        lambda: (small * 1e28) ** 50,
        lambda: (small.to_dense() ** 2).to_sparse(),
        lambda: torch.sparse_coo_tensor([[0]], torch.tensor([1e-60]), (1,)),
    ]:
        with pytest.raises(OverflowError, match="fit"):
            stabilize(function)()
    assert stabilize(lambda: (small * 1e30 - small * 1e30).to_dense().sum())() == 0


CHAIN = 1e-3 * (np.eye(30, k=1) - np.eye(30))
MATRICES = {
    "tiny": [[-1000]],
    "stiff": [[-1e6, 1e6], [0, -1]],
    "far from normal": [[-1, 1e30], [0, -2]],
    "dense": [[300, -20, 1], [5, 290, 2], [0.5, 7, 310]],
    "complex": [[-500 + 1j, 2], [1j, -501]],
}


@pytest.mark.parametrize("name", MATRICES)
def test_every_entry_of_a_matrix_exponential(name):
    a = torch.tensor(MATRICES[name]) * 1.0
    with precision("float32"):
        wanted = np.array(mpmath.expm(mpmath.matrix(a.tolist())).tolist(), object)
        assert_near(torch.linalg.matrix_exp(stensor(a)), wanted, 3e-7)


def test_a_matrix_exponential_reaches_the_end_of_a_long_chain():
    poisson = [mpmath.exp(-1e-3) * mpmath.mpf(1e-3) ** k / mpmath.factorial(k) for k in range(30)]
    assert_near(stensor(torch.tensor(CHAIN)).matrix_exp()[0], poisson, 1e-13)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_gradient_of_a_matrix_exponential(backend):
    def function(a):
        return stensor(a).matrix_exp().sum().log()

    torch.compiler.reset()
    a = torch.tensor([[0.0, 2], [1, -1]], requires_grad=True)
    run = torch.compile(function, fullgraph=True, backend=backend) if backend else function
    found = run(a - 30_000 * torch.eye(2))
    wanted = a.matrix_exp().sum().log()
    assert found.item() == pytest.approx(wanted.item() - 30_000)
    torch.testing.assert_close(*(torch.autograd.grad(y, a) for y in (found, wanted)))


def test_activations_and_losses_in_their_tails():
    x = stensor(torch.tensor([-1000.0]))
    small = mpmath.exp(-1000)
    assert_near(F.mish(x), [-1000 * small], 1e-6)
    assert_near(F.soft_margin_loss(x, -torch.ones(1)), small, 1e-6)
    assert_near(F.binary_cross_entropy_with_logits(-x, torch.ones(1)), small, 1e-6)
    assert_near(torch.native_dropout(x.exp(), 0.0, True)[0], [small], 1e-6)
