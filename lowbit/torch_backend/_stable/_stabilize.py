"""`stabilize` for torch code: a mode that makes an STensor of every float that it sees.

Under it, ``x * torch.ones(3)`` gets an STensor copy of `x`, and the ones become an STensor as they
are made. But ``table[0] = y`` must write to `table` itself, and so must ``table.view(-1).zero_()``.
Most of this file says which arguments are spared for that reason.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.overrides import TorchFunctionMode

from lowbit.stable._options import Options
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs
from lowbit.torch_backend._stable._conversions import lifted
from lowbit.torch_backend._stable._storage import Value, is_float

# A plain tensor from outside the function may be written to, directly or through a view, and its
# attributes may be asked for. These calls must get the tensor itself, and not a copy.
_NEED_THE_ORIGINAL = (
    "__get__ __set__ __delete__ __getitem__ __len__ __iter__ __hash__ __repr__ __format__ "
    "__deepcopy__ __reduce_ex__ backward grad register_hook retain_grad size dim numel stride "
    "is_contiguous is_complex is_floating_point element_size storage_offset data_ptr numpy item "
    "tolist untyped_storage view view_as reshape flatten unflatten squeeze unsqueeze select narrow "
    "diagonal transpose t permute movedim swapaxes unbind split chunk detach _stensor "
    "ravel reshape_as expand expand_as broadcast_to unfold as_strided moveaxis swapdims adjoint "
    "tensor_split hsplit vsplit dsplit real imag view_as_real view_as_complex share_memory_"
)
_WRITE_THE_FIRST = "__setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__"
_SPARED = {
    **dict.fromkeys(_NEED_THE_ORIGINAL.split(), "all"),
    **dict.fromkeys(_WRITE_THE_FIRST.split(), "first"),
    **dict.fromkeys(["batch_norm", "instance_norm"], "rest"),
    **dict.fromkeys(["tensor", "as_tensor", "asarray", "full", "scalar_tensor"], "literals"),
}


@_internals.mark_constant
def _spared(func: object) -> str:
    """Which of its arguments a function must get as they are."""
    name = getattr(func, "__name__", "")
    return _SPARED.get(name, "first" if name.endswith("_") and not name.endswith("__") else "none")


def _all_lifted(nest: Value) -> Value:
    return _internals.tree_map(lifted, nest)


def _are_floats(args: Args, kwargs: Kwargs) -> bool:
    """Whether a tensor is to be made of Python floats, whose range must then be kept."""
    leaves, dtype = _internals.tree_leaves(args), kwargs.get("dtype")
    return (
        (dtype is None or dtype in (torch.float16, torch.bfloat16, torch.float32))
        and all(type(x) in (int, float) for x in leaves)
        and any(type(x) is float and x != 0 and not 1e-4 < abs(x) < 1e4 for x in leaves)
    )


class _Lifting(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        spared, kwargs = _spared(func), kwargs or {}
        if spared == "all":
            return func(*args, **kwargs)
        if spared == "first" or kwargs.get("inplace"):
            return func(*args[:1], *_all_lifted(args[1:]), **kwargs)
        if spared == "rest":
            return func(*_all_lifted(args[:1]), *args[1:], **kwargs)
        if kwargs.get("max_norm") is not None:  # An embedding, which writes to its weight.
            return lifted(func(*args, **kwargs))
        if kwargs.get("out") is not None:
            return func(*_all_lifted(args), **kwargs)
        if spared == "literals" and _are_floats(args, kwargs):
            dtype = kwargs.get("dtype") or torch.get_default_dtype()
            result = lifted(func(*args, **{**kwargs, "dtype": torch.float64})).to(dtype)
        else:
            operands = _all_lifted(args)
            result = func(*operands, **_all_lifted(kwargs))
            unchanged = is_float(result) and args and is_float(args[0]) and result is operands[0]
            if unchanged and not kwargs.get("requires_grad"):
                return args[0]  # As from contiguous() or to(): a write must reach the original.
        if kwargs.get("requires_grad"):
            return lifted(result.detach()).requires_grad_()
        return _all_lifted(result)


def _versioned_copy(x: Value) -> Value:
    """As `lifted`, but it counts its writes even in inference mode."""
    if not torch.is_inference_mode_enabled():
        return lifted(x)
    with torch.inference_mode(False), torch.no_grad():
        return lifted(x)


def _write_back(original: torch.Tensor, written: torch.Tensor) -> None:
    is_variable = original.is_leaf and original.requires_grad
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_variable):
            original.copy_(written)
    except OverflowError:
        raise OverflowError(
            "the stabilized function writes to a plain tensor among its arguments, and some values "
            f"do not fit its {original.dtype}: pass an STensor there"
        ) from None


def call(fn: Callable[..., Value], options: Options, /, *args: object, **kwargs: object) -> Value:
    if torch.compiler.is_compiling():  # It cannot tell which arguments were written to.
        args, kwargs = _all_lifted((args, kwargs))
        with _Lifting():
            result = fn(*args, **kwargs)
        return _all_lifted(result)
    copies = {}
    for x in _internals.tree_leaves((args, kwargs)):
        if id(x) not in copies and (copy := _versioned_copy(x)) is not x:
            copies[id(x)] = x, copy, _internals.write_count(copy)

    def given(nest: object) -> object:
        """A container without plain floats is passed as it is, so `fn` may change it."""
        if not any(id(x) in copies for x in _internals.tree_leaves(nest)):
            return nest
        return _internals.tree_map(lambda x: copies[id(x)][1] if id(x) in copies else x, nest)

    with _Lifting():
        result = fn(*map(given, args), **{name: given(x) for name, x in kwargs.items()})
    for original, copy, version in copies.values():
        if _internals.write_count(copy) != version and copy.shape == original.shape:
            _write_back(original, copy)
    return _all_lifted(result)
