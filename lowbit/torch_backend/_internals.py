"""Every private name of torch's that lowbit uses, each looked up when it is first needed.

``_internals.dispatch_mode_count()`` calls ``torch._C._len_torch_dispatch_stack``. If a torch has
dropped that, the call raises `MissingInternal`, and the features that don't make it go on working.
So other modules read these names inside functions, and never while they are imported.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Callable, TypeVar

import torch
from torch.autograd import forward_ad

from lowbit._interrupts import held

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

    Operator = torch._ops.OpOverload[..., Any]
else:
    Operator = Callable  # One overload, such as `aten.add.Tensor`. Only annotations use this name.
Args = Sequence[Any]  # Those of a call to any operator or function.
Kwargs = dict[str, Any]

COMPILED_CHILD = "_orig_mod"
"""Under this name `torch.compile` holds the module that it was given."""
OPERATORS_PACKAGE, TRANSFORMS_PACKAGE = "torch._ops", "torch._functorch."
"""How the `__module__` of an operator starts, and that of a Function which `torch.func` made."""
TO_SPARSE = "_to_sparse"
"""The name of the operator behind `Tensor.to_sparse`."""

_Function = TypeVar("_Function", bound=Callable[..., object])

_PATHS = {
    # What is under way.
    "dispatch_mode_count": "torch._C:_len_torch_dispatch_stack",
    "function_mode_at": "torch._C:_get_function_stack_at",
    "function_mode_count": "torch._C:_len_torch_function_stack",
    "function_mode_is_on": "torch._C:_is_torch_function_mode_enabled",
    "functorch_is_on": "torch._C:_are_functorch_transforms_active",
    "jit_is_tracing": "torch._C:_is_tracing",
    "profiler_is_on": "torch._C:_autograd._profiler_enabled",
    "autocast_is_on": "torch._C:_is_any_autocast_enabled",
    "key_is_excluded": "torch._C:_dispatch_tls_is_dispatch_key_excluded",
    # What a tensor is.
    "any_requires_grad": "torch._C:_any_requires_grad",
    "base_of": "torch:Tensor._base.__get__",
    "has_storage": "torch._C:_has_storage",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "write_count": "torch:Tensor._version.__get__",
    "is_functional": "torch:_is_functional_tensor",
    "is_legacy_batched": "torch._C:_functorch.is_legacy_batchedtensor",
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
    # Dispatch modes, and ways around the dispatcher.
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "dispatch_modes": "torch.utils._python_dispatch:_get_current_dispatch_mode_stack",
    "push_mode": "torch.utils._python_dispatch:_push_mode",
    "pop_mode": "torch.utils._python_dispatch:_pop_mode",
    "exclude_key": "torch._C:_SetExcludeDispatchKeyGuard",
    "meta_is_included": "torch._C:_meta_in_tls_dispatch_include",
    "include_meta": "torch._C:_set_meta_in_tls_dispatch_include",
    "no_dispatch": "torch._C:_DisableTorchDispatch",
    "no_torch_function": "torch._C:DisableTorchFunction",
    "with_torch_function": "torch._C:_EnableTorchFunction",
    "no_subclass_function": "torch._C:DisableTorchFunctionSubclass",
    # Operators.
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "check_lapack_info": "torch:ops.aten._linalg_check_errors",
    "decompositions": "torch._decomp:decomposition_table",
    "has_kernel": "torch._C:_dispatch_has_kernel",
    "has_kernel_for": "torch._C:_dispatch_has_kernel_for_dispatch_key",
    # Tensor subclasses.
    "correct_aliasing": "torch.utils._python_dispatch:return_and_correct_aliasing",
    "make_wrapper": "torch:Tensor._make_wrapper_subclass",
    "set_conj": "torch._C:_set_conj",
    "set_neg": "torch._C:_set_neg",
    # The autograd graph.
    "AccumulateGrad": "torch._C:_functions.AccumulateGrad",
    "ErrorNode": "torch._C:_functions.Error",
    "after_backward": "torch.autograd:Variable._execution_engine.queue_callback",
    "backward_frame_name": "torch.autograd.graph:_engine_run_backward.__name__",
    "backward_pass_id": "torch._C:_current_graph_task_id",
    "current_node": "torch._C:_current_autograd_node",
    "saving_hooks": "torch._C:_autograd._top_saved_tensors_default_hooks",
    "node_count": "torch.autograd:_get_sequence_nr",
    # Others.
    "tree_leaves": "torch.utils._pytree:tree_leaves",
    "tree_map": "torch.utils._pytree:tree_map",
    "has_bfloat16_units": "torch.cpu:_is_avx512_bf16_supported",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "scaled_mm": "torch:_scaled_mm",
    "grouped_mm": "torch:_grouped_mm",
    "enable_cudnn": "torch._C:_set_cudnn_enabled",
    "enable_mkldnn": "torch._C:_set_mkldnn_enabled",
    "extension_path": "torch._C:__file__",
    "GetAttrKey": "torch.utils._pytree:GetAttrKey",
    "register_pytree_node": "torch.utils._pytree:register_pytree_node",
}

# What only instances have. Each entry gives a function that reads it: `schema_of(operator)`.
_ATTRIBUTES = {
    "schema_of": "OpOverload._schema",
    "overload_of": "CustomOpDef._opoverload",
    "runner_of": "OpOverload._op",
    "keyed_runner_of": "OpOverload._op_dk",
    "function_of": "BackwardCFunction._forward_cls",
    "node_numberer_of": "Node._sequence_nr",
    "module_converter_of": "Module._apply",
    "state_saver_of": "Module._save_to_state_dict",
    "state_loader_of": "Module._load_from_state_dict",
    "parameters_of": "Module._parameters",
    "buffers_of": "Module._buffers",
    "unsaved_buffers_of": "Module._non_persistent_buffers_set",
}


class MissingInternal(RuntimeError):
    def __init__(self, path: str) -> None:
        super().__init__(
            f"this feature of lowbit needs {path.replace(':', '.')}, which torch "
            f"{torch.__version__} does not have: upgrade lowbit, or use a torch from 2.8 to 2.16"
        )


def __getattr__(name: str) -> Any:
    if name in _ATTRIBUTES:
        return globals().setdefault(name, _reader(_ATTRIBUTES[name]))
    if name not in _PATHS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        with held():  # It may import.
            return globals().setdefault(name, pkgutil.resolve_name(_PATHS[name]))
    except (AttributeError, ImportError) as error:
        raise MissingInternal(_PATHS[name]) from error


def look_up(*names: str) -> None:
    """Now, since torch.compile can't trace a first use."""
    for name in names:
        getattr(sys.modules[__name__], name)


def _reader(path: str) -> Callable[[object], Any]:
    attribute = path.rpartition(".")[2]

    def read(owner: object) -> Any:
        try:
            return getattr(owner, attribute)
        except AttributeError as error:
            raise MissingInternal(path) from error

    return read


def forward_mode_is_on() -> bool:
    try:
        return forward_ad._current_level >= 0
    except AttributeError as error:
        raise MissingInternal("torch.autograd.forward_ad:_current_level") from error


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def mark_constant(function: _Function) -> _Function:
    """As `torch.compiler.assume_constant_result`, without the seconds that its import takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_schedulers_wrapper(step: object) -> bool:
    """Whether an LR scheduler has set this as an optimizer's `step`, to see that it is called."""
    return hasattr(step, "_wrapped_by_lr_sched")


def tell_scheduler_of_steps(optimizer: torch.optim.Optimizer) -> None:
    """Replaces that wrapper, which calls the step of the class that the optimizer had then."""
    reference = weakref.ref(optimizer)

    @functools.wraps(type(optimizer).step)
    def step(*args: object, **kwargs: object) -> object:
        found: Any = reference()
        found._opt_called = True
        return type(found).step(found, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step
