"""The differentiable conversions between plain tensors and STensors.

A function from plain tensors to plain tensors must have plain gradients under `autograd.grad`,
whatever it does inside. The compiler relies on that.

In ``(stensor(w) ** 2).sum().to_array()`` the gradient becomes an STensor at `to_array`, and stays
one on its way back. So `to_array`'s backward walks the rest of the graph, and gives `w` a hook that
converts it. The hooks last for that one backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Callable, Optional

import numpy as np
import torch
from torch import Tensor

from lowbit.stable import _options
from lowbit.stable._errors import ExponentOverflow, exponent_overflow
from lowbit.stable._options import Options
from lowbit.torch_backend import _internals
from lowbit.torch_backend._signatures import LIBRARY
from lowbit.torch_backend._stable import _storage
from lowbit.torch_backend._stable._storage import PRECISION, Stored, is_float, to_number

Dims = tuple[Optional[int], ...]  # Under vmap: the batch axis of each argument.


def unobserved(function: Callable[..., Any]) -> Callable[..., Any]:
    """For work on an STensor's parts, which `stabilize` must not make STensors of in turn."""

    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        with _internals.no_torch_function():
            return function(*args, **kwargs)

    return wrapper


class StabilizingMode(torch.overrides.TorchFunctionMode):
    options: Options

    def lets_pass(self, *operands: object) -> bool:
        """Whether a sum or product of these, one an STensor, may run as if the mode were off."""
        raise NotImplementedError


def options_in_force() -> Options | None:
    """Where torch.compile has entered `stabilize`, only its mode knows them."""
    if not torch.compiler.is_compiling() and (options := _options.current()) is not None:
        return options
    for place in reversed(range(_internals.function_mode_count())):
        mode = _internals.function_mode_at(place)
        if isinstance(mode, StabilizingMode):
            return mode.options
    return None


class _Conversion(torch.autograd.Function):
    """What the two conversions share. Each takes a tensor and a setting."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, object], output: Tensor) -> None:
        ctx.source_dtype, ctx.setting = inputs[0].dtype, inputs[1]
        note_stensors(inputs)


class _Lift(_Conversion):
    @staticmethod
    @unobserved
    def forward(x: Tensor, shift: Tensor | None) -> Stored:
        if _internals.is_legacy_batched(x):
            raise TypeError(
                "vectorize=True and is_grads_batched=True cannot make STensors of plain gradients "
                "or tangents: pass vectorize=False, or use torch.func.jacrev"
            )
        if shift is None:
            return _storage.converted(x.detach(), x.dtype)
        try:
            return _storage.from_number(to_number(x.detach()).shifted(shift), PRECISION[x.dtype])
        except ExponentOverflow:
            raise exponent_overflow("STensor(data, scale)") from None

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        ready = ctx.setting is None and isinstance(grad, Stored)
        return grad if ready else _Lift.apply(grad, ctx.setting), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return _Lift.apply(tangent, ctx.setting)

    @staticmethod
    def vmap(info: Any, dims: Dims, x: Tensor, shift: Tensor | None) -> tuple[Stored, int]:
        x = x.expand(info.batch_size, *x.shape) if dims[0] is None else x.movedim(dims[0], 0)
        if shift is not None and dims[1] is not None:
            shift = shift.movedim(dims[1], 0)
            shift = shift[(slice(None),) + (None,) * (x.ndim - shift.ndim)]
        return _Lift.apply(x, shift), 0


class ToPlain(_Conversion):
    @staticmethod
    @unobserved
    def forward(x: Tensor, dtype: torch.dtype) -> Tensor:
        plain = _storage.to_plain(to_number(x.detach()), dtype)
        return plain if isinstance(x, Stored) else plain.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        _convert_at_plain_leaves(ctx)
        grad = grad if ctx.source_dtype.is_complex else grad.real
        return _Lift.apply(grad, None).to(ctx.source_dtype), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return ToPlain.apply(tangent, ctx.setting)

    @staticmethod
    def vmap(info: object, dims: Dims, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, int | None]:
        return ToPlain.apply(x, dtype), dims[0]


def as_plain(grad: Tensor) -> Tensor:
    return ToPlain.apply(grad, grad.dtype) if isinstance(grad, Stored) else grad


def note_stensors(operands: Iterable[object]) -> None:
    """The compiler's inputs have nodes that do not tell their type, so STensors must say."""
    if _internals.dispatch_mode_count():
        for x in _storage.float_tensors(operands):
            if isinstance(x, Stored) and x.grad_fn is not None:
                x.grad_fn.metadata["lowbit_stensor"] = True  # type: ignore[index]


