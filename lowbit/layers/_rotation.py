"""The operator that mixes each group of a matrix's rows by a Hadamard matrix with signs.

For a group of 4, the column [8, 0, 0, 2] and the signs [1, 1, 1, -1] give [8, 0, 0, -2]. Rows 1
apart are replaced by their sum and difference, [8, 8, -2, 2], and then rows 2 apart,
[6, 10, 10, 6]. Times 1 / sqrt(4) that is [3, 5, 5, 3]: as long as before, and with no outlier to
coarsen a block's scale. Every path takes these steps in this order, and so gives the same bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowbit import _native
from lowbit._conversion import FLOAT_DTYPES
from lowbit._native import Host
from lowbit._op import Call, Launch, Op, Result
from lowbit._typing import Array
from lowbit.backend import Backend

SIZES = tuple(2**power for power in range(1, 11))


class Rotation(NamedTuple):
    """`size` is the number of rows in a group."""

    size: int

    def to_text(self) -> str:
        return f"hadamard {self.size}"

    @staticmethod
    def from_text(text: str) -> Rotation:
        for size in SIZES:
            if Rotation(size).to_text() == text:
                return Rotation(size)
        raise ValueError(f"{text!r} describes no rotation")


def padded(rows: int, size: int) -> int:
    """`rows`, with those that fill the last group."""
    return (rows + size - 1) // size * size


class _Rotate(Op[Rotation]):
    """Its arrays are the matrix and the float32 signs. Rows of zeros fill the last group."""

    name = "rotate"
    parse = staticmethod(Rotation.from_text)

    def check(self, backend: Backend, call: Call[Rotation]) -> None:
        x, signs = call.arrays
        if x.ndim != call.examples + 2 or backend.dtype_name(x) not in FLOAT_DTYPES:
            raise ValueError(f"x must be a matrix of floats, got {x.dtype} {tuple(x.shape)}")
        shape = (*x.shape[:-2], call.plan.size)
        if tuple(signs.shape) != shape or backend.dtype_name(signs) != "float32":
            raise ValueError(
                f"signs must be float32 of shape {shape}, got {signs.dtype} {tuple(signs.shape)}"
            )

    def results(self, backend: Backend, call: Call[Rotation]) -> list[Result]:
        x = call.arrays[0]
        shape = (*x.shape[:-2], padded(x.shape[-2], call.plan.size), x.shape[-1])
        return [(shape, "float64" if backend.dtype_name(x) == "float64" else "float32")]

    def portable(self, backend: Backend, call: Call[Rotation]) -> list[Array]:
        xp, (x, signs), size = backend.xp, call.arrays, call.plan.size
        ((shape, name),) = self.results(backend, call)
        *examples, rows, columns = shape
        dtype, missing = backend.dtype(name), (*examples, rows - x.shape[-2], columns)
        x = xp.astype(x, dtype, copy=False)
        if rows != x.shape[-2]:
            x = xp.concat([x, xp.zeros(missing, dtype=dtype, device=backend.device(x))], axis=-2)
        x = xp.reshape(x, (*examples, rows // size, size, columns)) * signs[..., None, :, None]
        for distance in (each // 2 for each in SIZES if each <= size):
            pairs = xp.reshape(x, (*examples, rows // (2 * distance), 2, distance, columns))
            first, second = pairs[..., 0, :, :], pairs[..., 1, :, :]
            x = xp.stack([first + second, first - second], axis=-3)
        return [xp.reshape(x, shape) * (1 / math.sqrt(size))]

    def fits_core(self, call: Call[Rotation]) -> bool:
        x = call.arrays[0]
        return 0 not in x.shape and x.dtype.itemsize < 8

    def core(self, host: Host, call: Call[Rotation], out: Sequence[Array], is_new: bool) -> None:
        x, signs = map(host.contiguous, call.arrays)
        addresses = host.address(x), host.address(signs), host.address(out[0])
        _native.core.rotate(_fields(host.dtype_name(x), call), *addresses, host.threads())

    def custom_call(self, backend: Backend, call: Call[Rotation], launch: Launch) -> list[Array]:
        if not self.fits_core(call):
            return self.portable(backend, call)
        fields = np.array(_fields(backend.dtype_name(call.arrays[0]), call), np.int64)
        return launch(self.results(backend, call), *call.arrays, plan=fields)


def _fields(dtype: str, call: Call[Rotation]) -> list[int]:
    """Those of the struct in core_cpp/training/rotate.h."""
    *examples, rows, columns = call.arrays[0].shape
    return [FLOAT_DTYPES.index(dtype), math.prod(examples), rows, columns, call.plan.size]


ROTATE = _Rotate()
