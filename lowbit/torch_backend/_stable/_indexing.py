"""torch's operators that make, view, copy, move or scatter elements.

Most need no arithmetic: ``s[index]`` is that same index of the mantissas and of the exponents. A
scatter that adds does need it. There the operator's own indexing is first run on 0, 1, 2, ..., to
learn which element each update goes to, and then one rule serves them all.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from operator import mul
from typing import Any, Callable

import torch
from torch import Tensor

from lowbit.stable import _options
from lowbit.stable._numbers import Complex, Number, Real, from_plain, number, rearranged, where
from lowbit.stable._rules import order, scatters
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Operator
from lowbit.torch_backend._stable import _storage
from lowbit.torch_backend._stable._pointwise import Operand, mantissas, numbers, scaled
from lowbit.torch_backend._stable._registry import adapts, axis_of, handles, mapped
from lowbit.torch_backend._stable._storage import PRECISION, Stored, converted, to_number, wrap
from lowbit.torch_backend._state import is_readable
from lowbit.torch_backend._tensors import TENSORS

aten = torch.ops.aten

# The views of the mantissas and of the exponents, where those are not simply the same view.
_UNLIKE_VIEWS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "view_as_real.default": (aten.view_as_real.default, _storage.unpacked),
    "view_as_complex.default": (aten.view_as_complex.default, _storage.packed),
    "_conj.default": (aten.alias.default, aten.alias.default),
    "_neg_view.default": (aten.alias.default, aten.alias.default),
}


@handles("_unsafe_view unsafe_split unsafe_split_with_sizes")
def view(operator: Operator, x: Tensor, /, *rest: object, **kwargs: object) -> object:
    if not isinstance(x, Stored):
        return NotImplemented
    name = operator.__name__
    conj, neg = x.is_conj() ^ (name == "_conj.default"), x.is_neg() ^ (name == "_neg_view.default")
    of_mantissas, of_exponents = _UNLIKE_VIEWS.get(name, (operator, operator))
    m, e = of_mantissas(x._mantissa, *rest, **kwargs), of_exponents(x._exponent, *rest, **kwargs)
    several = isinstance(m, (list, tuple))
    # Even in inference mode, a view shares the version counter of a base that has one.
    counted = torch.is_inference_mode_enabled() and not x.is_inference()
    with torch.inference_mode(False) if counted else contextlib.nullcontext():
        views = list(map(wrap, m, e)) if several else [wrap(m, e)]
    if conj or neg:
        views = [_storage.with_bits(each, conj, neg) for each in views]
    result = views if several else views[0]
    if is_readable(x._mantissa):
        return result
    return _internals.correct_aliasing(operator, (x, *rest), kwargs, result)


@handles("view.dtype")
def _view_bits(operator: Operator, x: Stored, dtype: torch.dtype) -> object:
    if dtype is x.dtype:
        return view(aten.alias.default, x)
    raise TypeError("view(dtype) reads the bits of plain floats: call .to_array() first")


def rebind(x: Stored, m: Tensor, e: Tensor) -> Stored:
    """Gives the STensor `x` other contents, of any shape."""
    x._mantissa, x._exponent, x._stable_dims = m, e, ()
    with _internals.no_dispatch():
        meta = _internals.meta_is_included()
        _internals.include_meta(True)
        try:
            storage = wrap(m, e).untyped_storage()
            aten.set_.source_Storage_storage_offset(
                x, storage, m.storage_offset(), m.shape, m.stride()
            )
        finally:
            _internals.include_meta(meta)
    return x


def view_in_place(operator: Operator, x: Tensor, /, *rest: object, **kwargs: object) -> Stored:
    sets, source = operator.overloadpacket is aten.set_, rest[0] if rest else None
    if isinstance(x, Stored) and operator is aten.set_.source_Tensor and isinstance(source, Stored):
        return rebind(x, source._mantissa.detach(), source._exponent.detach())
    if sets or not isinstance(x, Stored):
        raise TypeError(f"{operator} cannot share memory between an STensor and plain floats")
    rest = mantissas(rest)
    before = x._mantissa.untyped_storage().nbytes() // x._mantissa.element_size()
    m, e = (operator(aten.alias(part), *rest, **kwargs) for part in (x._mantissa, x._exponent))
    after = m.untyped_storage().nbytes() // m.element_size()
    if after > before:  # New memory must hold numbers, whichever they are.
        zero = converted(m.new_zeros(()), m.dtype)
        m.as_strided((after - before,), (1,), before).copy_(zero._mantissa)
        e.as_strided((after - before,), (1,), before).copy_(zero._exponent)
    return rebind(x, m, e)


def _resolved(x: Tensor, dtype: torch.dtype) -> Stored:
    """An STensor of `dtype` that is just what its parts say. It may be `x` itself."""
    ready = x.dtype is dtype and not (x.is_conj() or x.is_neg())
    return x if ready and isinstance(x, Stored) else converted(x, dtype)


def _like(target: Stored, source: Tensor) -> Stored:
    """`source` as an STensor whose parts can be copied to those of `target`."""
    if target.is_conj() or target.is_neg():
        value = to_number(converted(source, target.dtype))
        value = value.conj() if target.is_conj() else value
        return _storage.from_number(-value if target.is_neg() else value, PRECISION[target.dtype])
    return _resolved(source, target.dtype)


@handles("copy_")
def write(operator: Operator, target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if isinstance(source, (int, float, complex)):
        wide = torch.complex128 if isinstance(source, complex) else torch.float64
        source = torch.tensor(source, dtype=wide, device="cpu")
    if isinstance(target, Stored):
        source = _like(target, source)
        target._mantissa.copy_(source._mantissa)
        target._exponent.copy_(source._exponent)
    elif not isinstance(source, Stored):
        target.copy_(source)
    elif target.dtype in PRECISION:
        error = OverflowError(
            f"{operator} writes to a plain tensor, and some values do not fit its {target.dtype}: "
            "make the target an STensor, or write .to_array() to accept inf and 0"
        )
        # Multiplied by 0.9 again and again, a subnormal stops falling, and never reaches 0.
        whole = _options.current() is not None and "batch_norm" not in operator.__name__
        whole = whole and PRECISION[target.dtype] is not torch.float16
        target.copy_(_storage.fitted(to_number(source), target.dtype, error, whole))
    else:
        target.copy_(source.to(target.dtype))
    return target


def store(operator: Operator, target: Tensor, value: Tensor, resize: bool) -> Tensor:
    if target.shape != value.shape:
        if not resize:
            raise RuntimeError(
                f"output with shape {list(target.shape)} doesn't match the broadcast shape "
                f"{list(value.shape)}"
            )
        target.resize_(value.shape)
    if not torch.can_cast(value.dtype, target.dtype):
        raise RuntimeError(
            f"result type {value.dtype} can't be cast to the desired output type {target.dtype}"
        )
    return write(operator, target, value)


handles("copy")(lambda operator, x, *rest: write(operator, torch.empty_like(x), *rest))
handles("zero")(lambda operator, x: torch.zeros_like(x))


@handles("index_put_ _index_put_impl_")
def _index_put_(
    operator: Operator, target: Tensor, indices: object, values: Tensor, *flags: bool
) -> Tensor:
    if any(flags[:1]) or not isinstance(target, Stored):
        return write(operator, target, aten.index_put(target, indices, values, *flags[:1]))
    values = _like(target, values)
    aten.index_put_(target._mantissa, indices, values._mantissa)
    aten.index_put_(target._exponent, indices, values._exponent)
    return target


@handles("_to_copy clone")
def _to_copy(operator: Operator, x: Stored, **options: Any) -> Tensor:
    dtype = options.pop("dtype", None) or x.dtype
    if dtype is torch.bool:
        return operator(x._mantissa, dtype=dtype, **options)
    if dtype not in PRECISION:
        return NotImplemented
    x = _resolved(x, dtype)
    return wrap(operator(x._mantissa, **options), operator(x._exponent, **options))


@handles(
    "empty_like zeros_like ones_like new_empty new_empty_strided new_zeros new_ones rand_like "
    "randn_like randint_like.default randint_like.low_dtype"
)
def _made_like(operator: Operator, x: Stored, *args: object, **kwargs: object) -> Tensor:
    made: Tensor = operator(x._mantissa, *args, **kwargs)
    if made.dtype not in PRECISION:
        return made
    if "empty" in operator.__name__:
        made.zero_()
    if made.is_contiguous() and operator is not aten.new_empty_strided.default:
        return converted(made, made.dtype)
    integer = torch.int64 if made.is_complex() else torch.int32
    exponent = made.new_empty_strided(made.shape, made.stride(), dtype=integer)
    return write(operator, wrap(made, exponent), made)


@handles("_new_zeros_with_same_feature_meta")
def _room_for_tangents(operator: Operator, *args: Tensor, **kwargs: int) -> Tensor:
    m = operator(*mantissas(args), **kwargs)
    whole = m.as_strided((m.untyped_storage().nbytes() // m.element_size(),), (1,), 0)
    return converted(whole, m.dtype).as_strided(m.shape, m.stride(), m.storage_offset())


@handles("full_like new_full")
def _filled(operator: Operator, x: Stored, *args: Any, **kwargs: object) -> Tensor:
    if (kwargs.get("dtype") or x.dtype) not in PRECISION:
        return operator(x._mantissa, *args, **kwargs)
    return _made_like(operator, x, *args[:-1], 0, **kwargs).fill_(args[-1])


@handles("fill")
def _fill(operator: Operator, x: Tensor, value: Tensor | complex) -> Stored:
    if not isinstance(value, Tensor):
        value = _storage.from_number(number(value, to_number(x)), PRECISION[x.dtype])
    elif value.ndim:
        raise RuntimeError(f"fill_ takes a value of 0 dimensions, got one of {value.ndim}")
    if not _storage.is_float(x):
        return NotImplemented
    return converted(value.to(x.device).expand(x.shape), x.dtype)


_FILLING = "tril triu diag_embed select_backward slice_backward diagonal_backward"
_LEAVE_ZEROS = {getattr(aten, name) for name in f"{_FILLING} block_diag constant_pad_nd".split()}


@adapts(
    "index _unsafe_index index_select gather take masked_select embedding flip roll rot90 repeat "
    "index_copy masked_scatter slice_scatter select_scatter diagonal_scatter "
    "pixel_shuffle pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d "
    "reflection_pad3d replication_pad1d replication_pad2d replication_pad3d scatter.src "
    "alias_copy view_copy.default permute_copy transpose_copy t_copy expand_copy squeeze_copy "
    "unsqueeze_copy diagonal_copy narrow_copy slice_copy select_copy unfold_copy unbind_copy "
    f"split_copy split_with_sizes_copy {_FILLING}",
    with_operator=True,
)
@adapts("as_strided_scatter", complex=False, with_operator=True)
def _moved(operator: Operator, *args: object, **kwargs: object) -> Any:
    """Runs the operator on the mantissas, and again on the exponents. A split gives a list."""
    operands: list[Number] = []
    mapped(lambda x: operands.append(x) if isinstance(x, (Real, Complex)) else None, args)

    def move(*parts: Tensor) -> Tensor | list[Tensor]:
        rest = iter(parts)
        arguments = mapped(lambda x: next(rest) if isinstance(x, (Real, Complex)) else x, args)
        return operator(*arguments, **kwargs)

    result = rearranged(move, *operands, fills=operator.overloadpacket in _LEAVE_ZEROS)
    if isinstance(result, Real):
        result.fresh = True
    return result


@adapts("cat stack block_diag", with_operator=True)
def _joined(operator: Operator, operands: Sequence[Operand], *args: int) -> Number:
    return _moved(operator, numbers(*operands), *args)


@adapts("constant_pad_nd", with_operator=True)
def _pad(operator: Operator, x: Number, pad: Sequence[int], value: complex = 0) -> Number:
    padded = _moved(operator, x, pad)
    if value == 0:
        return padded
    return where(operator(torch.ones_like(x.real.mantissa, dtype=torch.bool), pad), padded, value)


@adapts("index_fill scatter.value", _storage.is_float, with_operator=True)
def _fill_some(operator: Operator, x: Number, dim: int, index: Tensor, value: Operand) -> Number:
    unmarked = torch.zeros_like(x.real.mantissa, dtype=torch.bool)
    return where(operator.overloadpacket(unmarked, dim, index, True), value, x)


_COMBINE: dict[str, Callable[..., Number]] = {
    "prod": mul,
    "multiply": mul,
    "amax": order.maximum,
    "amin": order.minimum,
}
_IDENTITY = {"prod": 1, "amax": -math.inf, "amin": math.inf}


def _places(x: Number) -> Tensor:
    return x.arange(math.prod(x.shape)).view(x.shape)


def _scatter(
    x: Number, places: Tensor, updates: Operand, reduce: str = "sum", include_self: bool = True
) -> Number:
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
    x: Number, dim: int, index: Tensor, source: Operand, reduce: str = "sum", **options: bool
) -> Number:
    if index.numel() == 0:
        return x
    if isinstance(source, (Real, Complex)) and source.ndim:
        source = source[tuple(slice(size) for size in index.shape or (1,))]
        index = index.reshape(index.shape or (1,))
    return _scatter(x, _places(x).gather(dim, index), source, reduce, **options)


@adapts("index_add index_reduce")
def _index_add(
    x: Number, dim: int, index: Tensor, source: Number, reduce: str = "sum", **options: Any
) -> Number:
    places = _places(x).reshape(x.shape or (1,)).index_select(axis_of(dim, x.ndim), index)
    if (source.shape or (1,)) != places.shape:
        raise RuntimeError(f"source must have the shape {tuple(places.shape)}, got {source.shape}")
    return _scatter(x, places, scaled(source, options.pop("alpha", 1)), reduce, **options)


@adapts("index_put _unsafe_index_put", _storage.is_float, with_operator=True)
def _index_put(
    operator: Operator, x: Number, indices: object, given: Operand, accumulate: bool = False
) -> Number:
    values = number(given, x)
    if not accumulate:
        return _moved(operator, x, indices, values)
    places = aten.index(_places(x), indices)
    return _scatter(x, places, values.reshape(values.shape[max(0, values.ndim - places.ndim) :]))


@adapts("put", with_operator=True)
def _put(
    operator: Operator, x: Number, index: Tensor, source: Number, accumulate: bool = False
) -> Number:
    if not accumulate:
        return _moved(operator, x, index, source)
    return _scatter(x, _places(x).take(index), source.reshape(index.shape))


@adapts("max_pool2d_with_indices_backward")
def _max_pool_backward(grad: Number, x: Number, *settings: Any) -> Number:
    index = settings[-1].flatten(-2)
    zeros = from_plain(TENSORS, torch.zeros_like(x.real.mantissa).flatten(-2))
    return _scatter_along(zeros, -1, index, grad.reshape(index.shape)).reshape(x.shape)
