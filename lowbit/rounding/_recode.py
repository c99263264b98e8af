"""The portable path's arithmetic: the codes of one format to those of another, in int32.

Floats are never computed on, so it doesn't matter how a device treats subnormals or NaN. Encoding
and decoding are the same step, with the array's dtype on one side or the other.

From bfloat16 to E4M3, 1.1875 is split into the exponent 0 and the significand 1.0011000 (binary).
E4M3 keeps three bits after the point, so four are discarded. Every rounding mode adds a threshold
of its own and then truncates: nearest adds 1000 here, since 1.001 is odd, and gets 1.010.
"""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple

from lowbit._arguments import signed
from lowbit._conversion import Conversion
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import _BY_DTYPE, Format

_FLOAT64_HIGH_HALF = Format(11, 20)
_TAIL = 29  # float64's significand is kept as 24 bits, and a tail of this many.
_FRACTION = 30  # Thresholds are fractions of one step, in this many bits.


class _Number(NamedTuple):
    """±significand * 2**(field - source.bias - point), with `tail` below, unless inf or NaN."""

    negative: Array
    field: Array
    significand: Array
    tail: Array | None
    inf: Array
    nan: Array
    point: int
    source: Format


def apply(backend: Backend, conversion: Conversion, x: Array, random: Array | None) -> Array:
    """The conversion of `x`, which has at least one axis. `random` is R, where that is needed."""
    if conversion.operation == "random_bits":
        assert random is not None
        return random
    xp, fmt = backend.xp, conversion.fmt
    codes, low_half = _as_int32(backend, x, conversion.source)
    if conversion.operation != "decode":
        number = _split(backend, codes, low_half, _layout(conversion.source), fmt)
        codes = _join(xp, number, conversion, random)
    if conversion.operation != "encode":
        layout = _layout(conversion.result)
        exact = _split(backend, codes, None, fmt, layout)
        codes = _join(xp, exact, Conversion("encode", layout, "", ""), None)
    result = _as_dtype(backend, codes, conversion.result)
    if conversion.operation == "round_to" and not fmt.has_nan:
        # Chosen as integers: a select of floats may rewrite a NaN's payload.
        integer = backend.dtype(integer_like(conversion.source))
        kept = xp.where(number.nan, backend.bitcast(x, integer), backend.bitcast(result, integer))
        return backend.bitcast(kept, x.dtype)
    return result


def _layout(dtype: str) -> Format:
    return _FLOAT64_HIGH_HALF if dtype == "float64" else _BY_DTYPE[dtype]


def _width(dtype: str) -> int:
    return max(_BY_DTYPE[dtype].bits, 8) if dtype in _BY_DTYPE else int(dtype.partition("int")[2])


def integer_like(dtype: str) -> str:
    """The integer dtype that holds the bits of `dtype`."""
    return "uint8" if _width(dtype) == 8 else f"int{_width(dtype)}"


def _as_int32(backend: Backend, x: Array, dtype: str) -> tuple[Array, Array | None]:
    """The top 32 bits of each element, or all if fewer, and for float64 the other 32."""
    xp = backend.xp
    bits = backend.bitcast(x, backend.dtype(integer_like(dtype)))
    if dtype == "float64":
        return xp.astype(bits >> 32, xp.int32), xp.astype(bits, xp.int32)
    codes = xp.astype(bits, xp.int32, copy=False)
    return codes & 0xFFFF if _width(dtype) == 16 else codes, None


def _as_dtype(backend: Backend, codes: Array, dtype: str) -> Array:
    bits = backend.xp.astype(codes, backend.dtype(integer_like(dtype)), copy=False)
    return backend.bitcast(bits << 32 if dtype == "float64" else bits, backend.dtype(dtype))


def _sign_mask(fmt: Format) -> int:
    return signed(fmt._sign_bits << (fmt.bits - 1), 32)


