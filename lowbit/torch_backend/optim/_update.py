"""One parameter's step: the C++ core on a CPU, and array operations elsewhere."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

import torch

from lowbit import _core, _native
from lowbit._arguments import check_no_self_overlap
from lowbit._conversion import FLOAT_DTYPES, Conversion
from lowbit.formats import FP16
from lowbit.optimizers import _rounding
from lowbit.optimizers._rules import Adam, Rule
from lowbit.rounding._portable import boxes
from lowbit.rounding._stream import row_major
from lowbit.torch_backend import _keys, _ops
from lowbit.torch_backend._kernels import check_storage, threads
from lowbit.torch_backend._tensors import PLAIN_TYPES, TENSORS

_NARROW = [TENSORS.dtype(name) for name in _rounding.NARROW_DTYPES]
_MOMENT_DTYPES = {
    **dict.fromkeys(_NARROW, TENSORS.dtype(_rounding.NARROW_MOMENTS)),
    **{dtype: dtype for dtype in (torch.float32, torch.float64, torch.complex64, torch.complex128)},
}
_CORE_DTYPES = {TENSORS.dtype(name): code for code, name in enumerate(FLOAT_DTYPES[:3])}
_TO_FLOAT16 = _native.compiled(Conversion("encode", FP16, "float32", "uint16", "stochastic"))
_RANDOM_BITS = Conversion("random_bits", FP16, "any", "int32", "stochastic")


class _Place(NamedTuple):
    """Where the elements lie in the random stream, and the shape of what they are a shard of."""

    key: int
    offset: int
    whole: Sequence[int]


def moment_dtype(parameter: torch.Tensor) -> torch.dtype:
    return _MOMENT_DTYPES.get(parameter.dtype, parameter.dtype)


def prepare(
    rule: Rule, parameter: Any, moments: list[Any], key: int, number: int
) -> Callable[[], None]:
    """Checks all that the step trusts, and gives the function that takes it."""
    _check(parameter, moments, number)
    tensors = [parameter, parameter.grad, *moments]
    offset, count = _rounding.offset_of_number(number), parameter.numel()
    if _is_ready_for_the_core(tensors, count):
        return _core_call(rule, tensors, (key, offset, count, 0))
    place = _Place(key, offset, parameter.shape)
    if type(parameter) not in PLAIN_TYPES:
        distributed = sys.modules.get("torch.distributed.tensor")
        if distributed is not None and isinstance(parameter, distributed.DTensor):
            tensors, place = _shards(tensors, place, number)
    for tensor in tensors:
        if type(tensor) in PLAIN_TYPES and not tensor.is_sparse:
            check_storage(f"parameter {number}, or its gradient or state,", tensor)
    return functools.partial(_step, rule, tensors, place)


def _check(parameter: Any, moments: list[Any], number: int) -> None:
    dtype, shape, device = _MOMENT_DTYPES.get(parameter.dtype), parameter.shape, parameter.device
    if dtype is None or parameter.layout != torch.strided:
        raise TypeError(
            f"parameter {number} must be dense and bfloat16, float16, float32, float64 or complex, "
            f"got {parameter.dtype} and {parameter.layout}: convert it"
        )
    if parameter.grad.shape != shape or parameter.grad.device != device:
        raise ValueError(
            f"parameter {number} is {_described(parameter)}, but its gradient is "
            f"{_described(parameter.grad)}: run the backward pass again"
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


def _is_ready_for_the_core(tensors: list[Any], count: int) -> bool:
    """The usual case, told apart quickly: a model may have thousands of small parameters."""
    weights, gradients = tensors[:2]
    if not (
        _native.enabled
        and weights.is_cpu
        and weights.dtype in _CORE_DTYPES
        and gradients.dtype == weights.dtype
        and gradients.layout == torch.strided
    ):
        return False
    for x in tensors:
        if type(x) not in PLAIN_TYPES or not x.is_contiguous() or x.is_neg():
            return False
        if x.untyped_storage().nbytes() < (x.storage_offset() + count) * x.itemsize:
            return False
    return True


def _described(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"


def _shards(tensors: list[Any], place: _Place, number: int) -> tuple[list[Any], _Place]:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    parameter, gradient, *moments = tensors
    shape, mesh, placements = parameter.shape, parameter.device_mesh, parameter.placements
    if any(each.is_partial() for each in placements) or any(
        getattr(moment, "placements", None) != placements for moment in moments
    ):
        raise ValueError(
            f"parameter {number} and its state must be sharded or replicated alike, got "
            f"{[getattr(each, 'placements', None) for each in (parameter, *moments)]}: "
            "redistribute them"
        )
    if gradient.placements != placements:
        gradient = gradient.redistribute(mesh, placements)
    _, corner = compute_local_shape_and_global_offset(shape, mesh, placements)
    start = sum(index * stride for index, stride in zip(corner, row_major(shape)))
    local = [tensor.to_local() for tensor in (parameter, gradient, *moments)]
    return local, place._replace(offset=place.offset + start)


def _step(rule: Rule, tensors: list[Any], place: _Place) -> None:
    if tensors[1].layout != torch.strided:
        tensors[1] = tensors[1].to_dense()
    if tensors[0].is_complex():
        tensors = [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
        place = place._replace(whole=tensors[0].shape)
    weights = tensors[0]
    if weights.numel() == 0:
        return
    rows = _rows(weights, place.whole)
    if (
        _native.enabled
        and weights.is_cpu
        and weights.dtype in _CORE_DTYPES
        and rows is not None
        and all(type(tensor) in PLAIN_TYPES for tensor in tensors)
    ):
        _in_core(rule, tensors, (place.key, place.offset, *rows))
    else:
        _in_chunks(rule, tensors, place)


def _rows(shard: torch.Tensor, whole: Sequence[int]) -> tuple[int, int] | None:
    """The length of the shard's runs in the stream and their distance, if one distance does."""
    cut = [axis for axis in range(1, len(whole)) if shard.shape[axis] != whole[axis]]
    if not cut:
        return shard.numel(), 0
    return None if cut[1:] else (math.prod(shard.shape[cut[0] :]), math.prod(whole[cut[0] :]))


