"""Every way in which a float is made under JAX's `stabilize`, or could leave it."""

import functools
import logging
import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy import special

import lowbit
from lowbit import STensor, register_scale_rule, stabilize, stensor
from lowbit.jax_backend._stable._expansions import USER_RULES
from tests.stable.values import assert_near, precision, two_to

eager_and_jitted = pytest.mark.parametrize("prepare", [lambda f: f, jax.jit], ids=["eager", "jit"])
mostly_jitted = pytest.mark.parametrize(
    "prepare", [pytest.param(lambda f: f, marks=pytest.mark.whole), jax.jit], ids=["eager", "jit"]
)
needs_trace_keys = pytest.mark.skipif(
    not hasattr(jax, "make_user_context"), reason="this JAX rounds constants before lowbit can look"
)
TINY = mpmath.mpf("1e-60")
N = jnp.array(300)


def assert_all_near(found, cases, tolerance):
    for name, (_, wanted) in cases.items():
        print(name)  # Shown if it fails.
        assert isinstance(found[name], STensor)
        assert_near(found[name].ravel()[-1], wanted, tolerance)


def quick_first(cases, count):
    """The others are left to the whole suite."""
    return [pytest.param(x, marks=[pytest.mark.whole] * (n >= count)) for n, x in enumerate(cases)]


def all_of(cases):
    return lambda *arrays: {name: function(*arrays) for name, (function, _) in cases.items()}


FROM_INTEGERS = {
    "power": (lambda n: 0.5 ** jnp.arange(301), two_to(-300)),
    "exp": (lambda n: jnp.exp(n), mpmath.exp(300)),
    "prod": (lambda n: jnp.prod(jnp.full(20, n), dtype=float), mpmath.mpf(300) ** 20),
    "cumprod": (lambda n: jnp.cumprod(jnp.full(20, n), dtype=float), mpmath.mpf(300) ** 20),
    "divide": (lambda n: (1 / n) ** 20, mpmath.mpf(300) ** -20),
    "ldexp": (lambda n: jnp.ldexp(1.0, -n), two_to(-300)),
    "logspace": (lambda n: jnp.logspace(0, -60, 3), TINY),
    "where": (lambda n: jnp.where(n > 0, 1e-60, 1.0), TINY),
    "eye": (lambda n: (jnp.eye(2) / 2) ** n, two_to(-300)),
    "mask": (lambda n: jnp.exp(-200.0 * (n > 0)), mpmath.exp(-200)),
    "bits": (lambda n: lax.bitcast_convert_type(n * 0 + 2**23, jnp.float32) ** 2, two_to(-252)),
    "draw": (lambda n: jnp.ceil(jax.random.uniform(jax.random.key(n))) / 2.0**n, two_to(-300)),
    "callback": (
        lambda n: jax.pure_callback(lambda n: np.float32(n), jnp.zeros(()), n) ** 20,
        mpmath.mpf(300) ** 20,
    ),
    "float16": (lambda n: (n * 1024).astype(jnp.float16), 307200),
    "float16 iota": (lambda n: jnp.arange(2**17 + 1, dtype=jnp.float16), 2**17),
    "float8": (lambda n: jnp.full(1, 2.0**30, jnp.float8_e8m0fnu).astype(jnp.float16), 2**30),
    "carry": (lambda n: lax.fori_loop(0, n, lambda _, x: x / 2, 1.0), two_to(-300)),
}


def test_floats_made_from_integers():
    assert_all_near(jax.jit(stabilize(all_of(FROM_INTEGERS)))(N), FROM_INTEGERS, 1e-5)


