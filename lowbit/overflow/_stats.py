"""`tensor_stats`: what an array holds, and what a narrower format would make of it."""

from __future__ import annotations

import math
import types
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple, overload

from lowbit._dispatch import find_backend
from lowbit._typing import Array, FullArray, Scalar
from lowbit.backend import Backend
from lowbit.formats import _BY_DTYPE, Format, FormatLike, _as_format
from lowbit.overflow import _limits, _nests, _ops, _stensors, _survey
from lowbit.overflow._survey import LARGEST, NAN, NEGATIVE_INF, POSITIVE_INF, SMALLEST, ZERO
from lowbit.rounding import decode

_EXPONENTS = {"float32": range(-149, 128), "float64": range(-1074, 1024)}
_FUNCTIONS = (type, types.FunctionType, types.MethodType, types.BuiltinFunctionType)


class TensorStats(NamedTuple):
    """What `tensor_stats` found. Each field is an array of the input's kind, on its device.

    Attributes:
        nan: How many elements are NaN.
        inf: How many are inf, of either sign.
        zero: How many are zero.
        absmax: The largest finite magnitude, exactly. 0 if there is none.
        absmin: The smallest finite magnitude above zero, exactly. 0 if there is none.
        histogram: For each e of `exponents`, how many magnitudes lie in [2**e, 2**(e + 1)).
        overflow: How many finite elements round, to nearest, past the format's largest value.
        underflow: How many elements that are not zero round to zero.
        subnormal: How many round to a subnormal, and so keep fewer bits.
        headroom: ``log2(fmt.max / absmax)``: how often the array can double and still fit.

    The last four are None without a format.

    >>> import numpy as np
    >>> stats = tensor_stats(np.array([0.3, 5.0, 6.0], np.float32))
    >>> {e: int(n) for e, n in zip(stats.exponents, stats.histogram) if n}
    {-2: 1, 2: 2}
    """

    nan: Scalar
    inf: Scalar
    zero: Scalar
    absmax: Scalar
    absmin: Scalar
    histogram: FullArray
    overflow: Scalar | None = None
    underflow: Scalar | None = None
    subnormal: Scalar | None = None
    headroom: Scalar | None = None

    @property
    def exponents(self) -> range:
        """Those of the histogram's bins: all of float32's, or for float64 input of float64's."""
        narrow = self.histogram.shape[-1] == len(_EXPONENTS["float32"])
        return _EXPONENTS["float32" if narrow else "float64"]

    def __repr__(self) -> str:
        shown = (
            f"{name}={_shown(value)}"
            for name, value in zip(self._fields, self)
            if value is not None and name != "histogram"
        )
        return f"TensorStats({', '.join(shown)})"


def _shown(value: FullArray) -> str:
    try:
        if _nests.is_stensor(value):
            return f"{value:.6g}"
        number = value.item()
    except Exception:  # It is traced, or has an axis of examples.
        return repr(value)
    return f"{number:.6g}" if isinstance(number, float) else str(number)


@overload
def tensor_stats(x: Array, fmt: FormatLike | None = None) -> TensorStats: ...
@overload
def tensor_stats(
    x: Callable[..., object] | Mapping[str, object], fmt: FormatLike | None = None
) -> dict[str, TensorStats]: ...
def tensor_stats(x: Any, fmt: FormatLike | None = None) -> TensorStats | dict[str, TensorStats]:
    """Counts the NaNs, infs and zeros of `x`, and finds its range, in one pass.

    Args:
        x: An array of any float dtype, FP8 included. Integers are read as floats, and a complex
            number as two. Of an STensor, `absmax` and `absmin` are STensors, and what lies beyond
            the histogram's exponents is in no bin. For a module or a mapping, the result is a dict
            with the stats of each float array in it, by its path.
        fmt: A `Format`, its name or a dtype: also count what rounding to it would lose.

    It works under `jax.jit`, `vmap` and `torch.compile`, and has no gradient.

    >>> import numpy as np
    >>> tensor_stats(np.array([0, 1e-9, 1e-6, 131008, np.nan], np.float32), "fp16")
    ... # doctest: +NORMALIZE_WHITESPACE
    TensorStats(nan=1, inf=0, zero=1, absmax=131008, absmin=1e-09, overflow=1, underflow=1,
                subnormal=1, headroom=-1)
    """
    target = None if fmt is None else _as_format(fmt, "fmt")
    if isinstance(x, Mapping) or (callable(x) and not isinstance(x, _FUNCTIONS)):
        arrays = (  # One at a time, so that a packed model is never wide.
            (name, each.dequantize() if _nests.is_qtensor(each) else each)
            for name, each in _nests.named(x).items()
        )
        return {name: tensor_stats(each, target) for name, each in arrays if _is_float(each)}
    if _stensors.is_unlimited(x):
        return TensorStats(*_stensors.stats(x, target, _EXPONENTS))
    backend = find_backend("x", x)
    return backend._staged(_stats)(backend, target, x)