def _in_core(rule: Rule, tensors: list[Any], place: tuple[int, int, int, int]) -> None:
    weights, gradients, *moments = tensors
    if gradients.dtype != weights.dtype:
        gradients = gradients.float()
    arrays = [x.resolve_neg().contiguous() for x in (weights, gradients, *moments)]
    _core_call(rule, arrays, place)()
    for tensor, written in zip([weights, *moments], [arrays[0], *arrays[2:]]):
        if written is not tensor:
            tensor.copy_(written)


def _core_call(
    rule: Rule, arrays: list[Any], place: tuple[int, int, int, int]
) -> Callable[[], None]:
    """The call holds only the addresses of the contiguous `arrays`, which must outlive it."""
    return functools.partial(
        _core.adam_step if isinstance(rule, Adam) else _core.sgd_step,
        rule, _CORE_DTYPES[arrays[0].dtype], _CORE_DTYPES[arrays[1].dtype], _TO_FLOAT16,
        [array.data_ptr() for array in arrays], arrays[0].numel(), place, threads(),
    )  # fmt: skip


def _in_chunks(rule: Rule, tensors: list[Any], place: _Place) -> None:
    """A chunk at a time, so that no float32 temporary is as large as a large parameter."""
    narrow, strides = tensors[0].dtype in _NARROW, row_major(place.whole)
    wide = torch.float32 if narrow else tensors[0].dtype
    for box in boxes(tensors[0].shape):
        weights, gradients, *moments = (tensor[(*box, ...)] for tensor in tensors)
        results = rule.apply(TENSORS.xp, *(x.to(wide) for x in (weights, gradients, *moments)))
        if narrow:
            start = sum(part.start * stride for part, stride in zip(box, strides))
            stream = _keys.stream(place.key, place.offset + start, weights)
            random = _ops.call(_RANDOM_BITS, weights, stream, list(strides), None)
        for write, (tensor, result) in enumerate(zip([weights, *moments], results)):
            if narrow:
                dtype = TENSORS.dtype_name(tensor)
                result = _rounding.rounded(TENSORS, result, dtype, random, min(write, 2))
            tensor.copy_(result)
