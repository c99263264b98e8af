"""Products with a packed matrix, or with a stack of them, as torch's own functions behave."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import Tensor

from lowbit.layers._api import packed_product
from lowbit.quantization import QTensor
from lowbit.quantization._qtensor import assemble, parse_header
from lowbit.torch_backend._signatures import LIBRARY, NOT_IN_CUDA_GRAPHS, TAGS


def multiply(x: Tensor, q: QTensor[Tensor], bias: Tensor | None, is_in_out: bool) -> Tensor:
    """`linear`, for a matrix stored either way round. Under autocast it is in that dtype."""
    device = "cpu" if x.is_cpu else x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device))
    return packed_product(x, q, bias, is_in_out)


def multiply_groups(
    x: Tensor, matrix: Callable[[int], QTensor[Tensor]], ends: Sequence[int], is_in_out: bool
) -> Tensor:
    """Multiplies the rows up to `ends[0]` by `matrix(0)`, and so on. Any after the last give 0."""
    spans = list(zip([0, *ends], ends))
    if any(end < start for start, end in spans) or ends[-1] > len(x):
        raise ValueError(f"offs must rise from 0 to at most {len(x)}, got {list(ends)}")
    groups = x.split([*[end - start for start, end in spans], len(x) - ends[-1]])
    used = [index for index, (start, end) in enumerate(spans) if start < end] or [0]
    results = [packed_product(groups[index], matrix(index), None, is_in_out) for index in used]
    return torch.cat([*results, x.new_zeros(len(groups[-1]), results[0].shape[1])])


def traced_groups(x: Tensor, stack: QTensor[Tensor], ends: Tensor, is_in_out: bool) -> Tensor:
    """`multiply_groups` as one operator, since a compiler can't follow a loop over `ends`."""
    parts = stack.codes, stack.stored_scales, stack.global_scale
    return torch.ops.lowbit._grouped_product(x, ends, *parts, stack._header(), is_in_out)


def of_parts(
    codes: Tensor, scales: Tensor, global_scale: Tensor | None, header: str
) -> QTensor[Tensor]:
    parts = [codes, scales] if global_scale is None else [codes, scales, global_scale]
    return assemble(parts, *parse_header(header))


def _run(x: Tensor, ends: Tensor, *weight: Any) -> Tensor:
    stack, is_in_out = of_parts(*weight[:-1]), weight[-1]
    return multiply_groups(x.detach(), stack.__getitem__, ends.tolist(), is_in_out)


def _shape_only(x: Tensor, ends: Tensor, *weight: Any) -> Tensor:
    stack, is_in_out = of_parts(*weight[:-1]), weight[-1]
    return x.new_empty(x.shape[0], stack.shape[2 if is_in_out else 1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, *tensors, ctx.header, ctx.is_in_out = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    operator = torch.ops.lowbit._grouped_product
    return operator(gradient, *ctx.saved_tensors, ctx.header, not ctx.is_in_out), *[None] * 6


# Private, and no `Op`: it only hides a loop over `linear` from torch's tracers.
LIBRARY.define(
    "_grouped_product(Tensor x, Tensor ends, Tensor codes, Tensor scales, Tensor? global_scale, "
    "str header, bool is_in_out) -> Tensor",
    tags=TAGS + NOT_IN_CUDA_GRAPHS,  # It reads `ends`.
)
LIBRARY.impl("_grouped_product", _run, "CompositeExplicitAutograd")
torch.library.register_fake("lowbit::_grouped_product", _shape_only, lib=LIBRARY)
torch.library.register_autograd(
    "lowbit::_grouped_product", _backward, setup_context=_keep, lib=LIBRARY
)
