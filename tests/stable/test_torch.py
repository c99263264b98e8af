"""An STensor goes wherever a Tensor goes."""

import copy
import operator

import mpmath
import numpy as np
import pytest
import torch
from torch import nn

from lowbit import STensor, stabilize, stensor
from tests.stable.values import assert_near, exact, two_to


def far(*shape, scale=3000):
    return STensor(torch.rand(shape, generator=torch.Generator().manual_seed(0)) + 0.5, scale)


def test_views_see_writes_and_results_do_not():
    x = torch.ones(2, 3)
    s = stensor(x)
    row, negative, total = s[0], -s, s.sum(0, keepdim=True).sum(0)
    s.T[1].mul_(2.0**500).mul_(2.0**900)
    s[1, [0, 2]] = far(1, scale=-3000)
    s[0, 2] += 1
    assert_near(row, [1, two_to(1400), 2], 0)
    assert_near(s[1, 0], exact(far(1, scale=-3000))[0], 0)
    assert (negative.tolist(), total.tolist()) == ([[-1] * 3] * 2, [2] * 3)
    assert x.tolist() == [[1] * 3] * 2
    z = stensor(torch.tensor([1 + 2j]))
    z.conj().imag.mul_(2.0**-900)
    assert z.tolist() == [complex(1, 2.0**-899)]
    assert s.unsqueeze_(0).transpose_(1, 2).shape == (1, 3, 2)


def test_a_failed_write_changes_nothing():
    s, plain = STensor(torch.ones(2), torch.tensor([0, 2**29])), torch.ones(2)
    before = exact(s)
    with pytest.raises(OverflowError, match="mul"):
        s.mul_(4)
    for write in (plain.add_, plain.copy_, lambda s: torch.abs(s, out=plain)):
        with pytest.raises(OverflowError, match="writes to a plain tensor"):
            write(s)
    assert_near(s, before, 0)
    assert plain.tolist() == [1, 1]
    assert plain.add_(s[0]).tolist() == [2, 2]


def test_nothing_reads_the_memory_of_the_wrapper():
    s = far(3)
    for read in (torch.from_dlpack, np.from_dlpack, lambda s: s.apply_(abs)):
        with pytest.raises(TypeError, match="to_array"):
            read(s)
    assert not s.is_shared()
    assert s.share_memory_().is_shared()
    assert torch.equal(s, far(3))


def test_a_tensor_of_a_list_of_stensors():
    assert torch.tensor(list(stensor(torch.tensor([1.0, 3])))).tolist() == [1, 3]
    with pytest.raises(OverflowError, match=r"torch\.stack"):
        torch.tensor(list(far(2, scale=-200)))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "matmul"])
def test_a_numpy_operand_gives_an_stensor(name):
    s, array, function = far(2), np.array([3, 5], np.float32)[::-1], getattr(operator, name)
    assert_near(function(s, array), function(exact(s), exact(array)), 2e-7)
    assert_near(function(array, s), function(exact(array), exact(s)), 2e-7)


def test_draws_by_weights_out_of_range():
    weights = torch.tensor([[1.0, 3, 0], [0, 1, 2]])
    s = STensor(weights.clamp(min=1), torch.tensor([[900, 900, 0], [-9000, -900, -900]]))
    found, wanted = (
        torch.multinomial(x, 50, True, generator=torch.Generator().manual_seed(0))
        for x in (s, weights)
    )
    assert torch.equal(found, wanted)
    with pytest.raises(OverflowError, match="multinomial"):
        torch.multinomial(s, 3)


def test_ldexp_counts_in_ones():
    found = torch.ldexp(stensor(torch.tensor([[3.0], [0]])), torch.tensor([2**24 + 1, -(2**40)]))
    assert_near(found, [[3 * two_to(2**24 + 1), 0], [0, 0]], 0)


def test_to():
    s = far(3)
    assert_near(s.to(torch.float64), exact(s), 0)
    assert_near(s.bfloat16(), exact(s), 2**-8)
    assert (s.to("meta") @ s.to("meta")).is_meta
    assert (1 / s).bool().all()
    with pytest.raises(OverflowError, match="_to_copy"):
        s.long()
    with pytest.raises(OverflowError, match="numpy"):
        s.numpy()


MODULES = {
    "mlp": lambda: nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Softplus()),
    "convolution": lambda: nn.Sequential(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), nn.MaxPool1d(2)),
    "transformer": lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.25, batch_first=True),
    "lstm": lambda: nn.LSTM(8, 4),
}


@pytest.mark.parametrize("name", MODULES)
@pytest.mark.parametrize("stabilized", [False, True])
def test_modules_train_as_on_tensors(name, stabilized):
    def trained(call):
        torch.manual_seed(0)
        model, x = MODULES[name](), torch.randn(3, 4, 8)
        for _ in range(2):
            y = call(model, x)
            y = y[0] if isinstance(y, tuple) else y
            (y * torch.linspace(0, 1, y.shape[-1])).square().mean().backward()
        return {**model.state_dict(), **{f"d{k}": p.grad for k, p in model.named_parameters()}}

    found = trained(lambda model, x: stabilize(model)(x) if stabilized else model(stensor(x)))
    assert {type(x) for x in found.values()} == {torch.Tensor}
    torch.testing.assert_close(found, trained(lambda model, x: model(x)), rtol=1e-4, atol=1e-5)


