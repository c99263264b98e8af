"""The portable path: the core's bytes from any backend's integer array operations.

It reads as the specification. Floats are float32 bits in int32, whose order is that of magnitudes.

For the block [0.7, -11] in MXFP4, the largest magnitude 11 gives the scale 2, which is stored as
the E8M0 code 128. The quotients [0.35, -5.5] round to [0.5, -6], and their codes share one byte.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Callable

from lowbit import _chunks
from lowbit._op import Result
from lowbit._stream import Stream
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.quantization import _blocks, _search
from lowbit.quantization import _float32 as f32
from lowbit.quantization._blocks import spread
from lowbit.quantization._float32 import INF, MAGNITUDE, MIN_NORMAL, NAN, SIGN
from lowbit.quantization._plan import Quantization, codes_shape, part_types, scales_shape
from lowbit.quantization._scheme import FP32, Scheme
from lowbit.rounding._fields import regroup
from lowbit.rounding._generator import random_bits


def quantize(
    backend: Backend,
    plan: Quantization,
    stream: Stream | None,
    examples: int,
    x: Array,
    largest: Array | None = None,
) -> list[Array]:
    """The codes, the stored scales and any global scale. `largest` is the whole array's `peak`."""
    xp, scheme = backend.xp, plan.scheme
    types = part_types(scheme, tuple(x.shape), examples)
    x = x[..., None] if x.ndim == examples else x  # A scalar is a row of one.
    if largest is None and scheme._needs_peak:
        largest = peak(backend, plan, x, examples)
    if largest is not None:
        largest = xp.reshape(largest, (*x.shape[:examples], *[1] * (x.ndim - examples)))
    maxima = largest if scheme.block is None else _maxima(backend, plan, x, scheme.block)
    assert maxima is not None
    scales, global_scale = scales_for(backend, plan, x, examples, maxima, largest)
    divisors = divisors_of(backend, scheme, global_scale, scales)

    def encode(x: Array, divisors: Array, start: int) -> Array:
        place = stream.advanced(xp, start) if stream is not None and start else stream
        random = None if place is None else random_bits(backend, x, place)
        codes, bits = codes_of(backend, plan, x, divisors, random), scheme.element.bits
        if bits >= 8:
            return codes
        return regroup(backend, codes, bits, 8, codes_shape(scheme, x.shape)[-1])

    in_chunks = examples == 0 and not (stream is not None and stream.strides)
    codes = _by_rows(backend, scheme, encode, x, divisors, x.shape, types[0], in_chunks)
    parts = [codes, scales]
    if global_scale is not None:
        parts.append(backend.bitcast(global_scale, xp.float32))
    return [xp.reshape(part, size) for part, (size, _) in zip(parts, types)]


def dequantize(
    backend: Backend, plan: Quantization, parts: Sequence[Array], shape: Sequence[int]
) -> Array:
    xp, scheme, fmt = backend.xp, plan.scheme, plan.scheme.element
    full = tuple(shape) or (1,)
    codes = xp.reshape(parts[0], codes_shape(scheme, full))
    scales, *global_scale = (
        xp.reshape(part, (*part.shape, *[1] * (len(full) - part.ndim))) for part in parts[1:]
    )

    def decode(codes: Array, scales: Array, _: int) -> Array:
        if fmt.bits < 8:
            codes = regroup(backend, codes, 8, fmt.bits, full[-1])
        factor = global_scale[0] if global_scale else None
        if factor is not None and factor.ndim != codes.ndim:
            factor = xp.reshape(factor, (1, 1))
        return values(backend, plan, codes, scales, factor)

    scales = scale_bits(backend, scheme, scales)
    in_chunks = all(part.ndim == 0 for part in parts[2:])
    floats = _by_rows(backend, scheme, decode, codes, scales, full, (full, plan.dtype), in_chunks)
    return xp.reshape(floats, tuple(shape))


def peak(backend: Backend, plan: Quantization, x: Array, examples: int) -> Array:
    """Each example's largest magnitude. A global scale heeds only the finite ones."""
    xp = backend.xp
    if 0 in x.shape:
        return xp.zeros(x.shape[:examples], dtype=xp.int32, device=backend.device(x))
    magnitudes = f32.from_floats(backend, x[..., None], plan.dtype) & MAGNITUDE
    if plan.scheme.global_scale:
        magnitudes = xp.where(magnitudes < INF, magnitudes, 0)
    return xp.max(magnitudes, axis=tuple(range(examples, x.ndim + 1)))


def _maxima(backend: Backend, plan: Quantization, x: Array, block: _blocks.Block) -> Array:
    """Each block's largest magnitude."""
    xp = backend.xp
    if 0 in x.shape:
        shape = scales_shape(plan.scheme, x.shape)
        return xp.zeros(shape, dtype=xp.int32, device=backend.device(x))
    return _blocks.maxima(xp, f32.from_floats(backend, x, plan.dtype) & MAGNITUDE, block)


def scales_for(
    backend: Backend,
    plan: Quantization,
    x: Array,
    examples: int,
    maxima: Array,
    largest: Array | None,
) -> tuple[Array, Array | None]:
    """The stored scales of blocks with these `maxima`, and the bits of any global scale."""
    global_scale = None
    if plan.scheme.global_scale and largest is not None:
        ideal = _fitted(backend, plan, largest, plan.global_divisor)
        global_scale = backend.xp.where(largest == 0, MIN_NORMAL, ideal)
    scales = _stored_scales(backend, plan, maxima, global_scale)
    if plan.rule == "mse" and 0 not in x.shape:
        divisors = functools.partial(divisors_of, backend, plan.scheme, global_scale)
        scales = _search.best_scales(backend, plan, x, examples, scales, divisors)
    return scales, global_scale


