"""STensors where a GPU's operators differ from the CPU's, shown without a GPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import lowbit
from lowbit.overflow import _survey
from lowbit.torch_backend._stable import _operators, _plain
from tests.torch_backend.fake_cuda import cuda, fake_calls

aten = torch.ops.aten
FAR = 2000  # Doublings, beyond float64.


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def shifted(x, doublings):
    return torch.ldexp(lowbit.stensor(x), torch.tensor(doublings))


def close(got, right, doublings=0):
    return torch.allclose(shifted(got, -doublings).to_array(), right, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize(
    ("function", "operator", "dtype"),
    [
        (lambda x: functional.softmax(x, -1, dtype=torch.float32), "_softmax", torch.float32),
        (lambda x: x.log_softmax(-1, torch.float32), "_log_softmax", torch.float32),
        (lambda x: functional.dropout(x, 0.5), "native_dropout", torch.float16),
        (lambda x: torch.mm(x, x, torch.float32), "mm", torch.float32),
    ],
)
def test_what_cuda_calls_has_a_rule(function, operator, dtype):
    with fake_calls() as calls:
        y = lowbit.stabilize(function, strict=True)(cuda(4, 4, dtype=torch.float16))
    assert calls.of(operator)[0][0][0].dtype == torch.float16
    assert (y.dtype, y.is_cuda) == (dtype, True)


def test_a_softmax_of_halves_has_the_digits_of_float32_and_any_range():
    x = torch.tensor([-0.5, -3000.0, 0.25], dtype=torch.float16)
    right = x.double().log_softmax(0)
    assert close(aten._softmax(lowbit.stensor(x), 0, True).log().double(), right)
    assert close(aten._log_softmax(lowbit.stensor(x), 0, True).double(), right)


def test_dropout_and_a_wider_product_keep_the_range():
    y, mask = aten.native_dropout(shifted(noise(64), FAR), 0.5, True)
    assert close(y, noise(64) * mask * 2, FAR)
    a = noise(3, 3).half()
    y = aten.addmm.dtype(shifted(a, FAR), shifted(a, FAR), a, torch.float32, beta=2)
    assert close(y.double(), torch.addmm(*[a.double()] * 3, beta=2), FAR)


@pytest.mark.skipif(not hasattr(aten, "_fused_rms_norm_backward"), reason="an older torch")
def test_rms_norm():
    x, weight, g = noise(3, 8).requires_grad_(), noise(8).requires_grad_(), noise(3, 8, seed=1)
    right = torch.autograd.grad(functional.rms_norm(x, [8], weight, 0), (x, weight), g)
    x, weight = shifted(x.detach(), FAR), weight.detach()
    _, inverse = _operators.dispatch(aten._fused_rms_norm.default, (x, [8], weight, 0.0), {})
    got = aten._fused_rms_norm_backward(g, x, [8], inverse, weight, [True, True])
    assert close(got[0], right[0], -FAR)
    assert close(got[1], right[1])


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_fused_cells_and_their_gradients(kind, bias):
    """The oracle is the CPU's cell, and the gradients come from autograd's formulas for CUDA."""
    cell, x = kind(5, 4, bias).double(), noise(3, 5).requires_grad_()
    hidden, state = (noise(3, 4, seed=seed).requires_grad_() for seed in (1, 2))
    leaves = [x, hidden, *[state] * (kind is nn.LSTMCell), *cell.parameters()]
    copies = [lowbit.stensor(leaf.detach()).requires_grad_() for leaf in leaves]
    if kind is nn.LSTMCell:
        right = cell(x, (hidden, state))
        x, hidden, state, w_x, w_hidden, *biases = copies
        got = aten._thnn_fused_lstm_cell(x @ w_x.T, hidden @ w_hidden.T, state, *biases)[:2]
    else:
        right = [cell(x, hidden)]
        x, hidden, w_x, w_hidden, *biases = copies
        got = aten._thnn_fused_gru_cell(x @ w_x.T, hidden @ w_hidden.T, hidden, *biases)[:1]
    assert all(map(close, (each.detach() for each in got), right))
    for used in ([0], [-1], range(len(got))):
        seeds = [noise(3, 4, seed=3 + at) for at in used]
        far = [shifted(seed, -FAR) for seed in seeds]
        ours = torch.autograd.grad([got[at] for at in used], copies, far, retain_graph=True)
        theirs = torch.autograd.grad([right[at] for at in used], leaves, seeds, retain_graph=True)
        assert all(close(*pair, -FAR) for pair in zip(ours, theirs))


@pytest.mark.parametrize("operator", [aten.cudnn_batch_norm, aten.miopen_batch_norm])
def test_batch_norms_statistics_are_written_back(operator, monkeypatch):
    monkeypatch.setattr(_plain, "run_plainly", lambda _, *args: aten.native_batch_norm(*args))
    x, mean, variance = noise(8, 2).float(), torch.zeros(2), lowbit.stensor(torch.ones(2))
    arguments = lowbit.stensor(x), torch.ones(2), None, mean, variance, True, 1.0, 1e-5
    _operators.dispatch(operator.default, arguments, {})
    assert torch.allclose(mean, x.mean(0))
    assert torch.allclose(variance.to_array(), x.var(0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.exp() @ x**x).log().sin().softmax(0),
        lambda x: torch.ldexp(x, x.long()),
        lambda x: x * torch.full((4,), 1e-60, device=x.device),
        lambda x: x * torch.logspace(0, 100, 4, device=x.device),
    ],
)
def test_no_float64_on_mps(function):
    with fake_calls() as calls:
        y = lowbit.stabilize(function)(torch.empty(4, 4, device="mps"))
        _survey.as_floats(lowbit.backend_of(y), "x", y.long())
    made = [x for x in tree_leaves([call[3] for call in calls.found]) if torch.is_tensor(x)]
    assert y.is_mps
    assert torch.float64 not in {x.dtype for x in made if x.is_mps}


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RMSNorm, nn.BatchNorm1d])
def test_on_a_gpu(kind):
    def run(device, wrap):
        torch.manual_seed(0)
        module = (kind(8, 8) if kind in (nn.LSTM, nn.GRU) else kind(8)).to(device)
        x = noise(5, 8).float().to(device).requires_grad_()
        y = wrap(lambda x: tree_leaves(module(x))[0].exp().sum())(x)
        return [each.cpu() for each in (*torch.autograd.grad(y, x), *module.buffers())]

    torch.testing.assert_close(
        run("cuda", lowbit.stabilize), run("cpu", lambda fn: fn), atol=1e-4, rtol=1e-4
    )
