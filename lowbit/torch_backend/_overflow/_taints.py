"""Which tensors hold an inf or a NaN that an origin made, or something computed from one.

If `y = x * x` overflows, the product is an origin, and y's storage gets a taint that names it, so
views of y have it too. `z = y + 1` uses y's taint and gives z one, while `tanh(y)` uses it and
rightly gives none. A taint that nothing ever uses was the end of its computation, as a loss is.
"""

from __future__ import annotations

import weakref
from collections import Counter

import torch

from lowbit.overflow._watching.flow import Taint, bundled, is_right, merge
from lowbit.overflow._watching.ledger import Origin
from lowbit.torch_backend._overflow._measure import FLOATS, measure, storage_of, whole


class _Record:
    def __init__(self, taint: Taint, x: torch.Tensor, mask: torch.Tensor | None) -> None:
        self.taint, self.mask, self.geometry = taint, mask, _geometry(x)
        self.origins = {*taint.carried, *taint.hidden}
        self.used = False


def _geometry(x: torch.Tensor) -> tuple[object, ...] | None:
    return None if x.is_nested else (x.shape, x.stride(), x.storage_offset(), x.dtype)


def _remaining(taint: Taint, written: torch.Tensor) -> Taint:
    """What is left of a storage's taint after a part of it was overwritten."""
    if written.dtype not in FLOATS or not taint.carried or measure(whole(written)).bad:
        return taint
    return taint._replace(carried={})


class Taints:
    def __init__(self) -> None:
        # It is empty while all is well.
        self.live = weakref.WeakKeyDictionary[torch.UntypedStorage, _Record]()
        self._unused: Counter[Origin] = Counter()
        self._exported: set[Origin] = set()  # They were unused when some floats came into torch.

    def _record(self, x: object) -> _Record | None:
        storage = storage_of(x) if self.live else None
        return None if storage is None else self.live.get(storage)

    def of(self, x: object) -> Taint | None:
        record = self._record(x)
        if record is None or all(each.harmful for each in (*record.origins, *record.taint.lost)):
            return None
        return record.taint

    def is_spoilt(self, x: object) -> bool:
        """Whether it holds what an inf or a NaN, that is known to do harm, has become."""
        record = self._record(x)
        return record is not None and any(
            (each.harmful or each.suspect) and each.kind != "underflow"
            for origin in record.origins
            for each in (origin, *origin.causes)
        )

    def has_overflowed(self, x: torch.Tensor) -> bool:
        """Whether it holds the inf, or the NaN, of an overflow that is no mask's."""
        record = self._record(x)
        origins = () if record is None else record.taint.carried
        overflowed = any(each.kind == "overflow" and not each.mask for each in origins)
        return overflowed and x.dtype in FLOATS and bool(measure(x).bad)

    def mask_of(self, x: object) -> torch.Tensor | None:
        """For integers: the elements that stem from a cast of inf or NaN."""
        record = self._record(x)
        if record is None or not isinstance(x, torch.Tensor):
            return None
        if x.is_floating_point() or not record.taint.carried:
            return None
        same = record.mask is not None and record.geometry == _geometry(x)
        return record.mask if same else torch.ones_like(x, dtype=torch.bool)

    def use(self, x: object) -> None:
        record = self._record(x)
        if record is not None and not record.used:
            record.used = True
            for origin in record.origins:
                self._unused[origin] -= 1
                if not self._unused[origin]:
                    del self._unused[origin]

    def set(self, x: torch.Tensor, taint: Taint | None, mask: torch.Tensor | None = None) -> None:
        storage = storage_of(x)
        if storage is None:
            if taint is not None:  # It can't be followed any further.
                taint.condemn()
            return
        if storage in self.live:
            if x.numel() * x.element_size() < storage.nbytes():
                taint, mask = merge([taint, _remaining(self.live[storage].taint, x)]), None
            self.use(x)
            del self.live[storage]
        if taint is not None:
            record = self.live[storage] = _Record(bundled(taint), x, mask)
            self._unused.update(record.origins)

    def move(self, x: torch.Tensor, copy: torch.Tensor) -> None:
        self.set(copy, self.of(x))
        self.use(x)

    def note_import(self) -> None:
        """Floats come from NumPy or a list. What no operator has used may have gone that way."""
        self._exported.update(self._unused)

    def forget_probes(self) -> None:
        """A scaler has skipped a step, so its overflows have reached nothing."""
        for storage, record in list(self.live.items()):
            if record.origins and all(each.excuse == "probing" for each in record.origins):
                del self.live[storage]

    def condemn_unused(self, dropped_too: bool) -> None:
        """Blames the origins of the unused taints whose tensors are still alive.

        With `dropped_too` it blames those of freed tensors as well, since code that returns no
        tensor may have read them in a way that no operator shows.
        """
        if not self._unused:
            return
        alive = {origin for each in self.live.values() if not each.used for origin in each.origins}
        for origin in self._unused if dropped_too else alive | (self._exported & {*self._unused}):
            if not is_right(origin):
                origin.blame()
