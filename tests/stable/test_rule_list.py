"""docs/stensor-rules.md is written from the table: `python -m tests.stable.test_rule_list`."""

import textwrap
from pathlib import Path

import torch
from jax import lax

from lowbit.jax_backend._stable._interpreter import CALLS, SOLVE
from lowbit.jax_backend._stable._primitives import ADAPTERS
from lowbit.jax_backend._walk import FLOWS
from lowbit.stable._table import RULES
from lowbit.torch_backend._stable._registry import HANDLERS

PAGE = Path(__file__).parents[2] / "docs" / "stensor-rules.md"
TEMPLATE = """\
# STensor's scale rules

An operation with a rule holds far outside the range of floats. [STensor](stensor.md#limits) says
what the others do. `python -m tests.stable.test_rule_list` writes this page from the table.

## The shared rules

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

# The rules with axes or options, which are not in the table: real and complex, then real only.
CALLED_DIRECTLY = {
    "contractions": ("convolution einsum kron matmul matrix_power tensordot trace", ""),
    "elimination": ("det inv lu slogdet solve solve_triangular", ""),
    "exp and log": ("pow", ""),
    "factorisations": ("cholesky eig eigh qr svd", ""),
    "indexing": (
        "assign cat gather index index_add pad reshape scatter scatter_add scatter_reduce stack "
        "where",
        "",
    ),
    "order": ("", "cummax cummin max max_pool median min searchsorted sort topk unique"),
    "reductions": (
        "cumprod cumsum mean norm prod std sum var",
        "log_softmax logcumsumexp logsumexp softmax",
    ),
}


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(set(names), key=lambda n: (n.strip("_"), n)))


def page():
    def row(family):
        rules = [rule for rule in RULES.values() if rule.family == family]
        cells = (
            [*others.split(), *(rule.names[0] for rule in rules if rule.complex == kind)]
            for kind, others in zip((True, False), CALLED_DIRECTLY.get(family, ("", "")))
        )
        return f"| {family} | {' | '.join(map(listed, cells))} |"

    def paragraph(names):
        return textwrap.fill(listed(n for n in names if "lowbit" not in n), 100)

    synonyms = {n for rule in RULES.values() for n in rule.names}
    in_jax = {*vars(lax), "log2_p"}  # That came with a later JAX.
    return TEMPLATE.format(
        rows="\n".join(map(row, sorted({*CALLED_DIRECTLY, *(r.family for r in RULES.values())}))),
        torch=paragraph(name.partition(".")[0] for name in HANDLERS),
        jax=paragraph(n for n in ADAPTERS if n not in synonyms or f"{n}_p" in in_jax),
        calls=paragraph([*CALLS, *FLOWS, SOLVE]),
    )


def test_the_page_is_current():
    assert PAGE.read_text() == page(), __doc__


def test_every_torch_operator_with_a_rule_exists():
    for name in HANDLERS:
        packet, _, overload = name.partition(".")
        assert not overload or overload in getattr(torch.ops.aten, packet).overloads()
        assert hasattr(torch.ops.aten, packet), name


def test_a_backend_dispatches_through_every_entry_of_the_table():
    for rule in RULES.values():
        assert any(name in HANDLERS or hasattr(lax, f"{name}_p") for name in rule.names), rule


if __name__ == "__main__":
    PAGE.write_text(page())
