"""Sums and products of ordinary CPU operands, straight to the core.

On small arrays the way through the table of rules costs many times the work itself. The results
are the same: these call the same kernels, and give None for all that is not ordinary.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor, empty_like
from torch.autograd import forward_ad

from lowbit import _native
from lowbit.stable._api import mixed_frameworks
from lowbit.stable._numbers import Real, number
from lowbit.stable._ops import ADD, MATMUL, MULTIPLY, compiled
from lowbit.torch_backend._kernels import threads
from lowbit.torch_backend._stable._storage import Stored, from_number, keep_layout
from lowbit.torch_backend._state import PLAIN_TYPES
from lowbit.torch_backend._tensors import TENSORS

OPERATIONS = {
    torch.ops.aten.add.Tensor: (ADD, None),
    torch.ops.aten.mul.Tensor: (MULTIPLY, None),
    torch.ops.aten.mm.default: (MATMUL, (2, 2)),
    torch.ops.aten.mv.default: (MATMUL, (2, 1)),
}
"""Each with the ranks that it insists on."""

_DTYPES, _SCALARS = (torch.float32, torch.float64), (float, int)
_SMALL = 2**12  # Up to here a result is made like a kept tensor, which is quicker than by shape.
_make = Tensor._make_wrapper_subclass
_dispatch_modes = torch._C._len_torch_dispatch_stack
_function_modes = torch._C._is_torch_function_mode_enabled
_requires_grad = torch._C._any_requires_grad
_autocasts = torch._C._is_any_autocast_enabled
_default_dtype = torch.get_default_dtype
_traces = torch._C._is_tracing


def _is_contiguous(shape: Any, strides: Any) -> bool:
    return all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))


@functools.lru_cache(maxsize=256)
def _plan(operation: int, a_layout: Any, b_dtype: Any, b: Any, b_strides: Any) -> Any:
    """The kernel, the result's layout, and how to make its two parts.

    A layout is a dtype, a shape and strides.
    """
    dtype, a, a_strides = a_layout
    if dtype not in _DTYPES or b_dtype is not dtype or 0 in a or 0 in b:
        return None
    if operation == MATMUL:
        if len(a) not in (1, 2) or len(b) not in (1, 2) or a[-1] != b[0]:
            return None
        shape, sizes = (*a[:-1], *b[1:]), (1, math.prod(a[:-1]), b[0], math.prod(b[1:]))
        strides = (0, *(0, *a_strides)[-2:], 0, *(*b_strides, 1)[:2])
        kernel = compiled(operation, dtype is torch.float64, (*sizes, *strides))
    else:
        shape = tuple(max(a, b, key=len))
        repeats = all(tuple(own) == shape[len(shape) - len(own) :] for own in (a, b))
        if not (repeats and _is_contiguous(a, a_strides) and _is_contiguous(b, b_strides)):
            return None
        counts = tuple(map(math.prod, (shape, a, b)))
        kernel = compiled(operation, dtype is torch.float64, counts)
    makers = [
        functools.partial(torch.empty, shape, dtype=kind, device="cpu")
        for kind in (dtype, torch.int32)
    ]
    if math.prod(shape) <= _SMALL:
        makers = [functools.partial(empty_like, make()) for make in makers]
    result_strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return kernel.run, (dtype, shape, result_strides), *makers


@functools.lru_cache(maxsize=256)
def _constant(value: float, dtype: torch.dtype) -> Any:
    with torch._C.DisableTorchFunction():
        like = Real(TENSORS, torch.empty((), dtype=dtype, device="cpu"))
        return from_number(number(value, like), dtype)


def shortcut(operation: int, a: Any, b: Any) -> Any:
    stensor = Stored._concrete
    if _dispatch_modes():
        return None
    if type(a) is stensor and not a._negated:
        x, x_exponent, dims = a._mantissa, a._exponent, a._stable_dims
        planned, layout = a._planned
    elif type(a) in PLAIN_TYPES and not a.is_neg():
        x, x_exponent, dims, planned = a, None, (), None
    else:
        return shortcut(operation, b, a) if type(a) in _SCALARS and type(b) is stensor else None
    if type(b) in PLAIN_TYPES and not b.is_neg():
        y, y_exponent = b, None
    elif type(b) is stensor and not b._negated and type(b._mantissa) is Tensor:
        y, y_exponent, dims = b._mantissa, b._exponent, dims or b._stable_dims
    elif type(b) in _SCALARS and b and x.dtype in _DTYPES:  # The two zeros would be one key.
        return shortcut(operation, a, _constant(b, x.dtype))
    else:
        return None
    if not (y.is_cpu and _native.enabled):
        return None
    try:
        if planned is not x:
            if type(x) not in PLAIN_TYPES or not x.is_cpu:
                return None
            layout = x.dtype, x.shape, x.stride()
        x_address, y_address = x.data_ptr(), y.data_ptr()
        plan = _plan(operation, layout, y.dtype, y.shape, y.stride())
    except RuntimeError:  # It has no memory of its own, as under vmap.
        return None
    if plan is None or not (x_address and y_address):
        return None
    run, layout, make_mantissa, make_exponent = plan
    m, e = make_mantissa(), make_exponent()
    if run(
        x_address, 0 if x_exponent is None else x_exponent.data_ptr(),
        y_address, 0 if y_exponent is None else y_exponent.data_ptr(),
        m.data_ptr(), e.data_ptr(), threads(),
    ):  # fmt: skip
        return None  # It overflowed, and the long way raises the error.
    dtype, shape, _ = layout
    usual = dtype is _default_dtype()
    made = _make(stensor, shape) if usual else _make(stensor, shape, dtype=dtype)
    made._mantissa, made._exponent, made._planned = m, e, (m, layout)
    if dims:
        keep_layout(made, (a, b))
    return made


def operator(
    operation: int | None, name: str, reflected: bool = False
) -> Callable[[Any, Any], Any]:
    """Tensor's method of this name.

    With an `operation` it goes past the dispatcher when nothing there has a part to play.
    """
    inherited = getattr(Tensor, name)

    def the_long_way(self: Any, other: Any) -> Any:
        jax = sys.modules.get("jax")
        if jax is not None and isinstance(other, jax.Array):
            raise mixed_frameworks("torch", "jax")
        if isinstance(other, np.ndarray):  # Left to NumPy, the result would be plain floats.
            other = torch.from_numpy(other.copy())
        return inherited(self, other)

    if operation is None:
        return the_long_way

    def method(self: Any, other: Any) -> Any:
        if isinstance(other, (Tensor, float, int)) and not (
            (_requires_grad(self, other) and torch.is_grad_enabled())
            or forward_ad._current_level >= 0
            or _function_modes()
            or _traces()
            or (operation == MATMUL and _autocasts())
        ):
            made = (
                shortcut(operation, other, self) if reflected else shortcut(operation, self, other)
            )
            if made is not None:
                return made
        return the_long_way(self, other)

    return method
