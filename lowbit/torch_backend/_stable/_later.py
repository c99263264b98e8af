"""The parts of a stabilized function that run later, in the backward pass.

`torch.utils.checkpoint` runs its function again when a saved tensor is unpacked, and an
`autograd.Function` has a `backward` of its own. Both may compute ``w.exp()`` of a plain `w` that
they close over, long after `stabilize` has returned. So while it runs, each hook that unpacks and
each node of a Python function is made to enter `stabilize` again, as is a hook on an STensor.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from lowbit.torch_backend import _internals

Enter = Callable[..., Any]
"""Calls a function with the arguments after it, under `stabilize`."""

_WRITTEN_FOR_STENSORS = ("lowbit.", _internals.TRANSFORMS_PACKAGE)


def _backward(enter: Enter, weak: Callable[[], Any], *grads: object) -> object:
    """The node holds this, and so must not be held by it."""
    node = weak()
    return enter(type(node).apply, node, *grads)


class Later:
    def __init__(self, enter: Enter) -> None:
        self.enter = enter
        # What was there before belongs to code outside, which must not change.
        self.first_node, self.outer_hooks = _internals.node_count(), _internals.saving_hooks(True)

    def follow(self, operands: Iterable[object]) -> None:
        """Finds the Python functions that gave `operands`. Subclasses must be switched off."""
        for x in operands:
            if isinstance(x, Tensor):
                node = x.grad_fn
                if isinstance(node, BackwardCFunction):
                    self._follow_node(node)
            elif type(x) in (list, tuple):
                self.follow(x)  # type: ignore[arg-type]

    def _follow_node(self, node: Any) -> None:
        waiting = [node]
        while waiting:
            node = waiting.pop()
            if (
                not isinstance(node, BackwardCFunction)
                or "apply" in vars(node)
                or _internals.function_of(node).__module__.startswith(_WRITTEN_FOR_STENSORS)
                or _internals.node_numberer_of(node)() < self.first_node
            ):
                continue
            waiting += [earlier for earlier, _ in node.next_functions]
            vars(node)["apply"] = functools.partial(_backward, self.enter, weakref.ref(node))

    def hooks(self) -> torch.autograd.graph.saved_tensors_hooks | None:
        """Those to save tensors with, if the function has set hooks of its own."""
        hooks, enter = _internals.saving_hooks(True), self.enter
        if hooks is None or hooks == self.outer_hooks:
            return None
        return torch.autograd.graph.saved_tensors_hooks(hooks[0], lambda x: enter(hooks[1], x))
