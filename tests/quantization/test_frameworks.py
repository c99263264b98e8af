"""The same bytes in every framework, eager and traced, in the core and on the portable path."""

import itertools

import numpy as np
import pytest

import lowbit
from lowbit import _native
from tests.frameworks import FRAMEWORKS
from tests.quantization import reference
from tests.quantization.reference import (
    ILL_SUITED,
    NAMED,
    OWN,
    SCHEMES,
    hard_rows,
    narrow,
    parts_of,
    weights,
)
from tests.rounding.reference import FLOATS, MODES, assert_same

pytestmark = ILL_SUITED


def check(framework, x, cases):
    """All the (scheme, mode) cases in one program."""

    def everything(x):
        results = []
        for scheme, mode in cases:
            q = lowbit.quantize(x, scheme, rounding=mode, key=2**63 + 5)
            assert q.shape == tuple(x.shape)
            there_and_back = lowbit.fake_quantize(x, scheme, rounding=mode, key=2**63 + 5)
            results += [*parts_of(q), q.dequantize("float32"), there_and_back]
        return tuple(results)

    results = iter(framework.run(everything, x))
    for scheme, mode in cases:
        parts, values = reference.quantize(x, scheme, mode, 2**63 + 5)
        for expected in (*parts, narrow(values, np.float32), narrow(values, x.dtype)):
            assert_same(next(results), expected, note=f"{scheme} {mode} {x.dtype} {x.shape}")


@pytest.mark.parametrize("dtype", FLOATS)
def test_in_the_core(framework, dtype, sample):
    cases = sample(itertools.product(OWN, ["nearest", "stochastic", "up"]), 3)
    cases += zip(NAMED, itertools.cycle(MODES[::-1]))
    is_compiled = framework.traced or framework.name == "jax"
    check(framework, hard_rows(dtype), sample(cases, 3, whole=16) if is_compiled else cases)


@pytest.mark.parametrize("name", ["torch", "jax-jitted"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_on_the_portable_path(name, dtype, use_isa, sample):
    use_isa("portable")
    cases = list(itertools.product(SCHEMES, ["nearest", "stochastic"]))
    for case in (
        sample(cases, 20) if name == "torch" else sample(cases[FLOATS.index(dtype) :: 5], 1)
    ):
        check(FRAMEWORKS[name], hard_rows(dtype), [case])


@pytest.mark.parametrize("path", [_native.choices()[0], "portable"])
def test_shapes(eager_framework, path, use_isa, sample):
    use_isa(path)
    check(eager_framework, weights(()), [("fp8", "stochastic")])
    shapes = [(0,), (0, 3), (3, 0), (1,), (33,), (2, 3, 17)]
    cases = list(itertools.product(shapes, NAMED))
    for shape, scheme in sample(cases[::3], 2, whole=7) if eager_framework.name == "jax" else cases:
        check(eager_framework, weights(shape), [(scheme, "stochastic")])


@pytest.mark.parametrize("scheme", ["fp8", "fp8_block", "nvfp4"])
def test_strides_do_not_matter(framework, scheme):
    def of_views(x):
        views = (x.T, x[::2, 3:], x[5])
        return tuple(lowbit.fake_quantize(v, scheme, rounding="stochastic", key=1) for v in views)

    x = weights((40, 150))
    for got, view in zip(framework.run(of_views, x), (x.T, x[::2, 3:], x[5])):
        assert_same(got, narrow(reference.quantize(view, scheme, "stochastic", 1)[1], x.dtype))


def test_a_qtensor_goes_into_and_out_of_a_traced_function(framework):
    x = framework.array(weights((6, 37), "bfloat16"))
    for scheme in ["mxfp6", "nvfp4", OWN[4]]:
        q = framework.prepare(lambda x, s=scheme: lowbit.quantize(x, s))(x)
        assert isinstance(q, lowbit.QTensor)
        assert (q.shape, q.scheme, q.dtype) == ((6, 37), lowbit.as_scheme(scheme), x.dtype)
        values, scales = framework.prepare(lambda q: (q.dequantize(q.dtype), q.scales))(q)
        assert_same(framework.numpy(values), framework.numpy(lowbit.fake_quantize(x, scheme)))
        assert_same(framework.numpy(scales), framework.numpy(q.scales))


def test_blocks_run_along_the_axis(framework):
    cases, options = (
        [("mxfp4", 0), ("nvfp4", -2), (OWN[4], 0)],
        {"rounding": "stochastic", "key": 1},
    )

    def along_each(x):
        return tuple(lowbit.fake_quantize(x, scheme, axis, **options) for scheme, axis in cases)

    x = weights((40, 19, 6))
    for got, (scheme, axis) in zip(framework.run(along_each, x), cases):
        _, values = reference.quantize(np.moveaxis(x, axis, -1), scheme, "stochastic", 1)
        assert_same(got, np.moveaxis(values, -1, axis))
