"""Where an equation comes from: its phase, its module, and its line in the user's code."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import traceback
from collections.abc import Iterator

from jax.extend.core import JaxprEqn

from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import CHECKPOINT, JVP, RECOMPUTED, TRANSPOSE, Mark
from lowbit.jax_backend._overflow._holders import LIBRARIES
from lowbit.jax_backend._walk import Path
from lowbit.overflow._watching.ledger import Site

_OPTIMIZERS = ("optax", "lowbit.jax_backend.optim")
_LOSSES = os.sep + "losses" + os.sep


def is_under(mark: Mark, path: Path) -> bool:
    return any(mark in _internals.name_stack(equation) for equation in path)


def scope(path: Path) -> str:
    marks = [mark for equation in path for mark in _scopes(equation)]
    names = (mark.name for mark in marks if mark not in (RECOMPUTED, CHECKPOINT))
    # Those are the formulas of einsum, and the classes of Equinox's layers, which have paths here.
    return "/".join(name for name in names if "->" not in name and not name.startswith("eqx.nn."))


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


def _folders(packages: tuple[str, ...]) -> tuple[str, ...]:
    paths = (getattr(sys.modules.get(name), "__path__", ()) for name in packages)
    return tuple(folder + os.sep for path in paths for folder in path)


def _frames(path: Path) -> Iterator[tuple[str, int, str]]:
    for equation in reversed(path):
        yield from _internals.frames(equation, equation is not path[0])


def site(path: Path, phase: str) -> Site:
    libraries = (*_folders(LIBRARIES), contextlib.__file__, functools.__file__)
    op = path[-1].primitive.name
    if _internals.is_draw(path[-1]):
        op = str(_internals.function_name(path[-1])).strip("_")
    for file, line, function in _frames(path):
        if not file.startswith(libraries):
            return Site(op, scope(path), f"{file}:{line}", phase)
        if _internals.holds_named_functions(file) and function.isidentifier():
            op = function.strip("_")
    return Site(op, scope(path), "", phase)


def site_of_error(op: str, error: Exception) -> Site:
    """The last line of the user's that it passed."""
    libraries = (*_folders(LIBRARIES), contextlib.__file__)
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f"{x.filename}:{x.lineno}" for x in frames if not x.filename.startswith(libraries)]
    return Site(op, "", lines[-1] if lines else "", "forward")


def in_optimizer(path: Path) -> bool:
    """Whether the user's line is a call of one."""
    libraries, optimizers = _folders(LIBRARIES), _folders(_OPTIMIZERS)
    files = (file for file, _, _ in _frames(path) if file != contextlib.__file__)
    inner = list(itertools.takewhile(lambda file: file.startswith(libraries), files))
    return any(x.startswith(optimizers) for x in inner) and not any(_LOSSES in x for x in inner)
