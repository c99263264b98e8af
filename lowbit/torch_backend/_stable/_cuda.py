"""Rules for the operators into which torch takes a function apart only on a GPU.

On a CPU ``nn.LSTMCell`` is products, sigmoids and sums, which all have rules. On CUDA all that
follows the products is one operator, `_thnn_fused_lstm_cell`, which is written out again here. Its
workspace keeps CUDA's layout, since a gradient that is an STensor may meet a plain forward pass.
"""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from lowbit.torch_backend._internals import Operator
from lowbit.torch_backend._stable._registry import Handler, handles, mapped
from lowbit.torch_backend._stable._storage import as_stensor

aten = torch.ops.aten


def _on_stensors(name: str) -> Callable[[Handler], Handler]:
    def enter(function: Handler) -> Handler:
        handles(name)(lambda _, *args: function(*mapped(as_stensor, args)))
        return function

    return enter


def _plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


@_on_stensors("_thnn_fused_lstm_cell")
def _lstm(
    of_input: Tensor,
    of_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    sums = (_plus(of_input, input_bias) + _plus(of_hidden, hidden_bias)).chunk(4, 1)
    gates = [x.tanh() if place == 2 else x.sigmoid() for place, x in enumerate(sums)]
    admit, keep, new, show = gates
    cell = keep * cell + admit * new
    return show * cell.tanh(), cell, torch.cat(gates, 1)


@_on_stensors("_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(
    to_hidden: Tensor | None,
    to_cell: Tensor | None,
    cell_before: Tensor,
    cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> tuple[Tensor | None, ...]:
    admit, keep, new, show = workspace.chunk(4, 1)
    to_hidden, shown = torch.zeros_like(cell) if to_hidden is None else to_hidden, cell.tanh()
    to_cell = _plus(aten.tanh_backward(to_hidden * show, shown), to_cell)
    to_sums = [
        aten.sigmoid_backward(to_cell * new, admit),
        aten.sigmoid_backward(to_cell * cell_before, keep),
        aten.tanh_backward(to_cell * admit, new),
        aten.sigmoid_backward(to_hidden * shown, show),
    ]
    joined = torch.cat(to_sums, 1)
    return joined, to_cell * keep, joined.sum(0) if has_bias else None


@_on_stensors("_thnn_fused_gru_cell")
def _gru(
    of_input: Tensor,
    of_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    x, h = _plus(of_input, input_bias).chunk(3, 1), _plus(of_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, h[2]], 1)


@_on_stensors("_thnn_fused_gru_cell_backward")
def _gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> tuple[Tensor | None, ...]:
    reset, keep, new, hidden, recalled = workspace.chunk(5, 1)
    to_new = aten.tanh_backward(grad * (1 - keep), new)
    to_gates = [
        aten.sigmoid_backward(to_new * recalled, reset),
        aten.sigmoid_backward(grad * (hidden - new), keep),
    ]
    to_sums = [torch.cat([*to_gates, last], 1) for last in (to_new, to_new * reset)]
    return (*to_sums, grad * keep, *[x.sum(0) if has_bias else None for x in to_sums])


@handles("mm.dtype bmm.dtype addmm.dtype baddbmm.dtype")
def _with_out_dtype(operator: Operator, *args: Any, **factors: complex) -> Tensor:
    *operands, dtype = args
    wide = [as_stensor(x).to(dtype) for x in operands]
    return operator.overloadpacket.default(*wide, **factors)
