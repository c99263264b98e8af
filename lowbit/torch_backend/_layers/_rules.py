"""The torch functions that keep a `PackedWeight` packed.

Each rule takes the function's own arguments. Where it gives NotImplemented, the function runs on
the dequantized values instead.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from lowbit._arguments import is_int
from lowbit.quantization import QTensor, Scheme
from lowbit.torch_backend import _internals, _state
from lowbit.torch_backend._layers._multiplying import multiply, multiply_groups, traced_groups
from lowbit.torch_backend._layers._weight import RULES, PackedWeight, ReadOnly, refuse_write

aten = torch.ops.aten
_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def _rule(*functions: object) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def _is_packed(value: object, ndim: int) -> bool:
    return isinstance(value, PackedWeight) and value.ndim == ndim


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, ReadOnly)


# Writes that never reach an operator.


@_rule(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(target: Tensor, source: Tensor) -> None:
    if isinstance(target, ReadOnly):
        refuse_write("setting its .data")
    target.data = source.clone()


@_rule(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _requires_grad(weight: Tensor, requires_grad: bool = True) -> Any:
    if requires_grad and not _state.is_traced():
        refuse_write("training it")
    return NotImplemented


@_rule(Tensor.apply_, Tensor.map_, Tensor.map2_)
def _map(target: Tensor, *args: Any) -> Any:
    """These read memory by its address, and a packed weight has none."""
    if isinstance(target, ReadOnly):
        refuse_write("mapping a function over it")
    *sources, function = args
    method: Any = Tensor.map_ if len(sources) == 1 else Tensor.map2_
    return method(target, *[source.clone() for source in sources], function)


@_rule(Tensor.__dlpack__)
def _dlpack(*_: object, **__: object) -> None:
    raise BufferError("a packed weight has no values in memory to share: dequantize() it first")


# Products.


@_rule(functional.linear)
def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not (_is_dense(input) and _is_packed(weight, 2)):
        return NotImplemented
    return multiply(input, weight.stored, bias, weight.is_transposed)


@_rule(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(a: Any = None, b: Any = None, **others: object) -> Any:
    if others:
        return NotImplemented
    if _is_packed(b, 2):
        return _linear(a, b.swapped())
    if _is_packed(a, 2) and _is_dense(b):
        return _linear(b, a) if b.ndim == 1 else _linear(b.mT, a).mT.contiguous()
    return _bmm(a, b)


@_rule(torch.mm, Tensor.mm, aten.mm.default)
def _mm(a: Any = None, b: Any = None, *rest: object, **others: object) -> Any:
    return _matmul(a, b) if not (rest or others) and a.ndim == b.ndim == 2 else NotImplemented


@_rule(torch.addmm, aten.addmm.default)
def _addmm(bias: Any = None, x: Any = None, w: Any = None, *rest: object, **others: object) -> Any:
    if rest or others or not _is_packed(w, 2) or x.ndim != 2 or bias.shape != w.shape[1:]:
        return NotImplemented
    return _linear(x, w.swapped(), bias)


@_rule(torch.bmm, Tensor.bmm)
def _bmm(a: Any = None, b: Any = None, *rest: object, **others: object) -> Any:
    if rest or others or not a.ndim == b.ndim == 3 or a.shape[0] != b.shape[0] or not len(a):
        return NotImplemented
    if _is_packed(a, 3) and _is_dense(b):
        return _bmm(b.mT, a.swapped()).mT.contiguous()
    if not (_is_dense(a) and _is_packed(b, 3)):
        return NotImplemented
    count, rows, _ = a.shape
    ends = torch.arange(1, count + 1, device="cpu") * rows
    return _grouped(a.flatten(0, 1), b, ends).unflatten(0, (count, rows))


def _grouped(x: Any, stack: Any, offs: Any = None, **others: object) -> Any:
    is_plain = offs is not None and all(each is None for each in others.values())
    if not (is_plain and _is_dense(x) and x.ndim == 2 and _is_packed(stack, 3)):
        return NotImplemented
    if offs.shape != stack.shape[:1]:
        raise ValueError(f"offs must have an end for each of {len(stack)} groups, got {offs.shape}")
    is_in_out = not stack.is_transposed
    if _state.is_traced() or x.is_meta:
        return traced_groups(x, stack.stored, offs, is_in_out)
    return multiply_groups(x, lambda index: stack.expert(index).stored, offs.tolist(), is_in_out)


def add_grouped_products() -> None:
    """torch's has had two names, and transformers, once it is imported, has one of its own."""
    if hasattr(functional, "grouped_mm"):
        _rule(functional.grouped_mm)(_grouped)
    with contextlib.suppress(_internals.MissingInternal):
        _rule(_internals.grouped_mm)(_grouped)
    if hasattr(torch.ops.transformers, "grouped_mm_fallback"):
        operator = torch.ops.transformers.grouped_mm_fallback
        _rule(operator, operator.default)(_grouped)


