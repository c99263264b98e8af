"""The wrappers of JAX's functions: their scope, and a JAX that lacks some."""

import math
import threading
import warnings

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from lowbit import stabilize
from lowbit.jax_backend import _internals
from lowbit.jax_backend._stable import _substitutes
from tests.stable.values import assert_near

needs_trace_keys = pytest.mark.skipif(
    not hasattr(jax, "make_user_context"), reason="this JAX rounds constants before lowbit can look"
)
TINY = mpmath.mpf("1e-60")
CLOSED_OVER = np.array([1.0, 1e-60])


@needs_trace_keys
def test_plain_jax_is_left_as_it_was():
    scaled, x, seen = jax.jit(lambda x: x * CLOSED_OVER), jnp.ones(2), []
    before = [table[key] for _, table, key in _internals.replaceable()[0]]

    def beside_another_thread(x):
        other = threading.Thread(target=lambda: seen.append(jax.make_jaxpr(jnp.array)(CLOSED_OVER)))
        other.start()
        other.join()
        return scaled(x)

    assert scaled(x).tolist() == [1, 0]
    assert_near(stabilize(beside_another_thread)(x), [1, TINY], 1e-7)
    with pytest.raises(ZeroDivisionError):
        stabilize(lambda x: 1 / 0)(x)
    assert scaled(x).tolist() == [1, 0]
    assert before == [table[key] for _, table, key in _internals.replaceable()[0]]
    assert len(seen) == 1


@pytest.fixture
def changed_jax(monkeypatch):
    def forget():
        _internals.replaceable.cache_clear()
        _substitutes.warn_if_incomplete.cache_clear()

    forget()
    yield monkeypatch
    forget()


def warnings_of_two_calls(function, x):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        found = [stabilize(function)(x) for _ in range(2)]
    return found[0], [str(each.message) for each in seen]


@needs_trace_keys
def test_this_jax_has_all_that_is_wrapped(changed_jax):
    assert warnings_of_two_calls(jnp.negative, jnp.ones(2))[1] == []


def test_a_jax_that_rounds_constants_is_named_once(changed_jax):
    changed_jax.setattr(_substitutes, "_key", None)
    (message,) = warnings_of_two_calls(jnp.negative, jnp.ones(2))[1]
    assert "lacks jax.make_user_context" in message


@needs_trace_keys
def test_a_renamed_step_of_expm_is_named_and_the_others_are_left_alone(changed_jax):
    renamed = [(r, m, name.replace("_calc_P_Q", "gone")) for r, m, name in _internals._REPLACEABLE]
    changed_jax.setattr(_internals, "_REPLACEABLE", renamed)
    (message,) = warnings_of_two_calls(jnp.negative, jnp.ones(2))[1]
    assert "lacks jax._src.scipy.linalg.gone" in message
    with _substitutes.substituted():
        found = jax.scipy.linalg.expm(jnp.full((1, 1), 0.5))
    jax.clear_caches()  # They hold that trace.
    assert found.item() == pytest.approx(math.exp(0.5))
