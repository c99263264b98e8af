"""A short cut past the dispatcher, for plain eager calls: it costs more than a small array does."""

from __future__ import annotations

import functools
from typing import Any

import torch

from lowbit import _core, _native
from lowbit._arguments import as_uint64
from lowbit._conversion import Conversion, Regrouping
from lowbit.torch_backend import _gradients, _kernels, _keys
from lowbit.torch_backend._tensors import PLAIN_TYPES, is_traced


def is_unobserved() -> bool:
    """Whether nothing traces, transforms or records the operators that are called now."""
    return not (
        is_traced()
        or torch._C._is_torch_function_mode_enabled()
        or _gradients.is_transformed()
        or torch._C._autograd._profiler_enabled()
    )


def is_plain(x: torch.Tensor) -> bool:
    """Whether the dense tensor `x` is just its elements, one after another in the CPU's memory."""
    return (
        type(x) in PLAIN_TYPES
        and x.is_cpu
        and x.is_contiguous()
        and not x.is_neg()
        and not torch._is_functional_tensor(x)
    )


def convert(conversion: Conversion, x: Any, key: Any, offset: Any, out: Any) -> Any:
    """The result, or NotImplemented, with nothing done, where the call needs the operators."""
    if not (is_unobserved() and _native.enabled and is_plain(x)):
        return NotImplemented
    if x.requires_grad and conversion.has_gradient() and torch.is_grad_enabled():
        return NotImplemented
    if out is not None and not (is_plain(out) and not out.is_inference()):
        return NotImplemented
    stochastic = conversion.reads_stream()
    if stochastic and not (type(offset) is int and (key is None or type(key) is int)):
        return NotImplemented
    _kernels.check_storage("the input", x)
    compiled, dtype = _prepared(conversion)
    if out is None:
        result = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
    else:
        _kernels.check_storage("out", out)
        result = out
    if stochastic:
        offset = as_uint64("offset", offset)
        key = int(_keys.draw(None, x)) % 2**64 if key is None else as_uint64("key", key)
    else:
        key = offset = 0
    compiled.run_contiguous(
        x.numel(), x.data_ptr(), result.data_ptr(), out is None, key, offset, _kernels.threads()
    )
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


def regroup(regrouping: Regrouping, fields: torch.Tensor) -> Any:
    if not (is_unobserved() and _native.enabled and is_plain(fields)):
        return NotImplemented
    _kernels.check_storage("the input", fields)
    result = fields.new_empty((*fields.shape[:-1], regrouping.length))
    addresses = fields.data_ptr(), result.data_ptr()
    _native.regroup(regrouping, fields.shape, *addresses, _kernels.threads())
    return result


@functools.lru_cache(maxsize=1024)
def _prepared(conversion: Conversion) -> tuple[_core.Conversion, torch.dtype]:
    return _kernels.parsed(conversion.to_text())[1::2]
