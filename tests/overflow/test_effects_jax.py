"""What a function does in Python happens once under `fits=` and `drift`, in both of its traces."""

import collections
import functools
import itertools
import threading
import types
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lowbit import drift, watch

X = np.float32([300, 2])
CALLS = 0


def careful(x):
    """It is healthy in float16, which only a trace in float16 shows."""
    wide = x.astype(jnp.float32)
    return (wide * wide / 1e3).astype(x.dtype)


def in_a_list():
    calls = []
    return lambda x: careful(x) * (calls.append(1) or len(calls)), calls.__len__


def in_a_cell():
    calls = 0

    def fn(x):
        nonlocal calls
        calls += 1
        return careful(x) * calls

    return jax.jit(jax.checkpoint(fn)), lambda: calls


def in_a_global_beside_a_model():
    global CALLS, MODEL
    CALLS, MODEL = 0, nnx.Sequential(careful)

    def fn(x):
        global CALLS
        CALLS += 1
        return MODEL(x) * CALLS

    return fn, lambda: CALLS


def in_collections():
    seen, counts = collections.deque(), collections.Counter()

    def fn(state, x):
        state.calls += 1
        seen.append(1)
        counts["calls"] += 1
        return careful(x) * state.calls * len(seen) * counts["calls"]

    state = types.SimpleNamespace(calls=0, model=nnx.Sequential())
    return functools.partial(fn, state), lambda: state.calls * len(seen) * counts["calls"]


def in_iterators():
    numbers, batches = itertools.count(1), (i for i in (1, 2, 3))
    return (
        lambda x: careful(x) * next(numbers) * next(batches),
        lambda: (next(numbers) - 1) * (next(batches) - 1),
    )


def in_a_class():
    class Counted:
        calls = 0

        def __call__(self, x):
            Counted.calls += 1
            return careful(x) * self.calls

    return Counted(), lambda: Counted.calls


def in_a_method(base):
    calls = []

    class Model(base):
        def __call__(self, x):
            calls.append(1)
            return careful(x) * len(calls)

    return (functools.partial(Model().apply, {}) if base is nn.Module else Model()), calls.__len__


def in_an_nnx_attribute():
    class Model(nnx.Module):
        calls = 0

        def __call__(self, x):
            self.calls += 1
            return careful(x) * self.calls

    model = Model()
    return model, lambda: model.calls


def in_a_mock():
    fn = mock.Mock(side_effect=careful)
    return fn, lambda: fn.call_count


def in_nnx_rngs():
    rngs = nnx.Rngs(0)
    return lambda x: careful(x) * (jax.random.normal(rngs()) < 9), lambda: rngs.default.count[...]


COUNTERS = [in_a_list, in_a_cell, in_a_global_beside_a_model, in_collections, in_iterators]
COUNTERS += [in_a_class, in_an_nnx_attribute, in_a_mock, in_nnx_rngs]
COUNTERS += [functools.partial(in_a_method, x) for x in (nn.Module, nnx.Module, eqx.Module)]


@pytest.mark.parametrize("make", COUNTERS)
def test_a_counter_advances_once(make):
    fn, count = make()
    result, report = watch(fn, fits="fp16")(jnp.asarray(X))
    assert (result.tolist(), count()) == (pytest.approx([90, 0.004]), 1)
    assert (report.events, report.unsure, "rounded" in str(report)) == ([], [], False)


@pytest.mark.whole
@pytest.mark.parametrize("make", COUNTERS)
def test_both_traces_see_the_same_count(make):
    fn, count = make()
    assert (drift(fn, "fp16")(jnp.asarray(X))[1].error < 1e-3, count()) == (True, 1)


def test_an_argument_that_is_no_pytree_and_a_print(capsys):
    class Trainer:
        def __init__(self):
            self.steps, self.weight = 0, jnp.asarray(X)

    def step(trainer, x):
        trainer.steps += 1
        print("step", trainer.steps)
        return trainer.weight * x

    trainer = Trainer()
    report = watch(step, fits="fp16")(trainer, jnp.asarray(X))[1]
    assert (report.first.magnitude, trainer.steps) == (90000, 1)
    assert capsys.readouterr().out == "step 1\n"


def test_another_thread_keeps_its_method_meanwhile():
    calls = []

    class Model:
        def note(self, name):
            calls.append(name)

        def __call__(self, x):
            self.note("traced")
            if x.dtype == jnp.float16:
                other = threading.Thread(target=self.note, args=["other"])
                other.start()
                other.join()
            return x

    note = Model.note
    watch(Model(), fits="fp16")(jnp.asarray(X))
    assert (calls, Model.note) == (["traced", "other"], note)


class Noisy(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.Dropout(0.5, deterministic=False)(careful(x)))


def test_a_bound_linen_module():
    def bound(dtype):
        dense = {"kernel": jnp.full((64, 2), 1.003, dtype), "bias": jnp.zeros(2, dtype)}
        model = Noisy().bind({"params": {"Dense_0": dense}}, rngs={"dropout": jax.random.key(0)})
        jax.eval_shape(model, x)  # Its next mask is not its first.
        return model

    x = np.linspace(1, 256, 64, dtype="float32")
    result, report = drift(bound("float32"), "bf16")(x)
    narrow = jax.jit(bound("bfloat16").__call__)(x.astype(jnp.bfloat16))
    error = np.linalg.norm(np.float32(narrow) - result) / np.linalg.norm(result)
    assert (report.error, report.unsure) == (pytest.approx(error, rel=0.01), [])
    assert 0 < error < 0.01
    assert "rounded" not in str(report)
