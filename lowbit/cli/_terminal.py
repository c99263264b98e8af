"""How the commands speak: tables, progress bars, one-line errors and exit statuses."""

from __future__ import annotations

import contextlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Callable

import typer

from lowbit.checkpoints import CheckpointWarning, DoesNotFitError
from lowbit.checkpoints._errors import one_line
from lowbit.overflow._text import text_table

DOES_NOT_FIT, ERROR = 1, 2
_MOST_RICH_ROWS = 2000  # rich lays out about that many in a second.


class _Stopped(BaseException):
    """A signal asked the process to end. Its argument is the signal's number."""


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    """Makes each warning and any error one line. Python's own status, 1, would mean "no fit"."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), _stopping_cleanly():
            warnings.simplefilter("always", CheckpointWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", str(message))
            yield
    except (KeyboardInterrupt, _Stopped) as stop:
        _say("error", "interrupted")
        raise typer.Exit(128 + (stop.args[0] if stop.args else signal.SIGINT)) from None
    except Exception as error:
        is_expected = isinstance(error, (ValueError, OSError, ModuleNotFoundError))
        if not is_expected and os.environ.get("LOWBIT_TRACEBACK"):
            sys.excepthook(type(error), error, error.__traceback__)
        bug = f"unexpected {error!r}: set LOWBIT_TRACEBACK=1 to see where, and please report it"
        _say("error", str(error) if is_expected else bug)
        raise typer.Exit(DOES_NOT_FIT if isinstance(error, DoesNotFitError) else ERROR) from None


@contextlib.contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """A plain kill, or the end of the terminal, then removes a partial result as Ctrl-C does."""

    def stop(number: int, _: object) -> None:
        raise _Stopped(number)

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) == signal.SIG_DFL:  # nohup's choice stands.
                    stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _say(kind: str, message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"{kind}: {one_line(message)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def until_closed() -> Iterator[None]:
    """A reader such as `head` may stop early. That changes no verdict."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        if not isinstance(error, BrokenPipeError):
            raise


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """It appears with the first report, after any download's own bars, and only on a terminal."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    bar = Progress(console=console, transient=True, redirect_stdout=False)
    task = bar.add_task(title)

    def report(done: int, total: int) -> None:
        bar.start()
        bar.update(task, completed=done, total=total)

    try:
        yield report
    finally:
        if bar.live.is_started:
            bar.stop()


def print_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], is_bad: Sequence[bool] = ()
) -> None:
    """Fitted to a terminal, with the bad rows in red. Anywhere else, one whole row a line."""
    if not sys.stdout.isatty() or len(rows) > _MOST_RICH_ROWS:
        print(text_table(header, rows))
        return
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()
    others = sum(2 + max(map(len, column)) for column in list(zip(header, *rows))[1:])
    console.width = max(console.width, others + 24)
    table = Table(box=None, pad_edge=False)
    for place, title in enumerate(header):
        table.add_column(title, overflow="fold", no_wrap=place > 0)
    for row, bad in zip(rows, chain(is_bad, repeat(False))):
        table.add_row(*map(Text, row), style="red" if bad else None)  # Text is never markup.
    console.print(table)
