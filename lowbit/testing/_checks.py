"""What a backend is checked for."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Callable

import ml_dtypes
import numpy as np

import lowbit
from lowbit._conversion import FLOAT_DTYPES, ROUNDINGS
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.rounding._recode import integer_like

_FORMATS = ("e4m3", "e5m2", "e4m3fnuz", "e3m2", "e2m1", "e8m0", "bf16", "fp16")
_KEY, _OFFSET = 0xF123456789ABCDEF, 2**36 - 1003
_stochastic = partial(lowbit.encode, fmt="e4m3", rounding="stochastic", key=_KEY)


class Subject:
    """A backend, and the way to its arrays from NumPy's and back, by their bits."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.floats = [name for name in FLOAT_DTYPES if backend.dtype(name) is not None]

    def array(self, x: np.ndarray) -> Array:
        bits = self.backend.xp.asarray(np.array(x).view(integer_like(x.dtype.name)))
        return self.backend.bitcast(bits, self.backend.dtype(x.dtype.name))

    def numpy(self, x: Array) -> np.ndarray:
        name = self.backend.dtype_name(x)
        bits = self.backend.bitcast(x, self.backend.dtype(integer_like(name)))
        try:
            return np.from_dlpack(bits, device="cpu").view(_dtype(name))
        except (AttributeError, BufferError, TypeError):  # DLPack is optional, and has versions.
            return np.asarray(bits).view(_dtype(name))

    def agrees(self, what: str, function: Callable[..., Array], x: np.ndarray) -> None:
        result = function(self.array(x))
        _require(self.backend.owns(result), f"{what} gave a {type(result).__name__}")
        _require_same(what, self.numpy(result), np.asarray(function(x)))


def _dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def _require(condition: bool, complaint: str) -> None:
    if not condition:  # Not an assert statement, which `python -O` would drop.
        raise AssertionError(complaint)


def _require_same(what: str, got: np.ndarray, right: np.ndarray) -> None:
    _require(
        (got.dtype, got.shape) == (right.dtype, right.shape),
        f"{what} gave {got.dtype} {got.shape}, not {right.dtype} {right.shape}",
    )
    wrong = got.view(integer_like(got.dtype.name)) != right.view(integer_like(got.dtype.name))
    _require(
        not wrong.any(),
        f"{what} is wrong in {wrong.sum()} places: {got[wrong][:3]}, not {right[wrong][:3]}",
    )


