"""The specification of rounding, by search in a table of values. It shares no code with lowbit."""

import functools

import numpy as np

from tests.frameworks import dtype_of

MODES = ("nearest", "nearest_away", "toward_zero", "up", "down", "stochastic")
FLOATS = ("bfloat16", "float16", "float32", "float64")


def threefry4x32(counter, key, rounds):
    """From the paper: each round mixes two pairs of words, and then permutes the words."""
    rotations = [(10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20)]
    key = [np.array([word], np.uint32) for word in key]
    key.append(functools.reduce(np.bitwise_xor, key, np.uint32(0x1BD11BDA)))
    a, b, c, d = (np.asarray(word, np.uint32) + k for word, k in zip(counter, key))
    for number in range(1, rounds + 1):
        r, s = rotations[(number - 1) % 8]
        a, c = a + b, c + d
        d, b = (b << r | b >> (32 - r)) ^ a, (d << s | d >> (32 - s)) ^ c
        if number % 4 == 0:
            a, b, c, d = (w + key[(number // 4 + i) % 5] for i, w in enumerate((a, b, c, d)))
            d = d + np.uint32(number // 4)
    return (a, d, c, b) if rounds % 2 else (a, b, c, d)


def random_bits(shape, key, offset=0):
    index = np.arange(np.prod(shape, dtype=int), dtype=np.uint64) + np.uint64(offset)
    block, byte = index // 16, (index % 16).astype(int)
    bits = np.zeros(index.size, np.int32)
    for plane in (0, 1):
        counter = [block % 2**32, block >> 32, np.full_like(block, plane), 0 * block]
        words = np.stack(threefry4x32(counter, [key % 2**32, key >> 32, 0, 0], 12), axis=1)
        bits = 256 * bits + words.astype("<u4").view(np.uint8)[np.arange(index.size), byte]
    return bits.reshape(shape)


@functools.cache
def magnitudes(fmt):
    """The value of each finite code without its sign, and of the next as if it were finite too."""
    e, m = fmt.exponent_bits, fmt.mantissa_bits
    not_finite = {"ieee": 2**m, "fn": 1, "fnu": 1, "fnuz": 0, "finite": 0}[fmt.specials]
    field, mantissa = np.divmod(np.arange(2 ** (e + m) - not_finite + 1), 2**m)
    subnormal = (field == 0) & (fmt.specials != "fnu")
    return np.ldexp(~subnormal + mantissa / 2**m, field + subnormal - fmt.bias)


def decode(codes, fmt):
    table, codes = magnitudes(fmt)[:-1], codes.astype(int)
    sign, code = np.divmod(codes, 2 ** (fmt.exponent_bits + fmt.mantissa_bits))
    values = np.append(table, [np.inf if fmt.specials == "ieee" else np.nan, np.nan])
    values = values[np.minimum(code, table.size + 1)] * (1 - 2 * (sign % 2))
    too_wide = sign > (fmt.specials != "fnu")
    return np.where(
        too_wide | ((fmt.specials == "fnuz") & (sign == 1) & (code == 0)), np.nan, values
    )


def widen(x):
    with np.errstate(invalid="ignore"):  # Signalling NaNs
        return np.asarray(x).astype(np.float64)


def encode(x, fmt, rounding="nearest", saturate=False, random=None, largest=None):
    """`largest` is the code that saturation gives, if not that of max."""
    table, negative, x = magnitudes(fmt), bits_of(x) >> (8 * x.itemsize - 1) == 1, widen(x)
    beyond = table.size - 1
    largest = beyond - 1 if largest is None else largest
    size = np.clip(np.nan_to_num(np.abs(x), nan=0), table[0], table[-1])
    below = np.minimum(np.searchsorted(table, size, side="right") - 1, beyond - 1)
    rest, step = size - table[below], table[below + 1] - table[below]  # Both exact
    truncates = {"toward_zero": True, "up": negative, "down": ~negative}.get(rounding, False)
    if rounding == "nearest":
        away = (2 * rest > step) | ((2 * rest == step) & (below % 2 == 1))
    elif rounding == "nearest_away":
        away = 2 * rest >= step
    elif rounding == "stochastic":
        away = rest >= step * (1 - (2 * random + 1) / 2**17)
    else:
        away = (rest > 0) & np.logical_not(truncates)
    code = np.where(np.isinf(x), beyond, below + away)
    stays_finite = (saturate or fmt.specials == "finite") | (truncates & np.isfinite(x))
    code = np.where(stays_finite, np.minimum(code, largest), code)

    quiet = 2**fmt.mantissa_bits // 2 if fmt.specials == "ieee" else 0
    code = np.where(np.isnan(x), beyond - 1 if fmt.specials == "finite" else beyond + quiet, code)
    if fmt.specials == "fnu":
        code = np.where(x > 0, code, beyond)
    else:
        if fmt.specials == "fnuz":
            negative = negative & (code != 0)
        if fmt.specials == "finite":
            negative = negative & ~np.isnan(x)
        code = code | negative << (fmt.exponent_bits + fmt.mantissa_bits)
    return code.astype(np.uint8 if fmt.bits <= 8 else np.uint16)


def narrow(values, dtype):
    """Values that float32 holds, to nearest in `dtype`."""
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float32).astype(dtype)


def round_to(x, fmt, rounding="nearest", saturate=False, random=None):
    table = magnitudes(fmt)[:-1]
    held = np.flatnonzero(widen(narrow(table, x.dtype)) == table)
    codes = encode(x, fmt, rounding, saturate, random, largest=held[-1] if held.size else 0)
    return narrow(np.where(np.isnan(widen(x)), np.nan, decode(codes, fmt)), x.dtype)


def bits_of(x):
    return np.asarray(x).view(f"uint{8 * x.itemsize}")


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype_of(dtype))


def hard_values(dtype, fmt):
    """All of a 16-bit dtype. Else the format's values and ties, their neighbours, and noise."""
    dtype = dtype_of(dtype)
    if dtype.itemsize == 2:
        return every_value(dtype.name)
    rng, table = np.random.default_rng(fmt.bits), magnitudes(fmt)
    at = np.arange(table.size - 1)
    at = at if at.size <= 512 else np.concatenate([at[:64], at[-64:], rng.choice(at, 384)])
    fractions = np.array([0, 0.5, 1, 2**-17, 1 - 2**-17, *rng.random(11)])[:, None]
    tiny = table[1] * np.exp2(-rng.uniform(0, 80, 1024))
    special = [0, np.inf, np.nan, np.finfo(dtype).max, np.finfo(dtype).tiny]
    with np.errstate(over="ignore"):
        points = (table[at] + fractions * (table[at + 1] - table[at])).ravel()
        bits = bits_of(np.concatenate([points, tiny, special]).astype(dtype))
    noise = rng.integers(0, 2 ** (8 * dtype.itemsize), 4096, dtype=bits.dtype)
    bits = np.concatenate([bits, bits + 1, bits - 1, noise, noise >> (noise % 64 // 2 + 8)])
    return np.resize(np.concatenate([bits.view(dtype), -bits.view(dtype)]), 2**16)


def assert_same(got, expected, inputs=None, note=""):
    """The same dtype, shape and bits, except that any NaN equals any other."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), note
    wrong = bits_of(got) != bits_of(expected)
    if not wrong.any():
        return
    if got.dtype.kind not in "iu":
        wrong = wrong & ~(np.isnan(widen(got)) & np.isnan(widen(expected)))
    shown = "" if inputs is None else f"of {inputs[wrong][:4]} "
    assert not wrong.any(), (
        f"{note}: {wrong.sum()} wrong, {shown}got {got[wrong][:4]}, not {expected[wrong][:4]}"
    )
