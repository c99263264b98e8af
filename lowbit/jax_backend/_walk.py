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

Where it meets a scan, a while or a cond, `flow_of` takes that apart, and `rebuild` makes the same
loop or choice around bodies that the subclass runs in its own way. To go inside of one more such
primitive, teach it to those two.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Callable, Generic, NamedTuple, TypeVar

import jax
from jax import lax
from jax.core import AbstractValue
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from lowbit.jax_backend import _internals

Value = TypeVar("Value")
Notes = TypeVar("Notes")

Path = tuple[JaxprEqn, ...]
"""An equation, after those of the calls and loops around it."""

FLOWS = ("cond", "scan", "while")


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


class Body(NamedTuple):
    """A jaxpr whose first arguments are the operands from `start` to `stop`, on every turn."""

    jaxpr: ClosedJaxpr
    start: int
    stop: int


class Flow(NamedTuple):
    """A scan, a while or a cond. A body's other arguments come from the operands from `first` on:
    `carried` values that each turn hands to the next, and then a slice of each that is scanned."""

    name: str
    bodies: tuple[Body, ...]  # A scan's one, a while's condition and body, or the branches.
    first: int
    carried: int = 0
    length: int = 0
    reverse: bool = False
    unroll: int = 1


def flow_of(equation: JaxprEqn) -> Flow | None:
    name, params, count = equation.primitive.name, equation.params, len(equation.invars)
    if name == "cond":
        branches, _ = _internals.cond_parts(params)
        return Flow(name, tuple(Body(branch, 1, count) for branch in branches), count)
    if name == "scan":
        body, first, carried = _internals.scan_parts(params)
        return Flow(name, (Body(body, 0, first),), first, carried, *_internals.scan_options(params))
    if name == "while":
        condition, split, body, more = _internals.while_parts(params)
        first = split + more
        bodies = Body(condition, 0, split), Body(body, split, first)
        return Flow(name, bodies, first, count - first)
    return None


RunBody = Callable[[int, list[Any], Notes], tuple[list[Any], Notes]]
"""Takes the body's number, the arguments that change, and notes. Gives results and new notes."""


def rebuild(
    flow: Flow, operands: list[Value], run: RunBody[Notes], notes: Notes
) -> tuple[list[Value], Notes]:
    """Values may be any pytrees. So may `notes`, which pass through each body that runs."""
    if flow.name == "cond":
        branches = [functools.partial(run, number, []) for number in range(len(flow.bodies))]
        return lax.switch(operands[0], branches, notes)
    changing = operands[flow.first :]
    return (_scan if flow.name == "scan" else _while)(flow, changing, run, notes)


def _scan(
    flow: Flow, operands: list[Value], run: RunBody[Notes], notes: Notes
) -> tuple[list[Value], Notes]:
    def turn(state: tuple[list[Value], Notes], slices: list[Value]) -> tuple[Any, list[Value]]:
        results, notes = run(0, [*state[0], *slices], state[1])
        return (results[: flow.carried], notes), results[flow.carried :]

    start, scanned = (operands[: flow.carried], notes), operands[flow.carried :]
    (carry, notes), stacked = lax.scan(turn, start, scanned, flow.length, flow.reverse, flow.unroll)
    return [*carry, *stacked], notes


def _while(
    _: Flow, operands: list[Value], run: RunBody[Notes], notes: Notes
) -> tuple[list[Value], Notes]:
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
