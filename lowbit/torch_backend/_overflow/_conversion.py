"""Converts what a call uses for the narrow run of `drift`, and afterwards undoes all that run did.

The narrow run comes first, so that the wide one is the last word. Each module that it reaches is
converted in place, as by ``.half()``, and its tensors and attributes are noted before. Memory that
the run writes to, and did not make, is copied first. Leaving the block brings all that back.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import operator
import random
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable
from types import FunctionType
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowbit.overflow import _nests
from lowbit.quantization import QTensor
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs
from lowbit.torch_backend._kernels import DTYPE_NAMES
from lowbit.torch_backend._layers._weight import PackedWeight
from lowbit.torch_backend._overflow import _precision
from lowbit.torch_backend._overflow._measure import storage_of, unobserved
from lowbit.torch_backend._overflow._narrow import CONVERTIBLE, Narrow, is_float, random_state
from lowbit.torch_backend._overflow._reach import CONTAINERS, has_own_state, reachable
from lowbit.torch_backend._overflow._training import parameters_of

Undo = Callable[[], object]
_SCHEDULES = (torch.optim.lr_scheduler.LRScheduler, torch.amp.GradScaler)


def all_random_states() -> Undo:
    """Gives what brings back the present state of Python's, NumPy's and torch's own generators."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    restore = random_state(*(torch.device("cuda", index) for index in devices))
    states = random.getstate(), np.random.get_state()
    return lambda: (restore(), random.setstate(states[0]), np.random.set_state(states[1]))


