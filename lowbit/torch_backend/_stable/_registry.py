"""Which of torch's operators have a scale rule, and the ways to give one.

``@handles("equal")`` enters a function that gets the operator, and its arguments as they came.
``@adapts("sub")`` enters one on the rules' numbers: for ``s - t`` it gets a `Real` for each float
tensor, both in one precision, and the `Real` that it returns becomes an STensor. Either kind may
return NotImplemented, and the operator then runs on plain floats, if the values fit.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import torch

from lowbit.stable._numbers import Complex, Real
from lowbit.stable._table import Function
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Operator
from lowbit.torch_backend._stable import _storage
from lowbit.torch_backend._stable._storage import PRECISION, float_tensors, is_float

Handler = Callable[..., Any]
_NESTS = (list, tuple, dict)

HANDLERS: dict[str, Handler] = {}
"""By the name of an aten operator, with or without that of an overload."""


def handles(names: str) -> Callable[[Function], Function]:
    def enter(handler: Function) -> Function:
        HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return enter


def name_of(operator: Operator) -> str:
    return operator.overloadpacket.__name__


def written(operator: Operator) -> list[torch.Argument]:
    arguments = _internals.schema_of(operator).arguments
    return [a for a in arguments if a.alias_info and a.alias_info.is_write]


def is_composite(operator: Operator) -> bool:
    """Whether torch takes it apart before autograd, and so before any rule."""
    return _internals.has_kernel_for(operator.name(), "CompositeImplicitAutograd")


def mapped(function: Callable[[Any], object], nest: object) -> Any:
    if type(nest) is dict:
        return {name: mapped(function, item) for name, item in nest.items()}
    if isinstance(nest, (list, tuple)) and not isinstance(nest, torch.Size):
        items = [mapped(function, x) if isinstance(x, _NESTS) else function(x) for x in nest]
        return items if isinstance(nest, list) else tuple(items)
    return function(nest)


def promoted(floats: list[torch.Tensor]) -> torch.dtype:
    """The precision of a result. As in torch, tensors of no dimensions count last."""
    first = floats[0].dtype
    if len(floats) == 1 or all(x.dtype is first for x in floats):
        return PRECISION[first]
    deciding = [x for x in floats if x.ndim] or floats
    return functools.reduce(torch.promote_types, (PRECISION[x.dtype] for x in deciding))


def adapts(
    names: str,
    only: Callable[[torch.Tensor], bool] | None = None,
    *,
    complex: bool = True,
    empty: bool = True,
    with_operator: bool = False,
) -> Callable[[Function], Function]:
    """Enters a function with an operator's signature, on numbers in place of float tensors.

    It may take `only` some first operands, and no `complex` or no `empty` ones. For the rest,
    torch's own operator answers or complains.
    """

    def handler(adapter: Handler, operator: Operator, /, *args: Any, **kwargs: Any) -> object:
        floats = float_tensors((*args, *kwargs.values()))
        dtype = kwargs.pop("dtype", None)
        if (
            not floats
            or (only is not None and not only(args[0]))
            or (dtype is not None and dtype not in PRECISION)
            or (not complex and any(x.dtype.is_complex for x in floats))
            or (not empty and any(0 in x.shape for x in floats))
        ):
            return NotImplemented
        precision = promoted(floats) if dtype is None else PRECISION[dtype]
        work = _storage.working(precision)

        def operand(x: object) -> object:
            if not is_float(x):
                return x
            found = _storage.to_number(x).astype(work)
            return found if dtype is None else _storage.as_dtype(found, dtype)

        def result(x: object) -> object:
            return _storage.from_number(x, precision) if isinstance(x, (Real, Complex)) else x

        leading = (operator,) if with_operator else ()
        found = adapter(*leading, *mapped(operand, args), **kwargs and mapped(operand, kwargs))
        return mapped(result, found) if isinstance(found, _NESTS) else result(found)

    def enter(adapter: Function) -> Function:
        handles(names)(functools.partial(handler, adapter))
        return adapter

    return enter


def run_plainly(operator: Operator, /, *args: object, **kwargs: object) -> Any:
    """Inside `__torch_dispatch__` lazy conjugates are ignored, though operators make their own."""
    keys, guard = torch.DispatchKey, _internals.exclude_key
    with guard(keys.Conjugate, False), guard(keys.Negative, False), guard(keys.ZeroTensor, False):
        return operator(*args, **kwargs)


def axis_of(dim: int, rank: int) -> int:
    if not -max(rank, 1) <= dim < max(rank, 1):
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-max(rank, 1)}, "
            f"{max(rank, 1) - 1}], but got {dim})"
        )
    return dim % max(rank, 1)


def axes_of(dims: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """None and an empty list stand for all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    axes = sorted(axis_of(dim, rank) for dim in dims) if dims else range(rank)
    if len(set(axes)) < len(axes):
        raise RuntimeError(f"a dim appears more than once in the list of dims, {dims}")
    return tuple(axes) if rank else ()
