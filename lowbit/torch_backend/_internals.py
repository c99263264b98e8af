"""Every private name of torch's that lowbit uses, each looked up when it is first needed.

``_internals.dispatch_mode_count()`` calls ``torch._C._len_torch_dispatch_stack``. If a torch has
dropped that, the call raises `MissingInternal`, and the features that don't make it go on working.
So other modules read these names inside functions, and never while they are imported.
"""

from __future__ import annotations

import pkgutil
from typing import Any, Callable, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., object])

_PATHS = {
    # What is under way.
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "function_mode_is_on": "torch._C:_is_torch_function_mode_enabled",
    "functorch_is_on": "torch._C:_are_functorch_transforms_active",
    "jit_is_tracing": "torch._C:_is_tracing",
    "profiler_is_on": "torch._C:_autograd._profiler_enabled",
    # What a tensor is.
    "is_functional": "torch:_is_functional_tensor",
    "is_functorch_wrapped": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "local_shape_and_corner": "torch.distributed.tensor._utils:compute_local_shape_and_global_offset",  # noqa: E501
    # An operator's own autograd kernel.
    "after_autograd_keys": "torch._C:_after_autograd_keyset",
    "after_write_count_keys": "torch._C:_after_ADInplaceOrView_keyset",
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "below_write_count": "torch._C:_AutoDispatchBelowADInplaceOrView",
    "set_forward_grad_enabled": "torch.autograd.forward_ad:_set_fwd_grad_enabled",
    "single_level_functions": "torch._functorch.utils:enable_single_level_autograd_function",
    "SingleLevelFunction": "torch.autograd.function:_SingleLevelFunction",
    # Others.
    "add_to_each": "torch:_foreach_add_",
    "extension_path": "torch._C:__file__",
    "GetAttrKey": "torch.utils._pytree:GetAttrKey",
    "register_pytree_node": "torch.utils._pytree:register_pytree_node",
}


class MissingInternal(RuntimeError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"this feature of lowbit needs {path.replace(':', '.')}, which torch "
            f"{torch.__version__} does not have: upgrade lowbit, or use a torch from 2.8 to 2.14"
        )


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        found = globals()[name] = pkgutil.resolve_name(_PATHS[name])
    except (AttributeError, ImportError) as error:
        raise MissingInternal(_PATHS[name]) from error
    return found


def forward_mode_is_on() -> bool:
    try:
        return torch.autograd.forward_ad._current_level >= 0
    except AttributeError as error:
        raise MissingInternal("torch.autograd.forward_ad:_current_level") from error


def mark_constant(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, without the seconds that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
