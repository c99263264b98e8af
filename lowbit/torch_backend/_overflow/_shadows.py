"""The value that each tensor of a wide run would have in the converted model: its *shadow*.

A shadow belongs to a storage, and lies as that does. So the shadow of ``x[2:].T`` is that same view
of the shadow of `x`, and a write through one view shows in all. One thing doesn't fit this:
``x.float()`` copies in a narrow run, but shares the memory of a float32 `x`. The tensor that it
gives, and the views of that, have a shadow of their own.

A float tensor with no entry is one that the run has not made, and has yet to be converted.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from lowbit.overflow._watching.ledger import Doubt
from lowbit.torch_backend._overflow._measure import storage_of, whole
from lowbit.torch_backend._overflow._narrow import CONVERTIBLE


@dataclass
class Shadow:
    values: Tensor | None = None  # Any tensor on its storage. None if it equals the wide value.
    source: torch.dtype | None = None  # The dtype of the wide tensor.
    shift: int = 0  # How many elements earlier than the wide tensor it lies.
    doubt: Doubt | None = None  # It is narrow only by a guess.
    gradient_of: int | None = None  # The number of the autograd node that made it.


def can_shadow(x: Tensor) -> bool:
    return storage_of(x) is not None and not (x.is_nested or x.is_quantized)


class Shadows:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype  # The narrow one.
        self._of_storages = weakref.WeakKeyDictionary[torch.UntypedStorage, Shadow]()
        self._of_tensors = WeakIdKeyDictionary()
        self.doubted = weakref.WeakKeyDictionary[torch.UntypedStorage, Doubt]()  # With no entry.

    def entry(self, x: Tensor) -> Shadow | None:
        if self._of_tensors and x in self._of_tensors:
            own: Shadow = self._of_tensors[x]
            return own
        storage = storage_of(x)
        return None if storage is None else self._of_storages.get(storage)

    def is_narrow(self, x: Tensor) -> bool:
        shadow = self.entry(x)
        if shadow is None:
            return x.dtype in CONVERTIBLE
        return (x if shadow.values is None else shadow.values).dtype is self._dtype

    def view(self, x: Tensor, shadow: Shadow) -> Tensor | None:
        """None if `x` has outgrown its shadow, or reads narrow values as another dtype."""
        values = shadow.values
        if values is None:
            return x
        if x.dtype is not shadow.source:
            shift, rest = divmod(shadow.shift * values.itemsize, x.itemsize)
            if rest or values.dtype is not shadow.source:
                return None
            like = values.new_empty(0, dtype=x.dtype).set_(values.untyped_storage())
        else:
            like, shift = values, shadow.shift
        try:
            found = like.as_strided(x.shape, x.stride(), int(x.storage_offset()) - shift)
        except RuntimeError:
            return None
        return found.conj() if x.is_conj() else found.neg() if x.is_neg() else found

    def put(self, x: Tensor, values: Tensor | None, alone: bool = False) -> Shadow:
        """`values` has the strides of `x`. With `alone`, others on its storage keep theirs."""
        shift = 0 if values is None else int(x.storage_offset() - values.storage_offset())
        shadow = Shadow(values, x.dtype, shift)
        if alone or (self._of_tensors and x in self._of_tensors):
            self._of_tensors[x] = shadow
        else:
            self._of_storages[x.untyped_storage()] = shadow
        return shadow

    def part_from_wide(self, x: Tensor) -> Tensor:
        """Gives a shadow that equals the wide value memory of its own, and returns that."""
        self.drop(x)
        self.put(whole(x), values := whole(x).clone())
        return values

    def doubt(self, x: Tensor, doubt: Doubt) -> None:
        shadow = self.entry(x)
        if shadow is not None:
            shadow.doubt = doubt
        elif can_shadow(x):
            self.doubted[x.untyped_storage()] = doubt

    def drop(self, x: Tensor) -> None:
        """It will be converted anew when it is next read."""
        storage = storage_of(x)
        if storage is not None:
            self._of_tensors.pop(x, None)
            self._of_storages.pop(storage, None)

    def pass_on(self, source: Tensor, views: object) -> None:
        if self._of_tensors and source in self._of_tensors:
            for view in views if isinstance(views, (list, tuple)) else [views]:
                if isinstance(view, Tensor):
                    self._of_tensors[view] = self._of_tensors[source]


def laid_out_as(x: Tensor, values: Tensor) -> Tensor:
    """`values`, or a copy of them, with the strides of `x`."""
    steps = zip(x.shape, x.stride(), values.stride())
    if x.stride() == values.stride() or all(size < 2 or a == b for size, a, b in steps):
        return values
    return values.new_empty_strided(x.shape, x.stride()).copy_(values)


def stretch_of(x: Tensor) -> Tensor:
    """The memory from the first element of `x` to its last, as a vector."""
    reach = 1 + sum((size - 1) * step for size, step in zip(x.shape, x.stride()))
    return x.as_strided((reach if x.numel() else 0,), (1,))
