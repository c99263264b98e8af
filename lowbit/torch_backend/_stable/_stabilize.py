"""`stabilize` for torch code: a mode that makes an STensor of every float that it sees.

Under it, ``x * torch.ones(3)`` gets an STensor copy of `x`, and the ones become an STensor as they
are made. But ``table[0] = y`` must write to `table` itself, and so must ``table.view(-1).zero_()``.
So each function has a role, which says how it is given its arguments.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor

from lowbit.stable import _options
from lowbit.stable._errors import refused
from lowbit.stable._options import Options
from lowbit.torch_backend import _internals, _state
from lowbit.torch_backend._internals import Args, Kwargs
from lowbit.torch_backend._stable import _making, _sparse
from lowbit.torch_backend._stable._conversions import StabilizingMode, lifted
from lowbit.torch_backend._stable._later import Later
from lowbit.torch_backend._stable._plain import DRAWS, unruled
from lowbit.torch_backend._stable._storage import PRECISION, Stored, Value, float_tensors, is_float

Function = Callable[..., Any]

_NO_MANTISSAS = 'torch.compile takes .data for the values, so it cannot trace data="mantissa"'

# A plain tensor from outside the function may be written to, directly or through a view, and its
# attributes may be asked for. These calls must get the tensor itself, and not a copy.
_NEED_THE_ORIGINAL = (
    "__get__ __delete__ __getitem__ __len__ __iter__ __hash__ __repr__ __format__ "
    "__deepcopy__ __reduce_ex__ backward grad register_hook retain_grad size dim numel stride "
    "is_contiguous is_complex is_floating_point element_size storage_offset data_ptr numpy item "
    "tolist untyped_storage view view_as reshape flatten unflatten squeeze unsqueeze select narrow "
    "diagonal transpose t permute movedim swapaxes unbind split chunk detach _stensor "
    "ravel reshape_as expand expand_as broadcast_to unfold as_strided moveaxis swapdims adjoint "
    "tensor_split hsplit vsplit dsplit real imag view_as_real view_as_complex share_memory_"
)
# These write to their first argument. The first kind computes nothing from it.
_CHANGE_THE_FIRST = (
    "requires_grad_ detach_ resize_ resize_as_ set_ t_ transpose_ swapaxes_ swapdims_ squeeze_ "
    f"unsqueeze_ as_strided_ rename_ zero_ _foreach_zero_ apply_ map_ map2_ copy_ {' '.join(DRAWS)}"
)
_UPDATE_THE_FIRST = "__iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ipow__ __imod__"
_ROLES = {
    **dict.fromkeys(_NEED_THE_ORIGINAL.split(), "original"),
    **dict.fromkeys(_CHANGE_THE_FIRST.split(), "change"),
    **dict.fromkeys(_UPDATE_THE_FIRST.split(), "update"),
    **dict.fromkeys(["batch_norm", "instance_norm"], "statistics"),
    **dict.fromkeys([*_making.LITERALS.split(), *_making.SPARSE, "logspace", "new"], "literals"),
    "__setitem__": "assign",
    "__set__": "attribute",
}


@_internals.mark_constant
def _role(func: object) -> str:
    name = getattr(func, "__name__", "")
    if getattr(func, "__module__", None) == "torch.nn.init":
        return "initialise"
    return _ROLES.get(name, "update" if name.endswith("_") and not name.endswith("__") else "pure")


@_internals.mark_constant
def _is_sparse_factory(func: object) -> bool:
    return getattr(func, "__name__", "") in _making.SPARSE


def _all_lifted(nest: Any) -> Any:
    if isinstance(nest, Tensor):
        return lifted(nest)
    if type(nest) in (list, tuple):  # These two are most, and quicker by hand.
        return type(nest)([_all_lifted(x) for x in nest])
    plain = nest is None or type(nest) in (int, float, bool, str)
    return nest if plain else _internals.tree_map(lifted, nest)


def _updated(func: Function, args: Args, kwargs: Kwargs) -> object:
    """A plain target is updated as an STensor, and then takes the values if they fit."""
    copies = _all_lifted(args[:1])
    pairs = zip(_internals.tree_leaves(args[:1]), _internals.tree_leaves(copies))
    changed = [(x, copy) for x, copy in pairs if copy is not x]
    result = func(*copies, *_all_lifted(args[1:]), **kwargs)
    for x, copy in changed:
        x.copy_(copy)
    return args[0] if changed and result is copies[0] else result


def _initialised(func: Function, tensor: Tensor, **options: Any) -> object:
    """For `nn.init`, which passes everything by name and may write to a leaf."""
    if not _making.may_not_fit(tensor, list(options.values())):
        return func(tensor, **options)
    with torch.no_grad():
        return _updated(func, (tensor,), options)


def _set_attribute(func: Any, x: Tensor, value: object) -> object:
    if func.__self__.__name__ == "data" and isinstance(value, Stored) and not isinstance(x, Stored):
        value = torch.empty(value.shape, dtype=value.dtype, device=value.device).copy_(value)
    return func(x, value)


def _made(func: Function, args: Args, kwargs: Kwargs) -> Tensor | None:
    """From Python's numbers, if they call for an STensor."""
    if func is Tensor.new:  # It also takes sizes, and tensors.
        is_list = len(args) == 2 and type(args[1]) is list
        return _making.from_literals(Tensor.new_tensor, args, kwargs) if is_list else None
    if _is_sparse_factory(func):
        return _making.with_exact_values(func, args, kwargs)
    if func is not torch.logspace:
        return _making.from_literals(func, args, kwargs)
    dtype = func(*args, **kwargs).dtype
    return _making.logspace(*args, **{**kwargs, "dtype": dtype}) if dtype in PRECISION else None


