"""Where an equation comes from: its phase, its module, and its line in the user's code."""

from __future__ import annotations

import contextlib
import functools
import os
import sys

from jax.extend.core import JaxprEqn

from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import CHECKPOINT, JVP, RECOMPUTED, TRANSPOSE, Mark
from lowbit.jax_backend._walk import Path
from lowbit.overflow._watching.ledger import Site

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "equinox", "lowbit")


def is_under(mark: Mark, path: Path) -> bool:
    return any(mark in _internals.name_stack(equation) for equation in path)


def scope(path: Path) -> str:
    marks = [mark for equation in path for mark in _scopes(equation)]
    own = (mark.name for mark in marks if mark not in (RECOMPUTED, CHECKPOINT))
    return "/".join(name for name in own if "->" not in name)  # Those are the formulas of einsum.


def _scopes(equation: JaxprEqn) -> list[Mark]:
    """JAX has those around a transposed checkpoint twice: ``transpose(jvp(a))/b/jvp(a)/b``."""
    stack = _internals.name_stack(equation)
    runs: list[list[Mark]] = [[]]
    for mark in stack:
        if mark.is_scope:
            runs[-1].append(mark)
        elif mark == JVP:
            runs.append([])
    scopes: list[Mark] = []
    for run in runs:
        if scopes[-len(run) :] != run or TRANSPOSE not in stack:
            scopes += run
    return scopes


def site(path: Path, phase: str) -> Site:
    folders = (f for name in _LIBRARIES for f in getattr(sys.modules.get(name), "__path__", ()))
    libraries = (*(f + os.sep for f in folders), contextlib.__file__, functools.__file__)
    op = path[-1].primitive.name
    for equation in reversed(path):
        for file, line, function in _internals.frames(equation, equation is not path[0]):
            if not file.startswith(libraries):
                return Site(op, scope(path), f"{file}:{line}", phase)
            if _internals.holds_named_functions(file) and function.isidentifier():
                op = function.strip("_")
    return Site(op, scope(path), "", phase)
