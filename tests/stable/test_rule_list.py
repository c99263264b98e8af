"""docs/stensor-rules.md is written from the table: `python -m tests.stable.test_rule_list`."""

import textwrap
from pathlib import Path

import torch
from jax import lax

from lowbit.jax_backend._stable._expansions import EXPANSIONS
from lowbit.jax_backend._stable._interpreter import CALLS
from lowbit.jax_backend._stable._primitives import ADAPTERS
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
    "contractions": (
        "convolution einsum fft kron matmul matrix_exp matrix_power sparse_matmul tensordot trace",
        "avg_pool",
    ),
    "elimination": ("det inv lu slogdet solve solve_triangular", ""),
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
    first_names = {rule: name for name, rule in reversed(RULES.items())}
    families = {family: map(str.split, cells) for family, cells in CALLED_DIRECTLY.items()}
    families["elementwise"] = [
        [name for rule, name in first_names.items() if rule.complex == kind] + more
        for kind, more in ((True, ["pow"]), (False, []))
    ]

    def row(family):
        return f"| {family} | {' | '.join(map(listed, families[family]))} |"

    def paragraph(names):
        return textwrap.fill(listed(n for n in names if "lowbit" not in n), 100)

    in_jax = {*vars(lax), "log2_p"}  # That came with a later JAX.
    return TEMPLATE.format(
        rows="\n".join(map(row, sorted(families))),
        torch=paragraph(name.partition(".")[0] for name in HANDLERS),
        jax=paragraph(n for n in [*ADAPTERS, *EXPANSIONS] if n not in RULES or f"{n}_p" in in_jax),
        calls=paragraph([*CALLS, "cond", "scan", "shard_map", "while", "custom_linear_solve"]),
    )


def test_the_page_is_current():
    assert PAGE.read_text() == page(), __doc__


def test_every_torch_operator_with_a_rule_exists():
    newer = {"_fused_rms_norm_backward"} if torch.__version__ < (2, 9) else set()
    for name in HANDLERS.keys() - newer:
        packet, _, overload = name.partition(".")
        assert not overload or overload in getattr(torch.ops.aten, packet).overloads()
        assert hasattr(torch.ops.aten, packet), name


def test_a_backend_dispatches_through_every_entry_of_the_table():
    used = {rule for name, rule in RULES.items() if name in HANDLERS or hasattr(lax, f"{name}_p")}
    assert used == set(RULES.values())


if __name__ == "__main__":
    PAGE.write_text(page())
