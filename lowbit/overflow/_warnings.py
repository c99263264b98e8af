"""The warnings of `detect_overflow`, at once or whenever a traced program runs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

from lowbit._op import Call, Op, Result
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.overflow._text import printable

_LOGGER = logging.getLogger("lowbit")
_MOST_NAMED = 5


def warn(counts: Sequence[int], ctx: str, labels: Sequence[str]) -> bool:
    """Logs `counts`: of NaNs, of infs, then for each threshold. True if there are NaNs or infs."""
    nan, inf, *reaching = counts
    if nan:
        _LOGGER.warning(f"{ctx} has nans")
    if inf:
        _LOGGER.warning(f"{ctx} has inf")
    for label, count in zip(labels, reaching):
        if count:
            _LOGGER.warning(f"{ctx}: n{label}={count}")
    return bool(nan or inf)


def name_the_bad(names: Sequence[str], ctx: str) -> None:
    if names:
        listed = ", ".join(map(printable, names[:_MOST_NAMED]))
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        _LOGGER.warning(f"{ctx}: in {listed}{more}".removeprefix(": "))


class Wording(NamedTuple):
    ctx: str
    labels: tuple[str, ...]


class _Warn(Op[Wording]):
    """`warn`, for counts along the last axis. Examples share their warnings."""

    name = "warn"
    waits = True

    def results(self, backend: Backend, call: Call[Wording]) -> list[Result]:
        return [(call.arrays[0].shape[:-1], "bool")]

    def portable(self, backend: Backend, call: Call[Wording]) -> list[Array]:
        xp, (counts,) = backend.xp, call.arrays
        warn(xp.sum(xp.reshape(counts, (-1, counts.shape[-1])), axis=0).tolist(), *call.plan)
        return [xp.any(counts[..., :2] > 0, axis=-1)]


WARN = _Warn()
