"""Asks torch what is under way, and what a tensor really is.

Where a private name is missing, the answer is the one that leads the long way, through an operator.
"""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Callable

import torch
from torch import Tensor, strided
from torch.compiler import is_compiling

from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import MissingInternal

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor
    from typing_extensions import TypeGuard

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether forward mode or any torch.func transform is under way."""
    try:
        return _internals.forward_mode_is_on() or _internals.functorch_is_on()
    except MissingInternal:
        return True


@functools.cache  # To look them up takes as long as to ask them.
def _questions() -> tuple[Callable[[], object], ...]:
    return (
        _internals.dispatch_mode_count,
        _internals.functorch_is_on,
        _internals.jit_is_tracing,
        _internals.function_mode_is_on,
        _internals.forward_mode_is_on,
        _internals.profiler_is_on,
    )


def is_observed() -> bool:
    """Whether anything traces, transforms or records the operators that are called now."""
    if is_compiling():
        return True
    try:
        modes, functorch, jit, function_mode, forward_mode, profiler = _questions()
        return bool(
            modes() or functorch() or jit() or function_mode() or forward_mode() or profiler()
        )
    except MissingInternal:
        return True


def is_traced() -> bool:
    """Whether a tensor may now be only a stand-in for its values."""
    try:
        return bool(
            is_compiling()
            or _internals.dispatch_mode_count()
            or _internals.functorch_is_on()
            or _internals.jit_is_tracing()
        )
    except MissingInternal:
        return True


def is_plain(x: Tensor) -> bool:
    """Whether `x` is just its elements, at some strides."""
    try:
        return (
            type(x) in PLAIN_TYPES
            and x.layout is strided
            and not (x.is_nested or x.is_neg() or _internals.is_functional(x))
        )
    except MissingInternal:
        return False


def is_readable(x: Tensor) -> bool:
    """Whether the values of `x` can be read now, below autograd and torch.func."""
    return type(x) in PLAIN_TYPES and not x.is_meta and not _internals.dispatch_mode_count()


def is_autocast(x: Tensor) -> bool:
    """Whether autocast is on for the device of `x`."""
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def is_dtensor(x: object) -> TypeGuard[DTensor]:
    if type(x) in PLAIN_TYPES:
        return False
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))
