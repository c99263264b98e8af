"""torch's side of the `Backend` contract, and operators inside other people's gradients."""

import pytest
import torch

import lowbit
from tests.torch_backend.common import encode, noise

BACKEND = lowbit.backend_of(torch.ones(1))


@pytest.mark.parametrize("make", [lambda: 5, lambda: torch.tensor(-5), torch.Generator])
def test_key_is_the_integer_that_rounding_draws_from(make):
    number = BACKEND.key(make())
    assert type(number) is int
    assert torch.equal(encode(noise(999), number), encode(noise(999), make()))


def test_straight_through_has_the_gradient_of_a_change_of_dtype():
    x = noise(5).requires_grad_()
    y = BACKEND.straight_through(lambda x: x.round().double(), x)
    y.backward(torch.arange(5.0).double())
    assert torch.equal(y, x.round().double())
    assert torch.equal(x.grad, torch.arange(5.0))


@pytest.mark.parametrize(
    "rounded",
    [
        lambda x: lowbit.round_to(x, "e4m3"),
        lambda x: lowbit.round_to(x, "e5m2", rounding="stochastic", key=3),
        lambda x: lowbit.fake_quantize(x, "mxfp4"),
        lambda x: lowbit.fake_quantize(x, "nvfp4", rounding="stochastic", key=3),
    ],
)
def test_rounding_in_a_backward_function_compiles_whole(rounded):
    class RoundsGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            return rounded(gradient)

    torch.compiler.reset()
    x = torch.ones(4, 32, requires_grad=True)
    compiled = torch.compile(lambda x: RoundsGradient.apply(x), fullgraph=True, backend="aot_eager")
    compiled(x).backward(noise(4, 32))
    assert torch.equal(x.grad, rounded(noise(4, 32)))
