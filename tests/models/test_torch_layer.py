"""QuantizedLinear, and what its weight lets other code do."""

import copy
import io
import pickle
import pickletools

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

import lowbit
from lowbit.torch_backend import QuantizedLinear, quantize_model
from tests.checkpoints.files import SCHEMES
from tests.models.common import assert_close, snapshot


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def layer_of(scheme="nvfp4", transposed=False):
    """A layer of 40 inputs and 24 outputs, and its weight's values."""
    q = lowbit.quantize(randn(40, 24) if transposed else randn(24, 40), scheme)
    weight = QuantizedLinear(q).weight.T if transposed else q
    return QuantizedLinear(weight, randn(24)), q.dequantize().T if transposed else q.dequantize()


both_ways = pytest.mark.parametrize("transposed", [False, True])


@both_ways
@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_is_the_dense_layer_and_keeps_nothing_wide(scheme, transposed):
    (layer, values), x = layer_of(scheme, transposed), randn(2, 3, 40).requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    expected = functional.linear(x, values, layer.bias)
    assert_close(y, expected)
    assert not any(t.is_floating_point() and t.numel() >= values.numel() for t in saved)
    gradients = [
        torch.autograd.grad(each.square().sum(), (x, layer.bias)) for each in (y, expected)
    ]
    for pair in zip(*gradients):
        assert_close(*pair)


@both_ways
def test_its_weight_acts_as_the_qtensor(transposed):
    layer, values = layer_of("nvfp4", transposed)
    weight, x = layer.weight, randn(3, 40)
    assert (weight.shape, weight.dtype, weight.scheme.name) == ((24, 40), torch.float32, "nvfp4")
    assert weight.nbytes < 700
    assert torch.equal(weight.dequantize(), values)
    assert torch.equal(lowbit.QTensor.from_state_dict(weight.state_dict()).dequantize(), values)
    assert torch.equal(pickle.loads(pickle.dumps(weight)).dequantize(), values)
    assert torch.equal(weight.dequantize(out=torch.empty(24, 40)), values)
    assert_close(lowbit.linear(x, weight), x @ values.T)


INDICES = [3, -1, [5, 0], slice(2, 9), torch.arange(24) > 20, (..., slice(32, None)), (2, slice(8))]


@both_ways
@pytest.mark.parametrize("index", INDICES, ids=str)
def test_its_weight_is_indexed_as_the_qtensor(index, transposed):
    layer, values = layer_of("nvfp4", transposed)
    piece = layer.bfloat16().weight[index]
    assert torch.equal(piece.dequantize(torch.float32), values[index])
    assert torch.equal(piece * 1, values[index].bfloat16())


@both_ways
def test_lowbits_own_functions_take_its_weight_for_the_qtensor(transposed):
    (layer, values), x = layer_of("mxfp4", transposed), randn(3, 40)
    weight, rows = layer.weight, [row.dequantize(torch.float32) for row in layer.weight]
    assert torch.equal(torch.stack(rows), values)
    assert torch.equal(lowbit.QTensor.stack([weight, weight.qtensor])[1].dequantize(), values)
    assert torch.equal(lowbit.QTensor.concatenate([weight, weight])[24:].dequantize(), values)
    with torch.autocast("cpu"):
        y = lowbit.linear(x, weight)
    assert_close(y, x @ values.T)
    compiled = torch.compile(lambda x: lowbit.linear(x, layer.weight), backend="aot_eager")
    assert_close(compiled(x), y)
    with pytest.raises(TypeError, match="recipe"):
        lowbit.linear(x, weight, recipe="fp8")


def test_a_qtensor_of_numpy_arrays_is_taken():
    q, x = lowbit.quantize(randn(24, 40).numpy(), "nvfp4"), randn(3, 40)
    assert_close(QuantizedLinear(q)(x), x @ torch.from_numpy(q.dequantize()).T)


