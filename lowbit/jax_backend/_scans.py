"""Reading a scan's equation, whose parameters differ between versions of JAX."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def operand_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many operands are constant, and how many after them are carried. The rest are scanned."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constant, carried, _ = params["ft_in"].unpack()
    return len(constant), len(carried)
