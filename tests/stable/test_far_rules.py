"""The shared rules for tails, long convolutions, elimination and matrix functions."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import mpmath
import numpy as np
import pytest
import torch

import lowbit
from lowbit import STensor, stabilize, stensor
from lowbit.stable._rules import factorisations, products
from tests.stable.values import assert_near, draw, exact, precision, slow_in_jax, two_to

DTYPES = ["float32", "float64"]


def each(function, *arrays):
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays))


def numbers(xp, dtype, values):
    """A value is a float, or a mantissa and an exponent."""
    data, scale = zip(*(x if isinstance(x, tuple) else (x, 0) for x in values))
    return STensor(xp.asarray(np.array(data, dtype)), xp.asarray(np.array(scale, np.int32)))


def erfcx(x):
    return mpmath.erfc(x) * mpmath.exp(x * x) if x < 1e20 else 1 / (x * mpmath.sqrt(mpmath.pi))


def log_ndtr(x):
    return mpmath.log(mpmath.ncdf(x)) if x < 0 else mpmath.log1p(-mpmath.ncdf(-x))


def scaled_i(order):
    def function(x):
        if abs(x) > 1e25:
            return mpmath.sign(x) ** order / mpmath.sqrt(2 * mpmath.pi * abs(x))
        return mpmath.besseli(order, x) * mpmath.exp(-abs(x))

    return function


TINY, HUGE = (0.7, -3000), (0.7, 3000)
TAILS = {
    "erfcx": (erfcx, [-900.5, -30.25, -3.5, 0, TINY, 0.3, 7.9, 8.1, 1e4, HUGE]),
    "ndtr": (mpmath.ncdf, [-3000, -40, -10, -1.5, 0, TINY, 2, 50]),
    "log_ndtr": (log_ndtr, [-1e6, -40, -1.5, 0, 2, 15, 50]),
    "i0": (lambda x: mpmath.besseli(0, x), [-5000.5, TINY, 0, 3, 100, 1000]),
    "i1": (lambda x: mpmath.besseli(1, x), [-5000.5, TINY, 0, 3, 100, 1000]),
    "i0e": (scaled_i(0), [-5000.5, TINY, 3, HUGE]),
    "i1e": (scaled_i(1), [(-0.7, 3000), TINY, 3, HUGE]),
    "modified_bessel_k0": (lambda x: mpmath.besselk(0, x), [TINY, 0.5, 3, 200, 5000.5]),
    "modified_bessel_k1": (lambda x: mpmath.besselk(1, x), [TINY, 0.5, 3, 200, 5000.5]),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", TAILS)
def test_tails_in_torch(name, dtype):
    reference, values = TAILS[name]
    # These two scale their argument, whose rounding the tail then multiplies by its square.
    factor = 1e7 if "ndtr" in name and dtype == "float64" else 40
    with precision(dtype):
        x = numbers(torch, dtype, values)
        found = getattr(torch.special, name)(x)
        assert_near(found, each(reference, exact(x)), factor * np.finfo(dtype).eps.item())


GAMMAS = [(2, 200), (2, 3000), (0.5, 900), (3, 2), (50, 1e-9), (500, 2), (300, 2000), (2000, 900)]
GAMMAS += [(3, TINY), (2.0**-10, TINY), (TINY, 2), (TINY, 1000), (1, 0), (40, 41)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("upper", [False, True])
@slow_in_jax
def test_incomplete_gamma_functions(xp, upper, dtype):
    def reference(a, x):
        if a < 1e-100:
            return a * mpmath.e1(x) if upper else 1
        return mpmath.gammainc(a, *((x,) if upper else (0, x)), regularized=True)

    special = torch.special if xp is torch else jax.scipy.special
    with precision(dtype):
        a, x = (numbers(xp, dtype, values) for values in zip(*GAMMAS))
        found = stabilize(special.gammaincc if upper else special.gammainc)(a, x)
        tolerance = 1e-8 if dtype == "float64" else 2e-7 if xp is torch else 2e-3
        assert_near(found, each(reference, exact(a), exact(x)), tolerance)


CONVOLUTIONS = [
    ((1, 1, 70), (1, 1, 60), {"padding": 59}),
    ((2, 4, 61), (6, 2, 23), {"stride": 2, "padding": 5, "groups": 2}),
    ((1, 2, 90), (3, 2, 20), {"stride": 3, "dilation": 2}),
    ((1, 1, 30, 31), (2, 1, 14, 17), {"padding": (3, 9)}),
]


@pytest.mark.parametrize(("shape", "kernel", "options"), CONVOLUTIONS)
def test_a_convolution_in_pieces_and_its_gradients(shape, kernel, options, monkeypatch):
    monkeypatch.setattr(products, "_ROOM", 0)
    monkeypatch.setattr(products, "_COPIES", 2)
    torch.manual_seed(0)
    convolve = torch.conv1d if len(shape) == 3 else torch.conv2d
    plain = [torch.randn(size, dtype=torch.float64).requires_grad_() for size in (shape, kernel)]
    far = [STensor(x.detach(), n).requires_grad_() for x, n in zip(plain, (900, -4000))]
    wanted, found = convolve(*plain, **options), convolve(*far, **options)
    seed = torch.randn_like(wanted)
    wanted.backward(seed)
    found.backward(seed)
    pairs = (found, wanted, 3100), (far[0].grad, plain[0].grad, 4000)
    for s, x, up in (*pairs, (far[1].grad, plain[1].grad, -900)):
        torch.testing.assert_close(STensor(s, up).to_array(), x)


def test_an_inf_in_a_long_convolution_spoils_only_its_own_sums(monkeypatch):
    monkeypatch.setattr(products, "_ROOM", 0)
    x, kernel = torch.ones(1, 1, 400), torch.ones(1, 1, 101)
    x[..., 200] = torch.inf
    assert torch.equal(torch.conv1d(stensor(x), kernel).to_array(), torch.conv1d(x, kernel))


@slow_in_jax
def test_a_long_convolution_never_holds_all_its_patches(xp, monkeypatch):
    length, sizes, patches = 4000, [], products.patches

    def measured(*arguments):
        found = patches(*arguments)
        sizes.append(np.prod(found.shape))
        return found

    def convolve(x):
        if xp is torch:
            return torch.conv1d(x[None], x.flip(0)[None, None], padding=length - 1)[0]
        return jnp.convolve(x, x)

    monkeypatch.setattr(products, "patches", measured)
    steps = np.arange(2 * length - 1)
    x = STensor(xp.ones(length), xp.asarray(-9 * steps[:length], dtype=xp.int32))
    found = STensor(stabilize(convolve)(x), xp.asarray(9 * steps, dtype=xp.int32)).to_array()
    np.testing.assert_array_equal(found, np.minimum(steps, steps[::-1]) + 1)
    assert max(sizes) <= 2**21


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_elimination_is_exact_only_where_it_must_be(dtype, monkeypatch):
    monkeypatch.delattr(factorisations, "_exact_lu")
    monkeypatch.delattr(factorisations, "_exact_solve")
    a = torch.randn(2, 70, 70, dtype=dtype, generator=torch.Generator().manual_seed(0))
    a, wide = a + 20 * torch.eye(70), torch.promote_types(dtype, torch.float64)
    s = STensor(a, 5000)
    torch.testing.assert_close(STensor(s.inverse(), 5000).to_array(), a.inverse())
    found = STensor(s.det(), -5000 * 70).to_array(wide)
    torch.testing.assert_close(found, a.to(wide).det(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("step", [2.0**-5, 2.0**-100])
@slow_in_jax
def test_an_inverse_that_fades_though_its_matrix_is_tame(xp, step):
    size = 40
    a = xp.asarray((np.eye(size) - step * np.eye(size, k=1)).astype(np.float32))
    gaps = np.arange(size) - np.arange(size)[:, None]
    wanted = each(lambda gap: mpmath.mpf(step) ** int(gap) * bool(gap >= 0), gaps)
    assert_near(stabilize(xp.linalg.inv)(a), wanted, 0)


@slow_in_jax
def test_contractions_give_stensors(xp):
    random = np.random.default_rng(0)
    a, b = draw(random, xp, (2, 3, 4), signs=False), draw(random, xp, (4, 3), signs=False)
    tiny = np.full((3, 3), 2.0**-100, np.float32)
    x, y, plain = exact(a), exact(b), xp.asarray(tiny)
    for found, wanted in [
        (lowbit.einsum("nij,ji->n", a, b), (x * y.T).sum((1, 2))),
        (lowbit.tensordot(a, b, 1), x @ y),
        (lowbit.tensordot(a, b, ([1, 2], [1, 0])), (x * y.T).sum((1, 2))),
        (lowbit.transpose(a), x.T),
        (np.transpose(a, (1, 0, 2)), x.transpose(1, 0, 2)),
        (lowbit.einsum("ij,jk", plain, plain), np.full((3, 3), 3 * two_to(-200))),
        (np.tensordot(tiny, b, (0, 1)), exact(tiny) @ y.T),
        (np.einsum("ij,kj->ik", tiny, b), exact(tiny) @ y.T),
        (stensor([[b[0, 0], 1e-300], [plain[0, 0], 2]]), [[y[0, 0], 1e-300], [2.0**-100, 2]]),
    ]:
        assert isinstance(found, STensor)
        assert_near(found, wanted, 1e-6)
    assert np.shape(a) == (2, 3, 4)
    assert np.concatenate([stensor(plain), tiny]).shape == (6, 3)


def test_bad_arguments(xp):
    x = xp.ones((2, 2))
    for call, error, words in [
        (lambda: stabilize(abs, data="values"), ValueError, "data must be"),
        (lambda: stabilize(abs, strict="yes"), TypeError, "strict must be"),
        (lambda: lowbit.register_scale_rule("sin", abs), TypeError, "op must be"),
        (lambda: lowbit.register_scale_rule(torch.ops.aten.sin, 3), TypeError, "rule must be"),
        (lambda: lowbit.einsum(x, [0, 1]), TypeError, "subscripts must be"),
        (lambda: lowbit.einsum("ii", np.eye(2)), TypeError, "torch or JAX"),
        (lambda: lowbit.tensordot(x, x, 1.5), TypeError, "axes must be"),
        (lambda: lowbit.tensordot(torch.ones(2), jnp.ones(2), 1), TypeError, "mix frameworks"),
        (lambda: lowbit.transpose(x, (0.5, 1)), TypeError, "axes must be"),
    ]:
        with pytest.raises(error, match=words):
            call()


@slow_in_jax
def test_statistics_and_safe_reductions_of_an_stensor(xp):
    s = numbers(xp, "float32", [(3, 500), (-4, 500), (1, -500), 0, 65520, 65519, 2.0**-20, 1])
    stats = lowbit.tensor_stats(s, "fp16")
    assert [int(x) for x in (stats.nan, stats.inf, stats.zero)] == [0, 0, 1]
    assert [int(x) for x in (stats.overflow, stats.underflow, stats.subnormal)] == [3, 1, 1]
    assert_near(stensor([stats.absmax, stats.absmin]), [two_to(502), two_to(-500)], 0)
    bins = {e: int(n) for e, n in zip(stats.exponents, np.asarray(stats.histogram)) if n}
    assert bins == {-20: 1, 0: 1, 15: 2}
    assert float(stats.headroom) == pytest.approx(np.log2(65504) - 502)
    assert "absmax=1.30936e+151" in repr(stats)
    assert_near(lowbit.safe_sum(s[:2]), -two_to(500), 0)
    assert_near(lowbit.safe_norm(s[None, :2], 1, keepdims=True), [[5 * two_to(500)]], 0)
    assert_near(lowbit.safe_var(s[:2]), 24.5 * two_to(1000), 0)


@pytest.mark.parametrize("fmt", ["e4m3", "bf16", "e8m0"])
def test_in_range_the_statistics_are_those_of_the_plain_array(fmt):
    bits = np.random.default_rng(0).integers(-(2**31), 2**31, 5000, np.int32)
    x = torch.from_numpy(bits.view(np.float32))
    both = lowbit.tensor_stats(stensor(x), fmt), lowbit.tensor_stats(x, fmt)
    for name, found, wanted in zip(both[0]._fields, *both):
        np.testing.assert_allclose(
            found.tolist(), wanted.tolist(), rtol=1e-6, atol=1e-6 * (name == "headroom")
        )
