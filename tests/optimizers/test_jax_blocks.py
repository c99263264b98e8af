"""`adamw(state_bits=8)` in JAX: its values, its size, and states of other kinds."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from lowbit import _native
from lowbit.jax_backend.optim import adamw
from tests.optimizers import reference
from tests.optimizers.reference import BF16, problem
from tests.optimizers.test_jax import agreement, assert_identical, nearest, stepper
from tests.rounding.reference import random_bits


def run(optimizer, weights, gradients, state=None):
    step, state = stepper(optimizer, nearest), state or optimizer.init(weights)
    for gradient in gradients:
        weights, state = step(weights, state, gradient, 0)
    return weights, state


def moments_of(state, row):
    return [reference.moment_of(state[0][1 + i], state[0][3 + i], row, 1 + i) for i in range(2)]


@pytest.mark.parametrize(
    ("dtype", "shape", "row"),
    [
        ("bfloat16", (200, 331), 331),
        pytest.param("float16", (5, 6, 3, 3), 54, marks=pytest.mark.whole),
        pytest.param("float32", (70, 8), 560, marks=pytest.mark.whole),
    ],
)
def test_against_the_reference_and_the_same_on_every_path(use_isa, dtype, shape, row):
    """The order of operations differs in float32's last place, which decides a rare rounding."""
    weights, gradients = problem(shape, dtype)
    results = []
    for isa in _native.choices():
        use_isa(isa)
        results.append(
            run(adamw(1e-3, weight_decay=1e-2, seed=9, state_bits=8), weights, gradients)
        )
        assert_identical(results[-1], results[0])

    def random(step):
        return random_bits(shape, reference.step_key(9, step), reference.offset_of_path())

    (got, state), expected = results[0], reference.adamw_in_blocks(weights, gradients, random, row)
    assert np.isclose(np.float32(got), np.float32(expected[0]), 0, 1e-6).mean() > 0.995
    assert min(map(agreement, moments_of(state, row), expected[1:])) > 0.995
    assert sum(x.nbytes for x in jax.tree.leaves(state)) <= 2.08 * weights.size + 8


def test_it_resumes_bit_for_bit_and_checks_its_version():
    from flax import serialization

    weights, gradients = problem((9, 40), "bfloat16", 4)
    optimizer = adamw(optax.linear_schedule(1e-2, 0, 9), mask=lambda _: True, state_bits=8)
    middle, state = run(optimizer, weights, gradients[:2])
    data = pickle.dumps(jax.device_get(state), 2)
    assert data.count(b"lowbit") == data.count(b"lowbit.jax_backend.optim\nAdamState8") == 1
    expected = run(optimizer, weights, gradients)
    restored = serialization.from_bytes(optimizer.init(weights), serialization.to_bytes(state))
    for each in (pickle.loads(data), restored):
        assert_identical(run(optimizer, middle, gradients[2:], each), expected)

    newer = (state[0]._replace(version=jnp.int32(2)), *state[1:])
    with pytest.raises(ValueError, match="has version 2"):
        optimizer.update(gradients[2], newer, middle)
    assert jnp.isnan(run(optimizer, middle, gradients[2:3], newer)[0]).all()


def test_states_of_the_other_kind_are_converted():
    weights, gradients = problem((9, 64), "float32", 4)
    middle, state = run(optax.adamw(1e-2), weights, gradients[:2])
    expected, _ = run(optax.adamw(1e-2), weights, gradients)
    middle, state = run(adamw(1e-2, state_bits=8), middle, gradients[2:3], state)
    assert (state[0].count, state[0].mu_codes.dtype) == (3, jnp.uint8)
    got, state = run(adamw(1e-2), middle, gradients[3:], state)
    assert (state[0].count, state[0].mu.dtype) == (4, jnp.float32)
    np.testing.assert_allclose(got, expected, atol=2e-3)


def test_trouble_stays_visible_and_small_gradients_take_no_wild_step():
    gradients = np.zeros((30, 4, 32), np.float32)
    gradients[0] = 10.0 ** np.linspace(-7, 3, 32)
    gradients[0, 0, 0], gradients[0, 1, 0] = np.inf, np.nan
    weights = np.zeros((4, 32), np.float32)
    got, _ = run(adamw(1.0, state_bits=8), weights, gradients)
    assert jnp.isnan(got).tolist() == [[True] * 32] * 2 + [[False] * 32] * 2
    assert (
        jnp.abs(got[2:]).max()
        < 1.5 * jnp.abs(run(optax.adamw(1.0), weights, gradients)[0][2:]).max()
    )


@pytest.mark.whole
def test_vmap_gradients_and_injected_hyperparameters():
    params = jnp.ones(64, BF16)

    @jax.jit
    def after(rate, seed, make=adamw):
        optimizer = make(rate, weight_decay=0, seed=seed, state_bits=8)
        updates, state = optimizer.update(params, optimizer.init(params), params)
        return params + updates, state

    batched = jax.vmap(after)(jnp.array([1e-2, 1e-3]), jnp.arange(2))
    assert_identical(jax.tree.map(lambda x: x[1], batched), after(1e-3, 1))
    slope = jax.grad(lambda rate: after(rate, 0)[0].astype(float).sum())(1e-3)
    assert slope == pytest.approx(-64, rel=1e-3)
    injected = optax.inject_hyperparams(adamw, hyperparam_dtype=jnp.float32)
    got, _ = run(injected(1e-3, weight_decay=0, seed=1, state_bits=8), params, [params])
    assert_identical(got, after(1e-3, 1)[0])


def test_bad_input():
    params, optimizer = jnp.ones((4, 64)), adamw(1e-3, state_bits=8)
    state = optimizer.init(params)
    for call, message in [
        (lambda: adamw(1e-3, state_bits=4), "state_bits must be 8"),
        (lambda: adamw(1e-3, mu_dtype=BF16, state_bits=8), "pass only one"),
        (lambda: optimizer.init(jnp.ones(3, jnp.complex64)), "real float parameters"),
        (lambda: optimizer.update(params.T, state, params.T), "take the state from"),
        (lambda: adamw(jnp.ones(64), state_bits=8).update(params, state, params), "scalar"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
