"""NumPy's arrays, on the C++ core."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from lowbit import _core, _native
from lowbit._arguments import as_uint64, check_no_self_overlap, kind_of
from lowbit._conversion import Conversion, Regrouping
from lowbit.backend import Backend
from lowbit.rounding import _portable

THREADS = _core.Threads.new(_native.own_thread_count())


def _namespace() -> Any:
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        return np
    import array_api_compat.numpy  # Python 3.9's last NumPy is short of the standard.

    return array_api_compat.numpy


class NumpyBackend(Backend):
    name = "numpy"
    xp = _namespace()

    def owns(self, x: object) -> bool:
        return isinstance(x, (np.ndarray, np.generic))

    def bitcast(self, x: Any, dtype: Any) -> Any:
        return x.view(dtype)

    def dtype(self, name: str) -> Any:
        return getattr(ml_dtypes, name, None) or getattr(np, name, None)

    def dtype_name(self, x: Any) -> str:
        if type(x) is not np.ndarray and hasattr(x, "mask"):
            raise TypeError("a masked array would lose its mask: pass x.filled(np.nan)")
        return x.dtype.type.__name__ if x.dtype.isnative else f"byte-swapped {x.dtype.name}"

    def device(self, x: Any) -> Any:
        return "cpu"

    def _convert(self, conversion: Conversion, x: Any, key: Any, offset: Any, out: Any) -> Any:
        x = np.asarray(x)
        if conversion.reads_stream():
            offset, key = as_uint64("offset", offset), self.key(key)
        else:
            offset = key = 0
        if out is not None:
            _check_writeable(out)
        result = np.empty(x.shape, self.dtype(conversion.result)) if out is None else out
        if _native.enabled:
            stream = np.array([key, offset], np.uint64)
            _native.compiled(conversion).run(
                x.shape, address_of(x), x.strides, address_of(result), result.strides,
                True, out is None, address_of(stream), (), (), THREADS,
            )  # fmt: skip
        else:
            x = x.copy() if np.may_share_memory(x, result) else x
            place = _portable.stream_at(self, x, key, offset) if conversion.reads_stream() else None
            _portable.convert_into(self, conversion, x, place, result)
        return result

    def _regroup(self, regrouping: Regrouping, fields: Any) -> Any:
        if not _native.enabled:
            return NotImplemented
        fields = np.ascontiguousarray(fields)
        result = np.empty((*fields.shape[:-1], regrouping.length), np.uint8)
        _native.regroup(regrouping, fields.shape, address_of(fields), address_of(result), THREADS)
        return result

    def _overflow(self) -> Any:
        from lowbit.numpy_backend import _overflow

        return _overflow

    def _quantization(self) -> Any:
        from lowbit.numpy_backend import _quantization

        return _quantization


def _check_writeable(out: Any) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, got the scalar {kind_of(out)}")
    if not out.flags.writeable:
        raise ValueError("out is read-only: pass a writeable array")
    check_no_self_overlap(out.shape, out.strides, out.itemsize)


def address_of(array: Any) -> int:
    return array.ctypes.data


NUMPY = NumpyBackend()
