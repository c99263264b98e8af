"""torch's side of the backend contract."""

from __future__ import annotations

from typing import Any

import torch

from lowbit._conversion import Conversion, Regrouping
from lowbit.torch_backend import _distributed, _eager, _gradients, _keys, _ops
from lowbit.torch_backend._tensors import Tensors


class TorchBackend(Tensors):
    def _convert(self, conversion: Conversion, x: Any, key: Any, offset: Any, out: Any) -> Any:
        check_dense("the input", x)
        if out is not None:
            check_dense("out", out)
            _gradients.check_out(out, conversion.has_gradient() and x.requires_grad)
        result = _eager.convert(conversion, x, key, offset, out)
        if result is not NotImplemented:
            return result
        if _distributed.is_dtensor(x) or _distributed.is_dtensor(out):
            return _distributed.convert(conversion, x, key, offset, out)
        stream = _keys.stream(key, offset, x) if conversion.reads_stream() else None
        return _ops.call(conversion, x, stream, [], out)

    def _regroup(self, regrouping: Regrouping, fields: Any) -> Any:
        check_dense("the input", fields)
        if _distributed.is_dtensor(fields):
            return _distributed.regroup(self, regrouping, fields)
        return _eager.regroup(regrouping, fields)

    def _stable(self) -> Any:
        from lowbit.torch_backend import _stable

        return _stable

    def _overflow(self) -> Any:
        from lowbit.torch_backend import _overflow

        return _overflow

    def _quantization(self) -> Any:
        from lowbit.torch_backend import _quantization

        return _quantization


def check_dense(name: str, tensor: torch.Tensor) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be a dense tensor, got a {kind} one: convert it first")


TORCH = TorchBackend()
