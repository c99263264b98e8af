"""The formats that the rounding tests run over."""

import contextlib
import functools
import itertools

import lowbit
from lowbit import Format

NAMED = [
    getattr(lowbit, name)
    for name in [
        "E4M3",
        "E5M2",
        "E4M3FNUZ",
        "E5M2FNUZ",
        "E3M4",
        "E3M2",
        "E2M3",
        "E2M1",
        "E8M0",
        "BF16",
        "FP16",
    ]
]
DTYPES = [
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e3m4",
    "float8_e4m3",
    "float8_e8m0fnu",
    "float8_e4m3b11fnuz",
    "float6_e3m2fn",
    "float6_e2m3fn",
    "float4_e2m1fn",
    "bfloat16",
    "float16",
]
FP8_PAIR = {1: Format(6, 1), 2: lowbit.E5M2, 3: lowbit.E4M3, 4: lowbit.E3M4, 5: Format(2, 5)}
OTHERS = [FP8_PAIR[1], FP8_PAIR[5], Format(4, 3), Format(4, 3, 11, "fnuz")]


@functools.cache
def user_formats():
    """Every layout of up to 16 bits, with the biases at which the kernels change their method."""
    kinds, formats = ("ieee", "fn", "fnuz", "fnu", "finite"), []
    for e, m, kind in itertools.product(range(1, 9), range(16), kinds):
        lowest = 2**e - 128
        biases = {
            2 ** (e - 1) - 1,
            lowest - 1,
            lowest,
            150 - m,
            149 - m,
            128,
            127,
            64,
            63,
            16,
            15,
            -3,
        }
        for bias in sorted(biases):
            with contextlib.suppress(ValueError):
                fmt = Format(e, m, bias, kind)
                if fmt.bits <= 16 and fmt.max < 2**128 and fmt.ulp(0) >= 2**-149:
                    formats.append(fmt)
    return tuple(formats)
