"""`adamw` and `apply_updates` against optax, the reference and known answers."""

import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lowbit
from lowbit.jax_backend.optim import adamw, apply_updates, stochastic
from tests import versions
from tests.optimizers import reference
from tests.optimizers.reference import BF16, problem
from tests.processes import run_with_four_jax_devices
from tests.rounding.reference import assert_same, random_bits


def tree(dtype, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"w": (8, 64), "b": (12,), "s": ()}
    return {name: jnp.asarray(rng.standard_normal(size), dtype) for name, size in shapes.items()}


def stepper(optimizer, apply=apply_updates):
    def step(params, state, gradients, number):
        updates, state = optimizer.update(gradients, state, params)
        return apply(params, updates, jax.random.fold_in(jax.random.key(1), number)), state

    return jax.jit(step)


def nearest(params, updates, key):
    return optax.apply_updates(params, updates)


def train(optimizer, params, steps, apply=apply_updates, state=None):
    step, dtype = stepper(optimizer, apply), params["w"].dtype
    state = optimizer.init(params) if state is None else state
    for number in steps:
        params, state = step(params, state, tree(dtype, number + 1), number)
    return params, state


def assert_identical(got, expected):
    jax.tree.map(lambda a, b: assert_same(np.asarray(a), np.asarray(b)), got, expected)


def agreement(a, b):
    return float(np.mean(np.asarray(a) == np.asarray(b)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"b1": 0.8, "b2": 0.9, "eps": 1e-3, "eps_root": 1e-4, "nesterov": True},
        {"weight_decay": 0.5, "mask": lambda params: jax.tree.map(lambda x: x.ndim > 1, params)},
    ],
)
def test_float32_parameters_match_optax(options):
    rate = optax.cosine_decay_schedule(1e-2, 30)
    got = train(adamw(rate, **options), tree("float32"), range(20))
    expected = train(optax.adamw(rate, **options), tree("float32"), range(20), nearest)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6, 1e-7), got, expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_adamw_against_the_reference(isa, dtype):
    """XLA and NumPy may differ in float32's last place, which decides a rare rounding."""
    weights, gradients = problem((40, 131), dtype)
    optimizer, params = adamw(1e-3, weight_decay=1e-2, seed=2**63 + 5), {"a": [jnp.array(weights)]}
    state, step = optimizer.init(params), stepper(optimizer, nearest)
    for gradient in gradients:
        params, state = step(params, state, {"a": [gradient]}, 0)

    def random(step):
        key = reference.step_key(2**63 + 5, step)
        return random_bits(weights.shape, key, reference.offset_of_path("a", "0"))

    got = jax.tree.leaves((params, state[0].mu, state[0].nu))
    for mine, expected in zip(got, reference.adamw(weights, gradients, random)):
        assert mine.dtype == expected.dtype
        assert agreement(mine, expected) > 0.995


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_apply_updates_against_the_reference(dtype):
    weights, (update,) = problem((40, 131), dtype, 1, "float32")
    params = {"layer": {"w": weights, "count": jnp.int32(3), "frozen": None}}
    updates = {"layer": {"w": update / 64, "count": 1, "frozen": None}}
    random = random_bits(weights.shape, 9, reference.offset_of_path("layer", "w"))
    expected = reference.written(weights.astype(np.float32) + update / 64, weights.dtype, random, 0)
    expected = {"layer": {"w": expected, "count": np.int32(4), "frozen": None}}
    assert_identical(apply_updates(params, updates, 9), expected)
    assert_identical(jax.jit(apply_updates)(params, updates, jax.random.key(9)), expected)


def test_known_answers():
    """A change here breaks the exact resumption of every saved run."""
    params = {"dense": {"kernel": jnp.ones(32, BF16)}}
    gradients = jax.tree.map(jnp.negative, params)

    def rounded_up(params):
        return "".join("01"[bool(x > 1)] for x in params["dense"]["kernel"].tolist())

    updates = {"dense": {"kernel": 2.0**-8}}
    assert rounded_up(apply_updates(params, updates, 7)) == "00101111101100110010010101111010"
    optimizer = adamw(2.0**-8, weight_decay=0, seed=7)
    updates, _ = optimizer.update(gradients, optimizer.init(params), params)
    assert rounded_up(optax.apply_updates(params, updates)) == "10011100110111101100100000101110"


def test_small_steps_add_up():
    def run(apply):
        def body(step, x):
            return apply(x, jnp.full_like(x, 2**-10), step)

        return jax.lax.fori_loop(0, 512, body, jnp.ones(10_000, BF16)).astype(float).mean()

    assert (run(apply_updates), run(nearest)) == (pytest.approx(1.5, abs=0.003), 1)


