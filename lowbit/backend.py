"""The contract between lowbit's shared code and an array library."""

from __future__ import annotations

import dataclasses
import secrets
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Callable, TypeVar

from lowbit import _chunks
from lowbit._arguments import as_uint64
from lowbit._op import Call, Op, Plan
from lowbit._stream import Stream
from lowbit._typing import Array, Key, Offset

if TYPE_CHECKING:
    from lowbit._native import Host
    from lowbit.formats import Format
    from lowbit.layers import Recipe
    from lowbit.overflow import DriftReport, Report
    from lowbit.stable import STensor
    from lowbit.stable._options import Options
    from lowbit.stable._portable import Parts

__all__ = ["Backend"]

_T = TypeVar("_T")


class Backend(ABC):
    """What lowbit needs of an array library.

    `name`, `xp`, `owns` and `bitcast` are required. The other members have defaults that suit an
    eager library whose arrays can be assigned to. docs/plugins.md walks through an example.

    >>> import numpy as np
    >>> class Tagged(np.ndarray): ...
    >>> class TaggedBackend(Backend):
    ...     name = "tagged"
    ...     xp = np
    ...     def owns(self, x): return isinstance(x, Tagged)
    ...     def bitcast(self, x, dtype): return x.view(dtype)
    >>> TaggedBackend().dtype_name(np.ones(3).view(Tagged))
    'float64'
    """

    # A plugin's arrays and dtypes are of its own types, which `Any` lets it declare.

    mutable: bool = True
    """Whether ``x[index] = y`` works. Only then is there `out=`, and work in chunks."""

    @property
    @abstractmethod
    def name(self) -> str:
        """A short name that no other backend has."""

    @property
    @abstractmethod
    def xp(self) -> Any:
        """The library's namespace under the array API standard, 2024.12 or later."""

    @abstractmethod
    def owns(self, x: object) -> bool:
        """Whether `x` is an array of this library."""

    @abstractmethod
    def bitcast(self, x: Any, dtype: Any) -> Any:
        """The bits of `x` as another of the library's dtypes, of the same width."""

    def dtype(self, name: str) -> Any:
        """The library's dtype of this ml_dtypes or NumPy name, or None if it has none."""
        return getattr(self.xp, name, None)

    def dtype_name(self, x: Any) -> str:
        """The ml_dtypes or NumPy name of the dtype of `x`."""
        return str(x.dtype).rpartition(".")[2]

    def device(self, x: Any) -> Any:
        """The `device=` that puts a new array beside `x`."""
        return x.device

    def is_concrete(self, x: Any) -> bool:
        """Whether the values of `x` can be read now, and cheaply, to check them."""
        return True

    def key(self, key: Any) -> int:
        """The integer in [0, 2**64) for a caller's `key`. Override it to take a generator."""
        return secrets.randbits(64) if key is None else as_uint64("key", key, "None")

    def straight_through(self, function: Callable[[Any], Any], x: Any) -> Any:
        """``function(x)``, with the gradient of a plain change of dtype."""
        return function(x)

    # The rest of the contract is for the built-in backends to override, and may change. A plugin
    # keeps these defaults, which take the portable path.

    def _run(
        self, op: Op[Plan], call: Call[Plan], out: Sequence[Array] | None = None
    ) -> Sequence[Any]:
        """The results of an operator, written to `out` if that is given."""

        def run(x: Array) -> list[Array]:
            return _chunks.run(self, op, dataclasses.replace(call, arrays=[x, *call.arrays[1:]]))

        if op.has_gradient(call.plan):
            results = [self.straight_through(lambda x: run(x)[0], call.arrays[0])]
        else:
            results = run(call.arrays[0])
        for target, result in zip(out or (), results):  # Only now: `out` may overlap the arrays.
            target[...] = result
        return out or results

    def _stream(self, key: Key, offset: Offset, x: Any) -> Stream:
        """Where `x` lies in the random stream, for a caller's `key` and `offset`."""
        index = as_uint64("offset", offset)
        return Stream((self.key(key), index))

    _has_ieee_floats = False
    """Whether float32 products and quotients are exactly rounded, subnormal ones too."""

    _memory: Host | None = None
    """How the core reaches those of the library's arrays that lie in the CPU's memory."""

    def _host(self, x: Any) -> Host | None:
        """How the core can read `x` at once, with no operator between, if it can."""
        return None

    def _staged(self, function: Callable[..., _T]) -> Callable[..., _T]:
        """`function`, whose first two arguments are not arrays, as one program if that pays."""
        return function

    def _map(self, function: Callable[[Any], Any], x: Any) -> Any:
        """`function` of each row of `x`, stacked."""
        return self.xp.stack([function(x[row, ...]) for row in range(x.shape[0])])

    def _sharded_like(self, result: Any, x: Any) -> Any:
        """The int32 `result`, which has only its shape from `x`, split among devices as `x` is."""
        return result

    # For `linear`.

    def _linear(self, x: Any, weight: Any, bias: Any) -> Any:
        """The library's own ``x @ weight.T + bias``, where `bias` may be None."""
        return x @ weight.mT if bias is None else x @ weight.mT + bias

    def _multiplies_bfloat16(self, x: Any) -> bool:
        """Whether `_linear` beside `x` is faster in bfloat16, and still sums in float32."""
        return False

    def _is_on_cpu(self, x: Any) -> bool:
        return True

    def _window(self, x: Any, axis: int, start: Any, size: int) -> Any:
        """A slice along `axis`, where `start` may come from the index of a `_fold`."""
        return x[(*[slice(None)] * axis, slice(start, start + size), ...)]

    def _put(self, x: Any, axis: int, start: Any, piece: Any) -> Any:
        """`x`, which may be overwritten, with `piece` in such a window."""
        before, end = [slice(None)] * axis, start + piece.shape[axis]
        if not self.mutable:
            pieces = [x[(*before, slice(start), ...)], piece, x[(*before, slice(end, None), ...)]]
            return self.xp.concat(pieces, axis=axis)
        x[(*before, slice(start, end), ...)] = piece
        return x

    # For training under a recipe.

    _train: Callable[[Recipe, Any, Any, Any], Any] | None = None
    """The product of the matrices `x` and `weight` for a recipe and a key, with the recipe's
    gradients, in the dtype of the sums. A backend without it has only the forward pass."""

    def _has_fp8_units(self, x: Any) -> bool:
        """Whether `_train` can multiply matrices of E4M3 and E5M2 beside `x` as they are."""
        return False

    def _product_dtype(self, x: Any) -> Any:
        """That of the library's own product of `x` and its like, which autocast may narrow."""
        return x.dtype

    def _subkey(self, key: Key, mark: int, x: Any) -> Key:
        """The caller's `key` XOR `mark`, in a form that gives the same bits at every use."""
        return self.key(key) ^ mark

    # For surveys and watching.

    def _stored_values(self, x: Any) -> tuple[Any, int]:
        """A dense array of the elements that `x` stores, and how many zeros it does not store."""
        return x, 0

    def _known_integers(self, x: Any) -> list[int] | None:
        """The vector `x` as a list, or None if it is known only when a traced program runs."""
        return [int(x[index]) for index in range(x.shape[0])]

    def _warn_when_run(self, counts: list[Any], ctx: str, labels: list[str]) -> Any:
        """Has a traced program warn of the sum of `counts`. Gives whether it found NaN or inf."""
        raise NotImplementedError

    def _claims(self, value: object) -> bool:
        """Whether `value` marks a function that holds or takes it as this framework's."""
        raise NotImplementedError

    def _watcher(
        self, fn: Callable[..., _T], fits: Format | None
    ) -> Callable[..., tuple[_T, Report]]:
        raise NotImplementedError

    def _drifter(self, fn: Callable[..., _T], fmt: Format) -> Callable[..., tuple[_T, DriftReport]]:
        raise NotImplementedError

    # For STensor.

    _special: Any = None
    """The namespace of special functions. A backend without one has no STensor."""

    def _lift(self, x: Any, shift: Any, dims: tuple[int, ...]) -> STensor:
        """A new STensor of the value ``x * 2**shift``, or of `x` if `shift` is None."""
        raise NotImplementedError

    def _stabilized(
        self, fn: Callable[..., object], options: Options, /, *args: object, **kwargs: object
    ) -> Any:
        """Calls `fn` with every float inside it an STensor."""
        raise NotImplementedError

    def _on_stensors(
        self, function: Callable[..., Any], arrays: Sequence[Any], settings: Sequence[Hashable]
    ) -> Any:
        """A pure `function` of `arrays`, which become STensors, and then of `settings`."""
        raise NotImplementedError

    def _is_unlimited(self, x: Any) -> bool:
        """Whether this array, though it looks plain, stands for an STensor inside `stabilize`."""
        return False

    def _on_parts(self) -> AbstractContextManager[object]:
        """For work on plain mantissas, which `stabilize` must not make STensors of in turn."""
        return nullcontext()

    def _register_rule(self, op: object, rule: Callable[..., Any]) -> bool:
        """Enters a user's scale rule, or gives False if `op` is no operation of this framework."""
        return False

    def _stable_kernel(self, operation: int, a: Parts, b: Parts, /) -> Parts | None:
        """What STensor's operator gives, if the core can run it with nothing between."""
        return None

    def _widest(self, like: Any) -> Any:
        """The widest float dtype that can be had beside `like`."""
        return self.dtype("float64") or self.xp.float32

    def _complex(self, real: Any, imag: Any) -> Any:
        raise NotImplementedError

    def _scatter(self, base: Any, index: Any, updates: Any, largest: bool) -> Any:
        """The vector `base` with `updates` added at `index`, or else the largest of them kept."""
        raise NotImplementedError

    def _can_choose(self, x: Any) -> bool:
        """Whether `_choose` can take a flag that was computed from `x`."""
        return True

    def _choose(self, flag: Any, yes: Callable[[], _T], no: Callable[[], _T]) -> _T:
        return yes() if flag else no()

    def _fold(self, count: Any, step: Callable[[Any, _T], _T], state: _T) -> _T:
        for index in range(int(count)):
            state = step(index, state)
        return state

    def _dot(self, a: Any, b: Any) -> Any:
        """A matrix product of plain floats, in their full precision."""
        return a @ b

    def _lu(self, a: Any) -> tuple[Any, Any, Any]:
        """Of plain floats: both factors in one matrix, LAPACK's pivots from 0, the row order."""
        raise NotImplementedError

    def _solve_triangular(self, a: Any, b: Any, lower: bool, unit: bool) -> Any:
        """x in a @ x = b, of plain floats."""
        raise NotImplementedError
