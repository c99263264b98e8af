"""Packed Flax NNX models, against dense ones with the same values, and against torch."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import lowbit
from lowbit.checkpoints import Checkpoint, CheckpointError
from lowbit.jax_backend import QuantizedLinear, load_quantized, quantize_model
from tests.checkpoints.files import convert, normal, save, save_model
from tests.versions import require

IDS = jnp.array([[1, 4, 7]])


@pytest.fixture(autouse=True)
def _new_flax():
    require("flax", (0, 12))


class Net(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.embed, self.norm = nnx.Embed(9, 32, rngs=rngs), nnx.LayerNorm(32, rngs=rngs)
        self.q_proj, self.k_proj = (nnx.Linear(32, 32, rngs=rngs) for _ in range(2))
        self.layers = nnx.List([nnx.Linear(32, 64, use_bias=False, rngs=rngs)])
        self.lm_head = nnx.Linear(64, 9, rngs=rngs)

    def __call__(self, ids):
        x = self.norm(self.embed(ids))
        return self.lm_head(self.layers[0](self.q_proj(x) * self.k_proj(x)))


def assert_close(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def flat(model):
    state = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): np.asarray(variable[...]) for path, variable in state}


def as_torch(model):
    tensors = {}
    for name, x in flat(model).items():
        path, _, leaf = name.rpartition(".")
        tensors[name if leaf == "bias" else f"{path}.weight"] = x.T if leaf == "kernel" else x
    return tensors


def test_flax_is_imported_only_when_used():
    program = "import sys; from lowbit.jax_backend import *; assert 'flax' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_packed_model_is_the_fake_quantized_one_and_trains():
    model, dense = Net(), Net()
    assert quantize_model(model, "mxfp4") == ["q_proj", "k_proj", "layers.0"]
    for layer in (dense.q_proj, dense.k_proj, dense.layers[0]):
        layer.kernel[...] = lowbit.fake_quantize(layer.kernel[...], "mxfp4", axis=0)
    assert isinstance(model.q_proj, QuantizedLinear)
    assert_close(model.layers[0].weight.dequantize().T, dense.layers[0].kernel[...])
    assert_close(nnx.jit(Net.__call__)(nnx.clone(model), IDS), dense(IDS))
    assert b"_layers" not in pickle.dumps(model)
    assert_close(jax.jit(Net.__call__)(pickle.loads(pickle.dumps(model)), IDS), dense(IDS))

    gradients = [nnx.jit(nnx.grad(lambda m: m(IDS).sum()))(each) for each in (model, dense)]
    assert_close(*(each["embed"]["embedding"][...] for each in gradients))
    nnx.Optimizer(model, optax.sgd(1), wrt=nnx.Param).update(model, gradients[0])
    assert_close(model.q_proj.bias[...], -gradients[1]["q_proj"]["bias"][...])


def test_the_bytes_are_torchs():
    model, twin = Net(), torch.nn.Module()
    for name in ("q_proj", "k_proj"):
        twin.add_module(name, layer := torch.nn.Linear(32, 32))
        layer.weight.data = torch.tensor(np.asarray(getattr(model, name).kernel[...]).T)
    quantize_model(model, "nvfp4", rounding="stochastic", key=5)
    lowbit.torch_backend.quantize_model(twin, "nvfp4", rounding="stochastic", key=5)
    assert model.k_proj.weight.codes.tolist() == twin.k_proj.weight.codes.tolist()
    assert model.k_proj.weight.global_scale == model.q_proj.weight.global_scale


def test_dtypes_and_subclasses_are_kept():
    rngs, x = nnx.Rngs(0), jnp.ones((2, 32), jnp.float16)
    layers = [
        nnx.Linear(32, 8, rngs=rngs),
        nnx.Linear(32, 8, dtype=jnp.bfloat16, rngs=rngs),
        nnx.Linear(32, 8, dot_general=lambda *a, **k: -jax.lax.dot_general(*a, **k), rngs=rngs),
        nnx.LoRALinear(32, 8, lora_rank=2, b_initializer=nnx.initializers.ones, rngs=rngs),
    ]
    for layer in layers:
        layer.kernel[...] = jnp.sign(layer.kernel[...])
        expected = layer(x)
        assert quantize_model(layer, "mxfp4") == [""]
        assert_close(layer(x), expected)


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


def test_a_subclass_is_pickled():
    layer, x = Doubled(32, 8, rngs=nnx.Rngs(0)), jnp.ones(32)
    quantize_model(layer, "mxfp4")
    assert_close(pickle.loads(pickle.dumps(layer))(x), 2 * x @ layer.weight.dequantize().T)


def test_attention_is_packed_and_saved(tmp_path):
    def attention():
        options = {"decode": False, "bias_init": nnx.initializers.normal(1)}
        return nnx.MultiHeadAttention(4, 40, 48, rngs=nnx.Rngs(0), **options)

    def packed():
        model = attention()
        assert sorted(quantize_model(model, "mxfp4")) == ["key", "out", "query", "value"]
        return model

    model, dense, x = packed(), attention(), jnp.asarray(normal(2, 5, 40))
    for layer in (dense.query, dense.key, dense.value, dense.out):
        matrix = layer.kernel[...].reshape(48 if layer is dense.out else 40, -1)
        layer.kernel[...] = lowbit.fake_quantize(matrix, "mxfp4", 0).reshape(layer.kernel.shape)
    assert (model.query.weight.shape, model.out.weight.shape) == ((48, 40), (40, 48))
    assert_close(model.out.kernel[...], dense.out.kernel[...])
    expected, path = dense(x), save(tmp_path / "a.safetensors", flat(model))
    loaded = [load_quantized(path, model=nnx.eval_shape(make)) for make in (attention, packed)]
    for each in (*loaded, pickle.loads(pickle.dumps(model))):
        assert_close(nnx.jit(lambda model: model(x))(each), expected)


def test_general_layers_sum_over_their_own_axes():
    rngs, x = nnx.Rngs(0), jnp.asarray(normal(4, 3, 8))
    layer = nnx.LinearGeneral((4, 8), (2, 5), axis=(0, -1), rngs=rngs)
    batched = nnx.LinearGeneral(8, 5, batch_axis={0: 4}, rngs=rngs)
    layer.kernel[...] = jnp.sign(layer.kernel[...])
    expected = layer(x)
    assert quantize_model(nnx.Sequential(layer, batched), "mxfp4") == ["layers.0"]
    assert_close(layer(x), expected)
    with pytest.raises(ValueError, match=r"sizes \(4, 8\)"):
        layer(x.T)


def test_a_float32_layer_among_narrow_ones_is_left_alone():
    dtypes = (jnp.bfloat16, jnp.float32)
    model = nnx.Sequential(*[nnx.Linear(32, 32, param_dtype=x, rngs=nnx.Rngs(0)) for x in dtypes])
    assert quantize_model(model, "mxfp4") == ["layers.0"]


def test_an_abstract_model_is_refused_by_name():
    with pytest.raises(TypeError, match=r"_proj\.kernel has no values"):
        quantize_model(nnx.eval_shape(Net), "mxfp4")


def test_numpy_arrays_are_taken():
    q, bias, x = lowbit.quantize(normal(8, 37), "nvfp4"), normal(8), normal(2, 37)
    assert_close(QuantizedLinear(q, bias)(x), x @ q.dequantize().T + bias)


def test_layers_stacked_for_a_scan(tmp_path):
    def stack():
        keys = jax.random.split(jax.random.key(0), 3)
        return nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(keys)

    run = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    model, dense, x = stack(), stack(), jnp.ones(32)
    quantize_model(model, "nvfp4")
    dense.kernel[...] = lowbit.fake_quantize(dense.kernel[...], "nvfp4", axis=1)
    assert_close(run(x, model), run(x, dense))
    loaded = load_quantized(save(tmp_path / "a.safetensors", flat(model)), model=stack())
    assert_close(run(x, loaded), run(x, dense))


def test_a_write_is_right_or_raises():
    q, x = lowbit.quantize(jnp.asarray(normal(8, 37)), "fp8_row"), jnp.ones(37, jnp.bfloat16)
    layer = QuantizedLinear(lowbit.quantize(jnp.ones((8, 37)), "nvfp4"), jnp.ones(8))
    layer.weight = q
    assert np.array_equal(layer(x), lowbit.linear(x, q, jnp.ones(8)))
    for write in (
        lambda: layer.kernel.__setitem__(..., 0),
        lambda: setattr(layer.kernel, "value", 0),
        lambda: setattr(layer.kernel, "raw_value", 0),
        lambda: layer.kernel.set_value(0),
        lambda: setattr(layer.weight, "value", 0),
        lambda: setattr(layer, "kernel", nnx.Param(jnp.ones((37, 8)))),
    ):
        with pytest.raises((TypeError, AttributeError), match="read-only"):
            write()
    with pytest.raises(ValueError, match=r"\(8, 37\), got \(2, 37\)"):
        layer.weight = q[:2]
    with pytest.raises(ValueError, match=r"bias.*\(8,\)"):
        QuantizedLinear(q, jnp.ones(37))


@pytest.mark.parametrize("names", [flat, as_torch])
def test_a_conversion_loads_under_either_frameworks_names(names, tmp_path):
    source, path = save(tmp_path / "a.safetensors", names(Net())), tmp_path / "b.safetensors"
    convert(source, path, "nvfp4", include="embed")
    model = load_quantized(path, model=nnx.eval_shape(Net))
    dense = load_quantized(save(source, dict(Checkpoint(path))), model=Net(1))
    assert isinstance(model.q_proj, QuantizedLinear)
    assert not isinstance(dense.q_proj, QuantizedLinear)
    assert_close(model.q_proj.weight.dequantize().T, dense.q_proj.kernel[...])
    assert_close(model(IDS), dense(IDS))
    assert np.abs(dense(IDS) - Net()(IDS)).mean() < 0.5 * np.abs(dense(IDS)).mean()
    assert jnp.isnan(model.embed(jnp.array([9]))).all()
    again = load_quantized(save(source, flat(model)), model=Net(2), dtype=jnp.bfloat16)
    assert again(IDS).dtype == jnp.bfloat16
    assert again.k_proj.weight.codes.tolist() == model.k_proj.weight.codes.tolist()


def test_gpt2s_weights_are_known_to_be_in_by_out(tmp_path):
    values, model = (
        normal(4, 4),
        nnx.Dict(c_proj=nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))),
    )
    load_quantized(
        save_model(tmp_path, {"c_proj.weight": values}, {"model_type": "gpt2"}), model=model
    )
    assert np.array_equal(model.c_proj.kernel[...], values)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"norm.weight": None}, r"lacks norm\.scale"),
        ({"other.bias": normal(2)}, r"no place for other\.bias"),
        ({"lm_head.weight": normal(64, 9)}, r"lm_head\.weight \(\[64, 9\]"),
    ],
)
def test_a_misfit_is_named_and_changes_nothing(changes, message, tmp_path):
    tensors = {name: x for name, x in {**as_torch(Net()), **changes}.items() if x is not None}
    model = Net(1)
    with pytest.raises(CheckpointError, match=message):
        load_quantized(save(tmp_path / "a.safetensors", tensors), model=model)
    np.testing.assert_equal(flat(model), flat(Net(1)))
    with pytest.raises(TypeError, match="model must be"):
        load_quantized(tmp_path / "a.safetensors")
