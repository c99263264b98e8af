"""Where an equation comes from. Each function takes it after those of the calls around it."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from lowbit.overflow._watching.ledger import Site

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "equinox", "lowbit")
# A step of one of the functions in these files goes by the function's name.
_NAMED = (os.path.join("nn", "functions.py"), "special.py")
_RECOMPUTED = "rematted_computation"


def _names(equations: Sequence[Any], kind: str) -> list[str]:
    stacks = (eqn.source_info.name_stack.stack for eqn in equations)
    return [each.name for stack in stacks for each in stack if type(each).__name__ == kind]


def is_transposed(equations: Sequence[Any]) -> bool:
    return "transpose" in _names(equations, "Transform")


def is_differentiated(equations: Sequence[Any]) -> bool:
    return "jvp" in _names(equations, "Transform")


def is_recomputed(equations: Sequence[Any]) -> bool:
    return _RECOMPUTED in _names(equations, "Scope")


def scope(equations: Sequence[Any]) -> str:
    names = [name for eqn in equations for name in _scopes(eqn)]
    return "/".join(n for n in names if n not in (_RECOMPUTED, "checkpoint") and "->" not in n)


def _scopes(eqn: Any) -> list[str]:
    """JAX has those around a transposed checkpoint twice: ``transpose(jvp(a))/b/jvp(a)/b``."""
    runs: list[list[str]] = [[]]
    for each in eqn.source_info.name_stack.stack:
        if type(each).__name__ == "Scope":
            runs[-1].append(each.name)
        elif each.name == "jvp":
            runs.append([])
    names: list[str] = []
    for run in runs:
        if names[-len(run) :] != run or not is_transposed([eqn]):
            names += run
    return names


def site(equations: Sequence[Any], phase: str) -> Site:
    folders = (f for name in _LIBRARIES for f in getattr(sys.modules.get(name), "__path__", ()))
    libraries = (*(f + os.sep for f in folders), contextlib.__file__, functools.__file__)
    op, source = equations[-1].primitive.name, ""
    for frame in _frames(equations):
        if not frame.file_name.startswith(libraries):
            source = f"{frame.file_name}:{frame.line_num}"
            break
        if frame.file_name.endswith(_NAMED) and frame.function_name.isidentifier():
            op = frame.function_name.strip("_")
    return Site(op, scope(equations), source, phase)


def _frames(equations: Sequence[Any]) -> Iterator[Any]:
    """Innermost first. A jitted function is traced once, so its callers then are not those now."""
    for eqn in reversed(equations):
        traceback = eqn.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if eqn is not equations[0] and "trace_to_jaxpr" in frame.function_name:
                break
            yield frame
