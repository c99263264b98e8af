"""The optimizers' kernel against the core."""

import pytest
import torch

from lowbit._op import Call
from lowbit._stream import Stream
from lowbit.optimizers._ops import STEP, STEP_IN_BLOCKS, Step
from lowbit.optimizers._rules import Adam
from lowbit.torch_backend import _kernels
from lowbit.torch_backend._tensors import TENSORS
from lowbit.torch_backend.optim import SGD, AdamW
from tests.torch_backend.common import noise
from tests.triton.common import by_kernels

OPTIMIZERS = {
    "adamw": (AdamW, {}),
    "amsgrad": (AdamW, {"amsgrad": True, "maximize": True, "weight_decay": 0}),
    "8 bits": (AdamW, {"state_bits": 8}),
    "sgd": (SGD, {}),
    "nesterov": (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
}
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def training(name):
    def train(weights, *gradients):
        parameter = torch.nn.Parameter(weights.clone())
        kind, options = OPTIMIZERS[name]
        optimizer = kind([torch.zeros(1), parameter], lr=0.01, seed=5, **options)
        for gradient in gradients:
            parameter.grad = gradient
            optimizer.step()
        return [parameter.detach(), *optimizer.state[parameter].values()]

    return train


def assert_alike(got, want):
    """Only the last place of float32 arithmetic may differ, which seldom tips a rounding."""
    for a, b in zip(got, want):
        assert a.dtype == b.dtype
        if a.itemsize >= 4:
            torch.testing.assert_close(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)
        else:
            assert ((a != b) & ~(a.isnan() & b.isnan())).float().mean() < 1e-3


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_two_steps(name, sample):
    x = noise(3, 12, 280)
    x[1, 0, :3] = torch.tensor([torch.nan, torch.inf, 0])
    x[1:, 1] *= 1e-4
    for dtype in [torch.bfloat16, *sample(DTYPES[1:], 1)]:
        tensors = x.to(dtype).unbind()
        assert_alike(by_kernels(training(name), *tensors), training(name)(*tensors))


@pytest.mark.parametrize("name", ["adamw", "8 bits"])
def test_other_layouts(name, sample):
    x = noise(3, 6, 11, 3, 3).bfloat16()
    channels_last = [each.contiguous(memory_format=torch.channels_last) for each in x]
    complex_ = torch.view_as_complex(noise(3, 50, 2)).unbind()
    for tensors in sample([channels_last, x.view(3, 18, 33).mT, x[:, 0, 0, 0, 0], complex_], 2):
        assert_alike(by_kernels(training(name), *tensors), training(name)(*tensors))


@pytest.mark.parametrize(("op", "row_axes"), [(STEP, None), (STEP_IN_BLOCKS, 1)])
def test_a_shard_draws_the_bits_of_the_whole(op, row_axes):
    plan = Step(Adam(1.0, 0.9, 0.1, 0.99, 0.01, 10.0, 1e-8, 0.1, 1.0), row_axes)

    def step(stream):
        def function(weights, gradients):
            moment = torch.zeros_like(weights, dtype=torch.uint8 if row_axes else None)
            scales = [moment[:, ::32].clone() for _ in range(2)] if row_axes else []
            out = [weights.clone(), moment, moment.clone(), *scales]
            return TENSORS._run(op, Call(plan, [out[0], gradients, *out[1:]], stream), out)[:3]

        return function

    x = noise(2, 20, 104).bfloat16()
    got = by_kernels(step(Stream((9, 64), (104, 1))), *x[..., 64:].contiguous())
    assert_alike(got, [each[:, 64:] for each in step(Stream((9, 0)))(*x)])


def test_float64_takes_the_portable_path():
    tensors = noise(2, 70).double()
    for name in ("adamw", "8 bits"):
        got = by_kernels(training(name), *tensors, portable=_kernels._portably)
        assert not torch.equal(got[0], tensors[0])
        assert_alike(got, training(name)(*tensors))
