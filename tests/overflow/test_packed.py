"""Packed weights and STensors under `watch` and `drift`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import lowbit
from lowbit import drift, linear, quantize, stensor, watch
from tests import versions

both = pytest.mark.parametrize("make", [torch.tensor, jnp.array], ids=["torch", "jax"])
WEIGHT = np.random.default_rng(0).uniform(90, 110, (4, 32)).astype(np.float32)
X = np.random.default_rng(1).uniform(90, 110, (2, 32)).astype(np.float32)  # The outputs are 3e5.


def packed_model(make, weight, scheme):
    if make is torch.tensor:
        model = torch.nn.Sequential(torch.nn.Linear(32, 4))
        model[0].weight.data = make(weight)
        lowbit.torch_backend.quantize_model(model, scheme)
    else:
        model = nnx.Sequential(nnx.Linear(32, 4, rngs=nnx.Rngs(0)))
        model.layers[0].kernel[...] = make(weight.T)
        lowbit.jax_backend.quantize_model(model, scheme)
    return model


def relative_error(found, true):
    return np.linalg.norm(np.float64(found) - true) / np.linalg.norm(np.float64(true))


@both
def test_a_packed_layer_follows_the_narrow_run(make):
    model, x = packed_model(make, WEIGHT, "nvfp4"), make(X)
    first = watch(model, fits="fp16")(x)[1].first
    assert (first.kind, first.op.removeprefix("lowbit_")) == ("overflow", "linear")
    assert drift(model, "fp16")(x)[1].error == np.inf
    assert model(x).max() > 3e5


@both
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_qtensor_follows_the_narrow_run(make, is_argument):
    q = quantize(make(WEIGHT), "nvfp4")
    fn, args = (
        (lambda q: q.dequantize() ** 3, [q])
        if is_argument
        else (lambda: q[:2].dequantize() ** 3, [])
    )
    assert watch(fn, fits="fp16")(*args)[1].first.kind == "overflow"
    assert drift(fn, "fp16")(*args)[1].error == np.inf
    assert q.dequantize().dtype == make(X).dtype


@both
@pytest.mark.parametrize("scheme", ["fp8_row", "nvfp4"])
def test_scales_are_not_converted(make, scheme):
    q, x = quantize(make(WEIGHT * 1e-8), scheme), make(X)  # Its scales are 0 in float16.
    values = np.float64(q.dequantize()).T
    expected = relative_error(np.float16(np.float16(X) @ values), X @ values)
    for fn, args in [(linear, [x, q]), (lambda: linear(x, q[[0, 1, 2, 3]]), [])]:
        assert drift(fn, "fp16")(*args)[1].error == pytest.approx(expected, rel=0.01)
        assert watch(fn, fits="fp16")(*args)[1].events == []


@pytest.mark.parametrize("name", ["data", "Variable"])
def test_an_nnx_module_may_hold_a_qtensor(name):
    versions.require("flax", (0, 12))
    hold = getattr(nnx, name)

    class Layer(nnx.Module):
        def __init__(self):
            self.weight = hold(quantize(jnp.array(WEIGHT), "nvfp4"))

        def __call__(self, x):
            q = self.weight.get_value() if hold is nnx.Variable else self.weight
            return x @ q.dequantize().T

    layer, x = Layer(), jnp.array(X)
    assert watch(layer, fits="fp16")(x)[1].first.op == "dot_general"
    assert layer(x).max() > 3e5


def test_a_layers_weight_is_an_argument_like_any_other():
    weight, x = packed_model(torch.tensor, WEIGHT / 1e4, "fp8_row")[0].weight, torch.tensor(X)
    expected = relative_error(linear(x.half(), weight), linear(x, weight).numpy())
    assert drift(linear, "fp16")(x, weight)[1].error == pytest.approx(expected, rel=0.01)


def test_repair_keeps_a_packed_layer_wide():
    model = packed_model(torch.tensor, WEIGHT, "nvfp4").append(torch.nn.LayerNorm(4))
    expected, x = model(torch.tensor(X)).detach(), torch.tensor(X).half()
    assert "0" in lowbit.torch_backend.repair(model.half(), lambda: model(x))
    assert relative_error(model(x).detach(), expected.numpy()) < 0.05


def test_a_packed_embedding_follows_the_narrow_run():
    model = nnx.Sequential(nnx.Embed(4, 32, rngs=nnx.Rngs(0)), lambda x: x**3)
    twin = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(torch.tensor(WEIGHT)))
    model.layers[0].embedding[...] = jnp.array(WEIGHT)
    assert lowbit.jax_backend.quantize_model(model, "fp8_row", include="*")
    assert lowbit.torch_backend.quantize_model(twin, "fp8_row", include="*")
    assert watch(model, fits="fp16")(jnp.arange(2))[1].first.op == "integer_pow"
    assert watch(lambda i: twin(i) ** 3, fits="fp16")(torch.arange(2))[1].first.op == "pow"


@both
def test_values_that_dequantize_clamps_are_an_overflow(make):
    q = quantize(make(WEIGHT * 1e4), "fp8_row")
    real = watch(lambda q: q.dequantize("float16"))(q)[1]
    predicted = watch(lambda q: q.dequantize(), fits="fp16")(q)[1]
    assert real.first.kind == predicted.first.kind == "overflow"
    assert "dequantize to float32" in str(real)


def test_a_clamp_is_found_inside_a_scan():
    stack = quantize(jnp.array([WEIGHT, WEIGHT * 1e4]), "fp8_row")
    report = watch(lambda s: jax.lax.map(lambda q: q.dequantize("float16"), s))(stack)[1]
    assert report.first.kind == "overflow"


@both
@pytest.mark.parametrize("scheme", ["mxfp4", "fp8_row"])
def test_a_nan_block_is_laid_to_the_weight(make, scheme):
    q = quantize(make(np.where(WEIGHT.max() == WEIGHT, np.nan, WEIGHT)), scheme)
    for fn in (linear, lambda x, q: q.dequantize()):
        report = watch(fn)(make(X), q)[1]
        assert report.first.detail == "the packed weight is not finite"
        assert "quantize it again" in str(report)


@both
def test_a_nan_input_is_not_laid_to_the_weight(make):
    report = watch(linear)(make(X * np.nan), quantize(make(WEIGHT), "fp8_row"))[1]
    assert "already holds NaN" in report.first.detail


@both
def test_an_stensor_beyond_float32_is_compared_by_its_values(make):
    big = stensor(make(np.float32([1e30]))) ** 6
    report = drift(lambda big, x: big * x, "fp16")(big, make(X))[1]
    assert report.error == pytest.approx(relative_error(np.float16(X), X), rel=0.01)


def test_an_stensor_is_left_as_the_wide_run_leaves_it():
    total, weight = stensor(torch.ones(2)), stensor(torch.ones(2)).requires_grad_()

    def step(total, weight, x):
        (weight * x).sum().backward()
        return total.mul_(x).mul_(2.0**100).mul_(2.0**100)

    for steps in (1, 2):
        drift(step, "fp16")(total, weight, torch.full((2,), 3.0))
        assert total.tolist() == [(3 * 2.0**200) ** steps] * 2
        assert weight.grad.tolist() == [3 * steps] * 2


@both
def test_a_qtensor_is_compared_by_its_values(make):
    wide, narrow = (quantize(x, "mxfp8").dequantize("float32") for x in (X, X.astype(jnp.bfloat16)))
    report = drift(lambda x: quantize(x, "mxfp8"), "bf16")(make(X))[1]
    assert report.error == pytest.approx(relative_error(narrow, wide), rel=0.01)
    assert report.error > 0


@pytest.mark.parametrize("fn", [torch.fft.fftn, torch.linalg.det])
def test_a_missing_kernel_is_noted(fn):
    x = torch.eye(3)
    with pytest.raises(RuntimeError):
        fn(x.half())
    assert "a real run would raise" in str(watch(fn, fits="fp16")(x)[1])
    assert "would raise" not in str(watch(lambda x: fn(x.float()), fits="fp16")(x)[1])
