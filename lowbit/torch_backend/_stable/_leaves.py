"""Makes gradients plain where they reach a plain leaf.

A function from plain tensors to plain tensors must have plain gradients under `autograd.grad`,
whatever it does inside. The compiler relies on that.

In ``(stensor(w) ** 2).sum().to_array()`` the gradient becomes an STensor at `to_array`, and stays
one on its way back. So `to_array`'s backward walks the rest of the graph, and gives `w` a hook that
converts it. The hooks last for that one backward pass.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any, Callable

from torch import Tensor

from lowbit.torch_backend import _internals
from lowbit.torch_backend._stable._registry import float_tensors
from lowbit.torch_backend._stable._storage import Stored


def note_stensors(operands: Iterable[object]) -> None:
    """The compiler's inputs have nodes that do not tell their type, so STensors must say."""
    if _internals.dispatch_mode_count():
        for x in float_tensors(operands):
            if isinstance(x, Stored) and x.grad_fn is not None:
                x.grad_fn.metadata["lowbit_stensor"] = True  # type: ignore[index]


def convert_at_plain_leaves(node: Any, convert: Callable[[Tensor], Tensor]) -> None:
    """For the backward pass that is under way, from `node` on."""
    task, waiting, hooks = _internals.backward_pass_id(), [node], contextlib.ExitStack()

    def finish() -> None:
        hooks.close()

    def convert_some(wanted: list[bool], grads: Iterable[Tensor], _: object) -> tuple[Tensor, ...]:
        return tuple(convert(grad) if plain else grad for plain, grad in zip(wanted, grads))

    _internals.after_backward(finish)
    weakref.finalize(finish, hooks.close)  # An error, or Ctrl-C, makes torch drop it uncalled.
    while waiting:
        node = waiting.pop()
        if node is None or node.metadata.get("lowbit_task") == task:
            continue
        node.metadata["lowbit_task"] = task
        earlier = [each for each, _ in node.next_functions]
        waiting += earlier
        wanted = [
            isinstance(each, _internals.ErrorNode) and "lowbit_stensor" not in each.metadata
            for each in earlier
        ]
        if any(wanted):
            hooks.enter_context(node.register_hook(functools.partial(convert_some, wanted)))
        leaf = getattr(node, "variable", None)
        if isinstance(leaf, Tensor) and leaf.requires_grad and not isinstance(leaf, Stored):
            hooks.enter_context(leaf.register_hook(convert))
