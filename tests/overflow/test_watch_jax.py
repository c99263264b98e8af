"""`watch` inside JAX's transformations and loops, and on Flax models."""

import gc
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

from lowbit import watch
from tests import versions
from tests.overflow.watching import line_of, listed


def half(values):
    return jnp.array(values, jnp.float16)


def by_scan(x, steps=8):
    return lax.scan(lambda c, _: (c * 10, None), x, length=steps)[0]


def by_while(x):
    return lax.while_loop(lambda s: s[0] < 8, lambda s: (s[0] + 1, s[1] * 10), (0, x))[1]


def by_fori(x):
    return lax.fori_loop(0, 8, lambda _, c: c * 10, x)


@pytest.mark.parametrize("loop", [by_scan, by_while, by_fori])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap, jax.checkpoint])
def test_a_loop_names_the_step(loop, wrap):
    result, report = watch(wrap(loop))(half([1.0]))
    assert result.tolist() == [np.inf]
    (event,) = report.events
    assert (event.kind, event.op, event.step, event.harmful) == ("overflow", "mul", 4, True)
    assert (event.magnitude, event.source) == (1e5, line_of(loop, "* 10"))


def test_prediction_and_the_portable_path_in_a_loop(isa):
    result, report = watch(by_scan, fits="fp16")(jnp.ones(2))
    assert result.tolist() == [1e8, 1e8]
    assert (listed(report), report.first.step) == ([("overflow", True)], 4)


def test_a_later_origin_at_a_site_that_passed_a_mask_on():
    def body(carry, x):
        return carry, carry + x

    xs = half([[-np.inf, 0], [-np.inf, 0], [-np.inf, 40000]])
    assert watch(lambda xs: lax.scan(body, half([0, 40000]), xs))(xs)[1].first.step == 2


def test_reversed_and_nested_loops():
    def reverse(xs):
        return lax.scan(lambda c, x: (c, x * x), 0, xs, reverse=True)[1]

    def nested(x):
        return lax.scan(lambda c, _: (by_scan(c, 2), None), x, length=5)[0]

    assert watch(reverse)(half([300, 300, 1, 1, 1]))[1].first.step == 1
    assert watch(nested)(half(1))[1].first.step == 2


def test_events_are_in_order_of_time_not_of_text():
    def body(carry, _):
        return (carry[0] * 4, carry[1] + carry[1]), None

    report = watch(lambda a, b: lax.scan(body, (a, b), length=20)[0])(half(1), half(16384))[1]
    assert [(event.op, event.step) for event in report.events] == [("add", 1), ("mul", 7)]


def test_harm_is_followed_from_step_to_step():
    def program(x, use):
        def body(carry, _):
            grown, other = carry
            return (x * x, use(grown) + other), None

        return lax.scan(body, (x, x), length=3)[0][1]

    assert listed(watch(program)(half(300), jnp.tanh)[1]) == [("overflow", False)]
    assert listed(watch(program)(half(300), lax.rsqrt)[1]) == [("overflow", True)]


@pytest.mark.parametrize(("dtype", "step"), [("float16", 7), ("float32", 37)])
def test_underflow_in_a_loop(dtype, step):
    def chain(a):
        return lax.scan(lambda c, _: (c @ (a * 0.1), None), a, length=60)[0]

    first = watch(chain)(jnp.eye(2, dtype=dtype))[1].first
    assert (first.kind, first.op, first.step) == ("underflow", "dot_general", step)


def test_the_gradient_of_a_loop():
    first = watch(jax.grad(lambda x: by_scan(x, 6)))(half(1e-4))[1].first
    assert (first.phase, first.step, first.source) == ("backward", 1, line_of(by_scan, "* 10"))

    def roots(x):
        return lax.scan(lambda c, _: (jnp.sqrt(c), None), x, length=2)[0]

    first = watch(jax.jit(jax.grad(roots)))(half(0))[1].first
    assert (first.kind, first.phase) == ("divide_by_zero", "backward")


def test_only_the_branch_that_runs_counts():
    def choose(flag, x):
        return lax.cond(flag, lambda: x * x, lambda: x + 1)

    watched = watch(choose)
    assert watched(jnp.array(False), half(300))[1].events == []
    assert watched(jnp.array(True), half(300))[1].first.op == "mul"
    mapped = watch(jax.vmap(choose))
    assert mapped(jnp.array([False, True]), half([300, 1]))[1].first is None
    assert mapped(jnp.array([True, False]), half([300, 1]))[1].first.op == "mul"

    def late(x):
        return lax.fori_loop(0, 9, lambda i, c: choose(i == 5, c), x)

    assert watch(late)(half(300))[1].first.step == 5


def test_a_mapped_while_loop_whose_examples_end_apart():
    def grow(x):
        return lax.while_loop(lambda c: c < 5000, lambda c: c * 10, x)

    result, report = watch(jax.vmap(grow))(half([1, 1000]))
    assert (result.tolist(), report.first) == ([10000, 10000], None)


