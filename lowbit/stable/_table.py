"""The table of elementwise rules, from which each backend takes those whose names it knows.

`exponentials.sigmoid` is entered as "sigmoid logistic", and so serves ``aten.sigmoid`` and
``lax.logistic``. Rules with axes or options are plain functions, which the backends call.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    complex: bool
    """Whether it takes complex numbers too."""


RULES: dict[str, Rule] = {}


def rule(
    names: str, *, complex: bool = False, table: dict[str, Rule] = RULES
) -> Callable[[Function], Function]:
    """Enters a function under each of its `names`, which are the frameworks' synonyms."""

    def enter(function: Function) -> Function:
        table.update(dict.fromkeys(names.split(), Rule(function, complex)))
        return function

    return enter
