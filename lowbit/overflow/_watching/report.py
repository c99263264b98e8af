"""What `watch` hands back."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, NamedTuple

from lowbit import _extras
from lowbit.formats import Format
from lowbit.overflow import _text
from lowbit.overflow._watching import pickling, wording
from lowbit.overflow._watching.ledger import Doubt, Ledger, Origin

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_JSON_VERSION = 1
_USUAL_SCALE = 2.0**15  # With more, a float16 loss's own gradient overflows.


@dataclass(frozen=True)
class Event:
    """An operation at which trouble began. It is listed once, however often it ran.

    Attributes:
        kind: ``"overflow"``, ``"nan"``, ``"divide_by_zero"`` or ``"underflow"``.
        op: The operation's name.
        module: The torch module's path, or the JAX name scope. Empty at the top level.
        source: ``"file:line"`` of the caller's code. For a gradient, that of the forward pass.
        phase: ``"forward"`` or ``"backward"``.
        step: The first step at which it happened, from 0: of the outermost JAX loop, or of the
            optimizer that `watching` was given. Else None.
        harmful: Whether it made a result wrong.
        format: The name of the format that the operation ran in, or is predicted for.
        detail: More on the cause, such as which of ``0/0`` and ``inf/inf`` a NaN was.
        count: How many elements it struck, at worst.
        share: Their part of the result. For an underflow, of the elements that are not zero.
        magnitude: The true value: an overflow's largest, an underflow's smallest. None if unknown.
        loss_scale: For a gradient's underflow, what to multiply the loss by. Else None.

    >>> import torch, lowbit
    >>> _, report = lowbit.watch(torch.square)(torch.tensor([2.0, 300.0]).half())
    >>> event = report.first
    >>> event.kind, event.op, event.magnitude, event.share
    ('overflow', 'pow', 90000.0, 0.5)
    """

    kind: str
    op: str
    module: str
    source: str
    phase: str
    step: int | None
    harmful: bool
    format: str
    detail: str
    count: int
    share: float
    magnitude: float | None
    loss_scale: float | None


class Range(NamedTuple):
    """The magnitudes of what a module's operations gave in one phase and format, masks aside."""

    module: str
    phase: str
    format: str
    absmin: float
    absmax: float


class Report:
    """What `watch` saw. It prints as a few lines of advice, and in a notebook adds a table.

    Only `watch` and `watching` make one.

    >>> import torch, lowbit
    >>> _, report = lowbit.watch(lambda x: torch.tanh(x * x))(torch.tensor([300.0]).half())
    >>> report.first is None, [(event.kind, event.harmful) for event in report.events]
    (True, [('overflow', False)])
    """

    __module__ = "lowbit"  # Pickles name it.

    def __init__(self, _ledger: Callable[[], Ledger], /) -> None:
        self._ledger = _ledger

    @property
    def fits(self) -> Format | None:
        """The format that this is a prediction for, or None."""
        return self._ledger().fits

    @property
    def events(self) -> list[Event]:
        """Each origin of trouble, harmful or not, in the order in which they first came."""
        ledger = self._ledger()
        doublings = _most_doublings(ledger)
        return [_event(origin, doublings) for origin in ledger.listed()]

    @property
    def first(self) -> Event | None:
        """The first harmful event, or None."""
        return next((event for event in self.events if event.harmful), None)

    @property
    def loss_scale(self) -> float | None:
        """What to multiply the loss by to save the gradients that underflow. None if none do."""
        return max((event.loss_scale for event in self.events if event.loss_scale), default=None)

    @property
    def ranges(self) -> list[Range]:
        """Each module's smallest and largest magnitude, in the order in which the modules ran."""
        ranges = self._ledger().ranges.items()
        return [Range(module, phase, fmt.name, *extent) for (module, phase, fmt), extent in ranges]

    @property
    def unsure(self) -> list[Doubt]:
        """What could not be judged, and would matter. While there is any, there is no all-clear."""
        return self._ledger().unsure()

    def to_json(self) -> str:
        """All that it holds, as strict JSON, which has no NaN or Infinity."""
        return json.dumps(self._content(), allow_nan=False, indent=1)

    def _content(self) -> dict[str, object]:
        ledger = self._ledger()
        return {
            "version": _JSON_VERSION,
            "fits": ledger.fits and ledger.fits.name,
            "operations": ledger.operations,
            "events": [dataclasses.asdict(event) for event in self.events],
            "ranges": [each._asdict() for each in self.ranges],
            "notes": ledger.notes,
            "unsure": [dataclasses.asdict(doubt) for doubt in self.unsure],
        }

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """A matplotlib figure: of each module's range or, for `drift`, of the error along the run.

        It is saved to `path`, if there is one. It needs the ``plot`` extra.
        """
        _extras.require("matplotlib", "plot", "Report.plot")
        figure = self._figure()
        if path is not None:
            figure.savefig(path)
        return figure

    def _figure(self) -> Figure:
        from lowbit.overflow._watching import plot

        return plot.draw(self._ledger())

    def _lines(self) -> list[str]:
        return wording.summary(self._ledger(), self.loss_scale)

    def _table(self) -> tuple[list[str], list[list[str]]]:
        header = ["kind", "harmful", "op", "module", "source", "phase", "step", "what"]
        rows = [
            [
                origin.kind,
                "yes" if origin.harmful else "no",
                *origin.site,
                "" if origin.step is None else str(origin.step),
                wording.extent(origin),
            ]
            for origin in self._ledger().listed()
        ]
        return header, rows

    def __repr__(self) -> str:
        return "\n".join(map(_text.printable, self._lines()))

    def _repr_html_(self) -> str:
        header, rows = self._table()
        return _text.html_lines(self._lines()) + (_text.html_table(header, rows) if rows else "")

    def __getstate__(self) -> dict[str, Any]:
        return pickling.stored(self._ledger())

    def __reduce__(self) -> tuple[Any, ...]:
        return Report, (None,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        ledger = pickling.loaded(state)
        self._ledger = lambda: ledger


def _event(origin: Origin, doublings: int) -> Event:
    finding = origin.finding
    return Event(
        origin.kind,
        *origin.site,
        origin.step,
        origin.harmful,
        origin.fmt.name,
        finding.detail,
        finding.elements,
        finding.share,
        finding.magnitude,
        _loss_scale(origin, doublings),
    )


def _most_doublings(ledger: Ledger) -> int:
    """How often the loss can double before the largest gradient overflows."""
    rooms = [
        math.floor(math.log2(fmt.max) - math.log2(largest))
        for (_, phase, fmt), (_, largest) in ledger.ranges.items()
        if phase == "backward"
    ]
    return min([127, *rooms])


def _loss_scale(origin: Origin, doublings: int) -> float | None:
    """A power of two that makes the lost values normal, as far as the largest gradient allows."""
    smallest, fmt = origin.finding.magnitude, origin.fmt
    if origin.kind != "underflow" or origin.site.phase != "backward" or not smallest:
        return None
    visible, normal = (
        math.ceil(math.log2(limit) - math.log2(smallest))
        for limit in (fmt.min_subnormal, fmt.min_normal)
    )
    exponent = min(normal, max(visible, round(math.log2(_USUAL_SCALE))), doublings)
    return 2.0**exponent if exponent > 0 else None