def divisors_of(
    backend: Backend, scheme: Scheme, global_scale: Array | None, scales: Array
) -> Array:
    bits = scale_bits(backend, scheme, scales) & MAGNITUDE  # A FNUZ NaN has its sign set.
    if global_scale is None:
        return bits
    return backend.xp.clip(f32.multiply(backend, bits, global_scale), min=1)


def _fitted(backend: Backend, plan: Quantization, maxima: Array, top: float) -> Array:
    """maxima / top. A subnormal is taken one step up, so that its coarseness clips nothing."""
    xp = backend.xp
    up = plan.rule == "ceil"
    quotient = f32.divide(backend, maxima, xp.full_like(maxima, f32.bits_of(top)), up)
    return quotient if up else xp.where(quotient < MIN_NORMAL, quotient + 1, quotient)


def _stored_scales(
    backend: Backend, plan: Quantization, maxima: Array, global_scale: Array | None
) -> Array:
    xp, element, fmt = backend.xp, plan.scheme.element, plan.scheme.scale
    if plan.scheme._has_power_of_two_scales:
        significand, exponent = f32.split(backend, maxima)
        exponent = exponent - element._max_exponent
        if plan.rule == "ceil":
            above_max = significand - MIN_NORMAL > f32.bits_of(element.max) % MIN_NORMAL
            exponent = exponent + xp.astype(above_max, xp.int32)
        return xp.astype(xp.where(maxima < INF, xp.clip(exponent, min=0, max=255), 255), xp.uint8)

    if global_scale is None:
        ideal = _fitted(backend, plan, maxima, element.max)
    else:
        if plan.rule == "ceil":
            # In this order nothing overshoots: a scale times the elements' max is a float32.
            reduced = f32.divide(backend, maxima, global_scale, up=True)
            ideal = xp.where(reduced < INF, _fitted(backend, plan, reduced, element.max), INF)
        else:
            ideal = f32.divide(backend, _fitted(backend, plan, maxima, element.max), global_scale)
        ideal = xp.clip(ideal, max=f32.bits_of(fmt.max))
    ideal = xp.clip(ideal, min=f32.bits_of(fmt.min_subnormal))
    ideal = xp.where(maxima == 0, f32.bits_of(fmt.min_normal), ideal)
    ideal = xp.where((maxima < INF) & (ideal < INF), ideal, NAN)
    if fmt._spec == FP32._spec:
        return backend.bitcast(ideal, xp.float32)
    return f32.encode(backend, plan.scales, ideal)


def scale_bits(backend: Backend, scheme: Scheme, scales: Array) -> Array:
    if scheme._has_float32_scales:
        return backend.bitcast(scales, backend.xp.int32)
    return f32.decode(backend, scales, scheme.scale)


def codes_of(
    backend: Backend, plan: Quantization, x: Array, divisors: Array, random: Array | None
) -> Array:
    """Unpacked, for the bits of each element's divisor."""
    xp, bits = backend.xp, f32.from_floats(backend, x, plan.dtype)
    magnitudes = bits & MAGNITUDE
    # Whatever is not zero stays so, for the modes that round it outward.
    quotients = xp.maximum(f32.divide(backend, magnitudes, divisors), xp.clip(magnitudes, max=1))
    quotients = xp.where(divisors < INF, quotients | (bits & SIGN), 0)
    return f32.encode(backend, plan.elements, quotients, random)


def values(
    backend: Backend, plan: Quantization, codes: Array, scales: Array, global_scale: Array | None
) -> Array:
    """The floats of unpacked `codes`, for the bits of each one's scale."""
    xp, elements = backend.xp, f32.decode(backend, codes, plan.scheme.element)
    products = f32.multiply(backend, elements, scales)
    finite = ((elements & MAGNITUDE) < INF) & ((scales & MAGNITUDE) < INF)
    if global_scale is not None:
        factor = backend.bitcast(global_scale, xp.int32)
        products = f32.multiply(backend, products, factor)
        finite = finite & ((factor & MAGNITUDE) < INF)
    clamped = xp.clip(products & MAGNITUDE, max=f32.largest_of(plan.dtype)) | (products & SIGN)
    return f32.to_floats(backend, xp.where(finite, clamped, products), plan.dtype)


def _by_rows(
    backend: Backend,
    scheme: Scheme,
    function: Callable[[Array, Array, int], Array],
    source: Array,
    scales: Array,
    shape: Sequence[int],
    result: Result,
    in_chunks: bool,
) -> Array:
    """function(rows of `source`, the scale of each of their elements, index of the first one)."""
    xp, device, dtype = backend.xp, backend.device(source), backend.dtype(result[1])
    if 0 in shape:
        return xp.empty(tuple(result[0]), dtype=dtype, device=device)
    down, across = scheme.block or (None, None)
    if len(shape) > 1:
        scales = spread(xp, scales, len(shape) - 2, down, shape[-2])
    rows, columns = math.prod(shape[:-1]), shape[-1]
    if not (in_chunks and backend.mutable and rows > 1 and rows * columns > _chunks.CHUNK):
        return function(source, spread(xp, scales, len(shape) - 1, across, columns), 0)

    scales = xp.reshape(xp.broadcast_to(scales, (*shape[:-1], scales.shape[-1])), (rows, -1))
    source = xp.reshape(source, (rows, -1))
    out = xp.empty((rows, result[0][-1]), dtype=dtype, device=device)
    step = max(_chunks.CHUNK // columns, 1)
    for row in range(0, rows, step):
        chunk = (slice(row, min(row + step, rows)), ...)
        each = spread(xp, scales[chunk], 1, across, columns)
        out[chunk] = function(source[chunk], each, row * columns)
    return out