@pytest.mark.parametrize("apply", [pytest.param(apply_updates, marks=pytest.mark.whole), nearest])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(1e-4),
        lambda make: optax.chain(optax.clip_by_global_norm(1.0), make(1e-4)),
        lambda make: optax.apply_if_finite(make(1e-4), 3),
        lambda make: optax.MultiSteps(make(2e-4), 2),
        lambda make: optax.inject_hyperparams(make, hyperparam_dtype=jnp.float32)(1e-4),
    ],
    ids=["alone", "chain", "apply_if_finite", "MultiSteps", "inject_hyperparams"],
)
def test_adamw_does_not_stall_inside_optax(wrap, apply):
    optimizer, params = wrap(adamw), jnp.ones(4096, BF16)

    def body(number, both):
        return stepper(optimizer, apply)(*both, jnp.ones_like(params), number)

    result, _ = jax.lax.fori_loop(0, 500, body, (params, optimizer.init(params)))
    assert result.astype(float).mean() == pytest.approx(0.95, abs=0.002)


def test_flax_needs_no_other_change():
    from flax import nnx

    versions.require("flax", (0, 11))
    layer = nnx.Linear(
        64, 64, kernel_init=nnx.initializers.ones, param_dtype=BF16, rngs=nnx.Rngs(0)
    )
    optimizer = nnx.Optimizer(layer, adamw(1e-3), wrt=nnx.Param)
    optimizer.update(layer, nnx.grad(lambda layer: layer(jnp.ones(64)).sum())(layer))
    assert layer.kernel[...].dtype == BF16
    assert layer.kernel[...].astype(float).mean() == pytest.approx(0.999, abs=1e-4)


def test_bits_differ_by_seed_step_and_parameter_and_by_nothing_else():
    params = dict.fromkeys("ab", jnp.ones(8192, BF16))

    def updates(optimizer, params=params):
        state, results = optimizer.init(params), []
        for _ in range(2):
            steps, state = optimizer.update(jax.tree.map(jnp.negative, params), state, params)
            results += [steps["a"], steps["b"]]
        return results

    first, second = (adamw(2.0**-8, weight_decay=0, seed=s) for s in (0, jax.random.key(1)))
    for a, b in itertools.combinations(updates(first) + updates(second), 2):
        assert 0.45 < agreement(a, b) < 0.55
    assert_identical(updates(first, {"A": jnp.ones(3), **params}), updates(first))
    apart = optax.multi_transform({"x": first, "y": first}, {"a": "x", "b": "y"})
    assert_identical(updates(apart), updates(first))


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.whole)])
def test_a_resumed_run_is_the_unbroken_one(dtype):
    params, state = train(adamw(1e-3, seed=4), tree(dtype), range(3))
    params, state = pickle.loads(pickle.dumps(jax.device_get((params, state))))
    resumed = train(adamw(1e-3, seed=4), params, range(3, 6), state=state)
    assert_identical(resumed, train(adamw(1e-3, seed=4), tree(dtype), range(6)))
    size = sum(x.size for x in params.values())
    assert sum(x.nbytes for x in jax.tree.leaves(resumed)) == 6 * size + 4


@pytest.mark.parametrize("size", [2**-24, 1e-4, 6e4])
def test_float16_steps_keep_their_size_for_any_gradient(size):
    optimizer, params = adamw(1e-3, eps=1e-12, weight_decay=0), jnp.zeros(4096, jnp.float16)
    state, step = optimizer.init(params), stepper(optimizer)
    for number in range(30):
        before = params.astype(float)
        params, state = step(params, state, jnp.full_like(params, size), number)
        assert jnp.abs((before - params) / 1e-3 - 1).max() < 0.07


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_cores_step_has_optaxs_options(dtype):
    """At these rates a step is far larger than a weight's rounding error."""

    def run(make, dtype, params, apply=nearest):
        rate, decay = optax.linear_schedule(0.3, 0.1, 3), optax.linear_schedule(0.5, 0.1, 3)
        mask = {"w": True, "b": False, "s": True}
        options = {"eps": 0.1, "eps_root": 0.2, "weight_decay": decay, "mask": mask}
        optimizer = make(rate, 0.8, 0.7, nesterov=True, **options)
        params = jax.tree.map(lambda x: x.astype(dtype), params)
        state, step = optimizer.init(params), stepper(optimizer, apply)
        for number in range(3):  # Float32 gradients have a kernel of their own.
            params, state = step(params, state, tree("float32", number + 1), number)
        return jax.tree.map(lambda x: np.asarray(x, np.float32), params)

    got, expected = run(adamw, dtype, tree(dtype)), run(optax.adamw, "float32", tree(dtype))
    tolerance = 3 * float(jnp.finfo(dtype).eps)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, 0.01), got, expected)


