"""`linear` on a packed weight against float64, on every instruction set."""

import itertools
import tracemalloc

import numpy as np
import pytest

import lowbit
from lowbit.layers._api import packed_product
from tests.layers.common import (
    NAMED,
    OTHERS,
    TOLERANCE,
    error,
    expected,
    like,
    normal,
    packed,
    parts,
)

each_way = pytest.mark.parametrize("transposed", [False, True])


@each_way
@pytest.mark.parametrize("scheme", NAMED + OTHERS, ids=str)
def test_every_scheme_at_ragged_shapes(scheme, transposed, isa, combinations):
    shapes = [(64, 64), (131, 257), (50, 47), (67, 33), (49, 2100), (300, 96)]
    counts = [3] if isa == "portable" else [1, 2, 3, 7, 9, 13, 70]  # Only kernels have tiles.
    count = 3 if isa == "portable" else 12
    cases = combinations(shapes, counts, TOLERANCE, [False, True], count=count)
    weights = {shape: packed(scheme, *shape) for shape in {case[0] for case in cases}}
    for shape, tokens, dtype, has_bias in cases:
        q, (outputs, inputs) = weights[shape], shape[::-1] if transposed else shape
        x, bias = normal(tokens, inputs, dtype=dtype), None
        if has_bias:
            bias = normal(outputs, dtype=dtype, seed=2)
        first, again = (packed_product(x, q, bias, transposed) for _ in range(2))
        assert first.dtype == x.dtype
        assert first.tobytes() == again.tobytes()
        assert error(first, expected(x, q, bias, transposed)) < TOLERANCE[dtype], (shape, tokens)


@each_way
@pytest.mark.parametrize("scheme", NAMED)
@pytest.mark.filterwarnings("ignore:the blocks of")
def test_the_identity_gives_the_dequantized_weight_at_every_length(scheme, transposed, isa, sample):
    lengths = range(1, 100)  # Only kernels treat the end of a row apart.
    for length in sample(lengths, 2, whole=20) if isa == "portable" else sample(lengths, 12):
        q = packed(scheme, 5, length)
        identity = np.eye(5 if transposed else length, dtype=np.float32)
        pieces = [identity[at : at + 16] for at in range(0, len(identity), 16)]
        y = np.concatenate([packed_product(x, q, None, transposed) for x in pieces])
        assert np.array_equal(y if transposed else y.T, q.dequantize("float32")), length


