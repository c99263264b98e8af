"""`fits=` in JAX, held against real narrow runs."""

import functools
import random
import types

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.experimental import io_callback

import lowbit
from lowbit import watch
from lowbit.jax_backend import optim
from tests.overflow.watching import line_of


def halved(nest):
    return jax.tree.map(lambda x: x.astype(jnp.float16) if x.dtype == jnp.float32 else x, nest)


def masked(a, b):
    causal = jnp.where(jnp.tri(4, dtype=bool), 0, jnp.finfo(a.dtype).min).astype(a.dtype)
    return jax.nn.softmax(a @ b.T / 8 + causal)


def upcast(a, b):
    wide = a.astype(jnp.float32)
    return (wide * lax.rsqrt((wide * wide).mean() + 1e-6)).astype(a.dtype) + b


STEPS = [
    masked,
    upcast,
    lambda a, b: a * b,
    lambda a, b: a @ b,
    lambda a, b: a - b,
    lambda a, b: a / (abs(b) + 1e-8),
    lambda a, b: a * lax.rsqrt((b * b).mean() + 1e-6),
    lambda a, b: a + jnp.log(jax.nn.softmax(b) + 1e-9),
    lambda a, b: a * jnp.tanh(b * b),
    lambda a, b: jax.nn.gelu(a) + b.var(),
    lambda a, b: jnp.where(a > 0, jnp.exp(b), a),
    lambda a, b: lax.scan(lambda c, row: (c * row, c), a[0], b)[1],
    lambda a, b: lax.cond(a[0, 0] > 0, jnp.square, jnp.abs, b),
    lambda a, b: jax.grad(lambda x: jnp.linalg.norm(x * b))(a),
]


def generated(seed):
    rng = random.Random(seed)
    picks = [(STEPS[seed % len(STEPS)], 0), *((rng.choice(STEPS), i) for i in range(2))]

    def program(*values):
        for step, other in picks:
            values = (*values, step(values[-1], values[other]))
        return values[-1]

    return program


def agrees(function, *cases):
    """The harm of each case, which a prediction and the real run must see alike."""
    predicted, real, found = watch(function, fits="fp16"), watch(function), []
    plain = jax.jit(function)
    for case in cases:
        result, report = predicted(*jax.device_put(case))
        narrow, real_report = real(*jax.device_put(halved(case)))
        first = real_report.first
        assert (report.first, report.unsure) == (first, [])
        assert first or all(np.isfinite(x).all() for x in jax.tree.leaves(narrow))
        for got, expected in zip(*map(jax.tree.leaves, (result, plain(*case)))):
            np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-5)
        found.append(first is not None)
    return found


@pytest.mark.parametrize(
    "seeds", [range(2), pytest.param(range(2, 14), marks=pytest.mark.whole)], ids=str
)
def test_generated_programs(seeds):
    found = []
    for seed in seeds:
        a, b = np.float32(np.random.default_rng(seed).normal(size=(2, 4, 4)))
        found += agrees(generated(seed), *((a * k, b * k) for k in (1e-4, 0.5, 8, 300)))
    assert 0.2 < np.mean(found) < 0.8


class Attention(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(8)(nn.gelu(nn.Dense(8)(nn.RMSNorm()(x))))


MODELS = {
    "attention": Attention(),
    "convolution": nn.Sequential([nn.Conv(8, (3,)), nn.GroupNorm(2), nn.swish, nn.Conv(8, (3,))]),
    "recurrent": nn.Sequential([nn.Dense(8), nn.Dense(8), nn.RNN(nn.GRUCell(8))]),
}


@pytest.mark.whole
@pytest.mark.parametrize(
    ("name", "backward"),
    [("convolution", False), ("attention", True), ("recurrent", False)],
)
def test_flax_models_whose_weights_grow_until_they_break(name, backward):
    model, x = MODELS[name], np.float32(np.random.default_rng(0).normal(size=(2, 4, 8)))
    shapes, rng = jax.eval_shape(model.init, jax.random.key(0), x), np.random.default_rng(1)
    params = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / 3), shapes)
    function = (
        jax.value_and_grad(lambda p, x: model.apply(p, x).mean()) if backward else model.apply
    )
    cases = [(jax.tree.map(lambda w, k=k: w * k, params), x) for k in (1, 10, 100, 3000)]
    found = agrees(function, *cases)
    assert (found[0], found[-1]) == (False, True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_whose_mask_is_added_to_an_overflow(dtype):
    q = jnp.full((4, 64), 40.0)
    result, report = watch(masked, fits="fp16")(*[q if dtype == "float32" else q.astype(dtype)] * 2)
    assert np.isfinite(np.float32(result)).all()
    assert (report.first.op, report.first.magnitude) == ("dot_general", 102400)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.whole)])