CLOSED_OVER = np.array([1.0, 1e-60])
FROM_CONSTANTS = {
    "product": (lambda x: x * 1e-60, TINY),
    "too large": (lambda x: 1e60 * x, 1 / TINY),
    "large int": (lambda x: jnp.full_like(x, 10**60), 1 / TINY),
    "complex": (lambda x: (x * 1e-60j).imag, TINY),
    "maximum": (lambda x: jnp.maximum(x - 1, 1e-60), TINY),
    "numpy scalar": (lambda x: x * np.float64(1e-60), TINY),
    "numpy array": (lambda x: x * CLOSED_OVER, TINY),
    "array": (lambda x: jnp.array([[1, 1e-60]]), TINY),
    "array with tracers": (lambda x: jnp.array([x[0], 1e-60]), TINY),
    "asarray": (lambda x: jnp.asarray(CLOSED_OVER), TINY),
    "scalar type": (lambda x: jnp.float32(1e-60), TINY),
    "full": (lambda x: jnp.full(2, 1e-60), TINY),
    "full_like": (lambda x: jnp.full_like(x, 1e-60), TINY),
    "set": (lambda x: x.at[1].set(1e-60), TINY),
    "pad": (lambda x: jnp.pad(x, 1, constant_values=1e-60), TINY),
    "fill": (lambda x: x.at[jnp.array([5])].get(mode="fill", fill_value=1e-60), TINY),
    "grad": (lambda x: jax.grad(lambda y: y @ y / 2)(CLOSED_OVER), TINY),
    "jvp": (lambda x: jax.jvp(lambda y: y * y / 2, [CLOSED_OVER], [CLOSED_OVER])[1], TINY**2),
    "float16": (lambda x: x.astype(jnp.float16) * 2.0**-40, two_to(-40)),
    "loop": (lambda x: lax.fori_loop(0, 2, lambda _, x: x * 1e-60, x), TINY**2),
}


@needs_trace_keys
@mostly_jitted
def test_constants_that_jax_would_round(prepare):
    assert_all_near(prepare(stabilize(all_of(FROM_CONSTANTS)))(jnp.ones(2)), FROM_CONSTANTS, 3e-7)


@needs_trace_keys
@pytest.mark.whole
def test_constants_beside_float32_where_there_is_float64():
    with precision("float64"):
        found = stabilize(lambda x: x * 1e-60 * jnp.float32(1e-60))(jnp.ones(2, "float32"))
        assert found.dtype == jnp.float32
        assert_near(found, [TINY**2] * 2, 3e-7)


@jax.custom_vjp
def custom_exp(x):
    return jnp.exp(x)


custom_exp.defvjp(lambda x: (jnp.exp(x),) * 2, lambda y, slope: (y * slope,), optimize_remat=True)
EXPONENTIALS = {
    "checkpoint": lambda w: jax.checkpoint(lambda: jnp.exp(w))(),
    "custom_vjp": custom_exp,
    "linear_call": lambda w: jax.custom_derivatives.linear_call(
        lambda _, x: x * 1, lambda _, x: x * 1, (), jnp.exp(w)
    ),
    "scan": lambda w: lax.scan(lambda _, i: (None, jnp.exp(w[i])), None, jnp.arange(2))[1],
}


@pytest.mark.parametrize("name", quick_first(EXPONENTIALS, 2))
def test_recomputation_and_custom_functions_of_what_is_closed_over(name):
    w = jnp.array([-200.0, -201])

    def loss(w):
        return jnp.log(EXPONENTIALS[name](w).sum())

    inside = stabilize(lambda: jax.grad(loss)(w))().to_array()
    outside = jax.jit(jax.grad(lambda w: stabilize(lambda: loss(w))().to_array()))(w)
    np.testing.assert_allclose([inside, outside], [[0.731059, 0.268941]] * 2, rtol=1e-5)


def in_a_mesh(function):
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.sharding.PartitionSpec("i")
    return jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole)


