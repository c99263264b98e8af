"""Scaled quantization in torch."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from lowbit.quantization._plan import Plan, refuse_gradient
from lowbit.torch_backend import _keys
from lowbit.torch_backend._backend import check_dense
from lowbit.torch_backend._quantization import _ops, _pytree  # noqa: F401


def quantize(plan: Plan, x: torch.Tensor, key: Any) -> list[torch.Tensor]:
    _check_whole("x", x)
    return _ops.quantize(x.detach(), plan.to_text(), _stream(plan, x, key), 0)


def dequantize(plan: Plan, parts: Sequence[torch.Tensor], shape: Sequence[int]) -> torch.Tensor:
    for part in parts:
        _check_whole("each part of a QTensor", part)
        if part.requires_grad and torch.is_grad_enabled():
            refuse_gradient()
    return _ops.dequantize(parts, plan.to_text(), shape)


def fake_quantize(plan: Plan, x: torch.Tensor, key: Any) -> torch.Tensor:
    _check_whole("x", x)
    return _ops.fake_quantize(x, plan.to_text(), _stream(plan, x, key), 0)


def _stream(plan: Plan, x: torch.Tensor, key: Any) -> torch.Tensor | None:
    return _keys.stream(key, 0, x) if plan.reads_stream() else None


def _check_whole(name: str, tensor: torch.Tensor) -> None:
    check_dense(name, tensor)
    distributed = sys.modules.get("torch.distributed.tensor")
    if distributed is not None and isinstance(tensor, distributed.DTensor):
        raise TypeError(
            f"{name} must be a plain tensor, got a DTensor, whose blocks may span processes: pass "
            "its full_tensor(), or its to_local() to give each shard scales of its own"
        )
