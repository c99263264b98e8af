"""The numbers that code takes from `torch.finfo`, as they would be in the converted model.

``scores.masked_fill(mask, torch.finfo(scores.dtype).min)`` passes -3.4e38 in a float32 run, and
would pass -65504 in a float16 one. `tiny` and `eps` change likewise. They stay as they are where
the code spells out that it means those of float32.
"""

from __future__ import annotations

import math

import torch

from lowbit.torch_backend._overflow import _places, _spelling
from lowbit.torch_backend._overflow._narrow import Narrow, is_float
from lowbit.torch_backend._overflow._schemas import Invocation, flat, mapped

_WIDE = [torch.finfo(dtype) for dtype in (torch.float32, torch.bfloat16, torch.float64)]
_LARGEST = {each.max for each in _WIDE}
_SMALL = {each.tiny: "min_normal" for each in _WIDE} | {x.eps: "eps" for x in _WIDE if x.bits > 16}


def _is_limit(x: float) -> bool:
    return abs(x) in _LARGEST or abs(x) in _SMALL or 2.0**120 <= abs(x) < _WIDE[0].max


def narrowed(x: object, narrow: Narrow) -> object:
    if type(x) is not float or not _is_limit(x):
        return x
    frame = _places.callers_frame()
    if frame is not None and _spelling.spells_out(frame, x):
        return x
    if abs(x) in _SMALL:
        return math.copysign(getattr(narrow.fmt, _SMALL[abs(x)]), x)
    largest = min(torch.finfo(narrow.dtype).max, -x) if x < 0 else narrow.fmt.max
    return largest * (math.copysign(1, x) if abs(x) in _LARGEST else x / _WIDE[0].max)


def narrow_all(call: Invocation, narrow: Narrow) -> None:
    """Changes those among the arguments of `call`, if it computes in the narrow dtype."""
    if not any(type(x) is float and _is_limit(x) for x in flat(call.args)):
        return
    floats = [x for x in call.operands if is_float(x)]
    dtypes = {x.dtype for x in floats if x.ndim} or {x.dtype for x in floats}
    if ({call.kwargs["dtype"]} if call.kwargs.get("dtype") else dtypes) == {narrow.dtype}:
        call.args = mapped(lambda x: narrowed(x, narrow), call.args)
        del call.operands
