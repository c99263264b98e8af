"""The functions that tensor-network libraries look for in the package of an array's class."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Union

import numpy as np

from lowbit._arguments import as_int, is_int, kind_of
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.stable._api import NUMPY_FUNCTIONS, STensor, backend_among

Axes = Union[int, Sequence[int]]


def autoray() -> ModuleType | None:
    """It can be told of a class only by a call, which must come before it first meets one."""
    return importlib.import_module("autoray") if importlib.util.find_spec("autoray") else None


def _ints(name: str, axes: Axes) -> tuple[int, ...]:
    several = isinstance(axes, (Sequence, np.ndarray))
    given: Any = axes if several else [axes]
    return tuple(as_int(name, axis, "a sequence of ints") for axis in given)


def _einsum(*arguments: Any) -> Array:
    *operands, backend, subscripts = arguments
    return backend.xp.einsum(subscripts, *operands)


def einsum(subscripts: str, *operands: Array | STensor, out: STensor | None = None) -> Any:
    """NumPy's `einsum`, as an `STensor`. Plain operands are taken as STensors too.

    `out` is for torch, whose arrays can be written to.

    >>> import torch
    >>> tiny = torch.full((2, 2), 1e-30)
    >>> print(f"{einsum('ij,jk,ki->', tiny, tiny, tiny):.1e}")
    8.0e-90
    """
    if not isinstance(subscripts, str):
        raise TypeError(f"subscripts must be a string like 'ij,jk->ik', got {kind_of(subscripts)}")
    backend = backend_among("operands", operands)
    if out is not None and not backend.mutable:
        raise TypeError(f"out cannot be written to in {backend.name}: use the result")
    result = backend._on_stensors(_einsum, operands, (backend, subscripts))
    return result if out is None else out.copy_(result)


def _tensordot(a: Array, b: Array, backend: Backend, axes: object) -> Array:
    return backend.xp.tensordot(a, b, axes=axes)


def tensordot(a: Array | STensor, b: Array | STensor, axes: int | Sequence[Axes] = 2) -> Any:
    """NumPy's `tensordot`, as an `STensor`. Plain operands are taken as STensors too.

    >>> import torch
    >>> tiny = torch.full((2, 3), 1e-30)
    >>> print(f"{tensordot(tiny, tiny, axes=([0, 1], [0, 1])):.1e}")
    6.0e-60
    """
    given: Any = axes
    if not is_int(given) and not (isinstance(given, Sequence) and len(given) == 2):
        raise TypeError(f"axes must be an int, or the axes of a and those of b, got {axes!r}")
    summed = int(given) if is_int(given) else tuple(_ints("axes", side) for side in given)
    backend = backend_among("a and b", (a, b))
    return backend._on_stensors(_tensordot, (a, b), (backend, summed))


def _transpose(a: Array, backend: Backend, axes: tuple[int, ...]) -> Array:
    return backend.xp.permute_dims(a, axes)


def transpose(a: Array | STensor, axes: Sequence[int] | None = None) -> Any:
    """NumPy's `transpose`, as an `STensor`: the axes in the order `axes`, or else reversed.

    >>> import torch
    >>> tuple(transpose(torch.ones(2, 3, 4), (2, 0, 1)).shape)
    (4, 2, 3)
    """
    backend = backend_among("a", (a,))
    order = tuple(range(a.ndim))[::-1] if axes is None else _ints("axes", axes)
    return backend._on_stensors(_transpose, (a,), (backend, order))


def _numpy_einsum(*arguments: Any, optimize: object = None, **options: Any) -> Any:
    known = isinstance(arguments[0], str) and all(x is None for x in options.values())
    return einsum(*arguments) if known else NotImplemented


# opt_einsum calls these if its first operand is a NumPy array.
NUMPY_FUNCTIONS.update({np.einsum: _numpy_einsum, np.tensordot: tensordot, np.transpose: transpose})
