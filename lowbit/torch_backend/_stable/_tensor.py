"""The STensor class of torch: a wrapper subclass, which autograd and the compiler can follow.

``torch.exp(s)`` arrives twice. `__torch_function__` sees it before autograd does, and steps in only
for the few functions of `_functions`. `__torch_dispatch__` then gets ``aten.exp``, and `_operators`
finds its rule. As autograd lies between the two, the backward pass runs on those rules as well.
"""

from __future__ import annotations

import copy
from typing import Any, Callable

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor
from torch import dtype as TorchDType

from lowbit.stable import _api, _contractions, _options, _pickling
from lowbit.stable._errors import unfit_conversion
from lowbit.stable._ops import ADD, MATMUL, MULTIPLY
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, Operator
from lowbit.torch_backend._stable import _operators, _shortcuts, _storage
from lowbit.torch_backend._stable._conversions import (
    ToPlain,
    lift,
    lifted,
    note_stensors,
    options_in_force,
    unobserved,
)
from lowbit.torch_backend._stable._functions import SPECIAL, is_big_int, scalars_exact
from lowbit.torch_backend._stable._storage import Stored, fitted, to_number, to_plain, wrap
from lowbit.torch_backend._state import is_readable

Bits = tuple[bool, bool]  # Whether it is the lazy conjugate, and the lazy negative, of its parts.
_UNTRACEABLE = (
    "torch.compile cannot trace an STensor's data, scale or exponent: read them outside the "
    "compiled function, or use torch.frexp"
)
_COERCION = "__coerce_same_metadata_as_tangent__"
_OWN_ATTRIBUTES = {"_stable_dims", "_copied_from_a_slice", "_negated", "_known_layout"}
_OWN_ATTRIBUTES |= {"_mantissa", "_exponent"}


def _foreign(attributes: dict[str, object]) -> dict[str, object]:
    """Those that the user set, or torch, as for a Parameter."""
    return {name: x for name, x in attributes.items() if name not in _OWN_ATTRIBUTES}


@unobserved
def _as_stensor_gradient(gradient: Tensor, bits: Bits, kind: type | None = None) -> Tensor | None:
    """An unused result of a compiled graph gets plain zeros, and torch asks those to convert.

    So this must be a method of Tensor. None is the answer that torch assumes without one.
    """
    return _storage.as_stensor(gradient) if kind is STensor and not any(bits) else None


