"""STensor's kernels on ordinary CPU tensors, with nothing between the rule and the core.

One rule calls several kernels, and on a small array the general way to run an `Op` costs more than
all of them. So what follows from the operands' shapes is worked out once, by `prepared`, and a call
then only allocates and runs. Whatever is not ordinary gets None, and takes the general way.
"""

from __future__ import annotations

import functools
import math
from typing import Callable, NamedTuple, Optional

import torch
from torch import Tensor, empty_like

from lowbit import _native
from lowbit._stream import row_major
from lowbit._typing import Shape
from lowbit.stable._errors import ExponentOverflow
from lowbit.stable._ops import MATMUL, TO_PLAIN, broadcast, compiled
from lowbit.stable._portable import Parts
from lowbit.torch_backend import _internals
from lowbit.torch_backend._kernels import check_storage, threads
from lowbit.torch_backend._state import PLAIN_TYPES

DTYPES = (torch.float32, torch.float64)
_SMALL = 2**12  # Up to here a result is made like a kept tensor, which is quicker than by shape.


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, row_major(shape)))


class Prepared(NamedTuple):
    run: Callable[..., bool]
    shape: Shape
    make_mantissas: Callable[[], Tensor]
    make_exponents: Callable[[], Tensor]


def prepared(operation: int, dtype: torch.dtype, shape: Shape, sizes: Shape) -> Prepared:
    def maker(kind: torch.dtype) -> Callable[[], Tensor]:
        make = functools.partial(torch.empty, shape, dtype=kind, device="cpu")
        if math.prod(shape) > _SMALL:
            return make
        with _internals.no_torch_function():
            return functools.partial(empty_like, make())

    kernel = compiled(operation, dtype is torch.float64, sizes)
    return Prepared(kernel.run, shape, maker(dtype), maker(torch.int32))


@functools.lru_cache(maxsize=256)
def _elementwise(
    operation: int, dtype: torch.dtype, a: Shape, b: Shape
) -> tuple[Prepared, bool, bool]:
    """And whether each side must be expanded: the core repeats one only along leading axes."""
    shape = broadcast(a, b)
    expands = [own != shape[len(shape) - len(own) :] for own in (a, b)]
    sizes = [math.prod(shape if expand else own) for own, expand in zip((a, b), expands)]
    return prepared(operation, dtype, shape, (math.prod(shape), *sizes)), expands[0], expands[1]


@functools.lru_cache(maxsize=256)
def _product(dtype: torch.dtype, a: Shape, b: Shape, strides: Shape) -> Prepared:
    return prepared(MATMUL, dtype, (*a[:2], b[2]), (*a, b[2], *strides))


def at_once(operation: int, first: Parts, second: Parts, /) -> Parts | None:
    (a, a_e), (b, b_e) = first, second
    if _internals.dispatch_mode_count() or not _native.enabled:
        return None
    for x in (a, a_e, b, b_e):
        if x is not None and not (type(x) in PLAIN_TYPES and x.is_cpu):
            return None
    try:
        if not a.data_ptr() or not (b is None or b.data_ptr()):
            return None
    except RuntimeError:  # It has no memory of its own, as under vmap.
        return None
    if a_e is None:  # Plain floats may be the caller's own.
        check_storage("the input", a)
    if b_e is None and b is not None:
        check_storage("the input", b)

    if operation == MATMUL:
        strides = a.stride() + b.stride()
        if (a_e is not None and a_e.stride() != strides[:3]) or (
            b_e is not None and b_e.stride() != strides[3:]
        ):
            return None
        plan = _product(a.dtype, a.shape, b.shape, strides)
    else:
        shape = a.shape
        other = b.shape if b is not None else shape if a_e is None else a_e.shape
        plan, expand_a, expand_b = _elementwise(operation, a.dtype, shape, other)
        if expand_a or (b is None and other != shape):
            if b is None:  # The exponents may be fewer than the floats, or more.
                plan = _elementwise(operation, a.dtype, plan.shape, plan.shape)[0]
            a, a_e = a.expand(plan.shape), a_e if a_e is None else a_e.expand(plan.shape)
        a, a_e = a.contiguous(), a_e if a_e is None else a_e.contiguous()
        if b is not None:
            if expand_b:
                b, b_e = b.expand(plan.shape), b_e if b_e is None else b_e.expand(plan.shape)
            b, b_e = b.contiguous(), b_e if b_e is None else b_e.contiguous()

    m, e = plan.make_mantissas(), None if operation == TO_PLAIN else plan.make_exponents()
    if plan.run(
        a.data_ptr(), 0 if a_e is None else a_e.data_ptr(),
        0 if b is None else b.data_ptr(), 0 if b_e is None else b_e.data_ptr(),
        m.data_ptr(), 0 if e is None else e.data_ptr(), threads(),
    ):  # fmt: skip
        raise ExponentOverflow
    return m, e


Layout = Optional[tuple[torch.dtype, Shape, Shape]]


@functools.lru_cache(maxsize=256)
def _for_layouts(operation: int, *layouts: Layout) -> Prepared | None:
    """For operands that suit the operation, and that the core can read as they lie."""
    a, a_e, b, b_e = layouts
    if a is None or a[0] not in DTYPES or not 0 <= operation <= MATMUL:
        return None
    if (b is not None) != (operation > TO_PLAIN) or (b is not None and b[0] is not a[0]):
        return None
    for floats, exponents in ((a, a_e), (b, b_e)):
        if exponents is not None and (floats is None or exponents != (torch.int32, *floats[1:])):
            return None
    b = b or a
    if operation == MATMUL:
        suits = len(a[1]) == len(b[1]) == 3 and a[1][::2] == b[1][:2]
        return _product(a[0], a[1], b[1], a[2] + b[2]) if suits else None
    plan, *expands = _elementwise(operation, a[0], a[1], b[1])
    return plan if not any(expands) and all(is_contiguous(*x[1:]) for x in (a, b)) else None


def for_compiled_code(operation: int, *four: Tensor | None) -> tuple[Tensor, Tensor] | None:
    """The operator's own kernel. Its arguments are unchecked, and an overflow is no error."""
    layouts: list[Layout] = []
    addresses = []
    for x in four:
        if x is None:
            layouts.append(None)
            addresses.append(0)
        elif x.is_cpu and (address := x.data_ptr()):
            layouts.append((x.dtype, x.shape, x.stride()))
            addresses.append(address)
        else:
            return None
    plan = _for_layouts(operation, *layouts) if _native.enabled else None
    if plan is None:
        return None
    m = plan.make_mantissas()
    e = m.new_empty(0, dtype=torch.int32) if operation == TO_PLAIN else plan.make_exponents()
    plan.run(*addresses, m.data_ptr(), e.data_ptr(), threads())
    return m, e