def _is_float(x: Array) -> bool:
    return "float" in str(x.dtype) or "complex" in str(x.dtype)


_questions: dict[tuple[str, str], tuple[tuple[int, ...], list[int]]] = {}


def question(dtype: str, target: Format | None) -> tuple[tuple[int, ...], list[int]]:
    """The edges to ask for, and where the answer has those of the bins and then of `target`.

    Cached by hand, so that torch.compile can take it for a constant: tracing takes seconds.
    """
    source, key = _BY_DTYPE[dtype], (dtype, "" if target is None else target._spec)
    if key not in _questions:
        wanted = [_limits.power_edge(source, exponent) for exponent in _EXPONENTS[_wide(dtype)]]
        wanted.append(source._max_code + 1)
        if target is not None:
            limits = (_limits.nonzero_edge, _limits.normal_edge, _limits.overflow_edge)
            wanted += [limit(source, target) for limit in limits]
        _questions[key] = _survey.arranged(wanted)
    return _questions[key]


def _wide(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _stats(backend: Backend, target: Format | None, x: Array) -> TensorStats:
    xp, x = backend.xp, _survey.as_floats(backend, "x", x)
    dtype = backend.dtype_name(x)
    edges, places = question(dtype, target)
    answer = _ops.survey(backend, x, edges)
    reaching = answer[xp.asarray(places, device=backend.device(answer))]
    bins = len(_EXPONENTS[_wide(dtype)])
    zero, codes = answer[ZERO], answer[LARGEST : SMALLEST + 1]
    if _BY_DTYPE[dtype].specials == "fnu":  # Code 0 is a number like any other.
        codes, zero = xp.stack([codes[0], xp.where(zero > 0, 0, codes[1])]), zero * 0
    bits = xp.where(reaching[0] > 0, _wide_bits(backend, dtype, codes), 0)
    extremes = backend.bitcast(bits, backend.dtype(_wide(dtype)))
    inf = answer[POSITIVE_INF] + answer[NEGATIVE_INF]
    histogram = reaching[:bins] - reaching[1 : bins + 1]
    found = [answer[NAN], inf, zero, extremes[0], extremes[1], histogram]
    if target is not None:
        nonzero, normal, overflow = reaching[-3], reaching[-2], reaching[-1]
        headroom = _headroom(backend, _wide(dtype), bits[:1], target)[0]
        found += [overflow, reaching[0] - nonzero, nonzero - normal, headroom]
    return TensorStats(*found)


def _wide_bits(backend: Backend, dtype: str, codes: Array) -> Array:
    """The float32 bits, or the float64 bits, of the values of `codes`."""
    xp, fmt = backend.xp, _BY_DTYPE[dtype]
    if fmt.bits > 16:
        return xp.astype(codes, backend.dtype(f"int{fmt.bits}"))
    narrow = xp.astype(codes, xp.uint8 if fmt.bits <= 8 else xp.uint16)
    return backend.bitcast(decode(narrow, fmt), xp.int32)


def _headroom(backend: Backend, dtype: str, bits: Array, target: Format) -> Array:
    """Exponents and significands apart: the quotient may overflow, and XLA drops subnormals."""
    xp, fmt, floats = backend.xp, _BY_DTYPE[dtype], backend.dtype(dtype)
    binade = xp.clip((bits >> fmt.mantissa_bits) - 1, min=0)
    significand = xp.astype(xp.clip(bits - (binade << fmt.mantissa_bits), min=1), floats) * fmt.eps
    top = target._max_exponent
    doublings = xp.astype(top - fmt._min_exponent - binade, floats)
    headroom = doublings - xp.log2(significand / math.ldexp(target.max, -top))
    return xp.where(bits == 0, math.inf, headroom)
