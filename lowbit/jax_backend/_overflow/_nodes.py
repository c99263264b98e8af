"""The parts of a `Graph`: values, the steps that make them, and the blocks that those run in."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from lowbit._op import Loss
from lowbit.formats import _BY_DTYPE
from lowbit.jax_backend import _internals
from lowbit.jax_backend._internals import Flow
from lowbit.jax_backend._overflow import _places
from lowbit.jax_backend._walk import Path
from lowbit.overflow._watching.families import F, Family
from lowbit.overflow._watching.ledger import Site
from lowbit.overflow._watching.measure import Gauge

PARTS = {"complex64": "float32", "complex128": "float64"}


def name_of(dtype: object) -> str:
    return getattr(dtype, "name", "")


@dataclass(eq=False, repr=False)
class Probe:
    """One survey, which is a row of its block's table."""

    gauge: Gauge
    size: int


@dataclass(eq=False, repr=False)
class Node:
    """A value."""

    aval: ShapedArray
    held: np.dtype[Any] | None  # Its dtype when the program runs. None if it is not an array.
    block: Block
    maker: Step | None = None
    readers: list[Step] = field(default_factory=list)
    literal: np.ndarray[Any, Any] | None = None
    meant: float | None = None  # What a literal is in the wide program, if it is now 0 or inf.
    probe: Probe | None = None
    exact: Probe | None = None  # On the value before it was rounded. It may be `probe`.
    same: bool = False  # It has the values of its maker's operand.
    rounded: bool = False  # It is rounded to a format for which its dtype only stands.
    converted: bool = False  # It is an argument or a constant, and was wider when it came.
    masked: bool = False  # It is made of integers, some of which may stem from a cast of inf.
    label: str = ""  # For an argument, its path.

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.aval.shape)

    @property
    def is_float(self) -> bool:
        return name_of(self.held) in _BY_DTYPE or name_of(self.held) in PARTS


@dataclass(eq=False, repr=False)
class Clamp:
    """One that comes just before a cast."""

    step: Step
    given: Node
    probe: Probe  # On `given`, for the format of the cast.


@dataclass(eq=False, repr=False)
class Step:
    path: Path
    position: int
    family: Family
    inputs: list[Node]
    flow: Flow | None
    outputs: list[Node] = field(default_factory=list)
    blocks: list[Block] = field(default_factory=list)  # With no `flow`, it is a shard_map.
    widened: bool = False  # It is computed in float32, to see the result before rounding.
    backward: bool = False
    loss: Loss | None = None  # What one of lowbit's own operators declares.
    clamp: Clamp | None = None
    raised: Probe | None = None  # On whether a callback failed in a narrow run.
    stand_in: JaxprEqn | None = None  # The wide random draw that is made in its place.

    @property
    def eqn(self) -> JaxprEqn:
        return self.path[-1]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def phase(self) -> str:
        return "backward" if self.backward else "forward"

    @functools.cached_property
    def site(self) -> Site:
        site = _places.site(self.path, self.phase)
        return site._replace(op=self.loss.name) if self.loss else site

    @functools.cached_property
    def module(self) -> str:
        """As in `site`, which takes far longer to find."""
        return _places.scope(self.path)

    @property
    def is_loop(self) -> bool:
        return self.flow is not None and self.flow.name != "cond"

    def carried(self, block: Block) -> list[Node]:
        """The results of one of its blocks that the next turn of the loop reads."""
        return block.results[: self.flow.carried if self.flow else 0]

    def sites(self) -> list[Node]:
        """The results at which trouble can begin."""
        if self.blocks or (self.family is F.MOVE and not _internals.fills_with_nan(self.eqn)):
            return []
        return [node for node in self.outputs if node.probe is not None and not node.same]


@dataclass(eq=False, repr=False)
class Block:
    """Steps that run together: the program, a loop's body or condition, a branch, or a shard's."""

    number: int
    repeats: tuple[Step, ...]  # The loops and shard_maps around it, outermost first.
    params: list[Node] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)
    probes: list[Probe] = field(default_factory=list)
    sampled: dict[Node, slice] = field(default_factory=dict)  # Where each lies in its sample.

    @functools.cached_property
    def sites(self) -> list[tuple[Step, Node]]:
        return [(step, node) for step in self.steps for node in step.sites()]

    @property
    def depth(self) -> int:
        """How many loops are around it."""
        return sum(step.is_loop for step in self.repeats)

    def nested(self) -> Iterator[Block]:
        yield self
        for step in self.steps:
            for block in step.blocks:
                yield from block.nested()