def test_a_parameter_may_be_an_stensor():
    model = nn.Linear(3, 1, bias=False)
    model.weight = nn.Parameter(far(1, 3))
    before = exact(model.double().weight)
    model(torch.ones(3).double()).square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    assert_near(copy.deepcopy(model).weight, before - 0.2 * before.sum(), 1e-12)


def test_gradients_keep_their_scale_through_plain_tensors():
    logs = torch.tensor([0, -torch.inf], requires_grad=True)
    (stensor(logs.exp()) * STensor(torch.ones(2), torch.tensor([0, 500]))).sum().backward()
    assert logs.grad.tolist() == [1, 0]
    (gradient,) = torch.autograd.grad(stensor(logs).exp().sum().to_array(), logs)
    assert (type(gradient), gradient.tolist(), logs._backward_hooks) == (torch.Tensor, [1, 0], {})
    s, tiny = far(2).requires_grad_(), torch.full((2,), 1e-30)
    (by_s,) = torch.autograd.grad(s * tiny * tiny, s, torch.ones(2))
    (s * tiny * tiny).backward(torch.ones(2))
    for gradient in (by_s, s.grad):
        assert_near(gradient, exact(tiny) ** 2, 1e-7)


def test_function_transforms_and_modes():
    def naive(x):
        return stensor(x).exp().sum().log()

    x = torch.tensor([[1000.0, 1001], [-1000, -1000]])
    close = torch.testing.assert_close
    close(torch.vmap(naive)(x).to_array(), x.logsumexp(1))
    close(torch.func.grad(naive)(x[0]).to_array(), x[0].softmax(0))
    close(torch.func.jvp(naive, (x[0],), (torch.ones(2),))[1].to_array(), torch.tensor(1.0))
    hessian = torch.autograd.functional.hessian
    close(hessian(naive, x[0]), hessian(lambda x: x.logsumexp(0), x[0] - 1000))
    made_before = stensor(x)
    with torch.inference_mode():
        close(made_before.T[1].reshape(1, 2).unbind()[0].to_array(), x[:, 1])
        close(torch.einsum("ij,j", x, stensor(x[0])).to_array(), x @ x[0])
    with torch.autocast("cpu", torch.bfloat16):
        assert (stensor(x) @ x).dtype is torch.bfloat16


