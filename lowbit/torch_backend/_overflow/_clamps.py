"""A clamp to the end of a format, and then a cast to it, is a cast that saturates.

``x.clamp(-448, 448).to(torch.float8_e4m3fn)`` shows no overflow in either step. So at the clamp,
`x` is measured for the formats that end near 448. That is kept with the result, and counts if the
result is cast to one of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from lowbit.formats import Format
from lowbit.overflow._watching import origins
from lowbit.overflow._watching.families import F
from lowbit.overflow._watching.ledger import Site
from lowbit.overflow._watching.origins import Finding
from lowbit.torch_backend._overflow._measure import FLOATS, format_of, measure, storage_of
from lowbit.torch_backend._overflow._places import Places
from lowbit.torch_backend._overflow._schemas import Invocation

_Cut = dict[Format, tuple[Site, Finding]]


class Clamps:
    def __init__(self) -> None:
        self.in_use = False
        self._cut: weakref.WeakKeyDictionary[torch.UntypedStorage, _Cut] | None = None
        self._latest: _Cut = {}  # That of the clamp under way.

    def prepare(self, call: Invocation, places: Places) -> None:
        x, *bounds = call.operands
        self._latest = {}
        if not isinstance(x, Tensor) or x.dtype not in FLOATS or call.traits.zipped:
            return
        for bound in bounds:
            if isinstance(bound, Tensor):
                bound = measure(bound).absmax if bound.dtype in FLOATS and not bound.ndim else 0
            for fmt in origins.ending_near(bound):
                for finding in origins.clamped(measure(x, fmt), fmt):
                    self._latest[fmt] = places.site(call.name, call.node), finding
                    self.in_use = True

    def follow(
        self, call: Invocation, result: Tensor, fmt: Format
    ) -> Iterator[tuple[Site, Finding]]:
        """What was clamped for `fmt`, if `call` is the cast to it."""
        self._cut = weakref.WeakKeyDictionary() if self._cut is None else self._cut
        family, source = call.traits.family, next(iter(call.operands), None)
        storage, casts = storage_of(source), family is F.CAST or call.traits.own is not None
        cut = {} if storage is None else self._cut.get(storage, {})
        if casts and fmt in cut and source is not None and format_of(source.dtype) != fmt:
            yield cut[fmt]
        if family is F.CLAMP:
            cut = {**self._latest, **cut}
        elif not (casts or family is F.MOVE or call.name == "round"):
            cut = {}
        storage = storage_of(result)
        if storage is not None and (cut or storage in self._cut):
            self._cut[storage] = cut
