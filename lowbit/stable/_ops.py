"""The operator behind STensor's arithmetic: the five kernels of core_cpp/kernels/stable/.

An operand is float32 or float64 mantissas with int32 exponents, or plain floats without any.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Callable, NamedTuple

import numpy as np

from lowbit import _native
from lowbit._native import Host
from lowbit._op import Call, Launch, Op, Result
from lowbit._typing import Array, Shape
from lowbit.backend import Backend
from lowbit.stable import _portable
from lowbit.stable._errors import ExponentOverflow
from lowbit.stable._portable import OVERFLOW_EXPONENT, Parts

# The order of core_cpp/kernels/stable/table.h.
NORMALIZE, TO_PLAIN, ADD, MULTIPLY, MATMUL = range(5)

compiled = functools.lru_cache(maxsize=1024)(_native.core.StableKernel)


class Kernel(NamedTuple):
    operation: int
    given: tuple[bool, ...]
    """Which of a, its exponents, b and its exponents are among the arrays."""


def run(backend: Backend, operation: int, a: Parts, b: Parts = (None, None)) -> Parts:
    if a[1] is not None and a[1].dtype != backend.xp.int32:
        a = a[0], backend.xp.astype(a[1], backend.xp.int32)
    if b[0] is not None and a[0].dtype != b[0].dtype:
        raise TypeError(f"the operands must have one dtype, got {a[0].dtype} and {b[0].dtype}")
    if (found := backend._stable_kernel(operation, a, b)) is not None:
        return found
    mantissas, exponents = backend._run(KERNEL, call_of(operation, *a, *b))
    return mantissas, None if operation == TO_PLAIN else exponents


def call_of(operation: int, *four: Array | None) -> Call[Kernel]:
    given = tuple([x is not None for x in four])
    return Call(Kernel(operation, given), [x for x in four if x is not None])


def operands(call: Call[Kernel]) -> tuple[Parts, Parts]:
    arrays = iter(call.arrays)
    a, a_exponents, b, b_exponents = [next(arrays) if there else None for there in call.plan.given]
    return (a, a_exponents), (b, b_exponents)


class _Kernel(Op[Kernel]):
    """Gives mantissas and exponents. The exponents of plain floats are an empty array."""

    name = "stable"
    fuses = waits = True
    seen_by = "tracers"

    def can_trace(self, plan: Kernel) -> bool:
        return plan.operation != MATMUL

    def check(self, backend: Backend, call: Call[Kernel]) -> None:
        operation, (a, b) = call.plan.operation, operands(call)
        valid = (
            0 <= operation <= MATMUL
            and backend.dtype_name(a[0]) in ("float32", "float64")
            and (b[0] is not None) == (operation > TO_PLAIN)
            and (b[0] is not None or b[1] is None)
            and all(e is None or backend.dtype_name(e) == "int32" for _, e in (a, b))
        )
        if valid and b[0] is not None:
            valid = a[0].dtype == b[0].dtype and all(
                e is None or e.shape == m.shape for m, e in (a, b)
            )
        if valid and operation == MATMUL:
            valid = a[0].ndim == b[0].ndim == 3 and a[0].shape[::2] == b[0].shape[:2]
        if not valid:
            raise ValueError("lowbit's STensor kernel got operands that do not suit its operation")

    def results(self, backend: Backend, call: Call[Kernel]) -> list[Result]:
        first, operation = call.arrays[0], call.plan.operation
        shape = first.shape
        if operation == MATMUL:
            shape = (*shape[:2], call.arrays[-1].shape[2])
        else:
            for x in call.arrays[1:]:
                shape = shape if x.shape == shape else broadcast(shape, x.shape)
        exponents = (0,) if operation == TO_PLAIN else shape
        return [(shape, backend.dtype_name(first)), (exponents, "int32")]

    def portable(self, backend: Backend, call: Call[Kernel]) -> list[Array]:
        xp, operation, (a, b) = backend.xp, call.plan.operation, operands(call)
        if operation == TO_PLAIN:
            nothing = xp.zeros(0, dtype=xp.int32, device=backend.device(a[0]))
            return [_portable.to_plain(backend, *a), nothing]
        if operation == NORMALIZE:
            result = _portable.normalize(backend, *a)
        else:
            a, b = (_portable.normalize(backend, x[0]) if x[1] is None else x for x in (a, b))
            function = (_portable.add, _portable.multiply, _portable.matmul)[operation - ADD]
            result = function(backend, a, b)
        if call.eager and xp.any(result[1] == OVERFLOW_EXPONENT):
            raise ExponentOverflow
        return list(result)

    def fits_core(self, call: Call[Kernel]) -> bool:
        return True

    def core(self, host: Host, call: Call[Kernel], out: Sequence[Array], is_new: bool) -> None:
        operation, (a, b), shape = call.plan.operation, operands(call), out[0].shape
        if operation == MATMUL:
            a, b = _strided_alike(host, *a), _strided_alike(host, *b)
            sizes = (*a[0].shape, shape[2], *host.strides(a[0]), *host.strides(b[0]))
        else:
            a, b = _in_order(host, *a, shape), _in_order(host, *b, shape)
            sizes = (math.prod(shape), host.size(a[0]), 0 if b[0] is None else host.size(b[0]))
        addresses = [0 if x is None else host.address(x) for x in (*a, *b, *out)]
        kernel = compiled(operation, a[0].dtype.itemsize == 8, sizes)
        if kernel.run(*addresses, host.threads()) and call.eager:
            raise ExponentOverflow

    def custom_call(self, backend: Backend, call: Call[Kernel], launch: Launch) -> list[Array]:
        xp, operation, (a, b) = backend.xp, call.plan.operation, operands(call)
        results = self.results(backend, call)
        if operation != MATMUL:
            a, b = (_repeated(xp.broadcast_to, *x, results[0][0]) for x in (a, b))
        # An empty array stands for one that is not given.
        dtypes = [a[0].dtype, xp.int32] * 2
        four = [xp.zeros(0, dtype) if x is None else x for x, dtype in zip((*a, *b), dtypes)]
        return launch(results, *four, operation=np.int32(operation))


KERNEL = _Kernel()


def broadcast(a: Shape, b: Shape) -> Shape:
    """Written out, since the sizes may be symbolic."""
    pairs = zip((1,) * (len(b) - len(a)) + tuple(a), (1,) * (len(a) - len(b)) + tuple(b))
    shape = []
    for m, n in pairs:
        if m != n and m != 1 and n != 1:
            raise RuntimeError(f"the shapes {tuple(a)} and {tuple(b)} do not broadcast together")
        shape.append(n if m == 1 else m)
    return tuple(shape)


def _repeated(
    expand: Callable[[Array, Shape], Array], m: Array | None, e: Array | None, shape: Shape
) -> Parts:
    """The core repeats an operand itself only along leading axes."""
    if m is None or (m.shape == shape[len(shape) - m.ndim :] and (e is None or e.shape == m.shape)):
        return m, e
    return expand(m, shape), None if e is None else expand(e, shape)


def _in_order(host: Host, m: Array | None, e: Array | None, shape: Shape) -> Parts:
    m, e = _repeated(host.broadcast, m, e, shape)
    return None if m is None else host.contiguous(m), None if e is None else host.contiguous(e)


def _strided_alike(host: Host, m: Array, e: Array | None) -> Parts:
    if e is None or host.strides(e) == host.strides(m):
        return m, e
    return host.contiguous(m), host.contiguous(e)
