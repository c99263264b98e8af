"""Recipes among JAX's and Flax's own features."""

import copy
import pickle
import pickletools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import lowbit
from lowbit.jax_backend import quantize_model, use_recipe
from tests.processes import run_with_four_jax_devices
from tests.training.common import error, in_jax, layer, normal, operands

pytestmark = pytest.mark.filterwarnings("error:the model uses the weight")

X = normal(24, 32)


class Network(nnx.Module):
    def __init__(self, recipe=None, **options):
        rngs = nnx.Rngs(0)
        self.up, self.down = nnx.Linear(32, 48, rngs=rngs), nnx.Linear(48, 32, rngs=rngs)
        use_recipe(self, recipe, **options)

    def __call__(self, x):
        return self.down(nnx.relu(self.up(x)))


def flat(tree):
    return np.concatenate([np.ravel(each) for each in jax.tree.leaves(tree)])


@nnx.jit(static_argnums=1)
def gradients(model, call=Network.__call__, x=X):
    return nnx.grad(lambda model: (call(model, x) * X).sum())(model)


@pytest.mark.parametrize(("recipe", "share"), [("mxfp8", 0.52), ("nvfp4", 0.29)])
def test_activations_stay_packed(recipe, share):
    x, weight = jnp.ones((256, 128), jnp.bfloat16), jnp.ones((64, 128), jnp.bfloat16)
    saved = jax.eval_shape(lambda *arrays: jax.vjp(layer(recipe), *arrays)[1], x, weight)
    total = sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(saved))
    assert 0.25 < (total - weight.nbytes) / x.nbytes < share


def test_every_kind_of_key_eagerly():
    x, weight, g = map(jnp.array, operands())
    right = in_jax(layer("mxfp4", 5), *operands())[2]
    for key in (5, jax.random.key(5), jax.random.PRNGKey(5), jnp.int32(5)):
        assert error(jax.vjp(layer("mxfp4", key), x, weight)[1](g)[1], right) < 1e-6
    with pytest.raises(TypeError, match="key is missing"):
        lowbit.linear(x, weight, recipe="mxfp4")


def test_other_derivatives_are_refused():
    x, weight, _ = map(jnp.array, operands())
    dw = jax.grad(lambda weight, x: layer("fp8")(x, weight).sum())
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        jax.eval_shape(jax.grad(lambda x: dw(weight, x).sum()), x)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: layer("fp8")(x, weight), (x,), (x,))


def test_parameters_stay_and_none_undoes_it():
    model, plain = Network(), Network()
    kernel, optimizer = model.up.kernel, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    assert use_recipe(model, "fp8") == use_recipe(model, "nvfp4") == ["up", "down"]
    assert model.up.kernel is kernel
    assert len({jax.tree.structure(nnx.state(each, nnx.Param)) for each in (model, plain)}) == 1
    assert error(model.up(X), layer("nvfp4")(X, np.asarray(kernel[...]).T)) < 1e-6
    optimizer.update(model, gradients(model))
    assert sorted(use_recipe(model, None)) == ["down", "up"]
    assert jax.tree.structure(nnx.state(model)) == jax.tree.structure(nnx.state(plain))
    assert error(model.up(X), X @ kernel[...] + model.up.bias[...]) < 1e-6


def test_bits_follow_the_seed_and_the_streams_state():
    model, resumed = Network("nvfp4"), Network("nvfp4", seed=2**64 - 1)
    first = flat(gradients(model))
    assert error(flat(gradients(resumed)), first) > 0.05
    nnx.update(resumed, nnx.clone(nnx.state(model)))
    stored = pickle.dumps(model)
    assert not [text for _, text, _ in pickletools.genops(stored) if "_backend._" in str(text)]
    copies = [resumed, copy.deepcopy(model), pickle.loads(stored)]
    second = flat(gradients(model))
    assert error(second, first) > 0.05
    assert all((flat(gradients(each)) == second).all() for each in copies)


def test_packing_takes_the_same_layers_and_ends_their_recipe():
    model, plain = Network(), Network()
    assert (
        use_recipe(model, "mxfp4") == quantize_model(model, "fp8") == quantize_model(plain, "fp8")
    )
    assert (model(X) == plain(X)).all()
    assert not jax.tree.leaves(nnx.state(model, nnx.RngState))


def test_remat_repeats_the_bits():
    again = gradients(Network("nvfp4"), nnx.remat(Network.__call__))
    assert error(flat(again), flat(gradients(Network("nvfp4")))) < 1e-6


def side_by_side(layers, x):
    return nnx.scan(
        lambda total, layer: total + layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
    )(jnp.zeros_like(x), layers)


def split_first(layers, x):
    with nnx.split_rngs(layers, splits=3):
        return side_by_side(layers, x)


