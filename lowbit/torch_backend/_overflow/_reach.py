"""What a call can reach: the things near its arguments, and near what its function refers to.

From ``lambda: trainer.step(batch)`` that is the trainer, its model and optimizer, the batch and its
tensors. The search stops at tensors and modules, and after a few steps, so it never takes long.
"""

from __future__ import annotations

import functools
import types
from collections import deque
from collections.abc import Iterable, Iterator

import torch

from lowbit.overflow import _nests

CONTAINERS = (list, dict, set, deque)
_MOST_STEPS, _MOST_ITEMS = 6, 10_000
_LEAVES = (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, type, types.ModuleType)
_PLAIN = {type(None), bool, int, float, str, bytes}
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
# Their objects belong to the whole process.
_SHARED = {"logging", "threading", "queue", "concurrent", "multiprocessing", "asyncio", "io", "_io"}


def reachable(roots: Iterable[object], through_functions: bool = False) -> Iterator[object]:
    """Each once. An object's attributes come as its `vars`."""
    seen: dict[int, object] = {}
    level = list(roots)
    for _ in range(_MOST_STEPS):
        following: list[object] = []
        for value in level:
            if type(value) in _PLAIN or id(value) in seen:
                continue
            seen[id(value)] = value
            yield value
            if isinstance(value, (tuple, *CONTAINERS)):
                if len(value) <= _MOST_ITEMS:
                    following += value.values() if isinstance(value, dict) else value
            elif isinstance(value, _FUNCTIONS):
                following += _held_by(value) if through_functions else ()
            elif has_own_state(value):
                seen[id(vars(value))] = vars(value)
                yield vars(value)
                following += vars(value).values()
        level = following


def has_own_state(value: object) -> bool:
    if isinstance(value, (*_LEAVES, *_FUNCTIONS)):
        return False
    package = type(value).__module__.partition(".")[0]
    return package not in _SHARED and type(getattr(value, "__dict__", None)) is dict


def _held_by(function: object) -> Iterator[object]:
    """Without the lists that `held_by` makes, which would each count as a step."""
    for each in _nests.held_by(function):
        if isinstance(each, (list, tuple, dict)):
            yield from each.values() if isinstance(each, dict) else each
        else:
            yield each