INNER_PROGRAMS = {
    "composite": (lax.composite(jnp.square, "test.square"), two_to(-200)),
    "shard_map": (in_a_mesh(lambda x: lax.psum(x * x, "i") + 0 * x), two_to(-200)),
    "reduce": (lambda x: lax.reduce(x, 1.0, lambda a, b: a * b, [0]), two_to(-300)),
    "window": (lambda x: lax.reduce_window(x, 1.0, lax.mul, [2], [1], "VALID"), two_to(-200)),
    "apply": (lambda x: x.at[jnp.array([2, 2, 7])].apply(jnp.square), two_to(-400)),
    "reduce_precision": (lambda x: lax.reduce_precision(x * x * 1.001, 8, 7), two_to(-200)),
    "erfinv": (lambda x: special.erfinv(x * x), two_to(-201) * mpmath.sqrt(mpmath.pi)),
}


@mostly_jitted
def test_primitives_that_hold_programs(prepare):
    found = prepare(stabilize(all_of(INNER_PROGRAMS), strict=True))(jnp.full(3, 2.0**-100))
    assert_all_near(found, INNER_PROGRAMS, 2e-7)


class Counter(nnx.Module):
    def __init__(self, start):
        self.product = nnx.BatchStat(start)

    def __call__(self, x):
        self.product.set_value(self.product.get_value() * x * x)
        return x


@eager_and_jitted
def test_state_that_does_not_fit(prepare):
    run = stabilize(lambda counter, x: counter(x))
    run = nnx.jit(run) if prepare is jax.jit else run
    counter, unlimited, x = Counter(jnp.ones(())), Counter(stensor(jnp.ones(()))), jnp.array(1e-15)
    for each in (counter, unlimited, unlimited):
        run(each, x)
    assert counter.product[...] == pytest.approx(1e-30, rel=1e-6, abs=0)
    assert_near(unlimited.product.get_value(), TINY, 1e-6)
    if prepare is jax.jit:
        run(counter, x)
        assert jnp.isnan(counter.product[...])
    else:
        with pytest.raises(OverflowError, match="storing product"):
            run(counter, x)
        assert counter.product[...] > 0


CALLS = {
    "itself": lambda model, x: stabilize(model)(x),
    "argument": lambda model, x: stabilize(lambda m, x: m(x))(model, x),
    "closure": lambda model, x: stabilize(lambda: model(x))(),
    "partial": lambda model, x: stabilize(functools.partial(lambda m, x: m(x), model))(x),
    "jit outside": lambda model, x: nnx.jit(stabilize(lambda m, x: m(x)))(model, x),
    "grad inside": lambda model, x: stabilize(nnx.grad(lambda m: m(x).sum()))(model),
    "grad outside": lambda model, x: nnx.grad(lambda m: stabilize(m)(x).sum().to_array())(model),
}


@pytest.mark.parametrize("name", quick_first(CALLS, 3))
def test_batch_statistics_and_random_streams_move_on(name):
    def new():
        return nnx.Sequential(
            nnx.BatchNorm(2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1))
        )

    model, twin, x = new(), new(), jnp.arange(6.0).reshape(3, 2)
    CALLS[name](model, x)
    twin(x)
    for kind in (nnx.BatchStat, nnx.RngCount, nnx.Param):
        for found, wanted in zip(*(jax.tree.leaves(nnx.state(m, kind)) for m in (model, twin))):
            assert isinstance(found, jax.Array)
            np.testing.assert_allclose(found, wanted, rtol=1e-6)


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this JAX has no mutable arrays")
def test_a_mutable_array_is_refused():
    outer = jax.new_ref(jnp.ones(2))
    for function in (lambda x: jax.new_ref(x)[...], lambda x: x * outer[...]):
        with pytest.raises(TypeError, match=r"jax\.Ref"):
            stabilize(function)(jnp.ones(2))


