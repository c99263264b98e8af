"""What JAX would lose before there is a jaxpr to interpret, and how a stabilized trace keeps it.

In ``x * 1e-60`` JAX rounds the literal to float32 while it traces, and writes ``mul x 0.0``. It has
no hook for that. So while `substituted` lasts, the few functions that do the rounding are wrapped,
and a constant that would not survive it enters the jaxpr as ``0.8 * exp2(-199)``.

`expm` is replaced in the same way, since the error of JAX's own is small only beside the norm of
its argument, and it gives exp(-1000) no correct digit. Other threads meet the functions unchanged.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
import warnings
from collections.abc import Iterator
from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from lowbit.jax_backend import _internals
from lowbit.jax_backend._stable._dtypes import PRECISION, DType, working
from lowbit.jax_backend._stable._markers import expm
from lowbit.stable import _options

Function = Callable[..., Any]
_CONSTANTS = (int, float, complex, np.number, np.ndarray)

_is_on = contextvars.ContextVar("substituted", default=False)
_lock = threading.Lock()
_traces: list[None] = []  # One entry for each that is under way, in any thread.
_undo = contextlib.ExitStack()
# What was jitted outside is traced anew, under another key, and no substitute leaks out.
_key = jax.make_user_context(None) if hasattr(jax, "make_user_context") else None


def _is_beyond(values: Any, dtype: DType) -> Any:
    limits, sizes = jnp.finfo(dtype), np.abs(values.astype(float))
    return ((sizes > float(limits.max)) & (sizes < np.inf)) | (
        (sizes < float(limits.tiny)) & (sizes > 0)
    )


def _losing_dtype(x: object, dtype: Any) -> DType | None:
    """That which JAX will round the constant `x` to, if it has values beyond its range."""
    if not isinstance(x, _CONSTANTS):
        return None
    values = np.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(values.dtype if dtype is None else dtype, True)
    is_numeric = isinstance(x, int) or values.dtype.kind in "iufc"
    if not (is_numeric and dtype in PRECISION) or np.can_cast(values.dtype, dtype):
        return None
    parts = (values.real, values.imag) if values.dtype.kind == "c" else (values,)
    return dtype if any(_is_beyond(part, dtype).any() for part in parts) else None


def _kept(x: Any, dtype: Any = None) -> Any:
    """`x` as it is, or as a traced array if it is a constant that `dtype` would not hold."""
    losing = _losing_dtype(x, dtype)
    if losing is None:
        return x

    def real(values: Any) -> jax.Array:
        beyond, (m, e) = _is_beyond(values, losing), np.frexp(values.astype(float))
        floats = working(losing)
        power = lax.exp2(np.where(beyond, e, 0).astype(floats))
        return lax.mul(np.where(beyond, m, values).astype(floats), power)

    values = np.asarray(x)
    if values.dtype.kind == "c":
        return lax.complex(real(values.real), real(values.imag))
    return real(values)


def _canonicalize(original: Function, x: object) -> Any:
    """Of each operand of a primitive. A Python scalar keeps its value through this."""
    return original(_kept(x) if isinstance(x, (np.ndarray, np.generic)) else x)


def _convert(original: Function, operand: Any, new_dtype: Any = None, *args: Any, **kw: Any) -> Any:
    return original(_kept(operand, new_dtype), new_dtype, *args, **kw)


def _fold(original: Function, constants: Any, params: Any, *rest: Any) -> Any:
    """Leaves the conversion of such a literal in the jaxpr."""
    losing = _losing_dtype(constants[0], params["new_dtype"])
    return original(constants, params, *rest) if losing is None else None


def _array(original: Function, object: Any, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
    leaves, tree = jax.tree.flatten(object, lambda x: not isinstance(x, (list, tuple)))
    if not all(isinstance(x, _CONSTANTS) for x in leaves):
        object = jax.tree.unflatten(tree, [_kept(x, dtype) for x in leaves])
    elif dtype is not None or type(object) not in (float, complex):  # Those stay weakly typed.
        values = object if isinstance(object, _CONSTANTS) else np.asarray(object)
        object = object if _losing_dtype(values, dtype) is None else _kept(values, dtype)
    return original(object, dtype, *args, **kwargs)


_SUBSTITUTES: dict[str, Function] = {
    "canonicalize": _canonicalize,
    "convert": _convert,
    "fold": _fold,
    "array": _array,
    # JAX's expm finds a numerator, a denominator and a count, and then divides and squares.
    "expm_fraction": lambda _, a: (expm(a), jnp.eye(len(a), dtype=a.dtype), a.real.dtype.type(0)),
    "expm_divide": lambda _, numerator, *rest: numerator,
    "expm_square": lambda _, matrix, *rest: matrix,
}
_EXPM = [role for role in _SUBSTITUTES if role.startswith("expm")]


def _wrapped(original: Function, substitute: Function) -> Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return substitute(original, *args, **kwargs) if _is_on.get() else original(*args, **kwargs)

    return wrapper


def _install() -> None:
    places = _internals.replaceable()[0]
    if not {role for role, _, _ in places}.issuperset(_EXPM):  # Some without the rest are wrong.
        places = [place for place in places if place[0] not in _EXPM]
    for role, table, name in places:
        _undo.callback(table.__setitem__, name, table[name])
        table[name] = _wrapped(table[name], _SUBSTITUTES[role])


@functools.cache
def warn_if_incomplete() -> None:
    """Once in a process."""
    missing = ["jax.make_user_context"] if _key is None else _internals.replaceable()[1]
    if missing:
        warnings.warn(
            f"JAX {jax.__version__} lacks {', '.join(missing)}, so under stabilize a constant "
            "beyond its dtype's range, as in x * 1e-60, may be rounded to 0 or inf, and expm may "
            "lose its small entries. Pass such constants as arguments, or use JAX 0.8 to 0.12.",
            RuntimeWarning,
            stacklevel=2,
        )


@contextlib.contextmanager
def substituted() -> Iterator[None]:
    """A JAX that cannot keep such traces apart from its others is left alone."""
    if _key is None:
        yield
        return
    with _lock:
        if not _traces:
            _install()
        _traces.append(None)
    options, before = _options.current(), _is_on.set(True)
    try:
        with _key((options and options.data,)):  # That changes what a function reads.
            yield
    finally:
        _is_on.reset(before)
        with _lock:
            _traces.pop()
            if not _traces:
                _undo.close()