def carried(layers, x):
    axes = nnx.Carry, nnx.StateAxes({nnx.Param: 0, ...: nnx.Carry})
    return nnx.scan(lambda total, layer: total + layer(x), in_axes=axes, out_axes=nnx.Carry)(
        jnp.zeros_like(x), layers
    )


@pytest.mark.parametrize("call", [side_by_side, split_first, carried])
def test_scanned_twins_draw_different_bits(call):
    layers = nnx.vmap(lambda _: Network())(jnp.arange(3))
    assert sorted(use_recipe(layers, "mxfp8")) == ["down", "up"]
    found = [each for _ in "12" for each in gradients(layers, call)["up"]["kernel"][...]]
    assert all(0.01 < error(a, b) < 0.1 for i, a in enumerate(found) for b in found[:i])


def test_attention():
    def attention():
        return nnx.MultiHeadAttention(4, 32, decode=False, rngs=nnx.Rngs(0))

    model, plain = attention(), attention()
    batched = nnx.LinearGeneral(4, 4, batch_axis={0: 2}, rngs=nnx.Rngs(0))
    assert use_recipe(batched, "fp8") == []
    assert use_recipe(model, lowbit.Recipe()) == ["query", "key", "value", "out"]
    call = nnx.MultiHeadAttention.__call__
    assert error(flat(gradients(model, call)), flat(gradients(plain, call))) < 1e-5
    use_recipe(model, "mxfp4")
    kernel = np.asarray(model.out.kernel[...]).reshape(32, 32)
    assert error(model.out(X.reshape(24, 4, 8)), layer("mxfp4")(X, kernel.T)) < 1e-6
    assert use_recipe(model, None) == quantize_model(plain, "mxfp8")


def test_a_layer_that_would_not_follow_is_refused_before_any_is_changed():
    class Direct(nnx.Linear):
        def __call__(self, x):
            return x @ self.kernel[...]

    rngs = nnx.Rngs(0)
    own_dot = nnx.Linear(4, 4, dot_general=lambda *_, **__: 0, rngs=rngs)
    for odd, words in ((Direct(4, 4, rngs=rngs), "no effect"), (own_dot, "of its own")):
        model = nnx.Sequential(nnx.LoRALinear(4, 4, lora_rank=2, rngs=rngs), odd)
        with pytest.raises(ValueError, match=f"layers.1 .*{words}"):
            use_recipe(model, "fp8")
        assert use_recipe(model, None) == []
        assert use_recipe(model, "fp8", skip="layers.1") == ["layers.0"]


def test_a_layer_that_is_used_and_never_called_is_named():
    class Reader(Network):
        def __init__(self):
            self.gain = nnx.Linear(32, 32, rngs=nnx.Rngs(0))
            super().__init__()

        def __call__(self, x):
            return super().__call__(x @ self.gain.kernel[...])

    model = nnx.Sequential(Reader())
    with pytest.warns(UserWarning, match="weight of layers.0.gain without"):
        use_recipe(model, "fp8")
    assert len(use_recipe(model, "fp8", skip="gain")) == 2


def check_sharding():
    arrays = operands(64, 32, 16)
    right = in_jax(layer("nvfp4"), *arrays)

    @jax.jit
    def both(x, weight, g):
        y, backward = jax.vjp(layer("nvfp4"), x, weight)
        return y, *backward(jnp.zeros_like(y) + g)

    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        specs = P("data"), P("model", "data"), P("data", "model")
        with (jax.set_mesh if hasattr(jax, "set_mesh") else jax.sharding.use_mesh)(mesh):
            got = both(*(jax.device_put(a, NamedSharding(mesh, p)) for a, p in zip(arrays, specs)))
        assert max(map(error, got, right)) < 1e-6

    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    graph, parameters, rest = nnx.split(Network("nvfp4"), nnx.Param, ...)

    def loss(parameters, x):
        return nnx.merge(graph, parameters, jax.tree.map(lambda x: x, rest))(x).sum()

    for checked in (True, False):
        on_shards = jax.shard_map(
            jax.grad(loss, (0, 1)),
            mesh=mesh,
            in_specs=(P(), P("data")),
            out_specs=(P(), P("data")),
            check_vma=checked,
        )
        total, dx = jax.jit(on_shards)(parameters, np.tile(X, (4, 1)))
        assert 0.05 < error(dx[:24], dx[24:48]) < 0.5  # The same rows, and other bits.
        alone = flat(jax.jit(jax.grad(loss))(parameters, X))
        assert error(flat(total), alone * (4 if checked else 1)) < 0.3


@pytest.mark.whole
def test_sharding():
    run_with_four_jax_devices(check_sharding)