def test_conversions_that_leave():
    tiny = STensor(jnp.ones(2), -500)
    for leave in (np.asarray, jnp.asarray, lambda s: jnp.array([s, s]), np.sort):
        with pytest.raises((OverflowError, TypeError)):
            leave(tiny)
    for leave in (
        lambda x: jax.pure_callback(np.negative, x, x),
        lambda x: jax.debug.callback(print, x),
        lambda x: x.view(jnp.int32),
        lambda x: lowbit.quantize(x, "mxfp8"),
    ):
        with pytest.raises(OverflowError, match="has no scale rule"):
            stabilize(leave)(tiny)


def test_a_loop_that_misreads_floats_spoils_the_results():
    def count(x):
        return lax.while_loop(lambda n: n < (x.view(jnp.int32) >> 23), lambda n: n + 1, 0) * 1.0

    assert jax.jit(stabilize(count))(stensor(jnp.ones(()))).item() == 127
    assert math.isnan(jax.jit(stabilize(count))(STensor(jnp.ones(()), -500)).item())


def decaying(x):
    """The solution falls by a factor of `x` with each row."""
    ones = jnp.ones(200)
    below, first = ones.at[0].set(0), jnp.eye(200, 1)
    return lax.linalg.tridiagonal_solve(below, ones * x, 0 * ones, first)[-1]


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("zeta", lambda x: special.zeta(x, 2.0)),
        ("regularized_incomplete_beta", lambda x: special.betainc(x, 2.0, 0.25)),
        pytest.param("tridiagonal_solve", decaying, marks=pytest.mark.whole),
    ],
)
def test_a_result_that_is_lost(name, function):
    with pytest.raises(OverflowError, match=f"{name} has no scale rule.* results"):
        stabilize(function)(jnp.array(5000.0))
    assert jax.jit(stabilize(function))(jnp.array(5000.0)).isnan().all()


@mostly_jitted
def test_zeros_and_infs_that_are_meant(prepare):
    def exact_ones(x):
        rounded = lowbit.fake_quantize(x**-20, "fp8")
        upper = jax.scipy.linalg.hessenberg(jnp.outer(x, x) + jnp.diag(x))
        specials = special.gammaln(x - 1), special.digamma(x - 1), jnp.nextafter(x - 1, 1)
        return x % 2, jnp.sin(x - 1), rounded, upper[2, 0], *specials[:2], specials[2] > 0.5

    x = jnp.array([1.0, 2, 3])
    for found, wanted in zip(prepare(stabilize(exact_ones))(x), exact_ones(x)):
        np.testing.assert_allclose(np.asarray(found), wanted, atol=1e-6)


@pytest.fixture
def cube():
    primitive = Primitive("cube")
    primitive.def_impl(lambda x, factor: factor * x**3)
    primitive.def_abstract_eval(lambda x, factor: x)
    mlir.register_lowering(primitive, mlir.lower_fun(primitive.impl, multiple_results=False))
    ad.defjvp(primitive, lambda tangent, x, factor: 3 * factor * x * x * tangent)
    batching.defvectorized(primitive)
    yield primitive
    USER_RULES.clear()


@eager_and_jitted
def test_an_unknown_primitive_warns_of_what_it_may_have_lost(prepare, cube):
    run = prepare(stabilize(lambda x: cube.bind(x, factor=2)))
    assert run(jnp.array([0.0, 2])).tolist() == [0, 16]
    with pytest.warns(RuntimeWarning, match="cube has no scale rule"):  # noqa: PT031
        run(jnp.array([1e-30, 2])).block_until_ready()
        jax.effects_barrier()


