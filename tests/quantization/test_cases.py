"""Faults that people have met in other tools, with the right values."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import lowbit
from lowbit import Scheme, fake_quantize, quantize
from tests.quantization.reference import ILL_SUITED, NAMED, SCHEMES, weights

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_zeros_come_back_with_a_finite_scale(scheme):
    x = weights((260, 160))
    x[128:256], x[0, :128] = 0, 0
    for each in (x, np.zeros_like(x)):
        q = quantize(each, scheme)
        assert ((q.scales > 0) & np.isfinite(q.scales)).all()
        assert not q.dequantize()[each == 0].any()


@pytest.mark.parametrize("scheme", NAMED)
def test_tiny_and_huge_values_stay_finite(scheme):
    for size in (1e-38, 3e38):
        values = fake_quantize(np.float32([size, 0]), scheme)
        np.testing.assert_allclose(values, [size, 0], rtol=0.2)
    assert np.isfinite(fake_quantize(np.float32([1e-45, 0]), scheme)).all()


@pytest.mark.parametrize("trouble", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(
    ("scheme", "block"),
    [
        ("fp8", np.s_[:]),
        ("fp8_row", np.s_[130]),
        ("fp8_block", np.s_[128:, :128]),
        ("mxfp8", np.s_[130, 32:64]),
        ("mxfp6", np.s_[130, 32:64]),
        ("mxfp4", np.s_[130, 32:64]),
        ("nvfp4", np.s_[130, 32:48]),
    ],
)
def test_what_is_not_finite_spoils_its_own_block_only(scheme, block, trouble):
    x = weights((140, 200))
    expected = fake_quantize(x, scheme)
    expected[block], x[130, 40] = np.nan, trouble
    np.testing.assert_array_equal(fake_quantize(x, scheme), expected)


def test_a_scale_too_large_for_its_format_is_visible():
    for scale in ("e4m3", "fp16"):
        with pytest.warns(UserWarning, match="too large .* global_scale=True"):
            values = fake_quantize(np.float32([1e9, 1, 6, 3]), Scheme("e2m1", 2, scale))
        np.testing.assert_array_equal(values, [np.nan, np.nan, 6, 3])


@ILL_SUITED
@pytest.mark.parametrize("rule", [None, "ceil"])
@pytest.mark.parametrize("scale", ["e4m3fnuz", "e5m2fnuz"])
def test_a_fnuz_scale_that_overflows_gives_codes_of_zero(scale, rule):
    q = quantize(np.float32([1e9, -1e8, 6, 3]), Scheme("e2m1", 2, scale), scale_rule=rule)
    assert (q.stored_scales.tolist(), q.codes.tolist()) == ([0x80, 0x40], [0, 0x57])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("scheme", NAMED)
def test_finite_values_come_back_finite(scheme, dtype):
    top = float(ml_dtypes.finfo(dtype).max)
    x = np.repeat([[top], [-top], [top / 65504 * 58000]], 40, axis=1).astype(dtype)
    for rule, mode in [(None, "nearest"), ("ceil", "nearest"), ("ceil", "up")]:
        values = fake_quantize(x, scheme, rounding=mode, scale_rule=rule)
        np.testing.assert_allclose(values.astype(float), x.astype(float), rtol=0.34)


def test_clamping_changes_no_code_and_hides_no_inf():
    q = quantize(np.float16([58000, -65504]), "mxfp4", scale_rule="ceil")
    assert q.dequantize().tolist() == [65504, -65504]
    assert q.dequantize("float32").tolist() == [65536, -65536]
    codes = np.uint8([[0x7C, 0xFC, 0x7B, 0xFB], [0x3C, 0xBC, 0, 0x7B]])
    q = lowbit.QTensor(codes, np.float32([[2], [np.inf]]), Scheme("e5m2", 4))
    expected = [[np.inf, -np.inf, 65504, -65504], [np.inf, -np.inf, np.nan, np.inf]]
    np.testing.assert_array_equal(q.dequantize("float16"), expected)


def test_ragged_blocks_have_their_own_scales():
    x = np.ones((576, 7168), np.float16)
    x[512:] = 448
    q = quantize(x, "fp8_block")
    assert q.scales.shape == (5, 56)
    np.testing.assert_array_equal(q.scales[3:, 7], np.float32([1 / 448, 1]))
    np.testing.assert_array_equal(q.dequantize(), x)


@pytest.mark.parametrize(
    ("amax", "rule", "byte", "value"),
    [
        (500, None, 127, 448),
        (500, "floor", 127, 448),
        (500, "ceil", 128, 512),
        (448, "ceil", 127, 448),
        (255.99998, "floor", 126, 224),  # Its log2 is 8 in float32.
    ],
)
def test_mx_scale_rules(amax, rule, byte, value):
    q = quantize(np.full(32, amax, np.float32), "mxfp8", scale_rule=rule)
    assert (q.stored_scales.tolist(), q.dequantize()[0]) == ([byte], value)
    assert (q.scales.tolist(), q.global_scale) == ([2.0 ** (byte - 127)], None)


def test_nvfp4_has_two_levels():
    x = np.zeros(32, np.float32)
    x[[0, 1, 16, 17]] = 5376, -900, 13, 3.4
    q = quantize(x, "nvfp4")
    assert (q.global_scale, q.scales.tolist()) == (2, [448, 1.125])
    assert q.dequantize()[[0, 1, 16, 17]].tolist() == [5376, -896, 13.5, 3.375]


@pytest.mark.parametrize(
    ("scheme", "bits"),
    list(zip(NAMED, [8 + 2**-11, 8.125, 8 + 2**-9, 8.25, 6.25, 4.25, 4.5 + 2**-11])),
)
def test_codes_are_packed_and_nbytes_is_true(scheme, bits):
    q = quantize(weights((256, 256)), scheme)
    arrays = [array for name, array in q.state_dict().items() if name != "header"]
    assert q.nbytes == sum(array.nbytes for array in arrays) == bits * 2**16 / 8


def test_codes_are_those_of_pack_and_encode():
    x = weights((5, 37))
    for name in ("mxfp4", "mxfp6"):
        q, fmt = quantize(x, name), lowbit.as_scheme(name).element
        scaled = x / np.repeat(q.scales, 32, axis=-1)[:, :37]
        np.testing.assert_array_equal(q.codes, lowbit.pack(lowbit.encode(scaled, fmt), fmt))


@pytest.mark.parametrize(
    ("scheme", "rule"), [("fp8_row", None), ("mxfp4", "ceil"), ("nvfp4", "ceil")]
)
def test_stochastic_rounding_is_unbiased(scheme, rule):
    row = weights((32,))
    x = np.tile(row, (20_000, 1))
    values = fake_quantize(x, scheme, rounding="stochastic", key=0, scale_rule=rule).astype(float)
    assert (np.abs(values.mean(0) - row) <= 4 * values.std(0) / 20_000**0.5 + 1e-6).all()


@pytest.mark.parametrize("scheme", NAMED)
def test_the_core_makes_no_copy(isa, scheme):
    if isa == "portable":
        pytest.skip("the portable path has int32 temporaries")
    x = weights((512, 512), "bfloat16")
    tracemalloc.start()
    try:
        q = quantize(x, scheme)
        assert tracemalloc.get_traced_memory()[1] < q.nbytes + x.nbytes // 8
    finally:
        tracemalloc.stop()
