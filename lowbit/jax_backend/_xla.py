"""Hands the core's custom calls to XLA."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lowbit import _native
from lowbit._op import Result
from lowbit.backend import Backend

_FP4 = "float4_e2m1fn"


@functools.cache
def handlers_available() -> bool:
    """Registers the handlers, the first time. Warns, once, if they can't be used."""
    handlers = _native.core.xla_handlers()
    problem = None if handlers else "this build of lowbit has no XLA binding"
    try:
        # Start the client first: a handler that it refuses while starting would stop JAX itself.
        jax.devices("cpu")
        for name, handler in handlers.items():
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
    except Exception as error:
        problem = f"jax {jax.__version__} refused lowbit's XLA binding ({error})"
    if problem is not None:
        warnings.warn(
            f"{problem}, so JAX arrays take the slower portable path, which gives the same bytes. "
            "A newer lowbit, built on Python 3.10 to 3.13, may have one that fits.",
            RuntimeWarning,
            stacklevel=2,
        )
    return problem is None


def launch(
    backend: Backend,
    name: str,
    results: Sequence[Result],
    *operands: Any,
    in_place: dict[int, int] | None = None,
    **attributes: Any,
) -> list[Any]:
    """Calls a handler that takes one more result than these, and ignores it.

    The spare one keeps the call from being its program's root, where jax 0.6.2 aborts the process
    if the program also concatenates. XLA packs 4-bit buffers, so those cross as bytes.
    """
    operands = tuple(backend.bitcast(x, jnp.uint8) if x.dtype.name == _FP4 else x for x in operands)
    types = [
        jax.ShapeDtypeStruct(shape, "uint8" if dtype == _FP4 else backend.dtype(dtype))
        for shape, dtype in [*results, ((), "uint8")]
    ]
    arrays = jax.ffi.ffi_call(name, types, input_output_aliases=in_place)(*operands, **attributes)
    return [
        backend.bitcast(x, jnp.float4_e2m1fn) if dtype == _FP4 else x
        for x, (_, dtype) in zip(arrays, results)
    ]
