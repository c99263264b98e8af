"""Every kernel gives the same bytes from many threads, after a fork and under flush-to-zero."""

import concurrent.futures
import hashlib
import itertools
import multiprocessing
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lowbit
from lowbit import _native
from tests.frameworks import FRAMEWORKS, dtype_of
from tests.rounding.reference import FLOATS, MODES

TORCH = FRAMEWORKS["torch"]
SHAPES = [(1, 1), (3, 31), (2, 1029), (130, 131)]
LARGE = (1100, 1027)  # Enough to be shared among threads.


def any_bits(dtype, shape):
    """Every kind of float: subnormals, inf and NaN too. Made without float arithmetic."""
    rng, size = np.random.default_rng(shape), dtype_of(dtype).itemsize
    bits = rng.integers(2 ** (8 * size), size=shape, dtype=f"uint{8 * size}")
    bits[0] >>= 8  # A row of subnormals and tiny normals.
    return bits.view(dtype_of(dtype))


def rounding(x):
    formats = ("e4m3", "e5m2fnuz", "e2m1", "e8m0", "bf16", "fp16")
    for fmt, mode in zip(formats * 2, (*MODES, *["stochastic"] * 6)):
        codes = lowbit.encode(x, fmt, rounding=mode, key=1, offset=3)
        yield from (codes, lowbit.decode(codes, fmt, dtype=x.dtype))
        yield lowbit.round_to(x.T, fmt, rounding=mode, key=2)
    yield lowbit.unpack(lowbit.pack(lowbit.encode(x, "e2m3"), "e2m3"), "e2m3")


def statistics(x):
    stats = lowbit.tensor_stats(x, "e4m3")
    yield np.array([stats.nan, stats.inf, stats.zero, stats.overflow, stats.underflow])
    yield np.array([lowbit.detect_overflow(x), stats.subnormal])


def quantization(x):
    schemes = ("fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4")
    for scheme, mode in zip(schemes, itertools.cycle(("stochastic", "nearest"))):
        quantized = lowbit.quantize(x, scheme, rounding=mode, key=1)
        yield from (quantized.codes, quantized.dequantize())
    for scheme, columns in zip(schemes, itertools.cycle((9, 1301, 130))):
        matrix = x.reshape(-1)[: x.reshape(-1).shape[0] // columns * columns].reshape(-1, columns)
        for view, rule in ((matrix, "mse"), (matrix.T, "ceil")) if matrix.shape[0] > 1 else ():
            quantized = lowbit.quantize(view, scheme, scale_rule=rule)
            yield from (quantized.codes, quantized.dequantize())


def optimizers(x):
    optim = lowbit.torch_backend.optim
    for kind, options in ((optim.AdamW, {}), (optim.SGD, {"momentum": 0.9})) * (x.itemsize == 2):
        weight = TORCH.array(x)
        weight.grad = TORCH.array(x[:, ::-1])
        optimizer = kind([weight], lr=0.01, seed=1, **options)
        for _ in range(2):
            optimizer.step()
        yield TORCH.numpy(weight)


def scaled_tensors(x):
    """On ordinary numbers with exponents far apart, which the exact product has to sum."""
    rng, (rows, columns) = np.random.default_rng(0), x.shape
    a, b = (
        lowbit.torch_backend.STensor(
            TORCH.array(rng.uniform(-1, 1, shape).astype(x.dtype)),
            TORCH.array(rng.integers(-9000, 9000, shape).astype(np.float32)),
        )
        for shape in ((rows, columns), (columns, 19))
    )
    for result in (a * a + a, a @ b):
        yield from (TORCH.numpy(result.data), TORCH.numpy(result.exponent))


WORK = [rounding, statistics, quantization, optimizers, scaled_tensors]


def digests(shapes=SHAPES):
    found = {}
    for work, dtype, shape in itertools.product(WORK, FLOATS, shapes):
        if shape == LARGE and dtype != "bfloat16":
            continue
        results = b"".join(result.tobytes() for result in work(any_bits(dtype, shape)))
        found[work.__name__, dtype, shape] = hashlib.sha256(results).hexdigest()
    return found


@pytest.fixture(params=_native.choices()[:-1])
def kernels(request, use_isa):
    use_isa(request.param)


def test_every_instruction_set_gives_the_same_bytes(kernels, use_isa):
    got = digests()
    use_isa("baseline")
    assert got == digests()


def test_flush_to_zero(kernels):
    right = digests()
    assert torch.set_flush_denormal(True)
    try:
        assert float(np.float32(2e-38) / np.float32(4)) == 0
        got = digests()
    finally:
        torch.set_flush_denormal(False)
    assert got == right


@pytest.mark.parametrize("threads", ["torch's", pytest.param("own", marks=pytest.mark.whole)])
def test_many_python_threads(threads, monkeypatch):
    if threads == "own":  # As before torch 2.10.
        monkeypatch.setattr("lowbit.torch_backend._kernels._torch_pool", lambda: None)
    right = digests([SHAPES[-1], LARGE])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for got in pool.map(digests, [SHAPES[-1:]] * 6 + [[LARGE]] * 2):
            assert got.items() <= right.items()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_after_a_fork():
    right = digests([LARGE])
    # As in a DataLoader's workers: torch's own pool hangs in a child unless it is told this.
    with multiprocessing.get_context("fork").Pool(1, torch.set_num_threads, (1,)) as pool:
        assert pool.apply_async(digests, ([LARGE],)).get(timeout=300) == right


@pytest.mark.whole
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_million_calls_leak_nothing():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def run(times):
        for key in range(times):
            codes = lowbit.encode(tensor, "e2m1", rounding="stochastic", key=key)
            lowbit.decode(codes, "e2m1", out=tensor)
            lowbit.pack(codes, "e2m1")
            lowbit.round_to(tensor.T, "e4m3")
            lowbit.encode(array.T, "e4m3", rounding="stochastic", key=key)

    array = np.ones((4, 4), np.float32)
    tensor, times = torch.ones(4, 4), 200_000
    run(2000)
    before, references = resident(), (sys.getrefcount(array), sys.getrefcount(tensor))
    run(times)
    assert resident() - before < 8 * times  # The smallest allocation is 16 bytes.
    assert (sys.getrefcount(array), sys.getrefcount(tensor)) == references