@eager_and_jitted
def test_strict_refuses_by_name_whatever_the_values(prepare):
    def in_a_branch_not_taken(x):
        return lax.cond(x > 5, jnp.sin, jnp.exp, x)

    def in_a_derivative(a):
        return stabilize(lambda a: special.gammainc(a, 2.0), strict=True)(a).to_array()

    for name, run in [
        ("sin", stabilize(jnp.sin, strict=True)),
        ("sin", stabilize(in_a_branch_not_taken, strict=True)),
        ("sin", stabilize(lambda x: stabilize(jnp.sin, strict=True)(x))),
        ("cos", stabilize(lambda x: stabilize(jnp.cos)(x), strict=True)),
        ("igamma_grad_a", jax.grad(in_a_derivative)),
    ]:
        with pytest.raises(OverflowError, match=f"{name} has no scale rule.*strict"):
            prepare(run)(jnp.ones(()))
    mixed = stabilize(lambda x: jnp.sin(stabilize(jnp.negative, strict=True)(x).to_array()))
    assert prepare(mixed)(jnp.ones(())).item() == pytest.approx(-math.sin(1))


@pytest.mark.whole
def test_a_users_rule(cube):
    def by_parts(x, factor):
        assert isinstance(x, STensor)
        return STensor(cube.bind(x.data, factor=factor), 3 * x.scale)

    def looped(x):
        return lax.map(lambda x: cube.bind(x, factor=2), x).sum()

    x = STensor(jnp.array([3.0, 0]), -500)
    run = jax.jit(stabilize(jax.value_and_grad(looped), data="value"))
    assert run(x)[0].isnan()
    for rule in (lambda x, factor: factor * jnp.square(x) * x, by_parts):
        register_scale_rule(cube, rule)
        for value, slope in (run(x), stabilize(jax.value_and_grad(looped), strict=True)(x)):
            assert_near(value, 54 * two_to(-1500), 0)
            assert_near(slope, [54 * two_to(-1000), 0], 0)
    register_scale_rule(cube, lambda x, factor: x[None])
    with pytest.raises(TypeError, match=r"rule of cube must give .*\[\(\)\], got \[\(1,\)\]"):
        run(x)


def test_a_users_rule_for_a_primitive_of_jax(cube):
    register_scale_rule(lax.sin_p, lambda x: jnp.where(abs(x) < 1e-9, x, x.sin()))
    found = stabilize(jnp.sin, strict=True)(stensor(jnp.array([1.0, 1e-30])))
    assert_near(found, [math.sin(1), 1e-30], 1e-7)
    with pytest.raises(TypeError, match="primitive"):
        register_scale_rule(jnp.sin, lambda x: x)


def test_what_data_means():
    shifted = jax.jit(lambda x: x - stensor(x).data.max())
    x = jnp.array([8.0, 3])
    assert stabilize(shifted, data="value")(x).tolist() == [0, -5]
    assert stabilize(shifted, data="mantissa")(x).tolist() == [7.25, 2.25]
    with pytest.warns(UserWarning, match=r"test_jax_escapes\.py:\d+ reads \.data"):
        stabilize(lambda x: stensor(x).data)(x)
    with pytest.raises(AttributeError, match="no scale"):
        stabilize(lambda x: stensor(x).scale, data="value")(x)


@mostly_jitted
def test_lowbits_own_measurements_inside(prepare, caplog):
    def measured(x):
        y = jnp.exp(x)
        sizes = lowbit.safe_sum(y), lowbit.safe_norm(y), lowbit.safe_var(y)
        flags = lowbit.detect_overflow(y, "fine"), lowbit.detect_overflow({"y": y / 0}, "broken")
        return lax.log(jnp.stack(sizes)), lowbit.tensor_stats(y, "fp16"), flags

    with caplog.at_level(logging.WARNING, "lowbit"):
        logs, stats, flags = prepare(stabilize(measured, strict=True))(jnp.array([-300.0, 0, 300]))
        jax.effects_barrier()
    assert_near(logs, [300, 300, 600 - math.log(3)], 1e-6)
    assert [int(n) for n in (stats.zero, stats.inf, stats.overflow, stats.underflow)] == [
        0,
        0,
        1,
        1,
    ]
    assert_near(stats.absmin, mpmath.exp(-300), 1e-6)
    assert list(map(bool, flags)) == [False, True]
    assert caplog.messages == ["broken has inf"]
