"""`keep_in_fp32`: some modules in float32, within a model that is otherwise in 16 bits.

A kept module's output stays float32, since it may not fit, and so does what it is added to. The
16-bit modules after it must therefore be ready for float32 input. In ``norm(x + mlp(x))`` with
`mlp` kept, `_InFloat32` becomes the `forward` of `mlp`, and `_TakingFloat32` that of `norm`.
"""

from __future__ import annotations

import difflib
import threading
from collections.abc import Iterable
from typing import Any, Callable, TypeVar

import torch
from torch import nn

from lowbit._arguments import kind_of
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs

_Nest = TypeVar("_Nest")
_HALVES = (torch.float16, torch.bfloat16)
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_state = threading.local()


def inside_kept_module() -> bool:
    return getattr(_state, "kept", False)


def is_kept(module: nn.Module) -> bool:
    return isinstance(vars(module).get("forward"), _InFloat32)


def uncompiled(path: str) -> str:
    """A module's path as reports give it: without what `torch.compile` adds."""
    return ".".join(name for name in path.split(".") if name != _internals.COMPILED_CHILD)


def _cast(nest: _Nest, sources: tuple[torch.dtype, ...], dtype: torch.dtype) -> _Nest:
    return _internals.tree_map(
        lambda x: x.to(dtype) if isinstance(x, torch.Tensor) and x.dtype in sources else x, nest
    )


def _tensors(*nests: object) -> list[torch.Tensor]:
    return [x for x in _internals.tree_leaves(nests) if isinstance(x, torch.Tensor)]


def _as_wide_mask(x: object) -> object:
    """float16's lowest value is no mask beside float32 scores, which may be larger than that."""
    if not isinstance(x, torch.Tensor) or x.dtype != torch.float16:
        return x
    return x.float().masked_fill(x == torch.finfo(x.dtype).min, torch.finfo(torch.float32).min)


def _set_forward(module: nn.Module, forward: Callable[..., object] | None) -> None:
    """With None, the module is left with that of its class."""
    module.__dict__.pop("forward", None)
    if forward is not None:
        module.__dict__["forward"] = forward


class _Forward:
    """Stands in for one module's `forward`. Pickled models name these classes.

    torch.compile must be able to trace all that they do, or it would break the graph there.
    """

    def __init__(self, module: nn.Module) -> None:
        self.__setstate__({"module": module, "replaced": module.__dict__.get("forward")})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module: nn.Module = state["module"]
        self.replaced: Callable[..., object] | None = state["replaced"]
        _internals.look_up("tree_map", "tree_leaves", "parameters_of", "buffers_of")

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.replaced or type(self.module).forward.__get__(self.module)

    def _forward(self, args: Args, kwargs: Kwargs) -> object:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)


class _InFloat32(_Forward):
    def __call__(self, *args: object, **kwargs: object) -> object:
        if any([p.dtype in _HALVES for p in self.module.parameters()]):  # noqa: C419
            _widen(self.module)  # The model was converted since.
        devices = sorted({x.device.type for x in _tensors(args, kwargs)} - {"meta"})
        kwargs = {name: _as_wide_mask(x) if "mask" in name else x for name, x in kwargs.items()}
        args, kwargs = _cast((args, kwargs), _HALVES, torch.float32)
        if torch.compiler.is_compiling():
            return self._without_autocast(devices, args, kwargs)
        before, _state.kept = inside_kept_module(), True
        try:
            return self._without_autocast(devices, args, kwargs)
        finally:
            _state.kept = before

    def _without_autocast(self, devices: list[str], args: Args, kwargs: Kwargs) -> object:
        if not devices:
            return self._forward(args, kwargs)
        with torch.autocast(devices[0], enabled=False):
            return self._without_autocast(devices[1:], args, kwargs)


class _TakingFloat32(_Forward):
    """A matrix takes its input in 16 bits. A norm is what brings values back into range, so it
    takes them in float32, and only its output is narrowed."""

    def __call__(self, *args: object, **kwargs: object) -> object:
        module = self.module
        own = [p for p in module.parameters(recurse=False) if p.dtype in _HALVES]
        if not own or torch.float32 not in [x.dtype for x in _tensors(args, kwargs)]:
            return self._forward(args, kwargs)
        if max([p.ndim for p in own]) > 1 and not isinstance(module, (nn.LayerNorm, nn.RMSNorm)):
            return self._forward(*_cast((args, kwargs), (torch.float32,), own[0].dtype))
        # A shallow copy, so that other threads still find the module as it is.
        twin = module if torch.compiler.is_compiling() else _shallow_copy(module)
        parameters, buffers = _internals.parameters_of(twin), _internals.buffers_of(twin)
        narrow_parameters, narrow_buffers = dict(parameters), dict(buffers)
        try:
            parameters.update(_cast(narrow_parameters, _HALVES, torch.float32))
            buffers.update(_cast(narrow_buffers, _HALVES, torch.float32))
            result = type(twin).forward(twin, *args, **kwargs)
            for name, buffer in narrow_buffers.items():
                if twin.training and buffer is not None and buffer.dtype in _HALVES:
                    buffer.detach().copy_(buffers[name].detach())  # Running statistics.
        finally:
            parameters.update(narrow_parameters)
            buffers.update(narrow_buffers)
        return _cast(result, (torch.float32,), own[0].dtype)


