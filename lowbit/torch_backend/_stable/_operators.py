"""Finds what to do for each of torch's operators: a rule, another form of one, or plain floats.

``s.exp()`` has a rule. ``s.exp_()`` and ``torch.exp(s, out=t)`` have none of their own, so they run
that of `exp` and store its result. ``torch.special.bessel_j0(s)`` has no rule in any form, and is
left to `_plain`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from lowbit.stable._errors import ExponentOverflow, exponent_overflow
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, Operator
from lowbit.torch_backend._stable import (  # noqa: F401
    _cuda,
    _indexing,
    _linalg,
    _reductions,
    _shortcuts,
    _sparse,
    _storage,
    _user_rules,
    _windows,
)
from lowbit.torch_backend._stable._plain import on_plain_floats
from lowbit.torch_backend._stable._registry import (
    HANDLERS,
    Handler,
    is_composite,
    mapped,
    name_of,
    written,
)
from lowbit.torch_backend._stable._storage import Stored, float_tensors, to_number

aten = torch.ops.aten

# What autograd does with a leaf's gradient.
_ACCUMULATING = {aten.detach.default, aten.clone.default, aten.new_empty_strided.default}
_ACCUMULATING |= {aten.add.Tensor, aten.add_.Tensor, aten.copy_.default}


def _signature(operator: Operator, without: Sequence[str] = ()) -> list[tuple[str, bool]]:
    arguments = _internals.schema_of(operator).arguments
    return [(str(a.type), a.kwarg_only) for a in arguments if a.name not in without]


def _through_pure_form(operator: Operator) -> Handler | None:
    """For the in-place or `out=` form of an operator that has a rule."""
    changed, first = written(operator), _internals.schema_of(operator).arguments[:1]
    outs = [a.name for a in changed if a.kwarg_only]
    if not outs and [a.name for a in changed] != [a.name for a in first]:
        return None
    packet = getattr(aten, name_of(operator) if outs else name_of(operator).removesuffix("_"), None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    wanted = _signature(operator, outs)
    pure = next((f for f in forms if _signature(f) == wanted and not written(f)), None)
    if pure is None or not (_ruled(pure) or pure in _user_rules.RULES):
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
        stored = [_indexing.store(operator, *pair, resize=resizes) for pair in zip(targets, values)]
        return tuple(stored) if len(stored) > 1 else stored[0]

    return handler


def _ruled(operator: Operator) -> Handler | None:
    if operator.namespace != "aten":
        return None
    exact = HANDLERS.get(operator.__name__)
    if exact or any(a.kwarg_only for a in written(operator)):
        return exact
    return HANDLERS.get(name_of(operator))


def _one_by_one(operator: Operator, /, *args: object, **kwargs: object) -> object:
    """torch's own kernel for any device calls the ordinary operator on each tensor of the lists."""
    key = torch.DispatchKey.CompositeExplicitAutograd
    return _internals.keyed_runner_of(operator)(key, *args, **kwargs)


@functools.cache
def _handler(operator: Operator) -> Handler:
    if operator.namespace == "prims":
        return lambda operator, /, *args, **kwargs: operator.impl_aten(*args, **kwargs)
    if is_composite(operator):
        # These come this far only where autograd is off, as in inference mode.
        return type(operator).decompose
    found = _ruled(operator)
    if found is None and operator.namespace == "aten":
        if torch.Tag.inplace_view in operator.tags:
            return _indexing.view_in_place
        if name_of(operator).startswith("_foreach_"):
            return _one_by_one
        if operator.is_view:
            return _indexing.view
        found = _through_pure_form(operator) if written(operator) else None
    return found or on_plain_floats


def register_rule(op: object, rule: Handler) -> bool:
    known = _user_rules.register(op, rule)
    _handler.cache_clear()  # The in-place and `out=` forms follow.
    return known


def _plain(x: object) -> object:
    return _storage.to_plain(to_number(x), x.dtype) if isinstance(x, Stored) else x


def dispatch(operator: Operator, args: Args, kwargs: Kwargs) -> Any:
    if operator in _ACCUMULATING and _shortcuts.is_for_plain_leaf():
        # Gradients keep their scale all the way to a leaf, and only there become plain.
        return operator(*map(_plain, args), **kwargs)
    try:
        handler = _handler(operator)
        if _user_rules.applies(operator):
            handler = _user_rules.run
        elif any(map(_sparse.is_sparse, args)) and not is_composite(operator):
            handler = _sparse.by_rule
        result = handler(operator, *args, **kwargs)
        return on_plain_floats(operator, *args, **kwargs) if result is NotImplemented else result
    except ExponentOverflow:
        raise exponent_overflow(str(operator)) from None
