"""The operators behind `tensor_stats` and `detect_overflow`.

Exported programs hold calls to them, so their schemas must keep working.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from lowbit import _native
from lowbit.formats import _BY_DTYPE
from lowbit.overflow import _detect, _survey
from lowbit.overflow._native import compiled
from lowbit.torch_backend import _kernels
from lowbit.torch_backend._tensors import TENSORS

_LIBRARY = torch.library.Library("lowbit", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag,)
_LIBRARY.define("_survey(Tensor x, int[] edges) -> Tensor", tags=_TAGS)
_LIBRARY.define("_warn(Tensor counts, str ctx, str labels) -> Tensor", tags=_TAGS)
_survey_op = torch.ops.lowbit._survey.default
_warn_op = torch.ops.lowbit._warn.default


def survey(x: torch.Tensor, edges: tuple[int, ...]) -> torch.Tensor:
    x = x.detach()
    if x.is_nested:
        x = torch.cat([part.flatten() for part in x.unbind()])
    elif x.layout != torch.strided:
        return _survey_sparse(x, edges)
    dtensor = sys.modules.get("torch.distributed.tensor")
    if type(x) is not torch.Tensor and dtensor is not None and isinstance(x, dtensor.DTensor):
        x = x.full_tensor()
    return _survey_op(x, edges)


def _survey_sparse(x: torch.Tensor, edges: tuple[int, ...]) -> torch.Tensor:
    values = (x.coalesce() if x.layout == torch.sparse_coo else x).values()
    counts_zeros = [word == _survey.ZERO for word in range(_survey.EDGES)]
    counts_zeros += [edge == 0 for edge in edges]
    unstored = torch.tensor(counts_zeros, device=x.device) * (x.numel() - values.numel())
    return _survey_op(values, edges) + unstored


def words_if_known(x: torch.Tensor, edges: tuple[int, ...]) -> list[int] | torch.Tensor:
    """The survey as a list, or as a tensor if its values are known only when the program runs."""
    if type(x) is torch.nn.Parameter:
        x = x.detach()
    if TENSORS.is_concrete(x) and x.layout is torch.strided and not x.is_nested and x.data_ptr():
        return words_of(x, edges)
    words = survey(x, edges)
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or type(words) is not torch.Tensor
        or torch._C._functorch.is_functorch_wrapped_tensor(words)
    ):
        return words
    return words.tolist()


def staged(function: Any) -> Any:
    return function


def warn_when_run(
    traced: list[torch.Tensor], known: list[int], ctx: str, labels: list[str]
) -> torch.Tensor:
    counts = traced[0] + torch.tensor(known, device=traced[0].device)
    for each in traced[1:]:
        counts = counts + each.to(counts.device)
    return _warn_op(counts, ctx, " ".join(labels))


def words_of(x: torch.Tensor, edges: tuple[int, ...] = ()) -> list[int]:
    """The survey of a plain dense tensor, now, and without passing through the dispatcher."""
    if not (_native.enabled and x.is_cpu) or x.is_neg():
        return _survey.portably(TENSORS, x.resolve_neg(), edges).tolist()
    _kernels.check_storage("the input", x)
    core = compiled(TENSORS.dtype_name(x), edges)
    return core.run(x.data_ptr(), x.shape, x.stride(), False, _kernels.threads())


def _check(x: torch.Tensor) -> None:
    if TENSORS.dtype_name(x) not in _BY_DTYPE:
        raise TypeError(f"x must have a real float dtype, got {x.dtype}")


def _survey_kernel(x: torch.Tensor, edges: Sequence[int]) -> torch.Tensor:
    _check(x)
    if not x.is_cpu:
        return _survey.portably(TENSORS, x, edges)
    return torch.tensor(words_of(x, tuple(edges)), dtype=torch.int64, device="cpu")


def _survey_fake(x: torch.Tensor, edges: Sequence[int]) -> torch.Tensor:
    _check(x)
    return x.new_empty(_survey.EDGES + len(edges), dtype=torch.int64)


def _survey_examples(info: Any, dims: Any, x: torch.Tensor, edges: Any) -> tuple[Any, int]:
    if info.batch_size == 0:
        return x.new_empty((0, _survey.EDGES + len(edges)), dtype=torch.int64), 0
    return torch.stack([_survey_op(example, edges) for example in x.unbind(dims[0])]), 0


def _warn_kernel(counts: torch.Tensor, ctx: str, labels: str) -> torch.Tensor:
    """Any axes before the last count examples, which share their warnings."""
    _detect.warn(counts.reshape(-1, counts.shape[-1]).sum(0).tolist(), ctx, labels.split())
    return (counts[..., :2] > 0).any(-1)


def _warn_fake(counts: torch.Tensor, ctx: str, labels: str) -> torch.Tensor:
    return counts.new_empty(counts.shape[:-1], dtype=torch.bool)


def _warn_examples(info: Any, dims: Any, counts: Any, ctx: str, labels: str) -> tuple[Any, int]:
    return _warn_op(counts.movedim(dims[0], 0), ctx, labels), 0


_LIBRARY.impl("_survey", _survey_kernel, "CompositeExplicitAutograd")
_LIBRARY.impl("_warn", _warn_kernel, "CompositeExplicitAutograd")
torch.library.register_fake(_survey_op, _survey_fake, lib=_LIBRARY)
torch.library.register_fake(_warn_op, _warn_fake, lib=_LIBRARY)
torch.library.register_vmap(_survey_op, _survey_examples, lib=_LIBRARY)
torch.library.register_vmap(_warn_op, _warn_examples, lib=_LIBRARY)
# A compiled program must warn even where it drops the result.
torch.fx.node.has_side_effect(_warn_op)
