"""Naming NNX modules replaces their `__call__` for a while. No other thread may notice."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from lowbit import watch

X = jnp.float16(300)


class Square(nnx.Module):
    def __call__(self, x, meanwhile=lambda: None):
        meanwhile()
        return x * x


OWN_CALL = Square.__call__


def module_of(meanwhile):
    return watch(lambda model, x: model(x, meanwhile))(Square(), X)[1].first.module


def test_two_threads_watch_one_class_and_end_in_the_order_that_they_began():
    first_inside, second_inside = threading.Event(), threading.Event()

    def wait_for_the_second():
        first_inside.set()
        assert second_inside.wait(60)

    def outlast_the_first():
        second_inside.set()
        first.result(60)

    with ThreadPoolExecutor() as pool:
        first = pool.submit(module_of, wait_for_the_second)
        assert first_inside.wait(60)
        assert (module_of(outlast_the_first), first.result()) == ("Square", "Square")
    assert Square.__call__ is OWN_CALL


def test_a_thread_that_does_not_watch_gets_no_scopes():
    found = []

    def trace_elsewhere():
        with ThreadPoolExecutor() as pool:
            found.extend(pool.submit(jax.make_jaxpr(lambda x: Square()(x)), X).result(60).eqns)

    assert module_of(trace_elsewhere) == "Square"
    assert [str(equation.source_info.name_stack) for equation in found] == [""]


def test_an_interrupted_trace_restores_the_class():
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        module_of(interrupt)
    assert Square.__call__ is OWN_CALL
