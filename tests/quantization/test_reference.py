"""Every scheme, dtype and mode against the reference, on every path."""

import itertools

import numpy as np
import pytest

import lowbit
from lowbit import Format, Scheme, _native
from tests.quantization import reference
from tests.quantization.reference import ILL_SUITED, SCHEMES, hard_rows, narrow, parts_of, weights
from tests.rounding.reference import FLOATS, MODES, assert_same

pytestmark = ILL_SUITED


def check(x, scheme, mode="nearest", rule=None, results=()):
    note = f"{scheme} {x.dtype} {x.shape} {mode} {rule}"
    q = lowbit.quantize(x, scheme, rounding=mode, key=5, scale_rule=rule)
    parts, values = reference.quantize(x, scheme, mode, 5, rule)
    assert (q.shape, q.nbytes) == (x.shape, sum(part.nbytes for part in parts)), note
    for got, expected in list(zip(parts_of(q), parts))[::-1]:
        assert_same(got, expected, note=note)
    for dtype in (None, *results):
        got = q.dequantize(dtype)
        assert got.dtype.name == (dtype or x.dtype.name)
        assert_same(got, narrow(values, got.dtype), note=note)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_hard_values(isa, scheme, combinations):
    rules = ["floor", "ceil"] if scheme.scale == lowbit.E8M0 else [None, "ceil"]
    cases = [(dtype, "nearest", rules[0]) for dtype in FLOATS] + [("float32", "nearest", "ceil")]
    for dtype, mode, rule in cases + combinations(FLOATS, MODES, rules, count=2):
        x = hard_rows(dtype)
        check(x, scheme, mode, rule, FLOATS)
        if scheme.global_scale or scheme.block is None or scheme.block[0] != 1:
            for rows in (slice(1), slice(4), slice(20, 23), slice(38, 40), slice(41, 47)):
                check(x[rows], scheme, mode, rule)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_shapes(isa, scheme, sample):
    shapes = [
        (0,),
        (0, 3),
        (3, 0),
        (2, 0, 4),
        (1,),
        (33,),
        (5, 1),
        (2, 3, 17),
        (130, 64),
        (3, 8300),
    ]
    for shape, mode in sample(itertools.product(shapes, ["nearest", "stochastic"]), 5):
        check(weights(shape, "bfloat16"), scheme, mode)


def test_random_schemes_and_shapes_give_the_portable_bytes(use_isa, sample):
    elements = [
        "e4m3",
        "e5m2fnuz",
        "e2m1",
        "e2m3",
        "fp16",
        Format(2, 5),
        Format(2, 6),
        Format(6, 1),
        Format(2, 2, specials="fn"),
        Format(2, 1, specials="fnuz"),
    ]
    sides = [1, 2, 7, 8, 16, 17, 31, 32, 33, 128, 1000, 4097, 9000, None]
    scales = [("e8m0", False), ("fp32", False), ("bf16", False), ("e4m3", True)]
    for seed in sample(range(1500), 150):
        rng = np.random.default_rng(seed)

        def pick(*choices, rng=rng):
            return choices[rng.integers(len(choices))]

        scheme = Scheme(pick(*elements), (pick(1, 1, 3, 128, None), pick(*sides)), *pick(*scales))
        if rng.integers(8) == 0 and not scheme.global_scale:
            scheme = Scheme(scheme.element, None, scheme.scale)
        narrow_shape = (pick(1, 3), rng.integers(1, 400), rng.integers(1, pick(10, 70)))
        shape = pick(
            (2, 4, 48), (5, 257), (2, 4112), (2, 9001), (7, 2047), (40, 2600), *[narrow_shape] * 4
        )
        size = np.exp2(pick(0, 0, -120, -70, 100) + rng.integers(-12, 12, shape))
        with np.errstate(over="ignore"):
            x = (weights(shape, seed=seed) * size).astype(weights(0, pick(*FLOATS)).dtype)
        x.flat[rng.integers(x.size)] = pick(0, 0, np.nan, np.inf)
        mode, rule, results = pick("nearest", *MODES), pick(None, "ceil", "mse"), []
        first = rng.integers(x.ndim - 1)
        transposed = np.moveaxis(np.moveaxis(x, -1, first).copy(), first, -1)
        for path in _native.choices():
            use_isa(path)
            for view in (x, transposed):
                q = lowbit.quantize(view, scheme, rounding=mode, key=seed, scale_rule=rule)
                results.append([each.tobytes() for each in (*parts_of(q), q.dequantize())])
        assert results.count(results[-1]) == len(results), f"{scheme!r} {x.dtype} {rule} {seed}"


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_a_transposed_array_of_several_panels(use_isa, scheme, combinations):
    cases = combinations(_native.choices()[:-1], FLOATS, ["nearest", "stochastic"], count=3)
    for path, dtype, mode in cases:
        use_isa(path)
        x = weights((2, 1301, 141), dtype).swapaxes(1, 2)
        got, expected = (lowbit.quantize(a, scheme, rounding=mode, key=1) for a in (x, x.copy()))
        for each in zip(parts_of(got), parts_of(expected)):
            assert_same(*each, note=f"{path} {dtype} {mode}")


@pytest.mark.parametrize("block", [16, 32, 96, 256])
@pytest.mark.parametrize("scale", ["e8m0", "e4m3", "fp32"])
@np.errstate(all="ignore")
def test_every_code_under_every_scale(use_isa, scale, block, sample):
    """Each scale fills whole tiles of the core, so that the tame ones take its short cuts."""
    elements = ["e2m1", "e2m3", "e3m2", "e4m3", "e5m2", "e3m4", "e4m3fnuz", Format(2, 1)]
    stored = np.uint8([*range(0, 256, 13), 1, 64, 65, 66, 126, 127, 128, 238, 246, 252, 254, 255])
    factor = np.float32(0.37) if scale == "e4m3" and block < 96 else None
    scales = lowbit.decode(stored, "e8m0" if scale == "fp32" else scale)
    if scale == "fp32":
        scales = stored = scales * weights(scales.shape)
    stored = np.repeat(stored[:, None, None], 8448 // block, axis=2)
    for element, finite_only in sample(itertools.product(elements, [True, True, False]), 4):
        scheme = Scheme(element, block, scale, factor is not None)
        fmt = scheme.element
        codes = np.arange(2**fmt.bits).astype(np.uint8)
        codes = codes[np.isfinite(lowbit.decode(codes, fmt)) | (not finite_only)]
        codes = np.random.default_rng(0).choice(codes, (len(scales), 1, 8448))
        q = lowbit.QTensor(reference.pack(codes, fmt.bits), stored, scheme, global_scale=factor)
        values, by = lowbit.decode(codes, fmt), scales[:, None, None]
        products = values * by * (factor or np.float32(1))
        clamped = products.clip(-reference.LARGEST, reference.LARGEST)
        products = np.where(np.isfinite(values) & np.isfinite(by), clamped, products)
        for dtype in FLOATS[:3]:
            expected = narrow(products, dtype)
            for path in _native.choices()[:-1]:
                use_isa(path)
                assert_same(q.dequantize(dtype), expected, note=f"{scheme} {dtype} {path}")