def test_a_nan_that_ends_a_loop_is_harmful():
    def count(x):
        return lax.while_loop(lambda s: s[1] < 9, lambda s: (s[0] + 1, s[1] / s[1]), (0, x))[0]

    assert watch(count)(half(0))[1].first.detail == "0/0"


def test_logs_do_not_grow_with_the_steps():
    sizes = []
    for steps in (10, 200_000):
        report = watch(by_scan)(half(1), steps)[1]
        sizes.append(sum(leaf.nbytes for leaf in jax.tree.leaves(report)))
        assert report.first.step == 4
    assert sizes[0] == sizes[1]


def test_watch_inside_jit_and_vmap():
    watched = watch(by_scan)
    assert jax.jit(watched)(half(1))[1].first.step == 4
    assert jax.vmap(watched)(half([0, 1, 100]))[1].first.step == 2
    assert "callback" not in jax.jit(watched).lower(half(1)).as_text()
    with pytest.raises(TypeError, match="read it outside"):
        jax.jit(lambda x: watched(x)[1].first)(half(1))
    with pytest.raises(TypeError, match=r"watch\(jax.grad"):
        jax.grad(lambda x: watched(x)[0])(half(1))


def test_a_function_is_traced_once():
    traces = []

    @jax.jit
    def scaled(x, rate):
        traces.append(x)
        return x * rate

    reports = [watch(scaled)(half(300), rate)[1] for rate in (2.0, 300.0)]
    assert [report.first is None for report in reports] == [True, False]
    assert len(traces) == 1
    held, traces[:] = weakref.ref(scaled), []
    del scaled
    gc.collect()
    assert held() is None


def test_arguments_and_results_of_every_kind():
    def program(x, key, mode, *, factor, count):
        noise = jax.random.uniform(key, (count,), x.dtype)
        return {"mode": mode, "y": (x + noise) * (2 if factor > 1 else 1), "none": None}

    arguments = (np.float16(40000), jax.random.key(0), "train")
    result, report = watch(program)(*arguments, factor=1.5, count=2)
    assert (result["mode"], result["none"], report.first.op) == ("train", None, "mul")
    with pytest.raises(TypeError, match="needs an array's value"):
        watch(lambda x: x if x > 0 else -x)(half(1))


def test_the_source_of_a_library_function_is_this_call_not_its_first():
    x = half([-np.inf, -np.inf])
    jax.jit(jax.nn.log_softmax)(x)

    def program(x):
        return jax.nn.log_softmax(x)

    first = watch(program)(x)[1].first
    assert (first.op, first.source) == ("log_softmax", line_of(program, "return"))


def many_primitives(x):
    y = x.at[jnp.array([0, 0])].add(x[:2]) + jnp.sort(x, 0) + jnp.cumsum(x, 1)
    y = y + lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME")[0, 0]
    y = y + lax.reduce_window(x, -jnp.inf, lax.max, (2, 2), (1, 1), "SAME") + lax.top_k(x, 4)[0]
    wide = jnp.linalg.solve(jnp.eye(4) * 9 + x, x.astype("float32")) + abs(jnp.fft.fft(x[0]))
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}") > 0
    return (jnp.where(bits, y, jax.nn.gelu(y)) / 64 + wide.astype(x.dtype) ** 2 / 64).sum()


@pytest.mark.parametrize(
    ("dtype", "fits"),
    [
        ("float16", None),
        pytest.param("float32", None, marks=pytest.mark.whole),
        pytest.param("bfloat16", "fp16", marks=pytest.mark.whole),
        pytest.param("float32", "fp16", marks=pytest.mark.whole),
    ],
)
def test_the_result_is_the_functions(dtype, fits):
    x = jax.random.normal(jax.random.key(1), (4, 4), dtype)
    function = jax.value_and_grad(many_primitives)
    result, report = watch(function, fits=fits)(x)
    for got, expected in zip(result, jax.jit(function)(x)):
        assert got.dtype == expected.dtype
        tolerance = 8 * float(jnp.finfo(dtype).eps * abs(expected).max())
        np.testing.assert_allclose(np.float32(got), np.float32(expected), atol=tolerance)
    assert report.first is None


def test_custom_derivatives_and_effects(capsys):
    @jax.custom_vjp
    def amplified(x):
        return x

    amplified.defvjp(lambda x: (x, None), lambda _, g: (g * 300 * 300,))

    def program(x):
        jax.debug.print("once")
        return jax.grad(amplified)(x)

    first = watch(program, fits="fp16")(jnp.ones(()))[1].first
    jax.effects_barrier()
    assert (first.kind, first.phase) == ("overflow", "backward")
    assert capsys.readouterr().out == "once\n"


