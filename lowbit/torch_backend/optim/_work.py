"""Checks a group's parameters, and lists the work of their step.

A model may have thousands of small parameters, whose checks would cost more than their arithmetic.
So neighbours go to the core in one call, and a parameter is checked again only if its *mark* has
changed: the addresses, shapes and dtypes on which its last check rested.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Callable, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from lowbit import _native
from lowbit.optimizers._ops import run_tasks
from lowbit.optimizers._rules import Rule
from lowbit.torch_backend._kernels import HOST
from lowbit.torch_backend._state import PLAIN_TYPES
from lowbit.torch_backend.optim import _moments, _update
from lowbit.torch_backend.optim._moments import State

_Mark = tuple[object, ...]


class Checked(NamedTuple):
    """A parameter that the core took as it was."""

    mark: _Mark
    task: bytes


@dataclass
class Work:
    """Neighbours with one rule: any number for the core, or one that has a function of its own."""

    rule: Rule
    key: int
    parameters: list[Tensor] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    tasks: list[bytes] = field(default_factory=list)
    gradients: list[int] = field(default_factory=list)
    function: Callable[[], object] | None = None

    def run(self) -> None:
        counters = [state["step"] for state in self.states]
        if self.function is None:
            run_tasks(HOST, self.rule, self.key, self.tasks, self.gradients)
            _native.core.count_steps(list(map(Tensor.data_ptr, counters)))
        else:
            self.function()
            counters[0].add_(1)
        torch.autograd.graph.increment_version(self.parameters)


@dataclass
class Group:
    """The parameters of a group that have gradients."""

    numbers: list[int]
    parameters: list[Tensor]
    gradients: list[Tensor]
    states: list[State]
    names: tuple[str, ...]
    rule_and_key: Callable[[int, bool], tuple[Rule, int]]
    """For the number of a step, and whether the moments were yet to be made."""

    def work(self, checked: dict[int, Checked], new_states: dict[int, State]) -> list[Work]:
        """Updates `checked`, by number. `new_states` gets, by id, those to keep after the step."""
        marks = _marks(self.parameters, self.gradients, self.states, self.names)
        tasks = [
            known.task if known is not None and known.mark == mark else None
            for known, mark in zip(map(checked.get, self.numbers), marks)
        ]
        ready = list(filter(None, tasks))
        if len(ready) == len(tasks) == len(set(map(id, self.parameters))):
            steps = {state["step"].item() for state in self.states}
            if len(steps) == 1:  # The usual case.
                rule, key = self.rule_and_key(int(steps.pop()) + 1, False)
                addresses = list(map(Tensor.data_ptr, self.gradients))
                return [Work(rule, key, self.parameters, self.states, ready, addresses)]
        return self._one_by_one(tasks, checked, new_states)

    def _one_by_one(
        self, tasks: list[bytes | None], checked: dict[int, Checked], new_states: dict[int, State]
    ) -> list[Work]:
        listed: list[Work] = []
        open_to = None  # The kind of parameter that the last work has room for.
        # A parameter that is listed twice takes two steps, as in torch.
        repeats: defaultdict[int, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        columns = self.numbers, self.parameters, self.gradients, self.states, tasks
        for number, parameter, gradient, state, task in zip(*columns):
            is_new = bool(self.names) and state.get(self.names[0]) is None
            if task is None:
                state = self._checked_state(number, parameter, gradient, state, new_states)
                tensors = [parameter, gradient, *map(state.__getitem__, self.names)]
                task = _update.task_for(number, tensors)
                if task and (mark := _marks([parameter], [gradient], [state], self.names)[0]):
                    checked[number] = Checked(mark, task)
            kind = int(state["step"].item()) + next(repeats[id(parameter)]), is_new
            if task is None or kind != open_to:
                listed.append(Work(*self.rule_and_key(*kind)))
            work, open_to = listed[-1], None if task is None else kind
            if task is None:
                work.function = _update.prepare(work.rule, work.key, tensors, number)
            else:
                work.tasks.append(task)
                work.gradients.append(gradient.data_ptr())
            work.parameters.append(parameter)
            work.states.append(state)
        return listed

    def _checked_state(
        self, number: int, parameter: Tensor, gradient: Tensor, state: State, new: dict[int, State]
    ) -> State:
        _update.check_parameter(number, parameter, gradient)
        complete = new.get(id(parameter)) or _moments.completed(state, self.names, parameter)
        if complete is not state:
            new[id(parameter)] = complete
        _update.check_state(number, parameter, self.names, *map(complete.__getitem__, self.names))
        return complete


def _marks(
    parameters: list[Tensor], gradients: list[Tensor], states: list[State], names: Sequence[str]
) -> Sequence[_Mark | None]:
    """A new gradient may lie anywhere. It goes a property at a time, so that the loops are C's."""
    unknown = [None] * len(parameters)
    if not {*map(type, parameters), *map(type, gradients)} <= {*PLAIN_TYPES}:
        return unknown
    try:
        columns: list[Iterator[object]] = [
            map(Tensor.data_ptr, parameters),
            map(attrgetter("shape", "dtype"), parameters),
            map(Tensor.is_contiguous, parameters),
            map(attrgetter("shape", "dtype", "is_cpu"), gradients),
            map(Tensor.is_contiguous, gradients),
            map(Tensor.is_neg, gradients),
            map(Tensor.storage_offset, gradients),
            map(UntypedStorage.nbytes, map(Tensor.untyped_storage, gradients)),
            map(attrgetter("dtype", "is_cpu"), map(itemgetter("step"), states)),
        ]
        for name in names:
            moments = list(map(itemgetter(name), states))
            columns += map(Tensor.data_ptr, moments), map(attrgetter("nbytes"), moments)
        return list(zip(*columns))
    except (AttributeError, KeyError, RuntimeError, TypeError):  # It is missing, or sparse.
        return unknown
