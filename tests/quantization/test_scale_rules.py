"""What each scale rule promises, checked in float64, and scales that several arrays share."""

import numpy as np
import pytest

import lowbit
from lowbit import Scheme, quantize
from lowbit.quantization._api import peak_of, quantize_sharing, quantize_with_peak
from tests.quantization.reference import ILL_SUITED, SCHEMES, blocks, parts_of, weights
from tests.rounding.reference import assert_same

pytestmark = ILL_SUITED


def of_each_block(function, x, scheme):
    grid, where = blocks(scheme, x.shape)
    return np.reshape([function(x[block]) for _, block in where], grid)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_ceil_is_the_smallest_scale_that_clips_nothing(isa, scheme):
    """Few distinct significands make quotients that are exact, or nearly."""
    for size, dtype in [(1, "bfloat16"), (3, "float32"), (2.0**-128, "float32")]:
        x = (weights((24, 70)) * np.exp2(np.linspace(-20, 3, 24))[:, None] * size).astype(dtype)
        x[:20, 0] = np.abs(x).max() * np.exp2(np.arange(-20, 0))
        q = quantize(x, scheme, scale_rule="ceil")
        amax = of_each_block(np.max, np.abs(x).astype(float), scheme)
        top = scheme.element.max * float(1 if q.global_scale is None else q.global_scale)
        below = np.vectorize(scheme.scale.next_down)(q.scales)
        assert (top * q.scales.astype(float) >= amax).all()
        assert ((top * below < amax) | (amax == 0)).all()
        if scheme.global_scale:
            below = float(np.nextafter(q.global_scale, np.float32(0)))
            assert below * scheme.element.max * scheme.scale.max < amax.max()


@pytest.mark.parametrize("rule", [None, "ceil"])
@pytest.mark.parametrize("path", [lowbit._native.choices()[0], "portable"])
def test_weights_share_the_global_scale_of_their_concatenation(
    eager_framework, use_isa, path, rule
):
    use_isa(path)
    x = weights((6, 48)) * np.float32([1, 1, 90, 90, 0.1, 0.1])[:, None]
    x[0, 0] = np.inf
    pieces = [eager_framework.array(piece) for piece in np.split(x, 3)]
    shared = lowbit.QTensor.concatenate(quantize_sharing(pieces, "nvfp4", scale_rule=rule))
    for got, expected in zip(parts_of(shared), parts_of(quantize(x, "nvfp4", scale_rule=rule))):
        assert_same(eager_framework.numpy(got), expected)


def test_each_sharing_weight_has_its_own_key():
    x, options = weights((4, 32)), {"rounding": "stochastic"}
    for scheme in ("nvfp4", "fp8"):
        for q, key in zip(quantize_sharing([x, x], scheme, keys=[1, 2], **options), [1, 2]):
            assert_same(q.codes, quantize(x, scheme, key=key, **options).codes)
    with pytest.raises(ValueError, match="one key for each of 2"):
        quantize_sharing([x, x], "nvfp4", keys=[1])


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4", "mxfp4", Scheme("e2m1", None, "e8m0")], ids=str)
def test_a_piece_with_the_peak_of_the_whole_gets_its_bytes(isa, scheme):
    x = weights((8, 64), "bfloat16")
    x[7, 3] = -40
    peak = peak_of(x, scheme)
    assert peak.view(np.float32) == 40
    got, expected = quantize_with_peak(x[:2], scheme, peak), quantize(x, scheme)[:2]
    for each in zip(parts_of(got), parts_of(expected)):
        assert_same(*each)
