"""`watch`, `fits=` and `drift` on four devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from lowbit import drift, watch
from tests import versions
from tests.overflow.watching import line_of, listed
from tests.processes import run_with_four_jax_devices

SPEC = PartitionSpec("i")


def grown(x):
    return lax.scan(lambda c, _: (c * 10, None), x, length=8)[0]


def normalised(x):
    total = lax.psum(x * x, "i")
    return x * lax.rsqrt(total)


def on_a_mesh(axis_type, values, dtype="float16"):
    mesh = jax.make_mesh((4,), ("i",), axis_types=(axis_type,))
    return mesh, jax.device_put(np.array(values, dtype), NamedSharding(mesh, SPEC))


def mapped(function, mesh):
    return jax.shard_map(function, mesh=mesh, in_specs=SPEC, out_specs=SPEC)


def inside_shard_map():
    mesh, x = on_a_mesh(AxisType.Auto, [1, 1, 1, 100])
    first = watch(mapped(grown, mesh))(x)[1].first
    assert (first.op, first.step, first.source) == ("mul", 2, line_of(grown, "* 10"))
    watched = watch(mapped(normalised, mesh))
    result, report = watched(x * 3)
    assert (result.tolist(), listed(report)) == ([0] * 4, [("overflow", True)])
    assert (report.first.source, report.unsure) == (line_of(normalised, "psum"), [])
    assert watched(x * 0 + 200)[1].first.op.startswith("psum")
    result, report = watched(x * 0 + 2)
    assert (result.tolist(), report.events) == ([0.5] * 4, [])


def inside_pmap():
    x, function = jnp.float32([1, 1, 300, 1]), jax.pmap(normalised, "i")
    for report in (watch(function)(jnp.float16(x))[1], watch(function, fits="fp16")(x)[1]):
        if "shard_map" in str(jax.make_jaxpr(function)(x)):
            assert (report.first.op, report.first.magnitude) == ("mul", 90000)
        else:  # An older JAX has a primitive for it.
            assert [doubt.op for doubt in report.unsure] == ["xla_pmap"]


def gradients_and_drift():
    def variance(x):
        return lax.pmean(x * x, "i") - lax.pmean(x, "i") ** 2 + 0 * x

    for axis_type in (AxisType.Auto, AxisType.Explicit):
        mesh, x = on_a_mesh(axis_type, [0, 1, 4, 9])
        with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
            assert watch(grown)(x * 11)[1].first.step == 2
            root = jax.grad(lambda x, mesh=mesh: mapped(jnp.sqrt, mesh)(x).sum())
            first = watch(root)(x)[1].first
            assert (first.kind, first.phase) == ("divide_by_zero", "backward")
            wide = on_a_mesh(axis_type, [255, 257, 255, 257], "float32")[1]
            result, report = drift(mapped(variance, mesh), "bf16")(wide)
            assert (result.tolist(), report.worst.op) == ([1] * 4, "sub")


@pytest.mark.parametrize(
    "check", [inside_shard_map, pytest.param(inside_pmap, marks=pytest.mark.whole)]
)
def test_faults_on_one_device_of_four(check):
    run_with_four_jax_devices(check)


@pytest.mark.whole
def test_gradients_and_drift_on_each_kind_of_mesh():
    versions.require("jax", (0, 7))
    run_with_four_jax_devices(gradients_and_drift)
