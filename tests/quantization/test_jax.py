"""Gradients, vmap, scan, export and sharding."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lowbit
from lowbit import _native
from tests.processes import run_with_four_jax_devices
from tests.quantization.reference import parts_of, weights


def stochastic(x, scheme="mxfp4", key=1):
    return lowbit.quantize(x, scheme, rounding="stochastic", key=key)


def assert_equal(q, expected):
    assert q.shape == expected.shape
    for got, part in zip(parts_of(q), parts_of(expected)):
        np.testing.assert_array_equal(got, part)
    np.testing.assert_array_equal(q.dequantize(), expected.dequantize())


def test_the_gradient_is_straight_through():
    def loss(x, key):
        return (lowbit.fake_quantize(x, "nvfp4", rounding="stochastic", key=key) ** 2).sum()

    x, key = jnp.array(weights((8,))), jax.random.key(1)
    for gradient in (jax.grad(loss), jax.jit(jax.grad(loss)), jax.grad(jax.checkpoint(loss))):
        np.testing.assert_array_equal(gradient(x, key), 2 * stochastic(x, "nvfp4").dequantize())
    np.testing.assert_array_equal(jax.hessian(loss)(x, key), 2 * np.eye(8))


def test_a_qtensor_carries_no_gradient():
    x = jnp.array(weights((4, 8)))
    assert not jax.grad(lambda x: lowbit.quantize(x, "fp8").dequantize().sum())(x).any()
    with pytest.raises(ValueError, match="dequantize has no gradient"):
        jax.grad(lambda q: q.dequantize().sum(), allow_int=True)(lowbit.quantize(x, "fp8"))


def test_stochastic_rounding_needs_a_key():
    with pytest.raises(TypeError, match="key is missing"):
        stochastic(jnp.ones(4), key=None)


@pytest.mark.parametrize("path", [_native.choices()[0], "portable"])
@pytest.mark.parametrize(
    "scheme", ["fp8", pytest.param("fp8_block", marks=pytest.mark.whole), "nvfp4"]
)
def test_vmap_and_scan_treat_each_example_alone(path, use_isa, scheme):
    x = weights((3, 5, 37)) * np.float32([1e-3, 1, 1e3])[:, None, None]
    use_isa(path)
    keys = jax.vmap(jax.random.key)(jnp.arange(3))
    batch = jax.vmap(lambda x, key: stochastic(x, scheme, key), (1, 0))(x.swapaxes(0, 1), keys)
    mapped = jax.vmap(lambda q: q.dequantize())(batch)
    scanned = jax.lax.map(lambda q: q.dequantize(), batch)
    for values in (mapped, scanned, batch.dequantize()):
        expected = [stochastic(x[i], scheme, i).dequantize() for i in range(3)]
        np.testing.assert_array_equal(values, expected)


def test_the_core_runs_under_jit_and_without_it():
    x = jnp.array(weights((4, 64)))
    text = jax.jit(lambda x: lowbit.fake_quantize(x, "mxfp4")).lower(x).as_text()
    assert ("@lowbit_quantize" in text and "@lowbit_dequantize" in text) == _native.enabled
    with jax.disable_jit():
        assert_equal(stochastic(x), stochastic(np.array(x)))


def test_a_program_that_concatenates_may_end_in_the_core():
    """jax 0.6.2 aborts on one whose root is a custom call."""
    x = weights((4, 64))
    joined = jax.jit(lambda a, b: stochastic(jnp.concatenate([a, b]), "nvfp4"))
    assert_equal(joined(x[:2], x[2:]), stochastic(x, "nvfp4"))


def test_tree_functions():
    q = stochastic(jnp.ones((3, 45)), "nvfp4")
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.flatten_with_path(q)[0]]
    assert paths == [".codes", ".stored_scales", ".global_scale"]
    assert repr(jax.tree.map(jnp.shape, q)) == "QTensor(nvfp4, (3, 23), (3, 3), ())"
    assert jax.eval_shape(lambda q: q, q).nbytes == q.nbytes == 82
    assert_equal(jax.device_get(q), q.to(jax.devices()[0]))


def test_an_exported_program_needs_no_custom_call():
    x = jnp.array(weights((3, 45)))
    exported = jax.export.export(jax.jit(stochastic), platforms=["cpu", "cuda", "tpu"])(x)
    assert "@lowbit" not in exported.mlir_module()
    assert_equal(exported.call(x), stochastic(x))
    pytest.importorskip("flatbuffers")
    assert_equal(jax.export.deserialize(exported.serialize()).call(x), stochastic(x))


SHARDINGS = list(
    itertools.product(
        (AxisType.Auto, AxisType.Explicit),
        [("mxfp4", P("d")), ("nvfp4", P(None, "d")), ("fp8_block", P("d"))],
    )
)


def check_sharded_arrays(cases=SHARDINGS):
    x = weights((8, 192))
    for kind, (scheme, spec) in cases:
        mesh = jax.make_mesh((4,), ("d",), axis_types=(kind,))
        sharded = jax.device_put(x, NamedSharding(mesh, spec))
        q = stochastic(sharded, scheme)
        assert_equal(q, stochastic(x, scheme))
        assert q.codes.sharding.is_equivalent_to(sharded.sharding, 2)
        assert_equal(*[lowbit.quantize(each, scheme, scale_rule="mse") for each in (sharded, x)])
        gradient = jax.grad(lambda x: (lowbit.fake_quantize(x, "mxfp8") ** 2).sum())
        with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
            program = jax.jit(gradient).lower(jax.device_put(x, P("d"))).compile()
            got = program(jax.device_put(x, P("d")))
        assert "all-gather" not in program.as_text()
        np.testing.assert_array_equal(got, 2 * lowbit.fake_quantize(x, "mxfp8"))

        each = jax.shard_map(
            lambda x: lowbit.fake_quantize(x, "fp8"), mesh=mesh, in_specs=P("d"), out_specs=P("d")
        )
        got = each(jax.device_put(x, NamedSharding(mesh, P("d"))))
        np.testing.assert_array_equal(np.array(got)[2:4], lowbit.fake_quantize(x[2:4], "fp8"))


def check_explicitly_sharded_columns():
    check_sharded_arrays([(AxisType.Explicit, ("nvfp4", P(None, "d")))])


@pytest.mark.parametrize(
    "check",
    [check_explicitly_sharded_columns, pytest.param(check_sharded_arrays, marks=pytest.mark.whole)],
)
def test_sharded_arrays(check):
    run_with_four_jax_devices(check)
