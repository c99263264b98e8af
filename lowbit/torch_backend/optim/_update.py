"""One parameter's step: checks it, and brings its tensors into the form that the operator takes."""

from __future__ import annotations

import functools
from typing import Callable

import torch
from torch import Tensor

from lowbit import _native
from lowbit._arguments import check_no_self_overlap
from lowbit._op import Call
from lowbit._stream import Stream
from lowbit.optimizers import _blocks, _rounding
from lowbit.optimizers._ops import STEP, STEP_IN_BLOCKS, Step, task
from lowbit.optimizers._rules import Rule
from lowbit.torch_backend._kernels import HOST, check_storage
from lowbit.torch_backend._state import is_dtensor, is_plain
from lowbit.torch_backend._tensors import TENSORS
from lowbit.torch_backend.optim import _moments, _shards


def check_parameter(number: int, parameter: Tensor, gradient: Tensor) -> None:
    if parameter.dtype not in _moments.NARROW + _moments.WIDE or parameter.layout != torch.strided:
        raise TypeError(
            f"parameter {number} must be dense and bfloat16, float16, float32, float64 or complex, "
            f"got {parameter.dtype} and {parameter.layout}: convert it"
        )
    if gradient.shape != parameter.shape or gradient.device != parameter.device:
        raise ValueError(
            f"parameter {number} is {_described(parameter)}, but its gradient is "
            f"{_described(gradient)}: run the backward pass again"
        )
    if not parameter.is_contiguous():
        check_no_self_overlap(parameter.shape, parameter.stride(), 1)
    if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph would replay one step's random bits for ever: call step() outside it"
        )
    _check_storage(number, parameter, gradient)


def check_state(number: int, parameter: Tensor, names: tuple[str, ...], *state: Tensor) -> None:
    for name, x in zip(names, state):
        wanted = _moments.dtype_of(name, names, parameter), _moments.shape_of(name, parameter)
        if (x.dtype, x.shape) != wanted or x.device != parameter.device:
            raise ValueError(
                f"parameter {number} is {_described(parameter)}, but its state is "
                f"{_described(x)}: after converting or moving a model, make a new optimizer "
                "and load the old one's state_dict"
            )
    _check_storage(number, *state)
    if not is_dtensor(parameter):
        return
    placements = [parameter.placements] * (1 + len(state))
    if names == _moments.IN_BLOCKS and is_dtensor(state[0]):
        placements[3:] = [_shards.of_whole_blocks(state[0], _blocks.row_axes(state[0].shape))] * 2
    found = [getattr(x, "placements", None) for x in (parameter, *state)]
    if any(each.is_partial() for each in parameter.placements) or found != placements:
        raise ValueError(
            f"parameter {number} and its state must be sharded or replicated alike, got {found}: "
            "redistribute them"
        )


def _check_storage(number: int, *tensors: Tensor) -> None:
    for x in tensors:
        x = x.to_local() if is_dtensor(x) else x
        if is_plain(x):
            check_storage(f"parameter {number}, or its gradient or state,", x)


def _described(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"


def task_for(number: int, tensors: list[Tensor]) -> bytes | None:
    """For a checked parameter, gradient and state that the core can take as they are."""
    weights, gradients = tensors[:2]
    if (
        _native.enabled
        and weights.is_cpu
        and weights.itemsize <= 4
        and gradients.dtype is weights.dtype
        and all(is_plain(x) and x.is_contiguous() for x in tensors)
    ):
        return task(HOST, tensors, _row_axes(tensors), _stream(0, number))
    return None


def prepare(rule: Rule, key: int, tensors: list[Tensor], number: int) -> Callable[[], object]:
    """The function that steps any other checked parameter."""
    step = _step_shards if is_dtensor(tensors[0]) else _step
    return functools.partial(step, Step(rule, _row_axes(tensors)), tensors, _stream(key, number))


def _stream(key: int, number: int) -> Stream:
    return Stream((key, _rounding.offset_of_number(number)))


def _row_axes(tensors: list[Tensor]) -> int | None:
    return _blocks.row_axes(tensors[2].shape) if tensors[-1].dtype is torch.uint8 else None


def _step_shards(plan: Step, tensors: list[Tensor], whole: Stream) -> None:
    """Where the shards cut a block of an 8-bit state, each process steps all of those blocks."""
    weights, gradients, *state = map(_moments.as_real, tensors)
    scales = weights if plan.row_axes is None else state[-1]
    assert is_dtensor(weights)
    assert is_dtensor(scales)
    mine = _shards.placed_like(weights, scales)
    parts = [mine.to_local(), *(_shards.in_whole_blocks(x, scales) for x in (gradients, *state))]
    _step(plan, list(parts), _shards.stream_of(mine, whole))
    if mine is not weights:
        for target, part in zip([weights, *state[:2]], [parts[0], *parts[2:]]):
            _shards.write(target, part, scales)


def _step(plan: Step, tensors: list[Tensor], stream: Stream) -> None:
    weights, gradients, *state = tensors
    if weights.numel() == 0:
        return
    if gradients.layout is not torch.strided:
        gradients = gradients.to_dense()
    if gradients.dtype is not weights.dtype:
        gradients = gradients.to(torch.promote_types(weights.dtype, torch.float32))
    tensors = list(map(_moments.as_real, [weights, gradients, *state]))
    out = [tensors[0], *tensors[2:]]
    op = STEP if plan.row_axes is None else STEP_IN_BLOCKS
    TENSORS._run(op, Call(plan, tensors, stream), out)
