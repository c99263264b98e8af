"""What an operator reads and writes, from its schema.

``add_(Tensor(a!) self, Tensor other, *, Scalar alpha)`` is an "add" that reads `self` and `other`
and writes `self`. ``copy_(Tensor(a!) self, Tensor src)`` reads only `src`: what it overwrites
has no bearing on its result. `Traits` holds that for an operator, and `Invocation` applies it to
the arguments of one call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

import torch
from torch.autograd.graph import Node

from lowbit.overflow._watching.families import F, Family, family_of
from lowbit.overflow._watching.measure import Measure
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Args, Kwargs, Operator

_RENAMED = {"to_copy": "to", "local_scalar_dense": "item"}
_OVERWRITING = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential"}
_MEMORY = ("empty", "new_empty", "resize", "set", "record_stream", "pin_memory", "is_", "sym_")
Slots = tuple[tuple[int, str], ...]  # The position and the name of some arguments.


class Traits(NamedTuple):
    name: str
    family: Family
    run: Callable[..., Any]  # The operator, less the Python call that wraps it.
    reads: Slots = ()
    writes: Slots = ()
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
        written = argument.alias_info is not None and argument.alias_info.is_write
        if written:
            writes.append((position, argument.name))
        template = position == 0 and (name.endswith("_like") or name.startswith("new_"))
        overwritten = written and (argument.is_out or name in _OVERWRITING)
        kind = str(argument.type)
        numeric = "Tensor" in kind or ("number" in kind and not argument.kwarg_only)
        if numeric and not template and not overwritten:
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


def decomposed(func: Operator, args: Args, kwargs: Kwargs) -> object:
    """Runs a composite. Its parts are under autocast, unless autocast has a rule for the whole."""
    on_gpu = any(isinstance(x, torch.Tensor) and x.is_cuda for x in flat(args))
    key = "AutocastCUDA" if on_gpu else "AutocastCPU"
    ruled = _internals.has_kernel_for(func.name(), key)
    with contextlib.nullcontext() if ruled else torch.overrides.enable_reentrant_dispatch():
        run = _internals.keyed_runner_of(func)
        return run(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def flat(values: Iterable[object]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from flat(value)
        elif value is not None:
            yield value


class Invocation:
    """One call of an operator. What it overwrites is measured, or copied, before it runs."""

    def __init__(self, traits: Traits, args: Args, kwargs: Kwargs, node: Node | None) -> None:
        self.traits, self.args, self.kwargs = traits, args, kwargs
        self.node = node  # In a backward pass, that whose gradient it is part of.
        self.measures: dict[int, Measure] = {}
        self.copies: dict[int, torch.Tensor] = {}
        self.repeatable = traits.repeatable
        self.wide = False

    def given(self, slots: Slots) -> list[object]:
        return [self.args[i] if i < len(self.args) else self.kwargs.get(name) for i, name in slots]

    @functools.cached_property
    def operands(self) -> list[Any]:
        """The tensors and numbers that the result in hand comes from."""
        return list(flat(self.given(self.traits.reads)))

    def results(self, returned: object) -> Iterator[object]:
        """Takes each in hand. One at some place in a list comes from that place in the others."""
        written = self.given(self.traits.writes)
        if not self.traits.zipped:
            yield from flat(written if returned is None else [returned])
            return
        read = self.given(self.traits.reads)
        for listed in written or [returned]:
            for i, result in enumerate(listed if isinstance(listed, (list, tuple)) else ()):
                own = (x[i : i + 1] if isinstance(x, (list, tuple)) else x for x in read)
                self.operands = list(flat(own))
                yield result

    def widened(self, dtype: torch.dtype, wider: torch.dtype) -> list[torch.Tensor]:
        """The results in `wider`, or none if the operator has no such form."""

        def widen(value: object) -> object:
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                # Always a copy: batch norm writes to its statistics, and does not declare it.
                return self.copies.get(id(value), value).to(wider, copy=True)
            return wider if value is dtype else value

        tree_map = _internals.tree_map  # If it is missing, that error must get out.
        with contextlib.suppress(RuntimeError, TypeError):
            args, kwargs = tree_map(widen, (self.args, self.kwargs))
            return list(flat([self.traits.run(*args, **kwargs)]))
        return []
