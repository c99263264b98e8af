"""The STensor class of JAX, a pytree, and `stabilize`, which runs `jax.numpy` code on it.

``s * t`` traces `operator.mul` for two ordinary arrays of their shapes and dtype, once. `_boundary`
then runs that jaxpr on their mantissas and exponents, and what comes back is wrapped as an STensor.
``stabilize(fn)`` does the same with the whole of `fn`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple, Union

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr
from jax.tree_util import PyTreeDef
from numpy.typing import ArrayLike

from lowbit import _typing
from lowbit.jax_backend._arrays import ARRAYS
from lowbit.jax_backend._stable import _boundary, _interpreter, _unlimited
from lowbit.jax_backend._stable._boundary import SEAL, Part, Parts
from lowbit.jax_backend._stable._context import in_stabilize, is_stabilized, stabilizing
from lowbit.jax_backend._stable._dtypes import (
    PRECISION,
    DType,
    is_float,
    refuse_references,
    working,
)
from lowbit.jax_backend._stable._markers import frexp, ldexp
from lowbit.stable import _api, _pickling
from lowbit.stable._errors import unfit_conversion
from lowbit.stable._numbers import Complex, Number, Real, components, scalar_parts
from lowbit.stable._portable import FLOAT32, FLOAT64, normalize

_is_intact = jax.jit(lambda part: part.is_intact().all())
_ARITHMETIC_ON_LEAVES = (
    "arithmetic was done on this STensor's leaves, which are not its values: give jax.tree.map "
    "is_leaf=lambda x: isinstance(x, STensor), and give optimizers .to_array()"
)


class STensor(_api.STensor):
    """An STensor with the operators and methods of a JAX array: see `lowbit.STensor`.

    >>> import jax.numpy as jnp
    >>> from lowbit.jax_backend import STensor
    >>> s = STensor(jnp.array([1.0, 3.0]), jnp.array(500.0))
    >>> (s / s.sum()).jax()
    Array([0.25, 0.75], dtype=float32)
    """

    __module__ = "lowbit.jax_backend"  # Pickles name it.

    _framework = "jax"
    _parts: Parts
    _trusted = True
    """False if a tree function made it, which may have done anything to the leaves."""
    dtype: DType

    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    @property
    def shape(self) -> tuple[int, ...]:
        return self._parts[0].mantissa.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._parts[0].mantissa)

    def __getitem__(self, index: object) -> STensor:
        return self._moved(lambda x: x[index])

    def _moved(self, move: Callable[[jax.Array], jax.Array]) -> STensor:
        """After a function that only moves elements, which it then can on every leaf."""
        made = jax.tree.map(lambda x: move(jnp.asarray(x)), self)
        made._trusted = self._trusted
        return made

    def __iter__(self) -> Iterator[STensor]:
        return (self[index] for index in range(len(self)))

    def _checked_parts(self) -> Parts:
        if self._trusted:
            return self._parts
        if self._parts[0].exponent.dtype == jax.float0:
            raise TypeError(
                "this STensor is a tangent, which has no exponents: for a gradient with respect to "
                "an STensor use stabilize(jax.grad(fn))"
            )
        if self._parts[0].exponent.dtype != jnp.int32:
            raise TypeError(_ARITHMETIC_ON_LEAVES)
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(self._parts)):
            return tuple(
                part._replace(mantissa=jnp.where(part.is_intact(), part.mantissa, jnp.nan))
                for part in self._parts
            )
        with jax.ensure_compile_time_eval():
            if not all(map(_is_intact, self._parts)):
                raise TypeError(_ARITHMETIC_ON_LEAVES)
        self._trusted = True
        return self._parts

    def _number(self) -> Number:
        normal = (lambda m, e: frexp(ldexp(m, e))) if is_stabilized() else _normalize
        found = [
            Real(ARRAYS, *normal(jax.lax.stop_gradient(part.mantissa), part.exponent))
            for part in self._checked_parts()
        ]
        return Complex(*found) if len(found) == 2 else found[0]

    def _is_eager(self) -> bool:
        mantissa = self._parts[0].mantissa
        return isinstance(mantissa, (jax.Array, np.ndarray)) and not any(
            isinstance(x, jax.core.Tracer) for x in (mantissa, jnp.zeros(()) + 0)
        )

    def __repr__(self) -> str:
        if not all(hasattr(x, "shape") for part in self._parts for x in part):
            return f"STensor(leaves={[tuple(part) for part in self._parts]})"
        return super().__repr__()

    def _numpy(self, array: Any) -> Any:
        return np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)

    def _details(self) -> str:
        return "" if self.dtype in (np.float32, np.complex64) else f", dtype={self.dtype}"

    def _converted(self, dtype: Any) -> Any:
        asked = self.dtype if dtype is None else dtype
        try:
            dtype = np.dtype(asked)
        except TypeError:
            dtype = None
        if dtype not in PRECISION or (self.dtype.kind == "c" and dtype.kind != "c"):
            kind = "complex" if self.dtype.kind == "c" else "float or complex"
            raise TypeError(f"dtype must be a JAX {kind} dtype of 16 bits or more, got {asked!r}")
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise TypeError(f"dtype {dtype} needs jax_enable_x64: switch it on, or use .tolist()")
        return operate(jnp.astype, (self,), (dtype,), plain=True)

    def _in_numpy(self) -> Any:
        """The nearest float64 or complex128 values."""
        pairs = [(np.asarray(m, float), np.asarray(e)) for m, e, *_ in self._checked_parts()]
        with np.errstate(over="ignore", under="ignore"):
            parts = [np.ldexp(*pair) for pair in pairs]
        return np.stack(parts, -1).view(complex)[..., 0] if parts[1:] else np.asarray(parts[0])

    def item(self) -> Any:
        """The nearest Python number, which may be inf or 0."""
        return self._in_numpy().item()

    def tolist(self) -> Any:
        """The nearest Python numbers, which may be inf or 0."""
        return self._in_numpy().tolist()

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        """It is an error if some value does not fit the dtype."""
        wide = self._in_numpy()
        with np.errstate(over="ignore", under="ignore"):
            plain = wide.astype(self.dtype if dtype is None else dtype)
        for part, floats in zip(self._parts, (plain.real, plain.imag)):
            m = np.asarray(part.mantissa)
            if np.any((np.isinf(floats) & np.isfinite(m)) | ((floats == 0) & (m != 0))):
                raise unfit_conversion("a NumPy or JAX array", plain.dtype.name)
        return plain

    @property
    def __jax_array__(self) -> Callable[[], Any]:
        """Lets `jax.numpy` take an STensor that a stabilized function closes over."""
        if not in_stabilize.get():
            raise AttributeError("__jax_array__")
        return lambda: _boundary.join(self._checked_parts(), self.dtype)

    def __bool__(self) -> bool:
        return any(bool(part.mantissa) for part in self._checked_parts())

    def __int__(self) -> int:
        return int(self.item())

    def __reduce__(self) -> tuple[object, ...]:
        """In bytes, as the pickles of NumPy's and JAX's arrays name private functions."""
        floats = working(self.dtype).newbyteorder("<")
        parts = map(Real.frexp, components(self._number()))
        state = {
            "version": _pickling.VERSION,
            "dtype": self.dtype.name,
            "shape": self.shape,
            "stable_dims": self._stable_dims,
            "parts": [
                (np.asarray(m, floats).tobytes(), np.asarray(e, "<i4").tobytes()) for m, e in parts
            ],
        }
        return object.__new__, (STensor,), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        _pickling.check_version(state)
        dtype, shape = jnp.dtype(state["dtype"]), state["shape"]
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise ValueError(
                f"this STensor was stored as {dtype}: switch on jax_enable_x64 to load it"
            )

        def read(stored: bytes, kind: DType) -> ArrayLike:
            if len(stored) != math.prod(shape) * kind.itemsize:
                raise ValueError(f"this stored STensor is damaged: it does not fill {shape}")
            return np.frombuffer(stored, kind.newbyteorder("<")).astype(kind).reshape(shape)

        pairs = [(read(m, working(dtype)), read(e, np.dtype("int32"))) for m, e in state["parts"]]
        made = _of_pairs(dtype, (_normalize(*pair) for pair in pairs))
        self._parts = jax.tree.map(jnp.asarray, made._parts)
        self.dtype, self._stable_dims = dtype, tuple(state["stable_dims"])

    def __deepcopy__(self, memo: dict[int, Any]) -> STensor:
        made = self._moved(jnp.copy)
        made._stable_dims = self._stable_dims
        return made

    def block_until_ready(self) -> STensor:
        jax.block_until_ready(self._parts)
        return self

    def jax(self, dtype: _typing.DType | None = None) -> Any:
        """The same as `to_array`."""
        return self.to_array(dtype)


def _of_parts(dtype: DType, parts: Iterable[Part], trusted: bool = True) -> STensor:
    made = object.__new__(STensor)
    made.dtype, made._parts, made._trusted = dtype, tuple(parts), trusted
    return made


jax.tree_util.register_pytree_node(
    STensor, lambda x: (x._parts, x.dtype), functools.partial(_of_parts, trusted=False)
)
_normalize = jax.jit(lambda m, e: normalize(ARRAYS, m, e))


def _of_pairs(dtype: DType, pairs: Iterable[tuple[ArrayLike, ArrayLike]]) -> STensor:
    """Of the normalised mantissas and the exponents of each part, in NumPy."""
    parts = [(np.asarray(m, working(dtype)), np.asarray(e, np.int32)) for m, e in pairs]
    return _of_parts(dtype, [Part(m, e, np.zeros_like(m), np.full_like(e, SEAL)) for m, e in parts])


def constant(value: complex, like: STensor) -> STensor:
    """A Python scalar of any size, in the precision of `like`."""
    dtype, values = PRECISION[like.dtype], [value.real]
    if isinstance(value, complex):
        dtype, values = np.promote_types(working(dtype), np.complex64), [value.real, value.imag]
    kind = FLOAT64 if working(dtype) == np.float64 else FLOAT32
    return _of_pairs(dtype, (scalar_parts(each, kind) for each in values))


def is_stensor(x: object) -> bool:
    return isinstance(x, STensor)


def is_array(x: object) -> bool:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        raise _api.mixed_frameworks("jax", "torch")
    return isinstance(x, (STensor, jax.Array, np.ndarray))


def _aval(x: Operand) -> ShapedArray:
    if isinstance(x, STensor):
        return jax.typeof(x._parts[0].mantissa).update(dtype=x.dtype, weak_type=False)
    return jax.typeof(x)


Operand = Union[STensor, jax.Array, np.ndarray[Any, Any]]
Avals = Sequence[ShapedArray]
_DYNAMIC = object()


class _Trace(NamedTuple):
    program: ClosedJaxpr
    consts: list[jax.Array]  # What it closes over.
    tree: PyTreeDef
    leaves: list[object]  # The static results, with `_DYNAMIC` where each of the jaxpr's goes.


def _trace(function: Callable[..., Any], avals: Avals, strict: bool = False) -> _Trace:
    layout: list[Any] = []

    def flat(*values: jax.Array) -> list[Any]:
        leaves, tree = jax.tree.flatten(function(*values), is_leaf=is_stensor)
        leaves = [x.__jax_array__() if isinstance(x, STensor) else x for x in leaves]
        layout[:] = tree, [_DYNAMIC if isinstance(x, jax.Array) else x for x in leaves]
        return [x for x in leaves if isinstance(x, jax.Array)]

    with stabilizing(), jax.disable_jit(False) if strict else contextlib.nullcontext():
        program, consts, _ = _unlimited.traced(
            _interpreter.strict(flat) if strict else flat, *avals
        )
    refuse_references(program.in_avals)
    return _Trace(program, consts, *layout)


def _apply(trace: _Trace, operands: list[Operand], plain: bool) -> Any:
    program, consts, tree, leaves = trace
    arrays: list[Any] = [x._checked_parts() if isinstance(x, STensor) else x for x in operands]
    stensors = (x for x in operands if isinstance(x, STensor))
    layouts = {x.ndim: x._stable_dims for x in stensors if x._stable_dims}

    def result(x: Any, aval: Any) -> Any:
        if isinstance(x, tuple):
            x = _of_parts(aval.dtype, x)
            x._stable_dims = layouts.get(aval.ndim, ())
        return x

    results = map(result, _boundary.apply(program, plain, consts + arrays), program.out_avals)
    return jax.tree.unflatten(tree, [next(results) if x is _DYNAMIC else x for x in leaves])


def run(function: Callable[..., Any], arrays: Sequence[Operand], strict: bool) -> Any:
    """Traces `function` of `arrays`, and runs that."""
    operands = [_operand(x) for x in arrays]
    return _apply(_trace(function, list(map(_aval, operands)), strict), operands, False)


def _operand(x: Operand) -> Operand:
    """NumPy's float64 keeps its range, even where JAX has only the precision of float32."""
    if not isinstance(x, np.ndarray) or not is_float(x):
        return x
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    if dtype == x.dtype:
        return x
    return _of_pairs(dtype, map(np.frexp, (x.real, x.imag) if dtype.kind == "c" else (x,)))


