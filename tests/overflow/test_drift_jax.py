"""`drift` in JAX. The oracle is the function itself, run one operation at a time in each dtype."""

import json
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import lowbit
from lowbit import drift
from lowbit.jax_backend._overflow import _drifter
from tests.overflow.watching import line_of

BF16 = jnp.bfloat16


def normal(*shape):
    return jnp.asarray(np.random.default_rng(0).normal(size=shape), jnp.float32)


def error(narrow, wide):
    narrow, wide = (
        np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(nest)])
        for nest in (narrow, wide)
    )
    return np.linalg.norm(narrow - wide) / np.linalg.norm(wide)


def rotary(positions, rates):
    angles = positions[:, None] * rates
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)


def test_rotary_angles():
    given = jnp.arange(4096.0), 1e4 ** -np.linspace(0, 1, 8, dtype="float32")
    result, report = drift(rotary, BF16)(*given)
    np.testing.assert_allclose(result, rotary(*given), atol=1e-6)
    assert report.error == pytest.approx(error(rotary(*(x.astype(BF16) for x in given)), result))
    assert report.worst.op in ("cos", "sin")
    assert (report.worst.cause.source, report.first) == (line_of(rotary, "angles ="), None)
    assert json.loads(report.to_json())["worst"]["op"] == report.worst.op
    assert pickle.loads(pickle.dumps(report)).rows == report.rows


def variance(x):
    squares = (x * x).mean()
    return squares - x.mean() ** 2


@pytest.mark.parametrize(
    "dtype",
    [
        "bf16",
        "e5m2",
        *(pytest.param(x, marks=pytest.mark.whole) for x in ("fp16", lowbit.Format(8, 10))),
    ],
    ids=str,
)
def test_cancellation(dtype):
    def program(x):
        unused = jnp.cos(x * 1000)  # noqa: F841
        return variance(x)

    report = drift(program, dtype)(normal(64) + 200)[1]
    assert (report.worst.op, report.worst.source) == ("sub", line_of(variance, "return"))
    assert report.error == pytest.approx(report.worst.after, rel=1e-3)
    assert "cos" not in [row.op for row in report.rows]


def update(w):
    w = w + 0.002
    return jnp.maximum(w * 1, 0)


LOOPS = {
    "python": (lambda w: [w := update(w) for _ in range(20)][-1], 20),
    "short": (lambda w: lax.fori_loop(0, 50, lambda _, w: update(w), w), 50),
    "long": (lambda w: lax.scan(lambda w, _: (update(w), w), w, length=500)[0], 500),
    "while": (
        lambda w: lax.while_loop(lambda s: s[0] < 500, lambda s: (s[0] + 1, update(s[1])), (0, w))[
            1
        ],
        500,
    ),
    "nested": (
        lambda w: lax.fori_loop(
            0, 70, lambda _, w: lax.fori_loop(0, 9, lambda _, w: update(w), w), w
        ),
        630,
    ),
}


@pytest.mark.parametrize(
    "name",
    [
        "long",
        "while",
        *(pytest.param(x, marks=pytest.mark.whole) for x in ("python", "short", "nested")),
    ],
)
def test_an_absorbed_sum_is_summed_over_its_runs(name):
    loop, runs = LOOPS[name]
    report = drift(lambda w: loop(w) * 1.003, BF16)(jnp.ones(3))[1]
    lost = 1 - 1 / (1 + 0.002 * runs)
    assert (report.worst.source, report.worst.runs) == (line_of(update, "+"), runs)
    assert (report.worst.added, report.error) == pytest.approx((lost, lost), abs=0.005)


def test_branches_that_agree_and_that_part():
    def program(x, y):
        return lax.cond(x + 1 > 257.5, jnp.cos, variance_of, y)

    def variance_of(y):
        return variance(y) + 0 * y

    drifted, y = drift(program, BF16), normal(8) + 200
    assert drifted(jnp.float32(0), y)[1].worst.op == "sub"
    report = drifted(jnp.float32(256.9), y)[1]
    assert "takes another branch" in str(report)
    assert "cond" in [row.op for row in report.rows]


def test_a_loop_that_stalls():
    report = drift(lambda t: lax.while_loop(lambda t: t < 400, lambda t: t + 1, t), BF16)(
        jnp.float32(0)
    )[1]
    assert report.error == pytest.approx(1 - 256 / 400)
    assert [doubt.op for doubt in report.unsure] == ["while"]


