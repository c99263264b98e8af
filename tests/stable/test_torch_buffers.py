"""Writes to plain tensors under `stabilize`, in torch."""

import numpy as np
import pytest
import torch
from torch import nn

from lowbit import stabilize, stensor

UPDATES = {
    "mul_": lambda x: x.mul_(1e-30),
    "slowly": lambda x: [x.mul_(0.9) for _ in range(600)],
    "through a view": lambda x: x[0].div_(1e30),
    "data": lambda x: x.data.mul_(1e-30),
    "assigned data": lambda x: setattr(x, "data", x * 1e-30),
    "copy_": lambda x: x.copy_(x * 1e-30),
    "out": lambda x: torch.mul(x, 1e-30, out=x),
    "assigned": lambda x: x.__setitem__(0, 1e-60),
    "fill_": lambda x: x.fill_(1e-60),
    "exp_": lambda x: x.sub_(500).exp_(),
    "foreach": lambda x: torch._foreach_mul_([x], 1e-30),
    "by name": lambda x: torch.exp_(input=x.sub_(500)),
    "copy_ by name": lambda x: x.copy_(other=torch.from_numpy(np.full(2, 1e-60))),
    "copy_ of a number": lambda x: x.copy_(1e-60),
    "constant_": lambda x: nn.init.constant_(x, 1e-60),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_buffer_never_takes_a_value_that_it_cannot_hold(name):
    module = nn.Module()
    module.register_buffer("weight", torch.full((2,), 1e-30))
    with pytest.raises(OverflowError, match="writes to a plain tensor"):
        stabilize(lambda: UPDATES[name](module.weight))()
    assert (module.weight != 0).all()


@pytest.mark.parametrize("draw", [torch.Tensor.normal_, nn.init.normal_, nn.init.uniform_])
def test_nor_a_draw_that_it_cannot_hold(draw):
    weight = torch.ones(2)
    with pytest.raises(OverflowError, match=draw.__name__):
        stabilize(lambda: draw(weight, 0, 1e-60))()
    assert weight.tolist() == [1, 1]


def test_a_plain_parameter_can_be_initialised():
    weight = nn.Parameter(torch.ones(2, 2))
    assert stabilize(lambda: nn.init.kaiming_uniform_(weight) is weight)()
    assert (weight != 1).all()
    stabilize(lambda: nn.init.constant_(weight, 2.0**-120))()
    assert (weight == 2.0**-120).all()


def test_a_buffer_takes_what_it_can_hold():
    def update():
        module.weight *= 3
        module.weight.data = module.weight + 1
        module.weight[0] = 0.5
        return module.weight.add_(1) is module.weight

    module = nn.Module()
    module.register_buffer("weight", torch.ones(2))
    assert stabilize(update)()
    assert (type(module.weight), module.weight.tolist()) == (torch.Tensor, [1.5, 5])
    module.weight = stensor(torch.ones(()))
    stabilize(lambda: module.weight.mul_(1e-30).mul_(1e-30))()
    assert module.weight.log().item() == pytest.approx(-138.155, abs=1e-3)


@pytest.mark.parametrize("value", [3, True, 2.0**-200, 2.0**-200 * 1j])
def test_an_stensor_copies_a_number(value):
    s = stensor(torch.ones(2, dtype=torch.complex64))
    assert s.copy_(value).tolist() == [value] * 2
