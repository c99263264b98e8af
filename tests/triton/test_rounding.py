"""The rounding kernel against the specification."""

import itertools

import numpy as np
import pytest
import torch

import lowbit
from lowbit.torch_backend import _kernels
from lowbit.torch_backend._triton import _launch
from tests.frameworks import FRAMEWORKS, dtype_of
from tests.rounding import reference
from tests.rounding.formats import NAMED, OTHERS, user_formats
from tests.rounding.reference import FLOATS, MODES, assert_same
from tests.torch_backend.common import encode, expected, noise
from tests.triton.common import DEVICE, only_kernels

TORCH, KEY, OFFSET = FRAMEWORKS["torch"], 0xF123456789ABCDEF, 2**36 - 1008
RANDOM = reference.random_bits(2**16, KEY, OFFSET)
WRITE_PORTABLY = _kernels._portably


@pytest.fixture(autouse=True)
def _only_kernels():
    with only_kernels():
        yield


def run(function, x, *arguments, **options):
    return TORCH.numpy(function(TORCH.array(x).to(DEVICE), *arguments, **options))


def check(fmt, settings, results):
    for source, rounding, saturate in settings:
        x = reference.hard_values(source, fmt)
        options = {"rounding": rounding, "saturate": saturate, "key": KEY, "offset": OFFSET}
        for name in ("encode", "round_to"):
            right = getattr(reference, name)(x, fmt, rounding, saturate, RANDOM)
            assert_same(
                run(getattr(lowbit, name), x, fmt, **options), right, x, f"{name} {options}"
            )
    codes = np.arange(256, dtype=np.uint8) if fmt.bits <= 8 else np.arange(2**16, dtype=np.uint16)
    for result in results:
        right = reference.narrow(reference.decode(codes, fmt), dtype_of(result))
        assert_same(run(lowbit.decode, codes, fmt, dtype=result), right, codes, result)


@pytest.mark.parametrize("fmt", NAMED + OTHERS, ids=str)
def test_named_formats(fmt, sample, few_programs):
    settings = list(itertools.product(FLOATS, MODES))
    chosen = [(source, mode, i % 5 < 2) for i, (source, mode) in enumerate(settings)]
    check(fmt, [("bfloat16", "stochastic", False), *sample(chosen, 1)], sample(FLOATS, 2))


def test_user_formats(sample, few_programs):
    for i, fmt in sample(list(enumerate(user_formats()))[::101], 4):
        check(fmt, [(FLOATS[i % 4], MODES[i % 6], i % 5 < 2)], FLOATS[i % 4 :][:1])


def test_cast_and_random_bits():
    x = noise(3000)
    got = lowbit.cast(x.to(DEVICE), torch.float8_e4m3fn, rounding="stochastic", key=4)
    assert torch.equal(got.cpu().view(torch.uint8), expected(x, 4))
    bits = run(lowbit.random_bits, np.zeros(3000, np.int8), key=4, offset=3)
    assert_same(bits, reference.random_bits(3000, 4, 3))


@pytest.mark.parametrize("offset", [0, 5, 2**32 - 100, 2**36 - 160, 2**63 - 50, 2**64 - 77])
def test_offsets_and_tails(offset, sample):
    for shape in [(0, 3), *sample([(), (1,), (2047,), (2048,), (3, 683)], 2)]:
        x = noise(*shape)
        right = expected(x.reshape(-1), KEY, offset).reshape(shape)
        assert torch.equal(encode(x.to(DEVICE), KEY, offset=offset).cpu(), right)


def test_strides_and_overlap():
    x = noise(6, 7, 90).to(DEVICE)
    for view in (x.permute(2, 0, 1), x[1::2, :, 3:], x[:1].expand(4, 7, 90)):
        out = torch.zeros((*view.shape, 2), dtype=torch.uint8, device=DEVICE)
        encode(view, 1, out=out[..., 0])
        assert torch.equal(out[..., 0].cpu(), expected(view, 1))
        assert not out[..., 1].any()
    memory = noise(5000).bfloat16().to(DEVICE)
    before = memory[:-1].clone()
    assert torch.equal(lowbit.cast(memory[:-1], "bf16", out=memory[1:]), before)


def test_examples_and_shards():
    x, keys = noise(3, 5, 200), torch.tensor([4, 5, 6], device=DEVICE)
    got = torch.vmap(lambda x, key: encode(x, key, offset=9))(x.to(DEVICE), keys)
    assert torch.equal(got.cpu(), torch.stack([expected(x[i], 4 + i, 9) for i in range(3)]))
    shared = torch.vmap(lambda x: encode(x, 4))(x.to(DEVICE))
    assert torch.equal(shared.cpu(), torch.stack([expected(row, 4) for row in x]))
    text = "encode e4m3_bias7_fn float32 uint8 stochastic overflow"
    for corner, index in ((100, np.s_[:, :, 100:]), (400, np.s_[:, 2:])):
        shard, stream = x[index].contiguous().to(DEVICE), torch.tensor([7, corner])
        got = torch.ops.lowbit._convert(shard, text, stream, [1000, 200, 1])
        assert torch.equal(got.cpu(), expected(x, 7)[index])


def test_a_triton_that_fails_warns_once_and_gives_way(monkeypatch):
    monkeypatch.setattr(_launch, "kernel", lambda *_: 1 / 0)
    warns = pytest.warns(RuntimeWarning, match="ZeroDivisionError.*portable path")
    with only_kernels(portable=WRITE_PORTABLY), warns as caught:
        results = [encode(noise(99).to(DEVICE), 1).cpu() for _ in range(2)]
    assert len(caught) == 1
    assert all(torch.equal(result, expected(noise(99), 1)) for result in results)


def test_a_kernel_that_fails_is_tried_once_and_costs_no_other(monkeypatch):
    x, write, tried = noise(99).to(DEVICE), _launch.kernel, []
    with only_kernels(portable=WRITE_PORTABLY), monkeypatch.context() as failing:
        failing.setattr(_launch, "kernel", lambda *key: tried.append(key) or 1 / 0)
        with pytest.warns(RuntimeWarning, match="lowbit_convert"):
            encode(x.half(), 1)
        encode(x.half(), 1)
        failing.setattr(_launch, "kernel", write)
        failing.setattr(_kernels, "_portably", None)
        assert torch.equal(encode(x, 1).cpu(), expected(x, 1))
    assert len(tried) == 1
