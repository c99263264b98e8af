"""`linear` on a packed weight has no scale rule, so it must refuse what leaves float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from lowbit import QTensor, linear, quantize, stabilize, stensor

both = pytest.mark.parametrize("make", [torch.tensor, jnp.array], ids=["torch", "jax"])


def product(make, x, weight, scheme):
    packed = quantize(make(np.float32(weight)), scheme)
    return stabilize(lambda x: linear(x, packed))(stensor(make(np.float32(x))))


@both
@pytest.mark.parametrize(
    ("x", "weight", "scheme"),
    [
        (1e10, 1e30, "mxfp4"),
        (1e-30, 1e-20, "mxfp4"),
        (1e-12, 1e-36, "mxfp4"),  # Only the codes of its scales show that it is tiny.
        (1e-12, 1e-36, "nvfp4"),  # Its global scale is subnormal.
        (1e-12, 1e-38, "mxfp8"),  # Its values are.
    ],
)
def test_a_result_out_of_range_is_refused(make, x, weight, scheme):
    with pytest.raises(OverflowError, match=r"linear.* some of its results do not fit float32"):
        product(make, np.full((1, 32), x), np.full((2, 32), weight), scheme)


def test_traced_code_gives_nan_for_what_is_lost():
    weights = [quantize(jnp.full((2, 32), size), "mxfp4") for size in (1e-36, 0.0, 2.0**40)]
    run = jax.jit(stabilize(jax.vmap(linear)))
    found = [run(jnp.full((1, 32), 2.0**-40), QTensor.stack([q])).to_array() for q in weights]
    np.testing.assert_array_equal(np.ravel(found), np.repeat([np.nan, 0, 32], 2))


@both
@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp8"])
def test_rows_and_tokens_of_zeros_are_no_loss(make, scheme):
    ones_then_zeros = np.repeat([[1], [0]], 32, axis=1)
    found = product(make, ones_then_zeros, 448 * ones_then_zeros, scheme)
    assert found.tolist() == [[32 * 448, 0], [0, 0]]
