"""Keeps a sample of each result in a run, and pairs two runs up into the steps of a `Trace`.

The third product on line 40 of "body.2" in the narrow run is paired with the third there in the
wide run. So an operation that only one run has, in a branch on a dtype, disturbs no others. Casts
between floats are such operations, as ``x.float()`` does nothing to float32. They are never paired:
the wide value of a cast is that of its source. Nor are the sums of a backward pass, since those
casts change the order in which gradients meet. Theirs is the sum of those of their terms.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType

import numpy as np
import torch
from torch import Tensor, nn

from lowbit.formats import Format
from lowbit.overflow import _nests
from lowbit.overflow._drifting import gaps
from lowbit.overflow._drifting.analysis import Step
from lowbit.overflow._drifting.gaps import Gap, Values
from lowbit.overflow._drifting.results import Numbers, numbers_in
from lowbit.overflow._watching.ledger import Ledger, Site
from lowbit.torch_backend import _internals
from lowbit.torch_backend._overflow._conversion import Conversion
from lowbit.torch_backend._overflow._measure import FLOATS, holds_floats, storage_of, unobserved
from lowbit.torch_backend._overflow._narrow import Narrow, is_float
from lowbit.torch_backend._overflow._schemas import Invocation
from lowbit.torch_backend._overflow._watcher import Rounding, Watcher, loss_of

_Key = tuple[Site, int, torch.Size]
_LEFT_BEHIND = (
    "the wide run read a tensor that the narrow run had left, as in a cache, so the result is not "
    "wholly wide: clear that cache, and have fn clear it first"
)


@dataclass
class _Entry:
    site: Site
    inputs: list[int]
    key: _Key | None = None  # By which its counterpart is found.
    sample: Values | None = None
    size: int = 0
    layout: object = None
    source: Values | None = None  # For a cast or a conversion, the sample before it.
    is_sum: bool = False  # Its wide value is the sum of those of its inputs.
    converted: bool = False
    is_narrow: bool = False  # It is new memory, of the narrow dtype.
    overflowed: bool = False  # The sample may have missed that.


@functools.lru_cache(maxsize=256)
def _places(size: int, device: torch.device, every: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(gaps.places(size)[:: every if size > gaps.SAMPLE else 1], device=device)


def _as_numpy(x: Tensor) -> Values | None:
    """It may share the memory of `x`."""
    if x.is_nested:
        x = torch.cat([part.flatten() for part in x.unbind()])
    if x.is_meta or storage_of(x := x.dequantize() if x.is_quantized else x.to_dense()) is None:
        return None
    if x.dtype in FLOATS and x.itemsize < (8 if x.is_complex() else 4):
        x = x.to(torch.complex64 if x.is_complex() else torch.float32)
    return x.numpy(force=True)


def _sample(x: Tensor, every: int = 1) -> Values | None:
    if x.dtype not in FLOATS or x.is_meta or x.is_nested or storage_of(x) is None:
        return None
    if x.is_complex():
        x = torch.view_as_real(x.resolve_conj())
    x, places = x.float() if x.itemsize == 1 else x, _places(x.numel(), x.device, every)
    taken = x.view(-1).index_select(0, places) if x.is_contiguous() else x.take(places)
    return (taken if taken.itemsize > 2 else taken.float()).numpy(force=True)


def numbers_of(result: object, copy: bool) -> Numbers:
    """With `copy`, nothing that runs later can change them."""

    def converted(x: object) -> Values | None:
        with unobserved():
            found = _as_numpy(x.detach()) if isinstance(x, Tensor) else np.asarray(x)
            shares = isinstance(x, Tensor) and (x.itemsize > 2 or not x.is_floating_point())
        return found.copy() if copy and shares and found is not None else found

    return numbers_in(result, converted)


def _as_on_any_dtype(site: Site, call: Invocation) -> Site:
    """CUDA picks its kernel for attention by the dtype."""
    return site._replace(op="attention") if "attention" in call.name else site


def _layout(x: Tensor) -> object:
    """Tensors on one storage that have the same layout have the same sample."""
    return x.numel() if x.is_contiguous() else (x.shape, x.stride()), x.storage_offset()


class Recorder(Watcher):
    """Without `judges`, it only keeps samples, to be those of the wide run."""

    def __init__(
        self, ledger: Ledger, model: nn.Module | None, narrow: Narrow | None, judges: bool
    ) -> None:
        super().__init__(ledger, model, narrow)
        self._narrow, self._judges = narrow, judges
        self.conversion: Conversion | None = None
        self.entries: list[_Entry] = []
        self._latest = weakref.WeakKeyDictionary[torch.UntypedStorage, int]()  # Its last write.
        self._numbers: dict[float, int] = {}  # The floats that `item` gave.
        self._escaped: list[int] = []  # What became Python's in any way.
        self.left_behind = weakref.WeakSet[torch.UntypedStorage]()  # By the narrow run before it.

    def entering(self, module: nn.Module) -> None:
        if self.conversion is not None:
            self.conversion.take_module(module)
        super().entering(module)

    def before_step(self, optimizer: torch.optim.Optimizer, frame: FrameType) -> None:
        if self.conversion is not None:
            self.conversion.take_optimizer(optimizer)
        super().before_step(optimizer, frame)

    def _run(self, call: Invocation) -> object:
        if self._narrow is None:
            return super()._run(call)
        try:
            return self._narrow.run(call)
        except NotImplementedError:
            if call.node is None or self.conversion is None:  # A Python call is tried again whole.
                raise
            return self._narrow.run_wider(call, torch.float32)

    def _compute(self, call: Invocation) -> object:
        if self._judges:
            return super()._compute(call)
        self.places.note_new_nodes()
        if self.left_behind and any(storage_of(x) in self.left_behind for x in call.operands):
            self.ledger.doubt(self.places.site(call.name, call.node), _LEFT_BEHIND)
        loss_of(call)
        returned = self._run(call)
        for index, result in enumerate(call.results(returned)):
            self._saw(call, result, index)
        return returned

    def _prepare(self, call: Invocation) -> Rounding | None:
        conversion = self.conversion
        if conversion is not None:
            for x in call.operands if conversion.unread else ():
                storage = storage_of(x)
                if storage is not None and storage in conversion.unread:
                    self._converted(call, storage, *conversion.unread.pop(storage))
            for x in call.written() if call.traits.writes else ():
                storage = storage_of(x)
                if storage is not None and storage not in self._latest:
                    conversion.before_write(storage)
        return super()._prepare(call)

    def _converted(
        self, call: Invocation, storage: torch.UntypedStorage, wide: Tensor, narrow: Tensor
    ) -> None:
        self.judge.admit(call, wide, narrow)
        site = self.places.site("conversion", call.node)
        if self.conversion is not None and storage in self.conversion.arguments:
            site = site._replace(module="")  # No module that is kept wide would mend it.
        entry = _Entry(site, [], size=narrow.numel(), converted=True, is_narrow=True)
        # One rounding is much alike everywhere, and a weight is not in the cache.
        entry.sample, entry.source = _sample(narrow, every=4), _sample(wide, every=4)
        self._latest[storage] = self._add(entry)

    def _add(self, entry: _Entry) -> int:
        self.entries.append(entry)
        return len(self.entries) - 1

    def _steps_of(self, values: Iterable[object], whole_too: bool = False) -> list[int]:
        found = []
        for x in values:
            storage = storage_of(x)
            if storage is not None:
                found.append(self._latest.get(storage))
            elif type(x) is float and (whole_too or not x.is_integer()):  # Else any literal may be.
                found.append(self._numbers.get(x))
        return [each for each in found if each is not None]

    def _saw(self, call: Invocation, result: object, index: int) -> None:
        source = next(iter(call.operands), None)
        casts = call.name == "to" and all(map(is_float, (source, result)))
        gathers = call.name == "add" and call.node is not None
        gathers &= not isinstance(call.node, _internals.AccumulateGrad)
        if not self._judges and (casts or gathers or not holds_floats(result)):
            return
        site = self.places.site(call.name, call.node)
        entry = _Entry(site, self._steps_of(call.operands) if self._judges else [])
        place, storage = self._add(entry), storage_of(result)
        if not isinstance(result, Tensor):
            self._escaped.append(place)
            if type(result) is float:
                self._numbers[result] = place
        elif storage is not None and not result.is_nested:
            entry.sample, entry.size, entry.layout = (
                _sample(result),
                result.numel(),
                _layout(result),
            )
            if casts or gathers:
                entry.source = _sample(source) if casts and isinstance(source, Tensor) else None
                entry.is_sum = not call.kwargs.get("alpha") and self._are_whole(call, entry)
            else:
                entry.key = _as_on_any_dtype(site, call), index, result.shape
            if self._judges and self._narrow is not None:
                entry.is_narrow = result.dtype is self._narrow.dtype and not call.traits.writes
                entry.overflowed = self.judge.taints.has_overflowed(result)
            before = self._latest.get(storage) if call.traits.writes else None
            if before is not None and result.numel() * result.itemsize < storage.nbytes():
                place = self._add(_Entry(site._replace(op=""), [before, place]))
            self._latest[storage] = place

    def _are_whole(self, call: Invocation, entry: _Entry) -> bool:
        """Whether each operand is all of an earlier result, and as large as this one."""
        earlier = [self.entries[each] for each in entry.inputs]
        return len(earlier) == len(call.operands) and all(
            isinstance(x, Tensor) and each.layout == _layout(x) and each.size == entry.size
            for each, x in zip(earlier, call.operands)
        )

    def narrow_storages(self) -> Iterator[torch.UntypedStorage]:
        """Those that it made, and that something still holds."""
        return (each for each, place in self._latest.items() if self.entries[place].is_narrow)

    def escapes(self, x: Tensor) -> None:
        self._escaped += self._steps_of([x])

    def disown(self, start: int) -> None:
        """The entries from `start` on were a try that failed, which the other run did not make."""
        for entry in self.entries[start:]:
            entry.key = None

    def steps_in(self, result: object) -> list[int]:
        values = list(_nests.walk([result]))
        found = self._steps_of(values, whole_too=True)
        floats = [x for x in values if isinstance(x, (float, np.floating, np.ndarray))]
        if not found or any(type(x) is not float or x not in self._numbers for x in floats):
            found += self._escaped
        return found


@np.errstate(all="ignore")
def paired(narrow: Recorder, wide: Recorder, fmt: Format) -> list[Step]:
    waiting: dict[_Key | None, deque[Values | None]] = defaultdict(deque)
    for entry in wide.entries:
        if entry.key is not None:
            waiting[entry.key].append(entry.sample)
    steps: list[Step] = []
    truths: list[Values | None] = []
    for entry in narrow.entries:
        if entry.is_sum:
            terms = [x for i in entry.inputs if (x := truths[i]) is not None]
            alike = len(terms) == len(entry.inputs) and len(set(map(len, terms))) == 1
            truth = functools.reduce(np.add, terms) if alike else None
        else:
            truth = waiting[entry.key].popleft() if waiting.get(entry.key) else None
        truths.append(truth)
        gap, reference = None, entry.source if truth is None else truth
        if entry.sample is not None and reference is not None:
            gap = gaps.compare(reference, entry.sample, fmt, entry.size)
        if gap is not None and truth is None and entry.inputs:
            gap = _after_cast(gap, steps[entry.inputs[0]].gap)
        if gap and entry.overflowed and reference is not None and np.isfinite(reference).all():
            gap = gap._replace(broken=True)
        steps.append(Step(entry.site, entry.inputs, gap, entry.converted))
    return steps


def _after_cast(own: Gap, source: Gap | None) -> Gap | None:
    """For a cast of a part of a result, whose wide values were not sampled."""
    if source is None or math.isinf(source.finite_error):
        return None
    off = math.hypot(own.off, source.finite_error * own.norm)
    return Gap(off, own.norm, own.broken or source.broken)
