"""Finds what to do for each of torch's operators: a rule, another form of one, or plain floats.

``s.exp()`` has a rule. ``s.exp_()`` and ``torch.exp(s, out=t)`` have none of their own, so they run
that of `exp` and store its result. ``torch.special.bessel_j0(s)`` has no rule in any form: it runs
on float64 if every value fits that, and otherwise is an error, or NaN in traced code.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowbit.stable._errors import ExponentOverflow, exponent_overflow, no_rule
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, Operator
from lowbit.torch_backend._stable import _indexing, _linalg, _reductions, _shortcuts, _storage  # noqa: F401
from lowbit.torch_backend._stable._registry import HANDLERS, Handler, mapped, promoted, run_plainly
from lowbit.torch_backend._stable._storage import PRECISION, Stored, float_tensors, to_number
from lowbit.torch_backend._state import is_readable
from lowbit.torch_backend._tensors import TENSORS

aten = torch.ops.aten

# Their results depend on the dtype, or they have no float64 kernel.
_DTYPE_BOUND = str.split(
    "nextafter nan_to_num linalg_pinv linalg_lstsq hash_tensor histc histogram "
    "_histogramdd_bin_edges _histogramdd_from_bin_cts _histogramdd_from_bin_tensors "
    "mkldnn_rnn_layer mkldnn_rnn_layer_backward _ctc_loss _ctc_loss_backward quantize_per_tensor "
    "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask"
)
# For an infinite order they look for the difference that equals the rounded distance.
_FIND_THEIR_RESULT = ("_cdist_backward", "_pdist_backward")
# They overwrite all of their first argument.
_DRAWS = str.split(
    "uniform_ normal_ bernoulli_ random_ exponential_ cauchy_ geometric_ log_normal_"
)
# What autograd does with a leaf's gradient.
_ACCUMULATING = {aten.detach.default, aten.clone.default, aten.new_empty_strided.default}
_ACCUMULATING |= {aten.add.Tensor, aten.add_.Tensor, aten.copy_.default}


def _name(operator: Operator) -> str:
    return operator.overloadpacket.__name__


def _written(operator: Operator) -> list[torch.Argument]:
    arguments = _internals.schema_of(operator).arguments
    return [a for a in arguments if a.alias_info and a.alias_info.is_write]


def _targets(operator: Operator, args: Args, kwargs: Kwargs) -> list[Tensor]:
    names = (a.name for a in _internals.schema_of(operator).arguments)
    given = dict(zip(names, args), **kwargs)
    written = [a.name for a in _written(operator)]
    if _name(operator) == "native_batch_norm" and given["training"]:  # Its schema does not say.
        written += ["running_mean", "running_var"]
    return float_tensors(map(given.get, written))


def on_plain_floats(operator: Operator, /, *args: object, **kwargs: Any) -> object:
    """For an operator without a scale rule."""
    floats = float_tensors((*args, *kwargs.values()))
    targets = _targets(operator, args, kwargs)
    asked, scalars = kwargs.get("dtype"), (x for x in args if isinstance(x, float))
    widen = (
        operator.namespace == "aten"
        and _name(operator) not in _DTYPE_BOUND
        and not (_name(operator) in _FIND_THEIR_RESULT and math.inf in scalars)
        and torch.Tag.nondeterministic_seeded not in operator.tags
        and all(x.layout is torch.strided for x in floats)
        and kwargs.get("layout") in (None, torch.strided)
    )
    wide = TENSORS._widest(floats[0])
    copies: dict[int, Tensor] = {}
    lost = []

    def widened(dtype: torch.dtype) -> torch.dtype:
        return dtype if not widen else wide.to_complex() if dtype.is_complex else wide

    def operand(x: object) -> object:
        if not _storage.is_float(x):
            return x
        if id(x) not in copies:
            dtype = widened(x.dtype)
            if not isinstance(x, Stored):
                copies[id(x)] = x.to(dtype)
            elif x is args[0] and _name(operator) in _DRAWS:
                copies[id(x)] = torch.empty_like(x._mantissa)
            else:
                plain = _storage.to_plain(to_number(x), dtype)
                lost.append(_storage.unfit(to_number(x), plain, normal=widen))
                if is_readable(plain) and lost[-1].any():
                    raise no_rule(str(operator), str(dtype).removeprefix("torch."))
                copies[id(x)] = plain
        return copies[id(x)]

    options = mapped(operand, kwargs)
    if asked in PRECISION:
        options["dtype"] = widened(asked)
    results = run_plainly(operator, *mapped(operand, args), **options)
    precision = PRECISION[asked] if asked in PRECISION else promoted(floats)
    originals = {id(copies[id(x)]): x for x in targets}

    def spoiled(x: Tensor) -> Tensor:
        for mask in lost:
            if not is_readable(mask):
                pointwise = torch.Tag.pointwise in operator.tags
                x = torch.where(mask if pointwise else mask.any(), torch.nan, x)
        return x

    def result(x: object) -> object:
        if id(x) in originals:
            return originals[id(x)]
        if not _storage.is_float(x):
            return x
        if x.layout is not torch.strided:
            return x.to(precision.to_complex() if x.is_complex() else precision)
        own = precision if widen else PRECISION[x.dtype]
        return _storage.from_number(to_number(spoiled(x)), own)

    for target in targets:
        new = copies[id(target)]
        if new is not target:
            _store(operator, target, _storage.converted(spoiled(new), target.dtype), resize=True)
    return mapped(result, results)


def _store(operator: Operator, target: Tensor, value: Tensor, resize: bool) -> Tensor:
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
    return _indexing.write(operator, target, value)


def _signature(operator: Operator, without: Sequence[str] = ()) -> list[tuple[str, bool]]:
    arguments = _internals.schema_of(operator).arguments
    return [(str(a.type), a.kwarg_only) for a in arguments if a.name not in without]


def _through_pure_form(operator: Operator) -> Handler | None:
    """For the in-place or `out=` form of an operator that has a rule."""
    written, first = _written(operator), _internals.schema_of(operator).arguments[:1]
    outs = [a.name for a in written if a.kwarg_only]
    if not outs and [a.name for a in written] != [a.name for a in first]:
        return None
    packet = getattr(aten, _name(operator) if outs else _name(operator).removesuffix("_"), None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    wanted = _signature(operator, outs)
    pure = next((f for f in forms if _signature(f) == wanted and not _written(f)), None)
    if pure is None or _ruled(pure) is None:
        return None
    resizes = bool(outs) or operator is aten.addbmm_.default  # As torch's own does.

    def handler(operator: Operator, /, *args: Any, **kwargs: Any) -> object:
        targets = [kwargs[name] for name in outs] or args[:1]
        options = {name: x for name, x in kwargs.items() if name not in outs}
        floats = float_tensors((*args, *options.values()))
        if not floats or any(isinstance(x, list) for x in targets):
            return NotImplemented
        values = dispatch(pure, mapped(_storage.as_stensor, args) if outs else args, options)
        values = values if isinstance(values, tuple) else (values,)
        stored = [_store(operator, *pair, resize=resizes) for pair in zip(targets, values)]
        return tuple(stored) if len(stored) > 1 else stored[0]

    return handler


def _ruled(operator: Operator) -> Handler | None:
    if operator.namespace != "aten":
        return None
    exact = HANDLERS.get(operator.__name__)
    if exact or any(a.kwarg_only for a in _written(operator)):
        return exact
    return HANDLERS.get(_name(operator))


@functools.cache
def _handler(operator: Operator) -> Handler:
    if operator.namespace == "prims":
        return lambda operator, /, *args, **kwargs: operator.impl_aten(*args, **kwargs)
    if _internals.has_kernel_for(operator.name(), "CompositeImplicitAutograd"):
        # These come this far only where autograd is off, as in inference mode.
        return type(operator).decompose
    found = _ruled(operator)
    if found is None and operator.namespace == "aten":
        if torch.Tag.inplace_view in operator.tags:
            return _indexing.view_in_place
        if operator.is_view:
            return _indexing.view
        found = _through_pure_form(operator) if _written(operator) else None
    return found or on_plain_floats


def _is_for_plain_leaf() -> bool:
    leaf = getattr(_internals.current_node(), "variable", None)
    return leaf is not None and not isinstance(leaf, Stored)


def _plain(x: object) -> object:
    return _storage.to_plain(to_number(x), x.dtype) if isinstance(x, Stored) else x


def dispatch(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if operator in _ACCUMULATING and _is_for_plain_leaf():
        # Gradients keep their scale all the way to a leaf, and only there become plain.
        return operator(*map(_plain, args), **kwargs)
    if operator in _shortcuts.OPERATIONS and len(args) == 2 and not kwargs:
        operation, ranks = _shortcuts.OPERATIONS[operator]
        suits = ranks is None or ranks == (args[0].ndim, args[1].ndim)
        if suits and (result := _shortcuts.shortcut(operation, *args)) is not None:
            return result
    try:
        result = _handler(operator)(operator, *args, **kwargs)
        return on_plain_floats(operator, *args, **kwargs) if result is NotImplemented else result
    except ExponentOverflow:
        raise exponent_overflow(str(operator)) from None
