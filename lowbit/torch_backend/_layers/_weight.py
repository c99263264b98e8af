"""What `layer.weight` gives: a tensor to other people's code, and a QTensor to ours.

Models reach for weights themselves. T5 asks for ``wo.weight.dtype``, Falcon computes
``x @ weight.T``, and peft merges by ``weight.data += delta``. A `PackedWeight` has the shape, dtype
and device of the dense weight, and no memory but its codes and scales. What is done to it goes one
of three ways:

- A product, a transpose or a choice of rows is in `RULES`, and stays packed.
- A write raises.
- Anything else reads the dequantized values. If it gives a view of them, that view is `ReadOnly`
  too, because a write to it would be lost.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

from lowbit.formats import FormatLike
from lowbit.quantization import QTensor, Scheme
from lowbit.quantization._transposing import ActsAsQTensor, transposed
from lowbit.torch_backend import _internals
from lowbit.torch_backend._layers._multiplying import of_parts

RULES: dict[object, Callable[..., Any]] = {}
"""By torch function or operator. A rule gives NotImplemented for a call that it doesn't cover."""


def refuse_write(what: object) -> NoReturn:
    raise RuntimeError(
        f"a packed weight is read-only, and {what} would write to it: assign a new QTensor to the "
        "layer's weight, or merge a peft adapter with lowbit.torch_backend.merge_lora"
    )