def _read_part(x: Stored, name: str) -> Tensor:
    """`data`, `scale` or `exponent`, which depend on the values and so cannot be traced."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_read_part, reason=_UNTRACEABLE)(x, name)
    with _options.applied(options_in_force()), _internals.no_torch_function():
        return vars(_api.STensor)[name].fget(x)


class STensor(Stored):
    """An STensor that goes wherever a Tensor goes: see `lowbit.STensor`.

    >>> import torch
    >>> from lowbit.torch_backend import STensor
    >>> s = STensor(torch.tensor([1.0, 3.0]), torch.tensor(500.0))
    >>> torch.softmax(s.log(), 0).torch()
    tensor([0.2500, 0.7500])
    """

    __module__ = "lowbit.torch_backend"  # Pickles name it.

    _framework = "torch"
    _number = to_number

    __add__ = _shortcuts.operator(ADD, "__add__")
    __radd__ = _shortcuts.operator(ADD, "__radd__")
    __mul__ = _shortcuts.operator(MULTIPLY, "__mul__")
    __rmul__ = _shortcuts.operator(MULTIPLY, "__rmul__")
    __matmul__ = _shortcuts.operator(MATMUL, "__matmul__")
    __rmatmul__ = _shortcuts.operator(MATMUL, "__rmatmul__")
    __sub__ = _shortcuts.operator(None, "__sub__")
    __rsub__ = _shortcuts.operator(None, "__rsub__")
    __truediv__ = _shortcuts.operator(None, "__truediv__")
    __rtruediv__ = _shortcuts.operator(None, "__rtruediv__")
    __pow__ = _shortcuts.operator(None, "__pow__")
    __rpow__ = _shortcuts.operator(None, "__rpow__")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with _internals.no_torch_function():
            if not kwargs and (made := _shortcuts.dispatched(func, args)) is not None:
                return made
            result = _operators.dispatch(func, args, kwargs or {})
            if type(result) is cls:
                _storage.keep_layout(result, args)
            return result

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        with _internals.no_subclass_function():
            note_stensors((*args, *kwargs.values()) if kwargs else args)
            special = SPECIAL.get(func)
            if special is not None:
                return special(func, *args, **kwargs or {})
            try:
                return func(*args, **kwargs or {})
            except OverflowError:
                if not any(map(is_big_int, args)):
                    raise
            return scalars_exact(func, *args, **kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Bits]:
        return ["_mantissa", "_exponent"], (self.is_conj(), self.is_neg())

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], bits: Bits, size: object, stride: object
    ) -> Stored:
        if not hasattr(Tensor, _COERCION):
            setattr(Tensor, _COERCION, _as_stensor_gradient)
        return _storage.with_bits(wrap(parts["_mantissa"], parts["_exponent"]), *bits)

    def __coerce_same_metadata_as_tangent__(
        self, bits: Bits, kind: type | None = None
    ) -> Tensor | None:
        """A compiled graph with plain results takes plain gradients."""
        return to_plain(self._number(), self.dtype) if kind is Tensor else None

    def _is_eager(self) -> bool:
        return is_readable(self._mantissa)

    def _numpy(self, array: Tensor) -> NDArray[np.generic]:
        array = array.detach().cpu()
        return (array.float() if array.dtype is torch.bfloat16 else array).numpy()

    def _details(self) -> str:
        usual = self.dtype in (torch.get_default_dtype(), torch.complex64)
        device = "" if self.is_cpu else f", device='{self.device}'"
        dtype = "" if usual else f", dtype={self.dtype}"
        return f"{device}{dtype}{', requires_grad=True' if self.requires_grad else ''}"

    @unobserved
    def _converted(self, dtype: TorchDType | None) -> Tensor:
        dtype = self.dtype if dtype is None else dtype
        if dtype not in _storage.PRECISION or (self.is_complex() and not dtype.is_complex):
            kind = "complex" if self.is_complex() else "float or complex"
            raise TypeError(f"dtype must be a torch {kind} dtype of 16 bits or more, got {dtype!r}")
        return ToPlain.apply(self, dtype)

    def _widest(self) -> Tensor:
        wide = torch.complex128 if self.is_complex() else torch.float64
        if _internals.key_is_excluded(torch.DispatchKey.Python):
            # torch.tensor([s, ...]) switches subclasses off, and will round these to their dtype.
            error = unfit_conversion("torch.tensor, unlike torch.stack,", str(self.dtype))
            return fitted(self._number(), self.dtype, error).cpu().to(wide)
        x = to_number(self.detach().cpu())
        if _options.current() is None:
            return to_plain(x, wide)
        return fitted(x, wide, unfit_conversion("a Python number, inside stabilize,", "float64"))

    def _resolved(self) -> Any:
        return self.detach().resolve_conj().resolve_neg()

    @unobserved
    def _shown_exponent(self) -> Tensor:
        if torch.compiler.is_compiling():
            raise RuntimeError(_UNTRACEABLE)
        return super()._shown_exponent()

    @unobserved
    def _shown_data(self) -> Tensor:
        return ToPlain.apply(lift(self.detach(), -self._shown_exponent(), ()), self.dtype)

    @unobserved
    def _value(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @property
    def data(self) -> Tensor:
        """The mantissas, unless `stabilize` was told otherwise. For the values see `detach`."""
        if torch.compiler.is_dynamo_compiling():
            options = options_in_force()
            if options is not None and options.data == "value":
                return self.detach()
        return _read_part(self, "data")

    @data.setter
    @unobserved
    def data(self, value: Tensor) -> None:
        options = options_in_force()
        if options is not None and options.data == "value":
            value = lifted(value)
        if not isinstance(value, STensor):
            raise TypeError(
                "an STensor's data is only its mantissa: assign an STensor, or use copy_ under "
                "torch.no_grad()"
            )
        new = value._resolved()
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]
        self._mantissa, self._exponent = new._mantissa, new._exponent
        self._stable_dims, self._negated = value._stable_dims, False

    scale = property(lambda self: _read_part(self, "scale"), doc=_api.STensor.scale.__doc__)
    exponent = property(
        lambda self: _read_part(self, "exponent"), doc=_api.STensor.exponent.__doc__
    )
    __str__ = unobserved(_api.STensor.__str__)
    __repr__ = unobserved(_api.STensor.__repr__)  # type: ignore[assignment]

    @unobserved
    def item(self) -> Any:
        """The nearest Python number, which may be inf or 0, but not inside `stabilize`."""
        return self._widest().item()

    @unobserved
    def tolist(self) -> Any:
        """The nearest Python numbers, which may be inf or 0, but not inside `stabilize`."""
        return self._widest().tolist()

    @unobserved
    def numpy(self, *, force: bool = False) -> NDArray[np.generic]:
        """A copy in NumPy. It is an error if some value does not fit the dtype."""
        plain = fitted(self._number(), self.dtype, unfit_conversion("numpy()", str(self.dtype)))
        return plain.requires_grad_(self.requires_grad).numpy(force=force)

    def __array__(self, dtype: DTypeLike | None = None, copy: object = None) -> NDArray[np.generic]:
        wide = dtype is not None and np.dtype(dtype) in (np.float64, np.complex128)
        x = self.to(torch.promote_types(self.dtype, torch.float64)) if wide else self
        return np.asarray(x.numpy(), dtype)

    @unobserved
    def __bool__(self) -> bool:
        return bool(self._mantissa)

    def is_nonzero(self) -> bool:
        return bool(self)

    @unobserved
    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        x = self._resolved()._number()
        mantissa, exponent = x.real.frexp()
        imag_exponent = None
        if self.is_complex():
            imag, imag_exponent = x.imag.frexp()
            mantissa = torch.complex(mantissa, imag)
        state = {
            "version": _pickling.VERSION,
            "imag_exponent": imag_exponent,
            "stable_dims": self._stable_dims,
            "requires_grad": self.requires_grad,
            "attributes": _foreign(vars(self)),
        }
        return STensor, (mantissa.to(self.dtype, copy=True), exponent), state

    @unobserved
    def __setstate__(self, state: dict[str, Any]) -> None:
        """The constructor gave each imaginary part the exponent of its real part."""
        _pickling.check_version(state)
        if state["imag_exponent"] is not None:
            self.imag.copy_(lift(self._mantissa.imag, state["imag_exponent"], ()))
        self._stable_dims = tuple(state["stable_dims"])
        self.requires_grad_(state["requires_grad"])
        vars(self).update(_foreign(state["attributes"]))

    @unobserved
    def __deepcopy__(self, memo: dict[int, object]) -> Stored:
        if not self.is_leaf:
            raise RuntimeError(
                "only leaves of a graph can be deep-copied: detach the STensor first"
            )
        x = self._resolved()
        made = wrap(*copy.deepcopy((x._mantissa, x._exponent), memo))
        made._stable_dims, made.requires_grad = self._stable_dims, self.requires_grad
        vars(made).update(copy.deepcopy(_foreign(vars(self)), memo))
        made.grad = copy.deepcopy(self.grad, memo)
        return made

    def torch(self, dtype: TorchDType | None = None) -> Tensor:
        """The same as `to_array`."""
        return self.to_array(dtype)


Stored._concrete = STensor
torch.serialization.add_safe_globals([STensor])
if (_autoray := _contractions.autoray()) is not None:
    _autoray.register_backend(STensor, "torch")