def _convert_at_plain_leaves(node: Any) -> None:
    """For the backward pass that is under way, from `node` on."""
    task, waiting, hooks = _internals.backward_pass_id(), [node], contextlib.ExitStack()

    def convert_some(wanted: list[bool], grads: Iterable[Tensor], _: object) -> tuple[Tensor, ...]:
        return tuple(as_plain(grad) if plain else grad for plain, grad in zip(wanted, grads))

    finish = functools.partial(hooks.close)
    _internals.after_backward(finish)
    weakref.finalize(finish, hooks.close)  # An error, or Ctrl-C, makes torch drop it uncalled.
    while waiting:
        node = waiting.pop()
        if node is None or node.metadata.get("lowbit_task") == task:
            continue
        node.metadata["lowbit_task"] = task
        earlier = [each for each, _ in node.next_functions]
        waiting += earlier
        wanted = [
            isinstance(each, _internals.ErrorNode) and "lowbit_stensor" not in each.metadata
            for each in earlier
        ]
        if any(wanted):
            hooks.enter_context(node.register_hook(functools.partial(convert_some, wanted)))
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, Tensor) and leaf.requires_grad and not isinstance(leaf, Stored):
            hooks.enter_context(leaf.register_hook(as_plain))


# The compiler's front end cannot follow the making of an STensor, but leaves an operator whole.
LIBRARY.define("_stensor(Tensor x, Tensor? shift) -> Tensor")
LIBRARY.impl("_stensor", _Lift.apply, "CompositeImplicitAutograd")


def lift(x: Tensor, shift: Tensor | None, dims: tuple[int, ...]) -> Stored:
    """A new STensor of the value ``x * 2**shift``."""
    if x.layout is not torch.strided or x.is_nested or x.is_quantized:
        raise TypeError("x must be a dense tensor to make an STensor: convert it first")
    if not is_float(x):
        x = x.to(torch.float32 if x.is_floating_point() else torch.get_default_dtype())
    if torch.compiler.is_dynamo_compiling():
        return torch.ops.lowbit._stensor(x, shift)
    made = _Lift.apply(x, shift)
    made._stable_dims = dims
    if x.storage_offset() != 0:
        made._copied_from_a_slice = True
    return made


def lifted(x: Any) -> Any:
    """An STensor of a dense tensor of plain floats. Anything else stays as it is."""
    plain = is_float(x) and not isinstance(x, Stored) and x.layout is torch.strided
    return lift(x, None, ()) if plain else x


def on_stensors(
    function: Callable[..., Any], arrays: Sequence[Any], settings: Sequence[object]
) -> Any:
    """NumPy's arrays go to the device of the tensors, and all to one dtype."""
    like = next(x for x in arrays if isinstance(x, Tensor))

    def operand(x: Any) -> Tensor:
        if isinstance(x, (int, float, complex)):
            return lift(like.new_ones(()), None, ()) * x
        x = x if isinstance(x, Tensor) else torch.from_numpy(np.array(x)).to(like.device)
        return x if isinstance(x, Stored) else lift(x, None, ())

    operands = list(map(operand, arrays))
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in operands])
    return function(*[x.to(dtype) for x in operands], *settings)
