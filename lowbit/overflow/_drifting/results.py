"""Compares what two runs returned, whole: every float in the nests, in order.

A language model returns its logits and its cache, whose keys may be a thousand times as large. The
error of the whole then says nothing of the logits. So the fields of a result are compared too.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

import numpy as np

from lowbit.formats import Format
from lowbit.overflow import _nests, _text
from lowbit.overflow._drifting.gaps import Gap, Values, compare, total
from lowbit.overflow._watching.ledger import NOWHERE, Ledger

_MOST_FIELDS = 8  # More are a collection, as of gradients.
_LEAST_FIELD = 1e-5  # Of the whole's norm. A smaller one may be a true zero, and all noise.


class Numbers(NamedTuple):
    floats: list[Values]
    others: list[Values]  # Integers and booleans.
    texts: list[str]
    fields: list[str]  # For each of the floats, the field that holds it.


def numbers_in(result: object, to_numpy: Callable[[Any], Values | None]) -> Numbers:
    """`to_numpy` takes an array of the framework's. It gives None if that has no values."""
    found = Numbers([], [], [], [])
    for name, field in _fields(result).items():
        for value in _nests.walk([field], whole=is_scaled):
            if _nests.is_stensor(value):  # It raises for a value beyond float64.
                wide = np.complex128 if "complex" in str(value.dtype) else np.float64
                _add(found, np.asarray(value.detach(), wide).copy())
            elif _nests.is_qtensor(value):
                _add(found, to_numpy(value.dequantize("float32")))
            elif isinstance(value, (list, tuple, dict)):
                items = value.values() if isinstance(value, dict) else value
                found.texts.extend(each for each in items if isinstance(each, str))
            elif isinstance(value, (int, float, complex, np.ndarray, np.generic)):
                _add(found, np.array(value))
            elif _nests.is_array(value):
                _add(found, to_numpy(value))
        found.fields.extend([name] * (len(found.floats) - len(found.fields)))
    return found


def is_scaled(value: object) -> bool:
    """Whether its parts say nothing of its values, one by one."""
    return _nests.is_stensor(value) or _nests.is_qtensor(value)


def _fields(result: object) -> dict[str, object]:
    found: dict[str, object] = {}
    if isinstance(result, Mapping):
        found = {repr(key): value for key, value in result.items()}
    elif isinstance(result, tuple):
        found = {f"item {place}": value for place, value in enumerate(result)}
    elif dataclasses.is_dataclass(result):
        found = {repr(x.name): getattr(result, x.name) for x in dataclasses.fields(result)}
    return found if 1 < len(found) <= _MOST_FIELDS else {"": result}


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
    if _shapes(wide.floats) != _shapes(narrow.floats):
        ledger.note("The results of the two runs differ in shape.")
        return Gap(broken=True)
    gaps = by_field(wide, narrow, fmt)
    whole = total(gaps.values())
    name, error = worst_field(gaps)
    if error > max(2 * whole.error, 4 * fmt.eps):
        ledger.note(f"Taken alone, the result's {name} is {_text.percent(error)} off.")
    return whole


def by_field(wide: Numbers, narrow: Numbers, fmt: Format) -> dict[str, Gap]:
    """For floats of the same shapes."""
    gaps = defaultdict(list)
    for name, a, b in zip(wide.fields, wide.floats, narrow.floats):
        gaps[name].append(compare(a.reshape(-1), b.reshape(-1), fmt))
    return {name: total(each) for name, each in gaps.items()}


def worst_field(gaps: dict[str, Gap]) -> tuple[str, float]:
    least = _LEAST_FIELD * total(gaps.values()).norm
    errors = {name: gap.error for name, gap in gaps.items() if gap.norm >= least}
    return max(errors.items(), key=lambda each: each[1], default=("", 0.0))


def _shapes(arrays: list[Values]) -> list[tuple[int, ...]]:
    return [x.shape for x in arrays]


def _compared(wide: list[Values], narrow: list[Values], fmt: Format) -> Gap | None:
    if _shapes(wide) != _shapes(narrow):
        return None
    return total(compare(a.reshape(-1), b.reshape(-1), fmt) for a, b in zip(wide, narrow))
