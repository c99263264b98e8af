"""One parameter's step: checks it, and brings its tensors into the form that the operator takes."""

from __future__ import annotations

import functools
from typing import Callable

import torch
from torch import Tensor

from lowbit._arguments import check_no_self_overlap
from lowbit._op import Call
from lowbit._stream import Stream
from lowbit.optimizers import _rounding
from lowbit.optimizers._ops import STEP
from lowbit.optimizers._rules import Rule
from lowbit.torch_backend import _distributed, _internals
from lowbit.torch_backend._kernels import check_storage, execute
from lowbit.torch_backend._state import is_dtensor, is_plain
from lowbit.torch_backend._tensors import TENSORS

_MOMENT_DTYPES = {
    **{
        getattr(torch, name): getattr(torch, _rounding.NARROW_MOMENTS)
        for name in _rounding.NARROW_DTYPES
    },
    **{dtype: dtype for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)},
}


def moment_dtype(parameter: Tensor) -> torch.dtype:
    return _MOMENT_DTYPES.get(parameter.dtype, parameter.dtype)


def prepare(rule: Rule, key: int, tensors: list[Tensor], number: int) -> Callable[[], object]:
    """Checks a parameter, its gradient and its moments, and gives the function that steps them."""
    _check(number, *tensors)
    stream = Stream((key, _rounding.offset_of_number(number)))
    if is_dtensor(tensors[0]):
        tensors, stream = _shards(tensors, stream, number)
    is_ready = tensors[0].dtype is tensors[1].dtype and not tensors[0].dtype.is_complex
    name = f"parameter {number}, or its gradient or state,"
    for tensor in tensors:
        if is_plain(tensor):
            check_storage(name, tensor)
        else:
            is_ready = False
    if is_ready:  # A model may have thousands of small parameters.
        out = [tensors[0], *tensors[2:]]
        return functools.partial(execute, TENSORS, STEP, Call(rule, tensors, stream), out)
    return functools.partial(_step, rule, tensors, stream)


def _check(number: int, parameter: Tensor, gradient: Tensor, *moments: Tensor) -> None:
    dtype, shape, device = _MOMENT_DTYPES.get(parameter.dtype), parameter.shape, parameter.device
    if dtype is None or parameter.layout != torch.strided:
        raise TypeError(
            f"parameter {number} must be dense and bfloat16, float16, float32, float64 or complex, "
            f"got {parameter.dtype} and {parameter.layout}: convert it"
        )
    if gradient.shape != shape or gradient.device != device:
        raise ValueError(
            f"parameter {number} is {_described(parameter)}, but its gradient is "
            f"{_described(gradient)}: run the backward pass again"
        )
    for moment in moments:
        if moment.dtype != dtype or moment.shape != shape or moment.device != device:
            raise ValueError(
                f"parameter {number} is {_described(parameter)}, but its state is "
                f"{_described(moment)}: after converting or moving a model, make a new optimizer "
                "and load the old one's state_dict"
            )
    if not parameter.is_contiguous():
        check_no_self_overlap(shape, parameter.stride(), 1)
    if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph would replay one step's random bits for ever: call step() outside it"
        )


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"


def _shards(tensors: list[Tensor], whole: Stream, number: int) -> tuple[list[Tensor], Stream]:
    parameter, gradient, *moments = tensors
    assert is_dtensor(parameter)
    mesh, placements = parameter.device_mesh, parameter.placements
    found = [getattr(each, "placements", None) for each in (parameter, *moments)]
    if any(each.is_partial() for each in placements) or set(found) != {placements}:
        raise ValueError(
            f"parameter {number} and its state must be sharded or replicated alike, got {found}: "
            "redistribute them"
        )
    if is_dtensor(gradient) and gradient.placements != placements:
        gradient = gradient.redistribute(mesh, placements)
    # torch's own knows the placements that FSDP makes beside tensor parallelism too.
    _, corner = _internals.local_shape_and_corner(parameter.shape, mesh, placements)
    local = [x.to_local() for x in (parameter, gradient, *moments)]  # type: ignore[attr-defined]
    return local, _distributed.of_shard(TENSORS, whole, parameter, corner)


def _step(rule: Rule, tensors: list[Tensor], stream: Stream) -> None:
    weights, gradients = tensors[:2]
    if gradients.layout is not torch.strided:
        gradients = tensors[1] = gradients.to_dense()
    if weights.is_complex():  # They are wide, and draw nothing.
        tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
        stream = Stream(stream.origin)
    elif gradients.dtype is not weights.dtype:
        tensors[1] = gradients.to(torch.promote_types(weights.dtype, torch.float32))
    TENSORS._run(STEP, Call(rule, tensors, stream), [tensors[0], *tensors[2:]])