def _computed(func: Function, args: Args, kwargs: Kwargs, role: str) -> Any:
    """Of a function that writes to nothing."""
    result = _made(func, args, kwargs) if role == "literals" else None
    if result is None:
        operands = _all_lifted(args)
        result = func(*operands, **kwargs and _all_lifted(kwargs))
        unchanged = args and result is operands[0] and is_float(result)
        if unchanged and not kwargs.get("requires_grad"):
            return args[0]  # As from contiguous() or to(): a write must reach the original.
    if is_float(result) and not isinstance(result, Stored) and result.layout is torch.strided:
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if tensors and not float_tensors((*args, *kwargs.values())) and _making.computes(func):
            result = _making.from_integers(func, args, kwargs, result)
    if kwargs.get("requires_grad"):
        return lifted(result.detach()).requires_grad_()
    return _all_lifted(result)


def _lifted_call(func: Function, args: Args, kwargs: Kwargs) -> object:
    role = _role(func)
    if role == "original":
        return func(*args, **kwargs)
    if role == "attribute":
        return _set_attribute(func, *args)
    if role == "initialise":
        return _initialised(func, *args, **kwargs)
    if role in ("change", "update") and not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {k: x for k, x in kwargs.items() if k != "input"}
    if role == "change" and args and _making.may_not_fit(args[0], (*args, *kwargs.values())):
        role = "update"
    if role == "assign" and is_float(args[0]) and isinstance(args[2], (float, complex)):
        args = (*args[:2], lifted(args[0].new_ones(())) * args[2])
    if role in ("change", "assign"):
        return func(*args[:1], *_all_lifted(args[1:]), **kwargs and _all_lifted(kwargs))
    if role == "update" or kwargs.get("inplace"):
        return _updated(func, args, kwargs)
    if role == "statistics":
        return func(*_all_lifted(args[:1]), *args[1:], **kwargs)
    if kwargs.get("max_norm") is not None:  # An embedding, which writes to its weight.
        return lifted(func(*args, **kwargs))
    out = kwargs.get("out")
    if out is None:
        return _computed(func, args, kwargs, role)
    if is_float(out) and not float_tensors(args):
        dtype = {"dtype": kwargs.get("dtype") or out.dtype} if role == "literals" else {}
        found = _computed(func, args, {**kwargs, **dtype, "out": None}, role)
        return out.resize_(found.shape).copy_(found)
    return func(*_all_lifted(args), **kwargs)


@_internals.mark_constant
def _refuse_unruled(refuse: bool) -> bool:
    """torch.compile calls this as it traces, just as it tries each operator out."""
    name, unruled.name = unruled.name, ""
    if refuse and name:
        raise refused(name)
    return True


