"""`linear` on a packed weight under JAX's transforms, export and sharding."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lowbit
from tests.layers.common import normal
from tests.processes import run_with_four_jax_devices


def noise(*shape, seed=0):
    return jnp.asarray(normal(*shape, seed=seed))


def close(got, want):
    for mine, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want)):
        assert mine.shape == theirs.shape
        np.testing.assert_allclose(mine, theirs, rtol=1e-4, atol=2e-4)


def dense(x, q, bias=0.0):
    return x @ q.dequantize().T + bias


def loss_of(layer):
    return lambda x, q, bias: jnp.sin(layer(x, q, bias)).sum()


@pytest.mark.parametrize("lead", [(), (2, 3), (70,)])
@pytest.mark.parametrize("wanted", [0, 2, (0, 2)])
def test_gradients(lead, wanted):
    given = noise(*lead, 40), lowbit.quantize(noise(9, 40, seed=1), "nvfp4"), noise(9)
    close(*(jax.jit(jax.grad(loss_of(f), wanted))(*given) for f in (lowbit.linear, dense)))


def test_second_derivatives_remat_and_scan():
    q = lowbit.QTensor.stack([lowbit.quantize(noise(8, 8, seed=s) / 4, "fp8") for s in range(3)])

    def network(layer):
        step = jax.checkpoint(lambda x, q: (jnp.tanh(layer(x, q)), None))
        return jax.jit(jax.hessian(lambda x: jax.lax.scan(step, x, q)[0].sum()))(noise(8))

    close(network(lowbit.linear), network(dense))


def test_the_backward_pass_keeps_only_the_packed_weight():
    q = lowbit.quantize(noise(64, 64), "mxfp4")
    _, backward = jax.vjp(lambda x: lowbit.linear(x, q), noise(70, 64))
    assert sum(kept.nbytes for kept in jax.tree.leaves(backward)) <= q.nbytes


def test_a_gradient_for_the_scales_is_refused():
    q = lowbit.quantize(noise(4, 32), "fp8_row")
    with pytest.raises(ValueError, match="wanted for its scales"):
        jax.grad(lambda q: lowbit.linear(noise(32), q).sum(), allow_int=True)(q)


@pytest.mark.parametrize("axes", [(1, None, None), (None, 0, None), (0, 0, 0), (None, None, 0)])
def test_vmap(axes):
    experts = [lowbit.quantize(noise(9, 40, seed=s) * (s + 1), "nvfp4") for s in range(3)]
    q = experts[0] if axes[1] is None else lowbit.QTensor.stack(experts)
    given = noise(3, 3, 40), q, noise(9) if axes[2] is None else noise(3, 9)
    mapped = [jax.vmap(f, axes) for f in (lowbit.linear, dense)]
    close(*(jax.jit(jax.value_and_grad(loss_of(f), (0, 2)))(*given) for f in mapped))


@pytest.mark.parametrize("path", ["portable", None])
@pytest.mark.parametrize("tokens", [1, 70])
def test_a_program_never_holds_the_whole_weight(tokens, path, use_isa):
    q = jax.eval_shape(lambda: lowbit.quantize(jnp.zeros((4096, 4096)), "mxfp4"))
    if path:
        use_isa(path)
    x = jnp.zeros((4, tokens, 4096))
    compiled = jax.jit(jax.vmap(lowbit.linear, (0, None))).lower(x, q).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096 * 4096 * 2


def test_an_exported_program_takes_any_number_of_tokens():
    q = lowbit.quantize(noise(9, 40), "mxfp6")
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("tokens, 40"), jnp.float32)
    exported = jax.export.export(jax.jit(lowbit.linear))(x, q)
    assert "custom_call @lowbit" not in exported.mlir_module()
    close(exported.call(noise(5, 40), q), dense(noise(5, 40), q))


def check_sharded_rows():
    x, bias = noise(4, 512), noise(1024)
    for kind, scheme in itertools.product((AxisType.Auto, AxisType.Explicit), ("fp8_row", "nvfp4")):
        mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind, kind))
        q = lowbit.quantize(noise(1024, 512, seed=1) / 16, scheme)
        specs = (
            P("data"),
            jax.tree.map(lambda part: P("model") if part.ndim else P(), q),
            P("model"),
        )
        shardings = jax.tree.map(functools.partial(NamedSharding, mesh), specs)
        given = jax.device_put((x, q, bias), shardings)
        result = NamedSharding(mesh, P("data", "model"))
        mapped = jax.shard_map(lowbit.linear, mesh=mesh, in_specs=specs, out_specs=result.spec)
        for layer in (lowbit.linear, mapped):
            compiled = jax.jit(layer).lower(*given).compile()
            assert not re.findall("all-gather|all-to-all|all-reduce|collective", compiled.as_text())
            assert compiled(*given).sharding.is_equivalent_to(result, 2)
            close(compiled(*given), dense(x, q, bias))
            with (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh):
                gradients = jax.jit(jax.grad(loss_of(layer), (0, 2)))(*given)
            close(gradients, jax.grad(loss_of(dense), (0, 2))(x, q, bias))
        close(lowbit.linear(x, given[1]), dense(x, q))


@pytest.mark.whole
def test_a_weight_sharded_by_rows():
    run_with_four_jax_devices(check_sharded_rows)
