"""Keeps the gradients of a prediction's wide run those of a plain run, to the last bit.

In ``x + f(h, h)`` with ``h = x.float()``, a plain float32 run has h and x as one tensor, and its
gradient is ``(g1 + g2) + g3``. In a prediction h is an alias with an autograd node of its own,
which would make that ``g1 + (g2 + g3)``. So the terms that meet at such a node are kept, and are
added one by one to what has come before.
"""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor
from torch.autograd.graph import Node

from lowbit.torch_backend import _internals
from lowbit.torch_backend._overflow._measure import storage_of
from lowbit.torch_backend._overflow._schemas import Invocation

_MARK = "lowbit's alias"


def alias_of(x: Tensor) -> Tensor:
    alias: Tensor = torch.ops.aten.alias.default(x)
    if alias.grad_fn is not None:
        alias.grad_fn.metadata[_MARK] = True  # type: ignore[index]
    return alias


def _is_alias(node: Node | None) -> bool:
    return node is not None and node.name() == "AliasBackward0" and _MARK in node.metadata  # type: ignore[operator]


class Sums:
    def __init__(self) -> None:
        self._terms = weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, list[Tensor]]]()

    def add(self, call: Invocation, node: Node) -> object:
        """Runs an `add` in the backward pass of `node`."""
        storages = [storage_of(x) for x in call.args]
        if call.traits.writes or call.kwargs or None in storages:
            return call.traits.run(*call.args, **call.kwargs)
        before, coming = (self._terms_of(x) for x in call.args)
        terms = coming if _is_alias(node) else [call.args[1]]
        total: Tensor = functools.reduce(call.traits.run, terms, call.args[0])
        if any(_is_alias(each) for each, _ in node.next_functions):
            self._terms[total.untyped_storage()] = _layout(total), [*before, *terms]
        return total

    def _terms_of(self, x: Tensor) -> list[Tensor]:
        """A hook may have written to the sum, or have put a view of it in its place."""
        layout, terms = self._terms.pop(x.untyped_storage(), (None, [x]))
        return terms if layout == _layout(x) else [x]


def _layout(x: Tensor) -> object:
    return x.shape, x.stride(), 0 if x.is_inference() else _internals.write_count(x)
