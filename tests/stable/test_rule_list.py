"""docs/stensor-rules.md is written from the table: `python -m tests.stable.test_rule_list`."""

import textwrap
from pathlib import Path

import torch
from jax import lax

from lowbit.jax_backend._stable._interpreter import CALLS, CONTROL_FLOW
from lowbit.jax_backend._stable._primitives import ADAPTERS
from lowbit.stable._table import RULES
from lowbit.torch_backend._stable._registry import HANDLERS

PAGE = Path(__file__).parents[2] / "docs" / "stensor-rules.md"
TEMPLATE = """\
# STensor's scale rules

An operation with a rule holds far outside the range of floats. [STensor](stensor.md#limits) says
what the others do. `python -m tests.stable.test_rule_list` writes this page from the table.

## The shared table

| Family | Real and complex | Real only |
|---|---|---|
{rows}

## torch operators

Every view has a rule, as has every function that torch composes from these, and their in-place and
`out=` forms.

{torch}

## JAX primitives

Every `jax.numpy` function that is made of these has a rule.

{jax}

`stabilize` goes inside of these:

{calls}
"""


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names), key=lambda n: (n.strip("_"), n)))


def page():
    def row(family):
        rules = [rule for rule in RULES.values() if rule.family == family]
        cells = (
            [n for r in rules if r.complex == kind for n in r.names[: 1 if r.pointwise else None]]
            for kind in (True, False)
        )
        return f"| {family} | {' | '.join(map(listed, cells))} |"

    def paragraph(names):
        return textwrap.fill(listed(n for n in names if "lowbit" not in n), 100)

    synonyms = {n for rule in RULES.values() if rule.pointwise for n in rule.names}
    in_jax = {*vars(lax), "log2_p"}  # That came with a later JAX.
    return TEMPLATE.format(
        rows="\n".join(map(row, sorted({rule.family for rule in RULES.values()}))),
        torch=paragraph(name.partition(".")[0] for name in HANDLERS),
        jax=paragraph(n for n in ADAPTERS if n not in synonyms or f"{n}_p" in in_jax),
        calls=paragraph([*CALLS, *CONTROL_FLOW]),
    )


def test_the_page_is_current():
    assert PAGE.read_text() == page(), __doc__


def test_every_torch_operator_with_a_rule_exists():
    for name in HANDLERS:
        packet, _, overload = name.partition(".")
        assert not overload or overload in getattr(torch.ops.aten, packet).overloads()
        assert hasattr(torch.ops.aten, packet), name


if __name__ == "__main__":
    PAGE.write_text(page())
