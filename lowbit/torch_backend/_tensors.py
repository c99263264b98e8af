"""The array operations that shared code does on tensors."""

from __future__ import annotations

from typing import Any

import array_api_compat.torch as xp
import torch

from lowbit.backend import Backend

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class Tensors(Backend):
    """The backend without its operators, which are themselves built on this."""

    name = "torch"
    xp = xp

    def owns(self, x: object) -> bool:
        return isinstance(x, torch.Tensor)

    def bitcast(self, x: Any, dtype: Any) -> Any:
        return x.view(dtype)

    def dtype(self, name: str) -> Any:
        return getattr(torch, name, None)

    def is_concrete(self, x: Any) -> bool:
        return not is_traced() and type(x) is torch.Tensor and x.is_cpu


def is_traced() -> bool:
    """Whether a tensor may now be only a stand-in for its values."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


TENSORS = Tensors()
