"""What each scale rule promises, checked in float64, and scales that several arrays share."""

import importlib

import numpy as np
import pytest

import lowbit
from lowbit import Scheme, _native, quantize
from lowbit.quantization._api import peak_of, quantize_sharing, quantize_with_peak
from lowbit.quantization._search import search_for
from tests.frameworks import FRAMEWORKS
from tests.quantization.reference import (
    ILL_SUITED,
    SCHEMES,
    blocks,
    hard_rows,
    parts_of,
    stored_scales,
    weights,
)
from tests.rounding.reference import FLOATS, assert_same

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


def squared_errors(x, scheme, rule):
    values = quantize(x, scheme, scale_rule=rule).dequantize("float64")
    return (values - x.astype(float)) ** 2


@pytest.mark.parametrize(
    ("scheme", "rule", "least", "most"),
    [
        ("mxfp4", "floor", 0.0131, 0.0133),
        ("mxfp4", "ceil", 0.0132, 0.0134),
        ("mxfp4", "mse", 0.012, 0.0125),
        ("nvfp4", None, 0.009, 0.0091),
        ("nvfp4", "mse", 0.006, 0.0067),
    ],
)
def test_the_error_on_normal_values(scheme, rule, least, most):
    assert least < squared_errors(weights((1024, 1024)), scheme, rule).mean() < most


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_mse_takes_the_best_of_its_candidates(scheme):
    x = weights((20, 70)) * weights((20, 70), seed=1)
    fmt, q = scheme.scale, quantize(x, scheme, scale_rule="mse")
    errors = of_each_block(np.sum, squared_errors(x, scheme, "mse"), scheme)
    slack = 1e-12 * of_each_block(np.sum, x**2, scheme) + 1e-3 * errors
    default = quantize(x, scheme)
    factor = 1 if default.global_scale is None else 2 * float(default.global_scale)
    assert q.global_scale in (None, factor)
    amax = of_each_block(np.max, np.abs(x), scheme)
    stored = stored_scales(amax, scheme, None, q.global_scale)
    codes = stored.view(np.int32) if fmt.bits == 32 else stored.astype(int)
    least, value_of = np.inf, np.vectorize(lambda code: fmt._value(int(code)))
    for offset in search_for(scheme).offsets:
        scales = value_of(np.clip(codes + offset, 1, fmt._max_code)) * factor
        each = np.empty(x.shape)
        for at, block in blocks(scheme, x.shape)[1]:
            each[block] = scales[at]
        values = lowbit.round_to(x / each, scheme.element, saturate=True) * each
        least = np.minimum(least, of_each_block(np.sum, (values - x) ** 2, scheme))
    assert (np.abs(errors - least) <= slack).all()
    for rule in [None, "ceil"] if fmt.bits == 8 and not scheme.global_scale else [None]:
        assert errors.sum() <= squared_errors(x, scheme, rule).sum() + slack.sum()


def test_a_worked_example_of_mse(isa):
    q = quantize(np.float32([6, 5, 5, 5]), Scheme("e2m1", 4, "e4m3"), scale_rule="mse")
    assert (q.scales.tolist(), q.dequantize().tolist()) == ([1.625], [6.5, 4.875, 4.875, 4.875])


def test_mse_keeps_what_the_default_holds_exactly(isa):
    for scheme in ("mxfp4", "mxfp8", "nvfp4"):
        x = np.float32([[0, 0, 0], [5.25, 3.5, -1.75]] if scheme == "nvfp4" else [[0, 0], [6, -1]])
        np.testing.assert_array_equal(lowbit.fake_quantize(x, scheme, scale_rule="mse"), x)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_mse_gives_the_portable_bytes_on_hard_values(use_isa, scheme, sample):
    cases = [hard_rows(dtype) for dtype in sample(FLOATS, 2)]
    for x in [*cases, *[cases[0][row : row + 2] for row in (0, 20, 38, 42)], weights((3, 50_000))]:
        results = []
        for path in _native.choices():
            use_isa(path)
            results.append([a.tobytes() for a in parts_of(quantize(x, scheme, scale_rule="mse"))])
        assert results.count(results[-1]) == len(results), f"{x.dtype} {x.shape}"


@pytest.mark.parametrize("path", [_native.choices()[0], "portable"])
@pytest.mark.parametrize("name", ["torch", "jax"])
def test_mse_gives_the_same_bytes_in_every_framework_and_under_vmap(name, path, use_isa, sample):
    """Values of few bits make candidates tie but for the roundings, which must then be the same."""
    vmap, framework = importlib.import_module(name).vmap, FRAMEWORKS[name]
    x = np.stack([hard_rows("float32", 40)[20:], np.round(weights((52, 40)) * 2) * 0.7])
    schemes = ["fp8", "nvfp4", *sample(SCHEMES, 4)]
    if name == "jax":  # XLA takes seconds to compile each portable search.
        schemes = sample(SCHEMES, 2, whole=7 if path == "portable" else None)
    for scheme in schemes:

        def parts(x, scheme=scheme):
            return parts_of(quantize(x, scheme, scale_rule="mse"))

        use_isa(_native.choices()[0])
        expected = [np.stack(same) for same in zip(*map(parts, x))]
        use_isa(path)
        for each in zip(framework.run(vmap(parts), x), expected):
            assert_same(*each, note=str(scheme))


def test_a_single_scale_is_not_searched_for_in_pieces():
    x = weights((4, 8))
    with pytest.raises(ValueError, match="in one piece"):
        quantize_with_peak(x, "fp8", peak_of(x, "fp8"), scale_rule="mse")


@pytest.mark.parametrize("rule", [None, "ceil", "mse"])
@pytest.mark.parametrize("path", [_native.choices()[0], "portable"])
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
