"""Finds the layers that a model multiplies by without calling them, which a recipe can't reach.

Mamba's `forward` holds ``self.dt_proj.weight @ x``, and nowhere ``self.dt_proj(x)``. So in its
bytecode the attribute `dt_proj` is followed by `weight`, and never stands alone. Jamba does call
the layer, in a branch that is not taken. So a weight that is an operand of ``@`` counts anyway.

Only the code is read, so this costs a call nothing, and holds under compilation and sharding. It
can't see a layer that is reached by an index, or through a variable.
"""

from __future__ import annotations

import dis
import inspect
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, NamedTuple

from lowbit._models._choice import Layer
from lowbit.checkpoints._errors import some

_FACTS = {"shape", "size", "ndim", "dtype", "device"}  # Reading these multiplies nothing.


class _Chain(NamedTuple):
    """Attributes that are read one from another, and whether the last goes into an ``@``."""

    names: tuple[str, ...]
    is_factor: bool


def warn_of_bypassed(layers: Sequence[Layer[Any]], modules: Mapping[str, object]) -> None:
    """`modules` are the model's, by their paths."""
    chains: dict[type, set[_Chain]] = {}

    def is_bypassed(layer: Layer[Any]) -> bool:
        path = layer.path.split(".")
        above = {type(modules.get(".".join(path[:depth]))) for depth in range(len(path))}
        chains.update({cls: set(_chains_of(cls)) for cls in above - chains.keys()})
        uses = [chain for cls in above for chain in chains[cls] if chain.names[0] == path[-1]]
        is_called = any(use.names[1:] in ((), ("forward",), ("__call__",)) for use in uses)
        return any(
            use.is_factor or not is_called
            for use in uses
            if use.names[1:2] == (layer.attribute,) and _FACTS.isdisjoint(use.names[2:])
        )

    bypassed = [layer.name for layer in layers if layer.path and is_bypassed(layer)]
    if bypassed:
        warnings.warn(
            f"the model uses the weight of {some(bypassed)} without calling the layer, so no "
            "recipe reaches that product and it stays wide: call the layer, or leave it out with "
            "skip=",
            stacklevel=3,
        )


def _chains_of(cls: type) -> Iterator[_Chain]:
    """For ``self.a.b`` in a method that a call may run, both ("a", "b") and ("b",)."""
    for code in _reached(cls):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        chain = _Chain((), False)
        for place, step in reversed(list(enumerate(steps))):
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                chain = _Chain((), False)
                continue
            is_factor = chain.is_factor if chain.names else _is_factor(steps[place:])
            chain = _Chain((step.argval, *chain.names), is_factor)
            yield chain


def _is_factor(steps: Sequence[dis.Instruction]) -> bool:
    """Whether what the first step loads is one of the stack's top two when an ``@`` comes."""
    depth = 1
    for step in steps:
        if depth <= 2 and (step.argrepr == "@" or step.opname == "BINARY_MATRIX_MULTIPLY"):
            return True
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth < 1:
            break
    return False


def _reached(cls: type) -> set[CodeType]:
    """The code of a call, and of the methods that it names. Initializers read weights too."""
    reached: set[CodeType] = set()
    waiting = [*_definitions(cls, "forward"), *_definitions(cls, "__call__")]
    while waiting:
        code = waiting.pop()
        if code not in reached:
            reached.add(code)
            waiting += [each for each in code.co_consts if isinstance(each, CodeType)]
            waiting += [each for name in code.co_names for each in _definitions(cls, name)]
    return reached


def _definitions(cls: type, name: str) -> list[CodeType]:
    """The method's code in `cls` and in its bases, which `super()` reaches."""
    members = [vars(base).get(name) for base in cls.__mro__]
    functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    return [each.__code__ for each in functions if inspect.isfunction(each)]
