"""Reading the equations whose form differs between versions of JAX."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import jax

# Stands for a function, such as ldexp, that JAX expands only after differentiating it.
_COMPOSITE = "call_hi_primitive"
# Primitives that only call a jaxpr.
CALLS = {"jit", "pjit", "call", "closed_call", "core_call", "checkpoint", "remat", "remat2"}
CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", _COMPOSITE}
_BODIES = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")


def called(equation: Any) -> Any:
    """The jaxpr, open or closed, of an equation that only calls one."""
    params = equation.params
    if equation.primitive.name == _COMPOSITE:
        expand = functools.partial(equation.primitive.to_lojax, **params)
        return jax.make_jaxpr(expand)(*(x.aval for x in equation.invars))
    return next(params[key] for key in _BODIES if key in params)


def composite_name(equation: Any) -> str | None:
    is_composite = equation.primitive.name == _COMPOSITE
    return type(equation.params["_prim"]).__name__ if is_composite else None


def operand_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constant, and how many after them are carried."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    constant, carried, _ = params["ft_in"].unpack()
    return len(constant), len(carried)
