"""On a GPU or TPU, the bytes are those of the CPU. Everything here skips without one."""

import itertools

import numpy as np
import pytest
import torch

import lowbit
from lowbit import _native
from tests.frameworks import FRAMEWORKS
from tests.parity.test_rounding import everything
from tests.rounding import reference
from tests.rounding.formats import NAMED
from tests.rounding.reference import MODES, assert_same, bits_of
from tests.torch_backend.common import encode, expected, independent, midpoints, noise

pytestmark = pytest.mark.gpu
SETTINGS = list(itertools.product(NAMED, MODES, (False, True)))
SOURCES = ["bfloat16", "float16", "float32"]


@pytest.fixture(params=[_native.choices()[0], "portable"], ids=["fused", "portable"])
def device(request, use_isa):
    if not torch.accelerator.is_available():
        pytest.skip("torch has no GPU")
    use_isa(request.param)
    return torch.accelerator.current_accelerator()


@pytest.mark.parametrize("source", SOURCES)
def test_torch(source, device, sample):
    x, settings = reference.hard_values(source, lowbit.E4M3).reshape(128, 512), sample(SETTINGS, 8)
    results = everything(FRAMEWORKS["torch"].array(x).to(device), settings)
    for got, right in zip(results, everything(x, settings)):
        assert got.device.type == device.type
        assert_same(bits_of(FRAMEWORKS["torch"].numpy(got)), bits_of(right))


def test_torch_compiled(device):
    function = torch.compile(lambda x: (encode(x, 3), encode(x), encode(x)), fullgraph=True)
    keyed, first, second = function(midpoints(4096).to(device))
    assert torch.equal(keyed.cpu(), expected(midpoints(4096), 3))
    assert independent(first, second)


def test_cuda_neither_waits_for_the_gpu_nor_takes_much_memory(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    x = noise(2**13, 2**14).to(device).T
    out = encode(x, 1)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    key = torch.tensor(1, device=device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        encode(x, key, out=out)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 256 * 10**6


def test_each_replay_of_a_cuda_graph_draws_anew(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    x, graph = midpoints(4096).to(device), torch.cuda.CUDAGraph()
    encode(x, torch.tensor(0, device=device))  # Compiles the kernel.
    with torch.cuda.graph(graph):
        codes = encode(x)
    graph.replay()
    first = codes.clone()
    graph.replay()
    assert independent(first, codes)


def test_a_cuda_graph_gives_a_keys_bytes(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    x, key = midpoints(4096).to(device), torch.tensor(0, device=device)
    graph = torch.cuda.CUDAGraph()
    encode(x, key)  # Compiles the kernel.
    with torch.cuda.graph(graph):
        by_int, by_tensor = encode(x, 2**63 + 1), encode(x, key)
    for step in (1, 2):
        key.fill_(step)
        graph.replay()
        assert torch.equal(by_tensor.cpu(), expected(x, step))
        assert torch.equal(by_int.cpu(), expected(x, 2**63 + 1))


def test_reduce_overhead_draws_anew_and_follows_its_key(device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    x, draws = midpoints(4096).to(device), []
    both = torch.compile(lambda x, key: (encode(x), encode(x, key)), mode="reduce-overhead")
    for key in (1, 1, 1, 2, 2, 2, 2**40, 1, *map(torch.tensor, range(4))):
        torch.compiler.cudagraph_mark_step_begin()
        drawn, keyed = both(x, key)
        draws.append(drawn.cpu())
        assert torch.equal(keyed.cpu(), expected(x, int(key)))
    assert all(map(independent, draws, draws[1:]))


@pytest.mark.parametrize("source", SOURCES)
def test_jax(source, sample):
    import jax

    if jax.default_backend() == "cpu":
        pytest.skip("JAX has no GPU or TPU")
    x, settings = reference.hard_values(source, lowbit.E4M3).reshape(128, 512), sample(SETTINGS, 8)
    results = jax.jit(lambda x: everything(x, settings))(x)
    for got, right in zip(results, everything(x, settings)):
        assert_same(bits_of(np.asarray(got)), bits_of(right))
