"""What the rules need of a framework, beyond its array namespace."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Callable, TypeVar

from lowbit.backend import Backend
from lowbit.stable import _portable
from lowbit.stable._portable import ZERO_EXPONENT, Parts

State = TypeVar("State")

# The order of core_cpp/kernels/stable/table.h.
NORMALIZE, TO_PLAIN, ADD, MULTIPLY, MATMUL = range(5)


def exponent_overflow(operation: str) -> OverflowError:
    return OverflowError(
        f"{operation} gives a value above 2**(2**29), the largest that an STensor holds: work with "
        "its logarithm"
    )


def no_rule(operation: str, dtype: str = "float64") -> OverflowError:
    return OverflowError(
        f"{operation} has no scale rule for these STensors, and some of their values do not fit "
        f"{dtype}: rescale them first, or take .to_array() to accept inf and 0 for those"
    )


def unfit_conversion(conversion: str, dtype: str) -> OverflowError:
    return OverflowError(
        f"{conversion} needs plain floats, and some of this STensor's values do not fit {dtype}: "
        "take .to_array() to accept inf and 0 for those"
    )


class Machine(ABC):
    """The kernels and the control flow of one framework.

    Mantissas are float32 or float64. Operands whose exponents are None are plain floats.
    """

    special: Any
    """The framework's namespace of special functions."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.xp = backend, backend.xp

    @abstractmethod
    def native(self, operation: int, a: Parts, b: Parts | None) -> Parts | None:
        """The result of the C++ kernel, or None where it cannot run."""

    @abstractmethod
    def widest(self, like: Any) -> Any:
        """The widest float dtype that can be had beside `like`."""

    @abstractmethod
    def complex(self, real: Any, imag: Any) -> Any: ...

    @abstractmethod
    def scatter(self, base: Any, index: Any, updates: Any, largest: bool) -> Any:
        """The vector `base` with `updates` added at `index`, or else the largest of them kept."""

    @abstractmethod
    def choose(self, flag: Any, yes: Callable[[], State], no: Callable[[], State]) -> State: ...

    def fold(self, count: int, step: Callable[[Any, State], State], state: State) -> State:
        for index in range(count):
            state = step(index, state)
        return state

    def dot(self, a: Any, b: Any) -> Any:
        """A matrix product of plain floats, in their full precision."""
        return a @ b

    def arange(self, count: int, like: Any) -> Any:
        return self.xp.arange(count, device=self.backend.device(like))

    def run(self, operation: int, a: Parts, b: Parts | None = None) -> Parts:
        return self.native(operation, a, b) or self.portable(operation, a, b)

    def portable(self, operation: int, a: Parts, b: Parts | None) -> Parts:
        if operation == NORMALIZE:
            return _portable.normalize(self.backend, *a)
        if operation == TO_PLAIN:
            return _portable.to_plain(self.backend, *a), None
        assert b is not None
        a, b = (_portable.normalize(self.backend, x[0]) if x[1] is None else x for x in (a, b))
        if operation == MATMUL:
            return self._matmul(a, b)
        return (_portable.add if operation == ADD else _portable.multiply)(self.backend, a, b)

    def _matmul(self, a: Parts, b: Parts) -> Parts:
        """Of stacks of matrices: one plain product, and the exact sums if it may be wrong."""
        xp, backend, kind = self.xp, self.backend, _portable.float_of(a[0])
        depth = a[0].shape[-1]
        highest, lowest = kind.bias // 2 - 13, 3 - kind.bias // 2

        def shared(x: Parts, axis: int) -> tuple[Any, Any, Any]:
            top = xp.max(x[1], axis=axis, keepdims=True).clip(_portable.MIN_EXPONENT, None)
            power = x[1] - top + highest
            scaled = x[0] * _portable.power_of_two(backend, power.clip(lowest, None), x[0])
            lost = xp.any((power < lowest) & (x[1] != ZERO_EXPONENT), axis=axis, keepdims=True)
            return xp.where(power < lowest, 0.0, scaled), top - highest, lost

        def exactly() -> Parts:
            def step(k: Any, total: Parts) -> Parts:
                column = a[0][:, :, k][:, :, None], a[1][:, :, k][:, :, None]
                row = b[0][:, k][:, None], b[1][:, k][:, None]
                return _portable.add(backend, total, _portable.multiply(backend, column, row))

            return self.fold(depth, step, _portable.normalize(backend, xp.zeros_like(sums)))

        (rows, row_tops, rows_lost), (columns, tops, lost) = shared(a, -1), shared(b, -2)
        sums = self.dot(rows, columns)
        terms = self.dot(*(xp.astype(x[1] != ZERO_EXPONENT, sums.dtype) for x in (a, b)))
        enough = depth * 2.0 ** (highest + lowest + kind.fraction_bits + 3)
        doubtful = (rows_lost | lost) & (xp.abs(sums) < enough) & (terms > 0)
        return self.choose(
            xp.any(doubtful | ~xp.isfinite(sums)),
            exactly,
            lambda: _portable.normalize(backend, sums, row_tops + tops),
        )
