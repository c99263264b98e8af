"""Tails, alignment, strides, overlap and threads: none of them shows in the bytes."""

import concurrent.futures
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16

import lowbit
from lowbit import E4M3, _core
from lowbit.numpy_backend import _backend
from tests.frameworks import FRAMEWORKS, dtype_of
from tests.rounding import reference
from tests.rounding.reference import FLOATS, assert_same

GUARD = 0xA5


def values(shape, dtype=bfloat16):
    rng = np.random.default_rng(0)
    return (rng.normal(size=shape) * np.exp2(rng.integers(-14, 8, shape))).astype(dtype)


def encode(x, fmt=E4M3, offset=0, out=None):
    return lowbit.encode(x, fmt, rounding="stochastic", key=7, offset=offset, out=out)


def expected(x, fmt=E4M3, offset=0):
    random = reference.random_bits(x.shape, 7, offset)
    return reference.encode(np.array(x), fmt, "stochastic", random=random)


def misaligned(like, by):
    """A copy that starts `by` bytes into a buffer of guard bytes, and that buffer."""
    buffer = np.full(by + like.nbytes + 64, GUARD, np.uint8)
    array = buffer[by : by + like.nbytes].view(like.dtype)
    array[...] = like
    return array, buffer


@pytest.mark.parametrize("source", FLOATS)
def test_every_tail_and_alignment(source, isa, sample):
    whole = values(600, dtype_of(source))
    codes = expected(whole)
    decoded = reference.narrow(reference.decode(codes, E4M3), whole.dtype)
    for size in sample(range(560), 40 if isa == "portable" else 560):
        part = slice(size % 37, size % 37 + size)
        for convert, before, after in (
            (lambda x, out, at=part.start: encode(x, offset=at, out=out), whole, codes),
            (lambda x, out: lowbit.decode(x, E4M3, out=out), codes, decoded),
        ):
            out, buffer = misaligned(np.zeros_like(after[part]), size % 67)
            assert convert(misaligned(before[part], size % 61)[0], out) is out
            assert_same(out, after[part])
            assert set(np.delete(buffer, slice(size % 67, -64))) == {GUARD}


@st.composite
def views(draw, shape, dtype):
    """An array of `shape` with its axes in any order in memory, stepped, or reversed."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1, -3])) for _ in shape]
    stored = np.zeros([shape[axis] * abs(steps[axis]) for axis in order], dtype)
    return stored.transpose(np.argsort(order).tolist())[(*(np.s_[::step] for step in steps), ...)]


@settings(max_examples=300)
@given(st.data(), st.sampled_from(FLOATS), st.sampled_from([E4M3, lowbit.BF16]))
def test_any_strides(data, source, fmt):
    sizes = st.lists(st.sampled_from([1, 2, 3, 8, 17, 64, 300, 700]), max_size=4)
    shape = data.draw(sizes.filter(lambda shape: np.prod(shape) < 250_000))
    x = data.draw(views(shape, dtype_of(source)))
    x[...] = values(shape, np.float32)
    codes = expected(x, fmt, 5)
    out = data.draw(views(shape, codes.dtype))
    assert_same(encode(x, fmt, 5), codes)
    assert_same(encode(x, fmt, 5, out), codes)
    decoded = lowbit.decode(out, fmt, out=data.draw(views(shape, x.dtype)))
    assert_same(decoded, reference.narrow(reference.decode(codes, fmt), x.dtype))


@pytest.mark.parametrize("shift", [-5000, -2, 0, 2, 64, 5000])
@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_overlapping_buffers(shift, name, isa):
    framework, size, x = FRAMEWORKS[name], 20_000, values(20_000)
    codes = expected(x)

    def overlapping(given, result):
        buffer = framework.array(np.zeros(4 * size, np.uint8))
        given, result = framework.array(given), framework.array(result)
        source = buffer[size : size + given.nbytes].view(given.dtype)
        source[...] = given
        return source, buffer[size + shift : size + shift + result.nbytes].view(result.dtype)

    source, out = overlapping(x, codes)
    assert_same(framework.numpy(encode(source, out=out)), codes)
    source, out = overlapping(codes, x)
    decoded = reference.narrow(reference.decode(codes, E4M3), bfloat16)
    assert_same(framework.numpy(lowbit.undo_int8_fp8(source, 3, out)), decoded)
    source, out = overlapping(x, x.astype(np.float16))
    got = lowbit.cast(source, "fp16", rounding="stochastic", key=7, out=out)
    assert_same(framework.numpy(got).view(np.uint16), expected(x, lowbit.FP16))


@pytest.fixture(scope="module")
def large():
    """A matrix that threads share, and the codes of it and of its transpose."""
    x = values((1501, 1499))
    return x, expected(x, offset=3), expected(x.T, offset=3)


@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_thread_counts(count, large, monkeypatch):
    import torch

    monkeypatch.setattr(_backend, "THREADS", _core.Threads.new(count))
    (x, *right), before = large, torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        for view, codes in zip((lambda x: x, lambda x: x.T), right):
            for name in ("numpy", "torch"):
                got = FRAMEWORKS[name].run(lambda x, view=view: encode(view(x), offset=3), x)
                assert_same(got, codes)
    finally:
        torch.set_num_threads(before)


def test_calls_from_many_python_threads(eager_framework):
    x = values(300_000)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: eager_framework.run(encode, x), range(32)))
    assert {codes.tobytes() for codes in results} == {expected(x).tobytes()}


@pytest.mark.parametrize("isa", _core.supported_instruction_sets())
def test_an_output_larger_than_the_caches(isa, use_isa):
    """Such an output is written with streaming stores."""
    use_isa(isa)
    x = np.resize(values(10_007), 2**25 + 99)
    codes = encode(x, offset=1)
    for by in (0, 16):
        assert_same(encode(x, offset=1, out=misaligned(np.zeros_like(codes), by)[0]), codes)
    assert_same(codes[-5000:], expected(x[-5000:], offset=x.size - 4999))
    decoded = lowbit.undo_int8_fp8(codes, 3)
    assert lowbit.undo_int8_fp8(codes, 3, np.zeros_like(x)).tobytes() == decoded.tobytes()


def test_the_portable_path_needs_little_memory(use_isa):
    use_isa("portable")
    x, out = np.ones((3, 2**22)), np.zeros((3, 2**22), np.uint8)
    tracemalloc.start()
    try:
        encode(x, offset=3, out=out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (out == 0x38).all()
    assert peak < 256e6


@pytest.mark.whole
@pytest.mark.parametrize(
    ("name", "path"), [("numpy", None), ("torch", None), ("jax", None), ("torch", "portable")]
)
def test_more_than_2_to_the_31_elements(name, path, use_isa):
    if path:
        use_isa(path)
    size = 2**31 + 12345

    def long_run(x):
        return encode(lowbit.backend_of(x).xp.broadcast_to(x, (size,)))

    codes = FRAMEWORKS[name].run(long_run, np.array([1.0625], bfloat16))
    for start in (0, 2**30 - 500, 2**31 - 500, size - 1000):
        piece = np.full(1000, 1.0625, bfloat16)
        assert_same(codes[start : start + 1000], expected(piece, offset=start))
