"""`stochastic` in JAX: on optax's optimizers and chains, and its refusals."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lowbit.jax_backend.optim import adamw, apply_updates, stochastic
from tests.optimizers import reference
from tests.optimizers.reference import BF16, problem
from tests.optimizers.test_jax import assert_identical
from tests.rounding.reference import random_bits

NAMES = """adabelief adafactor adagrad adam adamax adamw adan amsgrad fromage lamb lion nadam
optimistic_gradient_descent radam rmsprop rprop sgd sign_sgd sm3 yogi"""
OPTIMIZERS = {
    **{name: lambda name=name: getattr(optax, name)(1e-3) for name in NAMES.split()},
    "adadelta": lambda: optax.adadelta(0.1),
    "centered": lambda: optax.rmsprop(1e-3, centered=True, momentum=0.5),
    "factored": lambda: optax.adafactor(1e-3, min_dim_size_to_factor=8),
    "lars": lambda: optax.lars(0.1),
    "novograd": lambda: optax.novograd(1e-2),
    "muon": lambda: optax.contrib.muon(1e-2),
    "clipped": lambda: optax.chain(
        optax.clip_by_global_norm(1.0), optax.adam(1e-3), optax.ema(0.9)
    ),
    "MultiSteps": lambda: optax.MultiSteps(optax.adam(1e-3), 3),
    "if finite": lambda: optax.apply_if_finite(optax.adam(1e-3), 2),
    "injected": lambda: optax.inject_hyperparams(optax.adam)(optax.linear_schedule(1e-3, 0, 50)),
    "masked": lambda: optax.multi_transform(
        {1: optax.adam(1e-3), 2: optax.sgd(0.1)}, {"w": 1, "b": 2}
    ),
    "8 bits": lambda: adamw(1e-3, state_bits=8),
}


def run(optimizer, dtype, steps=30, **extra):
    params = {"w": jnp.ones((64, 48), dtype), "b": jnp.ones(5)}
    drawn = (1 + np.random.default_rng(0).standard_normal((steps, 64, 48))).astype(BF16)

    def step(both, gradient):
        gradients = {"w": gradient.astype(dtype), "b": gradient[0, :5].astype(jnp.float32)}
        updates, state = optimizer.update(gradients, both[1], both[0], **extra)
        return (optax.apply_updates(both[0], updates), state), None

    return jax.jit(lambda: jax.lax.scan(step, (params, optimizer.init(params)), drawn)[0])()


def test_each_follows_float32(sample):
    for number, name in enumerate(sample(OPTIMIZERS, 5)):
        expected, _ = run(OPTIMIZERS[name](), jnp.float32)
        got, state = run(stochastic(OPTIMIZERS[name]()), (BF16, jnp.float16)[number % 2])
        error, moved = np.float64(got["w"]) - expected["w"], (1 - expected["w"]).mean()
        assert abs(error.mean()) < 4 * error.std() / error.size**0.5 + 0.01 * moved < moved, name
        np.testing.assert_allclose(got["b"], expected["b"], 1e-2, err_msg=name)
        large = {x.dtype.name for x in jax.tree.leaves(state) if x.size >= 64 * 48}
        assert large <= {"bfloat16", "uint8"} or name in ("amsgrad", "centered", "MultiSteps"), name


@pytest.mark.parametrize("make", [adamw, optax.adamw])
def test_a_chain_that_scales_the_updates_does_not_freeze(make):
    def chain():
        return optax.chain(
            make(1e-3, weight_decay=0), optax.contrib.reduce_on_plateau(0.1, 9, cooldown=999)
        )

    expected, _ = run(chain(), jnp.float32, 200, value=1.0)
    got, _ = run(stochastic(chain()), BF16, 200, value=1.0)
    assert expected["w"].mean() < 0.985
    assert got["w"].astype(float).mean() == pytest.approx(float(expected["w"].mean()), abs=1e-3)


def test_the_bits_are_the_documented_ones_and_a_pickle_resumes():
    weights, (gradient,) = problem((999,), "float16", 1)
    optimizer, params = stochastic(optax.sgd(2**-7, 0.5), 9), {"w": weights}
    state = pickle.loads(data := pickle.dumps(optimizer.init(params), 2))
    assert data.count(b"lowbit") == data.count(b"lowbit.jax_backend.optim\nStochasticState") == 1
    updates, state = jax.jit(optimizer.update)({"w": gradient}, state, params)

    def written(x, dtype, *path):
        random = random_bits(x.shape, reference.step_key(9, 1), reference.offset_of_path(*path))
        return reference.written(x, dtype, random, 0)

    exact = np.float32(weights) - np.float32(gradient) / 128
    is_far = np.abs(weights) > np.abs(gradient) / 32  # Else the update itself is rounded.
    got = np.asarray(optax.apply_updates(params, updates)["w"])
    assert_identical(got[is_far], written(exact, np.float16, "w")[is_far])
    expected = written(np.float32(gradient), BF16, "inner_state", "0", "trace", "w")
    assert_identical(state.inner_state[0].trace["w"], expected)


def test_float16_steps_keep_their_size_from_optaxs_own_state_too():
    params, optimizer = jnp.zeros(4096, jnp.float16), stochastic(optax.adam(1e-3))
    state, update = optax.adam(1e-3).init(params), jax.jit(optimizer.update)
    for _ in range(10):
        updates, state = update(jnp.full_like(params, 1e-4), state, params)
        assert jnp.abs(updates / -1e-3 - 1).max() < 0.05
        params = params + updates
    assert (params.dtype, state.inner_state[0].nu.dtype) == (jnp.float16, BF16)


@pytest.mark.whole
def test_extra_memory_is_a_few_copies_of_the_largest_parameter():
    optimizer, params = stochastic(optax.adam(1e-3)), [jnp.ones((256, 256), BF16)] * 24

    def step(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    program = jax.jit(step, donate_argnums=(0, 1)).lower(params, optimizer.init(params), params)
    assert program.compile().memory_analysis().temp_size_in_bytes < 8 * 4 * 256 * 256


def test_a_moving_average_follows_float32():
    def step(number, ema):
        return apply_updates(ema, 0.001 * (2 - ema.astype(jnp.float32)), number)

    ema = jax.lax.fori_loop(0, 1000, step, jnp.ones(4096, BF16))
    assert ema.astype(float).mean() == pytest.approx(2 - 0.999**1000, abs=0.004)


def test_refusals():
    params, optimizer = jnp.ones(8, BF16), stochastic(optax.adam(1e-3))
    for call, message in [
        (lambda: stochastic(optax.adam), "must be an optax.GradientTransformation"),
        (lambda: stochastic(optax.sgd(1.0), None), "seed must be an int"),
        (lambda: stochastic(optax.adam(1.0, mu_dtype=BF16)).init(params), r"\[0\].mu to bfloat16"),
        (lambda: optimizer.init(params.astype(jnp.float8_e5m2)), "at least 16 bits"),
        (lambda: optimizer.update(params, optimizer.init(params)), "params is missing"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
