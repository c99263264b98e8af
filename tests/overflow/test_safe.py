"""The `safe_` reductions against exact fractions, and `flush_subnormals` on every code."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowbit import flush_subnormals, safe_norm, safe_sum, safe_var
from lowbit.formats import _BY_DTYPE
from tests import versions
from tests.frameworks import dtype_of

MAX = float(np.finfo(np.float32).max)


def test_float16_sums_and_squares(framework):
    if framework.traced and framework.name == "torch":
        versions.require("torch", (2, 13))
    x = np.random.default_rng(0).normal(25, 1, 10_000).astype(np.float16)
    total, variance, norm = framework.run(
        lambda x: tuple(f(x)[None] for f in (safe_sum, safe_var, safe_norm)), x
    )
    wide = x.astype(np.float64)
    assert total.dtype == variance.dtype == norm.dtype == np.float32
    assert total == pytest.approx(wide.sum(), rel=1e-6)
    assert variance == pytest.approx(wide.var(ddof=1), rel=1e-5)
    assert norm == pytest.approx(np.linalg.norm(wide), rel=1e-6)


@pytest.mark.parametrize(
    ("function", "values", "right"),
    [
        (safe_sum, [MAX, MAX, -MAX, -MAX / 2], MAX / 2),
        (safe_sum, [MAX, MAX], math.inf),
        (safe_sum, [1, -math.inf], -math.inf),
        (safe_sum, [], 0),
        (safe_var, [MAX] * 3, 0),
        (safe_var, [2e19, -2e19, 0, 0, 0], 2e38),
        (safe_var, [1e8, 1e8 + 8, 1e8 + 16], 64),
        (safe_var, [1], math.nan),
        (safe_var, [1, math.nan], math.nan),
        (safe_norm, [3e-30, 4e-30], 5e-30),
        (safe_norm, [1.8e38, 2.4e38], 3e38),
        (safe_norm, [1, math.inf], math.inf),
        (safe_norm, [0, 0], 0),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_ends_of_the_range(eager_framework, function, values, right):
    x = eager_framework.array(np.float32(values))
    for each in (function, eager_framework.name == "jax" and jax.jit(function)):
        if each:
            assert float(each(x)) == pytest.approx(right, rel=1e-6, abs=0, nan_ok=True)


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=2))
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_finite_whenever_the_true_result_fits(values):
    exact, x = [Fraction(value) for value in values], np.float32(values)
    mean = sum(exact) / len(exact)
    variance = sum((value - mean) ** 2 for value in exact) / (len(exact) - 1)
    norm = math.sqrt(float(sum(value * value for value in exact)))
    for function, right, size in (
        (safe_sum, sum(exact), sum(map(abs, exact))),
        (safe_var, variance, variance),
        (safe_norm, norm, norm),
    ):
        if abs(right) + size * 1e-5 < MAX:
            assert float(function(x)) == pytest.approx(float(right), abs=size * 1e-5 + 2e-45)


def test_axes(eager_framework, sample):
    for axis in sample([None, 0, -1, (0, 2), ()], 1 if eager_framework.name == "jax" else 5):
        check_axis(eager_framework, axis)


def check_axis(eager_framework, axis):
    x = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)
    given = eager_framework.array(x)
    np.testing.assert_allclose(safe_sum(given, axis), x.sum(axis), atol=1e-5, strict=True)
    np.testing.assert_allclose(safe_var(given, axis, 0), x.var(axis), rtol=1e-5, strict=True)
    norm = np.sqrt((x * x).sum(axis, keepdims=True))
    np.testing.assert_allclose(safe_norm(given, axis, keepdims=True), norm, rtol=1e-6, strict=True)


def test_fp8_integers_and_float64(eager_framework):
    for dtype in ("float8_e4m3fn", "int8"):
        assert safe_sum(eager_framework.array(np.full(100, 112, dtype_of(dtype)))) == 11200
    assert eager_framework.run(lambda x: safe_norm(x)[None], np.array([3e300, 4e300])) == 5e300


@pytest.mark.parametrize(
    ("function", "values", "right"),
    [
        (safe_sum, [1e38, 1], [1, 1]),
        (safe_norm, [3e30, 4e30], [0.6, 0.8]),
        (safe_norm, [0.0, 0.0], [0, 0]),
        (safe_var, [1.0, 2.0, 6.0], [-2, -1, 3]),
        (lambda x: flush_subnormals(x).sum(), [1e-39, 1], [0, 1]),
    ],
)
def test_gradients(function, values, right):
    assert jax.grad(function)(jnp.array(values)).tolist() == pytest.approx(right, abs=1e-6)
    assert torch.func.grad(function)(torch.tensor(values)).tolist() == pytest.approx(
        right, abs=1e-6
    )


@pytest.mark.parametrize(
    ("function", "oracle", "values", "factor"),
    [
        (safe_var, torch.var, [1e20, 1.001e20, 1.003e20], 1),
        (safe_var, torch.var, [1e-25, 2e-25], 1),
        (safe_norm, torch.linalg.norm, [1e37, 2e37], 1024),
        (safe_norm, torch.linalg.norm, [1e-37, 2e-37], 1e-6),
    ],
)
def test_gradients_at_the_ends_of_the_range(function, oracle, values, factor):
    x = torch.tensor(values)
    right = torch.func.grad(lambda x: oracle(x) * factor)(x.double()).tolist()
    for grad, array in ((torch.func.grad, x), (jax.grad, jnp.array(values))):
        got = grad(lambda x: function(x) * factor)(array)
        assert got.tolist() == pytest.approx(right, rel=1e-3, abs=0)


@pytest.mark.parametrize("dtype", [name for name, fmt in _BY_DTYPE.items() if fmt.bits <= 16])
def test_flushing_every_code(dtype):
    kind, fmt = dtype_of(dtype), _BY_DTYPE[dtype]
    x = np.arange(2**fmt.bits).astype(f"uint{8 * kind.itemsize}").view(kind)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float64)
    right = x.copy()
    small = np.abs(wide) < fmt.min_normal
    right[small] = (wide[small] * 0).astype(kind)
    assert flush_subnormals(x).tobytes() == right.tobytes()


def test_flushing_in_each_framework(framework, sample):
    cases = [("float32", 1e-39), ("bfloat16", 1e-39), ("float16", 1e-6)]
    for dtype, tiny in sample(cases, 1 if framework.traced else 3):
        x, right = (np.array([t, -t, 1, math.inf], dtype_of(dtype)) for t in (tiny, 0.0))
        assert framework.run(flush_subnormals, x).tobytes() == right.tobytes()


def test_bad_arguments():
    with pytest.raises(TypeError, match="real float dtype"):
        flush_subnormals(np.arange(3))
    with pytest.raises(ValueError, match="axis must name axes"):
        safe_sum(np.ones(3), 1)
    with pytest.raises(ValueError, match="each axis once"):
        safe_norm(np.ones(3), (0, -1))
    with pytest.raises(TypeError, match="correction must be a number"):
        safe_var(np.ones(3), correction=None)
    with pytest.raises(TypeError, match="must be real"):
        safe_norm(np.ones(3, complex))


@pytest.mark.parametrize("function", [safe_sum, safe_var, safe_norm])
def test_bad_axes_and_flags(eager_framework, function):
    x, zero = (eager_framework.array(each) for each in (np.ones((2, 3), np.float32), np.int32(0)))
    for axis in (True, 1.0, "0", zero, [zero], [[0]], {0}):
        with pytest.raises(TypeError, match="axis must be an int or a tuple of ints"):
            function(x, axis)
    for axis in (2, -3, (0, 2**70), range(3)):
        with pytest.raises(ValueError, match="axis must name axes of x, which has 2"):
            function(x, axis)
    for keepdims in ("no", 2, x):
        with pytest.raises(TypeError, match="keepdims must be True or False"):
            function(x, keepdims=keepdims)
    assert function(x, range(2), keepdims=1).shape == (1, 1)


@pytest.mark.parametrize("function", [safe_sum, safe_var, safe_norm, flush_subnormals])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_arrays_that_cannot_be_read(function):
    x = torch.ones(2, 2)
    nested = [torch.nested.nested_tensor([x, x], layout=each) for each in (x.layout, torch.jagged)]
    for each in (x.to_sparse(), x.to_sparse_csr(), x.half().to_sparse_csc(), *nested):
        with pytest.raises(TypeError, match="x must be a dense array"):
            function(each)
    packed = [x.byte().view(each) for each in (torch.uint4, torch.float4_e2m1fn_x2, torch.bits8)]
    for each in (*packed, jax.random.key(0), np.array(["a"]), np.array([None])):
        with pytest.raises(TypeError, match=r"x must (have|hold) .*, got \w+"):
            function(each)
