"""Makes XLA round one parameter after another.

On a CPU, XLA starts all the work that it can. It would compute every parameter's float32 results
before it rounded any, and hold three float32 copies of the model. It drops optimization barriers
before it schedules, so only a real dependence stops that: each array is passed through a `where`
whose condition is always true, but is computed from the parameter before it.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jax import Array, lax
from jax.core import Tracer

from lowbit import _typing
from lowbit._op import Call, Launch, Op, Result
from lowbit.backend import Backend
from lowbit.jax_backend import _register
from lowbit.jax_backend._arrays import ARRAYS


class _Done(Op[None]):
    """True, once its 16-bit array is there. Off one CPU it is a constant, and costs nothing."""

    name = "done"
    reduces = True

    def results(self, backend: Backend, call: Call[None]) -> list[Result]:
        return [(call.arrays[0].shape[: call.examples], "bool_")]

    def portable(self, backend: Backend, call: Call[None]) -> list[_typing.Array]:
        return [jnp.ones(call.arrays[0].shape[: call.examples], bool)]

    def custom_call(
        self, backend: Backend, call: Call[None], launch: Launch
    ) -> list[_typing.Array]:
        (x,) = call.arrays
        bits = lax.bitcast_convert_type(x[(..., *[0] * (x.ndim - call.examples))], jnp.int16)
        return [(bits > 1) | (bits < 2)]


_DONE = _Done()
_register.register(ARRAYS, _DONE)


def after(previous: list[Array], arrays: list[Array]) -> list[Array]:
    """`arrays`, but not before the 16-bit `previous` ones have been computed."""
    flags = [
        ARRAYS._run(_DONE, Call(None, [x]))[0] for x in previous if isinstance(x, Tracer) and x.size
    ]
    if not flags:
        return arrays
    is_done = functools.reduce(jnp.logical_and, flags)
    return [jnp.where(is_done, x, 0) for x in arrays]