def test_an_epsilon_that_vanishes(dtype):
    def first(function):
        return watch(function, fits="fp16")(jnp.zeros(2, dtype))[1]

    assert "epsilon" in str(first(lambda p: jnp.log(p + 1e-8)))
    assert first(lambda x: x / jnp.maximum(jnp.linalg.norm(x), 1e-12)).first.detail == "0/0"
    assert first(lambda p: jnp.log(p + jnp.finfo(p.dtype).tiny)).first is None


def test_a_cast_whose_dtype_is_chosen():
    def square(x, wide):
        return x.astype(jnp.float32 if wide else x.dtype) ** 2

    reports = [watch(square, fits="fp16")(jnp.array(300.0), wide)[1] for wide in (False, True)]
    assert [(each.first is None, each.unsure) for each in reports] == [(False, []), (True, [])]


def test_a_model_that_names_bfloat16_is_asked_about_float16():
    model = nn.Dense(1, dtype=jnp.bfloat16, use_bias=False)
    params, x = {"params": {"kernel": jnp.full((2, 1), 200.0)}}, jnp.full(2, 200.0)
    assert watch(model.apply, fits="fp16")(params, x)[1].first.magnitude == 80000


@pytest.mark.parametrize(
    ("fits", "largest"),
    [
        ("e4m3", 20),
        ("e2m1", 2),
        (lowbit.Format(5, 12), 250),
        pytest.param(lowbit.Format(4, 9), 15, marks=pytest.mark.whole),
    ],
    ids=str,
)
def test_formats_that_jax_does_not_compute_in(fits, largest):
    watched = watch(lambda x: jax.nn.softmax(jnp.where(x > 0, x * x, -jnp.inf)), fits=fits)
    assert watched(jnp.float32([largest, 0]))[1].first is None
    assert watched(jnp.float32([largest * 1.5, 0]))[1].first.op == "mul"


WEIGHT = jnp.full(2, 300.0)


class Holder:
    weight = jnp.full(2, 300, jnp.float32)

    def __init__(self):
        self.params = {"w": [WEIGHT]}

    def apply(self, x):
        return x * self.params["w"][0]


def by_name(x):
    return x * WEIGHT


HOLDING = {
    "a global": by_name,
    "a function in a function": lambda x: jax.vmap(jax.checkpoint(by_name))(x[None]),
    "a jitted function": jax.jit(by_name),
    "a method": Holder().apply,
    "a partial": functools.partial(lambda p, x: x * p.w, types.SimpleNamespace(w=WEIGHT)),
    "a default from NumPy": lambda x, w=np.float32([300, 300]): x * w,  # noqa: B008
    "an Equinox module": eqx.filter_jit(eqx.Partial(jnp.multiply, WEIGHT)),
}


@pytest.mark.parametrize("name", HOLDING)
def test_weights_that_the_function_holds_are_converted(name):
    result, report = watch(HOLDING[name], fits="fp16")(WEIGHT)
    assert (result.dtype, report.first.magnitude, WEIGHT.dtype) == ("float32", 90000, "float32")


def test_weights_that_are_rebound_or_do_not_fit():
    params = {"w": WEIGHT / 300}
    watched = watch(lambda x: x * params["w"], fits="fp16")
    assert watched(WEIGHT)[1].first is None
    params["w"] = WEIGHT * 300
    assert watched(WEIGHT)[1].first.detail == "params['w'] does not fit"


def test_weights_out_of_reach_leave_it_unsure():
    def program(x):
        return x * Holder.weight

    report = watch(program, fits="fp16")(WEIGHT)[1]
    assert [doubt.source for doubt in report.unsure] == [line_of(program, "Holder")]
    assert str(report).startswith("No verdict")


def test_a_function_that_has_no_float16_form():
    def program(x):
        return lax.mul(x, jnp.full(2, 300, jnp.float32))

    report = watch(program, fits="fp16")(WEIGHT)[1]
    assert report.first.magnitude == 90000
    assert "can't be traced in float16" in str(report)
    assert watch(lambda n: jnp.exp(n * 1.0), fits="fp16")(jnp.arange(20))[1].first.op == "exp"


