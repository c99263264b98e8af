"""The public face of STensor: what is the same in every framework."""

from __future__ import annotations

import decimal
import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from lowbit import _dispatch
from lowbit._arguments import kind_of
from lowbit._dispatch import find_backend
from lowbit._typing import Array, DType
from lowbit.backend import Backend
from lowbit.stable import _layout
from lowbit.stable._numbers import Number, exponents
from lowbit.stable._portable import MAX_EXPONENT, ZERO_EXPONENT

_text = functools.partial(np.array2string, precision=4, separator=", ")
_NOTE = (
    "\nNote: inf or zero entries may come from the conversion to plain floats; repr() shows what "
    "is stored."
)


class STensor:
    """A torch or JAX array whose exponent has no practical limit.

    Its value is ``data * 2**scale``, where `scale` holds whole numbers and broadcasts against
    `data`. `stensor` is the usual way to make one. Each backend has its own subclass.

    >>> import torch
    >>> s = STensor(torch.tensor([0.5, 0.75]), torch.tensor([1000.0]))
    >>> s * s
    STensor(data=[0.25  , 0.5625], scale=[2000.])
    >>> print(s.log2())
    stensor([999.   , 999.585])
    """

    _framework: str
    _stable_dims: tuple[int, ...] = ()

    def __new__(cls, data: Array | STensor, scale: Array | STensor | float) -> Any:
        return _from_parts(cls, data, scale)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def _number(self) -> Number: ...
        def _numpy(self, array: Any) -> Any: ...
        def _is_eager(self) -> bool: ...
        def _details(self) -> str: ...
        def _converted(self, dtype: Any) -> Any: ...

    @property
    def _backend(self) -> Backend:
        return _dispatch.BUILT_IN[self._framework]()

    def to_array(self, dtype: DType | None = None) -> Any:
        """The nearest plain array, with inf and 0 for what `dtype` cannot hold.

        It is differentiable. `dtype` is the STensor's own by default.

        >>> import torch
        >>> big = stensor(torch.tensor([1e30])) ** 2
        >>> big.to_array(), big.to_array(torch.float64) > 1e59
        (tensor([inf]), tensor([True]))
        """
        return self._converted(dtype)

    @property
    def exponent(self) -> Any:
        """`scale` as exact integers."""
        x = self._number()
        reach = 13 if self._backend.dtype_name(self) == "float16" else x.real.kind.bias - 2
        return _layout.shared_exponent(x, self._stable_dims, reach, self._is_eager())

    @property
    def scale(self) -> Any:
        """The power of two that `data` is multiplied by, as floats.

        They are float64, if the framework has that, where float32 would round them.
        """
        like, exponent = self._number().real, self.exponent
        inexact = self._is_eager() and like.xp.any(abs(exponent) > 2**24)
        dtype = like.backend._widest(exponent) if inexact else like.mantissa.dtype
        return like.xp.astype(exponent, dtype)

    @property
    def data(self) -> Any:
        """The mantissas. Unlike a Tensor's `data` they are not the values: see `detach`."""
        return self._backend._lift(self, -self.exponent, ()).to_array()

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __str__(self) -> str:
        if not self._is_eager():
            return repr(self)
        plain = self._numpy(self.to_array())
        own = self._numpy(exponents(self._number()))
        regular = (own != ZERO_EXPONENT) & (own <= MAX_EXPONENT)
        note = _NOTE if np.any(regular & ((plain == 0) | np.isinf(plain))) else ""
        return f"stensor({_text(plain, prefix='stensor(')}{self._details()}){note}"

    def __repr__(self) -> str:
        if not self._is_eager():
            return f"STensor(traced, shape={tuple(self.shape)}{self._details()})"
        data = _text(self._numpy(self.data), prefix="STensor(data=")
        exponent = self._numpy(self.exponent)
        scale = _text(exponent, prefix="        scale=", formatter={"int": "{}.".format})
        gap = "\n        " if "\n" in data + scale else " "
        return f"STensor(data={data},{gap}scale={scale}{self._details()})"

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        value = self.item()
        if isinstance(value, float) and not sys.float_info.min <= abs(value) < math.inf:
            mantissa = self.data.item()
            if mantissa != 0 and math.isfinite(mantissa) and spec[-1] not in "fF%":
                context = decimal.Context(prec=17, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)
                power = context.power(2, self.exponent.item())
                value = context.multiply(decimal.Decimal(mantissa), power)
        return format(value, spec)


def mixed_frameworks(first: str, second: str) -> TypeError:
    return TypeError(
        f"an STensor cannot mix frameworks, got both {first} and {second} arrays: convert one"
    )


def _backend(argument: str, x: object) -> Backend:
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    if isinstance(x, STensor) and not isinstance(x, tensor):  # torch.compile can't read its member.
        return x._backend
    backend = find_backend(argument, x)
    if backend._special is None:
        raise TypeError(
            f"{argument} must be a torch or JAX array to make an STensor, got {kind_of(x)}: "
            "convert it with torch.as_tensor or jax.numpy.asarray"
        )
    return backend


