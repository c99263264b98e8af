"""Which tensors of a float32 run would still be float32 once the model is converted.

In ``h = x.float(); y = (h * h).to(x.dtype)`` a converted model has x and y in 16 bits, and h and
its square in float32. So those two are marked wide, and only x and y are held to the narrow range.

``x.float()`` does nothing in such a run, and reaches no operator, so it is caught as a Python
call. ``x.to(torch.float32)`` and ``x.to(y.dtype)`` are then the same call with the same argument.
Only the caller's code tells them apart.
"""

from __future__ import annotations

import dis
import functools
import weakref
from types import CodeType
from typing import Any, Callable

import torch
from torch.nn import Parameter, functional
from torch.overrides import TorchFunctionMode

from lowbit.formats import Format
from lowbit.overflow._watching.families import F, Family, Promoted, stays_wide
from lowbit.torch_backend._internals import Args, Kwargs
from lowbit.torch_backend._overflow import _places, _precision

_WIDE = (torch.float32, torch.float64)
_WIDENING = (torch.Tensor.float, torch.Tensor.double)
_CASTS = (torch.Tensor.to, torch.Tensor.type, torch.Tensor.type_as)
# These compute in float32, and cast their result back.
_WIDE_INSIDE = (functional.scaled_dot_product_attention, functional.rms_norm, torch.rms_norm)
_WIDE_NAMES = {"float32", "float", "float64", "double"}


class Prediction(TorchFunctionMode):
    def __init__(self, fmt: Format) -> None:
        super().__init__()
        self.fmt = fmt
        self.asked: bool | None = None  # Whether the call under way asks for a wide result.
        self._wide = weakref.WeakValueDictionary[int, torch.Tensor]()

    def is_wide(self, x: torch.Tensor) -> bool:
        return self._wide.get(id(x)) is x

    def mark(self, x: object) -> None:
        if isinstance(x, torch.Tensor) and x.dtype in _WIDE:
            self._wide[id(x)] = x

    def result_is_wide(self, family: Family, operands: Args) -> bool:
        if self.asked is not None:
            return self.asked
        if _precision.inside_kept_module():
            return True
        floats = [x for x in operands if isinstance(x, torch.Tensor) and x.is_floating_point()]
        if floats and all(x.dtype not in _WIDE for x in floats):
            return True  # If it is float32 all the same, that is on purpose.
        if not any(map(self.is_wide, floats)):
            return False
        kinds = [Promoted(self.is_wide(x), not x.ndim, isinstance(x, Parameter)) for x in floats]
        return stays_wide(family, kinds)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        inside = func in _WIDE_INSIDE and bool(args)
        wide = self.result_is_wide(F.OTHER, args) if inside else self._asks_for(func, args, kwargs)
        if wide is None:
            return func(*args, **kwargs)
        before, self.asked = self.asked, wide or inside
        try:
            result = func(*args, **kwargs)
            self.asked = wide
            if args and (inside or result is args[0]) and self.is_wide(result) != wide:
                result = torch.ops.aten.alias.default(result)  # The watcher takes it for the cast.
        finally:
            self.asked = before
        if wide:
            self.mark(result)
        return result

    def _asks_for(self, func: object, args: Args, kwargs: Kwargs) -> bool | None:
        if func in _WIDENING:
            return True
        dtype = kwargs.get("dtype")
        if dtype is None and func in _CASTS:
            for argument in args[1:]:
                if isinstance(argument, torch.Tensor):
                    return self.is_wide(argument) if argument.dtype in _WIDE else None
                dtype = argument if isinstance(argument, torch.dtype) else dtype
        if dtype not in _WIDE:
            return None
        frame = _places.callers_frame()
        if frame is None or _precision.inside_kept_module():
            return True
        attributes, constants = _names_in_call(frame.f_code, frame.f_lasti)
        named = any(frame.f_globals.get(name) is dtype for name in constants)
        return named or not attributes.isdisjoint(_WIDE_NAMES)


@functools.lru_cache(maxsize=1024)
def _names_in_call(code: CodeType, offset: int) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes and the globals that were loaded since the last call or statement."""
    before = [each for each in dis.get_instructions(code) if each.offset <= offset]
    while before and ("CALL" in before[-1].opname or before[-1].opname == "KW_NAMES"):
        before.pop()
    attributes, constants = set(), set()
    for each in reversed(before):
        if "CALL" in each.opname or each.opname.startswith(("STORE", "POP_TOP", "POP_JUMP")):
            break
        if each.opname == "LOAD_ATTR":
            attributes.add(each.argval)
        elif each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            constants.add(each.argval)
    return frozenset(attributes), frozenset(constants)
