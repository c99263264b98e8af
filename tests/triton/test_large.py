"""Offsets pass 2**31 without wrapping. The interpreter would take days."""

import pytest
import torch

import lowbit
from tests.torch_backend.common import encode, expected, noise
from tests.triton.common import DEVICE, only_kernels

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(DEVICE == "cpu", reason="needs a CUDA device")]


def test_the_last_row_of_more_than_2_to_the_31_elements():
    """It takes 8 GB."""
    row = noise(4096).bfloat16()
    x = torch.zeros(2**19 + 1, 4096, dtype=row.dtype, device=DEVICE)
    x[-1] = row
    with only_kernels():
        codes = encode(x, 1)[-1].cpu()
        q = lowbit.quantize(x, "mxfp4")
        del x
        values = q.dequantize()[-1].cpu()
        y = lowbit.linear(row.float().to(DEVICE), q)[-1].cpu()
    assert torch.equal(codes, expected(row, 1, 2**31))
    assert torch.equal(values, lowbit.fake_quantize(row, "mxfp4"))
    torch.testing.assert_close(y, row.float() @ values.float(), rtol=1e-5, atol=0)