def _patterns(dtype: str) -> np.ndarray:
    """Each pattern of the top 16 bits, in half of the elements with noise below."""
    size = _dtype(dtype).itemsize
    words = np.random.default_rng(0).integers(2**16, size=(2**16, size // 2), dtype=np.uint16)
    words[np.random.default_rng(1).random(2**16) < 0.5] = 0
    words[:, -1] = np.arange(2**16)
    return words.view(_dtype(dtype)).reshape(256, 256)


def dispatch(subject: Subject) -> None:
    backend = subject.backend
    _require("float32" in subject.floats, "dtype('float32') is None")
    found = lowbit.backend_of(subject.array(np.ones(3, np.float32))).name
    _require(found == backend.name, f"its arrays go to the backend {found!r}")
    _require(not any(map(backend.owns, (None, 1.0, [1.0], "x"))), "it owns plain Python values")


def bitcast(subject: Subject) -> None:
    backend = subject.backend
    one = backend.xp.asarray([1.0], dtype=backend.dtype("float32"))
    bits = int(backend.bitcast(one, backend.xp.int32)[0])
    _require(bits == 0x3F800000, f"the bits of 1.0 are {bits:#x}, not 0x3f800000")
    for name in subject.floats:
        x = _patterns(name)
        _require_same(f"a round trip of {name}", subject.numpy(subject.array(x)), x)


def rounding(subject: Subject) -> None:
    for i, (fmt, mode) in enumerate(itertools.product(_FORMATS, ROUNDINGS)):
        x = _patterns(subject.floats[(i + i // len(ROUNDINGS)) % len(subject.floats)])
        options = {"fmt": fmt, "rounding": mode, "saturate": i % 5 < 2, "key": _KEY}
        for function in (lowbit.encode, lowbit.round_to):
            what = f"{function.__name__} of {x.dtype} with {options}"
            subject.agrees(what, partial(function, **options), x)


def decoding(subject: Subject) -> None:
    for fmt, dtype in itertools.product(_FORMATS, subject.floats):
        wide = lowbit.as_format(fmt).bits > 8
        codes = np.arange(2**16, dtype=np.uint16) if wide else np.arange(256, dtype=np.uint8)
        options = {"fmt": fmt, "dtype": dtype}
        subject.agrees(f"decode with {options}", partial(lowbit.decode, **options), codes)


def casting(subject: Subject) -> None:
    for dtype in ("bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"):
        if subject.backend.dtype(dtype) is not None:
            options = {"dtype": dtype, "rounding": "stochastic", "key": _KEY}
            subject.agrees(
                f"cast to {dtype}", partial(lowbit.cast, **options), _patterns("float32")
            )


def random_stream(subject: Subject) -> None:
    for shape, offset in itertools.product([(), (0, 3), (1,), (3, 5, 67)], (0, _OFFSET, 2**64 - 9)):
        x, options = np.full(shape, 1.0625, np.float32), {"key": _KEY, "offset": offset}
        for function in (lowbit.random_bits, _stochastic):
            subject.agrees(f"the stream of {shape} at {offset}", partial(function, **options), x)
    subject.agrees("a transpose", lambda x: _stochastic(x.T), _patterns("float32"))


def packing(subject: Subject) -> None:
    for fmt, length in itertools.product((lowbit.E2M1, lowbit.E2M3), (1, 4, 35)):
        codes = np.random.default_rng(0).integers(2**fmt.bits, size=(3, length), dtype=np.uint8)
        subject.agrees(f"pack of {fmt}", partial(lowbit.pack, fmt=fmt), codes)
        unpack = partial(lowbit.unpack, fmt=fmt, size=length)
        subject.agrees(f"unpack of {fmt}", unpack, lowbit.pack(codes, fmt))


def writing_to_out(subject: Subject) -> None:
    x = _patterns("float32")
    out = subject.array(np.zeros(x.shape, np.uint8))
    try:
        result = _stochastic(subject.array(x), out=out)
    except TypeError:
        if subject.backend.mutable:
            raise
    else:
        _require(result is out, "out was not returned")
        _require_same("out", subject.numpy(out), _stochastic(x))


def statistics(subject: Subject) -> None:
    x = _patterns("float32")
    got, right = (lowbit.tensor_stats(each, "e4m3") for each in (subject.array(x), x))
    for name in ("nan", "inf", "zero", "absmax", "absmin", "overflow", "underflow", "subnormal"):
        values = float(getattr(got, name)), float(getattr(right, name))
        _require(values[0] == values[1], f"tensor_stats gave {name}={values[0]}, not {values[1]}")


def quantization(subject: Subject) -> None:
    x = np.random.default_rng(0).normal(size=(5, 70)).astype(np.float32)
    for scheme in ("fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"):
        options = {"scheme": scheme, "rounding": "stochastic", "key": _KEY}
        subject.agrees(f"fake_quantize to {scheme}", partial(lowbit.fake_quantize, **options), x)


def keys_and_gradients(subject: Subject) -> None:
    backend, x = subject.backend, np.array([1.5, -3.0], np.float32)
    key = backend.key(_KEY)
    _require(type(key) is int and key == _KEY, f"key({_KEY}) gave {key!r}")
    doubled = backend.straight_through(lambda x: x + x, subject.array(x))
    _require_same("straight_through", subject.numpy(doubled), x + x)


CHECKS = {
    check.__name__: check
    for check in (
        dispatch, bitcast, rounding, decoding, casting, random_stream, packing, writing_to_out,
        statistics, quantization, keys_and_gradients,
    )
}  # fmt: skip
