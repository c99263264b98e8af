"""Sums and products of ordinary CPU operands, straight to the core.

On small arrays the way through the table of rules costs many times the work itself. The results
are the same: these call the same kernels, and give None for all that is not ordinary.

For ``s * t``, the method that `operator` made checks that autograd and tracers have no part to
play. `shortcut` takes the mantissas and exponents of both, and `_prepared` looks up by their
layouts the kernel and how to allocate its result. One call to the core then does the work.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from lowbit import _native
from lowbit._stream import row_major
from lowbit._typing import Shape
from lowbit.stable._api import mixed_frameworks
from lowbit.stable._numbers import Real, number
from lowbit.stable._ops import ADD, MATMUL, MULTIPLY
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args
from lowbit.torch_backend._kernels import threads
from lowbit.torch_backend._stable._conversions import StabilizingMode
from lowbit.torch_backend._stable._functions import is_big_int
from lowbit.torch_backend._stable._storage import Layout, Stored, from_number, keep_layout
from lowbit.torch_backend._stable_kernels import DTYPES, is_contiguous, prepared
from lowbit.torch_backend._state import PLAIN_TYPES
from lowbit.torch_backend._tensors import TENSORS

OPERATIONS = {
    torch.ops.aten.add.Tensor: (ADD, None),
    torch.ops.aten.mul.Tensor: (MULTIPLY, None),
    torch.ops.aten.mm.default: (MATMUL, (2, 2)),
    torch.ops.aten.mv.default: (MATMUL, (2, 1)),
}
"""Each with the ranks that it insists on."""

_SCALARS = (float, int)
_OPERANDS = (*PLAIN_TYPES, float)
_default_dtype = torch.get_default_dtype


@functools.lru_cache(maxsize=256)
def _prepared(
    operation: int, a_layout: Layout, b_dtype: torch.dtype, b: Shape, b_strides: Shape
) -> tuple[Callable[..., bool], Layout, Callable[[], Tensor], Callable[[], Tensor]] | None:
    """The kernel, the result's layout, and how to make its mantissas and its exponents."""
    dtype, a, a_strides = a_layout
    if dtype not in DTYPES or b_dtype is not dtype or 0 in a or 0 in b:
        return None
    sizes: Shape
    if operation == MATMUL:
        if len(a) not in (1, 2) or len(b) not in (1, 2) or a[-1] != b[0]:
            return None
        # The kernel takes stacks of matrices. Each of these is a stack of one, in which a vector
        # is one row on the left, and one column on the right.
        rows, row_stride = (a[0], a_strides[0]) if len(a) == 2 else (1, 0)
        columns, column_stride = (b[1], b_strides[1]) if len(b) == 2 else (1, 1)
        strides = (0, row_stride, a_strides[-1], 0, b_strides[0], column_stride)
        shape, sizes = (*a[:-1], *b[1:]), (1, rows, b[0], columns, *strides)
    else:
        shape = tuple(a if len(a) >= len(b) else b)
        repeats = all(tuple(own) == shape[len(shape) - len(own) :] for own in (a, b))
        if not (repeats and is_contiguous(a, a_strides) and is_contiguous(b, b_strides)):
            return None
        sizes = tuple(map(math.prod, (shape, a, b)))
    run, _, make_mantissas, make_exponents = prepared(operation, dtype, shape, sizes)
    return run, (dtype, shape, row_major(shape)), make_mantissas, make_exponents


@functools.lru_cache(maxsize=256)
def _constant(value: float, dtype: torch.dtype) -> Stored:
    with _internals.no_torch_function():
        like = Real(TENSORS, torch.empty((), dtype=dtype, device="cpu"))
        return from_number(number(value, like), dtype)


