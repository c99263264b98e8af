"""Checks of arguments that several functions, or several backends, share."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any


def kind_of(value: object) -> str:
    """The type of `value`, as an error message names it."""
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{package}.{kind.__name__}"


def _wrong_kind(name: str, wanted: str, alternatives: str, got: str) -> TypeError:
    also = f" or {alternatives}" if alternatives else ""
    return TypeError(f"{name} must be {wanted}{also}, got {got}")


def is_int(value: object) -> bool:
    return type(value) is int or (type(value) is not bool and isinstance(value, numbers.Integral))


def as_int(name: str, value: Any, alternatives: str = "") -> int:
    if not is_int(value):
        raise _wrong_kind(name, "an int", alternatives, kind_of(value))
    return value if isinstance(value, int) else int(value)


def as_uint64(name: str, value: Any, alternatives: str = "") -> int:
    number = value if type(value) is int else as_int(name, value, alternatives)
    if not 0 <= number < 2**64:
        raise ValueError(f"{name} must be from 0 to 2**64 - 1, got {number}")
    return number


def is_float(value: object) -> bool:
    """Whether `value` is a real number of Python's or NumPy's. Ints count, and bools don't."""
    return isinstance(value, (int, float, numbers.Real)) and not isinstance(value, bool)


def as_float(name: str, value: Any, alternatives: str = "") -> float:
    if not is_float(value):
        raise _wrong_kind(name, "a number", alternatives, kind_of(value))
    return float(value)


def is_bool(value: object) -> bool:
    return isinstance(value, bool) or kind_of(value) == "numpy.bool"  # With no import of NumPy.


def as_bool(name: str, value: object, alternatives: str = "") -> bool:
    if not is_bool(value):
        raise _wrong_kind(name, "True or False", alternatives, repr(value))
    return bool(value)


def signed(number: int, bits: int) -> int:
    """The two's-complement reading of the low `bits` bits of `number`."""
    half = 2 ** (bits - 1)
    return (number + half) % (2 * half) - half


def check_no_self_overlap(shape: Sequence[int], strides: Sequence[int], item_size: int) -> None:
    """Refuses an `out` unless each of its axes steps over all the shorter-strided ones."""
    if 0 in shape:
        return
    extent = item_size
    for stride, size in sorted((abs(stride), size) for stride, size in zip(strides, shape)):
        if size > 1 and stride < extent:
            raise ValueError(
                f"out has elements that may share memory (shape {tuple(shape)}, strides "
                f"{tuple(strides)}): pass a contiguous array"
            )
        extent += (size - 1) * stride
