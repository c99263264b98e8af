"""The torch programs and the model that a release saved."""

import torch

import lowbit
import lowbit.torch_backend
from tests.frameworks import FRAMEWORKS
from tests.release.keyed import KEY, digest, values

CUSTOM = lowbit.Format(3, 3, bias=2, specials="fn")


def scripted(x):
    codes = lowbit.round_to_fp8_represented_as_int8(x, 3)
    others = torch.ops.custom.round_to_fp8_represented_as_int8(x, 2)
    return lowbit.undo_int8_fp8(codes, 3), torch.ops.custom.undo_int8_fp8(others, 2)


def rounding(x):
    stochastic = {"rounding": "stochastic", "key": KEY, "offset": 5}
    codes = lowbit.encode(x, "e2m1", saturate=True, **stochastic)
    out = torch.empty_like(x, dtype=torch.uint8)
    lowbit.encode(x, "e5m2", out=out, **stochastic)
    return (
        out,
        lowbit.decode(lowbit.unpack(lowbit.pack(codes, "e2m1"), "e2m1"), "e2m1"),
        lowbit.round_to(x, CUSTOM, saturate=True),
        lowbit.cast(x, torch.bfloat16, **stochastic),
        lowbit.random_bits(x, key=KEY),
    )


def quantization(x):
    q = lowbit.quantize(x, "nvfp4", rounding="stochastic", key=KEY)
    return (
        q.codes,
        q.dequantize(torch.bfloat16),
        lowbit.fake_quantize(x, "mxfp4", scale_rule="ceil"),
        lowbit.fake_quantize(x, lowbit.Scheme(CUSTOM, (2, None)), rounding="stochastic", key=3),
    )


def overflow(x):
    stats = lowbit.tensor_stats(x, "e2m1")
    found = lowbit.detect_overflow(x / 0, "logits", thresholds=[4])
    return stats.absmax, stats.overflow, stats.underflow, stats.zero, torch.as_tensor(found)


def stable(x):
    """torch can't export an STensor, so this calls its kernels as a compiled graph does."""
    normalize, to_plain, add, multiply, matmul = range(5)
    kernel = torch.ops.lowbit._stable_kernel
    small = (x[None, :, :4] * 4).round().clamp(-7, 7)  # Every step is exact.
    shift = torch.full_like(small, 20, dtype=torch.int32)
    s = kernel(normalize, small, shift, None, None)
    results = [kernel(operation, *s, *s) for operation in (add, multiply, matmul)]
    return tuple(kernel(to_plain, *result, None, None)[0] for result in results)


EXPORTED = {each.__name__: each for each in (rounding, quantization, overflow, stable)}


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def example():
    return FRAMEWORKS["torch"].array(values((4, 40)))


def result_of(program):
    return [digest([FRAMEWORKS["torch"].numpy(x)]) for x in program(example())]


def kept_model():
    """Without `keep_in_fp32`, the first layer overflows and the result is NaN."""
    layers = [
        torch.nn.Linear(2, 2, bias=False),
        torch.nn.LayerNorm(2),
        torch.nn.Linear(2, 1, bias=False),
    ]
    model = torch.nn.Sequential(*layers).half()
    model[0].weight.data = torch.tensor([[300.0, 0], [0, 400.0]]).half()
    model[2].weight.data = torch.tensor([[2.0, 5.0]]).half()
    return lowbit.torch_backend.keep_in_fp32(model, ["0"])
