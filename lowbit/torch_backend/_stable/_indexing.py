"""torch's operators that make, view, copy, move or scatter elements."""

from __future__ import annotations

import contextlib
import functools
import math
import operator as python_operator
from typing import Any

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing

from lowbit.stable._numbers import Complex, Number, Real, from_plain, number, rearranged, where
from lowbit.stable._rules import order, scatters
from lowbit.torch_backend._stable._pointwise import numbers, scaled
from lowbit.torch_backend._stable._registry import adapts, axis_of, handles, mapped
from lowbit.torch_backend._stable._storage import (
    PRECISION,
    Stored,
    converted,
    fitted,
    from_number,
    is_float,
    packed,
    to_number,
    unpacked,
    with_bits,
    wrap,
)
from lowbit.torch_backend._state import is_readable
from lowbit.torch_backend._tensors import TENSORS

aten = torch.ops.aten

# How the exponents follow a view that is not simply the same view of them.
_EXPONENT_VIEWS: dict[Any, Any] = {
    aten.view_as_real.default: unpacked,
    aten.view_as_complex.default: packed,
    aten._conj.default: aten.alias.default,
    aten._neg_view.default: aten.alias.default,
}


def view(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, *rest = args
    if not isinstance(x, Stored):
        return NotImplemented
    conj, neg = x.is_conj(), x.is_neg()
    if operator in _EXPONENT_VIEWS:
        conj ^= operator is aten._conj.default
        neg ^= operator is aten._neg_view.default
        follow = _EXPONENT_VIEWS[operator]
        m = (follow if follow is aten.alias.default else operator)(x._mantissa)
        e = follow(x._exponent)
    else:
        m, e = operator(x._mantissa, *rest, **kwargs), operator(x._exponent, *rest, **kwargs)
    several = isinstance(m, (list, tuple))
    # Even in inference mode, a view shares the version counter of a base that has one.
    counted = torch.is_inference_mode_enabled() and not x.is_inference()
    with torch.inference_mode(False) if counted else contextlib.nullcontext():
        views = list(map(wrap, m, e)) if several else [wrap(m, e)]
    views = [with_bits(each, conj, neg) for each in views]
    result = views if several else views[0]
    if is_readable(x._mantissa):
        return result
    return return_and_correct_aliasing(operator, args, kwargs, result)


handles("_unsafe_view unsafe_split unsafe_split_with_sizes")(view)


@handles("view.dtype")
def _view_bits(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args[1] is args[0].dtype:
        return view(aten.alias.default, args[:1], {})
    raise TypeError("view(dtype) reads the bits of plain floats: call .to_array() first")


def rebind(x: Any, m: torch.Tensor, e: torch.Tensor) -> Any:
    """Gives the STensor `x` other contents, of any shape."""
    x._mantissa, x._exponent, x._stable_dims = m, e, ()
    with torch._C._DisableTorchDispatch():
        meta = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            storage = wrap(m, e).untyped_storage()
            aten.set_.source_Storage_storage_offset(
                x, storage, m.storage_offset(), m.shape, m.stride()
            )
        finally:
            torch._C._set_meta_in_tls_dispatch_include(meta)
    return x


def view_in_place(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x = args[0]
    if not isinstance(x, Stored) or operator.overloadpacket is aten.set_:
        if operator is aten.set_.source_Tensor and all(isinstance(y, Stored) for y in args):
            return rebind(x, args[1]._mantissa.detach(), args[1]._exponent.detach())
        raise TypeError(f"{operator} cannot share memory between an STensor and plain floats")
    rest = mapped(lambda y: y._mantissa if isinstance(y, Stored) else y, args[1:])
    before = x._mantissa.untyped_storage().nbytes() // x._mantissa.element_size()
    m, e = (operator(aten.alias(part), *rest, **kwargs) for part in (x._mantissa, x._exponent))
    after = m.untyped_storage().nbytes() // m.element_size()
    if after > before:  # New memory must hold numbers, whichever they are.
        zero = converted(m.new_zeros(()), m.dtype)
        m.as_strided((after - before,), (1,), before).copy_(zero._mantissa)
        e.as_strided((after - before,), (1,), before).copy_(zero._exponent)
    return rebind(x, m, e)


def _like(target: Any, source: torch.Tensor) -> Any:
    """`source` as an STensor whose parts can be copied to those of `target`."""
    if target.is_conj() or target.is_neg():
        value = to_number(converted(source, target.dtype))
        value = value.conj() if target.is_conj() else value
        return from_number(-value if target.is_neg() else value, PRECISION[target.dtype])
    same = isinstance(source, Stored) and source.dtype is target.dtype
    ready = same and not source.is_conj() and not source.is_neg()
    return source if ready else converted(source, target.dtype)


def plain_write_error(operator: Any, dtype: torch.dtype) -> OverflowError:
    return OverflowError(
        f"{operator} writes to a plain tensor, and some values do not fit its {dtype}: make the "
        "target an STensor, or write .to_array() to accept inf and 0"
    )


def write(operator: Any, target: Any, source: Any) -> Any:
    if isinstance(target, Stored):
        source = _like(target, source)
        target._mantissa.copy_(source._mantissa)
        target._exponent.copy_(source._exponent)
    elif not isinstance(source, Stored):
        target.copy_(source)
    elif target.dtype in PRECISION:
        target.copy_(
            fitted(to_number(source), target.dtype, plain_write_error(operator, target.dtype))
        )
    else:
        target.copy_(source.to(target.dtype))
    return target


handles("copy_")(lambda operator, args, kwargs: write(operator, *args[:2]))


@handles("copy")
def _copy(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return write(operator, torch.empty_like(args[0]), args[1])


@handles("index_put_ _index_put_impl_")
def _index_put_(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    target, indices, values, *flags = args
    if any(flags[:1]) or not isinstance(target, Stored):
        return write(operator, target, aten.index_put(target, indices, values, *flags[:1]))
    values = _like(target, values)
    aten.index_put_(target._mantissa, indices, values._mantissa)
    aten.index_put_(target._exponent, indices, values._exponent)
    return target


@handles("_to_copy clone")
def _to_copy(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, options = args[0], dict(kwargs)
    dtype = options.pop("dtype", None) or x.dtype
    if dtype is torch.bool:
        return operator(x._mantissa, **kwargs)
    if dtype not in PRECISION:
        return NotImplemented
    if dtype is not x.dtype or x.is_conj() or x.is_neg():
        x = converted(x, dtype)
    return wrap(operator(x._mantissa, **options), operator(x._exponent, **options))


@handles(
    "empty_like zeros_like ones_like new_empty new_empty_strided new_zeros new_ones rand_like "
    "randn_like randint_like.default randint_like.low_dtype"
)
def _made_like(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    made = operator(args[0]._mantissa, *args[1:], **kwargs)
    if not is_float(made):
        return made
    if "empty" in operator.__name__:
        made.zero_()
    if made.is_contiguous() and operator is not aten.new_empty_strided.default:
        return converted(made, made.dtype)
    integer = torch.int64 if made.is_complex() else torch.int32
    exponent = made.new_empty_strided(made.shape, made.stride(), dtype=integer)
    return write(operator, wrap(made, exponent), made)


@handles("_new_zeros_with_same_feature_meta")
def _room_for_tangents(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    m = operator(*(x._mantissa if isinstance(x, Stored) else x for x in args), **kwargs)
    whole = m.as_strided((m.untyped_storage().nbytes() // m.element_size(),), (1,), 0)
    return converted(whole, m.dtype).as_strided(m.shape, m.stride(), m.storage_offset())


@handles("full_like new_full")
def _filled(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    dtype = kwargs.get("dtype") or args[0].dtype
    if dtype not in PRECISION:
        return operator(args[0]._mantissa, *args[1:], **kwargs)
    return _made_like(operator, (*args[:-1], 0), kwargs).fill_(args[-1])


@handles("fill")
def _fill(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    x, value = args
    if not isinstance(value, torch.Tensor):
        value = from_number(number(value, to_number(x)), PRECISION[x.dtype])
    elif value.ndim:
        raise RuntimeError(f"fill_ takes a value of 0 dimensions, got one of {value.ndim}")
    if not is_float(x):
        return NotImplemented
    return converted(value.to(x.device).expand(x.shape), x.dtype)


handles("zero")(lambda operator, args, kwargs: torch.zeros_like(args[0]))


def _moved(fills: bool, operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs the operator on the mantissas, and again on the exponents."""
    operands: list[Any] = []
    mapped(lambda x: operands.append(x) if isinstance(x, (Real, Complex)) else None, args)

    def move(*parts: Any) -> Any:
        rest = iter(parts)
        arguments = mapped(lambda x: next(rest) if isinstance(x, (Real, Complex)) else x, args)
        return operator(*arguments, **kwargs)

    result = rearranged(move, *operands, fills=fills)
    if isinstance(result, Real):
        result.fresh = True
    return result


adapts(
    "index _unsafe_index index_select gather take masked_select embedding flip roll rot90 repeat "
    "index_copy masked_scatter slice_scatter select_scatter diagonal_scatter "
    "pixel_shuffle pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d "
    "reflection_pad3d replication_pad1d replication_pad2d replication_pad3d scatter.src "
    "alias_copy view_copy.default permute_copy transpose_copy t_copy expand_copy squeeze_copy "
    "unsqueeze_copy diagonal_copy narrow_copy slice_copy select_copy unfold_copy unbind_copy "
    "split_copy split_with_sizes_copy",
    with_operator=True,
)(functools.partial(_moved, False))
adapts(
    "tril triu diag_embed select_backward slice_backward diagonal_backward",
    with_operator=True,
)(functools.partial(_moved, True))
adapts("as_strided_scatter", complex=False, with_operator=True)(functools.partial(_moved, False))


@adapts("cat stack block_diag", with_operator=True)
def _joined(operator: Any, operands: Any, *args: Any) -> Any:
    return _moved(operator is aten.block_diag.default, operator, numbers(*operands), *args)


@adapts("constant_pad_nd", with_operator=True)
def _pad(operator: Any, x: Number, pad: Any, value: Any = 0) -> Any:
    padded = _moved(True, operator, x, pad)
    if value == 0:
        return padded
    return where(operator(torch.ones_like(x.real.mantissa, dtype=torch.bool), pad), padded, value)


@adapts("index_fill")
def _index_fill(x: Any, dim: int, index: Any, value: Any) -> Any:
    if not isinstance(x, (Real, Complex)):
        return NotImplemented
    unmarked = torch.zeros_like(x.real.mantissa, dtype=torch.bool)
    return where(unmarked.index_fill(dim, index, True), value, x)


_COMBINE: dict[str, Any] = {
    "prod": python_operator.mul,
    "multiply": python_operator.mul,
    "amax": order.maximum,
    "amin": order.minimum,
}
_IDENTITY = {"prod": 1, "amax": -math.inf, "amin": math.inf}


def _places(x: Number) -> torch.Tensor:
    return TENSORS._arange(math.prod(x.shape), x.real.mantissa).view(x.shape)


def _scatter(x: Number, places: Any, updates: Any, reduce: str, include_self: bool = True) -> Any:
    """Each of `updates` goes to the element of `x` that its entry of `places` numbers."""
    index, flat = places.reshape(-1), x.reshape((math.prod(x.shape),))
    updates = number(updates, x).broadcast_to(places.shape).reshape(index.shape)
    if reduce == "mean" or not include_self:
        ones = torch.ones_like(index)
        counts = TENSORS._scatter(index.new_zeros(flat.shape), index, ones, False)
        flat = flat if include_self else where(counts > 0, _IDENTITY.get(reduce, 0), flat)
    if reduce in _COMBINE:
        return scatters.scatter_reduce(_COMBINE[reduce], flat, index, updates).reshape(x.shape)
    if reduce not in ("sum", "add", "mean"):
        raise RuntimeError(f"reduce must be sum, prod, mean, amax or amin, got {reduce!r}")
    flat = scatters.scatter_add(flat, index, updates)
    if reduce == "mean":
        flat = flat / (counts + int(include_self)).clamp(min=1)
    return flat.reshape(x.shape)


@adapts("scatter_add scatter_reduce scatter.reduce scatter.value_reduce")
def _scatter_along(
    x: Number, dim: int, index: Any, source: Any, reduce: str = "sum", include_self: bool = True
) -> Any:
    if index.numel() == 0:
        return x
    if isinstance(source, (Real, Complex)) and source.ndim:
        source = source[tuple(slice(size) for size in index.shape or (1,))]
        index = index.reshape(index.shape or (1,))
    return _scatter(x, _places(x).gather(dim, index), source, reduce, include_self)


@adapts("scatter.value")
def _scatter_value(x: Number, dim: int, index: Any, value: Any) -> Any:
    unmarked = torch.zeros_like(x.real.mantissa, dtype=torch.bool)
    return where(unmarked.scatter(dim, index, True), value, x)


@adapts("index_add index_reduce")
def _index_add(
    x: Number, dim: int, index: Any, source: Number, reduce: str = "sum", **options: Any
) -> Any:
    places = _places(x).reshape(x.shape or (1,)).index_select(axis_of(dim, x.ndim), index)
    if (source.shape or (1,)) != places.shape:
        raise RuntimeError(f"source must have the shape {tuple(places.shape)}, got {source.shape}")
    return _scatter(x, places, scaled(source, options.pop("alpha", 1)), reduce, **options)


@adapts("index_put _unsafe_index_put", with_operator=True)
def _index_put(operator: Any, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if not isinstance(x, (Real, Complex)):
        return NotImplemented
    if not accumulate:
        return _moved(False, operator, x, indices, number(values, x))
    places, values = aten.index(_places(x), indices), number(values, x)
    return _scatter(
        x, places, values.reshape(values.shape[max(0, values.ndim - places.ndim) :]), "sum"
    )


@adapts("put", with_operator=True)
def _put(operator: Any, x: Number, index: Any, source: Number, accumulate: bool = False) -> Any:
    if not accumulate:
        return _moved(False, operator, x, index, source)
    return _scatter(x, _places(x).take(index), source.reshape(index.shape), "sum")


@adapts("max_pool2d_with_indices_backward")
def _max_pool_backward(grad: Number, x: Number, *settings: Any) -> Any:
    index = settings[-1].flatten(-2)
    zeros = from_plain(TENSORS, torch.zeros_like(x.real.mantissa).flatten(-2))
    return _scatter_along(zeros, -1, index, grad.reshape(index.shape)).reshape(x.shape)
