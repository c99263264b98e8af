"""The public face of STensor: what is the same in every framework."""

from __future__ import annotations

import decimal
import functools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from lowbit import _dispatch
from lowbit._arguments import kind_of
from lowbit._dispatch import find_backend
from lowbit._typing import Array, DType
from lowbit.backend import Backend
from lowbit.stable import _layout, _options
from lowbit.stable._numbers import Number, exponents
from lowbit.stable._portable import MAX_EXPONENT, ZERO_EXPONENT

_SCALARS = (int, float, complex)
_text = functools.partial(np.array2string, precision=4, separator=", ")
_NOTE = (
    "\nNote: inf or zero entries may come from the conversion to plain floats; repr() shows what "
    "is stored."
)

NUMPY_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""Those of NumPy's functions that give an STensor. `_contractions` fills it."""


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

    def _shown_exponent(self) -> Any:
        x = self._number()
        reach = 13 if self._backend.dtype_name(self) == "float16" else x.real.kind.bias - 2
        return _layout.shared_exponent(x, self._stable_dims, reach, self._is_eager())

    def _shown_data(self) -> Any:
        return self._backend._lift(self, -self._shown_exponent(), ()).to_array()

    def _value(self) -> Any:
        return self.detach()

    @property
    def exponent(self) -> Any:
        """`scale` as exact integers."""
        _options.check_has_parts("exponent")
        return self._shown_exponent()

    @property
    def scale(self) -> Any:
        """The power of two that `data` is multiplied by, as floats.

        They are float64, if the framework has that, where float32 would round them.
        """
        _options.check_has_parts("scale")
        like, exponent = self._number().real, self._shown_exponent()
        inexact = self._is_eager() and like.xp.any(abs(exponent) > 2**24)
        dtype = like.backend._widest(exponent) if inexact else like.mantissa.dtype
        return like.xp.astype(exponent, dtype)

    @property
    def data(self) -> Any:
        """The mantissas, unless `stabilize` was told otherwise. For the values see `detach`."""
        if _options.data_is_value():
            return self._value()
        _options.warn_if_undecided()
        return self._shown_data()

    def __array_function__(
        self, func: Callable[..., Any], types: object, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """All but a few of NumPy's functions convert an STensor, as they do any other object."""
        own = NUMPY_FUNCTIONS.get(func)
        found = NotImplemented if own is None else own(*args, **kwargs)
        if found is NotImplemented:
            return np.empty(0).__array_function__(func, (np.ndarray,), args, kwargs)
        return found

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
        data = _text(self._numpy(self._shown_data()), prefix="STensor(data=")
        exponent = self._numpy(self._shown_exponent())
        scale = _text(exponent, prefix="        scale=", formatter={"int": "{}.".format})
        gap = "\n        " if "\n" in data + scale else " "
        return f"STensor(data={data},{gap}scale={scale}{self._details()})"

    def __format__(self, spec: str) -> str:
        if not spec:
            return str(self)
        with _options.applied(None):  # Inside `stabilize`, `item` gives no inf or 0 for a number.
            value = self.item()
        if isinstance(value, float) and not sys.float_info.min <= abs(value) < math.inf:
            mantissa = self._shown_data().item()
            if mantissa != 0 and math.isfinite(mantissa) and spec[-1] not in "fF%":
                context = decimal.Context(prec=17, Emin=decimal.MIN_EMIN, Emax=decimal.MAX_EMAX)
                power = context.power(2, self._shown_exponent().item())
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


def backend_among(name: str, operands: Sequence[object]) -> Backend:
    """That of arrays of one framework. NumPy's arrays and Python's numbers may be among them."""
    others = [x for x in operands if not isinstance(x, (np.ndarray, np.generic, *_SCALARS))]
    found = {backend.name: backend for backend in (_backend(name, x) for x in others)}
    if len(found) > 1:
        raise mixed_frameworks(*found)
    if not found:
        raise TypeError(
            f"{name} must be an array of torch or JAX, or include one, to make an STensor: convert "
            "with torch.as_tensor or jax.numpy.asarray"
        )
    return found.popitem()[1]


def _stack(*arguments: Any) -> Array:
    *operands, backend = arguments
    return backend.xp.stack(operands)


def stacked(nest: Sequence[Any]) -> Any:
    """One STensor of nested lists of arrays. Python numbers among them keep their range."""
    leaves = list(_leaves(nest))
    backend = backend_among("x", leaves)
    first = next(x for x in leaves if not isinstance(x, (np.ndarray, np.generic, *_SCALARS)))
    one = backend._lift(first, None, ()).detach().reshape(-1)[:0].prod()

    def joined(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return backend._on_stensors(_stack, list(map(joined, item)), (backend,))
        return one * item if isinstance(item, _SCALARS) else item

    return joined(nest)


def stensor(x: Array | STensor | Sequence[Any], stable_dims: int | Iterable[int] = ()) -> Any:
    """The values of the torch or JAX array `x`, as an `STensor`. `x` is never modified.

    Integers become floats, and nested lists of arrays are stacked. `stable_dims` sets the layout of
    `scale`: one for each index of those dimensions, and more wherever sharing would lose an entry.
    No result depends on it.

    >>> import torch
    >>> v = stensor(torch.ones(5))
    >>> for _ in range(100):
    ...     v = (torch.eye(5) * 10) @ v
    >>> print(v.log10())
    stensor([100., 100., 100., 100., 100.])
    >>> stensor(torch.ones(2, 3, 4), stable_dims=[0, 1]).scale.shape
    torch.Size([2, 3, 1])
    """
    array: Any = stacked(x) if isinstance(x, (list, tuple)) else x
    return _backend("x", array)._lift(array, None, _layout.checked_dims(stable_dims, array.ndim))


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


def stabilize(
    fn: Callable[..., Any], *, strict: bool = False, data: _options.Data = None
) -> Callable[..., Any]:
    """`fn`, unmodified, with every float inside it an `STensor`, as its float results are.

    It is how `jax.numpy` code runs on STensors. ``stabilize(jax.grad(fn))`` gives gradients that
    are STensors too.

    Args:
        strict: Refuse any operation without a scale rule, with an `OverflowError` that names it,
            even where these values would fit.
        data: What an STensor's `data` is inside `fn`. ``"value"`` makes it a Tensor's: the values,
            which can be written to, and then there is no `scale` or `exponent`. ``"mantissa"``
            leaves it the mantissas. So does the default, but it warns of each line that reads it.

    >>> import jax.numpy as jnp
    >>> naive = stabilize(lambda x: jnp.log(jnp.sum(jnp.exp(x))))
    >>> print(naive(jnp.array([1000.0, 1000.0])))
    stensor(1000.6932)
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function or a module, got {kind_of(fn)}")
    options = _options.checked(strict, data)

    def run(options: _options.Options, args: Any, kwargs: Any) -> Any:
        call = fn
        for backend in _frameworks((args, kwargs)):
            call = functools.partial(backend._stabilized, call, options)
        return call(*args, **kwargs)

    def stabilized(*args: Any, **kwargs: Any) -> Any:
        if _is_compiling():  # torch.compile cannot follow a context variable.
            return run(options, args, kwargs)
        merged = options.within(_options.current())
        with _options.applied(merged):
            return run(merged, args, kwargs)

    return stabilized if _is_compiling() else functools.wraps(fn, updated=())(stabilized)


def register_scale_rule(op: object, rule: Callable[..., Any]) -> None:
    """Has `rule` compute the torch operator or JAX primitive `op` wherever it meets an STensor.

    `rule` takes the operation's arguments, with STensors for floats, and is written with ordinary
    operations. It replaces any earlier rule, lowbit's own too.

    >>> import torch
    >>> @torch.library.custom_op("example::cube", mutates_args=())
    ... def cube(x: torch.Tensor) -> torch.Tensor:
    ...     return x**3
    >>> register_scale_rule(cube, lambda x: x * x * x)
    >>> print(f"{cube(stensor(torch.tensor(1e-30))):.1e}")
    1.0e-90
    """
    if not callable(rule):
        raise TypeError(f"rule must be a function, got {kind_of(rule)}")
    if not any(backend._register_rule(op, rule) for backend in _dispatch.frameworks()):
        raise TypeError(
            "op must be a torch operator, such as torch.ops.aten.sin, or a JAX primitive, such as "
            f"jax.lax.sin_p, got {kind_of(op)}"
        )