def test_a_checkpoint_does_not_repeat_an_event():
    block = jax.checkpoint(lambda x: jnp.tanh(x * x))
    report = watch(jax.grad(lambda x: block(x) * x))(half(300))[1]
    assert [(event.kind, event.phase) for event in report.events] == [("overflow", "forward")]


def test_a_checkpoint_in_a_scope_has_its_name_once():
    @jax.named_scope("outer")
    def program(x):
        return jax.checkpoint(jax.named_scope("inner")(lambda x: jnp.tanh(x * x)))(x) * x

    report = watch(jax.grad(program))(half(300))[1]
    assert [(event.module, event.phase) for event in report.events] == [("outer/inner", "forward")]
    assert {each.module for each in report.ranges} <= {"", "outer", "outer/inner"}


def test_attention_in_float16_which_jit_refuses_on_a_cpu():
    x = half([1, 3]).reshape(1, 2, 1, 1)
    result, report = watch(jax.nn.dot_product_attention)(x * 0, x, x)
    assert (result.ravel().tolist(), report.events) == ([2, 2], [])


class Block(nn.Module):
    gain: float

    @nn.compact
    def __call__(self, x):
        init = nn.initializers.constant(self.gain)
        return nn.LayerNorm()(
            nn.Dense(4, kernel_init=init, name="up")(x) * jnp.arange(4, dtype=x.dtype)
        )


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = Block(100.0)(x)
        return Block(3e4)(x * x)


def test_linen_modules_are_named():
    x = jnp.ones((2, 4))
    params = Model().init(jax.random.key(0), x)
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.float16), (params, x))
    assert watch(Model().apply)(params, x)[1].events == []
    for report in (
        watch(Model().apply)(*narrow)[1],
        watch(Model().apply, fits="fp16")(params, x)[1],
    ):
        assert (report.first.module, report.first.op) == ("Model/Block_1/up", "dot_general")
        assert report.first.source == line_of(Block, "nn.Dense")
        assert report.first.magnitude == pytest.approx(1.2e5, rel=1e-2)
    params["params"]["Block_0"]["up"]["bias"] *= jnp.nan
    assert "['Block_0']['up']['bias']" in watch(Model().apply)(params, x)[1].first.detail


class Tower(nnx.Module):
    def __init__(self, gain):
        options = {"rngs": nnx.Rngs(0), "param_dtype": jnp.float16}
        self.norm = nnx.BatchNorm(4, **options)
        self.drop = nnx.Dropout(0.1, rngs=nnx.Rngs(1))
        init = nnx.initializers.constant(gain)
        layers = [nnx.Linear(4, 4, kernel_init=init, **options) for _ in range(2)]
        self.layers = getattr(nnx, "List", list)(layers)  # Older Flax takes a plain list.

    def __call__(self, x):
        x = self.drop(self.norm(x)).astype(x.dtype)
        return self.layers[1](self.layers[0](x))


@nnx.jit
def train_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: model(x).mean())(model)
    optimizer.update(model, gradients)
    return loss


def test_nnx_modules_are_named_and_keep_their_state():
    versions.require("flax", (0, 11))
    x, call = half(np.arange(8).reshape(2, 4)), Tower.__call__
    assert watch(Tower(300))(x)[1].first.module == "Tower/layers/1"
    assert Tower.__call__ is call
    pairs = [(m, nnx.Optimizer(m, optax.sgd(0.5), wrt=nnx.Param)) for m in (Tower(1), Tower(1))]
    watched = watch(train_step)
    for _ in range(2):
        train_step(*pairs[0], x)
        report = watched(*pairs[1], x)[1]
    assert ("Tower/layers/0", "backward") in [each[:2] for each in report.ranges]
    plain, seen = (jax.tree.leaves(nnx.state(pair, nnx.Not(nnx.RngKey))) for pair in pairs)
    for a, b in zip(plain, seen):
        np.testing.assert_allclose(a, b, atol=0.05)
    assert pairs[1][1].step[...] == 2


def test_an_nnx_model_that_the_function_holds():
    x, model = half(np.arange(8).reshape(2, 4)), Tower(300)
    assert watch(lambda: model(x))()[1].first.module == "Tower/layers/1"
    assert model.norm.mean[...].tolist() == pytest.approx([0.02, 0.03, 0.04, 0.05], rel=0.01)
    model.layers[0].bias[...] *= jnp.nan
    versions.require("flax", (0, 11))
    assert watch(lambda: model(x))()[1].first.detail.startswith("model.layers")


def test_functions_that_jax_expands_late():
    def scaled(x):
        mantissa, exponent = jnp.frexp(x)
        return jnp.ldexp(mantissa, exponent + jnp.searchsorted(jnp.arange(20), 12))

    result, report = watch(scaled)(half([3.0, 300.0]))
    assert result.tolist() == [3 * 2**12, float("inf")]
    (event,) = (event for event in report.events if event.harmful)
    assert (event.kind, event.count, event.source) == ("overflow", 1, line_of(scaled, "ldexp"))
