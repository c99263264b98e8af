"""JAX's side of the backend contract, as far as STensor and the watcher are built on it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, TypeVar

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import Array, lax

from lowbit import _native
from lowbit._arguments import as_int, is_int
from lowbit._op import Call, Op, Plan
from lowbit._operators import OPERATORS
from lowbit._stream import BLOCK, Stream
from lowbit._typing import DType, Key, Offset
from lowbit.backend import Backend
from lowbit.jax_backend import _keys, _register
from lowbit.overflow._warnings import warn

_T = TypeVar("_T")


@functools.lru_cache(maxsize=256)  # NumPy puts a name together anew each time.
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


class Arrays(Backend):
    name = "jax"
    xp = jnp
    mutable = False
    _special = jax.scipy.special

    def owns(self, x: object) -> bool:
        return isinstance(x, Array)

    def bitcast(self, x: Array, dtype: Any) -> Array:
        # As in NumPy, a float4 and a uint8 hold the same code. XLA packs two to a byte.
        if x.dtype == jnp.float4_e2m1fn and dtype == jnp.uint8:
            return lax.bitcast_convert_type(x, jnp.uint4).astype(dtype)
        if x.dtype == jnp.uint8 and dtype == jnp.float4_e2m1fn:
            x = x.astype(jnp.uint4)
        return lax.bitcast_convert_type(x, dtype)

    def dtype(self, name: str) -> DType | None:
        dtype = None if name.startswith("float6_") else getattr(jnp, name, None)  # XLA has no FP6.
        return dtype if dtype is None or jax.dtypes.canonicalize_dtype(dtype) == dtype else None

    def dtype_name(self, x: Array) -> str:
        return _name_of(x.dtype)

    def device(self, x: Array) -> None:
        return None

    def is_concrete(self, x: Array) -> bool:
        # Inside a trace, an operation on a constant is traced too.
        return (
            not isinstance(x, jax.core.Tracer)
            and not isinstance(jnp.zeros(()) + 0, jax.core.Tracer)
            and [device.platform for device in x.devices()] == ["cpu"]
        )

    def key(self, key: Key) -> int:
        with jax.ensure_compile_time_eval():
            high, low, _, _ = _keys.stream_words(_keys.checked_key(key), None).tolist()
        return high << 32 | low

    def straight_through(self, function: Callable[[Array], Array], x: Array) -> Array:
        wrapped = jax.custom_jvp(lambda x: function(x))
        wrapped.defjvps(lambda tangent, result, _: tangent.astype(result.dtype))
        return wrapped(x)

    def _run(self, op: Op[Plan], call: Call[Plan], out: Sequence[Any] | None = None) -> list[Any]:
        return _register.run(self, op, call)

    def _stream(self, key: Key, offset: Offset, x: Array) -> Stream:
        """Its origin becomes words only inside the operator's program, which saves a launch."""
        origin = _keys.checked_key(key), _keys.checked_offset(offset)
        return Stream(origin, aligned=is_int(offset) and as_int("offset", offset) % BLOCK == 0)

    def _has_fp8_units(self, x: Array) -> bool:
        # A tracer has no device, so this asks the default one. On any other XLA widens the codes.
        device = jax.local_devices()[0]
        if "cuda" not in device.client.platform_version:
            return False
        return tuple(map(int, device.compute_capability.split("."))) >= (8, 9)

    def _subkey(self, key: Key, mark: int, x: Array) -> Array:
        return _keys.stream_words(_keys.checked_key(key), None)[:2] ^ _keys.checked_key(mark)

    def _staged(self, function: Callable[..., _T]) -> Callable[..., _T]:
        return _jitted(function, _native.enabled)

    def _map(self, function: Callable[[Array], Array], x: Array) -> Array:
        return jax.vmap(function)(x)

    def _sharded_like(self, result: Array, x: Array) -> Array:
        # The sharding spreads through these, as the compiler does not see that they are all 0.
        numbers = jax.random.key_data(x)[..., 0] if _keys.is_typed_key(x) else jnp.real(x)
        return result + ((numbers > 1) & (numbers < 1)).astype(jnp.int32)

    def _is_on_cpu(self, x: Array) -> bool:
        return jax.default_backend() == "cpu"  # A traced array has no device.

    def _window(self, x: Array, axis: int, start: Array | int, size: int) -> Array:
        return lax.dynamic_slice_in_dim(x, start, size, axis)

    def _put(self, x: Array, axis: int, start: Array | int, piece: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, piece, start, axis)

    def _known_integers(self, x: Array) -> list[int] | None:
        return None if isinstance(x, jax.core.Tracer) else x.tolist()

    def _warn_when_run(self, counts: list[Array], ctx: str, labels: list[str]) -> Array:
        def callback(rows: Array) -> None:
            warn(np.asarray(rows, np.int64).sum(0).tolist(), ctx, labels)

        rows = jnp.stack(counts)  # A callback is dear, so most runs should skip it.
        lax.cond(rows.any(), lambda: jax.debug.callback(callback, rows), lambda: None)
        return rows[:, :2].any()

    def _widest(self, like: object) -> DType:
        return jax.dtypes.canonicalize_dtype(jnp.float64)

    def _complex(self, real: Array, imag: Array) -> Array:
        return lax.complex(real, imag)

    def _scatter(self, base: Array, index: Array, updates: Array, largest: bool) -> Array:
        return base.at[index].max(updates) if largest else base.at[index].add(updates)

    def _choose(self, flag: Array, yes: Callable[[], _T], no: Callable[[], _T]) -> _T:
        return lax.cond(flag, yes, no)

    def _fold(self, count: int | Array, step: Callable[[Array, _T], _T], state: _T) -> _T:
        return (
            state if isinstance(count, int) and not count else lax.fori_loop(0, count, step, state)
        )

    def _lu(self, a: Array) -> tuple[Array, Array, Array]:
        return lax.linalg.lu(a)

    def _solve_triangular(self, a: Array, b: Array, lower: bool, unit: bool) -> Array:
        return lax.linalg.triangular_solve(a, b, left_side=True, lower=lower, unit_diagonal=unit)

    def _dot(self, a: Array, b: Array) -> Array:
        return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


@functools.cache
def _jitted(function: Callable[..., _T], native: bool) -> Callable[..., _T]:
    # A new callable, so that JAX keeps the traces of the two paths apart.
    return jax.jit(functools.partial(function), static_argnums=(0, 1), inline=True)


ARRAYS = Arrays()
for _op in OPERATORS:
    _register.register(ARRAYS, _op)