READS = {
    "np.asarray": lambda w: torch.tensor(np.asarray(w)),
    "map_": lambda w: torch.ones(24, 40).map_(w, max),
    "map2_": lambda w: torch.ones(24, 40).map2_(w, w, max),
    "a row": lambda w: w[3] @ randn(40),
    "two rows": lambda w: torch.stack([w[3], w[1]]).T @ randn(2),
    "a table of rows": lambda w: w[torch.tensor([[3, 1]])].add_(1),
    "x @ w.T": lambda w: randn(3, 40) @ w.T,
    "w @ x": lambda w: w @ randn(2, 40, 3),
    "w @ vector": lambda w: w @ randn(40),
    "x @ w": lambda w: torch.mm(randn(3, 24), w),
    "addmm": lambda w: torch.addmm(randn(40), randn(3, 24), w),
    "addmm with beta": lambda w: torch.addmm(randn(40), randn(3, 24), w, beta=2),
    "w @ w": lambda w: w @ w.T,
    "einsum": lambda w: torch.einsum("oi,bi->bo", w, randn(3, 40)),
    "sum": lambda w: (w + 1).sum(0),
    "rows": lambda w: w[2:9] * 1,
    "picked rows": lambda w: w[torch.tensor([3, 1])] * 1,
    "columns": lambda w: w[:, 3:5] * 1,
    "view": lambda w: w.view(4, 6, 40)[1].T.clone(),
    "chunk": lambda w: torch.cat(w.chunk(2)[::-1]) * 1,
    "chunk in a block": lambda w: torch.cat(w.chunk(3, 1)[::-1], 1) * 1,
    "stack": lambda w: torch.bmm(randn(2, 3, 24), torch.stack([w, w])),
    "double": lambda w: w.double().mul_(2),
    "data": lambda w: w.data.clone().add_(1),
    "numpy": lambda w: torch.tensor(w.detach().cpu().numpy()),
    "embedding": lambda w: functional.embedding(torch.tensor([[1, 5]]), w),
    "source of a copy": lambda w: torch.empty(24, 40).copy_(w),
}


@both_ways
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS)
def test_a_read_gives_the_values(read, mode, transposed):
    layer, values = layer_of("mxfp4", transposed)
    with mode():
        assert_close(READS[read](layer.weight), READS[read](values.contiguous()))


WRITES = {
    "+=": lambda layer: layer.weight.data.__iadd__(1),
    "copy_": lambda layer: layer.weight.copy_(torch.ones(24, 40)),
    "data =": lambda layer: setattr(layer.weight, "data", torch.ones(24, 40)),
    "item": lambda layer: layer.weight.__setitem__((0, 0), 1),
    "row": lambda layer: layer.weight[0].zero_(),
    "rows": lambda layer: layer.weight[:2].zero_(),
    "view": lambda layer: layer.weight.view(-1)[:3].mul_(2),
    "reshape": lambda layer: layer.weight.reshape(-1).float().mul_(2),
    "transpose": lambda layer: layer.weight.T.detach().mul_(2),
    "unbind": lambda layer: layer.weight.unbind(1)[0].zero_(),
    "out": lambda layer: torch.ones(24, 40, out=layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2),
    "init": lambda layer: layer.reset_parameters(),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(24, 40))),
    "tensor": lambda layer: setattr(layer, "weight", torch.ones(24, 40)),
    "training": lambda layer: setattr(layer.weight, "requires_grad", True),
    "numpy": lambda layer: layer.weight.numpy().fill(0),
    "np.asarray": lambda layer: np.asarray(layer.weight).fill(0),
    "apply_": lambda layer: layer.weight.apply_(abs),
    "map_": lambda layer: layer.weight.view(-1).map_(torch.ones(960), max),
    "decoded scales": lambda layer: layer.weight.scales.mul_(2),
    "transposed codes": lambda layer: layer.weight.T.codes.zero_(),
    "transposed scales": lambda layer: layer.weight.T.stored_scales.zero_(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_raises(write, mode):
    layer, _ = layer_of()
    before = snapshot(layer)
    with mode(), pytest.raises((RuntimeError, ValueError), match="read-only"):
        WRITES[write](layer)
    assert snapshot(layer) == before


def test_its_memory_is_not_handed_out():
    weight = layer_of()[0].weight
    with pytest.raises(RuntimeError, match="Cannot swap"):
        torch.utils.swap_tensors(weight, torch.ones(24, 40))
    with pytest.raises(BufferError, match="dequantize"):
        torch.from_dlpack(weight)
    with pytest.raises(AttributeError, match="read-only"):
        weight.qtensor.data = torch.ones(24, 40)


def test_a_qtensor_can_be_assigned():
    (layer, _), x = layer_of(), randn(3, 40)
    layer(x)
    layer.weight = q = lowbit.quantize(randn(24, 40) * 2, "fp8_row")
    assert_close(layer(x), x @ q.dequantize().T + layer.bias)
    assert "weight.global_scale" not in layer.state_dict()
    with pytest.raises(ValueError, match=r"\(24, 40\).*\(40, 24\)"):
        layer.weight = lowbit.quantize(randn(40, 24), "fp8")


@pytest.mark.parametrize("scheme", ["fp8", "fp8_row", "nvfp4"])
def test_conversions_round_no_scale(scheme):
    layer, values = layer_of(scheme)
    for convert, dtype in [
        (nn.Module.half, torch.float16),
        (lambda layer: layer.to(torch.bfloat16), torch.bfloat16),
        (lambda layer: layer.type(torch.float16), torch.float16),
        (lambda layer: layer.double().share_memory(), torch.float64),
    ]:
        convert(layer)
        assert layer.weight.dtype == layer.bias.dtype == layer(randn(40).to(dtype)).dtype == dtype
        assert torch.equal(layer.weight.dequantize(torch.float32), values)
    assert layer.to("meta")(torch.ones(3, 40, device="meta")).shape == (3, 24)


def test_autocast_sets_the_dtype():
    layer, _ = layer_of()
    with torch.autocast("cpu"):
        y = layer(randn(3, 40))
    assert_close(y, layer(randn(3, 40).bfloat16()), 0)


@pytest.mark.parametrize("assign", [False, True])
def test_state_goes_through_safetensors(assign):
    (layer, _), x = layer_of(), randn(3, 40)
    state = safetensors.torch.load(safetensors.torch.save(layer.state_dict()))
    assert {type(tensor) for tensor in layer.state_dict().values()} == {torch.Tensor}
    other = nn.Linear(40, 24, device="meta" if assign else "cpu")
    quantize_model(other, "nvfp4")
    other(x.to(other.bias.device))
    other.load_state_dict(state, assign=assign)
    assert torch.equal(other(x), layer(x))


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: nn.Linear(40, 24), "weight is packed in nvfp4.*got weight"),
        (lambda: layer_of("mxfp4")[0], "state has mxfp4"),
        (lambda: layer_of(transposed=True)[0], "transposed.codes.*the other axis"),
        (lambda: QuantizedLinear(lowbit.quantize(randn(24, 8), "nvfp4")), r"shape \(24, 8\)"),
    ],
)
def test_state_that_does_not_fit_is_an_error_even_if_not_strict(other, message):
    layer, values = layer_of()
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(other().state_dict(), strict=False)
    assert torch.equal(layer.weight.dequantize(), values)