def test_parameters_without_gradients_keep_their_state():
    params = {"frozen": None, "idle": jnp.ones(4, BF16), "w": jnp.ones(4, BF16)}
    for optimizer in (adamw(0.5, weight_decay=0), adamw(0.5, weight_decay=0, state_bits=8)):
        before = optimizer.init(params)
        updates, after = optimizer.update({**params, "idle": None}, before, params)
        assert (updates["frozen"], updates["idle"], updates["w"].tolist()) == (
            None,
            None,
            [-0.5] * 4,
        )
        assert_identical(after[0][1]["idle"], before[0][1]["idle"])
        assert jax.tree.structure(after) == jax.tree.structure(before)


def test_mu_dtype():
    for dtype, mu_dtype in [("float32", "bfloat16"), ("bfloat16", "float32")]:
        params, (adam, *_) = train(adamw(1e-3, mu_dtype=mu_dtype), tree(dtype), range(2))
        assert [x["w"].dtype for x in (params, adam.mu, adam.nu)] == [dtype, mu_dtype, dtype]


def test_trouble_stays_visible():
    params, optimizer = jnp.array([1, 1, jnp.nan, -jnp.inf], BF16), adamw(1e-3)
    gradients = jnp.array([jnp.nan, jnp.inf, 1, 1], BF16)
    result, _ = stepper(optimizer)(params, optimizer.init(params), gradients, 0)
    assert not jnp.isfinite(result).any()


def test_vmap_and_gradients_through_the_step():
    params, gradients = jnp.ones(64, BF16), jnp.ones(64, BF16)

    def after(rate, seed):
        optimizer = adamw(rate, weight_decay=0, seed=seed)
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return apply_updates(params, updates, seed)

    assert_identical(jax.vmap(after, (None, 0))(1e-3, jnp.arange(2))[1], after(1e-3, 1))
    slope = jax.grad(lambda rate: after(rate, 0).astype(float).sum())(1e-3)
    assert slope == pytest.approx(-64, rel=1e-3)


def test_bad_input():
    params, half = tree("bfloat16"), tree("float16")
    for call, message in [
        (lambda: apply_updates(params, params, None), "key is missing"),
        (lambda: adamw(1e-3, seed=None), "seed must be an int"),
        (lambda: adamw(1e-3, mu_dtype=jnp.float8_e5m2), "mu_dtype must have at least 16 bits"),
        (lambda: adamw(1e-3).init(tree("float8_e5m2")), "must have at least 16 bits"),
        (lambda: adamw(1e-3).update(params, adamw(1e-3).init(params)), "params is missing"),
        (lambda: adamw(1e-3).update(half, optax.adamw(1e-3).init(half), half), "would vanish"),
        (lambda: optax.inject_hyperparams(adamw)(1e-3).init(params), "hyperparam_dtype"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


SHARDINGS = [
    (AxisType.Auto, P("x", "y")),
    (AxisType.Auto, P()),
    (AxisType.Explicit, P(("x", "y"))),
    (AxisType.Explicit, P(None, "x")),
]


def check_sharded_parameters(cases=SHARDINGS):
    for optimizer, dtype in [
        (adamw(1e-3), "bfloat16"),
        (adamw(1e-3, state_bits=8), "float32"),
        (stochastic(optax.sgd(2**-6, 0.5)), "bfloat16"),
    ]:
        check_sharded_run(optimizer, {"w": tree(dtype)["w"]}, cases)


def check_sharded_run(optimizer, params, cases):
    step = stepper(optimizer)

    def run(params):
        both = params, optimizer.init(params)
        for number in range(3):
            both = step(*both, params, number)
        return both

    expected = run(params)
    for kind, spec in cases:
        mesh = jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind, kind))
        sharding = NamedSharding(mesh, spec)
        sharded = jax.device_put(params, sharding)
        result, state = run(sharded)
        assert_identical((result, state), expected)
        for leaf in jax.tree.leaves((result, state, optimizer.init(sharded))):
            assert leaf.ndim == 0 or leaf.sharding.is_equivalent_to(sharding, 2)
        program = step.lower(result, state, sharded, 0).compile().as_text()
        if jax.config.jax_use_shardy_partitioner:  # Not the default in jax 0.6.2.
            assert not any(name in program for name in ("all-gather", "all-reduce", "all-to-all"))


def check_one_sharding():
    check_sharded_parameters(SHARDINGS[:1])


@pytest.mark.parametrize(
    "check", [check_one_sharding, pytest.param(check_sharded_parameters, marks=pytest.mark.whole)]
)
def test_sharded_parameters(check):
    run_with_four_jax_devices(check)


def test_the_module_is_reachable_from_the_package():
    assert lowbit.jax_backend.optim.adamw is adamw