# Views and rows.


@_rule(aten.detach.default, aten.alias.default)
def _alias(weight: Any) -> Any:
    if not isinstance(weight, PackedWeight):
        return NotImplemented
    return PackedWeight.of(weight.stored, weight.is_transposed)


@_rule(Tensor.T.__get__, Tensor.t, torch.t)  # type: ignore[attr-defined]
def _t(input: Any) -> Any:
    return input.swapped() if _is_packed(input, 2) else NotImplemented


@_rule(aten.t.default)
def _new_t(weight: Any) -> Any:
    """Autograd writes to what an operator returns, so it can't be one that is kept."""
    return _alias(weight.swapped()) if _is_packed(weight, 2) else NotImplemented


@_rule(Tensor.mT.__get__, Tensor.transpose, torch.transpose)  # type: ignore[attr-defined]
def _transpose(input: Any, dim0: int = -2, dim1: int = -1) -> Any:
    axes = {each - input.ndim if each >= 0 else each for each in (dim0, dim1)}
    is_last_two = isinstance(input, PackedWeight) and input.ndim > 1 and axes == {-2, -1}
    return input.swapped() if is_last_two else NotImplemented


@_rule(Tensor.__getitem__)
def _index(weight: Any, index: Any) -> Any:
    if not isinstance(weight, PackedWeight):
        return NotImplemented
    is_indices = _is_dense(index) and index.dtype in (torch.int32, torch.int64)
    is_rows = isinstance(index, slice) or (is_indices and index.ndim == 1)
    if weight.ndim == 3 and (is_int(index) or (is_indices and index.ndim == 0)):
        if not _state.is_traced():
            return weight.expert(int(index))
    elif not is_rows or weight.ndim < 2 + weight.is_transposed:
        return NotImplemented if _state.is_traced() else _index_as_qtensor(weight, index)
    return PackedWeight.of(weight.stored[index], weight.is_transposed)


def _index_as_qtensor(weight: PackedWeight, index: Any) -> Any:
    for item in index if isinstance(index, tuple) else (index,):
        # A table of indices is a lookup of values. To torch, uint8 is a mask.
        if isinstance(item, Tensor) and (item.ndim > 1 or item.dtype == torch.uint8):
            return NotImplemented
        if isinstance(item, list) and not all(map(is_int, item)):
            return NotImplemented
    try:
        return PackedWeight.of(weight.qtensor[index])
    except IndexError:  # It picks columns, or cuts a block.
        return NotImplemented


@_rule(torch.unbind, Tensor.unbind)
def _unbind(input: Any, dim: int = 0) -> Any:
    """A loop over a tensor calls it."""
    if dim != 0 or not isinstance(input, PackedWeight) or input.ndim < 2 or _state.is_traced():
        return NotImplemented
    if input.ndim == 2:
        return tuple(map(PackedWeight.of, input.qtensor))
    return tuple(map(input.expert, range(len(input))))


@_rule(functional.embedding)
def _embedding(
    input: Tensor, weight: Any, padding_idx: object = None, max_norm: object = None, **_: object
) -> Any:
    if max_norm is not None or not _is_packed(weight, 2) or weight.is_transposed:
        return NotImplemented
    # An embedding refuses the negative indices that indexing takes.
    rows = torch.arange(len(weight), device=weight.device).index_select(0, input.flatten())
    return weight.stored[rows].dequantize().reshape(*input.shape, weight.shape[1])


@_rule(Tensor.to)
def _to(weight: Any, *args: Any, **options: Any) -> Any:
    """Another device keeps it packed, as for a QTensor. Another dtype gives the values."""
    if not isinstance(weight, PackedWeight) or options.get("copy"):
        return NotImplemented
    like = torch.empty(0, dtype=weight.dtype, device=weight.device).to(*args, **options)
    if like.dtype == weight.dtype and like.device != weight.device:
        return PackedWeight.of(weight.stored.to(like.device), weight.is_transposed)
    return NotImplemented


