"""The overflow utilities in NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from lowbit import _native
from lowbit.numpy_backend._backend import NUMPY, THREADS
from lowbit.overflow import _survey
from lowbit.overflow._native import compiled

__all__: list[str] = []


def survey(x: Any, edges: tuple[int, ...]) -> Any:
    return np.array(words_if_known(x, edges), np.int64)


def words_if_known(x: Any, edges: tuple[int, ...]) -> list[int]:
    dtype, x = NUMPY.dtype_name(x), np.asarray(x)
    if not _native.enabled:
        return _survey.portably(NUMPY, x, edges).tolist()
    return compiled(dtype, edges).run(x.ctypes.data, x.shape, x.strides, True, THREADS)


def staged(function: Any) -> Any:
    return function
