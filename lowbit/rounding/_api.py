"""The public rounding functions: they document and validate, and leave the work to a backend."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from lowbit import _native
from lowbit._arguments import as_int
from lowbit._conversion import FLOAT_DTYPES, Conversion, code_dtype
from lowbit._dispatch import find_backend
from lowbit._op import Call
from lowbit._typing import ArrayT, Key, Offset
from lowbit.backend import Backend
from lowbit.formats import _BY_NAME, _DTYPE_NAMES, E3M4, E4M3, E5M2, Format, FormatLike, _name_of
from lowbit.rounding import _checks
from lowbit.rounding._ops import CONVERT

_FP8_BY_MANTISSA = {1: Format(6, 1), 2: E5M2, 3: E4M3, 4: E3M4, 5: Format(2, 5)}

# The checks take longer than a small array's work. So arguments that have passed them lead straight
# to a function of the array, a key and an offset, and to whether it reads those two.
_ShortWay = tuple[Callable[[Any, int, int], Any], bool]
_SHORT_WAYS: dict[object, _ShortWay] = {}


def encode(
    x: ArrayT,
    fmt: FormatLike,
    *,
    rounding: str = "nearest",
    saturate: bool = False,
    key: Key = None,
    offset: Offset = 0,
    out: ArrayT | None = None,
) -> ArrayT:
    """Rounds `x` to `fmt`, once, and returns the codes: uint8, or uint16 above 8 bits.

    Args:
        x: A bfloat16, float16, float32 or float64 array, of any shape and strides.
        fmt: A `Format`, its name or a dtype.
        rounding: ``"nearest"`` (ties to even), ``"nearest_away"``, ``"toward_zero"``, ``"up"``,
            ``"down"`` or ``"stochastic"``.
        saturate: Whether an overflow, or inf, gives ±max. By default it gives ±inf, or NaN in a
            format without inf. A format with neither always saturates.
        key: What stochastic rounding draws from; the other modes ignore it. An int in
            [0, 2**64), a `torch.Generator`, an int64 scalar tensor or a JAX key. None draws from
            torch's global generator, takes fresh entropy in NumPy, and is an error in JAX.
        offset: The index in the random stream of the first element: an int in [0, 2**64), or an
            integer scalar array. With it a piece of an array rounds as it would in the whole.
        out: An array to write to and return. It may overlap `x`. Not in JAX.

    >>> import numpy as np
    >>> x = np.array([1.0, 1.06, 464.0, 1000.0])
    >>> encode(x, "e4m3").tobytes().hex(" ")
    '38 38 7e 7f'
    >>> encode(x, "e4m3", rounding="up", saturate=True).tobytes().hex(" ")
    '38 39 7e 7e'
    """
    return _run(_encode, "x", x, fmt, rounding, saturate, key, offset, out)


def decode(
    codes: ArrayT, fmt: FormatLike, *, dtype: FormatLike | None = None, out: ArrayT | None = None
) -> ArrayT:
    """The values of `codes`, as `encode` gives them.

    Args:
        codes: uint8, or uint16 for a format above 8 bits. One too wide for the format is NaN.
        fmt: A `Format`, its name or a dtype.
        dtype: bfloat16, float16, float32 or float64. By default that of `out`, or else float32.
            The last two hold every value exactly. A value that one of the first two can't hold is
            rounded to nearest, and overflows to inf.
        out: An array to write to and return. Not in JAX.

    >>> import numpy as np
    >>> decode(np.array([0x01, 0x38, 0xFE, 0x7F], np.uint8), "e4m3").tolist()
    [0.001953125, 1.0, -448.0, nan]
    """
    if dtype is None and out is not None:
        backend = find_backend("codes", codes)
        if backend.mutable and backend.owns(out):
            dtype = _checks.float_dtype(backend, "out", out)
    return _run(_decode, "codes", codes, fmt, dtype, None, None, 0, out)


def cast(
    x: ArrayT,
    dtype: FormatLike,
    *,
    rounding: str = "nearest",
    saturate: bool = False,
    key: Key = None,
    offset: Offset = 0,
    out: ArrayT | None = None,
) -> ArrayT:
    """Rounds `x` as `encode` does, and returns it in the framework's own narrow `dtype`.

    The gradient is straight-through, but the frameworks give it the narrow dtype on its way in.
    For training, use `round_to`.

    >>> import torch
    >>> cast(torch.tensor([0.3, 1e6]), torch.float8_e5m2, saturate=True).tolist()
    [0.3125, 57344.0]
    """
    return _run(_cast, "x", x, dtype, rounding, saturate, key, offset, out)


def round_to(
    x: ArrayT,
    fmt: FormatLike,
    *,
    rounding: str = "nearest",
    saturate: bool = False,
    key: Key = None,
    offset: Offset = 0,
) -> ArrayT:
    """Rounds `x` as `encode` does, and keeps its dtype. The gradient is straight-through.

    A result that the dtype can't hold overflows, or when saturating becomes the largest value
    that both the dtype and `fmt` hold. NaN stays NaN, in a format that has none too.

    >>> import numpy as np
    >>> round_to(np.array([0.7, 2.5, 100.0, np.nan]), "e2m1").tolist()
    [0.5, 2.0, 6.0, nan]
    >>> x = np.full(10**6, 1.01)
    >>> print(f"{round_to(x, 'e4m3', rounding='stochastic', key=0).mean():.3f}")
    1.010
    """
    return _run(_round_to, "x", x, fmt, rounding, saturate, key, offset, None)


def random_bits(x: ArrayT, *, key: Key, offset: Offset = 0) -> ArrayT:
    """The int32 R in [0, 65536) that stochastic rounding gives each element of `x`.

    R depends on `key` and on `offset` plus the element's row-major index, and on nothing else. With
    f the discarded fraction, a magnitude rounds up when ``f + (2 * R + 1) / 2**17 >= 1``.

    >>> import numpy as np
    >>> whole = random_bits(np.empty(8), key=7)
    >>> random_bits(np.empty(3), key=7, offset=5).tolist() == whole[5:].tolist()
    True
    """
    backend = find_backend("x", x)
    conversion = Conversion("random_bits", E4M3, "any", "int32", "stochastic")
    return backend._run(CONVERT, Call(conversion, [x], backend._stream(key, offset, x)))[0]


def round_to_fp8_represented_as_int8(
    t: ArrayT, n_mantissa: int, out: ArrayT | None = None, *, key: Key = None
) -> ArrayT:
    """Rounds `t` stochastically to an 8-bit float, without saturating, and returns uint8 codes.

    `n_mantissa` 3 is `E4M3` and 2 is `E5M2`; 1, 4 and 5 are the IEEE-style formats. `key` and `out`
    are as in `encode`. TorchScript can call this, without `key`.

    >>> import torch
    >>> t = torch.tensor([1.0, -448.0], dtype=torch.bfloat16)
    >>> round_to_fp8_represented_as_int8(t, 3)
    tensor([ 56, 254], dtype=torch.uint8)
    """
    return _run(_encode, "t", t, _fp8_format(n_mantissa), "stochastic", False, key, 0, out)


def undo_int8_fp8(fp8_tensor: ArrayT, n_mantissa: int, out: ArrayT | None = None) -> ArrayT:
    """The exact bfloat16 values of the codes that `round_to_fp8_represented_as_int8` gave.

    TorchScript can call this.

    >>> import torch
    >>> undo_int8_fp8(torch.tensor([56, 254], dtype=torch.uint8), 3)
    tensor([   1., -448.], dtype=torch.bfloat16)
    """
    fmt = _fp8_format(n_mantissa)
    return _run(_decode, "fp8_tensor", fp8_tensor, fmt, "bfloat16", None, None, 0, out)


def _fp8_format(n_mantissa: int) -> Format:
    n_mantissa = as_int("n_mantissa", n_mantissa)
    for width, fmt in _FP8_BY_MANTISSA.items():  # Not a look-up: it may be a symbolic int.
        if n_mantissa == width:
            return fmt
    raise ValueError(f"n_mantissa must be from 1 to 5 (3 is E4M3, 2 is E5M2), got {n_mantissa}")


def result_dtype(backend: Backend, dtype: FormatLike) -> str:
    fmt = dtype if isinstance(dtype, Format) else _BY_NAME.get(_name_of(dtype) or "")
    if fmt is not None:
        name = _DTYPE_NAMES.get(fmt._spec, fmt.name)
    else:  # Perhaps a plugin's own dtype.
        name = _name_of(dtype) or str(dtype).rpartition(".")[2]
    if name in FLOAT_DTYPES and backend.dtype(name) is None:
        hint = ": set jax_enable_x64" if name == "float64" and backend.name == "jax" else ""
        raise TypeError(f"dtype is {name}, which {backend.name} does not offer{hint}")
    return name


# Each of these checks one function's arguments. Of its array they see only the name and the dtype.


def _encode(
    backend: Backend, name: str, source: str, fmt: FormatLike, rounding: str, saturate: bool
) -> Conversion:
    fmt = _checks.narrow_format("fmt", fmt)
    _checks.floats(name, source)
    _checks.mode(rounding, saturate)
    return Conversion("encode", fmt, source, code_dtype(fmt), rounding, saturate)


def _cast(
    backend: Backend, name: str, source: str, dtype: FormatLike, rounding: str, saturate: bool
) -> Conversion:
    fmt = _checks.narrow_format("dtype", dtype)
    _encode(backend, name, source, fmt, rounding, saturate)
    result = _DTYPE_NAMES.get(fmt._spec)
    if result is None or backend.dtype(result) is None:
        raise TypeError(
            f"dtype is {fmt.name}, for which {backend.name} has no dtype with one value in each "
            "element: use encode for its codes, or round_to for its values"
        )
    return Conversion("encode", fmt, source, result, rounding, saturate)


def _round_to(
    backend: Backend, name: str, source: str, fmt: FormatLike, rounding: str, saturate: bool
) -> Conversion:
    fmt = _encode(backend, name, source, fmt, rounding, saturate).fmt
    return Conversion("round_to", fmt, source, source, rounding, saturate)


def _decode(
    backend: Backend, name: str, source: str, fmt: FormatLike, dtype: FormatLike | None, _: None
) -> Conversion:
    fmt = _checks.narrow_format("fmt", fmt)
    _checks.codes(name, source, fmt)
    result = "float32" if dtype is None else result_dtype(backend, dtype)
    if result not in FLOAT_DTYPES:
        raise TypeError(f"dtype must be bfloat16, float16, float32 or float64, got {result}")
    return Conversion("decode", fmt, source, result)


def _run(
    check: Callable[..., Conversion],
    name: str,
    x: ArrayT,
    fmt: FormatLike,
    option: object,
    saturate: bool | None,
    key: Key,
    offset: Offset,
    out: ArrayT | None,
) -> ArrayT:
    """`option` is the rounding, or the dtype to decode to. A tuple would slow a small call."""
    backend = find_backend(name, x)
    host, stream = backend._memory, None
    if out is None and host is not None and not host.is_observed() and host.is_ready(x):
        arguments = check, x.dtype, fmt, option, saturate, type(saturate)  # For 1 equals True.
        try:
            convert, draws = _SHORT_WAYS[arguments]
        except (KeyError, TypeError):  # They are new, or have no hash.
            convert = None
        if convert is None:
            conversion = check(backend, name, backend.dtype_name(x), fmt, option, saturate)
            convert, draws = _short_way(host, arguments, conversion)
        if _native.enabled:
            if not draws:
                return convert(x, 0, 0)
            if type(key) is int and type(offset) is int and 0 <= key | offset < 2**64:
                return convert(x, key, offset)
            stream = backend._stream(key, offset, x)
            if type(stream.origin) is tuple:
                return convert(x, *stream.origin)
    conversion = check(backend, name, backend.dtype_name(x), fmt, option, saturate)
    if out is not None:
        _checks.out(backend, out, x, conversion.result)
    if stream is None and conversion.reads_stream():
        stream = backend._stream(key, offset, x)
    return backend._run(CONVERT, Call(conversion, [x], stream), None if out is None else [out])[0]


def _short_way(host: _native.Host, arguments: object, conversion: Conversion) -> _ShortWay:
    steps = host.size, host.address, host.empty_like(conversion.result), host.threads
    way = _native.compiled(conversion).of_arrays(*steps), conversion.reads_stream()
    if len(_SHORT_WAYS) >= 1024:
        _SHORT_WAYS.clear()
    with contextlib.suppress(TypeError):
        _SHORT_WAYS[arguments] = way
    return way
