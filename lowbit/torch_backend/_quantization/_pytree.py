"""Lets torch's tree functions, torch.export and `torch.load` look into a QTensor."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils import _pytree

from lowbit.quantization import _qtensor
from lowbit.quantization._qtensor import PART_NAMES, QTensor


def _flatten(q: QTensor[Any]) -> tuple[list[Any], str]:
    return list(q._parts), q._header()


def _flatten_with_keys(q: QTensor[Any]) -> tuple[list[Any], str]:
    return [*zip(map(_pytree.GetAttrKey, PART_NAMES), q._parts)], q._header()


def _unflatten(parts: Iterable[Any], header: str) -> QTensor[Any]:
    return _qtensor.assemble(list(parts), *_qtensor.parse_header(header))


_pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="lowbit.QTensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
torch.serialization.add_safe_globals([QTensor])
