"""JAX's side of the backend contract."""

from __future__ import annotations

import functools
from typing import Any

import jax

from lowbit import _native
from lowbit._arguments import is_int
from lowbit._conversion import Conversion, Regrouping
from lowbit.jax_backend import _keys
from lowbit.jax_backend._arrays import Arrays
from lowbit.jax_backend._primitive import convert_p
from lowbit.rounding import _packing
from lowbit.rounding._stream import BLOCK


class JaxBackend(Arrays):
    def _convert(self, conversion: Conversion, x: Any, key: Any, offset: Any, out: Any) -> Any:
        if not conversion.reads_stream():
            return _convert(x, None, None, conversion, True, _native.enabled)
        key, words = _keys.checked_key(key), _keys.checked_offset(offset)
        aligned = is_int(offset) and int(offset) % BLOCK == 0
        return _convert(x, key, words, conversion, aligned, _native.enabled)

    def _regroup(self, regrouping: Regrouping, fields: Any) -> Any:
        if not isinstance(regrouping.length, int):  # Symbolic, and so already being traced.
            return NotImplemented
        return _fused_regroup(self, fields, *regrouping)

    def _stable(self) -> Any:
        from lowbit.jax_backend import _stable

        return _stable

    def _overflow(self) -> Any:
        from lowbit.jax_backend import _overflow

        return _overflow

    def _quantization(self) -> Any:
        from lowbit.jax_backend import _quantization

        return _quantization


@functools.partial(jax.jit, static_argnums=(3, 4, 5), inline=True)
def _convert(
    x: jax.Array, key: Any, offset: Any, conversion: Conversion, aligned: bool, native: bool
) -> jax.Array:
    words = _keys.stream_words(key, offset)
    return convert_p.bind(x, words, conversion=conversion, aligned=aligned, native=native)


_fused_regroup = jax.jit(_packing.regroup_portably, static_argnums=(0, 2, 3, 4), inline=True)

JAX = JaxBackend()
