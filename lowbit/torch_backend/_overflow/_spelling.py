"""Reads from a caller's bytecode where the dtype in a call came from.

In a float32 run, ``x.to(torch.float32)`` and ``x.to(y.dtype)`` are one call with one argument. Only
the code tells them apart. `_loads` lists what the call's arguments load, nearest first: for the
second, ``y.dtype`` and then ``x.to``. `Spelling` finds the dtype among those. A constant stays
float32. A read of some tensor's dtype, which it is told of as it happens, follows that tensor. A
variable is traced to its assignments, and a parameter to the call that passed it. Anything else,
such as ``self.compute_dtype``, is not known.
"""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import types
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from lowbit.overflow._watching.ledger import Doubt

_NAMES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "STORE_FAST_LOAD_FAST")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ENDS = ("STORE", "POP_TOP", "POP_JUMP", "RETURN", "PRECALL", "CALL")
_WIDE_NAMES = {"float32", "float", "float64", "double"}
_MOST_STEPS = 6  # From a variable to its value, or from a parameter to its caller.
_IN_A_BRANCH = 12  # Instructions.


class Meaning(NamedTuple):
    """What a dtype would be in the converted model."""

    narrow: bool
    doubt: Doubt | None = None
    known: bool = True


WIDE, NARROW, UNKNOWN = Meaning(False), Meaning(True), Meaning(True, known=False)


class _Load(NamedTuple):
    """``name.attribute.attribute``. There is no name if it starts from a call or an index."""

    name: str | None
    is_global: bool
    attributes: tuple[str, ...]
    offset: int  # Of its last instruction.
    is_else: bool  # It is the second arm of a conditional expression.


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> tuple[list[dis.Instruction], list[int]]:
    found = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    return found, [each.offset for each in found]


