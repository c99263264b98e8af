"""Where an operation is: in which module, on which line, and for a gradient, of what.

Say `model.body[2]` multiplies on line 40 of net.py. Module hooks have put "body.2" on a stack, and
the nearest frame outside torch and lowbit gives the line. Autograd numbers its nodes, so that place
is kept under the number of the product's node, and found again when its gradient is computed.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple, Union

import array_api_compat
import torch
from torch.autograd.graph import Node

import lowbit
from lowbit.overflow._watching.ledger import Site
from lowbit.torch_backend import _internals
from lowbit.torch_backend._overflow._precision import uncompiled
from lowbit.torch_backend._overflow._reach import reachable

_PACKAGES = torch, lowbit, array_api_compat
_OWN = tuple(os.path.dirname(str(package.__file__)) + os.sep for package in _PACKAGES)
_NODES = 2**17  # How many of the latest autograd nodes keep their place.
Backward = Union[Node, int, None]
"""The autograd node whose gradient is being computed, or its number. None in a forward pass."""


def number_of(node: Node | int) -> int:
    return node if isinstance(node, int) else int(_internals.node_numberer_of(node)())


@functools.lru_cache(maxsize=4096)
def _is_callers(filename: str) -> bool:
    return not filename.startswith(_OWN) and filename != contextlib.__file__


def callers_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_callers(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_called_by(*packages: str) -> bool:
    """Whether code of those packages lies between here and the caller's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not _is_callers(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith(packages):
            return True
        frame = frame.f_back
    return False


class Place(NamedTuple):
    module: str
    file: str
    line: int
    wide: bool = False  # In a prediction: the operation would stay in float32.


class Places:
    def __init__(self, model: torch.nn.Module | None) -> None:
        self._own = _paths_in(model)
        self._others = weakref.WeakKeyDictionary(_paths_in(None))  # Some are made at each step.
        self._thread = threading.get_ident()
        self._stack = [""]
        self.roots: Sequence[object] = ()  # The watched function and its arguments.
        self.finished = ""  # The module that gave the latest result.
        self._nodes: list[Place | None] = []
        self._known: dict[Place, Place] = {}
        self._first = self._next = _internals.node_count()

    @property
    def is_outside_modules(self) -> bool:
        return len(self._stack) == 1

    def modules(self) -> list[torch.nn.Module]:
        return [*self._own, *self._others]

    def is_elsewhere(self, module: torch.nn.Module) -> bool:
        """Whether `module`, which another thread runs, is one that the watched code has to hand."""
        if module in self._own or module in self._others:
            return True
        near = reachable(self.roots, through_functions=True)
        return any(module in x.modules() for x in near if isinstance(x, torch.nn.Module))

    def enter(self, module: torch.nn.Module) -> None:
        path = self._own.get(module)
        if path is None:
            if len(self._stack) == 1 and module not in self._others:
                self._others.update(_paths_in(_outermost(module)))
            path = self._others.get(module)
        self._stack.append(self._stack[-1] if path is None else path)

    def leave(self) -> None:
        if len(self._stack) > 1:
            path = self._stack.pop()
            if not self.finished.startswith(f"{path}."):
                self.finished = path

    def forget_nodes(self) -> None:
        self._nodes = []

    def has_new_nodes(self) -> bool:
        return bool(_internals.node_count() != self._next)

    def note_new_nodes(self, wide: bool = False) -> None:
        """Autograd makes an operation's node just before the operation gets here."""
        count = _internals.node_count()
        if count == self._next or threading.get_ident() != self._thread:
            return
        self._nodes = self._nodes or [None] * _NODES
        place = self.forward_place(self.backward_node()) or self._here(wide)
        for number in range(max(self._next, count - _NODES), count):
            self._nodes[number % _NODES] = place
        self._next = count

    def backward_node(self) -> Node | None:
        """The node whose gradient is being computed. None while a checkpoint runs forward again."""
        node = _internals.current_node()
        if node is not None and torch.is_grad_enabled():
            outermost = _internals.backward_frame_name
            frame: FrameType | None = sys._getframe(1)
            while frame is not None and frame.f_code.co_name != outermost:
                if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                    return None
                frame = frame.f_back
        return node

    def forward_place(self, node: Backward) -> Place | None:
        if node is None or not self._nodes:
            return None
        number = number_of(node)
        if max(self._first, self._next - _NODES) <= number < self._next:
            return self._nodes[number % _NODES]
        return None

    def _here(self, wide: bool = False) -> Place:
        frame = callers_frame()
        file, line = ("", 0) if frame is None else (frame.f_code.co_filename, frame.f_lineno)
        place = Place(self._stack[-1], file, line, wide)
        return self._known.setdefault(place, place)

    def module(self, node: Backward) -> str:
        place = self.forward_place(node)
        return place.module if place else self._stack[-1]

    def site(self, op: str, node: Backward) -> Site:
        place = self.forward_place(node) or self._here()
        source = place.file and f"{place.file}:{place.line}"
        return Site(op, place.module, source, "forward" if node is None else "backward")


def _paths_in(root: torch.nn.Module | None) -> dict[torch.nn.Module, str]:
    named = () if root is None else root.named_modules()
    return {module: uncompiled(path) for path, module in named}


def _outermost(module: torch.nn.Module) -> torch.nn.Module:
    """The largest module around `module` that the calling code holds.

    `generate` calls an encoder without calling the model whose part it is.
    """
    candidates = {id(module): module}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name == "watched" and not _is_callers(frame.f_code.co_filename):
            break  # What lies beyond called `watch`, and is not being watched.
        names = [frame.f_globals.get(name, ()) for name in frame.f_code.co_names]
        local = [] if frame.f_code.co_flags & inspect.CO_NEWLOCALS == 0 else frame.f_locals.values()
        candidates |= {id(x): x for x in (*names, *local) if issubclass(type(x), torch.nn.Module)}
        frame = frame.f_back

    def size_around(candidate: torch.nn.Module) -> int:
        with contextlib.suppress(AttributeError):  # It is still being built.
            parts = list(candidate.modules())
            return len(parts) if any(part is module for part in parts) else 0
        return 0

    return max(candidates.values(), key=size_around)