class Conversion:
    def __init__(self, narrow: Narrow) -> None:
        self._narrow = narrow
        self._undo: list[Undo] = [all_random_states()]
        self._noted: dict[int, object] = {}
        self._empty: list[Any] = []
        self._weights: dict[int, Tensor] = {}  # Those that are converted, or must not be.
        self._scales: set[int] = set()  # Of the QTensors that the call holds.
        self._made = weakref.WeakSet[torch.UntypedStorage]()
        self._backups = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()
        self.arguments: set[torch.UntypedStorage] = set()
        # Each conversion, from and to, until an operation reads it.
        self.unread: dict[torch.UntypedStorage, tuple[Tensor, Tensor]] = {}

    def take_call(self, fn: object, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        """The arguments for the narrow run."""
        given = list(reachable([*args, *kwargs.values()]))
        near = list(reachable([fn], through_functions=True))
        copies: dict[int, Tensor] = {}
        dtype = DTYPE_NAMES[self._narrow.dtype]

        def copied(x: Tensor) -> Tensor:
            if isinstance(x, PackedWeight):
                return PackedWeight.of(x.stored._in_dtype(dtype), x.is_transposed)
            if not self._converts(x) or (x.requires_grad and x.is_leaf):
                return x
            if id(x) not in copies:
                copies[id(x)] = self._converted(x.detach()).requires_grad_(x.requires_grad)
            return copies[id(x)]

        with unobserved():
            for value in (*given, *near):
                if isinstance(value, QTensor):
                    self._take_packed(value, dtype)
            narrow: tuple[Args, Kwargs] = _internals.tree_map_only(Tensor, copied, (args, kwargs))
        self.arguments = set(self.unread)
        self._note(given)
        for value in (*given, *near):
            if isinstance(value, nn.Module):
                self.take_module(value)
        floats = [x for x in given if is_float(x) and self._converts(x)]
        # A function that is given no floats has its inputs from outside.
        if not floats and not (given and any(isinstance(x, nn.Module) for x in (*given, *near))):
            floats = [x for x in near if is_float(x) and self._converts(x)]
        for x in floats:
            if id(x) not in copies and x.is_leaf:
                self.take_weight(x)
        for value in (*given, *near):
            self._take_other(value)
        return narrow

    def _take_packed(self, q: QTensor[Tensor], dtype: str) -> None:
        """As in a layer that is converted, its dtype changes and its scales don't."""
        self._scales.update(map(id, q._parts))
        self._undo.append(functools.partial(setattr, q, "_dtype", q._dtype))
        q._dtype = dtype

    def _converts(self, x: Tensor) -> bool:
        """An STensor keeps its own precision."""
        if _nests.is_stensor(x) or isinstance(x, PackedWeight):
            return False
        return x.dtype in CONVERTIBLE and id(x) not in self._scales

    def _take_other(self, value: object) -> None:
        if isinstance(value, Optimizer):
            self.take_optimizer(value)
        elif isinstance(value, _SCHEDULES) or _is_generator(value):
            self._note(reachable([value]))
        elif has_own_state(value) and not isinstance(value, dict):
            self._note_if_it_holds_tensors(value)
        elif isinstance(value, dict):
            self._undo.append(functools.partial(_drop_new_tensors, value, dict(value)))
        elif inspect.isfunction(value):
            self._undo.append(functools.partial(_rebind, value, _nests.captured(value)))

    def _note_if_it_holds_tensors(self, holder: object) -> None:
        """A cache is rolled back, but not a counter of calls."""
        undos = [x for x in map(_saved, reachable([holder])) if x is not None]

        def undo() -> None:
            if _holds_tensors(holder):
                for each in undos:
                    each()

        self._undo.append(undo)

    def _note(self, values: Iterable[object]) -> None:
        for value in values:
            if id(value) not in self._noted:
                self._noted[id(value)] = value
                if isinstance(value, CONTAINERS) and not value:
                    self._empty.append(value)
                elif (undo := _saved(value)) is not None:
                    self._undo.append(undo)

    def take_module(self, root: nn.Module) -> None:
        if self._noted.get(id(vars(root))) is not None:
            return
        modules = list(root.modules())
        if any(map(nn.parameter.is_lazy, root.parameters())):
            raise ValueError(
                "drift can't convert a lazy module before it has weights: call it once"
            )
        with unobserved():
            self._note(map(vars, modules))
            parts = [x for each in modules for x in vars(each).values()]
            # Each module has a dozen empty tables of hooks, which are not worth a search.
            self._empty += [x for x in parts if type(x) is OrderedDict and not x]
            self._note(reachable(x for x in parts if type(x) is not OrderedDict or x))
            for kind in set(map(type, modules)):
                self._take_caches_of(kind)
            kept = {
                id(x) for each in modules if _precision.is_kept(each) for x in _tensors_of(each)
            }
            for x in root.parameters():
                self._note([x])
                self._weights[id(x)] = x
                kept |= {id(x.grad)} if id(x) in kept else set()
            convert = _internals.module_converter_of(root)
            convert(lambda x: self._converted(x, keep=id(x) in kept))

    def _take_caches_of(self, kind: type[nn.Module]) -> None:
        """The dicts of a class, and the global ones of its `forward`."""
        named = _nests.captured(kind.forward) if inspect.isfunction(kind.forward) else {}
        for value in (*vars(kind).values(), *named.values()):
            if type(value) is dict:
                self._take_other(value)

    def take_weight(self, x: Tensor) -> None:
        """Converts a leaf in place, since an optimizer or a gradient may go by its identity."""
        if id(x) not in self._weights and not _nests.is_stensor(x):
            self._weights[id(x)] = x
            with unobserved():
                self._note([x])
                gradient, x.grad = x.grad, None
                x.data = self._converted(x)
                x.grad = None if gradient is None else self._converted(gradient)

    def meet(self, values: Iterable[object]) -> None:
        """Those are the arguments of some torch function."""
        for value in values:
            if type(value) is Tensor:
                if value.requires_grad and value.is_leaf:
                    self._note([value])
            elif type(value) is list or type(value) is tuple:
                self.meet(value)
            elif issubclass(type(value), nn.Parameter):
                self.take_weight(value)  # type: ignore[arg-type]
            elif type(value) is torch.Generator:
                self._note([value])

    def take_optimizer(self, optimizer: Optimizer) -> None:
        """Loading its own state gives it a copy, in the dtypes that suit the converted weights."""
        if id(vars(optimizer)) in self._noted:
            return
        for x in parameters_of(optimizer):
            self.take_weight(x)
        self._note(reachable([vars(optimizer)]))
        with unobserved():
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    def _converted(self, x: Tensor, keep: bool = False) -> Tensor:
        if not self._converts(x) or storage_of(x) in self._made:
            return x
        with torch.inference_mode(x.is_inference()):
            wide = x.detach()
            narrow = wide.clone() if keep else self._narrow.converted(wide)
        storage = storage_of(narrow)
        if storage is not None:
            self._made.add(storage)
            if not keep:
                self.unread[storage] = wide, narrow
        return narrow

    def before_write(self, storage: torch.UntypedStorage) -> None:
        if storage not in self._made and storage not in self._backups:
            self._backups[storage] = storage.clone()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        with unobserved():
            for storage, backup in list(self._backups.items()):
                storage[: backup.nbytes()].copy_(backup)
            for container in filter(None, self._empty):
                container.clear()
            with contextlib.ExitStack() as every:  # Even if one fails.
                for undo in self._undo:
                    every.callback(undo)
        self._undo.clear()
        self.unread.clear()
        self.arguments.clear()


def _holds_tensors(value: object) -> bool:
    return any(isinstance(x, Tensor) for x in reachable([value]))


def _drop_new_tensors(cache: dict[object, object], before: dict[object, object]) -> None:
    for key, value in list(cache.items()):
        if value is not before.get(key) and _holds_tensors(value):
            if key in before:
                cache[key] = before[key]
            else:
                del cache[key]


def _rebind(function: FunctionType, before: dict[str, object]) -> None:
    """Gives the ``nonlocal`` and ``global`` variables that took tensors their old values."""
    for name, value in _nests.captured(function).items():
        if name in before and value is not before[name] and _holds_tensors(value):
            _nests.rebind(function, name, before[name])


def _is_generator(x: object) -> bool:
    return isinstance(
        x, (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
    )


def _tensors_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _saved(value: Any) -> Undo | None:
    """What gives `value` its present content again, if it is of a kind that can change."""
    if isinstance(value, CONTAINERS):
        content = list(value.items() if isinstance(value, dict) else value)
        return functools.partial(_refill, value, content)
    if _nests.is_stensor(value):  # Its `data` is not its value. A write may give it new parts.
        parts, gradient = list(vars(value).items()), value.grad if value.is_leaf else None
        return functools.partial(_reset_stensor, value, parts, gradient)
    if isinstance(value, Tensor) and value.is_leaf and not _internals.is_functorch_wrapped(value):
        gradient = value.grad
        data = [x.data for x in (value, gradient) if x is not None]
        return functools.partial(_reset, value, gradient, data)
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return functools.partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return functools.partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if type(value) is random.Random:
        return functools.partial(value.setstate, value.getstate())
    return None


def _refill(container: Any, content: list[Any]) -> None:
    if len(container) == len(content):
        keyed = isinstance(container, dict)
        now = [x for pair in container.items() for x in pair] if keyed else container
        then = [x for pair in content for x in pair] if keyed else content
        if all(map(operator.is_, now, then)):
            return
    container.clear()
    if isinstance(container, dict):
        for key, value in content:
            container[key] = value
    else:
        (container.extend if isinstance(container, (list, deque)) else container.update)(content)


def _reset_stensor(x: Tensor, parts: list[Any], gradient: Tensor | None) -> None:
    _refill(vars(x), parts)
    x.grad = gradient


def _reset(x: Tensor, gradient: Tensor | None, data: list[Tensor]) -> None:
    x.grad = None
    for each, value in zip((x, gradient), data):
        if each is not None and (storage_of(each) is not storage_of(value) or not storage_of(each)):
            each.data = value
    x.grad = gradient