def test_the_backward_pass():
    def loss(x):
        y = x * 3.1
        return jnp.sin(y).sum()

    x = jnp.linspace(0, 1000, 50)
    result, report = drift(jax.grad(loss), BF16)(x)
    assert report.error == pytest.approx(error(jax.grad(loss)(x.astype(BF16)), result))
    worst = report.worst
    assert (worst.phase, worst.source) == ("backward", line_of(loss, "sin"))
    assert (worst.cause.phase, worst.cause.source) == ("forward", line_of(loss, "3.1"))


def test_the_rounding_of_a_cast_back_is_a_cause():
    def program(x):
        angles = x.astype(jnp.float32).T * 3.1
        narrow = angles.astype(x.dtype)
        return jnp.cos(narrow)

    worst = drift(program, BF16)(jnp.arange(200.0).reshape(10, 20))[1].worst
    assert (worst.op, worst.cause.source) == ("cos", line_of(program, "narrow ="))


def test_the_first_harm_of_the_narrow_run():
    result, report = drift(lambda x: x * lax.rsqrt((x * x).mean()), "fp16")(jnp.full(2, 300.0))
    assert (result.tolist(), report.error) == (pytest.approx([1, 1]), 1)
    assert (report.first.op, report.first.magnitude) == ("mul", 90000)


def test_both_runs_have_the_same_draws():
    rng = np.random.default_rng(0)

    def program(x, key):
        noise = jax.random.normal(key, x.shape, x.dtype) + np.random.rand() + rng.random()
        return x + noise, jax.random.categorical(key, x * 0)

    report = drift(program, BF16)(normal(4, 64), jax.random.key(0))[1]
    assert 0 < report.error < 0.01


def test_kernels_that_16_bits_lack():
    def program(a):
        return jnp.linalg.solve(a @ a.T + jnp.eye(4, dtype=a.dtype), a), abs(jnp.fft.fft(a))

    report = drift(program, BF16)(normal(4, 4))[1]
    assert (1e-4 < report.error < 0.05, report.first, report.unsure) == (True, None, [])


class Variance(nnx.Module):
    def __call__(self, x):
        return (x * x).mean(-1) - x.mean(-1) ** 2


class Flax(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm, self.drop = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.up = nnx.Linear(8, 8, bias_init=nnx.initializers.constant(100), rngs=rngs)
        self.spread = Variance()

    def __call__(self, x):
        return self.spread(self.up(self.drop(self.norm(x))))


def test_an_nnx_model_that_a_helper_holds():
    model, plain, x = Flax(), Flax(), normal(4, 8)

    def helper(x):
        return model(x)

    result, report = drift(lambda x: helper(x), BF16)(x)
    np.testing.assert_allclose(result, nnx.jit(Flax.__call__)(plain, x), atol=0.01)
    assert (report.worst.module, report.worst.op, report.unsure) == ("Flax/spread", "sub", [])
    assert model.norm.mean[...].tolist() == pytest.approx(plain.norm.mean[...].tolist())
    draws, expected = (jax.tree.leaves(nnx.state(x, nnx.RngCount)) for x in (model, plain))
    assert (model.up.kernel[...].dtype, draws) == ("float32", expected)


class Spread(eqx.Module):
    shift: jax.Array

    def __call__(self, x):
        return variance(x + self.shift)


@pytest.mark.parametrize("held", [False, True])
def test_an_equinox_model(held):
    layers = [eqx.nn.Identity(), Spread(jnp.full(8, 100.0))]
    model, x = eqx.nn.Sequential([eqx.nn.Lambda(layer) for layer in layers]), normal(4, 8)
    call = (lambda x: jax.vmap(model)(x), x) if held else (lambda m, x: jax.vmap(m)(x), model, x)
    worst = drift(call[0], BF16)(*call[1:])[1].worst
    assert (worst.module, worst.op) == ("Sequential/layers/1/fn", "sub")


def test_what_is_kept_does_not_grow_with_the_arrays_or_the_turns(monkeypatch):
    sizes, analysis = [], _drifter._analysis

    def measured(result, plan, wide, outputs, notes):
        sizes.append(sum(x.nbytes for x in jax.tree.leaves((wide, notes))))
        return analysis(result, plan, wide, outputs, notes)

    monkeypatch.setattr(_drifter, "_analysis", measured)
    for size, turns in ((4096, 100), (40960, 1000)):
        drift(lambda w, n: lax.fori_loop(0, n, lambda _, w: w + 1, w), BF16)(normal(size), turns)
    assert sizes[0] == sizes[1]


def test_what_it_cannot_do_is_named():
    with pytest.raises(TypeError, match="outside of jit"):
        jax.jit(drift(jnp.cos, BF16))(jnp.ones(2))
    assert "nothing to compare" in str(drift(lambda x: None, BF16)(jnp.ones(2))[1])
    assert "no float argument" in str(drift(jnp.cos, BF16)(jnp.arange(3))[1])
