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
from typing import TYPE_CHECKING, Callable, Generic, Literal, Protocol, TypeVar

import numpy as np

from lowbit._stream import Stream
from lowbit._typing import Array, Shape

if TYPE_CHECKING:
    from lowbit._native import Host
    from lowbit.backend import Backend

Plan = TypeVar("Plan")
Result = tuple[Shape, str]
"""The shape of an array that is yet to be made, and the name of its dtype."""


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


class Launch(Protocol):
    """Calls the handler of an operator in core_cpp/bindings/xla/."""

    def __call__(
        self, results: Sequence[Result], *operands: Array, **attributes: np.ndarray | np.generic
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
    """Whether some plan has a gradient: that of a change of the first array's dtype."""
    gradient_error = ""
    """What to say where a gradient is wanted. Without it, the results are constants."""
    fuses = False
    """Whether a compiler should see the portable path itself, where no kernel serves."""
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

    def grains(self, call: Call[Plan], axis: int) -> Sequence[int] | None:
        """How the work can be split along the negative `axis`, or None if it can't.

        For each array and then each result, the length of the least piece that needs no other.
        """
        return None

    def needs_whole(self, plan: Plan) -> bool:
        """Whether this plan's work can't be split at all, whatever its `grains`."""
        return False

    def peak(self, backend: Backend, call: Call[Plan]) -> Array | None:
        """An integer that a shard needs of the whole: its maximum comes as one more array."""
        return None
