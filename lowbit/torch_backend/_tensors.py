"""torch's side of the backend contract, as far as STensor and the watcher are built on it."""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Callable, TypeVar

import array_api_compat.torch as xp
import torch
from torch import Tensor

from lowbit import _native
from lowbit._arguments import signed
from lowbit._op import Call
from lowbit._operators import OPERATORS
from lowbit._stream import Stream
from lowbit._typing import Key, Offset
from lowbit.backend import Backend
from lowbit.overflow import _stats
from lowbit.overflow._warnings import WARN, Wording
from lowbit.quantization import _warnings
from lowbit.torch_backend import (
    _distributed,
    _fp8,
    _gradients,
    _internals,
    _kernels,
    _keys,
    _register,
    _stable_kernels,
    _state,
)

_T = TypeVar("_T")


class Tensors(Backend):
    name = "torch"
    xp = xp
    _special = torch.special
    _run = _register.run
    _memory = _kernels.HOST
    _stable_kernel = staticmethod(_stable_kernels.at_once)

    def _stream(self, key: Key, offset: Offset, x: Tensor) -> Stream:
        return (_distributed if _state.is_dtensor(x) else _keys).stream(key, offset, x)

    def _has_fp8_units(self, x: Tensor) -> bool:
        return _fp8.serves(x)

    def _product_dtype(self, x: Tensor) -> torch.dtype:
        is_narrowed = x.dtype != torch.float64 and _state.is_autocast(x)
        return torch.get_autocast_dtype(x.device.type) if is_narrowed else x.dtype

    def _subkey(self, key: Key, mark: int, x: Tensor) -> Key:
        first = _keys.stream(key, 0, x).origin[0]
        return first ^ (signed(mark, 64) if isinstance(first, Tensor) else mark)

    def owns(self, x: object) -> bool:
        return isinstance(x, Tensor)

    def bitcast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.view(dtype)

    def dtype(self, name: str) -> torch.dtype | None:
        return getattr(torch, name, None)

    def dtype_name(self, x: Tensor) -> str:
        return _kernels.DTYPE_NAMES[x.dtype]

    def is_concrete(self, x: Tensor) -> bool:
        return not _state.is_traced() and type(x) is Tensor and x.is_cpu

    def key(self, key: Key) -> int:
        return int(_keys.stream(key, 0, torch.empty(0, device="cpu")).origin[0]) % 2**64

    def straight_through(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        return _gradients.StraightThrough.apply(function, x)

    def _host(self, x: Tensor) -> _native.Host | None:
        if _state.is_traced() or not (_native.enabled and _state.is_plain(x) and x.is_cpu):
            return None
        if not x.data_ptr():  # It is empty, or stands for zeros.
            return None
        _kernels.check_storage("the input", x)
        return _kernels.HOST

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.nn.functional.linear(x, weight, bias)

    def _multiplies_bfloat16(self, x: Tensor) -> bool:
        if not x.is_cpu:
            return x.is_cuda
        in_use = torch.backends.mkldnn.enabled and _native.in_use() == "avx512"
        with contextlib.suppress(_internals.MissingInternal):
            return bool(in_use and _internals.has_bfloat16_units())
        return False

    def _is_on_cpu(self, x: Tensor) -> bool:
        return x.is_cpu

    def _stored_values(self, x: Tensor) -> tuple[Tensor, int]:
        x = x.detach()
        if x.is_nested:
            return torch.cat([part.flatten() for part in x.unbind()]), 0
        if torch.compiler.is_compiling() or x.layout == torch.strided:
            return x.full_tensor() if _state.is_dtensor(x) else x, 0
        values = (x.coalesce() if x.layout == torch.sparse_coo else x).values()
        return values, x.numel() - values.numel()

    def _known_integers(self, x: Tensor) -> list[int] | None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not Tensor:
            return None
        return None if _internals.is_functorch_wrapped(x) else x.tolist()

    def _warn_when_run(self, counts: list[Tensor], ctx: str, labels: list[str]) -> Tensor:
        total = counts[0]
        for each in counts[1:]:
            total = total + each.to(total.device)
        return self._run(WARN, Call(Wording(ctx, tuple(labels)), [total]))[0]

    def _widest(self, like: Tensor) -> torch.dtype:
        return torch.float32 if like.device.type == "mps" else torch.float64

    def _complex(self, real: Tensor, imag: Tensor) -> Tensor:
        return torch.complex(real, imag)

    def _scatter(self, base: Tensor, index: Tensor, updates: Tensor, largest: bool) -> Tensor:
        return base.scatter_reduce(0, index, updates, "amax" if largest else "sum")

    def _lu(self, a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        factors, pivots, _ = torch.linalg.lu_factor_ex(a)
        swaps = torch.lu_unpack(factors.real, pivots, unpack_data=False)[0]
        rows = torch.arange(a.shape[-2], dtype=swaps.dtype, device=a.device)
        return factors, pivots - 1, (swaps * rows[:, None]).sum(-2)

    def _solve_triangular(self, a: Tensor, b: Tensor, lower: bool, unit: bool) -> Tensor:
        return torch.linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit)

    def _on_parts(self) -> AbstractContextManager[object]:
        return _internals.no_torch_function()

    def _can_choose(self, x: Tensor) -> bool:
        return _state.is_readable(x)

    def _choose(self, flag: Tensor, yes: Callable[[], _T], no: Callable[[], _T]) -> _T:
        return yes() if not flag.is_meta and flag else no()


TENSORS = Tensors()
for _op in OPERATORS:
    _register.register(TENSORS, _op)
# A compiled program must warn even where it drops the result.
torch.fx.node.has_side_effect(torch.ops.lowbit._warn.default)
_internals.mark_constant(_stats.question)
_internals.mark_constant(_warnings.warn)