@_rule(Tensor.data_ptr)
def _data_ptr(weight: Any) -> int:
    """Programs compare these, to find tied weights."""
    return (weight.stored.codes if isinstance(weight, PackedWeight) else weight._dense).data_ptr()


@_rule(Tensor.tolist)
def _tolist(weight: ReadOnly) -> Any:
    return weight._read().tolist()


@_rule(Tensor.numpy)
def _numpy(weight: ReadOnly, **options: bool) -> Any:
    values = weight._read().numpy(**options)
    values.flags.writeable = False
    return values


@_rule(Tensor.__array__)
def _array(weight: ReadOnly, dtype: Any = None) -> Any:
    return _numpy(weight) if dtype is None else _numpy(weight).astype(dtype, copy=False)


# Joining and splitting, which transformers does to a file's weights as it loads them.


@_rule(torch.stack)
def _stack(tensors: Sequence[Any], dim: int = 0, **others: object) -> Any:
    if others or dim != 0 or not _are_alike(tensors):
        return NotImplemented
    q = QTensor.stack([each.stored for each in tensors])
    if q.global_scale is not None and bool((q.global_scale == q.global_scale.flatten()[0]).all()):
        q = _with_scales(q, q.stored_scales, q.scheme, q.global_scale.flatten()[0].clone())
    return PackedWeight.of(q, tensors[0].is_transposed)


@_rule(torch.cat)
def _cat(tensors: Sequence[Any], dim: int = 0, **others: object) -> Any:
    if others or not _are_alike(tensors):
        return NotImplemented
    pieces = [each.stored for each in tensors]
    first = pieces[0].global_scale
    if first is not None and not all(torch.equal(first, each.global_scale) for each in pieces):
        pieces = list(map(_without_global_scale, pieces))
    try:
        joined = QTensor.concatenate(pieces, _stored_axis(tensors[0], dim))
    except ValueError:  # The seam would cut a block.
        return NotImplemented
    return PackedWeight.of(joined, tensors[0].is_transposed)


@_rule(torch.split, Tensor.split)
def _split(tensor: Any, split_size_or_sections: Any = None, dim: int = 0, **others: object) -> Any:
    if others or not isinstance(tensor, PackedWeight):
        return NotImplemented
    line = torch.empty(tensor.shape[dim], device="meta")
    ends = list(itertools.accumulate(map(len, line.split(split_size_or_sections))))
    before = [slice(None)] * _stored_axis(tensor, dim)
    try:
        pieces = [tensor.stored[(*before, slice(*span))] for span in zip([0, *ends], ends)]
    except IndexError:  # A cut would pass through a block.
        return NotImplemented
    return tuple(PackedWeight.of(piece, tensor.is_transposed) for piece in pieces)


@_rule(torch.chunk, Tensor.chunk)
def _chunk(input: Any, chunks: int, dim: int = 0) -> Any:
    return _split(input, -(-input.shape[dim] // chunks), dim)


def _are_alike(tensors: Sequence[Any]) -> bool:
    if _state.is_traced() or not all(isinstance(each, PackedWeight) for each in tensors):
        return False
    kinds = {(each.scheme, each.dtype, each.is_transposed) for each in tensors}
    return len(kinds) == 1 and tensors[0].ndim > 1


def _stored_axis(weight: PackedWeight, dim: int) -> int:
    axes = list(range(weight.ndim))
    return [*axes[:-2], axes[-1], axes[-2]][dim] if weight.is_transposed else axes[dim]


def _without_global_scale(q: QTensor[Any]) -> QTensor[Tensor]:
    """The same codes with float32 scales, which can be joined to any others."""
    factor: Any = q.global_scale
    factor = factor.reshape(*factor.shape, *[1] * (q.ndim - factor.ndim))
    return _with_scales(q, q.scales * factor, Scheme(q.scheme.element, q.scheme.block), None)


def _with_scales(
    q: QTensor[Tensor], scales: Tensor, scheme: Scheme, global_scale: Tensor | None
) -> QTensor[Tensor]:
    return QTensor(q.codes, scales, scheme, q.shape, global_scale=global_scale, dtype=q.dtype)
