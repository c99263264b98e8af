"""The C++ core as Python sees it: which kernels are in use, and how it is told what to do."""

from __future__ import annotations

import functools
import os
from array import array
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from lowbit import _core as core
from lowbit._conversion import FLOAT_DTYPES, OPERATIONS, ROUNDINGS, Conversion, code_dtype
from lowbit.formats import BF16, FP16, Format

PORTABLE = "portable"
_DTYPES = (*FLOAT_DTYPES, "uint8", "uint16", "int32")

# False when every array, on the CPU too, is to take the portable path.
enabled = True


class Host(NamedTuple):
    """How the core reaches a framework's arrays in the CPU's memory, and its threads."""

    dtype_name: Callable[[Any], str]
    address: Callable[[Any], int]
    size: Callable[[Any], int]
    strides: Callable[[Any], tuple[int, ...]]
    strides_in_bytes: bool
    is_contiguous: Callable[[Any], bool]
    contiguous: Callable[[Any], Any]
    broadcast: Callable[[Any, tuple[int, ...]], Any]
    empty: Callable[[Any, Sequence[int], str], Any]
    """A new array beside this one, of this shape and dtype."""
    empty_like: Callable[[str], Callable[[Any], Any]]
    """What makes a new contiguous array of this dtype, with the shape of a given one."""
    wants_gradient: Callable[[Any], bool]
    is_observed: Callable[[], bool]
    """Whether anything traces, transforms or records the operators that are called now."""
    is_ready: Callable[[Any], bool]
    """Whether any object is a contiguous array that the core can read, and wants no gradient."""
    threads: Callable[[], core.Threads]


def choices() -> list[str]:
    """What `use` takes on this processor, fastest first."""
    return [*core.supported_instruction_sets(), PORTABLE]


def in_use() -> str:
    return core.instruction_set() if enabled else PORTABLE


def use(name: str) -> None:
    global enabled
    if name not in choices():
        raise ValueError(
            f"LOWBIT_ISA is {name!r}, which this processor and build do not offer: unset it, or "
            f"set it to one of {', '.join(choices())}"
        )
    enabled = name != PORTABLE
    if enabled:
        core.use_instruction_set(name)


def fields(conversion: Conversion) -> list[int]:
    """The fields of the struct in core_cpp/conversion.h."""
    operation, fmt, source, result, rounding, _ = conversion
    half = FP16 if result == "float16" else BF16
    return [
        OPERATIONS.index(operation),
        _DTYPES.index("uint8" if operation == "random_bits" else source),
        _DTYPES.index(code_dtype(fmt) if operation == "encode" else result),
        *_encoding(fmt, rounding, conversion.saturates, conversion.saturated_code),
        *_encoding(half, "nearest", False, half._max_code),
    ]


def _encoding(fmt: Format, rounding: str, saturate: bool, saturated_code: int) -> list[int]:
    return [
        fmt.bits,
        fmt.mantissa_bits,
        fmt.bias,
        fmt._max_code,
        fmt._nan_code,
        fmt.has_inf,
        fmt.has_nan,
        fmt._sign_bits,
        fmt._has_negative_zero,
        ROUNDINGS.index(rounding),
        saturate,
        saturated_code,
    ]


@functools.lru_cache(maxsize=1024)
def compiled(conversion: Conversion) -> core.Conversion:
    return core.Conversion(fields(conversion))


def address_of(numbers: array[int] | None) -> int:
    return 0 if numbers is None else numbers.buffer_info()[0]


def own_thread_count() -> int:
    """How many threads the core starts for a large array where no framework lends a pool."""
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked) > 0:
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


use(os.environ.get("LOWBIT_ISA", "").strip().lower() or choices()[0])
