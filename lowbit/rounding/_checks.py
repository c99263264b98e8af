"""The rounding functions' checks of their arguments. All run before anything is written."""

from __future__ import annotations

from lowbit._arguments import kind_of
from lowbit._conversion import FLOAT_DTYPES, ROUNDINGS, code_dtype
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import Format, FormatLike, _as_format


def narrow_format(argument: str, fmt: FormatLike) -> Format:
    found = _as_format(fmt, argument)
    if not found._is_narrow:
        raise ValueError(
            f"{argument} must be a format of at most 16 bits within float32's range, got "
            f"{found.name}"
        )
    return found


def float_dtype(backend: Backend, argument: str, x: Array) -> str:
    return floats(argument, backend.dtype_name(x))


def floats(argument: str, name: str) -> str:
    if name not in FLOAT_DTYPES:
        raise TypeError(
            f"{argument} must be bfloat16, float16, float32 or float64, got {name}: convert it to "
            "one of those first"
        )
    return name


def codes(argument: str, name: str, fmt: Format) -> None:
    if name != code_dtype(fmt):
        raise TypeError(
            f"{argument} must be {code_dtype(fmt)} for {fmt.name}, got {name}: pass what encoding "
            f"gave, or view its bits as {code_dtype(fmt)}"
        )


def mode(rounding: object, saturate: object) -> None:
    if not isinstance(rounding, str) or rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be one of {', '.join(ROUNDINGS)}, got {rounding!r}")
    if not isinstance(saturate, bool) and kind_of(saturate) != "numpy.bool":
        raise TypeError(f"saturate must be True or False, got {saturate!r}")


def out(backend: Backend, out: Array, x: Array, dtype: str) -> None:
    if not backend.mutable:
        raise TypeError(f"out can't be used with {backend.name} arrays: use the result instead")
    if not backend.owns(out):
        raise TypeError(f"out must be a {backend.name} array, as the input is, got {kind_of(out)}")
    if backend.dtype_name(out) != dtype:
        raise TypeError(f"out must have the result's dtype, {dtype}, got {backend.dtype_name(out)}")
    if out.shape != x.shape:
        raise ValueError(
            f"out must have the input's shape, {tuple(x.shape)}, got {tuple(out.shape)}"
        )
    if backend.device(out) != backend.device(x):
        raise ValueError(
            f"out must be on the input's device, {backend.device(x)}, got {backend.device(out)}"
        )