@each_way
@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp6", "mxfp4", "nvfp4"])
def test_every_code_under_every_scale(scheme, transposed, isa):
    scheme = lowbit.as_scheme(scheme)
    count, side = 2**scheme.element.bits, scheme.block[1]
    codes = np.resize(np.arange(count, dtype=np.uint8), (max(count // side, 1), side))
    global_scale = np.array(0.3, np.float32) if scheme.global_scale else None
    x = np.eye(side, dtype=np.float32)
    for scale in range(0, 256, 51 if isa == "portable" else 1):
        scales = np.full((len(codes), 1), scale, np.uint8)
        q = lowbit.QTensor(
            lowbit.pack(codes, scheme.element), scales, scheme, global_scale=global_scale
        )
        for row in q:  # Each on its own, or one NaN would send all of them the slow way.
            row = lowbit.QTensor.stack([row]) if global_scale is None else q
            given = x[:1, :1] if transposed else x
            want = expected(given, row, None, transposed)
            assert np.array_equal(
                packed_product(given, row, None, transposed), want, equal_nan=True
            )


@each_way
@pytest.mark.parametrize("scheme", NAMED)
@pytest.mark.parametrize("size", [2.0**-140, 2.0**-120, 2.0**-60, 2.0**60, 2.0**124])
def test_extreme_scales(scheme, size, transposed, isa):
    q = lowbit.quantize((normal(40, 40).astype(np.float64) * size).astype(np.float32), scheme)
    x = normal(3, 40) * np.float32(min(1 / size, 2.0**100))
    want = expected(x, q, None, transposed)
    got = packed_product(x, q, None, transposed)
    assert error(got, want) < 1e-6 if want.any() else not got.any()


@each_way
@pytest.mark.parametrize("scheme", NAMED[1:])
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_nan_reaches_only_the_outputs_that_it_feeds(scheme, tokens, transposed, isa):
    weight, x = normal(140, 140), normal(tokens, 140)
    weight[139, 3] = np.inf
    spoilt = [lowbit.quantize(weight, scheme)]
    if "fp8" in scheme:
        for code in (0x7F, 0xFF):
            spoilt.append(packed(scheme, 140, 140))
            spoilt[-1].codes[7, 130] = code
    for q in spoilt:
        got, want = packed_product(x, q, None, transposed), expected(x, q, None, transposed)
        assert np.array_equal(np.isnan(got), np.isnan(want))
        assert np.isnan(got).any()
        assert np.allclose(got, want, atol=1e-3, equal_nan=True)


def test_inf_in_x_stays_in_its_token(isa):
    x, q = normal(3, 40), packed("mxfp8", 9, 40)
    x[1, 39] = np.inf
    assert np.allclose(lowbit.linear(x, q), expected(x, q), atol=1e-3, equal_nan=True)


@each_way
def test_long_sums_stay_accurate(transposed, isa):
    q = packed("fp8_row", *((40000, 16) if transposed else (16, 40000)))
    x = normal(2, 40000)
    assert error(packed_product(x, q, None, transposed), expected(x, q, None, transposed)) < 1e-6


@each_way
@pytest.mark.parametrize(
    "scheme", ["fp8", "fp8_block", "mxfp6", "nvfp4", OTHERS[4], OTHERS[5]], ids=str
)
def test_a_weight_of_several_panels(scheme, transposed, eager_framework, sample):
    q, bias = packed(scheme, 530, 530), normal(530, seed=2)

    def product(x, bias, *arrays):
        return packed_product(x, like(q, *arrays), bias, transposed)

    for tokens, dtype in sample([(3, "float32"), (70, "float32"), (70, "bfloat16")], 1):
        x = normal(tokens, 530, dtype=dtype)
        y = eager_framework.run(product, x, bias, *parts(q))
        assert error(y, expected(x, q, bias, transposed)) < TOLERANCE[dtype]


def test_every_framework(framework):
    weights = [packed(scheme, 37, 70) for scheme in NAMED]
    x, bias = normal(2, 3, 70, dtype="bfloat16"), normal(37, dtype="bfloat16")
    arrays = [parts(q) for q in weights]

    def products(x, bias, *flat):
        flat = iter(flat)
        given = [like(q, *[next(flat) for _ in own]) for q, own in zip(weights, arrays)]
        return tuple([lowbit.linear(x, q, bias) for q in given])

    for q, y in zip(weights, framework.run(products, x, bias, *itertools.chain(*arrays))):
        assert y.dtype == x.dtype
        assert error(y, expected(x, q, bias)) < 4e-3


@each_way
@pytest.mark.parametrize(
    ("lead", "outputs", "inputs"),
    [((0,), 4, 32), ((2, 0), 4, 32), ((2,), 0, 32), ((2,), 4, 0), ((), 4, 32)],
)
def test_empty_shapes_and_a_vector(lead, outputs, inputs, transposed, eager_framework):
    q = packed("nvfp4", *((inputs, outputs) if transposed else (outputs, inputs)))
    x, bias = normal(*lead, inputs), normal(outputs)

    def product(x, bias, *arrays):
        return packed_product(x, like(q, *arrays), bias, transposed)

    y, want = eager_framework.run(product, x, bias, *parts(q)), expected(x, q, bias, transposed)
    assert y.shape == want.shape
    assert np.allclose(y, want, atol=1e-4)


def test_strided_arrays(isa):
    q = packed("mxfp4", 40, 128)[::2, 32:96]
    x, bias = normal(128, 6).T[::-2, ::2], normal(40)[::2]
    for _ in range(2):
        assert error(lowbit.linear(x, q, bias), expected(x, q, bias)) < 1e-6


@pytest.mark.parametrize("scheme", ["mxfp4", OTHERS[5]], ids=str)
@pytest.mark.parametrize("tokens", [1, 100])
def test_the_weight_is_never_whole(scheme, tokens):
    q, x = packed(scheme, 2048, 2048), normal(tokens, 2048)
    tracemalloc.start()
    try:
        lowbit.linear(x, q)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2048 * 2048 * 2


def test_a_write_to_the_parts_is_seen():
    q, other, x = packed("nvfp4", 8, 64), packed("nvfp4", 8, 64, seed=5), normal(1, 64)
    lowbit.linear(x, q)
    for mine, theirs in zip(parts(q), parts(other)):
        mine[...] = theirs
    assert error(lowbit.linear(x, q), expected(x, other)) < 1e-6


def test_a_plain_weight(framework):
    x, weight, bias = normal(2, 3, 8), normal(5, 8, seed=1), normal(5, seed=2)
    assert np.allclose(
        framework.run(lowbit.linear, x, weight, bias), x @ weight.T + bias, atol=1e-5
    )


@pytest.mark.parametrize(
    ("x", "bias", "kind", "message"),
    [
        (normal(2, 31), None, ValueError, r"x must have a last axis of 32 .*\(4, 32\).*\(2, 31\)"),
        (normal(1)[0], None, ValueError, "x must have a last axis"),
        (normal(2, 32).astype(np.int32), None, TypeError, "x must be bfloat16.*got int32"),
        (normal(2, 32), normal(5), ValueError, r"bias must have shape \(4,\).*got \(5,\)"),
        (normal(2, 32), normal(1, 4), ValueError, "bias must have shape"),
        (normal(2, 32), np.ones(4, np.int8), TypeError, "bias must be bfloat16.*got int8"),
        (normal(2, 32), [0.0] * 4, TypeError, "bias must be of numpy, as x is, got list"),
        ([0.0] * 32, None, TypeError, "x must be an array"),
    ],
)
def test_bad_input(x, bias, kind, message):
    q = packed("mxfp4", 4, 32)
    lowbit.linear(normal(2, 32), q)  # So that the short way is tried too.
    with pytest.raises(kind, match=message):
        lowbit.linear(x, q, bias)


def test_a_bad_weight():
    with pytest.raises(ValueError, match=r"two axes, \[out, in\], got shape \(2, 4, 32\)"):
        lowbit.linear(normal(32), packed("mxfp4", 2, 4, 32))
    with pytest.raises(TypeError, match="weight must be a QTensor or a numpy array"):
        lowbit.linear(normal(2), [[1.0, 2.0]])
