"""How an operator is declared: once, as an `Op`, with no framework in sight.

``lowbit.encode(x, "e4m3")`` checks its arguments, describes the work as plain data, its *plan*, and
hands that to the array's backend::

    plan = Conversion("encode", E4M3, "float32", "uint8")
    (codes,) = backend._run(CONVERT, Call(plan, [x]))

`CONVERT` is an `Op`. It says what shapes come out, how to compute them with array operations, how
to call the C++ core, and how the work may be split. From that alone each backend makes an operator
of its framework, with gradients, vmap, compilation and sharding, and picks the path for each call.
docs/contributing.md shows how to add one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import (
    TYPE_CHECKING,
    Callable,
    Generic,
    Literal,
    NamedTuple,
    Optional,
    Protocol,
    TypeVar,
)

import numpy as np

from lowbit._stream import Stream
from lowbit._typing import Array, Shape

if TYPE_CHECKING:
    from lowbit._native import Host
    from lowbit.backend import Backend
    from lowbit.formats import Format

Plan = TypeVar("Plan")
Result = tuple[Shape, str]
"""The shape of an array that is yet to be made, and the name of its dtype."""
Cut = tuple[int, int]
"""A negative axis of an array, and the length along it of the least piece that needs no other."""
Split = Sequence[Optional[Cut]]
"""A way to share work: the cut of each array and then each result. None is needed whole."""


@dataclass
class Call(Generic[Plan]):
    """The arguments of an operator.

    Attributes:
        plan: All that is known before the arrays are. It is hashable.
        stream: Where stochastic rounding draws from, if the plan rounds that way.
        examples: How many of every array's first axes vmap has added.
        shape: That of the first result, for an operator whose arrays don't settle it.
        eager: Set by a backend that runs the call at once, for a caller who can catch an error.
    """

    plan: Plan
    arrays: Sequence[Array]
    stream: Stream | None = None
    examples: int = 0
    shape: Shape = ()
    eager: bool = False


class Loss(NamedTuple):
    """What an operator gives up: it rounds its first array to `fmt`, if `scaled` with scales."""

    name: str  # That of the public function, for a report.
    fmt: Format
    scaled: bool = False


class Launch(Protocol):
    """Calls the handler of an operator in core_cpp/bindings/xla/.

    `in_place` maps the number of an operand to that of the result which is written over it.
    """

    def __call__(
        self,
        results: Sequence[Result],
        *operands: Array,
        in_place: dict[int, int] | None = None,
        **attributes: np.ndarray | np.generic,
    ) -> list[Array]: ...


class Op(ABC, Generic[Plan]):
    """An operator. `name`, `results` and `portable` are all that it needs to work everywhere."""

    name: str
    parse: Callable[[str], Plan]
    """The inverse of the plan's `to_text`, which gives the form that torch's programs hold."""

    elementwise = False
    """Whether all arrays and results have one shape, and each place is computed on its own. Then
    there is `out=`, work in chunks, and any sharding."""
    reduces = False
    """Whether the results keep only the examples' axes."""
    differentiable = False
    """Whether some plan has a gradient. By default it is that of a change of dtype."""
    gradient_error = ""
    """What to say where a gradient is wanted for an array that is not among the `variables`.
    Without it, such an array counts as a constant."""
    maps_first = False
    """Whether the first array may have any first axes, which the result keeps. Then a vmap over
    that array alone adds no examples, and so repeats none of the others."""
    fuses = False
    """Whether a compiler should see the portable path itself, where no kernel serves."""
    waits = False
    """Whether some path waits for a GPU, to read its values or to copy a table to it. A compiler
    then keeps the operator out of CUDA graphs."""
    seen_by: Literal["all", "tracers", "none"] = "all"
    """Who must see its calls. Only tracers need to if it runs below the framework's transforms,
    and nothing does if it runs outside every program."""

    @abstractmethod
    def results(self, backend: Backend, call: Call[Plan]) -> list[Result]: ...

    @abstractmethod
    def portable(self, backend: Backend, call: Call[Plan]) -> list[Array]:
        """The results from array operations, or from other operators. It is the specification."""

    def check(self, backend: Backend, call: Call[Plan]) -> None:
        """Checks all that the kernels trust, for a call that came through no public function."""

    def reads_stream(self, plan: Plan) -> bool:
        return False

    def has_gradient(self, plan: Plan) -> bool:
        return self.differentiable

    def variables(self, call: Call[Plan]) -> Sequence[int]:
        """Which arrays have a gradient. The one result is linear in them, or is taken to be."""
        return (0,) if self.has_gradient(call.plan) else ()

    def tangent(self, backend: Backend, call: Call[Plan]) -> Array:
        """That of the result, in any dtype. The call has each variable's tangent in its place."""
        return call.arrays[0]

    def gradient(self, backend: Backend, call: Call[Plan], variable: int) -> Array:
        """That of one variable, in any dtype. The call has its shape, and the result's gradient in
        the place of each variable."""
        return call.arrays[0]

    def loss(self, plan: Plan) -> Loss | None:
        """For `watch`. Without one, the operator is judged by its results, as any other is."""
        return None

    def kept(self, backend: Backend, call: Call[Plan], results: Sequence[Array]) -> Array:
        """The floats that are left of the first array after a `loss`."""
        return results[0]

    def can_trace(self, plan: Plan) -> bool:
        """False if the portable path branches on values, which torch can't trace."""
        return True

    def fits_core(self, call: Call[Plan]) -> bool:
        """Whether `core` takes this call."""
        return False

    def core(self, host: Host, call: Call[Plan], out: Sequence[Array], is_new: bool) -> None:
        """Has the C++ core write the results into `out`, which `is_new` unless the caller's."""
        raise NotImplementedError

    def custom_call(self, backend: Backend, call: Call[Plan], launch: Launch) -> list[Array]:
        """The results inside an XLA program on one CPU. No array is empty."""
        return self.portable(backend, call)

    def splits(self, call: Call[Plan]) -> list[Split]:
        """The ways in which devices can share the work, best first."""
        return []

    def peak(self, backend: Backend, call: Call[Plan]) -> Array | None:
        """An integer that a shard needs of the whole: its maximum comes as one more array."""
        return None
