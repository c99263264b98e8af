"""The table of elementwise rules, from which each backend takes those whose names it knows.

`exponentials.sigmoid` is entered as "sigmoid logistic", and so serves ``aten.sigmoid`` and
``lax.logistic``. Rules with axes or options are plain functions, which the backends call.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Rule(NamedTuple):
    function: Callable[..., Any]
    family: str
    complex: bool
    """Whether it takes complex numbers too."""
    names: tuple[str, ...]


RULES: dict[str, Rule] = {}


def rule(family: str, names: str, *, complex: bool = False) -> Callable[[Function], Function]:
    """Enters a function under the first of its `names`. The rest are the frameworks' synonyms."""

    def enter(function: Function) -> Function:
        first, *_ = known = tuple(names.split())
        RULES[first] = Rule(function, family, complex, known)
        return function

    return enter


def pointwise_rules() -> dict[str, Rule]:
    return {name: each for each in RULES.values() for name in each.names}
