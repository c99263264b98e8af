"""The few of torch's functions that need a hand before they reach its operators.

In ``torch.where(mask, s, 1e-300)`` torch would round the number to float32, and so to 0, before any
rule saw it. `SPECIAL` sends that call to `scalars_exact`, which makes an STensor of it first.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Callable, Optional, Union

import torch
from torch import Tensor

from lowbit.stable import _options
from lowbit.stable._numbers import number
from lowbit.torch_backend import _internals
from lowbit.torch_backend._stable._conversions import as_plain, lifted
from lowbit.torch_backend._stable._registry import mapped
from lowbit.torch_backend._stable._storage import PRECISION, Stored, from_number, to_number
from lowbit.torch_backend._switches import shared, switched
from lowbit.torch_backend._tensors import TENSORS

Function = Callable[..., Any]
Tensors = Union[Tensor, Sequence[Optional[Tensor]]]


def _with_all_lifted(func: Function, *args: object, **kwargs: object) -> object:
    """These combine their operands in pairs, and might take two plain ones first."""
    return func(*mapped(lifted, args), **kwargs)


def is_big_int(x: object) -> bool:
    return isinstance(x, int) and x.bit_length() > 63


def scalars_exact(func: Function, *args: object, **kwargs: object) -> object:
    """For where torch would refuse a Python number, or round it to the range of plain floats."""
    like = next(x for x in (*args, *kwargs.values()) if isinstance(x, Stored))

    def exact(x: Any) -> object:
        if not (isinstance(x, float) or is_big_int(x)):
            return x
        return from_number(number(x, to_number(like)), PRECISION[like.dtype])

    return func(*map(exact, args), **{name: exact(x) for name, x in kwargs.items()})


def _set_item(func: Function, x: Tensor, index: object, value: object) -> object:
    if isinstance(x, Stored) and isinstance(value, complex):
        value = x.new_full((), value)
    return scalars_exact(func, x, index, value) if isinstance(x, Stored) else func(x, index, value)


def _seeds(outputs: Tensors, seeds: Tensors | None) -> Tensors | None:
    """A gradient that starts as plain floats would stay so."""
    if seeds is None:
        return None
    outputs, seeds = ([x] if isinstance(x, Tensor) else list(x) for x in (outputs, seeds))
    stable = [isinstance(x, Stored) for x in outputs] + [False] * len(seeds)
    return [lifted(seed) if wanted else seed for wanted, seed in zip(stable, seeds)]


def _tensor_backward(
    func: Function, x: Tensor, gradient: Tensor | None = None, **kwargs: object
) -> object:
    return func(x, gradient=lifted(gradient), **kwargs)


def _backward(
    func: Function, tensors: Tensors, grad_tensors: Tensors | None = None, **kwargs: object
) -> object:
    return func(tensors, _seeds(tensors, grad_tensors), **kwargs)


def _grad(
    func: Function,
    outputs: Tensors,
    inputs: Sequence[object],
    grad_outputs: Tensors | None = None,
    **kwargs: object,
) -> object:
    if kwargs.get("is_grads_batched") and grad_outputs is not None:
        grads = _row_by_row(func, outputs, inputs, grad_outputs, kwargs)
    else:
        grads = func(outputs, inputs, _seeds(outputs, grad_outputs), **kwargs)
    if not torch.compiler.is_compiling() and _options.current() is not None:
        return grads
    return tuple(g if isinstance(x, Stored) else as_plain(g) for x, g in zip(inputs, grads))


def _row_by_row(
    func: Function, outputs: Tensors, inputs: object, batches: Any, kwargs: dict[str, object]
) -> tuple[Any, ...]:
    """torch would use its older vmap here, which takes no subclass."""
    batches = [batches] if isinstance(batches, Tensor) else batches
    count, rows = len(next(x for x in batches if x is not None)), []
    for row in range(count):
        seeds = _seeds(outputs, [None if x is None else x[row] for x in batches])
        retain = True if row < count - 1 else kwargs.get("retain_graph")
        options = {**kwargs, "is_grads_batched": False, "retain_graph": retain}
        rows.append(func(outputs, inputs, seeds, **options))
    return tuple(None if grads[0] is None else torch.stack(grads) for grads in zip(*rows))


def _as_strided(
    func: Function, input: Stored, size: object, stride: object, storage_offset: object = None
) -> Stored:
    if storage_offset is not None and input._copied_from_a_slice:
        raise ValueError(
            "as_strided got a storage_offset, but this STensor is a copy of part of a tensor and "
            "has none of the rest: make an STensor of the whole tensor, and slice that"
        )
    return func(input, size, stride, storage_offset)


def _attention(func: Function, query: Tensor, *args: object, **kwargs: object) -> Tensor:
    """Fused kernels would hide the products from their rules, but none takes five dimensions."""
    rank = max(x.ndim for x in (query, *args, *kwargs.values()) if isinstance(x, Tensor))
    if rank > 4 or query.ndim < 2:
        return func(*mapped(lifted, (query, *args)), **kwargs)
    padded = lifted(query)[(None,) * (5 - query.ndim)]
    return func(padded, *mapped(lifted, args), **kwargs).squeeze(tuple(range(5 - rank)))


@shared
@contextlib.contextmanager
def _unfused() -> Iterator[None]:
    with contextlib.ExitStack() as undo:  # Their public setters fail once torch's flags are frozen.
        undo.callback(_internals.enable_mkldnn, torch.backends.mkldnn.enabled)
        undo.callback(_internals.enable_cudnn, torch.backends.cudnn.enabled)
        _internals.enable_mkldnn(False)
        _internals.enable_cudnn(False)
        yield


def _recurrent(func: Function, *args: object, **kwargs: object) -> object:
    """Here only a switch for the whole process keeps the fused kernels away."""
    with switched(_unfused()):
        return func(*args, **kwargs)


def _composed_ldexp(func: Function, input: Tensor, other: Tensor, **kwargs: Tensor) -> Tensor:
    """Older torch multiplies by a plain power of two, which would leave the range."""
    exact = other if other.is_floating_point() else other.to(TENSORS._widest(other))
    power = lifted(exact).exp2().to(torch.result_type(other, 2.0))
    return (Tensor.mul_ if func is Tensor.ldexp_ else torch.mul)(input, power, **kwargs)


def _ndtr(func: Function, input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """torch adds 1 to erf, which cancels all of the left tail."""
    x = lifted(input)
    found = (torch.erfc(x.to(TENSORS._widest(x)) * -math.sqrt(0.5)) * 0.5).to(x.dtype)
    return found if out is None else out.resize_(found.shape).copy_(found)


def _share_memory(func: Function, x: Stored) -> Stored:
    x._mantissa.share_memory_()
    x._exponent.share_memory_()
    return x


def _refused(func: Function, *args: object, **kwargs: object) -> object:
    raise TypeError(f"{func.__name__} reads the memory of plain floats: call .to_array() first")


SPECIAL: dict[Function, Function] = {
    # These would use the address of the wrapper, which has no memory.
    **dict.fromkeys([Tensor.__dlpack__, Tensor.apply_, Tensor.map_, Tensor.map2_], _refused),
    Tensor.share_memory_: _share_memory,
    Tensor.is_shared: lambda func, x: x._mantissa.is_shared(),
    **dict.fromkeys([torch.einsum, torch.linalg.multi_dot, torch.chain_matmul], _with_all_lifted),
    **dict.fromkeys([torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu], _recurrent),
    torch.nn.functional.scaled_dot_product_attention: _attention,
    **dict.fromkeys([torch.as_strided, Tensor.as_strided, Tensor.as_strided_], _as_strided),
    **dict.fromkeys([torch.where, Tensor.where], scalars_exact),
    torch.special.ndtr: _ndtr,
    Tensor.__setitem__: _set_item,
    torch.is_nonzero: lambda func, input: bool(input),
    Tensor.backward: _tensor_backward,
    torch.autograd.backward: _backward,
    torch.autograd.grad: _grad,
}
if torch.ops.aten.ldexp.Tensor.has_kernel_for_dispatch_key(
    torch.DispatchKey.CompositeImplicitAutograd
):
    SPECIAL.update(dict.fromkeys([torch.ldexp, Tensor.ldexp, Tensor.ldexp_], _composed_ldexp))