def test_state_effects_and_python_draws_are_those_of_one_run():
    class Model(nnx.Module):
        def __init__(self):
            self.norm = nnx.BatchNorm(2, rngs=nnx.Rngs(0))
            self.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(1))

        def __call__(self, x):
            io_callback(logged.append, None, x[0, 0])
            return self.drop(self.norm(x)) * random.random()

    logged, x, plain, watched = [], jnp.arange(8.0).reshape(4, 2), Model(), Model()
    random.seed(0)
    expected, after = nnx.jit(Model.__call__)(plain, x), random.getstate()
    random.seed(0)
    result, report = watch(lambda: watched(x), fits="fp16")()
    jax.effects_barrier()
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    assert (len(logged), random.getstate(), report.unsure) == (2, after, [])
    assert watched.norm.var[...].tolist() == pytest.approx(plain.norm.var[...].tolist())
    assert sum(jax.tree.leaves(nnx.state(watched.drop, nnx.RngCount))) == 1


def test_callbacks_leave_it_unsure():
    calls = []

    def same(x):
        calls.append(x)
        return x

    result, report = watch(lambda x: io_callback(same, x, x), fits="fp16")(WEIGHT)
    assert (result.tolist(), len(calls)) == ([300, 300], 1)
    assert [doubt.op for doubt in report.unsure] == ["io_callback"]
    opaque = watch(lambda x: jax.pure_callback(same, x, x))
    assert (len(opaque(halved(WEIGHT))[1].unsure), opaque(WEIGHT)[1].unsure) == (1, [])


def test_a_check_that_only_the_narrow_run_fails():
    def program(x):
        return eqx.error_if(x, (x + 0.01 == x).any(), "no progress")

    result, report = watch(program, fits="fp16")(WEIGHT)
    assert (result.tolist(), "raises" in report.unsure[0].reason) == ([300, 300], True)


def test_a_loop_that_would_never_end():
    def count(t):
        return lax.while_loop(lambda t: t < 2100, lambda t: t + 1, t)

    result, report = watch(count, fits="fp16")(jnp.float32(2000))
    assert (result, [doubt.op for doubt in report.unsure]) == (2100, ["while"])


@pytest.mark.parametrize("make", [optax.adam, optax.rmsprop, optim.adamw])
def test_the_epsilon_of_an_optimizer(make):
    """Some optimizers of optax refuse float16 for that reason, which is harm too."""
    optimizer, params = make(1e-3), jnp.ones(2)

    def step(params, state, gradients):
        return optax.apply_updates(params, optimizer.update(gradients, state, params)[0])

    report = watch(step, fits="fp16")(params, optimizer.init(params), jnp.array([0, 1.0]))[1]
    warns = make is not optim.adamw
    assert (bool(report.first), " eps" in str(report), report.unsure) == (warns, warns, [])
    assert not warns or report.first.source == line_of(step, ".update(")


def test_an_embedding_follows_its_table_unless_it_names_a_dtype():
    def report(**options):
        options.update(embedding_init=nnx.initializers.constant(300), rngs=nnx.Rngs(0))
        model = nnx.Sequential(nnx.Embed(2, 2, **options), lambda x: x @ x)
        return watch(model, fits="fp16")(jnp.arange(2))[1]

    assert report().first.magnitude == 180000
    assert "1 of 1 matrix products stay wide" in str(report(dtype=jnp.float32))


@pytest.mark.parametrize("kind", ["linen", pytest.param("nnx", marks=pytest.mark.whole)])
def test_a_dtype_setting_that_may_be_changed_with_the_weights(kind):
    options = {"dtype": jnp.float32, "kernel_init": nn.initializers.constant(200)}
    if kind == "linen":
        dense = nn.Dense(1, **options)
        model = functools.partial(dense.apply, dense.init(jax.random.key(0), WEIGHT))
    else:
        model = nnx.Linear(2, 1, **options, rngs=nnx.Rngs(0))
    watched = watch(model, fits="fp16")
    healthy, report = watched(WEIGHT / 300)[1], watched(WEIGHT)[1]
    assert (healthy.first, healthy.unsure, report.first) == (None, [], None)
    assert [(x.op, "120000" in x.reason) for x in report.unsure] == [("dot_general", True)]


def test_the_scales_of_a_packed_weight_are_not_converted():
    weight = lowbit.quantize(jnp.full((2, 16), 1e-2), "nvfp4")
    report = watch(lowbit.linear, fits="fp16")(jnp.full(16, 6e4), weight)[1]
    assert (report.events, report.unsure, "traced" in str(report)) == ([], [], False)
