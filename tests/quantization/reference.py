"""The specification of scaled quantization, a block at a time in NumPy's own float32 arithmetic."""

import ml_dtypes
import numpy as np
import pytest

from lowbit import Scheme, as_scheme
from lowbit.formats import Format
from tests.frameworks import dtype_of
from tests.rounding import reference as rounding

NAMED = ["fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]
OWN = [
    Scheme("e5m2", 32, "e8m0"),
    Scheme("e3m2", 7, "e8m0"),
    Scheme("e4m3fnuz", (1, 128)),
    Scheme("e3m4", (None, 1)),
    Scheme("e2m1", (3, 5), "bf16"),
    Scheme("e2m1", (16, 16), "e4m3", global_scale=True),
    Scheme("e2m3", (None, None), "fp16", global_scale=True),
    Scheme("e2m1", 64, "fp16"),
    Scheme("e2m1", None),
    Scheme("e4m3", 48, "e5m2"),
    Scheme("e4m3", 1, "e8m0"),
    Scheme("fp16", (2, None), "e8m0"),
    Scheme(Format(2, 2, specials="finite"), 8, "e4m3fnuz", global_scale=True),
    Scheme(Format(2, 0, specials="finite"), 16),
    Scheme(Format(3, 3), 256, "e8m0"),
]
SCHEMES = [*map(as_scheme, NAMED), *OWN]

# For tests that try every scheme on every input.
ILL_SUITED = pytest.mark.filterwarnings("ignore:(the blocks of|some blocks are too)")

TINY, LARGEST = np.float32(2.0**-149), np.finfo(np.float32).max


def as_float32(x):
    """Exact, but for float64, which is rounded to odd and is inf from 2**128."""
    wide = rounding.widen(x)
    near = wide.astype(np.float32)
    cut = np.where(np.abs(near) > np.abs(wide), np.nextafter(near, np.float32(0)), near)
    odd = (cut.view(np.uint32) | (cut != wide)).view(np.float32)
    return np.where(np.abs(wide) < 2.0**128, odd, near)


def blocks(scheme, shape):
    """The shape of the scales, and for each scale its index and that of its block."""
    if scheme.block is None:
        return (), [((), ...)]
    sides = [1] * len(shape) + list(scheme.block)
    sides = list(zip(sides[-len(shape) :], shape))
    grid = tuple(1 if side is None else -(-size // side) for side, size in sides)

    def block(at):
        return tuple(slice(i * s, i * s + s) if s else slice(None) for i, (s, _) in zip(at, sides))

    return grid, [(at, block(at)) for at in np.ndindex(grid)]


def least_float32_from(wide):
    near = wide.astype(np.float32)
    return np.where(near < wide, np.nextafter(near, np.float32("inf")), near)


def fitted(amax, top, rule=None):
    if rule == "ceil":
        return least_float32_from(np.float64(amax) / top)
    ratio = amax / np.float32(top)
    return np.where(ratio < 2.0**-126, ratio + TINY, ratio)


def stored_scales(amax, scheme, rule, global_scale):
    top, fmt = scheme.element.max, scheme.scale
    if fmt.name == "e8m0":
        fraction, exponent = np.frexp(amax.astype(np.float64))
        power = exponent - np.frexp(top)[1] + ((fraction > np.frexp(top)[0]) & (rule == "ceil"))
        code = np.where(amax == 0, 0, np.clip(power + 127, 0, 255))
        return np.where(np.isfinite(amax), code, 255).astype(np.uint8)
    scale = fitted(amax, top, rule)
    if global_scale is not None:
        exact = fitted(amax, top * np.float64(global_scale), "ceil")
        scale = np.minimum(exact if rule == "ceil" else scale / global_scale, np.float32(fmt.max))
    scale = np.maximum(scale, np.float32(fmt.min_subnormal))
    scale = np.where(amax == 0, np.float32(fmt.min_normal), scale)
    scale = np.where(np.isfinite(amax) & np.isfinite(scale), scale, np.float32("nan"))
    mode = "up" if rule == "ceil" else "nearest"
    return scale if fmt.bits == 32 else np.asarray(rounding.encode(scale, fmt, mode))


def pack(codes, bits):
    if bits >= 8:
        return codes
    stream = (codes[..., None] >> np.arange(bits, dtype=np.uint8)) & 1
    stream = stream.reshape(*codes.shape[:-1], codes.shape[-1] * bits)
    return np.packbits(stream, axis=-1, bitorder="little")


@np.errstate(all="ignore")
def quantize(x, scheme, mode="nearest", key=0, rule=None):
    """The parts of the QTensor, and its float32 values."""
    scheme, x = as_scheme(scheme), as_float32(x)
    grid, where = blocks(scheme, x.shape)
    amax, spread = np.zeros(grid, np.float32), np.zeros(x.shape, np.float32)
    for at, block in where:
        amax[at] = np.abs(x[block]).max(initial=0)
    global_scale, factor = None, np.float32(1)
    if scheme.global_scale:
        largest = np.abs(x[np.isfinite(x)]).max(initial=0)
        factor = fitted(largest, scheme.element.max * scheme.scale.max, rule)
        factor = global_scale = np.where(largest == 0, np.float32(2.0**-126), factor)
    stored = stored_scales(amax, scheme, rule, global_scale)
    scales = stored if scheme.scale.bits == 32 else rounding.decode(stored, scheme.scale)
    for at, block in where:
        spread[block] = scales[at]

    divisor = np.maximum(spread * factor, TINY)
    quotient = np.copysign(np.maximum(np.abs(x) / divisor, np.minimum(np.abs(x), TINY)), x)
    quotient = np.where(np.isfinite(divisor), quotient, np.float32(0))
    random = rounding.random_bits(x.shape, key) if mode == "stochastic" else None
    codes = np.asarray(rounding.encode(quotient, scheme.element, mode, True, random))
    values = rounding.decode(codes, scheme.element).astype(np.float32) * spread * factor
    values = np.where(np.isfinite(spread), values.clip(-LARGEST, LARGEST), values)
    parts = (pack(codes, scheme.element.bits), stored)
    return (parts if global_scale is None else (*parts, global_scale)), np.asarray(values)


def narrow(values, dtype):
    """The float32 `values` in `dtype`. Those that are finite stay so."""
    top = np.float32(min(float(ml_dtypes.finfo(dtype).max), float(LARGEST)))
    return rounding.narrow(np.where(np.isfinite(values), values.clip(-top, top), values), dtype)


def parts_of(q):
    return (q.codes, q.stored_scales, *([] if q.global_scale is None else [q.global_scale]))


def weights(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype_of(dtype))


@np.errstate(all="ignore")
def hard_rows(dtype, columns=150, seed=0):
    """Rows at every magnitude, with ties, zeros, outliers, and a few that are not finite."""
    rng, dtype = np.random.default_rng(seed), dtype_of(dtype)
    low, high = (-26, 15) if dtype == np.float16 else (-152, 127)
    powers = np.concatenate([np.linspace(low, high, 40), low + np.arange(0, 48, 2), [0] * 8])
    x = rng.standard_normal((powers.size, columns))
    x[1::4] = np.round(x[1::4] * 16) / 16
    x[2::4] *= np.exp2(-rng.integers(0, 24, x[2::4].shape))
    x[3::8] *= np.exp2(-rng.integers(0, 200, x[3::8].shape))
    x = np.clip(x / 4, -1.9, 1.9) * np.exp2(np.minimum(powers.round(), high))[:, None]
    x[-1], x[-2, : columns // 2], x[-3, ::3] = 0.0, -0.0, 0.0
    x[-4, 3], x[-5, -1], x[-6, columns // 2] = np.nan, np.inf, -np.inf
    return x.astype(dtype)