class ReadOnly(Tensor):
    """A view of a packed weight's values."""

    _dense: Tensor
    _pin: object

    def __new__(cls, dense: Tensor) -> Any:
        return _outside_dynamo(_read_only)(dense)

    def __init__(self, *_: object) -> None:
        pass

    def _read(self) -> Tensor:
        return self._dense

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnly({self._dense!r})"

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with _internals.no_subclass_function():
            result = RULES[func](*args, **(kwargs or {})) if func in RULES else NotImplemented
            return func(*args, **(kwargs or {})) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: _internals.Operator,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, schema = kwargs or {}, _internals.schema_of(func)
        given = {**dict(zip([each.name for each in schema.arguments], args)), **kwargs}
        is_view = False
        for argument in schema.arguments:
            leaves = _internals.tree_leaves(given.get(argument.name))
            if argument.alias_info and any(isinstance(each, ReadOnly) for each in leaves):
                if argument.alias_info.is_write:
                    refuse_write(func)
                is_view = True
        result = RULES[func](*args, **kwargs) if func in RULES else NotImplemented
        if result is NotImplemented:  # Inference mode leaves operators whole.
            result = (
                func.decompose(*args, **kwargs) if torch.is_inference_mode_enabled() else result
            )
        if result is not NotImplemented:
            return result
        args, kwargs = _internals.tree_map(_read, (args, kwargs))
        result = func(*args, **kwargs)
        return _internals.tree_map(ReadOnly, result) if is_view else result

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        return ["_dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], *_: Any) -> Tensor:
        return ReadOnly(inner["_dense"])


class PackedWeight(ReadOnly, ActsAsQTensor):
    """The values of `stored`, or with `is_transposed`, those with the last two axes swapped."""

    stored: QTensor[Tensor]
    is_transposed: bool
    _views: dict[int | None, PackedWeight]  # Kept, since products keep a plan on each QTensor.
    _codes: Tensor
    _scales: Tensor
    _global_scale: Tensor | None

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        global_scale: Tensor | None,
        header: str,
        is_transposed: bool,
    ) -> Any:
        """torch.compile can make one only from tensors and plain values. Others call `of`."""
        q = of_parts(codes, scales, global_scale, header)
        return _outside_dynamo(_packed)(q, is_transposed)

    @staticmethod
    def of(q: QTensor[Tensor], is_transposed: bool = False) -> PackedWeight:
        if torch.compiler.is_dynamo_compiling():
            parts = q.codes, q.stored_scales, q.global_scale
            return PackedWeight(*parts, q._header(), is_transposed)
        return _outside_dynamo(_packed)(q, is_transposed)

    def swapped(self) -> PackedWeight:
        if None not in self._views:
            self._views[None] = PackedWeight.of(self.stored, not self.is_transposed)
        return self._views[None]

    def expert(self, index: int) -> PackedWeight:
        if index not in self._views:
            self._views[index] = PackedWeight.of(self.stored[index], self.is_transposed)
        return self._views[index]

    def _read(self) -> Tensor:
        return self.dequantize()

    def _guarded(self, part: Tensor) -> Tensor:
        """A write to a part that was decoded or transposed just now would be lost."""
        is_stored = part is self.stored.codes or part is self.stored.stored_scales
        return part if is_stored else ReadOnly(part)

    # What follows is QTensor's interface.

    @property
    def qtensor(self) -> QTensor[Tensor]:
        """The same values as a QTensor. It is a copy if they are stored the other way round."""
        return transposed(self.stored) if self.is_transposed else self.stored

    @property
    def scheme(self) -> Scheme:
        return self.stored.scheme

    @property
    def codes(self) -> Tensor:
        return self._guarded(self.qtensor.codes)

    @property
    def stored_scales(self) -> Tensor:
        return self._guarded(self.qtensor.stored_scales)

    @property
    def scales(self) -> Tensor:
        return self._guarded(self.qtensor.scales)

    @property
    def global_scale(self) -> Tensor | None:
        return self.stored.global_scale

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.stored.nbytes

    def dequantize(self, dtype: FormatLike | None = None, *, out: Tensor | None = None) -> Tensor:
        if not self.is_transposed:
            return self.stored.dequantize(dtype, out=out)
        if out is None:
            return self.stored.dequantize(dtype).mT.contiguous()
        self.stored.dequantize(dtype, out=out.mT)
        return out

    def state_dict(self) -> dict[str, Tensor]:
        return self.qtensor.state_dict()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.stored!r}{'.mT' if self.is_transposed else ''}"

    def __deepcopy__(self, memo: dict[int, object]) -> PackedWeight:
        return PackedWeight.of(copy.deepcopy(self.stored, memo), self.is_transposed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is loaded as a QTensor."""
        q = self.qtensor
        return QTensor.from_state_dict, (q.state_dict(),)

    def __tensor_flatten__(self) -> tuple[list[str], object]:
        names = ["_codes", "_scales", "_global_scale"][: len(self.stored._parts)]
        return names, (self.stored._header(), self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: Mapping[str, Tensor], *rest: Any) -> Tensor:
        return PackedWeight(inner["_codes"], inner["_scales"], inner.get("_global_scale"), *rest[0])


def _outside_dynamo(make: Callable[..., Tensor]) -> Callable[..., Any]:
    """After a graph break, torch.compile would step into `make`, and meet a half-made tensor."""
    return _uncompiled(make) if _internals.compiler_is_loaded() else make


@functools.cache
def _uncompiled(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compiler.disable(make)


def _read_only(dense: Tensor) -> ReadOnly:
    view = _wrapper(ReadOnly, dense.shape, dense.dtype, dense.device, strides=dense.stride())
    view._dense = dense
    return view


def _packed(q: QTensor[Tensor], is_transposed: bool) -> PackedWeight:
    shape = (*q.shape[:-2], q.shape[-1], q.shape[-2]) if is_transposed else q.shape
    weight = _wrapper(PackedWeight, shape, getattr(torch, q._dtype), q.codes.device)
    weight.stored, weight.is_transposed, weight._views = q, is_transposed, {}
    weight._codes, weight._scales, weight._global_scale = q.codes, q.stored_scales, q.global_scale
    return weight


def _wrapper(
    cls: type, shape: Sequence[int], dtype: torch.dtype, device: torch.device, **layout: object
) -> Any:
    # It may be kept, or be the view of a normal tensor.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
        wrapper: Any = _internals.make_wrapper(cls, shape, dtype=dtype, device=device, **layout)
    wrapper._pin = weakref.ref(wrapper)  # Only this makes torch.utils.swap_tensors refuse it.
    return wrapper


def _read(value: object) -> object:
    return value._read() if isinstance(value, ReadOnly) else value
