"""What a CUDA graph needs of the keys and the operators, shown without a GPU."""

import pytest
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode

import lowbit
from lowbit._operators import OPERATORS
from lowbit.torch_backend import _keys, _register, _signatures
from lowbit.torch_backend._tensors import TENSORS
from tests.torch_backend.common import encode, expected, noise
from tests.torch_backend.fake_cuda import Calls, cuda, fake_calls


@pytest.fixture
def capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)


def on_the_gpu():
    return cuda(dtype=torch.int64)


@pytest.mark.parametrize(
    ("key", "draws"), [(lambda: None, 1), (lambda: 2**63 + 1, 0), (on_the_gpu, 0)]
)
def test_a_capture_holds_all_that_makes_the_stream(key, draws, capture):
    with fake_calls() as calls:
        encode(cuda(4, 32), key(), offset=5)
    assert len(calls.of("_convert")) == 1
    assert len(calls.of("randint")) == draws
    assert calls.on_the_host() == []


def test_a_key_on_the_gpu_needs_no_copy_of_the_offset():
    with fake_calls() as calls:
        encode(cuda(4, 32), on_the_gpu(), offset=5)
    assert calls.on_the_host() == []


def test_outside_a_capture_the_cpu_draws():
    with fake_calls() as calls:
        encode(cuda(4, 32))
    assert [keywords["device"].type for _, keywords in calls.of("randint")] == ["cpu"]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"key": torch.tensor(1)},
        lambda: {"key": torch.Generator()},
        lambda: {"key": on_the_gpu(), "offset": torch.tensor(1)},
    ],
)
def test_a_capture_refuses_what_it_would_freeze(options, capture):
    with fake_calls(), pytest.raises(RuntimeError, match="every replay would get the same bits"):
        encode(cuda(4, 32), **options())


def test_a_capture_refuses_a_saved_program_that_draws_on_the_cpu(monkeypatch):
    with Calls() as calls:
        encode(noise(4), 1)
    monkeypatch.setattr(_keys, "is_captured", lambda x: True)
    with pytest.raises(RuntimeError, match="every replay would get the same bits"):
        torch.ops.lowbit._convert(*calls.of("_convert")[0][0])


def test_a_compiled_graph_has_no_tensor_on_the_cpu():
    """Inductor would keep that part out of the CUDA graph, which would replay its first result."""
    graphs = []

    def both(x, step):
        return encode(x), lowbit.fake_quantize(x, "mxfp4", rounding="stochastic", key=step)

    compiled = torch.compile(both, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with FakeTensorMode():
        for step in (1, 2, 2**63 + 1):
            compiled(cuda(4, 32), step)
    for graph in graphs:
        values = [node.meta.get("example_value") for node in graph.graph.nodes]
        assert {x.device.type for x in values if isinstance(x, Tensor)} == {"cuda"}
        assert "randint" in graph.code


@pytest.mark.parametrize("key", [7, 2**63 + 5])
def test_a_stream_that_is_built_on_the_device_gives_the_same_bytes(key, monkeypatch):
    monkeypatch.setattr(_keys, "_may_be_replayed", lambda x: True)
    with Calls():
        assert torch.equal(encode(noise(99), key, offset=key), expected(noise(99), key, key))
    assert torch.ops.lowbit._int64_scalar_on(-key // 2, "cpu") == -key // 2


class Waits(TorchFunctionMode):
    """Lists the calls that would wait for a GPU: reads of its values, and copies from the host."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        copies = func in (torch.asarray, torch.as_tensor, torch.tensor)
        if copies and not (isinstance(args[0], Tensor) and args[0].is_meta):
            self.found.append(func.__name__)
        return func(*args, **kwargs or {})  # A meta tensor raises if it is read.


def test_an_operator_waits_for_the_gpu_only_if_it_is_tagged():
    x = torch.empty(32, 64, device="meta")
    with Calls() as calls:
        encode(x, 1)
        for scheme, rule in (("fp8", None), ("mxfp6", "ceil"), ("nvfp4", "mse")):
            options = {"rounding": "stochastic", "key": 1, "scale_rule": rule}
            packed = lowbit.quantize(x, scheme, **options)
            lowbit.linear(packed.dequantize(), packed)
        lowbit.fake_quantize(x, "mxfp4")
        lowbit.linear(x, x.clone().requires_grad_(), recipe="mxfp4", key=1)
        lowbit.tensor_stats(x)
    seen = {"regroup"}  # A compiler sees its portable path.
    for func, args, _, _ in calls.found:
        if read := _register.reader_of(func.overloadpacket.__name__):
            op, call = read(args)
            call.stream = call.stream and _keys.for_kernels(call.stream, ())
            with Waits() as waits:
                op.portable(TENSORS, call)
            assert op.waits or not waits.found, op.name
            seen.add(op.name)
    assert {op.name for op in OPERATORS if not op.waits} <= seen


@pytest.mark.skipif(not _signatures.NOT_IN_CUDA_GRAPHS, reason="this torch has no such tag")
def test_those_that_read_values_are_tagged():
    def is_tagged(name):
        return torch.Tag.cudagraph_unsafe in getattr(torch.ops.lowbit, name).default.tags

    assert all(
        map(is_tagged, ["_warn", "_stable_kernel", "_stable_matrix_exp", "_grouped_product"])
    )
    assert not any(map(is_tagged, ["_convert", "_convert_out", "_quantize", "_linear"]))