def shortcut(operation: int, a: Any, b: Any) -> Stored | None:
    stensor = Stored._concrete
    if _internals.dispatch_mode_count():
        return None
    if type(a) is stensor and not a._negated:
        x, x_exponent, dims = a._mantissa, a._exponent, a._stable_dims
        laid_out, layout = a._known_layout
    elif type(a) in PLAIN_TYPES and not a.is_neg():
        x, x_exponent, dims, laid_out = a, None, (), None
    else:
        return shortcut(operation, b, a) if type(a) in _SCALARS and type(b) is stensor else None
    if type(b) in PLAIN_TYPES and not b.is_neg():
        y, y_exponent = b, None
    elif type(b) is stensor and not b._negated and type(b._mantissa) is Tensor:
        y, y_exponent, dims = b._mantissa, b._exponent, dims or b._stable_dims
    elif type(b) in _SCALARS and b and x.dtype in DTYPES:  # The two zeros would be one key.
        return shortcut(operation, a, _constant(b, x.dtype))
    else:
        return None
    if not (y.is_cpu and _native.enabled):
        return None
    try:
        if laid_out is not x:
            if type(x) not in PLAIN_TYPES or not x.is_cpu:
                return None
            layout = x.dtype, x.shape, x.stride()
        x_address, y_address = x.data_ptr(), y.data_ptr()
        plan = _prepared(operation, layout, y.dtype, y.shape, y.stride())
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
    make = _internals.make_wrapper
    made = make(stensor, shape) if usual else make(stensor, shape, dtype=dtype)
    made._mantissa, made._exponent, made._known_layout = m, e, (m, layout)
    if dims:
        keep_layout(made, (a, b))
    return made


def is_for_plain_leaf() -> bool:
    """Whether autograd is now adding to the `grad` of a plain tensor."""
    leaf = getattr(_internals.current_node(), "variable", None)
    return leaf is not None and not isinstance(leaf, Stored)


def _transposed(x: Stored) -> Stored | None:
    m, dtype = x._mantissa, x._mantissa.dtype
    if dtype not in DTYPES or x._negated or type(m) is not Tensor or not m.is_cpu:
        return None
    if _internals.dispatch_mode_count() or torch.is_inference_mode_enabled():
        return None
    m = m.t()
    shape, strides = m.shape, m.stride()
    made = _internals.make_wrapper(
        Stored._concrete, shape, strides, m.storage_offset(), None, dtype
    )
    made._mantissa, made._exponent = m, x._exponent.t()
    made._known_layout = m, (dtype, shape, strides)
    made._stable_dims = x._stable_dims
    return made


# By identity, since an operator's hash is a Python function.
_BY_IDENTITY = {id(operator): entry for operator, entry in OPERATIONS.items()}
_TRANSPOSE = torch.ops.aten.t.default


def dispatched(operator: object, args: Args) -> Stored | None:
    """The operators that the two passes of a product are made of."""
    entry = _BY_IDENTITY.get(id(operator))
    if entry is None:
        return _transposed(args[0]) if operator is _TRANSPOSE else None
    (operation, ranks), (a, b) = entry, args
    if ranks is not None and ranks != (a.ndim, b.ndim):
        return None
    return None if operation == ADD and is_for_plain_leaf() else shortcut(operation, a, b)


def _passes(*operands: object) -> bool:
    """Whether the only mode is that of `stabilize`, and has nothing to do for these."""
    mode = _internals.function_mode_at(0)
    if _internals.function_mode_count() > 1 or not isinstance(mode, StabilizingMode):
        return False
    with _internals.no_torch_function():
        return mode.lets_pass(*operands)


def operator(operation: int | None, name: str) -> Callable[[Tensor, object], Tensor]:
    """Tensor's method of this name.

    With an `operation` it goes past all that has no part to play: `__torch_function__`, the mode of
    `stabilize`, and if no gradient is wanted the dispatcher too.
    """
    inherited, reflected = getattr(Tensor, name), name.startswith("__r")

    def the_long_way(self: Tensor, other: object) -> Tensor:
        jax = sys.modules.get("jax")
        if jax is not None and isinstance(other, jax.Array):
            raise mixed_frameworks("torch", "jax")
        if isinstance(other, np.ndarray):  # Left to NumPy, the result would be plain floats.
            other = torch.from_numpy(other.copy())
        return inherited(self, other)

    if operation is None:
        return the_long_way

    def method(self: Tensor, other: Any) -> Tensor:
        kind = type(other)
        if not (kind is type(self) or kind in _OPERANDS or (kind is int and not is_big_int(other))):
            return the_long_way(self, other)
        has_mode = _internals.function_mode_is_on()
        if has_mode and not _passes(self, other):
            return inherited(self, other)
        if not (
            has_mode
            or (_internals.any_requires_grad(self, other) and torch.is_grad_enabled())
            or _internals.forward_mode_is_on()
            or _internals.jit_is_tracing()
            or (operation == MATMUL and _internals.autocast_is_on())
        ):
            made = (
                shortcut(operation, other, self) if reflected else shortcut(operation, self, other)
            )
            if made is not None:
                return made
        if _internals.dispatch_mode_count():
            return inherited(self, other)
        with _internals.no_torch_function():
            return method(self, other) if has_mode else inherited(self, other)

    return method