def _from_parts(cls: type[STensor], data: Any, scale: Any) -> Any:
    backend = _backend("data", data)
    xp = backend.xp
    if cls is not STensor and cls._framework != backend.name:
        raise mixed_frameworks(cls._framework, backend.name)
    if isinstance(scale, (int, float)):
        whole = abs(scale) < 2**31 and scale == int(scale)
        scale = xp.asarray(int(scale) if whole else float(scale), device=backend.device(data))
    if (other := _backend("scale", scale)) is not backend:
        raise mixed_frameworks(backend.name, other.name)
    if isinstance(scale, STensor):
        scale = scale.to_array()
    rank, extra = data.ndim, data.ndim - scale.ndim
    if extra < 0 or any(n not in (1, size) for n, size in zip(scale.shape, data.shape[extra:])):
        raise ValueError(
            f"scale must broadcast to the shape of data, {tuple(data.shape)}, got "
            f"{tuple(scale.shape)}"
        )
    if xp.isdtype(scale.dtype, "real floating"):
        scale = xp.astype(scale, xp.float32) if scale.dtype.itemsize < 4 else scale
        whole = xp.isfinite(scale) & (scale == xp.round(scale))
        if not backend.is_concrete(whole):
            data = xp.where(whole, data, xp.nan)
        elif not xp.all(whole):
            raise ValueError("scale must hold finite whole numbers: move its fraction into data")
    elif not xp.isdtype(scale.dtype, "integral"):
        raise TypeError(f"scale must hold floats or integers, got {backend.dtype_name(scale)}")
    if scale.dtype.itemsize >= 4:
        scale = scale.clip(0 if "uint" in backend.dtype_name(scale) else 1 - 2**30, 2**30 - 64)
    dims = tuple(axis for axis in range(extra, rank) if scale.shape[axis - extra] != 1)
    return backend._lift(data, xp.astype(scale, xp.int32), dims)


def stensor(x: Array | STensor, stable_dims: int | Iterable[int] = ()) -> Any:
    """The values of the torch or JAX array `x`, as an `STensor`. `x` is never modified.

    Integers become floats. `stable_dims` sets the layout of `scale`: one for each index of those
    dimensions, and more wherever sharing would lose an entry. No result depends on it.

    >>> import torch
    >>> v = stensor(torch.ones(5))
    >>> for _ in range(100):
    ...     v = (torch.eye(5) * 10) @ v
    >>> print(v.log10())
    stensor([100., 100., 100., 100., 100.])
    >>> stensor(torch.ones(2, 3, 4), stable_dims=[0, 1]).scale.shape
    torch.Size([2, 3, 1])
    """
    return _backend("x", x)._lift(x, None, _layout.checked_dims(stable_dims, x.ndim))


def _leaves(nest: object) -> Iterator[object]:
    if isinstance(nest, (list, tuple, Mapping)):
        for item in nest.values() if isinstance(nest, Mapping) else nest:
            yield from _leaves(item)
    else:
        yield nest


def _frameworks(arguments: object) -> list[Backend]:
    """The backend of the arrays among `arguments`, or else those of all frameworks in use."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", ())
    array = getattr(sys.modules.get("jax"), "Array", ())
    arrays = [x for x in _leaves(arguments) if isinstance(x, (STensor, tensor, array))]
    found = {backend.name: backend for backend in (_backend("an argument", x) for x in arrays)}
    if len(found) > 1:
        raise mixed_frameworks(*found)
    if found:
        return list(found.values())
    in_use = [_dispatch.BUILT_IN["torch"]()] if _is_compiling() else _dispatch.frameworks()
    if not in_use:
        raise TypeError("stabilize works on torch or JAX code, and neither is imported")
    return in_use


def _is_compiling() -> bool:
    compiler = getattr(sys.modules.get("torch"), "compiler", None)
    return compiler is not None and compiler.is_compiling()


def stabilize(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, unmodified, with every float inside it an `STensor`, as its float results are.

    It is how `jax.numpy` code runs on STensors. ``stabilize(jax.grad(fn))`` gives gradients that
    are STensors too.

    >>> import jax.numpy as jnp
    >>> naive = stabilize(lambda x: jnp.log(jnp.sum(jnp.exp(x))))
    >>> print(naive(jnp.array([1000.0, 1000.0])))
    stensor(1000.6932)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {kind_of(fn)}")

    def stabilized(*args: Any, **kwargs: Any) -> Any:
        call = fn
        for backend in _frameworks((args, kwargs)):
            call = functools.partial(backend._stabilized, call)
        return call(*args, **kwargs)

    return stabilized if _is_compiling() else functools.wraps(fn, updated=())(stabilized)