def _shallow_copy(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    tensors = _internals.parameters_of(module), _internals.buffers_of(module)
    for name, part in vars(module).copy().items():
        vars(twin)[name] = dict(part) if any(part is each for each in tensors) else part
    return twin


def _widen(module: nn.Module) -> None:
    # Weights made in inference mode could never be trained again.
    with torch.inference_mode(False):
        _internals.module_converter_of(module)(lambda x: x.float() if x.dtype in _HALVES else x)


def keep_in_fp32(model: nn.Module, names: str | Iterable[str]) -> nn.Module:
    """Makes the named modules compute in float32, and returns `model`, changed in place.

    It serves a ``.half()`` or bfloat16 model, whose named weights become float32, and autocast,
    which is switched off inside them. Their outputs stay float32 until they meet a 16-bit module.

    Args:
        model: The whole model.
        names: Paths as in ``model.named_modules()``, such as a report's `module`.

    >>> model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.LayerNorm(2)).half()
    >>> model[0].weight.data = torch.tensor([[300.0, 0], [0, 400.0]]).half()
    >>> x = torch.full((2,), 300.0).half()
    >>> model(x).tolist(), keep_in_fp32(model, ["0"])(x).tolist()
    ([nan, nan], [-1.0, 1.0])
    """
    check_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    modules |= {uncompiled(path): module for path, module in modules.items()}
    if not isinstance(names, Iterable):
        raise TypeError(f"names must be a list of module paths, got {kind_of(names)}")
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"names must be module paths as strings, got {kind_of(name)}")
        if name not in modules:
            close = difflib.get_close_matches(name, modules, 1)
            hint = f"did you mean {close[0]!r}?" if close else "see model.named_modules()"
            raise ValueError(f"names has {name!r}, which is no module of the model: {hint}")
    kept = [modules[name] for name in names]
    for module in kept:
        _widen(module)
        # A list of layers has no forward of its own.
        for part in module.modules() if isinstance(module, _CONTAINERS) else [module]:
            if not isinstance(part, _CONTAINERS):
                _wrap(part, _InFloat32)
    for module in model.modules() if names else ():
        dtypes = {p.dtype for p in module.parameters(recurse=False)}
        computes = not list(module.children()) or isinstance(module, nn.MultiheadAttention)
        if torch.float32 in dtypes and _shares(module, kept):
            _wrap(module, _InFloat32)
        elif dtypes and computes and not is_kept(module):
            _wrap(module, _TakingFloat32)
    return model


def _shares(module: nn.Module, kept: list[nn.Module]) -> bool:
    """Whether `module` is outside the kept ones, and has a weight tied to one of theirs."""
    own = {id(p) for p in module.parameters(recurse=False)}
    tied = any(id(p) in own for each in kept for p in each.parameters())
    return tied and not any(part is module for each in kept for part in each.modules())


def _wrap(module: nn.Module, kind: type[_InFloat32 | _TakingFloat32]) -> None:
    present = module.__dict__.get("forward")
    if type(present) is not kind and not isinstance(module, torch.jit.ScriptModule):
        if isinstance(present, _Forward):
            _set_forward(module, present.replaced)
        _set_forward(module, kind(module))


class Snapshot:
    """A model before `keep_in_fp32`, and before runs that may leave NaN in its statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._forwards = {module: module.__dict__.get("forward") for module in model.modules()}
        self._weights = [(p, p.dtype, p.grad) for p in model.parameters()]
        self._buffers = [
            (module, name, buffer)
            for module in self._forwards
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        ]

    @torch.inference_mode(False)
    def restore(self, on_trial: bool) -> None:
        """On trial, the model has copies of its stored buffers, and no gradients."""
        for module, forward in self._forwards.items():
            _set_forward(module, forward)
        for weight, dtype, gradient in self._weights:
            weight.grad = None
            if weight.dtype != dtype:
                weight.data = weight.data.to(dtype)
            weight.grad = None if on_trial else gradient
        for module, name, buffer in self._buffers:
            buffers = _internals.buffers_of(module)
            if name not in _internals.unsaved_buffers_of(module):
                buffers[name] = buffer.clone() if on_trial else buffer
            elif buffers.get(name) is not None:  # A cache, perhaps made anew.
                buffers[name] = buffers[name].to(buffer.dtype)


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {kind_of(model)}")
