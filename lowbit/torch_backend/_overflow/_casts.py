"""The function mode of a prediction: it sees the casts that do nothing in the wide run.

In ``h = x.float(); y = (h * h).to(x.dtype)`` a converted model has x and y in 16 bits, and h and
its square in float32. In a float32 run neither cast reaches an operator, so both are caught here,
as Python calls. Each then gives an alias of its tensor, for which the shadow is cast.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any, Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lowbit.overflow._watching.ledger import Doubt, Ledger, Site
from lowbit.quantization import QTensor
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs
from lowbit.torch_backend._overflow import _places, _precision, _spelling
from lowbit.torch_backend._overflow._measure import unobserved
from lowbit.torch_backend._overflow._narrow import CONVERTIBLE, Narrow, is_float
from lowbit.torch_backend._overflow._places import Places
from lowbit.torch_backend._overflow._schemas import flat
from lowbit.torch_backend._overflow._shadows import Shadows, can_shadow
from lowbit.torch_backend._overflow._spelling import NARROW, WIDE, Meaning, Spelling
from lowbit.torch_backend._overflow._sums import alias_of

_FULL = (torch.float32, torch.float64)
_READ_DTYPE = vars(Tensor.__mro__[1])["dtype"].__get__
_WIDENING = {Tensor.float, Tensor.double}
_CASTS = {Tensor.to, Tensor.type, Tensor.type_as}
_TO_NUMPY = {Tensor.numpy, Tensor.__array__}
# These compute in float32, and cast their result back.
_WIDE_INSIDE = {functional.scaled_dot_product_attention, functional.rms_norm, torch.rms_norm}
# lowbit's own, whose casts are to the dtypes of their operands.
_FOLLOWING = ("lowbit.layers", "lowbit.torch_backend._gradients")
# These run Python code that has casts of its own.
_ENTERED = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_ENTERED |= {functional.multi_head_attention_forward}


class Casts(TorchFunctionMode):
    def __init__(self, narrow: Narrow, shadows: Shadows, places: Places, ledger: Ledger) -> None:
        super().__init__()
        self._narrow, self._shadows, self._places = narrow, shadows, places
        self._ledger, self._spelling = ledger, Spelling()
        self.args: Args = ()  # Those of the Python call under way.
        self.asked: Meaning | None = None  # The dtype that it names.
        self.is_casting = False
        self.left_torch: Site | None = None  # Where narrow values last went to NumPy.

    def __torch_function__(
        self, func: Callable[..., Any], types: Args, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        if func == _READ_DTYPE:
            self._read(args[0])
            return func(*args)
        if func in _ENTERED:
            return self._entered(func, types, args, kwargs)
        if func in _TO_NUMPY and self._shadows.is_narrow(args[0]):
            self.left_torch = self._places.site("numpy", None)
        inside = func in _WIDE_INSIDE and bool(args)
        asked = self.meaning_of(args[0]) if inside else self._asks_for(func, args, kwargs)
        before, self.args = (self.args, self.asked), args
        self.asked = WIDE if inside else asked
        try:
            result = func(*args, **kwargs)
            if getattr(func, "__name__", "").startswith("fft_"):
                self._try_narrow(func, args, kwargs)
            return result if asked is None else self._as(result, asked)
        finally:
            self.args, self.asked = before

    def _try_narrow(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        """A Fourier transform checks its dtype, and makes it complex, before any operator runs."""
        x = args[0] if args else kwargs.get("input")
        options = {name: each for name, each in kwargs.items() if name not in ("input", "out")}
        if is_float(x) and can_shadow(x) and self.meaning_of(x).narrow:
            try:
                with unobserved():
                    func(x.to(self._narrow.dtype), *args[1:], **options)
            except RuntimeError:
                self.note_no_kernel(func.__name__)

    def note_no_kernel(self, name: str) -> None:
        if not self._narrow.carried:
            self._ledger.note(
                f"torch refuses {name} in {self._narrow.fmt} on this device, so a real run would "
                "raise: cast its input to float32. Here it ran in float32, and was rounded."
            )

    def _entered(self, func: Callable[..., Any], types: Args, args: Args, kwargs: Kwargs) -> object:
        enter = getattr(torch.overrides, "redispatch_function", None)  # It came with torch 2.12.
        if enter is None or any(kind is not Tensor for kind in types):
            result = func(*args, **kwargs)
        else:
            with self:
                result = enter(func, types, args, kwargs)
        if func is torch.autograd.grad and isinstance(result, tuple):  # Each has its input's dtype.
            pairs = zip(result, flat(args[1:2]))
            found = [self._as(g, self.meaning_of(x)) for g, x in pairs if isinstance(x, Tensor)]
            return tuple(found) if len(found) == len(result) else result
        return result

    def meaning_of(self, x: Tensor) -> Meaning:
        shadow = self._shadows.entry(x)
        if shadow is None and _precision.inside_kept_module():
            return WIDE
        return Meaning(self._shadows.is_narrow(x), shadow.doubt if shadow else None)

    def _as(self, x: object, meaning: Meaning) -> object:
        """`x`, or an alias of it whose shadow has the dtype that is meant."""
        if not isinstance(x, Tensor) or x.dtype not in _FULL or not can_shadow(x):
            return x
        present = self.meaning_of(x)
        if present.narrow == meaning.narrow and present.doubt == meaning.doubt:
            return x
        before, self.asked, self.is_casting = self.asked, meaning, True
        try:
            return alias_of(x)
        finally:
            self.asked, self.is_casting = before, False

    def _read(self, x: Tensor) -> None:
        frame, meaning = _caller(), self.meaning_of(x)
        self._spelling.read(frame, meaning)
        if meaning.narrow and _spelling.widens_if_narrow(frame.f_code, frame.f_lasti):
            reason = "the code tests a dtype, and would take a branch that this run did not"
            doubt = Doubt(*self._places.site("dtype", None), reason)
            self._shadows.doubt(x, doubt)
            self._spelling.read(frame, Meaning(True, doubt))

    def _asks_for(self, func: Callable[..., Any], args: Args, kwargs: Kwargs) -> Meaning | None:
        if func in _WIDENING:
            return WIDE
        dtype = kwargs.get("dtype", args[-1] if args else None)
        if func in _CASTS:
            for argument in (*args[1:], kwargs.get("other")):
                if isinstance(argument, Tensor):
                    return self.meaning_of(argument) if argument.dtype in _FULL else None
                dtype = argument if isinstance(argument, torch.dtype) else dtype
        if not isinstance(dtype, torch.dtype) or dtype not in _FULL or func is Tensor.view:
            return None
        return self._spelled(func.__name__, _caller(), dtype, args)

    def of_dequantized(self, dtype: torch.dtype, was_narrow: bool) -> Meaning:
        """For the `QTensor.dequantize` under way. lowbit's layers cast their own products."""
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and frame.f_code is not QTensor.dequantize.__code__:
            frame = frame.f_back
        if frame is None or frame.f_back is None:
            return WIDE
        given = frame.f_locals["dtype"]
        if given is None:
            return Meaning(was_narrow)
        if frame.f_back is not _places.callers_frame():
            return WIDE
        if dtype not in _FULL:
            return NARROW
        return self._spelled("dequantize", frame.f_back, dtype, ()) if given is dtype else WIDE

    def _spelled(self, name: str, frame: FrameType, dtype: torch.dtype, args: Args) -> Meaning:
        if _precision.inside_kept_module():
            return WIDE
        meaning = self._spelling.meaning(frame, dtype)
        if meaning.known:
            return meaning
        if _places.is_called_by(*_FOLLOWING):
            return NARROW
        given = [x for x in flat(args) if isinstance(x, Tensor) and x.dtype in CONVERTIBLE]
        models = {*self._narrow.sources, *(x.dtype for x in given if not self._shadows.entry(x))}
        if dtype not in (models or {torch.float32}):
            return WIDE
        reason = "harm follows if this dtype follows the model, which the code does not show"
        site = self._places.site(name, _internals.current_node())
        return Meaning(True, Doubt(*site, reason))


def _caller() -> FrameType:
    """The frame that made the call in hand."""
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("__torch_function__", "handle_torch_function"):
        frame = frame.f_back
    return frame
