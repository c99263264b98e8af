"""Formats, against ml_dtypes and against their own tables of values."""

import dataclasses
import math
import pickle
import sys
import types

import ml_dtypes
import numpy as np
import pytest

import lowbit
from lowbit import BF16, E4M3, E8M0, FP16, Format, as_format
from tests.frameworks import dtype_of
from tests.rounding import reference
from tests.rounding.formats import DTYPES, NAMED, user_formats


@pytest.mark.parametrize("name", DTYPES)
def test_constants_equal_those_of_ml_dtypes(name):
    fmt, info = as_format(name), ml_dtypes.finfo(dtype_of(name))
    every = np.arange(2**info.bits, dtype=f"uint{max(8, info.bits)}").view(dtype_of(name))
    values = reference.widen(every)
    assert (fmt.bits, fmt.exponent_bits, fmt.mantissa_bits) == (info.bits, info.nexp, info.nmant)
    assert fmt.max == float(info.max)
    assert fmt.min_normal == float(info.smallest_normal)
    assert fmt.min_subnormal == values[values > 0].min()
    assert fmt.eps == 2 * fmt.unit_roundoff == float(info.eps)
    assert (fmt.has_inf, fmt.has_nan) == (np.isinf(values).any(), np.isnan(values).any())
    assert fmt.values() == np.unique(values[np.isfinite(values)]).tolist()


def finite_values(fmt):
    table = reference.magnitudes(fmt)[:-1]
    return table if fmt.specials == "fnu" else np.concatenate([-table[:0:-1], table])


def test_the_list_of_values(sample):
    narrow = [fmt for fmt in user_formats() if fmt.bits <= 10]
    wide = [fmt for fmt in user_formats() if fmt.bits > 10]
    for fmt in NAMED + sample(narrow, 25) + sample(wide, 15, whole=150):
        assert fmt.values() == finite_values(fmt).tolist()


def test_neighbours_and_spacing(sample):
    for fmt in NAMED + sample(user_formats(), 40):
        table = reference.magnitudes(fmt)
        padded = np.concatenate([[-math.inf], finite_values(fmt), [math.inf]])
        for i in {*range(1, min(len(padded) - 1, 40)), len(padded) // 2, len(padded) - 2}:
            below, x, above = padded[i - 1 : i + 2]
            assert (fmt.next_down(x), fmt.next_up(x)) == (below, above)
            assert fmt.next_down(math.nextafter(x, math.inf)) == x
            assert fmt.next_up(math.nextafter(x, -math.inf)) == x
            assert fmt.ulp(x) == table[np.searchsorted(table, abs(x)) + 1] - abs(x)
            assert fmt.values(x, x) == [x]


def test_known_values():
    assert (FP16.max, FP16.min_normal, FP16.min_subnormal) == (65504, 2**-14, 2**-24)
    assert (FP16.unit_roundoff, BF16.unit_roundoff) == (2**-11, 2**-8)
    assert BF16.values(281, 286) == [282, 284, 286]
    assert [len(fmt.values(0.10009765625, 0.1005859375)) for fmt in (FP16, BF16)] == [9, 2]
    assert E4M3.values(3, 2) == []
    assert math.isnan(E4M3.next_up(math.nan))
    assert E4M3.next_up(-math.inf) == -448
    assert E8M0.next_up(0) == 2**-127


def test_every_spelling():
    import jax.numpy as jnp
    import torch

    spellings = ["e4m3", "E4M3", "float8_e4m3fn", torch.float8_e4m3fn, jnp.float8_e4m3fn]
    spellings += [ml_dtypes.float8_e4m3fn, np.dtype(ml_dtypes.float8_e4m3fn)]
    assert {as_format(each) for each in spellings} == {E4M3}
    assert {as_format(each) for each in ("FP16", np.float16, torch.half, jnp.float16)} == {FP16}
    assert all(as_format(fmt.name.upper()) is fmt for fmt in NAMED)


def test_the_e4m3_with_infinities_is_another_format():
    assert as_format(ml_dtypes.float8_e4m3) == Format(4, 3) != E4M3
    assert lowbit.round_to(np.array([300.0]), ml_dtypes.float8_e4m3).tolist() == [math.inf]


def test_a_format_is_frozen_data():
    with pytest.raises(dataclasses.FrozenInstanceError):
        E4M3.bias = 8
    assert pickle.loads(pickle.dumps(E4M3)) == eval(repr(E4M3)) == E4M3
    assert dataclasses.replace(E4M3, bias=8).max == 224


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 3), ValueError, "exponent_bits must be from 1 to 11, got 0"),
        ((4, -1), ValueError, "mantissa_bits"),
        ((4.0, 3), TypeError, "exponent_bits must be an int"),
        ((4, 3, 7.5), TypeError, "bias must be an int"),
        ((4, 3, 7, "none"), ValueError, "specials must be one of"),
        ((5, 0), ValueError, "no code for NaN"),
        ((1, 3), ValueError, "no normal values"),
        ((11, 3, 0), ValueError, "beyond float64"),
    ],
)
def test_impossible_formats(arguments, error, message):
    with pytest.raises(error, match=message):
        Format(*arguments)


@pytest.mark.parametrize("module", [types.ModuleType("torch"), None], ids=["half", "blocked"])
def test_dtypes_while_torch_is_not_imported_whole(module, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", module)
    assert as_format(np.dtype("float16")).name == "fp16"
    with pytest.raises(TypeError, match="fmt must be a Format"):
        as_format(3)