@functools.lru_cache(maxsize=1024, typed=True)
def _traced_once(
    fn: Callable[..., Any], avals: Avals, _x64: bool, /, *settings: Hashable, **options: Hashable
) -> _Trace:
    return _trace(lambda *values: fn(*values, *settings, **options), avals)


def operate(
    function: Callable[..., Any],
    arrays: Sequence[Operand],
    settings: Sequence[Hashable] = (),
    options: Mapping[str, Hashable] | None = None,
    plain: bool = False,
) -> Any:
    """A pure `function` of `arrays` and then hashable `settings`, which is traced only once."""
    operands = [_operand(x) for x in arrays]
    wide = jax.config.jax_enable_x64  # type: ignore[attr-defined]
    trace = _traced_once(function, tuple(map(_aval, operands)), wide, *settings, **options or {})
    return _apply(trace, operands, plain)


def _as_floats(x: jax.Array) -> jax.Array:
    return x if is_float(x) else x.astype(float if x.dtype.kind in "biu" else jnp.float32)


def _shifted(x: jax.Array, shift: jax.Array) -> jax.Array:
    x, shift = _as_floats(x), jnp.broadcast_to(shift, x.shape)
    if x.dtype.kind == "c":
        return jax.lax.complex(ldexp(x.real, shift), ldexp(x.imag, shift))
    return ldexp(x, shift)


def lift(x: Operand, shift: jax.Array | None, dims: tuple[int, ...]) -> STensor:
    """A new STensor of the value ``x * 2**shift``."""
    if not isinstance(x.dtype, np.dtype):
        raise TypeError(f"x must hold numbers to make an STensor, got the dtype {x.dtype}")
    made = operate(_as_floats, (x,)) if shift is None else operate(_shifted, (x, shift))
    made._stable_dims = dims
    return made
