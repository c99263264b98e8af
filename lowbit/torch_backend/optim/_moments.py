"""A parameter's state: what it holds, and how it is made, or converted from another kind."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit._typing import Shape
from lowbit.optimizers import _blocks, _rounding
from lowbit.torch_backend._state import is_dtensor
from lowbit.torch_backend._tensors import TENSORS
from lowbit.torch_backend.optim import _shards

State = dict[str, Any]

ADAM = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
# Names of their own, so that torch's optimizers never take codes for moments.
IN_BLOCKS = ("exp_avg_codes", "exp_avg_sq_codes", "exp_avg_scales", "exp_avg_sq_scales")

NARROW = tuple(getattr(torch, name) for name in _rounding.NARROW_DTYPES)
NARROW_MOMENTS = getattr(torch, _rounding.NARROW_MOMENTS)
WIDE = (torch.float32, torch.float64, torch.complex64, torch.complex128)


def step_tensor(step: float) -> Tensor:
    """torch's optimizers can load float64, and unlike float32 it counts past 2**24."""
    return torch.tensor(step, dtype=torch.float64, device="cpu")


def dtype_of(name: str, names: Sequence[str], parameter: Tensor) -> torch.dtype:
    """That of one of a state's `names`."""
    if name in IN_BLOCKS:
        return torch.uint8
    if parameter.dtype not in NARROW:
        return parameter.dtype
    # The largest of values that rounding has made noisy is too large, by a tenth in bfloat16.
    return torch.float32 if name in ADAM[1:] and ADAM[2] in names else NARROW_MOMENTS


def shape_of(name: str, parameter: Tensor) -> Shape:
    if name not in IN_BLOCKS:
        return parameter.shape
    shape = as_real(parameter).shape
    return shape if name in IN_BLOCKS[:2] else _blocks.scales_shape(shape, _blocks.row_axes(shape))


def as_real(x: Tensor) -> Tensor:
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def completed(state: State, names: tuple[str, ...], parameter: Tensor) -> State:
    """`state` if it is of the kind that has these `names`, or else a new one that is."""
    step = state.get("step", 0)
    if not (type(step) is Tensor and step.dtype is torch.float64 and step.is_cpu):
        step = step_tensor(float(step))  # The core counts in it.
    new = {**state, "step": step}
    if names == IN_BLOCKS and names[0] not in state:
        new.update(zip(names, _encoded([new.pop(name, None) for name in ADAM], parameter)))
    elif names != IN_BLOCKS and IN_BLOCKS[0] in state:
        moments = _decoded([new.pop(name) for name in IN_BLOCKS], parameter)
        new.update((k, x.to(dtype_of(k, names, parameter))) for k, x in zip(names, moments))
    for name in names:
        dtype = dtype_of(name, names, parameter)
        if new.get(name) is None:
            new[name] = _zeros_like(parameter, dtype)
        elif parameter.dtype in NARROW and name in ADAM[1:] and ADAM[2] in (*names, *state):
            new[name] = new[name].to(dtype)  # As it was saved, or before `amsgrad` was changed.
    is_same = new.keys() == state.keys() and all(
        new[name] is state[name] for name in (*names, "step")
    )
    return state if is_same else new


def loaded(
    saved: State, names: tuple[str, ...], floats: tuple[str, ...], parameter: Tensor
) -> State:
    """A copy of a saved state for `parameter`. `floats` are all the moments that it may hold."""
    state = {**saved, "step": step_tensor(float(saved.get("step", 0)))}
    for name in (*floats, *IN_BLOCKS):
        if state.get(name) is not None:
            x = state[name].detach()
            is_kept = name in IN_BLOCKS or names == IN_BLOCKS  # Nothing is rounded twice.
            dtype = x.dtype if is_kept else dtype_of(name, names, parameter)
            layout = torch.contiguous_format
            state[name] = x.to(parameter.device, dtype, copy=True, memory_format=layout)
    is_other_kind = (names == IN_BLOCKS) != (IN_BLOCKS[0] in state)
    return completed(state, names, parameter) if is_other_kind else state


def _zeros_like(x: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def _encoded(moments: Sequence[Tensor | None], parameter: Tensor) -> list[Tensor]:
    """The 8-bit state that is nearest to the first two `moments`, or is zero if there are none."""
    weights = as_real(parameter.detach())
    axes = _blocks.row_axes(weights.shape)
    state = [_zeros_like(weights, torch.uint8), _zeros_like(weights, torch.uint8)]
    state += [_new_scales(weights, axes), _new_scales(weights, axes)]
    first, second, _ = moments
    if first is None or second is None:
        return state
    if not first.shape == second.shape == parameter.shape:
        raise ValueError(
            f"a parameter of shape {tuple(parameter.shape)} has moments of shape "
            f"{tuple(first.shape)}: load the state of the same model"
        )
    wide = [_shards.in_whole_blocks(as_real(x), state[2]) for x in (first, second)]
    for target, part in zip(state, _blocks.encoded(TENSORS, wide, axes)):
        _shards.write(target, part, state[2])
    return state


def _decoded(state: Sequence[Tensor], parameter: Tensor) -> list[Tensor]:
    parts = [_shards.in_whole_blocks(x, state[2]) for x in state]
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    moments = [_zeros_like(parameter, dtype), _zeros_like(parameter, dtype)]
    for target, x in zip(
        moments, _blocks.decoded(TENSORS, parts, _blocks.row_axes(state[0].shape))
    ):
        _shards.write(as_real(target), x, state[2])
    return moments


def _new_scales(weights: Tensor, axes: int) -> Tensor:
    shape = _blocks.scales_shape(weights.shape, axes)
    if not is_dtensor(weights):
        return torch.zeros(shape, dtype=torch.uint8, device=weights.device)
    from torch.distributed.tensor import zeros

    mesh, placements = weights.device_mesh, _shards.of_whole_blocks(weights, axes)
    scales = zeros(shape, dtype=torch.uint8, device_mesh=mesh, placements=placements)
    return scales.to(weights.device)
