"""Tables for terminals and notebooks. Names come from users, so nothing in them is markup."""

from __future__ import annotations

import html
from abc import ABC, abstractmethod
from collections.abc import Sequence


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that none reaches a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def label(name: str, longest: int) -> str:
    """The end of a name, for a plot's margin."""
    return printable(name if len(name) <= longest else f"...{name[3 - longest :]}")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    if share >= 100:
        size = f"{share:,.0f}" if share < 1e6 else f"{share:.2g}"
        return "inf" if share == float("inf") else f"{size} times"
    return f"{share:.0%}" if share >= 0.095 else f"{100 * share:.2g}%"


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def html_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        opening = f'<{tag} style="text-align:left">'
        return f"<tr>{''.join(f'{opening}{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def html_lines(lines: Sequence[str]) -> str:
    return "".join(f"<p>{html.escape(line)}</p>" for line in lines)


class Tabular(ABC):
    """A result that prints as a table, if it has rows, and then as some sentences."""

    @abstractmethod
    def _parts(self) -> tuple[list[str], list[list[str]], list[str]]:
        """The header, the rows and the sentences."""

    def __repr__(self) -> str:
        header, rows, notes = self._parts()
        return "\n".join([*([text_table(header, rows)] if rows else []), *map(printable, notes)])

    def _repr_html_(self) -> str:
        header, rows, notes = self._parts()
        return (html_table(header, rows) if rows else "") + html_lines(notes)
