"""What `fits=` takes to stay in float32, in torch."""

import pytest
import torch
from torch import nn

from lowbit import watch
from lowbit.torch_backend import use_recipe
from tests.overflow.networks import Net

F32 = torch.float32


@pytest.mark.parametrize(
    ("cast", "wide"),
    [
        (lambda x: x.float(), True),
        (lambda x: x.to(torch.float32), True),
        (lambda x: x.to(x.device, dtype=torch.float, copy=True), True),
        (lambda x: x.type(F32), True),
        (lambda x: x.double(), True),
        (lambda x: x.sum(0, dtype=torch.float32), True),
        (lambda x: x.float().view(1)[0], True),
        (lambda x: x * torch.ones(1, dtype=torch.float32), True),
        (lambda x: x * torch.ones(1, dtype=x.dtype), False),
        (lambda x: x * torch.tensor(1.0).float(), False),
        (lambda x: x.to(x.dtype), False),
        (lambda x: x.to(torch.float32).to(x.dtype), False),
        (lambda x: x.float().type_as(x), False),
        (lambda x: x.float().to(x), False),
        (lambda x: x.float() * nn.Parameter(torch.ones(1)), True),
        (lambda x: (x.float(), x)[1], False),
    ],
)
def test_prediction_follows_casts(cast, wide):
    report = watch(lambda x: cast(x) ** 2, fits="fp16")(torch.tensor([300.0]))[1]
    assert (report.first is None) == wide


@pytest.mark.parametrize("norm", [nn.RMSNorm, nn.LayerNorm])
def test_prediction_of_norms_that_are_float32_inside(norm):
    x = torch.tensor([[300.0, -30000.0]])
    assert watch(norm(2), fits="fp16")(x)[1].events == []
    assert watch(lambda x: norm(2)(x) * 1e5, fits="fp16")(x)[1].first.op == "mul"


def test_the_gradients_are_those_of_a_plain_run_to_the_bit():
    def gradient(x):
        y = x * 3
        for _ in range(2):
            wide = y.float()
            y = y + (wide * (wide * wide).mean().rsqrt()).to(x.dtype)
        return torch.autograd.grad(y.sin().sum(), x)[0]

    x = torch.linspace(-3, 3, 999, requires_grad=True)
    assert torch.equal(watch(gradient, fits="fp16")(x)[0], gradient(x))


def test_a_recipe_leaves_no_doubt():
    model = nn.Sequential(nn.Linear(32, 32))
    use_recipe(model, "fp8")
    x = torch.ones(32, 32, requires_grad=True)
    report = watch(lambda x: (model(x) * 6e4).sum().backward(), fits="fp16")(x)[1]
    assert (report.first.kind, report.unsure) == ("overflow", [])
    assert watch(model, fits="fp16")(x * 6e4)[1].first.module == "0"


def test_prediction_of_a_weight_that_does_not_fit():
    first = watch(Net(1e5), fits="fp16")(torch.full((2,), 1e-3))[1].first
    assert (first.module, first.magnitude) == ("body.0", 1e5)
