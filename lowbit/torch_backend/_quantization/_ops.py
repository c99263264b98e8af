"""The operators behind scaled quantization.

Exported and traced programs hold calls to them, so their schemas must keep working.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from lowbit.torch_backend import _gradients
from lowbit.torch_backend._ops import LIBRARY, TAGS
from lowbit.torch_backend._quantization import _kernels

# Under vmap the first `examples` axes of `x` count examples, and `stream` holds (key, 0) for each.
_ARGUMENTS = "Tensor x, str plan, Tensor? stream, int examples"
LIBRARY.define(f"_quantize({_ARGUMENTS}) -> Tensor[]", tags=TAGS)
LIBRARY.define(f"_fake_quantize({_ARGUMENTS}) -> Tensor", tags=TAGS)
LIBRARY.define("_dequantize(Tensor[] parts, str plan, SymInt[] shape) -> Tensor", tags=TAGS)
quantize = torch.ops.lowbit._quantize.default
fake_quantize = torch.ops.lowbit._fake_quantize.default
dequantize = torch.ops.lowbit._dequantize.default


def _empty_like(x: torch.Tensor, *rest: Any) -> torch.Tensor:
    _kernels.empty_parts(x, *rest)
    return x.new_empty(x.shape)


def _examples_first(tensor: Any, dim: int | None, count: int) -> Any:
    if tensor is None:
        return None
    return tensor.expand(count, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _quantize_examples(
    operator: Any, info: Any, dims: Any, x: Any, text: str, stream: Any, examples: int
) -> Any:
    x = _examples_first(x, dims[0], info.batch_size)
    result = operator(x, text, _examples_first(stream, dims[2], info.batch_size), examples + 1)
    return result, [0] * len(result) if isinstance(result, list) else 0


def _dequantize_examples(info: Any, dims: Any, parts: Any, text: str, shape: Any) -> Any:
    parts = [_examples_first(part, dim, info.batch_size) for part, dim in zip(parts, dims[0])]
    return dequantize(parts, text, [info.batch_size, *shape]), 0


def _register(operator: Any, kernel: Any, empty: Any, batched: Any) -> None:
    LIBRARY.impl(operator, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, empty, lib=LIBRARY)
    torch.library.register_vmap(operator, batched, lib=LIBRARY)


_register(
    quantize,
    _kernels.quantize,
    _kernels.empty_parts,
    functools.partial(_quantize_examples, quantize),
)
_register(
    fake_quantize,
    _kernels.fake_quantize,
    _empty_like,
    functools.partial(_quantize_examples, fake_quantize),
)
_register(dequantize, _kernels.dequantize, _kernels.empty_values, _dequantize_examples)
LIBRARY.impl(
    fake_quantize,
    functools.partial(_gradients.straight_through, fake_quantize),
    "Autograd",
    with_keyset=True,
)
