"""The one walk over a jaxpr, for whatever gives its values another meaning.

A subclass of `Walk` says what stands for a constant, and what an equation does to such stand-ins.
The walk keeps the variables and goes inside calls. This one finds the longest chain of operations:

>>> class Depth(Walk):
...     def constant(self, value, aval):
...         return 0
...     def equation(self, path, operands):
...         return [1 + max(operands)] * len(path[-1].outvars)
>>> Depth().run(jax.make_jaxpr(lambda x: jax.jit(lambda y: y * y + 1)(-x))(1.0), [0])
[3]

Where it meets a scan, a while or a cond, `_internals.flow_of` takes that apart, and `rebuild` makes
the same loop or choice around bodies that the subclass runs in its own way. To go inside of one
more such primitive, teach it to those two.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Callable, Generic, TypeVar

import jax
from jax import lax
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import Flow

Value = TypeVar("Value")
Notes = TypeVar("Notes")

Path = tuple[JaxprEqn, ...]
"""An equation, after those of the calls and loops around it."""


class Walk(ABC, Generic[Value]):
    calls = _internals.CALLS

    @abstractmethod
    def constant(self, value: Any, aval: AbstractValue) -> Value:
        """For an array that the jaxpr closes over."""

    def literal(self, value: Any, aval: AbstractValue) -> Value:
        """For a scalar that is written in an equation."""
        return self.constant(value, aval)

    @abstractmethod
    def equation(self, path: Path, operands: list[Value]) -> Sequence[Value]:
        """The results of any equation but a call."""

    def call(self, path: Path, operands: list[Value]) -> Sequence[Value]:
        return self.run(_internals.called(path[-1]), operands, path)

    def run(
        self, program: Jaxpr | ClosedJaxpr, operands: Sequence[Value], around: Path = ()
    ) -> list[Value]:
        _internals.check_calls()
        jaxpr, consts = getattr(program, "jaxpr", program), getattr(program, "consts", ())
        values = dict(zip(jaxpr.invars, operands))
        values.update(
            (x, self.constant(value, x.aval)) for x, value in zip(jaxpr.constvars, consts)
        )

        def read(x: Var | Literal) -> Value:
            return self.literal(x.val, x.aval) if isinstance(x, Literal) else values[x]

        # Arrays are freed as soon as they have been read for the last time.
        uses = [(x, equation) for equation in jaxpr.eqns for x in equation.invars]
        uses += [(x, None) for x in jaxpr.outvars]
        last_use = {x: equation for x, equation in uses if not isinstance(x, Literal)}
        for equation in jaxpr.eqns:
            step = self.call if equation.primitive.name in self.calls else self.equation
            results = step((*around, equation), list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results))
            for x in equation.invars:
                if not isinstance(x, Literal) and last_use[x] is equation:
                    values.pop(x, None)
        return list(map(read, jaxpr.outvars))


RunBody = Callable[[int, list[Any], Notes], tuple[list[Any], Notes]]
"""Takes the body's number, the arguments that change, and notes. Gives results and new notes."""
Ran = tuple[list[Value], Notes]


def rebuild(flow: Flow, args: list[Value], run: RunBody[Notes], notes: Notes) -> Ran[Value, Notes]:
    """Values may be any pytrees. So may `notes`, which pass through each body that runs."""
    if flow.name == "cond":
        branches = [functools.partial(run, number, []) for number in range(len(flow.bodies))]
        return lax.switch(args[0], branches, notes)
    if flow.name == "while":
        return _while(args[flow.first :], run, notes)

    def turn(state: Ran[Value, Notes], xs: list[Value]) -> tuple[Ran[Value, Notes], list[Value]]:
        results, notes = run(0, [*state[0], *xs], state[1])
        return (results[: flow.carried], notes), results[flow.carried :]

    split = flow.first + flow.carried
    start, scanned = (args[flow.first : split], notes), args[split:]
    (carry, notes), stacked = lax.scan(turn, start, scanned, flow.length, flow.reverse, flow.unroll)
    return [*carry, *stacked], notes


def _while(operands: list[Value], run: RunBody[Notes], notes: Notes) -> Ran[Value, Notes]:
    """Under vmap the condition has an answer for each example, and those that are done stay."""

    def tested(carry: list[Value], notes: Notes) -> tuple[jax.Array, list[Value], Notes]:
        (going,), notes = run(0, carry, notes)
        return going, carry, notes

    def turn(state: tuple[jax.Array, list[Value], Notes]) -> tuple[jax.Array, list[Value], Notes]:
        going, carry, notes = state

        def chosen(new: jax.Array, old: jax.Array) -> jax.Array:
            return lax.select(lax.broadcast_in_dim(going, old.shape, range(going.ndim)), new, old)

        results, notes = run(1, carry, notes)
        return tested(jax.tree.map(chosen, results, carry) if going.ndim else results, notes)

    return lax.while_loop(lambda state: state[0].any(), turn, tested(operands, notes))[1:]
