"""Every 16-bit input, format, mode and instruction set against the reference."""

import itertools

import numpy as np
import pytest

import lowbit
from lowbit import _native
from tests.frameworks import FRAMEWORKS, dtype_of
from tests.rounding import reference
from tests.rounding.formats import NAMED, OTHERS, user_formats
from tests.rounding.reference import FLOATS, MODES, assert_same

KEY, OFFSET = 0x0123456789ABCDEF, 2**36 - 1003
RANDOM = reference.random_bits(2**16, KEY, OFFSET)
SETTINGS = list(itertools.product(FLOATS, MODES, (False, True)))


def check_encoding(fmt, settings, paths, use_isa):
    for source, rounding, saturate in settings:
        x = reference.hard_values(source, fmt)
        options = {"rounding": rounding, "saturate": saturate, "key": KEY, "offset": OFFSET}
        codes = reference.encode(x, fmt, rounding, saturate, RANDOM)
        values = reference.round_to(x, fmt, rounding, saturate, RANDOM)
        first = None
        for isa, name in paths:
            use_isa(isa)
            note = f"{fmt} {source} {rounding} {saturate=} {isa} {name}"
            got = FRAMEWORKS[name].run(
                lambda x, o=options: (lowbit.encode(x, fmt, **o), lowbit.round_to(x, fmt, **o)), x
            )
            assert_same(got[0], codes, x, f"encode {note}")
            assert_same(got[1], values, x, f"round_to {note}")
            first = reference.bits_of(got[1]) if first is None else first
            assert_same(reference.bits_of(got[1]), first, x, f"the NaNs of round_to {note}")


def check_decoding(fmt, paths, use_isa):
    codes = np.arange(256, dtype=np.uint8) if fmt.bits <= 8 else np.arange(2**16, dtype=np.uint16)
    for result in FLOATS:
        values, first = reference.narrow(reference.decode(codes, fmt), dtype_of(result)), None
        for isa, name in paths:
            use_isa(isa)
            got = FRAMEWORKS[name].run(
                lambda codes, like: lowbit.decode(codes, fmt, dtype=like.dtype), codes, values
            )
            assert_same(got, values, codes, f"{fmt} {result} {isa} {name}")
            first = reference.bits_of(got) if first is None else first
            assert_same(
                reference.bits_of(got), first, codes, f"NaNs of {fmt} {result} {isa} {name}"
            )


EVERY_ISA = [(isa, "numpy") for isa in _native.choices()]


@pytest.mark.parametrize("fmt", NAMED + OTHERS, ids=str)
def test_named_formats_on_every_instruction_set(fmt, use_isa):
    check_encoding(fmt, SETTINGS, EVERY_ISA, use_isa)
    check_decoding(fmt, EVERY_ISA, use_isa)


@pytest.mark.parametrize("name", ["torch", "jax"])
@pytest.mark.parametrize("fmt", NAMED, ids=str)
def test_named_formats_on_the_portable_path_of_each_framework(fmt, name, combinations, use_isa):
    paths = [EVERY_ISA[0], ("portable", name)]
    check_encoding(fmt, combinations(FLOATS, MODES, (False, True), count=2), paths, use_isa)
    check_decoding(fmt, paths, use_isa)


@pytest.mark.parametrize("part", range(8))
def test_user_formats(part, sample, use_isa):
    formats = list(user_formats())
    assert len(formats) > 2000
    for number, fmt in sample(list(enumerate(formats))[part::8], 12):
        settings = [
            (source, MODES[number % 5], number % 3 == 0) for source in FLOATS[number % 2 :: 2]
        ]
        settings.append((FLOATS[number // 2 % 4], "stochastic", number % 7 == 0))
        check_encoding(fmt, settings, EVERY_ISA, use_isa)
        check_decoding(fmt, EVERY_ISA, use_isa)
