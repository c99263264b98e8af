"""Compares what two runs returned, whole: every float in the nests, in order."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import numpy as np

from lowbit.formats import Format
from lowbit.overflow import _nests
from lowbit.overflow._drifting.gaps import Gap, Values, compare, total
from lowbit.overflow._watching.ledger import NOWHERE, Ledger


class Numbers(NamedTuple):
    floats: list[Values]
    others: list[Values]  # Integers and booleans.
    texts: list[str]


def numbers_in(result: object, to_numpy: Callable[[Any], Values | None]) -> Numbers:
    """`to_numpy` takes an array of the framework's. It gives None if that has no values."""
    found = Numbers([], [], [])
    for value in _nests.walk([result]):
        if isinstance(value, (list, tuple, dict)):
            items = value.values() if isinstance(value, dict) else value
            found.texts.extend(each for each in items if isinstance(each, str))
        elif isinstance(value, (int, float, complex, np.ndarray, np.generic)):
            _add(found, np.array(value))
        elif _nests.is_array(value):
            _add(found, to_numpy(value))
    return found


def _add(found: Numbers, x: Values | None) -> None:
    if x is None or x.dtype.kind not in "biufcV" or not x.dtype.itemsize or x.dtype.fields:
        return
    if x.dtype.kind in "biu":
        found.others.append(x)
    elif x.dtype.kind == "c":
        found.floats.append(np.stack([x.real, x.imag]))
    else:
        found.floats.append(x if x.dtype.itemsize >= 4 else x.astype(np.float32))


def compare_results(wide: Numbers, narrow: Numbers, fmt: Format, ledger: Ledger) -> Gap | None:
    """Of the floats or, if there are none, of the rest. None if there is nothing to compare."""
    if not any(wide):
        reason = "fn returns nothing to compare: have it return its outputs or its gradients"
        ledger.doubt(NOWHERE, reason)
        return None
    given, found = ([x.astype(np.float64) for x in each.others] for each in (wide, narrow))
    rest = _compared(given, found, fmt)
    if rest is None or rest.off or wide.texts != narrow.texts:
        ledger.note("The integers or the text in the result differ between the runs.")
    if not wide.floats:
        return rest if rest is not None and wide.texts == narrow.texts else Gap(broken=True)
    gap = _compared(wide.floats, narrow.floats, fmt)
    if gap is None:
        ledger.note("The results of the two runs differ in shape.")
    return gap or Gap(broken=True)


def _compared(wide: list[Values], narrow: list[Values], fmt: Format) -> Gap | None:
    if [x.shape for x in wide] != [x.shape for x in narrow]:
        return None
    return total(compare(a.reshape(-1), b.reshape(-1), fmt) for a, b in zip(wide, narrow))