def _split(
    backend: Backend, codes: Array, low_half: Array | None, fmt: Format, target: Format
) -> _Number:
    xp, m = backend.xp, fmt.mantissa_bits
    magnitude = codes & ~_sign_mask(fmt)
    negative = magnitude != codes
    field = xp.clip(magnitude >> m, min=fmt._sign_bits)
    significand = magnitude - ((field - 1) << m)
    point, tail = max(m, target.mantissa_bits), None
    if low_half is not None:
        significand = (significand << 3) | ((low_half >> _TAIL) & 7)
        point, tail = m + 3, low_half & (2**_TAIL - 1)
        magnitude = magnitude | xp.astype(low_half != 0, xp.int32)
    elif target._min_exponent < fmt._min_exponent:
        # Subnormals may be normal in the target. The exact float of an integer finds its top bit.
        top_bit = (backend.bitcast(xp.astype(significand, xp.float32), xp.int32) >> 23) - 127
        field = xp.where(significand == 0, target._min_exponent + fmt.bias, field + top_bit - m)
        significand = significand << xp.clip(point - top_bit, max=point)
    elif point > m:
        significand = significand << (point - m)

    inf = magnitude == (fmt._max_code + 1 if fmt.has_inf else -1)
    nan = magnitude > fmt._max_code + fmt.has_inf
    if fmt.specials == "fnuz":
        nan = nan | (codes == _sign_mask(fmt))
    return _Number(negative, field, significand, tail, inf, nan, point, fmt)


def _join(xp: ModuleType, number: _Number, conversion: Conversion, random: Array | None) -> Array:
    """Steps that the two formats make needless are left out: on a GPU, arithmetic is the cost."""
    fmt, source, rounding = conversion.fmt, number.source, conversion.rounding
    m, lowest = fmt.mantissa_bits, source._min_exponent
    if fmt._min_exponent < lowest:
        lowest -= source.mantissa_bits
    field, discard = number.field, number.point - m
    if lowest < fmt._min_exponent:  # Each binade below the normal ones discards one more bit.
        field = xp.clip(field, min=fmt._min_exponent + source.bias)
        discard = field - number.field + discard
    code = (field + (fmt.bias - source.bias - 1)) << m

    overflow = conversion.saturated_code if conversion.saturates else fmt._max_code + 1
    directed = rounding in ("toward_zero", "up", "down")
    outward = number.negative if rounding == "down" else ~number.negative
    if isinstance(discard, int) and discard == 0:
        code = code + number.significand
    else:
        code = code + _rounded(xp, number, discard, code, rounding, outward, random)
    if directed and conversion.saturated_code != overflow:
        passes = number.inf if rounding == "toward_zero" else number.inf | outward
        code = xp.where(passes, code, xp.clip(code, max=conversion.saturated_code))
    code = xp.clip(code, max=overflow)
    if source.has_inf and source._max_exponent < fmt._max_exponent:
        code = xp.where(number.inf, overflow, code)
    return _with_sign_and_nan(xp, code, number, fmt)


def _rounded(
    xp: ModuleType,
    number: _Number,
    discard: Array | int,
    base: Array,
    rounding: str,
    outward: Array,
    random: Array | None,
) -> Array:
    """The significand less its last `discard` bits. Every mode adds a threshold and truncates."""
    significand, tail = number.significand, number.tail
    cut = discard if isinstance(discard, int) else xp.clip(discard, max=_FRACTION)
    if random is not None:
        threshold = (random << (_FRACTION - 16)) | 2 ** (_FRACTION - 17)
        if number.point > _FRACTION - 18 and not isinstance(discard, int):
            significand = significand >> xp.clip(discard - cut, max=31)
        if tail is not None:
            below = (threshold << cut) & (2**_FRACTION - 1)
            significand = significand + ((below + (tail << (_FRACTION - _TAIL))) >> _FRACTION)
        return (significand + (threshold >> (_FRACTION - cut))) >> cut

    if tail is not None:
        significand = significand | xp.clip(tail, max=1)
    if rounding == "toward_zero":
        return significand >> cut
    if rounding == "nearest":
        threshold = ((base + (significand >> cut)) & 1) + (2 ** (_FRACTION - 1) - 1)
    elif rounding == "nearest_away":
        threshold = xp.full_like(significand, 2 ** (_FRACTION - 1))
    else:
        threshold = xp.astype(outward, xp.int32) * (2**_FRACTION - 1)
    return (significand + (threshold >> (_FRACTION - cut))) >> cut


def _with_sign_and_nan(xp: ModuleType, code: Array, number: _Number, fmt: Format) -> Array:
    if not fmt._sign_bits:
        zero = (
            number.significand if number.tail is None else number.significand | number.tail
        ) == 0
        tiny = (number.field < fmt._min_exponent + number.source.bias) & ~number.inf
        code = xp.where(tiny, 0, xp.clip(code, min=0))
        return xp.where(number.nan | number.negative | zero, fmt._nan_code, code)
    code = xp.where(number.nan, fmt._nan_code, code)
    negative = number.negative
    if not fmt.has_nan:
        negative = negative & ~number.nan
    if not fmt._has_negative_zero:
        negative = negative & (code != 0)
    return xp.where(negative, code | _sign_mask(fmt), code)
