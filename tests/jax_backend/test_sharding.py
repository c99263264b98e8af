"""Arrays sharded among four CPU devices."""

import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lowbit
from tests.jax_backend.common import encode, expected, noise, round_to, same
from tests.processes import run_with_four_jax_devices

OFFSET = 2**32 - 96


def check_kept(function, x, want):
    """`function` gives `want`, sharded as `x` is, with no communication, eagerly and jitted."""
    compiled = jax.jit(function).lower(x).compile()
    assert not re.findall("all-gather|all-to-all|all-reduce|collective", compiled.as_text())
    for got in (compiled(x), function(x)):
        assert got.sharding.is_equivalent_to(x.sharding, x.ndim), (got.sharding, x.sharding)
        assert same(got, want)


def check_rounding(mesh, turn):
    specs = [P(("a", "b")), P(None, ("a", "b")), P("a", "b"), P()]
    for number, spec in enumerate(specs, turn):
        shape, offset = [((8, 128), OFFSET), ((4, 12), 5)][number % 2]
        x = noise(*shape)
        sharded = jax.device_put(x, NamedSharding(mesh, spec))
        check_kept(lambda x, at=offset: encode(x, 7, at), sharded, expected(x, 7, offset))


def check_the_other_functions(mesh, turn):
    x = noise(8, 64)
    codes = lowbit.encode(x, "e2m3")
    for number, (function, given) in enumerate(
        [
            (jax.jit(jax.grad(lambda x: (round_to(x, 1) ** 2).sum())), x),
            (lambda x: lowbit.cast(x, "bf16", rounding="stochastic", key=2), x),
            (lambda x: lowbit.random_bits(x, key=3), x),
            (lambda codes: lowbit.random_bits(codes, key=3), codes),
            (lambda codes: lowbit.decode(codes, "e2m3"), codes),
            (lambda codes: lowbit.pack(codes, "e2m3"), codes),
            (lambda packed: lowbit.unpack(packed, "e2m3"), lowbit.pack(codes, "e2m3")),
        ],
        turn,
    ):
        spec = [P(("a", "b")), P(None, ("a", "b"))][number % 2]
        check_kept(function, jax.device_put(given, NamedSharding(mesh, spec)), function(given))


def check_shard_map(mesh):
    def piece(rows):
        return encode(rows, 7, jax.lax.axis_index(("a", "b")) * rows.size)

    x, spec = noise(8, 21), P(("a", "b"))
    mapped = jax.shard_map(piece, mesh=mesh, in_specs=spec, out_specs=spec)
    check_kept(mapped, jax.device_put(x, NamedSharding(mesh, spec)), expected(x, 7))


def meshes():
    assert jax.device_count() == 4
    for kind in (AxisType.Auto, AxisType.Explicit):
        yield jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))


def check_the_other_half():
    for turn, mesh in enumerate(meshes(), 1):
        check_rounding(mesh, turn)
        check_the_other_functions(mesh, turn)


def check_half():
    """Each function meets each kind of mesh and each spec, though not each pair of them."""
    for turn, mesh in enumerate(meshes()):
        check_rounding(mesh, turn)
        check_the_other_functions(mesh, turn)
        check_shard_map(mesh)
    x = noise(4, 40)
    rows = [expected(x[key], key) for key in range(4)]
    assert same(jax.pmap(encode)(x, np.arange(4)), np.stack(rows))
    elsewhere = jax.device_put(x, jax.devices()[2])
    assert encode(elsewhere, 1).devices() == elsewhere.devices()


@pytest.mark.parametrize(
    "check", [check_half, pytest.param(check_the_other_half, marks=pytest.mark.whole)]
)
def test_sharded_arrays(check):
    run_with_four_jax_devices(check)
