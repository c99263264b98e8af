"""Faults that are JAX's own, or that lie in lowbit's operators, and healthy programs like them."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.scipy import special, stats

import lowbit
from lowbit import watch
from lowbit.jax_backend import optim
from tests.overflow.watching import line_of, listed

LOGITS = np.float32([[1, 2, 3], [3, -np.inf, 1]])
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def in_a_loop(function):
    return lambda *xs: lax.map(lambda row: function(*row), [jnp.stack([x, x]) for x in xs])


PLACES = pytest.mark.parametrize(
    "place",
    [lambda function: function, pytest.param(in_a_loop, marks=pytest.mark.whole)],
    ids=["top", "loop"],
)


@pytest.mark.parametrize("place", [lambda function: function, in_a_loop])
def test_a_gather_out_of_bounds(place):
    def ignoring(logits, labels):
        return jnp.where(labels < 0, 0, cross_entropy(logits, labels)).sum()

    report = watch(place(cross_entropy))(LOGITS, jnp.array([-100, 0]))[1]
    assert (listed(report), report.first.op, report.first.count) == ([("nan", True)], "gather", 1)
    assert "out of bounds" in report.first.detail
    assert "-100" in str(report)
    assert watch(place(ignoring))(LOGITS, jnp.array([-100, 0]))[1].first is None


def test_a_gather_that_fills_with_something_else_or_passes_a_nan_on():
    def take(x, fill):
        return jnp.take(x, jnp.array([0, 9]), fill_value=fill)

    assert watch(lambda x: take(x, -np.inf))(jnp.ones(3))[1].events == []
    report = watch(lambda x: jnp.take(jnp.sqrt(-x), jnp.arange(2)))(jnp.ones(3))[1]
    assert [event.op for event in report.events] == ["sqrt"]


@PLACES
def test_a_label_whose_logit_is_masked(place):
    watched = watch(place(cross_entropy))
    assert watched(LOGITS, jnp.array([0, 0]))[1].events == []
    assert "no label may have a logit of -inf" in str(watched(LOGITS, jnp.array([0, 1]))[1])


def test_a_sum_of_an_overflow_from_an_earlier_turn_is_no_mask():
    def program(x):
        return lax.scan(lambda c, _: (c.sum() * x, None), x, length=4)[0]

    assert [e.op for e in watch(program)(jnp.float16([20, 20]))[1].events] == ["mul"]


@PLACES
@pytest.mark.parametrize(
    ("tail", "op"),
    [
        (special.erfc, "erfc"),
        (lambda x: stats.norm.cdf(-x), "ndtr"),
        (lambda x: jnp.cumprod(x[:, None] ** -jnp.arange(12.0), 1)[:, -1], "cumprod"),
    ],
)
def test_the_logarithm_of_an_underflow(place, tail, op):
    x = jnp.float32([1, 30])
    first = watch(place(lambda x: jnp.log(tail(x))))(x)[1].first
    assert (first.kind, first.op) == ("underflow", op)


@pytest.mark.whole
def test_tails_that_are_taken_with_care():
    def program(x):
        return (
            stats.norm.logcdf(-x),
            special.erfc(x),
            jax.nn.log_sigmoid(-9 * x),
            jax.nn.gelu(-x, False),
        )

    assert watch(program)(jnp.float32([1, 30]))[1].first is None


def test_a_product_that_decays_in_a_loop():
    def likelihood(p):
        return jnp.log(lax.scan(lambda c, _: (c * p, None), p, length=60)[0])

    first = watch(likelihood)(jnp.float32([0.1, 0.9]))[1].first
    assert (first.kind, first.op, first.step) == ("underflow", "mul", 36)


def packed(x):
    return jax.vmap(
        lambda row: lowbit.quantize(row, lowbit.Scheme("e2m1", 2, "e4m3")).dequantize()
    )(x)


OWN = {
    "round_to": (lambda x: lowbit.round_to(x, "e4m3"), 1e-5, "underflow"),
    "cast": (lambda x: lowbit.cast(x, "float8_e4m3fn", saturate=True), 1e4, "overflow"),
    "encode": (lambda x: lowbit.encode(x, "e5m2"), 1e6, "overflow"),
    "fake_quantize": (
        lambda x: lowbit.fake_quantize(x, lowbit.Scheme("e2m1", 2, "e4m3")),
        1e-5,
        "underflow",
    ),
    "quantize": (packed, 1e6, "nan"),
}


@PLACES
@pytest.mark.parametrize("name", OWN)
def test_lowbits_own_operators(place, name):
    function, value, kind = OWN[name]
    watched = watch(place(function))
    assert watched(jnp.ones((2, 2)))[1].events == []
    first = watched(jnp.full((2, 2), value, "float32"))[1].first
    assert (first.kind, first.op) == (kind, name)


@pytest.mark.parametrize(
    "optimizer", [optax.sgd(1000), optim.stochastic(optax.sgd(1000)), optim.adamw(1e5)]
)
def test_an_optimizer_that_overflows_a_weight(optimizer):
    def step(params, gradients):
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return optim.apply_updates(params, updates, 0)

    report = watch(step)(*jnp.array([[1, 1], [100, 1]], "float16"))[1]
    assert (report.first.kind, report.first.source) == ("overflow", line_of(step, ".update("))
    assert "learning rate" in str(report)


@PLACES
def test_a_clamp_that_hides_what_a_cast_would_lose(place):
    def program(x):
        clamped = jnp.clip(x, -448, 448)
        return clamped.astype(jnp.float8_e4m3fn), jnp.clip(x, -6, 6).astype(jnp.float8_e4m3fn)

    x, watched = jnp.float32(np.random.default_rng(0).normal(size=1000)), watch(place(program))
    assert watched(x * 150)[1].first is None
    (event,) = watched(x * 3000)[1].events
    assert (event.harmful, event.source) == (True, line_of(program, "448"))
    assert event.share == pytest.approx(0.88, abs=0.02)


@pytest.mark.whole
def test_a_scaler_that_skips_the_step():
    optimizer = optax.apply_if_finite(optax.sgd(0.1), 5)

    def step(params):
        gradients = jax.grad(lambda p: (p * p).sum() * 2.0**15)(params) / 2.0**15
        return params + optimizer.update(gradients, optimizer.init(params))[0]

    result, report = watch(step)(jnp.float16([1, 2]))
    assert (result.tolist(), bool(report.events), report.first) == ([1, 2], True, None)


def test_equinox_modules_are_named():
    model = eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 2, 2, key=jax.random.key(0))
    shapes, static = eqx.partition(model, lambda x: isinstance(x, jax.ShapeDtypeStruct))
    params = jax.tree.map(lambda x: jnp.full(x.shape, 200, jnp.float16), shapes)
    model, x, call = eqx.combine(params, static), jnp.float16([1, 1]), eqx.nn.MLP.__call__
    for function in (
        model,
        eqx.filter_jit(lambda x: jax.vmap(eqx.combine(params, static))(x[None])),
        lambda x: eqx.filter_grad(lambda model: model(x).sum())(model),
    ):
        assert watch(function)(x)[1].first.module == "MLP/layers/1"
    assert eqx.nn.MLP.__call__ is call


@pytest.mark.whole
def test_many_harmless_origins_in_a_loop_do_not_hide_one_another():
    def body(carry, x):
        for i in range(20):
            with jax.named_scope(str(i)):
                carry = carry + x * x
        return carry, None

    def program(x, use):
        return use(lax.scan(body, x[0], x)[0])

    x = jnp.full((2, 1), 300, "float16")
    for use, harmful in ((jnp.tanh, False), (lax.rsqrt, True)):
        assert listed(watch(program)(x, use)[1]) == [("overflow", harmful)] * 20