class _Lifting(StabilizingMode):
    def __init__(self, options: Options, later: Later | None) -> None:
        super().__init__()
        self.options, self.later = options, later

    def lets_pass(self, *operands: object) -> bool:
        if self.later is None or self.later.hooks() is not None:
            return False
        self.later.follow(operands)
        return True

    def __torch_function__(
        self, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            _refuse_unruled(False)
            result = _lifted_call(func, args, kwargs)
            _refuse_unruled(self.options.strict)
            return result
        if self.later is None:  # torch.compile made the mode, and has left this call to Python.
            self.later = Later(functools.partial(_enter_again, self.options))
        if _options.current() is None:
            with _options.applied(self.options):
                return self.__torch_function__(func, types, args, kwargs)
        if func is Tensor.register_hook and isinstance(args[0], Stored):
            args = args[0], functools.partial(self.later.enter, args[1])
        hooks = self.later.hooks()
        with _internals.no_subclass_function():
            self.later.follow((*args, *kwargs.values()) if kwargs else args)
            is_sparse = any(map(_sparse.is_sparse, args)) and _role(func) in ("pure", "update")
        run = functools.partial(_lifted_call, func)
        if is_sparse:
            run = functools.partial(_sparse.checked, run, getattr(func, "__name__", ""))
        if hooks is None:
            return run(args, kwargs)
        with hooks:
            return run(args, kwargs)


def _enter(options: Options, fn: Callable[..., Value], /, *args: object, **kwargs: object) -> Value:
    later = Later(functools.partial(_enter_again, options))
    with _options.applied(options), _Lifting(options, later):
        result = fn(*args, **kwargs)
    with _internals.no_torch_function():
        later.follow(_internals.tree_leaves(result))
    return result


def _enter_again(options: Options, fn: Function, /, *args: object) -> object:
    """A backward pass that an STensor starts has subclasses switched off."""
    with _internals.with_torch_function():
        return _enter(options, fn, *args)


def _versioned_copy(x: Value) -> Value:
    """As `lifted`, but it counts its writes even in inference mode."""
    if not torch.is_inference_mode_enabled():
        return lifted(x)
    with torch.inference_mode(False), torch.no_grad():
        return lifted(x)


def _write_back(original: Tensor, written: Tensor, counted: bool) -> None:
    is_variable = original.is_leaf and original.requires_grad
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled() and counted and not is_variable):
            (original if counted else original.data).copy_(written)
    except OverflowError:
        raise OverflowError(
            "the stabilized function writes to a plain tensor among its arguments, and some values "
            f"do not fit its {original.dtype}: pass an STensor there"
        ) from None


def _differs(original: Tensor | None, copy: Tensor) -> bool:
    """A write to `data` counts no version, and so is found by its effect."""
    if original is None or not _state.is_readable(original) or _state.is_transformed():
        return False
    with torch.no_grad():
        return bool(((original != copy) & ~(original.isnan() & copy.isnan())).any())


def call(fn: Callable[..., Value], options: Options, /, *args: object, **kwargs: object) -> Value:
    if torch.compiler.is_dynamo_compiling() and options.data == "mantissa":
        return torch.compiler.disable(call, reason=_NO_MANTISSAS)(fn, options, *args, **kwargs)
    if torch.compiler.is_compiling():  # It cannot tell which arguments were written to.
        args, kwargs = _all_lifted((args, kwargs))
        with _Lifting(options, None):
            result = fn(*args, **kwargs)
        return _all_lifted(result)
    copies = {}
    for x in _internals.tree_leaves((args, kwargs)):
        if id(x) not in copies and (copy := _versioned_copy(x)) is not x:
            before = x.detach().clone() if options.data == "value" else None
            copies[id(x)] = x, copy, _internals.write_count(copy), before

    def given(nest: object) -> object:
        """A container without plain floats is passed as it is, so `fn` may change it."""
        if not any(id(x) in copies for x in _internals.tree_leaves(nest)):
            return nest
        return _internals.tree_map(lambda x: copies[id(x)][1] if id(x) in copies else x, nest)

    result = _enter(options, fn, *map(given, args), **{k: given(x) for k, x in kwargs.items()})
    for original, copy, version, before in copies.values():
        counted = _internals.write_count(copy) != version
        if copy.shape == original.shape and (counted or _differs(before, copy)):
            _write_back(original, copy, counted)
    return _all_lifted(result)
