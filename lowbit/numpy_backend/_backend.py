"""NumPy's arrays, on the C++ core."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any, Union

import ml_dtypes
import numpy as np

from lowbit import _chunks, _native
from lowbit._arguments import check_no_self_overlap, kind_of
from lowbit._op import Call, Op, Plan
from lowbit.backend import Backend

THREADS = _native.core.Threads.new(_native.own_thread_count())
_Array = Union[np.ndarray, np.generic]


def _namespace() -> ModuleType:
    if np.lib.NumpyVersion(np.__version__) >= "2.1.0":
        return np
    import array_api_compat.numpy  # Python 3.9's last NumPy is short of the standard.

    return array_api_compat.numpy


class NumpyBackend(Backend):
    name = "numpy"
    xp = _namespace()

    def owns(self, x: object) -> bool:
        return isinstance(x, (np.ndarray, np.generic))

    def bitcast(self, x: _Array, dtype: type) -> _Array:
        return x.view(dtype)

    def dtype(self, name: str) -> type | None:
        return getattr(ml_dtypes, name, None) or getattr(np, name, None)

    def dtype_name(self, x: _Array) -> str:
        if type(x) is not np.ndarray and hasattr(x, "mask"):
            raise TypeError("a masked array would lose its mask: pass x.filled(np.nan)")
        return x.dtype.type.__name__ if x.dtype.isnative else f"byte-swapped {x.dtype.name}"

    def device(self, x: _Array) -> str:
        return "cpu"

    def _run(
        self, op: Op[Plan], call: Call[Plan], out: Sequence[Any] | None = None
    ) -> Sequence[Any]:
        call.arrays = [np.asarray(x) for x in call.arrays]
        for target in out or ():
            _check_writeable(target)
        if _native.enabled and op.fits_core(call):
            results = out or [
                np.empty(shape, self.dtype(name)) for shape, name in op.results(self, call)
            ]
            op.core(HOST, call, results, out is None)
            return results
        if out is not None:
            call.arrays = [np.copy(x) if np.may_share_memory(x, out[0]) else x for x in call.arrays]
        portable = _chunks.run(self, op, call, out)
        return out or [np.asarray(x) for x in portable]

    def _host(self, x: _Array) -> _native.Host | None:
        return HOST if _native.enabled and isinstance(x, np.ndarray) else None


def _check_writeable(out: object) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out must be an array, got the scalar {kind_of(out)}")
    if not out.flags.writeable:
        raise ValueError("out is read-only: pass a writeable array")
    check_no_self_overlap(out.shape, out.strides, out.itemsize)


NUMPY = NumpyBackend()
HOST = _native.Host(
    dtype_name=NUMPY.dtype_name,
    address=attrgetter("ctypes.data"),
    size=attrgetter("size"),
    strides=attrgetter("strides"),
    strides_in_bytes=True,
    is_contiguous=attrgetter("flags.c_contiguous"),
    contiguous=functools.partial(np.asarray, order="C"),
    broadcast=np.broadcast_to,
    empty=lambda x, shape, name: np.empty(shape, NUMPY.dtype(name)),
    empty_like=lambda name: functools.partial(np.empty_like, dtype=NUMPY.dtype(name), order="C"),
    wants_gradient=lambda x: False,
    is_observed=lambda: False,
    is_ready=lambda x: type(x) is np.ndarray and x.flags.c_contiguous and x.dtype.isnative,
    threads=lambda: THREADS,
)
NumpyBackend._memory = HOST
