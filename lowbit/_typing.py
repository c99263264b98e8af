"""The types of arrays, dtypes and keys, as protocols, so that naming them imports no framework."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeVar, Union

Shape = tuple[int, ...]


class Array(Protocol):
    """What the array API standard promises of an array, as far as shared code uses it."""

    @property
    def shape(self) -> Shape: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, index: Any, /) -> Any: ...

    if TYPE_CHECKING:  # Each library types its operators differently, so they are left open.

        def __neg__(self) -> Any: ...
        def __add__(self, other: Any, /) -> Any: ...

        __abs__ = __invert__ = __neg__
        __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __matmul__ = __add__
        __radd__ = __rsub__ = __rmul__ = __lt__ = __le__ = __gt__ = __ge__ = __add__
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __add__


class FullArray(Array, Protocol):
    """An array of torch, JAX or NumPy. They share some methods that the standard lacks."""

    def __getattr__(self, name: str) -> Any: ...


class _SizedDType(Protocol):
    @property
    def itemsize(self) -> int: ...


class _Generator(Protocol):
    def initial_seed(self) -> int: ...


DType = Union[_SizedDType, type]
"""A framework's own dtype, such as `torch.float16`, `jnp.float16` or `np.dtype("float16")`."""
Key = Union[SupportsIndex, Array, _Generator, None]
"""What stochastic rounding draws from: an int, a `torch.Generator`, a tensor or a JAX key."""
Offset = Union[SupportsIndex, Array]
"""An index in the random stream."""

ArrayT = TypeVar("ArrayT", bound=Array)