def test_layers_cut_from_one_qtensor_are_saved():
    q = lowbit.quantize(randn(24, 40), "nvfp4")
    halves = nn.Sequential(QuantizedLinear(q[:12]), QuantizedLinear(q[12:]))
    state = safetensors.torch.load(safetensors.torch.save(halves.state_dict()))
    assert torch.equal(state["1.weight.codes"], q.codes[12:])


def test_missing_state_is_reported():
    missing = layer_of("fp8")[0].load_state_dict({}, strict=False).missing_keys
    assert missing == ["weight.codes", "weight.stored_scales", "weight.header", "bias"]


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x @ self.weight.T


def test_copies_are_whole_and_pickles_name_public_paths():
    model, x = nn.Sequential(nn.Linear(40, 40), Doubled(40, 8)), randn(3, 40)
    quantize_model(model, "nvfp4")
    y, file = model(x), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(other(x), y)
        assert isinstance(other[1], Doubled)
        other[0].weight.codes.zero_()
        assert torch.equal(model(x), y)
    texts = [str(text) for _, text, _ in pickletools.genops(pickle.dumps(model))]
    assert {text for text in texts if text.startswith("lowbit.") and " " not in text} == {
        "lowbit.torch_backend"
    }


def test_swapped_buffers_are_seen():
    (layer, _), (other, _), x = layer_of(), layer_of(), randn(3, 40)
    other.weight = lowbit.quantize(randn(24, 40) ** 2, "nvfp4")
    y = layer(x)
    assert torch.equal(torch.func.functional_call(layer, dict(other.named_buffers()), x), other(x))
    assert torch.equal(layer(x), y)


def test_it_compiles_and_exports():
    model, x = nn.Sequential(layer_of(transposed=True)[0], Doubled(24, 8)), randn(3, 40)
    quantize_model(model, "mxfp4")
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
    assert_close(torch.export.export(model, (x,)).module()(x), model(x))


@pytest.mark.parametrize(
    ("weight", "bias", "error", "message"),
    [
        (torch.ones(2, 4), None, TypeError, "must be a QTensor"),
        (lowbit.quantize(jnp.ones((2, 4)), "fp8"), None, TypeError, "torch tensors"),
        (lowbit.quantize(torch.ones(4), "fp8"), None, ValueError, r"\[out, in\]"),
        (lowbit.quantize(torch.ones(2, 4), "fp8"), torch.ones(4), ValueError, r"\(2,\).*\(4,\)"),
        (lowbit.quantize(torch.ones(2, 4), "fp8"), torch.ones(2).int(), TypeError, "int32"),
        (lowbit.quantize(torch.ones(2, 4), "fp8"), torch.ones(2).to("meta"), ValueError, "meta"),
    ],
)
def test_bad_arguments_are_named(weight, bias, error, message):
    with pytest.raises(error, match=message):
        QuantizedLinear(weight, bias)
