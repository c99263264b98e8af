"""The rule "mse": of a few scales around the default, the one with the least squared error.

The block [6, 5, 5, 5] in E2M1 has the default scale 1, and comes back as [6, 4, 4, 4], with a
squared error of 3. Of the E4M3 scales from two codes below to seven above, 1.625 wins: it gives
[6.5, 4.875, 4.875, 4.875], with an error of 0.3.

Every path must pick the same scale, so each step here is one IEEE float32 operation, and sums have
a fixed order. Quotients are lifted so that the element format's max lies near 2**24, and those
below 1 then count as 0. That keeps every number clear of the subnormals, which some devices flush.
"""

from __future__ import annotations

from typing import Callable, NamedTuple

from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.quantization import _blocks
from lowbit.quantization import _float32 as f32
from lowbit.quantization._float32 import INF, MAGNITUDE
from lowbit.quantization._plan import Quantization
from lowbit.quantization._scheme import Scheme

_ONE = f32.bits_of(1)


class Search(NamedTuple):
    """The fields of the struct in core_cpp/kernels/quantization/kernels.h. Floats are bits."""

    lowest_code: int
    highest_code: int
    least_quotient: int
    """The one that is lifted to 1."""
    max: int
    min_normal: int
    lift: int
    """From a binade's bits to those of the number whose last place is the elements' step there."""
    offsets: tuple[int, ...]
    """From the default scale's code to each candidate's. The first is 0, and wins ties."""


def search_for(scheme: Scheme) -> Search:
    element, fmt = scheme.element, scheme.scale
    unit = 2.0 ** (element._max_exponent - 24)
    return Search(
        fmt._sign_bits,
        fmt._max_code,
        f32.bits_of(unit),
        f32.bits_of(element.max / unit),
        f32.bits_of(max(element.min_normal / unit, 2.0**-64)),
        (23 - element.mantissa_bits) << 23,
        _offsets(scheme),
    )


def _offsets(scheme: Scheme) -> tuple[int, ...]:
    """Steps of an eighth of a binade, or else of one code, that span a binade or more."""
    if scheme._has_power_of_two_scales:
        return 0, 1, -1
    # Elements of many binades lose nothing by a larger scale, and so have no cause to clip.
    first = 0 if scheme.element.exponent_bits >= 4 else -2
    steps = {(eighths << scheme.scale.mantissa_bits) // 8 for eighths in range(first, 8)}
    return tuple(sorted(steps, key=lambda step: (abs(step), step)))


def best_scales(
    backend: Backend,
    plan: Quantization,
    x: Array,
    examples: int,
    default: Array,
    divisors_of: Callable[[Array], Array],
) -> Array:
    """Stored scales in place of the `default` ones, which have as many axes as `x`."""
    xp, search, shape = backend.xp, search_for(plan.scheme), default.shape
    if plan.scheme._has_float32_scales:
        codes = backend.bitcast(default, xp.int32)
    else:
        codes = xp.astype(default, xp.int32)
    below, above = search.lowest_code - codes, search.highest_code - codes
    moved = [codes + xp.minimum(xp.clip(below, min=each), above) for each in search.offsets[1:]]
    codes = xp.stack([codes, *moved])

    def stored(codes: Array) -> Array:
        if plan.scheme._has_float32_scales:
            return backend.bitcast(codes, xp.float32)
        return xp.astype(codes, default.dtype)

    divisors = divisors_of(stored(codes))
    usable = (divisors < INF) & (divisors[:1, ...] < INF)
    divisors = xp.where(usable, divisors, xp.clip(divisors[:1, ...], max=INF - 1))
    ratios = f32.divide(backend, divisors[:1, ...], divisors)
    block = plan.scheme.block
    if block is None:  # Each example is one row.
        x, block = xp.reshape(x, (*x.shape[:examples], -1)), (1, None)
        divisors, ratios = (xp.reshape(a, (-1, *x.shape[:-1], 1)) for a in (divisors, ratios))

    sizes = _lifted_quotients(backend, plan, search, x, _over(backend, divisors[0, ...], block, x))
    each_ratio = (_over(backend, ratios[i, ...], block, x) for i in range(len(search.offsets)))
    sums = [_blocks.sums(xp, _squares(backend, search, sizes, each), block) for each in each_ratio]
    errors = backend.bitcast(xp.stack(sums), xp.int32)
    errors = xp.reshape(
        f32.divide(backend, f32.divide(backend, errors, ratios), ratios), (-1, *shape)
    )
    best, least = codes[0, ...], errors[0, ...]
    for each in range(1, len(search.offsets)):
        better = usable[each, ...] & (errors[each, ...] < least)
        best = xp.where(better, codes[each, ...], best)
        least = xp.where(better, errors[each, ...], least)
    return stored(best)


def _over(backend: Backend, per_block: Array, block: _blocks.Block, x: Array) -> Array:
    for axis in range(max(x.ndim - 2, 0), x.ndim):
        side = block[axis - x.ndim]
        per_block = _blocks.spread(backend.xp, per_block, axis, side, x.shape[axis])
    return per_block


def _lifted_quotients(
    backend: Backend, plan: Quantization, search: Search, x: Array, divisors: Array
) -> Array:
    xp, least = backend.xp, search.least_quotient
    quotients = f32.divide(backend, f32.from_floats(backend, x, plan.dtype) & MAGNITUDE, divisors)
    lifted = xp.clip(quotients, max=least + (28 << 23)) - least + _ONE
    return backend.bitcast(xp.where(quotients < least, 0, lifted), xp.float32)


def _squares(backend: Backend, search: Search, sizes: Array, ratios: Array) -> Array:
    """Each element's squared error, in the units of a candidate's quotients."""
    xp = backend.xp

    def floats(bits: Array) -> Array:
        return backend.bitcast(bits, xp.float32)

    def bits(x: Array, most: int = INF) -> Array:
        """A step in integers keeps a compiler from fusing the float steps before and after."""
        return xp.clip(backend.bitcast(x, xp.int32), max=most)

    quotients = bits(sizes * floats(ratios))
    big = floats(xp.clip(quotients & INF, min=search.min_normal) + search.lift)
    rounded = bits(floats(bits(floats(quotients) + big)) - big, search.max)
    errors = floats(quotients) - floats(rounded)
    return floats(bits(errors * errors))
