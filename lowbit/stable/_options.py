"""What the `stabilize` that is under way was asked for, and so what an STensor's `data` means."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple, Optional

from lowbit._arguments import as_bool

Data = Optional[Literal["value", "mantissa"]]


class Options(NamedTuple):
    strict: bool = False
    data: Data = None

    def within(self, outer: Options | None) -> Options:
        """A stabilized function that calls another passes its choices on."""
        if outer is None:
            return self
        return Options(self.strict or outer.strict, self.data or outer.data)


_options: contextvars.ContextVar[Options | None] = contextvars.ContextVar("options", default=None)
current = _options.get
"""Gives None outside `stabilize`."""


def checked(strict: object, data: Data) -> Options:
    if not (data is None or (isinstance(data, str) and data in ("value", "mantissa"))):
        raise ValueError(f'data must be "value", "mantissa" or None, got {data!r}')
    return Options(as_bool("strict", strict), data)


@contextlib.contextmanager
def applied(options: Options | None) -> Iterator[None]:
    before = _options.set(options)
    try:
        yield
    finally:
        _options.reset(before)


def data_is_value() -> bool:
    options = current()
    return options is not None and options.data == "value"


def check_has_parts(name: str) -> None:
    if data_is_value():
        raise AttributeError(
            f'an STensor has no {name} under stabilize(data="value"), where its data is the whole '
            'value: read it outside, or pass data="mantissa"'
        )


def warn_if_undecided() -> None:
    """Of a read of `data`, at the first line outside lowbit that led to it."""
    options = current()
    if options is None or options.data is not None:
        return
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "lowbit":
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"{frame.f_code.co_filename}:{frame.f_lineno} reads .data of an STensor, which is a copy "
        'of its mantissas and not its values. Call stabilize with data="value" if that line '
        'expects a Tensor\'s .data, or with data="mantissa" if it means the mantissas.',
        stacklevel=level,
    )
