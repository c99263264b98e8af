"""What an operator reads and writes, from its schema.

``add_(Tensor(a!) self, Tensor other, *, Scalar alpha)`` is an "add" that reads `self` and `other`
and writes `self`. ``copy_(Tensor(a!) self, Tensor src)`` reads only `src`: what it overwrites
has no bearing on its result.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable, NamedTuple

import torch

from lowbit.overflow._watching.families import F, Family, family_of
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Operator

_RENAMED = {"to_copy": "to", "local_scalar_dense": "item"}
_OVERWRITING = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential"}
_MEMORY = ("empty", "new_empty", "resize", "set", "record_stream", "pin_memory", "is_", "sym_")


class Traits(NamedTuple):
    name: str
    family: Family
    run: Callable[..., Any]  # The operator, less the Python call that wraps it.
    reads: tuple[tuple[int, str], ...] = ()  # The position and the name of each argument.
    writes: tuple[tuple[int, str], ...] = ()
    computes: bool = True  # Else it makes a view, or memory with nothing in it yet.
    composite: bool = False  # It is made of others. Only inference mode lets those through.
    repeatable: bool = False  # It can be run again, in a wider dtype.
    zipped: bool = False  # It works on lists, one place at a time.


@functools.cache
def traits_of(func: Operator) -> Traits:
    if not isinstance(func, _internals.OpOverload):
        return Traits(func.name(), F.OTHER, func)
    schema, tags = _internals.schema_of(func), func.tags
    name = schema.name.partition("::")[2].strip("_")
    zipped = name.startswith(("foreach_", "fused_adam", "fused_sgd", "amp_foreach"))
    name = name.removeprefix("foreach_")
    name = _RENAMED.get(name, name)
    family = family_of(name, torch.Tag.pointwise in tags)
    if name in ("max", "min") and schema.overload_name not in ("other", "out"):
        family = F.EXTREME
    reads, writes = [], []
    for position, argument in enumerate(schema.arguments):
        kind = str(argument.type)
        written = argument.alias_info is not None and argument.alias_info.is_write
        if written:
            writes.append((position, argument.name))
        if position == 0 and (name.endswith("_like") or name.startswith("new_")):
            continue
        if written and (argument.is_out or name in _OVERWRITING):
            continue
        if "Tensor" in kind or ("number" in kind and not argument.kwarg_only):
            reads.append((position, argument.name))
    if name == "masked_fill":  # As `where` has them.
        reads = [*reads[1:], reads[0]]
    idle = func.is_view or torch.Tag.inplace_view in tags or name.startswith(_MEMORY)
    aten = func.namespace == "aten"
    return Traits(
        name,
        family,
        _internals.runner_of(func),
        tuple(reads),
        tuple(writes),
        computes=not idle and name != "unsafe_view" and "c10d" not in func.namespace,
        composite=aten and _is_composite(func),
        repeatable=aten and not zipped and torch.Tag.nondeterministic_seeded not in tags,
        zipped=zipped,
    )


def _is_composite(func: Operator) -> bool:
    """By the C++ dispatcher alone: calling a kernel that only Python has registered would crash."""
    if not _internals.has_kernel(func.name()):
        return False
    has = functools.partial(_internals.has_kernel_for, func.name())
    return has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))


def decomposed(func: Operator, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """Runs a composite. Its parts are under autocast, unless autocast has a rule for the whole."""
    on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in flat(args))
    key = "AutocastCUDA" if on_gpu else "AutocastCPU"
    ruled = _internals.has_kernel_for(func.name(), key)
    with contextlib.nullcontext() if ruled else torch.overrides.enable_reentrant_dispatch():
        run = _internals.keyed_runner_of(func)
        return run(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def given(
    places: tuple[tuple[int, str], ...], args: Sequence[object], kwargs: dict[str, object]
) -> list[Any]:
    found = [args[i] if i < len(args) else kwargs.get(name) for i, name in places]
    return [each for each in found if each is not None]


def flat(values: Iterable[object]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from flat(value)
        elif value is not None:
            yield value


def pieces(
    traits: Traits, operands: list[object], results: list[object]
) -> Iterator[tuple[list[object], object]]:
    """Each result, with the operands that it comes from."""
    if not traits.zipped:
        every = list(flat(operands))
        yield from ((every, result) for result in flat(results))
        return
    for listed in results:
        for i, result in enumerate(listed if isinstance(listed, (list, tuple)) else ()):
            own = [
                each[i : i + 1] if isinstance(each, (list, tuple)) else each for each in operands
            ]
            yield list(flat(own)), result
