"""The quantization kernels give the core's bytes."""

import pytest
import torch

import lowbit
from lowbit import Scheme
from lowbit._op import Call
from lowbit._stream import Stream
from lowbit.quantization._api import peak_of, quantize_with_peak
from lowbit.quantization._ops import QUANTIZE
from lowbit.quantization._plan import Quantization
from lowbit.torch_backend import _kernels
from lowbit.torch_backend._tensors import TENSORS
from tests.frameworks import FRAMEWORKS
from tests.quantization.reference import ILL_SUITED, NAMED, SCHEMES, hard_rows, parts_of
from tests.rounding.reference import FLOATS, MODES
from tests.torch_backend.common import noise
from tests.triton.common import assert_as_the_core, assert_same_bytes, by_kernels

pytestmark = ILL_SUITED
RANDOM = {"rounding": "stochastic", "key": 0xF123456789ABCDEF}
EXTRA = [Scheme("e4m3", (256, 256)), Scheme("e2m1", (1, None), "e4m3", global_scale=True)]


def hard(dtype):
    return FRAMEWORKS["torch"].array(hard_rows(dtype))


def there_and_back(scheme, **options):
    def function(x):
        q = lowbit.quantize(x, scheme, **options)
        return parts_of(q), q.dequantize()

    return function


@pytest.mark.parametrize("scheme", SCHEMES + EXTRA, ids=str)
def test_hard_rows(scheme, sample, few_programs):
    settings = [(FLOATS[i % 4], MODES[i], "ceil" if i % 3 == 2 else None) for i in range(6)]
    for dtype, rounding, rule in sample(settings, 1):
        function = there_and_back(scheme, rounding=rounding, key=3, scale_rule=rule)
        assert_as_the_core(function, hard(dtype))
        if scheme.block is None or scheme.block[0] is None:  # Else one NaN spoils them all.
            assert_as_the_core(function, hard(dtype)[:-6])


@pytest.mark.parametrize("scheme", NAMED)
def test_fake_quantize(scheme, sample, few_programs):
    for dtype, axis in sample([(dtype, axis) for dtype in FLOATS[:3] for axis in (0, 1)], 1):
        x = hard(dtype)[: -6 if scheme == "fp8" else None]
        assert_as_the_core(lambda x, at=axis: lowbit.fake_quantize(x, scheme, at, **RANDOM), x)


def test_the_search_for_scales(sample, few_programs):
    schemes = [*NAMED[1:], Scheme("e2m1", (16, 16), "e4m3", global_scale=True)]
    for scheme in ["nvfp4", *sample([*schemes, Scheme("e2m1", (None, 1), "bf16")], 1)]:
        assert_as_the_core(there_and_back(scheme, scale_rule="mse"), hard("float32"))


@pytest.mark.parametrize("scheme", ["fp8", Scheme("e2m1", 48, "e4m3")], ids=str)
def test_a_search_over_blocks_that_fit_no_tile_takes_the_portable_path(scheme):
    function, x = there_and_back(scheme, scale_rule="mse"), noise(5, 100)
    assert_same_bytes(by_kernels(function, x, portable=_kernels._portably), function(x))


@pytest.mark.parametrize("scheme", [*NAMED, Scheme("e3m2", (3, 48), "bf16")], ids=str)
def test_shapes_and_strides_across_many_tiles(scheme, sample):
    x = noise(2, 9, 2, 270) * noise(2, 9, 2, 1).exp()
    views = [x[:, :, 0], x.view(36, 270)[:20].T, x[..., 5:38:2], x.flatten()[:2100], x[0, 0, 0, :1]]
    for view in sample([*views, noise(130, 3), noise(1, 16400).expand(2, -1)], 2):
        assert_as_the_core(there_and_back(scheme), view)


def test_a_scalar():
    assert_as_the_core(there_and_back("fp8", **RANDOM), torch.tensor(-3.0))


@pytest.mark.parametrize("scheme", ["fp8", "fp8_block", "nvfp4"])
def test_each_example_has_its_own_key_and_peak(scheme):
    def one(x, key):
        return there_and_back(scheme, rounding="stochastic", key=key)(x)

    x, keys = noise(2, 2, 3, 40) * torch.tensor([1, 100]).view(2, 1, 1, 1), torch.tensor([5, -6])
    assert_as_the_core(torch.vmap(one), x, keys)


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_a_shard_takes_the_peak_and_the_stream_of_the_whole(scheme):
    whole = noise(6, 96)
    plan = Quantization(lowbit.as_scheme(scheme), "float32", "stochastic")

    def shard(x, peak):
        return TENSORS._run(QUANTIZE, Call(plan, [x, peak], Stream((7, 2 * 96 + 48), (96, 1))))

    codes = by_kernels(shard, whole[2:, 48:], peak_of(whole, scheme))[0]
    want = quantize_with_peak(whole, scheme, None, rounding="stochastic", key=7).codes
    assert torch.equal(codes, want[2:, want.shape[1] // 2 :])


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp6", "nvfp4"])
def test_every_code_with_every_scale(scheme, sample, few_programs):
    like = lowbit.quantize(noise(256, 256), scheme)
    codes = torch.arange(256, dtype=torch.uint8).expand(256, -1) & (2**like.scheme.element.bits - 1)
    scales = torch.arange(256, dtype=torch.uint8)[:, None].expand_as(like.stored_scales)
    packed = lowbit.pack(codes.contiguous(), like.scheme.element)
    for dtype in sample(FLOATS, 1):

        def dequantize(codes, scales, factor=None, dtype=dtype):
            q = lowbit.QTensor(codes, scales, scheme, (256, 256), global_scale=factor)
            return q.dequantize(dtype)

        assert_as_the_core(dequantize, packed, scales, *parts_of(like)[2:])
