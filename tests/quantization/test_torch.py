"""Gradients, vmap, compile, export and the operators."""

import io

import pytest
import torch
from torch.utils import _pytree

import lowbit
from lowbit.quantization._plan import Quantization
from tests.quantization.reference import NAMED, parts_of
from tests.torch_backend.common import independent, noise


def stochastic(x, scheme="mxfp4", key=None):
    return lowbit.fake_quantize(x, scheme, rounding="stochastic", key=key)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_the_gradient_is_straight_through(backend):
    def loss(x):
        return (lowbit.fake_quantize(x, "nvfp4") ** 2).sum()

    x = (noise(4, 40) * 100).requires_grad_()
    (loss if backend is None else torch.compile(loss, fullgraph=True, backend=backend))(
        x
    ).backward()
    assert torch.equal(x.grad, 2 * lowbit.quantize(x, "nvfp4").dequantize())


def test_forward_mode_and_second_derivatives():
    x, tangent = noise(2, 8)
    assert torch.equal(torch.func.jvp(stochastic, (x,), (tangent,))[1], tangent)
    hessian = torch.func.hessian(lambda x: (stochastic(x, key=1) ** 2).sum())(x)
    assert torch.equal(hessian, 2 * torch.eye(8))


def test_a_qtensor_carries_no_gradient():
    q = lowbit.quantize(noise(4, 8).requires_grad_(), "fp8_row")
    assert not q.dequantize().requires_grad
    q.scales.requires_grad_()
    with pytest.raises(ValueError, match="dequantize has no gradient"):
        q.dequantize()


@pytest.mark.parametrize("scheme", NAMED)
def test_vmap_treats_each_example_alone(isa, scheme):
    def quantized(x, key):
        return lowbit.quantize(x, scheme, rounding="stochastic", key=key)

    x, keys = noise(2, 3, 5, 37) * torch.logspace(-3, 3, 6).view(2, 3, 1, 1), torch.arange(3)
    batch = torch.vmap(torch.vmap(quantized), (0, None))(x, keys)
    values = torch.vmap(torch.vmap(lambda q: q.dequantize()))(batch)
    faked = torch.vmap(lambda x, key: stochastic(x, scheme, key), (1, 0))(x[1].movedim(0, 1), keys)
    assert torch.equal(values, batch.dequantize())
    assert torch.equal(faked, values[1])
    for i, j in [(0, 0), (0, 2), (1, 1)]:
        alone = quantized(x[i, j], j)
        assert all(torch.equal(a[i, j], b) for a, b in zip(parts_of(batch), parts_of(alone)))
        assert torch.equal(values[i, j], alone.dequantize())
    rows = torch.vmap(lambda x: stochastic(x, scheme, 4))(x[0, 0])
    assert torch.equal(rows[2], stochastic(x[0, 0, 2], scheme, 4))


def test_a_drawn_key_is_new_in_each_call_and_follows_the_seed():
    x = torch.full((8192,), 1.25)
    for function in (stochastic, torch.compile(stochastic, fullgraph=True)):
        torch.manual_seed(3)
        first, second = function(x), function(x)
        torch.manual_seed(3)
        assert torch.equal(first, function(x))
        assert independent(first, second)


def test_one_graph_serves_every_size():
    def there_and_back(x):
        return lowbit.quantize(x, "mxfp4").dequantize()

    compiled = torch.compile(there_and_back, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(noise(5, 70))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(noise(9, 100)), there_and_back(noise(9, 100)))
    assert torch.equal(compiled(noise(9, 101)), there_and_back(noise(9, 101)))


def test_an_exported_program_takes_and_gives_qtensors():
    class Requantize(torch.nn.Module):
        def forward(self, q):
            return lowbit.quantize(q.dequantize(), "nvfp4")

    file, q = io.BytesIO(), lowbit.quantize(noise(3, 45), "mxfp6")
    torch.export.save(torch.export.export(Requantize(), (q,)), file)
    file.seek(0)
    result = torch.export.load(file).module()(q)
    assert torch.equal(result.dequantize(), Requantize()(q).dequantize())


def test_tree_functions():
    q = lowbit.quantize(noise(3, 45), "nvfp4")
    paths = [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(q)[0]]
    assert paths == [".codes", ".stored_scales", ".global_scale"]
    assert torch.equal(_pytree.tree_map(torch.clone, q).dequantize(), q.dequantize())


def test_meta_tensors():
    q = lowbit.quantize(torch.empty(300, 45, device="meta"), "fp8_block")
    assert (q.scales.shape, q.dequantize().shape, q.nbytes) == ((3, 1), (300, 45), 13512)


def test_operators_pass_opcheck():
    ops, x = torch.ops.lowbit, noise(3, 45)
    text = Quantization(lowbit.as_scheme("nvfp4"), "float32", "stochastic").to_text()
    arguments = (x, text, torch.tensor([7, 0]), 0)
    torch.library.opcheck(ops._quantize.default, arguments)
    torch.library.opcheck(ops._dequantize.default, (ops._quantize(*arguments), text, [3, 45]))
    torch.library.opcheck(ops._fake_quantize.default, (x.requires_grad_(), *arguments[1:]))


def test_operators_check_what_the_core_trusts():
    ops, x, stream = torch.ops.lowbit, noise(3, 45), torch.tensor([7, 0])
    text = Quantization(lowbit.as_scheme("mxfp4"), "float32", "stochastic").to_text()
    parts = ops._quantize(x, text, stream, 0)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for call, message in [
        (lambda: ops._quantize(x.half(), text, stream, 0), "must be float32"),
        (lambda: ops._quantize(x, text, None, 0), "stream must be"),
        (lambda: ops._quantize(x, text, stream, 1), "stream must be"),
        (lambda: ops._quantize(x, text, stream, -1), "examples must"),
        (lambda: ops._quantize(x, "mxfp4", stream, 0), "describes no"),
        (lambda: ops._quantize(freed, text, stream, 0), "storage has been cut"),
        (lambda: ops._dequantize(parts, text, [3, 99]), "must have shape"),
        (lambda: ops._dequantize([parts[0], parts[1].to("meta")], text, [3, 45]), "one device"),
        (lambda: lowbit.quantize(x.to_sparse(), "fp8"), "dense"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.parametrize("scheme", NAMED)
def test_threads_and_flush_to_zero_change_nothing(scheme):
    x = noise(700, 900) * torch.logspace(-44, -30, 700)[:, None]
    expected, before = stochastic(x, scheme, 1).view(torch.int32), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        assert torch.equal(stochastic(x, scheme, 1).view(torch.int32), expected)
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)
        assert torch.equal(stochastic(x, scheme, 1).view(torch.int32), expected)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("scheme", NAMED)
def test_cuda_gives_the_same_bytes(scheme):
    x = noise(300, 500)
    assert torch.equal(stochastic(x.cuda(), scheme, 1).cpu(), stochastic(x, scheme, 1))
