"""A JAX that lacks one of the private names that lowbit reads loses only what needs that name."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from lowbit import encode, stabilize, watch
from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import MissingInternal

X = jnp.float16(300)
FEATURES = [lambda fn: watch(fn)(X)[0], lambda fn: stabilize(fn)(X).to_array()]


@pytest.fixture(autouse=True)
def _checked_afresh():
    checks = _internals.check_calls, _internals.check_name_stacks, _internals.missing_details
    for check in checks:
        check.cache_clear()
    yield
    for check in checks:
        check.cache_clear()


def without(monkeypatch, *names):
    """Hides equation parameters from lowbit, though not from JAX."""
    read = _internals._parameter

    def parameter(params, *wanted):
        return read({key: value for key, value in params.items() if key not in names}, *wanted)

    monkeypatch.setattr(_internals, "_parameter", parameter)


@pytest.mark.parametrize("run", FEATURES)
@pytest.mark.parametrize(
    ("names", "function"),
    [
        (["num_carry", "ft_in"], lambda x: lax.scan(lambda c, _: (-c, None), x, length=2)[0]),
        (["cond_nconsts"], lambda x: lax.while_loop(lambda c: c > 0, jnp.negative, x)),
        (["branches"], lambda x: lax.cond(x > 0, jnp.negative, jnp.abs, x)),
    ],
)
def test_a_missing_parameter_costs_only_the_programs_that_have_it(
    monkeypatch, run, names, function
):
    without(monkeypatch, *names)
    with pytest.raises(MissingInternal, match=names[0]):
        run(function)
    assert run(jnp.negative) == -300


@pytest.mark.parametrize("run", FEATURES)
def test_a_renamed_call_is_not_taken_for_an_operation(monkeypatch, run):
    monkeypatch.setattr(_internals, "CALLS", _internals.CALLS - {"jit", "pjit"})
    with pytest.raises(MissingInternal, match="jit"):
        run(jax.jit(lambda x: x * x / x))
    assert encode(jnp.ones(1), "e4m3").tolist() == [0x38]


@pytest.mark.parametrize("name", ["JVP", "TRANSPOSE", "RECOMPUTED"])
def test_a_missing_mark_stops_watch_alone(monkeypatch, name):
    monkeypatch.setattr(_internals, name, getattr(_internals, name)._replace(name="renamed"))
    with pytest.raises(MissingInternal, match="renamed"):
        watch(lambda x: -x)(X)
    assert stabilize(jnp.negative)(X).item() == -300


def test_a_report_says_which_details_it_may_have_wrong(monkeypatch):
    assert _internals.missing_details() == []
    _internals.missing_details.cache_clear()
    monkeypatch.setattr(_internals, "_FUNCTION_FILES", ("moved.py",))
    report = watch(lambda x: x * x)(X)[1]
    assert report.first.op == "mul"
    assert "moved.py" in str(report)


def test_a_missing_attribute_is_named():
    with pytest.raises(MissingInternal, match=r"source_info\.traceback"):
        next(_internals.frames(object(), in_a_call=False))
