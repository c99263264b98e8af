"""What an operator reads and writes, from its schema.

``add_(Tensor(a!) self, Tensor other, *, Scalar alpha)`` is an "add" that reads `self` and `other`
and writes `self`. ``copy_(Tensor(a!) self, Tensor src)`` reads only `src`: what it overwrites
has no bearing on its result. `Traits` holds that for an operator, and `Invocation` applies it to
the arguments of one call.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from lowbit._op import Call, Op
from lowbit.overflow._watching.families import F, Family, family_of
from lowbit.overflow._watching.ledger import Doubt
from lowbit.overflow._watching.measure import Measure
from lowbit.torch_backend import _internals, _register
from lowbit.torch_backend._internals import Args, Kwargs, MissingInternal, Operator
from lowbit.torch_backend._overflow._places import Backward

_RENAMED = {"to_copy": "to", "local_scalar_dense": "item"}
_OVERWRITING = {"copy", "fill", "zero", "normal", "uniform", "bernoulli", "random", "exponential"}
_MEMORY = ("empty", "new_empty", "resize", "set", "record_stream", "pin_memory", "is_", "sym_")
_UNDECLARED_VIEWS = ("unsafe_view", "unsafe_split", "unsafe_chunk")
# In training these update their running statistics, and their schemas don't say so.
BATCH_NORMS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")
_UPDATING = (*BATCH_NORMS, "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
_STATISTICS, _TRAINING = ((3, "running_mean"), (4, "running_var")), 5
# These take notes for their backward pass, which need not be numbers: on CUDA, attention pads its
# logsumexp with +inf. A recurrent layer's notes are bytes, that fit only the dtype it ran in.
_TAKING_NOTES = ("ctc_loss", "attention", "native_dropout")
_RECURRENT = ("cudnn_rnn", "miopen_rnn", "mkldnn_rnn_layer")
# Whole layers, inside which a narrow value may overflow and be hidden.
_FUSED = ("transformer_encoder_layer_fwd", "native_multi_head_attention")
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
    draws: bool = False  # It uses a random generator.
    acts: bool = False  # It prints, or talks to other processes, so must run only once.
    opaque: bool = False  # It may round many times, and nothing says how.
    single: bool = False  # Its results after the first are only notes for the backward pass.
    recurrent: bool = False  # Its backward pass must run in the dtype of its forward pass.
    normalizes: bool = False  # Its third result, in training, is 1 / the standard deviation.
    own: Callable[[Args], tuple[Op[Any], Call[Any]]] | None = None  # If it is one of lowbit's.


CAST = Traits("to", F.CAST, torch.clone, reads=((0, "self"),))


@functools.cache
def traits_of(func: Operator) -> Traits:
    if not isinstance(func, _internals.OpOverload):
        slots = tuple((position, "") for position in range(4))
        return Traits(func.name(), F.OTHER, func, slots, repeatable=True, opaque=True)
    schema, tags = _internals.schema_of(func), func.tags
    name = schema.name.partition("::")[2].strip("_")
    zipped = name.startswith(("foreach_", "fused_ada", "fused_sgd", "amp_foreach"))
    name = name.removeprefix("foreach_")
    name = _RENAMED.get(name, name)
    family = family_of(name, torch.Tag.pointwise in tags)
    if name in ("max", "min") and schema.overload_name not in ("other", "out"):
        family = F.EXTREME
    reads, writes = _slots(schema, name)
    idle = func.is_view or torch.Tag.inplace_view in tags or name.startswith(_UNDECLARED_VIEWS)
    aten, own = func.namespace == "aten", func.namespace == "lowbit"
    draws = torch.Tag.nondeterministic_seeded in tags
    silent = not writes and not any("Tensor" in str(each.type) for each in schema.returns)
    acts = "c10d" in func.namespace or not (schema.returns or writes) or (silent and not aten)
    acts |= own and family is F.INSPECT
    recurrent = name.startswith(_RECURRENT) and "flatten" not in name
    return Traits(
        name,
        family,
        _internals.runner_of(func),
        reads,
        writes,
        computes=not (idle or (aten and name.startswith(_MEMORY)) or "c10d" in func.namespace),
        composite=aten and _is_composite(func),
        repeatable=not (own or zipped or draws or acts or recurrent),
        zipped=zipped,
        draws=draws,
        acts=acts,
        opaque=name in _FUSED if aten else not (own or acts),
        single=any(word in name for word in _TAKING_NOTES) and "backward" not in name,
        recurrent=recurrent,
        normalizes=name in (*BATCH_NORMS, "native_layer_norm", "native_group_norm"),
        own=_register.reader_of(schema.name.partition("::")[2]) if own else None,
    )


def _slots(schema: torch.FunctionSchema, name: str) -> tuple[Slots, Slots]:
    """What it reads, and what it writes."""
    reads, writes = [], []
    for position, argument in enumerate(schema.arguments):
        written = argument.alias_info is not None and argument.alias_info.is_write
        if written:
            writes.append((position, argument.name))
        template = position == 0 and (name.endswith("_like") or name.startswith("new_"))
        is_out = argument.is_out or argument.name == "out"
        overwritten = written and (is_out or name in _OVERWRITING)
        kind = str(argument.type)
        numeric = "Tensor" in kind or ("number" in kind and not argument.kwarg_only)
        if numeric and not (template or overwritten or argument.name == "logsumexp"):
            reads.append((position, argument.name))
    if name == "masked_fill":  # As `where` has them.
        reads = [*reads[1:], reads[0]]
    return tuple(reads), (*writes, *(_STATISTICS if name in _UPDATING else ()))


def _is_composite(func: Operator) -> bool:
    """By the C++ dispatcher alone: calling a kernel that only Python has registered would crash."""
    if not _internals.has_kernel(func.name()):
        return False
    has = functools.partial(_internals.has_kernel_for, func.name())
    return has("CompositeImplicitAutograd") and not (has("CPU") or has("CUDA"))


def decomposed(func: Operator, args: Args, kwargs: Kwargs) -> object:
    """Runs a composite. Its parts are under autocast, unless autocast has a rule for the whole."""
    on_gpu = any(isinstance(x, Tensor) and x.is_cuda for x in flat(args))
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


def mapped(function: Callable[[Any], object], value: object) -> Any:
    """`value`, with `function` applied to all that its lists, tuples and dicts hold."""
    if type(value) is tuple or type(value) is list:
        return type(value)([mapped(function, each) for each in value])
    if type(value) is dict:
        return {name: mapped(function, each) for name, each in value.items()}
    return function(value)


class Invocation:
    """One call of an operator. What it overwrites is measured, or copied, before it runs."""

    doubt: Doubt | None = None  # In a prediction: its results may not really be narrow.
    truth: object = None  # In a prediction: the wide run's value of the result in hand.
    wide: Mapping[int, Tensor] = {}  # In a prediction: what each tensor stands for, by its id.

    def __init__(self, traits: Traits, args: Args, kwargs: Kwargs, node: Backward) -> None:
        self.traits, self.args, self.kwargs = traits, args, kwargs
        self.node = node  # In a backward pass, that whose gradient it is part of.
        self.name, self.repeatable = traits.name, traits.repeatable
        self.measures: dict[int, Measure] = {}
        self.copies: dict[int, Tensor] = {}

    def given(self, slots: Slots) -> list[object]:
        return [self.args[i] if i < len(self.args) else self.kwargs.get(name) for i, name in slots]

    @functools.cached_property
    def operands(self) -> list[Any]:
        """The tensors and numbers that the result in hand comes from."""
        return list(flat(self.given(self.traits.reads)))

    def written(self) -> list[Tensor]:
        writes = self.traits.writes
        if self.traits.name in BATCH_NORMS and not self.args[_TRAINING]:
            writes = writes[: -len(_STATISTICS)]
        return list(flat(self.given(writes)))

    def stored_variance(self) -> Tensor | None:
        """That by which a batch norm divides, unless it is training."""
        evaluates = self.traits.name in BATCH_NORMS and not self.args[_TRAINING]
        return self.args[_STATISTICS[1][0]] if evaluates else None

    def results(self, returned: object) -> Iterator[object]:
        """Takes each in hand. One at some place in a list comes from that place in the others."""
        if not self.traits.zipped:
            results = list(flat([returned]))
            yield from results
            yield from (x for x in self.written() if not any(x is each for each in results))
            return
        read = self.given(self.traits.reads)
        for listed in self.given(self.traits.writes) or [returned]:
            for i, result in enumerate(listed if isinstance(listed, (list, tuple)) else ()):
                own = (x[i : i + 1] if isinstance(x, (list, tuple)) else x for x in read)
                self.operands = list(flat(own))
                yield result

    def widened(self, dtype: torch.dtype, wider: torch.dtype) -> list[Any]:
        """The results in `wider`, or none if the operator has no such form."""

        def widen(value: object) -> object:
            if isinstance(value, Tensor) and value.is_floating_point():
                return self.copies.get(id(value), value).to(wider, copy=bool(self.traits.writes))
            if isinstance(value, Tensor) and self.traits.writes:
                return value.clone()
            return wider if value is dtype else value

        args, kwargs = mapped(widen, (self.args, self.kwargs))
        again = Invocation(self.traits, args, kwargs, self.node)
        try:
            return list(again.results(self.traits.run(*args, **kwargs)))
        except MissingInternal:
            raise
        except Exception:  # Another library's operator may refuse in any way.
            return []
