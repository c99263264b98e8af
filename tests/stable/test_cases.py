"""Faults of other scaled tensors, in each framework, eager and traced."""

import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import torch

import lowbit
from lowbit import STensor, stabilize, stensor
from tests.stable.values import assert_near, exact, precision, slow_in_jax, two_to


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def mapped(function):
    def one_example(*arrays):
        return jax.tree.map(lambda x: x[1], jax.vmap(function)(*jax.tree.map(twice, arrays)))

    return one_example


def twice(x):
    return jnp.stack([x, x])


WAYS = {
    "torch": (torch, lambda function: function),
    "torch-compiled": (torch, compiled),
    "jax": (jnp, lambda function: function),
    "jax-jitted": (jnp, jax.jit),
    "jax-mapped": (jnp, mapped),
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def floats(xp, values):
    return xp.asarray(np.asarray(values, np.float32))


def test_printing(xp):
    v = stensor(xp.ones(5))
    for _ in range(100):
        v = (xp.eye(5) * 10) @ v
    assert str(v.log10()) == "stensor([100., 100., 100., 100., 100.])"
    assert repr(v) == "STensor(data=[0.5715, 0.5715, 0.5715, 0.5715, 0.5715], scale=[333.])"
    assert str(v).startswith("stensor([inf, inf, inf, inf, inf])\nNote: inf or zero")
    assert "repr" in str(v)
    assert str(stensor(xp.arange(5))) == "stensor([0., 1., 2., 3., 4.])"
    assert f"{v[0].log10():.2f}" == "100.00"
    assert f"{v[0] ** 50 * 3:.2e} {-2 / v[0] ** 50:.2g}" == "3.00e+5000 -2.0e-5000"


def test_the_classes_and_the_conversions(xp):
    backend = lowbit.torch_backend if xp is torch else lowbit.jax_backend
    other = lowbit.jax_backend if xp is torch else lowbit.torch_backend
    s = stensor(xp.arange(5))
    assert type(s) is backend.STensor
    assert isinstance(s, STensor)
    assert not isinstance(s, other.STensor)
    plain = s.torch() if xp is torch else s.jax()
    assert not isinstance(plain, STensor)
    assert (plain.dtype, plain.tolist()) == (xp.float32, [0, 1, 2, 3, 4])
    assert float(s[3] * 2.0**500) == (s[3] * 2.0**500).item() == 3 * 2.0**500
    assert bool(s[1] * 2.0**-1000 * 2.0**-1000)


def test_the_layout_widens_only_as_far_as_it_must(xp):
    s = stensor(xp.ones((2, 3, 4)), stable_dims=[0, 1])
    assert (s.shape, s.scale.shape, (s * s).scale.shape) == ((2, 3, 4), (2, 3, 1), (2, 3, 1))
    assert (s.scale.dtype, s.exponent.dtype) == (xp.float32, xp.int32)
    assert stensor(xp.ones((2, 3))).scale.shape == (1, 1)
    rows = stensor(floats(xp, [[1e30, 2e30], [1e-30, 0]]))
    assert rows.scale.shape == (2, 1)
    apart = stensor(floats(xp, [[1e30, 1e-30], [1e-30, 1e30]]))
    assert apart.scale.shape == (2, 2)
    for x in (rows, apart):
        assert (STensor(x.data, x.scale) == x).all()


def hmm(start, transitions, emissions):
    return floats(np, start), floats(np, transitions), floats(np, emissions)


def left_to_right(first):
    emissions = [[2.0**-10, 1]] * first + [[1, 2.0**-10]] * (2 * first)
    return hmm([1, 0], [[0.5, 0.5], [0, 1]], emissions)


MODELS = [
    (hmm([0.5, 0.5], np.eye(2), [[2.0**-80, 1]] * 2 + [[1, 2.0**-80]] * 3), -111.59669607),
    (left_to_right(20), -180.21728895),
    (left_to_right(120), -1081.30862368),
]
STUCK = hmm([1, 0], np.eye(2), [[0.25, 1]] * 100)


def step(a, transitions, e):
    return (a @ transitions) * e


def scanned(start, transitions, emissions):
    return jax.lax.scan(lambda a, e: (step(a, transitions, e), None), start, emissions)[0].sum()


def test_hmms_that_one_scale_gets_wrong(way):
    xp, prepare = way
    advance = prepare(step)
    for (start, transitions, emissions), wanted in MODELS[: 1 if prepare is mapped else None]:
        a = stensor(xp.asarray(start))
        for e in emissions:
            a = advance(a, xp.asarray(transitions), xp.asarray(e))
        assert float(a.sum().log()) == pytest.approx(wanted, rel=2e-7)


@pytest.mark.parametrize(("model", "wanted"), MODELS)
def test_hmms_in_a_scan(model, wanted):
    start, *rest = map(jnp.asarray, model)
    for total in (scanned(stensor(start), *rest), jax.jit(stabilize(scanned))(start, *rest)):
        assert float(total.log()) == pytest.approx(wanted, rel=2e-7)


@pytest.mark.parametrize(
    "prepare", [lambda function: function, compiled], ids=["eager", "compiled"]
)
def test_gradients_at_a_state_that_is_never_reached_in_torch(prepare):
    start, transitions, emissions = map(torch.asarray, STUCK)
    a = start = stensor(start).requires_grad_()
    logs, advance = emissions.log().requires_grad_(), prepare(step)
    for e in stensor(logs).exp():
        a = advance(a, transitions, e.clone())
    likelihood = a.sum().log()
    likelihood.backward()
    assert float(likelihood.detach()) == pytest.approx(-138.629436)
    assert type(logs.grad) is torch.Tensor
    torch.testing.assert_close(logs.grad[0], torch.tensor([1.0, 0]))
    assert isinstance(start.grad, STensor)
    assert_near(start.grad, [1, two_to(200)], 1e-5)


@pytest.mark.parametrize(
    "prepare", [lambda function: function, jax.jit, pytest.param(mapped, marks=pytest.mark.whole)]
)
def test_gradients_at_a_state_that_is_never_reached_in_jax(prepare):
    start, transitions, emissions = map(jnp.asarray, STUCK)

    def total(start, logs):
        return scanned(start, transitions, jnp.exp(logs))

    inside = stabilize(jax.grad(lambda *xs: jnp.log(total(*xs)), (0, 1)))
    by_start, by_logs = prepare(inside)(start, jnp.log(emissions))
    assert_near(by_start, [1, two_to(200)], 1e-5)
    assert_near(by_logs[0], [1, 0], 1e-5)
    for outside in (stabilize(total), lambda start, logs: total(stensor(start), logs)):
        gradient = jax.grad(lambda *xs, f=outside: f(*xs).log().to_array(), (0, 1))
        by_start, by_logs = prepare(gradient)(start, jnp.log(emissions))
        np.testing.assert_allclose([by_start, by_logs[0]], [[1, np.inf], [1, 0]], rtol=1e-5)


def test_the_gradient_at_a_zero(way):
    xp, prepare = way

    def far_and_back(x):
        return ((stensor(x) * 2.0**200 + 1) * 2.0**-200).sum().log().to_array()

    for function in (lambda x: stensor(x).sum().log().to_array(), far_and_back):
        x = floats(xp, [0, 1])
        if xp is torch:
            prepare(function)(x.requires_grad_()).backward()
        assert (x.grad if xp is torch else prepare(jax.grad(function))(x)).tolist() == [1, 1]


def test_expressions(way):
    xp, prepare = way

    def expressions(unit, masks, tiny):
        s, weights = stensor(unit), stensor(masks).exp()
        small = s[0] * 2.0**-200
        return (
            s * 2.0**200 + (1 - unit),
            s[1] + small,
            small > 0,
            (s[0] * 1000).exp(),
            (weights * weights).sum(1).log(),
            STensor(unit * 2.0**-10, unit[0] * 130).to_array(),
            stensor(tiny).to_array(),
        )

    inputs = [1, 0], [[0, -1e9], [0, -math.inf]], [1e-40]
    found = prepare(expressions)(*(floats(xp, x) for x in inputs))
    assert_near(found[0], [two_to(200), 1], 0)
    assert_near(found[1], two_to(-200), 0)
    assert found[2]
    assert_near(found[3], mpmath.mpf(0.80946516) * two_to(1443), 2e-7)
    assert [x.tolist() for x in found[4:]] == [[0, 0], [2.0**120, 0], [float(np.float32(1e-40))]]


def test_a_large_exponent_still_counts_in_ones(way):
    xp, prepare = way
    s, double = STensor(floats(xp, [1]), floats(xp, [2**24])), prepare(lambda s: s * 2)
    before = s.exponent.item()
    for _ in range(count := 3 if prepare is mapped else 1000):
        s = double(s)
    assert s.exponent.item() - before == count


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_dtypes_are_kept(way, dtype):
    xp, prepare = way
    values = np.array([1 / 3, 1e-40, -5] if "float" in dtype else [1 / 3 + 1e-40j, 2j], dtype)
    with precision(dtype):
        s = prepare(lambda x: stensor(x) * 2.0**1000 * 2.0**1000)(xp.asarray(values))
        assert s.dtype == s.data.dtype == getattr(xp, dtype)
        assert_near(s, exact(values) * two_to(2000), 0)
        assert (s / 2.0**1000 / 2.0**1000).to_array().tolist() == values.tolist()


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_input_keeps_its_precision_and_loses_its_limit(way, dtype):
    xp, prepare = way
    x = xp.asarray([1.5, 3.0, 2.0**-20], dtype=getattr(xp, dtype))
    s = prepare(lambda x: (stensor(x) * 2.0**300) * x)(x)
    assert s.dtype == s.to_array().dtype == x.dtype
    assert_near(s, exact(x) ** 2 * two_to(300), 0)
    assert (stensor(x) / 7).tolist()[:2] == (x / 7).tolist()[:2]


def test_the_limit_of_the_exponent(way):
    xp, prepare = way
    edge = STensor(floats(xp, [1, 1]), floats(xp, [2**29, -(2**29)]))
    assert_near(edge.log2(), [2**29, -(2**29)], 0)
    assert_near(prepare(lambda s: s * s)(edge[1]), 0, 0)
    for past in (lambda s: s * s, lambda s: (s.log2() * 2).exp()):
        if prepare in (compiled, jax.jit):
            assert prepare(past)(edge[0]).isinf()
        else:
            with pytest.raises(OverflowError, match=r"(mul|exp).* above 2\*\*\(2\*\*29\)"):
                prepare(past)(edge[0])


def test_an_operation_without_a_rule(way):
    xp, prepare = way
    sine = prepare(lambda s: s.sin())
    fits, beyond = (STensor(floats(xp, [1, 1]), floats(xp, [0, n])) for n in (200, 2000))
    if prepare in (compiled, jax.jit):
        assert sine(beyond).isnan().tolist() == [False, True]
    else:
        with pytest.raises(OverflowError, match=r"sin.* has no scale rule"):
            sine(beyond)
    if prepare is not jax.jit:
        assert_near(sine(fits), [math.sin(1), math.sin(2.0**200)], 1e-7)


def test_ints_of_any_size_and_signs_far_out_of_range(xp):
    s = stensor(floats(xp, [-1, 3]))
    assert_near((2**2001 + s * 2**2000) / 2**100, [two_to(1900), 5 * two_to(1900)], 0)
    assert (s * 2**2000 < 2**2000).tolist() == [True, False]
    assert stabilize(xp.signbit)(s * 2**2000).tolist() == [True, False]
    assert np.asarray(s * 2**500, float).tolist() == [-(2.0**500), 3 * 2.0**500]


@slow_in_jax
def test_a_whole_power_that_float32_would_round(xp):
    for n in (2**24 + 1, -(2**24) - 3):
        assert_near(stensor(floats(xp, [-2, -1])) ** n, [-two_to(n), -1], 0)


def test_bad_arguments(xp):
    x, foreign = xp.ones((2, 3)), (jnp if xp is torch else torch).ones((2, 3))
    for call, error, words in [
        (lambda: stensor(x, [2]), ValueError, "stable_dims has 2, but x has 2"),
        (lambda: stensor(x, [0, -2]), ValueError, "twice"),
        (lambda: stensor(x, "0"), TypeError, "stable_dims must be ints"),
        (lambda: stensor(x, [0.5]), TypeError, "stable_dims must be ints"),
        (lambda: stensor(np.ones(3)), TypeError, "torch or JAX array"),
        (lambda: stensor([1.0]), TypeError, "x must be an array"),
        (lambda: STensor(x, x / 2), ValueError, "whole numbers"),
        (lambda: STensor(x, x / 0), ValueError, "whole numbers"),
        (lambda: STensor(x, xp.ones(2)), ValueError, "broadcast"),
        (lambda: STensor(x, x * 2**30), OverflowError, "above 2"),
        (lambda: STensor(x, foreign), TypeError, "mix frameworks"),
        (lambda: stensor(x) + foreign, TypeError, "mix frameworks"),
        (lambda: stensor(x) * stensor(foreign), TypeError, "mix frameworks"),
        (lambda: stabilize(max)(x, foreign), TypeError, "mix frameworks"),
        (lambda: stabilize(3), TypeError, "fn must be a function"),
        (lambda: stensor(x).to_array(xp.int32), TypeError, "dtype must be"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_stabilized_function_with_no_array_among_its_arguments(xp):
    assert_near(stabilize(lambda n: xp.exp(xp.ones(()) * n))(1000), mpmath.exp(1000), 2e-7)
