"""Arrays sharded among four CPU devices."""

import itertools
import re

import jax
import numpy as np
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


def check_rounding(mesh):
    specs = [P(("a", "b")), P(None, ("a", "b")), P("a", "b"), P()]
    for spec, (shape, offset) in itertools.product(specs, [((8, 128), OFFSET), ((4, 12), 5)]):
        x = noise(*shape)
        sharded = jax.device_put(x, NamedSharding(mesh, spec))
        check_kept(lambda x, at=offset: encode(x, 7, at), sharded, expected(x, 7, offset))


def check_the_other_functions(mesh):
    x = noise(8, 64)
    codes = lowbit.encode(x, "e2m3")
    for spec, (function, given) in itertools.product(
        [P(("a", "b")), P(None, ("a", "b"))],
        [
            (jax.jit(jax.grad(lambda x: (round_to(x, 1) ** 2).sum())), x),
            (lambda x: lowbit.cast(x, "bf16", rounding="stochastic", key=2), x),
            (lambda x: lowbit.random_bits(x, key=3), x),
            (lambda codes: lowbit.random_bits(codes, key=3), codes),
            (lambda codes: lowbit.decode(codes, "e2m3"), codes),
            (lambda codes: lowbit.pack(codes, "e2m3"), codes),
            (lambda packed: lowbit.unpack(packed, "e2m3"), lowbit.pack(codes, "e2m3")),
        ],
    ):
        check_kept(function, jax.device_put(given, NamedSharding(mesh, spec)), function(given))


def check_shard_map(mesh):
    def piece(rows):
        return encode(rows, 7, jax.lax.axis_index(("a", "b")) * rows.size)

    x, spec = noise(8, 21), P(("a", "b"))
    mapped = jax.shard_map(piece, mesh=mesh, in_specs=spec, out_specs=spec)
    check_kept(mapped, jax.device_put(x, NamedSharding(mesh, spec)), expected(x, 7))


def check_everything():
    assert jax.device_count() == 4
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(kind, kind))
        check_rounding(mesh)
        check_the_other_functions(mesh)
        check_shard_map(mesh)
    x = noise(4, 40)
    rows = [expected(x[key], key) for key in range(4)]
    assert same(jax.pmap(encode)(x, np.arange(4)), np.stack(rows))
    elsewhere = jax.device_put(x, jax.devices()[2])
    assert encode(elsewhere, 1).devices() == elsewhere.devices()


def test_sharded_arrays():
    run_with_four_jax_devices(check_everything)
