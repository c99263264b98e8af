"""The STensor kernels on tensors: the C++ core on a CPU, the portable path elsewhere."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from lowbit import _core, _native
from lowbit.stable._machine import MATMUL, TO_PLAIN, Machine, State
from lowbit.stable._portable import OVERFLOW_EXPONENT, Parts
from lowbit.torch_backend._kernels import threads
from lowbit.torch_backend._ops import LIBRARY
from lowbit.torch_backend._tensors import PLAIN_TYPES, TENSORS

_modes = torch._C._len_torch_dispatch_stack


class ExponentOverflow(Exception):
    """Becomes an OverflowError once it is known which operation to blame."""


def is_readable(x: Tensor) -> bool:
    return type(x) in PLAIN_TYPES and not x.is_meta and not _modes()


@functools.lru_cache(maxsize=1024)
def _broadcast(*shapes: Any) -> torch.Size:
    return torch.broadcast_tensors(*(torch.empty(n, device="meta") for n in shapes))[0].shape


def _repeated(m: Tensor, e: Tensor | None, shape: torch.Size) -> tuple[Tensor, Tensor | None]:
    """Contiguous, and short of `shape` by leading axes at most."""
    own = m.shape
    if own != shape[len(shape) - len(own) :] or (e is not None and e.shape != own):
        m, e = m.expand(shape), None if e is None else e.expand(shape)
    return m.contiguous(), None if e is None else e.contiguous()


def _strided_alike(m: Tensor, e: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return (m, e) if e is None or e.stride() == m.stride() else (m.contiguous(), e.contiguous())


_core_kernel = functools.lru_cache(maxsize=1024)(_core.StableKernel)


def _in_core(operation: int, a: Tensor, a_e: Any, b: Any, b_e: Any) -> tuple[Any, Any, bool]:
    shape: Any = a.shape
    if operation == MATMUL:
        (a, a_e), (b, b_e) = _strided_alike(a, a_e), _strided_alike(b, b_e)
        sizes = (*shape, b.shape[2], *a.stride(), *b.stride())
        shape = (*shape[:2], b.shape[2])
    else:
        other = a_e if b is None else b
        if other is not None and other.shape != shape:
            shape = _broadcast(shape, other.shape)
        a, a_e = _repeated(a, a_e, shape)
        if b is not None:
            b, b_e = _repeated(b, b_e, shape)
        sizes = (shape.numel(), a.numel(), 0 if b is None else b.numel())
    m = torch.empty_like(a) if operation != MATMUL and a.shape == shape else a.new_empty(shape)
    e = None if operation == TO_PLAIN else torch.empty_like(m, dtype=torch.int32)
    overflowed = _core_kernel(operation, a.dtype is torch.float64, sizes).run(
        a.data_ptr(),
        0 if a_e is None else a_e.data_ptr(),
        0 if b is None else b.data_ptr(),
        0 if b_e is None else b_e.data_ptr(),
        m.data_ptr(),
        0 if e is None else e.data_ptr(),
        threads(),
    )
    return m, e, overflowed


class TorchMachine(Machine):
    special = torch.special

    def native(self, operation: int, a: Parts, b: Parts | None) -> Parts | None:
        operands = (*a, None, None) if b is None else (*a, *b)
        if a[1] is not None and a[1].dtype is not torch.int32:
            operands = (a[0], a[1].to(torch.int32), *operands[2:])
        if b is not None and a[0].dtype is not b[0].dtype:
            raise TypeError(f"the operands must have one dtype, got {a[0].dtype} and {b[0].dtype}")
        on_cpu, traced = True, _modes()
        for x in operands:
            if x is not None:
                on_cpu, traced = on_cpu and x.is_cpu, traced or type(x) not in PLAIN_TYPES
        if traced:
            if operation != MATMUL and not (on_cpu and _native.enabled):
                return None  # The compiler fuses the portable path.
            m, e = _kernel(operation, *operands)
            return m, None if operation == TO_PLAIN else e
        if not on_cpu:
            return None
        if _native.enabled:
            m, e, overflowed = _in_core(operation, *operands)
        else:
            m, e = self.portable(operation, a, b)
            overflowed = e is not None and bool((e == OVERFLOW_EXPONENT).any())
        if overflowed:
            raise ExponentOverflow
        return m, e

    def widest(self, like: Any) -> Any:
        return torch.float32 if like.device.type == "mps" else torch.float64

    def complex(self, real: Any, imag: Any) -> Any:
        return torch.complex(real, imag)

    def scatter(self, base: Any, index: Any, updates: Any, largest: bool) -> Any:
        return base.scatter_reduce(0, index, updates, "amax" if largest else "sum")

    def choose(self, flag: Any, yes: Callable[[], State], no: Callable[[], State]) -> State:
        return yes() if not flag.is_meta and flag else no()


MACHINE = TorchMachine(TENSORS)


def _result_shape(operation: int, a: Tensor, a_e: Any, b: Any, b_e: Any) -> tuple[int, ...]:
    """Checks all that the core trusts, as anyone can call an operator."""
    valid = (
        0 <= operation <= MATMUL
        and a.dtype in (torch.float32, torch.float64)
        and (b is not None) == (operation > TO_PLAIN)
        and all(e is None or e.dtype is torch.int32 for e in (a_e, b_e))
    )
    if valid and b is not None:
        pairs = (a, a_e), (b, b_e)
        valid = b.dtype is a.dtype and all(e is None or e.shape == m.shape for m, e in pairs)
    if valid and operation == MATMUL:
        valid = a.ndim == b.ndim == 3 and (a.shape[0], a.shape[2]) == b.shape[:2]
    if not valid:
        raise ValueError("lowbit::_stable_kernel got operands that do not suit its operation")
    if operation == MATMUL:
        return (*a.shape[:2], b.shape[2])
    return torch.broadcast_shapes(*(x.shape for x in (a, a_e, b) if x is not None))


def _run_kernel(operation: int, a: Tensor, a_e: Any, b: Any, b_e: Any) -> Parts:
    _result_shape(operation, a, a_e, b, b_e)
    if _native.enabled and all(x is None or x.is_cpu for x in (a, a_e, b, b_e)):
        m, e, _ = _in_core(operation, a, a_e, b, b_e)
    else:
        m, e = MACHINE.portable(operation, (a, a_e), None if b is None else (b, b_e))
    return m.contiguous(), a.new_empty(0, dtype=torch.int32) if e is None else e.contiguous()


def _fake_kernel(operation: int, a: Tensor, a_e: Any, b: Any, b_e: Any) -> Parts:
    shape = _result_shape(operation, a, a_e, b, b_e)
    return a.new_empty(shape), a.new_empty(0 if operation == TO_PLAIN else shape, dtype=torch.int32)


LIBRARY.define(
    "_stable_kernel(int operation, Tensor a, Tensor? a_exponent, Tensor? b, Tensor? b_exponent) "
    "-> (Tensor, Tensor)",
    tags=(torch.Tag.pt2_compliant_tag,),
)
LIBRARY.impl("_stable_kernel", _run_kernel, "CompositeExplicitAutograd")
_kernel = torch.ops.lowbit._stable_kernel.default
torch.library.register_fake(_kernel, _fake_kernel, lib=LIBRARY)
