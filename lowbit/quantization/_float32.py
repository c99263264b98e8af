"""IEEE float32 arithmetic on bits held in int32, so that every device gives the same result.

A framework's own floats won't do: XLA flushes subnormals to zero, turns a division into a product
with a rounded reciprocal, and divides inexactly on GPUs. Only a kernel, which picks its
instructions, uses them. Every array here has at least one axis.
"""

from __future__ import annotations

import struct
from types import ModuleType

from lowbit._conversion import Conversion, code_dtype
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import _BY_DTYPE, FP16, Format
from lowbit.rounding import _recode

SIGN = -(2**31)
MAGNITUDE = 2**31 - 1
MIN_NORMAL = 2**23
INF = 0x7F800000
NAN = 0x7FC00000


def bits_of(number: float) -> int:
    return struct.unpack("<i", struct.pack("<f", number))[0]


def from_floats(backend: Backend, x: Array, dtype: str) -> Array:
    """The float32 bits of `x`. float64 is rounded to odd, and is inf from 2**128."""
    xp = backend.xp
    if dtype == "float32":
        return backend.bitcast(x, xp.int32)
    if dtype == "bfloat16":
        return xp.astype(backend.bitcast(x, xp.int16), xp.int32) << 16
    if dtype == "float16":
        if backend._has_ieee_floats:
            return backend.bitcast(xp.astype(x, xp.float32), xp.int32)
        return decode(backend, backend.bitcast(x, xp.int16), FP16)
    bits = backend.bitcast(x, xp.int64)
    field, fraction = (bits >> 52) & 0x7FF, bits & (2**52 - 1)
    exponent = xp.clip(field - (1023 - 127), max=255)
    significand = xp.where(field == 0, fraction, fraction | 2**52)
    shift = xp.clip(30 - exponent, min=29, max=62)
    kept = significand >> shift
    odd = kept | xp.astype(kept << shift != significand, xp.int64)
    magnitude = xp.clip((xp.clip(exponent - 1, min=0) << 23) + odd, max=INF)
    return xp.astype(magnitude, xp.int32) | (xp.astype(bits >> 32, xp.int32) & SIGN)


def largest_of(dtype: str) -> int:
    """The largest finite value that both float32 and `dtype` hold."""
    return INF - 1 if dtype == "float64" else bits_of(_BY_DTYPE[dtype].max)


def to_floats(backend: Backend, bits: Array, dtype: str) -> Array:
    """`bits`, in which any NaN is NAN, as an array of `dtype`, rounded to nearest."""
    xp = backend.xp
    if dtype == "float32":
        return backend.bitcast(bits, xp.float32)
    if dtype == "bfloat16":  # It is float32's high half.
        high = (bits + (((bits >> 16) & 1) + 0x7FFF)) >> 16
        return backend.bitcast(xp.astype(high, xp.int16), backend.dtype(dtype))
    if dtype == "float16":
        return encode(backend, Conversion("encode", _BY_DTYPE[dtype], "float32", dtype), bits)
    magnitude = bits & MAGNITUDE
    significand, exponent = (xp.astype(part, xp.int64) for part in split(backend, magnitude))
    field = xp.where(magnitude >= INF, 0x7FF, exponent + (1023 - 127))
    wide = xp.where(magnitude == 0, 0, (field << 52) | ((significand - MIN_NORMAL) << 29))
    return backend.bitcast(wide | (xp.astype(bits & SIGN, xp.int64) << 32), xp.float64)


def encode(
    backend: Backend, conversion: Conversion, bits: Array, random: Array | None = None
) -> Array:
    return _recode.apply(backend, conversion, backend.bitcast(bits, backend.xp.float32), random)


def decode(backend: Backend, codes: Array, fmt: Format) -> Array:
    if backend._has_ieee_floats and fmt.bits <= 8 and fmt._sign_bits and 0 <= fmt.bias <= 127:
        return _decoded_by_a_product(backend, codes, fmt)
    conversion = Conversion("decode", fmt, code_dtype(fmt), "float32")
    return backend.bitcast(_recode.apply(backend, conversion, codes, None), backend.xp.int32)