def test_operators_that_conjugate_inside():
    z = torch.randn(3, 4, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    for function in (torch.linalg.pinv, torch.fft.hfft, lambda z: z.mH @ z):
        torch.testing.assert_close(function(stensor(z)).to_array(), function(z))


def test_operators_and_functions_agree():
    """The first go straight to the core where they can."""
    s, x = far(3, 3), torch.rand(3, 3)
    for other in (s, s.T, s[0], x, x.T, x[:, :1], x.double(), (x * 1j).conj().imag, 3, 0.1, -0.0):
        wrapped = [other.expand(1, 3, 3) if torch.is_tensor(other) else other, s[None]]
        assert torch.equal(other * s, torch.div(torch.mul(*wrapped[::-1]), 1)[0])
        assert torch.equal(s + other, torch.sub(s, -other))
    product = s @ x
    assert torch.equal(product.t_() * x, torch.bmm(s[None], x[None])[0].T * x)
    assert (s * -0.0).signbit().all()
    assert torch.equal(x.T @ s.T, torch.bmm(x.T[None], s.T[None])[0])
    assert (s * 2).requires_grad is False
    assert (s.requires_grad_() * 2).requires_grad


def test_python_floats_keep_their_range():
    s, tiny = stensor(torch.ones(2)), 2.0**-500
    s[0] = tiny
    made = stabilize(lambda s: torch.tensor([tiny, 1]) * torch.full((2,), 1 / tiny) * tiny)(s)
    others = s.clamp(max=s), torch.where(s < 1, tiny, s), s.masked_fill(s < 1, tiny)
    for found in (s, made, *others):
        assert (found.dtype, found.tolist()) == (torch.float32, [tiny, 1])


def test_einsum_does_not_multiply_two_plain_operands_first():
    big = torch.full((1, 1), 2.0**100)
    assert_near(torch.einsum("ij,jk,kl", big, big, stensor(big)), [[two_to(300)]], 0)


def test_stabilize_reaches_what_the_function_makes_and_closes_over():
    outside, counter = torch.tensor(1000.0, requires_grad=True), torch.zeros(2)

    def function(x):
        made = torch.zeros(2)
        made[0] = outside.exp()
        counter[1].add_(1)
        return {"sum": (made + x).sum(), "text": repr(made), "plain": stensor(x).to_array()}

    found = stabilize(function)(torch.ones(2))
    found["sum"].log().backward()
    assert_near(found["sum"], mpmath.exp(1000), 2e-7)
    assert "1443." in found["text"]
    assert (counter.tolist(), outside.grad.item()) == ([0, 1], pytest.approx(1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_stabilize_passes_on_writes(mode):
    def function(x, same, log):
        x[0] += 1
        same.mul_(3)
        for view in (outside.float(), outside.contiguous(), outside.ravel(), outside.expand(1, 2)):
            view.add_(1)
        log.append("called")

    with mode():
        x, outside, log = torch.ones(2), torch.zeros(2), []
        stabilize(function)(x, x, log=log)
        assert (x.tolist(), outside.tolist(), log) == ([6, 3], [4, 4], ["called"])
        with pytest.raises(OverflowError, match="pass an STensor"):
            stabilize(lambda x: x.mul_(1e60))(x)


def test_stabilize_lets_an_embedding_limit_its_weight():
    embedding = nn.Embedding.from_pretrained(torch.tensor([[3.0, 4]]), max_norm=1)
    stabilize(embedding)(torch.tensor([0]))
    torch.testing.assert_close(embedding.weight, torch.tensor([[0.6, 0.8]]))


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [
        ("aot_eager", False),
        pytest.param("aot_eager", True, marks=pytest.mark.whole),
        pytest.param("inductor", False, marks=pytest.mark.whole),
    ],
)
def test_a_compiled_stabilized_function(backend, dynamic):
    @stabilize
    def function(x, weight):
        y = x.exp() @ weight
        y[0] *= 2
        return y.cumsum(0).amax(0).sum().log()

    torch.compiler.reset()
    found = []
    for run in (
        function,
        torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend),
    ):
        x = torch.linspace(900, 910, 6).view(2, 3).requires_grad_()
        y = run(x, torch.eye(3) + 1)
        y.backward()
        found.append((y.to_array(), x.grad))
    torch.testing.assert_close(*found)


def test_a_compiled_plain_result_gives_each_input_its_own_kind_of_gradient():
    def function(s, logs):
        return (s * logs.exp()).sum().log().to_array() + s.to_array().sum()

    s, logs = far(1, scale=-3000).requires_grad_(), torch.zeros(1, requires_grad=True)
    torch.compile(function, fullgraph=True, backend="aot_eager")(s * 1, logs).backward()
    assert_near(s.grad, 1 / exact(s), 1e-6)
    assert logs.grad.item() == pytest.approx(1)


def test_a_compiled_function_may_have_results_that_the_loss_does_not_use():
    def function(logs):
        weights = stensor(logs).exp()
        return weights, weights.sum().log()

    logs = torch.full((2,), 1000.0, requires_grad=True)
    torch.compile(function, fullgraph=True, backend="aot_eager")(logs)[1].backward()
    assert logs.grad.tolist() == pytest.approx([0.5, 0.5])


def test_compiled_powers_and_signs_of_single_numbers():
    def function(s):
        return 2**s * s.sgn()

    found = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_near(found(stensor(torch.tensor(-900.0))), -two_to(-900), 0)


def test_compiled_code_writes_to_its_input():
    s = far(3)
    wanted = exact(s) * [1, two_to(500), 1]
    torch.compile(lambda s: s[1].mul_(2.0**500), fullgraph=True, backend="aot_eager")(s)
    assert_near(s, wanted, 0)


HOMOGENEOUS = {
    "det": (3, torch.linalg.det),
    "inv": (-1, torch.linalg.inv),
    "solve": (0, lambda x: torch.linalg.solve(x, x.T)),
    "svd": (1, torch.linalg.svdvals),
    "qr": (1, lambda x: torch.linalg.qr(x).R),
    "prod": (3, lambda x: x.prod(0)),
    "cumprod": (3, lambda x: x.cumprod(0)[-1]),
    "std": (1, lambda x: x.std(0)),
    "norm": (1, lambda x: x.norm(dim=0) + x.norm(3, dim=1)),
    "order": (1, lambda x: x.max(0).values + x.sort(1).values + x.amin(1) + x.cummax(0).values),
    "moves": (1, lambda x: torch.cat([x[[0, 0]], x.tril(), x.diag().diag()]).roll(1).clamp(min=0)),
    "convolution": (2, lambda x: torch.conv2d(x[None], x[None, None, :2, :2], padding=1)),
}


@pytest.mark.parametrize("name", HOMOGENEOUS)
def test_gradients_far_out_of_range(name):
    degree, function = HOMOGENEOUS[name]
    x = (far(3, 3, scale=0).to_array() + torch.eye(3)).requires_grad_()
    s = STensor(x.detach(), 3000).requires_grad_()
    for operand in (x, s):
        function(operand).sum().backward()
    scale = two_to(3000 * (degree - 1))
    assert_near(s.grad, exact(x.grad) * scale, 1e-4, scale)
