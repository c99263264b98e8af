"""`linear` on a packed weight has no scale rule, so it must refuse what leaves float32."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from lowbit import linear, quantize, stabilize, stensor

both = pytest.mark.parametrize("make", [torch.tensor, jnp.array], ids=["torch", "jax"])


def product(make, x, weight, scheme):
    packed = quantize(make(np.float32(weight)), scheme)
    return stabilize(lambda x: linear(x, packed))(stensor(make(np.float32(x))))


@both
@pytest.mark.parametrize(("x", "weight"), [(1e10, 1e30), (1e-30, 1e-20)])
def test_a_result_out_of_range_is_refused(make, x, weight):
    with pytest.raises(OverflowError, match=r"linear.* some of its results do not fit float32"):
        product(make, np.full((1, 32), x), np.full((2, 32), weight), "mxfp4")


@both
def test_rows_and_tokens_of_zeros_are_no_loss(make):
    ones_then_zeros = np.repeat([[1], [0]], 32, axis=1)
    found = product(make, ones_then_zeros, 448 * ones_then_zeros, "fp8_row")
    assert found.tolist() == [[32 * 448, 0], [0, 0]]
