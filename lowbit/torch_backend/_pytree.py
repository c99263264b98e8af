"""Lets torch's tree functions, torch.export and `torch.load` look into a QTensor."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch
from torch import Tensor

from lowbit.quantization import _qtensor
from lowbit.quantization._qtensor import PART_NAMES, QTensor
from lowbit.torch_backend import _internals


def _flatten(q: QTensor[Tensor]) -> tuple[list[Tensor], str]:
    return list(q._parts), q._header()


def _flatten_with_keys(q: QTensor[Tensor]) -> tuple[list[tuple[object, Tensor]], str]:
    return [*zip(map(_internals.GetAttrKey, PART_NAMES), q._parts)], q._header()


def _unflatten(parts: Iterable[Tensor], header: str) -> QTensor[Tensor]:
    return _qtensor.assemble(list(parts), *_qtensor.parse_header(header))


with contextlib.suppress(_internals.MissingInternal):  # Then torch takes a QTensor for a leaf.
    _internals.register_pytree_node(
        QTensor,
        _flatten,
        _unflatten,
        serialized_type_name="lowbit.QTensor",
        flatten_with_keys_fn=_flatten_with_keys,
    )
torch.serialization.add_safe_globals([QTensor])