def _decoded_by_a_product(backend: Backend, codes: Array, fmt: Format) -> Array:
    """In float32's fields a code is right but for the bias, even if it is subnormal."""
    xp, sign = backend.xp, 1 << (fmt.bits - 1)
    codes = xp.astype(codes, xp.int32)
    magnitude = codes & ~sign
    unbiased = _floats(backend, magnitude << (23 - fmt.mantissa_bits)) * 2.0 ** (127 - fmt.bias)
    bits = backend.bitcast(unbiased, xp.int32)
    if fmt.has_nan:
        is_nan = magnitude > fmt._max_code
        bits = xp.where(is_nan | (codes == sign) if fmt.specials == "fnuz" else is_nan, NAN, bits)
    if fmt.has_inf:
        bits = xp.where(magnitude == fmt._max_code + 1, INF, bits)
    return bits | ((codes & sign) << (32 - fmt.bits))


def split(backend: Backend, magnitude: Array) -> tuple[Array, Array]:
    """A significand in [2**23, 2**24) and a biased exponent. Zero comes out as 2**-276."""
    xp = backend.xp
    lifted = backend.bitcast(xp.astype(magnitude, xp.float32), xp.int32) - (149 << 23)
    normal = xp.where(magnitude < MIN_NORMAL, lifted, magnitude)
    return (normal & (MIN_NORMAL - 1)) | MIN_NORMAL, normal >> 23


def divide(backend: Backend, a: Array, b: Array, up: bool = False) -> Array:
    """a / b, for a finite magnitude and a finite positive one: to nearest, or else `up`."""
    xp = backend.xp
    if backend._has_ieee_floats and not up:
        return backend.bitcast(_floats(backend, a) / _floats(backend, b), xp.int32)
    (top, top_exponent), (bottom, bottom_exponent) = split(backend, a), split(backend, b)
    # The device's quotient is near enough that the remainder, which is exact, fits in int32.
    ratio = xp.astype(top, xp.float32) / xp.astype(bottom, xp.float32)
    guess = xp.astype(ratio * 2.0**26, xp.int32)
    remainder = (top << 26) - guess * bottom
    correction = remainder // bottom
    inexact = xp.astype(remainder != correction * bottom, xp.int32)
    exponent = top_exponent - bottom_exponent + 126
    quotient = _join(xp, (guess + correction) | inexact, exponent, up)
    return xp.where(a == 0, 0, quotient)


def multiply(backend: Backend, a: Array, b: Array) -> Array:
    """a * b, for any floats. Every NaN comes out as NAN."""
    xp = backend.xp
    if backend._has_ieee_floats:
        return canonical(backend, _floats(backend, a) * _floats(backend, b))
    sign, a, b = (a ^ b) & SIGN, a & MAGNITUDE, b & MAGNITUDE
    (left, left_exponent), (right, right_exponent) = split(backend, a), split(backend, b)
    left_high, left_low, right_high, right_low = left >> 12, left & 4095, right >> 12, right & 4095
    low = left_low * right_low
    middle = left_high * right_low + left_low * right_high + (low >> 12)
    inexact = xp.clip((middle & 511) | (low & 4095), max=1)
    significand = (((left_high * right_high) << 3) + (middle >> 9)) | inexact
    product = _join(xp, significand, left_exponent + right_exponent - 127)
    zero, inf = (a == 0) | (b == 0), (a == INF) | (b == INF)
    product = xp.where(zero, 0, xp.where(inf, INF, product))
    return xp.where((a > INF) | (b > INF) | (zero & inf), NAN, product | sign)


def canonical(backend: Backend, x: Array) -> Array:
    """The bits of the float32 `x`, with NAN for every NaN."""
    return backend.xp.where(backend.xp.isnan(x), NAN, backend.bitcast(x, backend.xp.int32))


def _floats(backend: Backend, bits: Array) -> Array:
    return backend.bitcast(bits, backend.xp.float32)


def _join(xp: ModuleType, significand: Array, exponent: Array, up: bool = False) -> Array:
    """significand * 2**(exponent - 152), rounded. It is in [2**25, 2**27), and odd if inexact."""
    carry = significand >> 26
    exponent = exponent + carry
    shift = xp.clip(1 - exponent, min=0, max=26) + carry + 2
    half = xp.ones_like(shift) << (shift - 1)
    threshold = 2 * half - 1 if up else half - 1 + ((significand >> shift) & 1)
    kept = (significand + threshold) >> shift
    return xp.where(exponent > 254, INF, (xp.clip(exponent - 1, min=0, max=253) << 23) + kept)
