"""Products of sparse tensors and STensors.

A sparse tensor holds plain floats. ``A @ s`` gathers the row of `s` for each stored value of `A`,
multiplies, and adds each product to its row of the result, so a zero of `A` costs nothing.
"""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor

from lowbit.stable import _losses
from lowbit.stable._errors import lost_result
from lowbit.stable._rules.scatters import sparse_matmul
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, Operator
from lowbit.torch_backend._stable import _storage
from lowbit.torch_backend._stable._plain import may_have_lost
from lowbit.torch_backend._stable._registry import name_of, promoted
from lowbit.torch_backend._stable._storage import float_tensors, is_float, to_number
from lowbit.torch_backend._tensors import TENSORS


def is_sparse(x: object) -> bool:
    return isinstance(x, Tensor) and x.layout is not torch.strided and is_float(x)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Of a matrix and a vector, or of two matrices or stacks of them. One side is sparse."""
    if not is_sparse(a):
        return _product(b.mT, a.mT).mT.contiguous() if is_sparse(b) else torch.matmul(a, b)
    if b.ndim == 1:
        return _product(a, b[:, None])[:, 0]
    if a.ndim not in (2, 3) or b.shape[:-1] != (*a.shape[:-2], a.shape[-1]) or a.dense_dim():
        raise RuntimeError(f"shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied")
    entries, precision = a.to_sparse().coalesce(), promoted([a, b])
    *batch, rows, columns = entries.indices()
    if batch:
        rows, columns = rows + batch[0] * a.shape[1], columns + batch[0] * a.shape[2]
    work, height = _storage.working(precision), math.prod(a.shape[:-1])
    values, dense = (to_number(x).astype(work) for x in (entries.values(), b.flatten(0, -2)))
    found = sparse_matmul(rows, columns, values, dense, height)
    return _storage.from_number(found.reshape((*a.shape[:-1], b.shape[-1])), precision)


def _added(x: Tensor, a: Tensor, b: Tensor, *, beta: complex = 1, alpha: complex = 1) -> Tensor:
    found = _product(a, b) * alpha
    return found if beta == 0 else torch.add(found, x.to_dense().expand(found.shape), alpha=beta)


def _masked(x: Tensor, mask: Tensor) -> Tensor:
    """The gradient of a sparse matrix. Only the entries that it keeps must fit."""
    plain = _storage.to_plain(to_number(x), x.dtype)
    lost = _storage.unfit(to_number(x), plain).to(x.dtype).sparse_mask(mask)
    if TENSORS._stored_values(lost)[0].any():
        raise lost_result("aten.sparse_mask", f"a sparse {x.dtype} tensor")
    return plain.sparse_mask(mask)


RULES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(["mm", "mv", "bmm"], _product),
    **dict.fromkeys(["addmm", "addmv", "_sparse_addmm"], _added),
    "add": lambda a, b, alpha=1: torch.add(a.to_dense(), b.to_dense(), alpha=alpha),
    "sub": lambda a, b, alpha=1: torch.sub(a.to_dense(), b.to_dense(), alpha=alpha),
    "sparse_mask": _masked,
}


def by_rule(operator: Operator, /, *args: object, **kwargs: object) -> object:
    rule = RULES.get(name_of(operator)) if operator.namespace == "aten" else None
    return NotImplemented if rule is None or "out" in kwargs else rule(*args, **kwargs)


def checked(run: Callable[[Args, Kwargs], Any], name: str, args: Args, kwargs: Kwargs) -> object:
    """Under `stabilize`, a call on sparse tensors, which torch may run with no STensor in it."""
    floats = float_tensors((*args, *kwargs.values()))
    operands = [TENSORS._stored_values(x)[0].clone() for x in floats if is_sparse(x)]
    result = run(args, kwargs)
    if not is_float(result):
        return result
    values = TENSORS._stored_values(result)[0]
    if isinstance(values, _storage.Stored):  # Its zeros may be those that were not stored.
        values = values._mantissa[values._mantissa != 0]
    if all(map(is_sparse, floats)) and may_have_lost(values):
        leaves = _internals.tree_leaves((args, kwargs))
        numbers = [x for x in leaves if type(x) in (int, float)]
        operands += [torch.tensor(numbers, dtype=torch.float64)]
        degree = max([2, *map(abs, numbers)]) if "pow" in name else 2
        if _losses.lost(TENSORS.xp, "sparse", operands, values, False, degree).any():
            raise lost_result(f"{name} of a sparse tensor", str(result.dtype))
    return result
