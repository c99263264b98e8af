"""The kernel of `linear` against a product in float64."""

import numpy as np
import pytest
import torch

import lowbit
from lowbit.torch_backend import _kernels
from tests.layers.common import NAMED, OTHERS, TOLERANCE
from tests.quantization.reference import ILL_SUITED, parts_of
from tests.torch_backend.common import noise
from tests.triton.common import by_kernels

pytestmark = ILL_SUITED


def packed(scheme, rows, columns):
    sizes = (torch.arange(rows)[:, None] % 3 + torch.arange(columns) // 16 % 3).exp2()
    return lowbit.quantize(noise(rows, columns) * sizes, scheme)


def check(q, x, bias=None, backward=False, portable=None):
    def function(x, codes, scales, factor=None):
        weight = lowbit.QTensor(codes, scales, q.scheme, q.shape, global_scale=factor)
        if not backward:
            return lowbit.linear(x, weight, None if bias is None else bias.to(x.device))
        inputs = x.new_zeros((*x.shape[:-1], q.shape[1]), requires_grad=True)
        return torch.autograd.grad(lowbit.linear(inputs, weight), inputs, x)[0]

    got, weight = by_kernels(function, x, *parts_of(q), portable=portable), q.dequantize().double()
    want = x.double() @ (weight if backward else weight.T) + (0 if bias is None else bias.double())
    assert (got.dtype, got.shape) == (x.dtype, want.shape)
    assert torch.equal(got.isnan(), want.isnan())
    error = (got.double() - want).nan_to_num().norm() / want.nan_to_num().norm()
    assert error < TOLERANCE[str(x.dtype).removeprefix("torch.")]


@pytest.mark.parametrize("scheme", NAMED + OTHERS, ids=str)
def test_ragged_weights(scheme, sample):
    check(packed(scheme, 7, 601), noise(601))
    for dtype in sample([torch.float32, torch.bfloat16, torch.float16], 1):
        check(packed(scheme, 5, 70), noise(3, 70).to(dtype), noise(5).to(dtype))


@pytest.mark.parametrize("scheme", ["fp8_block", "mxfp6", "nvfp4"])
def test_the_gradient_of_x(scheme):
    check(packed(scheme, 67, 35), noise(2, 67), backward=True)


def test_strided_tokens_in_several_groups():
    check(packed("mxfp4", 6, 64), noise(64, 5, 3).permute(2, 1, 0)[:, 1:4])


def test_a_nan_block_spoils_only_its_outputs():
    weight = noise(6, 100)
    weight[2, 40] = np.nan
    check(lowbit.quantize(weight, "mxfp4"), noise(2, 100))
    check(lowbit.quantize(weight, "mxfp4"), noise(2, 6), backward=True)


@pytest.mark.parametrize("x", [noise(17, 64), noise(2, 64).double()])
def test_many_tokens_and_float64_go_to_the_framework(x):
    check(packed("mxfp8", 6, 64), x, portable=_kernels._portably)