def _names(instruction: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13, one instruction may have two."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


@functools.lru_cache(maxsize=4096)
def _loads(code: CodeType, offset: int) -> list[_Load]:
    """What was loaded for the call or the assignment at `offset`, since any earlier call."""
    instructions, offsets = _instructions(code)
    end = bisect.bisect_right(offsets, offset) - 1
    while end and instructions[end - 1].opname in ("PRECALL", "KW_NAMES"):
        end -= 1
    loads, attributes = [], list[dis.Instruction]()
    for place in range(end - 1, -1, -1):
        each = instructions[place]
        if each.opname in _ATTRIBUTES:
            attributes.insert(0, each)
            continue
        path, last = tuple(x.argval for x in attributes), [each, *attributes][-1].offset
        if each.opname.startswith(_NAMES):
            *others, name = _names(each)
            is_else = instructions[place - 1].opname == "JUMP_FORWARD"
            loads.append(_Load(name, each.opname in _NAMES[2:4], path, last, is_else))
            loads += [_Load(x, False, (), -1, False) for x in others if "STORE" not in each.opname]
        elif attributes:
            loads.append(_Load(None, False, path, last, False))
        attributes = []
        if each.opname.startswith(_ENDS) and (loads or not each.opname.startswith("STORE")):
            break
    return loads


@functools.lru_cache(maxsize=4096)
def _assignments(code: CodeType, name: str) -> list[int]:
    stores = [x for x in _instructions(code)[0] if x.opname.startswith(("STORE_FAST", "STORE_DE"))]
    return [each.offset for each in stores if name in _names(each)]


@functools.lru_cache(maxsize=4096)
def widens_if_narrow(code: CodeType, offset: int) -> bool:
    """Whether the dtype that is read at `offset` is tested, and the branch casts to float32."""
    instructions, offsets = _instructions(code)
    later = instructions[bisect.bisect_right(offsets, offset) :][: 2 * _IN_A_BRANCH]
    for place, each in enumerate(later[:_IN_A_BRANCH]):
        if each.opname in ("COMPARE_OP", "CONTAINS_OP", "IS_OP"):
            branch = later[place : place + _IN_A_BRANCH]
            return any(x.opname in _ATTRIBUTES and x.argval in _WIDE_NAMES for x in branch)
        if each.opname.startswith(_ENDS):
            break
    return False


@functools.lru_cache(maxsize=1024)
def _has_finfo_of_float32(code: CodeType) -> bool:
    names = [x.argval for x in _instructions(code)[0] if x.opname in _ATTRIBUTES]
    return any(a == "finfo" and b in _WIDE_NAMES for a, b in zip(names, names[1:]))


def spells_out(frame: FrameType, limit: float) -> bool:
    """Whether the code means this very limit of float32's, and not that of its tensors' dtype."""
    constants = (frame.f_globals.get(name) for name in frame.f_code.co_names)
    named = any(type(each) is float and abs(each) == abs(limit) for each in constants)
    return named or _has_finfo_of_float32(frame.f_code)


class Spelling:
    def __init__(self) -> None:
        self._reads: dict[tuple[CodeType, int], Meaning] = {}
        self._latest: tuple[CodeType, int] | None = None  # If no call has taken a dtype since.

    def read(self, frame: FrameType, meaning: Meaning) -> None:
        """`frame` is reading the dtype of a tensor."""
        self._latest = frame.f_code, frame.f_lasti
        self._reads[self._latest] = meaning

    def meaning(self, frame: FrameType, dtype: torch.dtype) -> Meaning:
        """That of `dtype`, in the call that `frame` is making."""
        latest, self._latest = self._latest, None
        arms = list(self._arms(frame, frame.f_lasti, dtype, 0))
        if len(arms) > 1:  # If an arm is a read, it was taken only if it has just happened.
            code = frame.f_code
            taken = [arm for arm in arms if (code, arm[0].offset) == latest]
            arms = taken or [arm for arm in arms if (code, arm[0].offset) not in self._reads]
        return _agreed([meaning for _, meaning in arms]) or UNKNOWN

    def _arms(
        self, frame: FrameType, offset: int, dtype: torch.dtype, steps: int, every: bool = False
    ) -> Iterator[tuple[_Load, Meaning]]:
        """The nearest load that gives `dtype` with its alternatives, or `every` such load."""
        for load in _loads(frame.f_code, offset):
            meaning = self._of(load, frame, dtype, steps)
            if meaning is not None:
                yield load, meaning
                if not (load.is_else or every):
                    return

    def _of(self, load: _Load, frame: FrameType, dtype: torch.dtype, steps: int) -> Meaning | None:
        """None if the load does not give `dtype`."""
        if load.attributes and (frame.f_code, load.offset) in self._reads:
            return self._reads[frame.f_code, load.offset]
        if load.attributes[-1:] == (str(dtype).removeprefix("torch."),):
            return WIDE
        if load.name is None:
            return None
        owner, value = None, (frame.f_globals if load.is_global else frame.f_locals).get(load.name)
        for attribute in load.attributes:
            if isinstance(value, torch.Tensor):
                return None
            owner, value = value, inspect.getattr_static(value, attribute, None)
        if isinstance(value, property) and load.attributes[-1:] == ("dtype",):
            return NARROW  # A model's, which is that of its weights.
        if value is not dtype:
            return None
        if load.attributes:
            return WIDE if isinstance(owner, types.ModuleType) else UNKNOWN
        if load.is_global or steps == _MOST_STEPS:
            return WIDE if load.is_global else UNKNOWN
        return self._of_variable(load.name, frame, dtype, steps + 1)

    def _of_variable(self, name: str, frame: FrameType, dtype: torch.dtype, steps: int) -> Meaning:
        code, found = frame.f_code, []
        for offset in _assignments(code, name):
            if offset < frame.f_lasti:
                found += [x for _, x in self._arms(frame, offset, dtype, steps)] or [UNKNOWN]
        caller = frame.f_back
        if caller and name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
            found += [x for _, x in self._arms(caller, caller.f_lasti, dtype, steps, every=True)]
        return _agreed(found) or UNKNOWN


def _agreed(meanings: list[Meaning]) -> Meaning | None:
    return meanings[0] if len(set(meanings)) == 1 else None
