"""`watch` for JAX: traces the function, and compiles it again with a survey after each step.

``watch(fn)(x)`` takes the arrays out of the call (`_calls`), traces `fn`, decides what to measure
(`_graph`), and runs that (`_interpreter`), all in one `jax.jit`. The report holds only the logs
until it is read, when `_replay` turns them into events.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import MutableMapping
from typing import Any, Callable, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from lowbit import _native
from lowbit.formats import Format
from lowbit.jax_backend import _internals, _nnx
from lowbit.jax_backend._overflow import _calls, _interpreter
from lowbit.jax_backend._overflow._calls import Shell
from lowbit.jax_backend._overflow._graph import Graph
from lowbit.jax_backend._overflow._logs import Logs
from lowbit.jax_backend._overflow._replay import Replay
from lowbit.overflow._watching.ledger import Ledger
from lowbit.overflow._watching.report import Report

_REPAIR = " (in Flax, give it dtype=jnp.float32)"
_JITTED = type(jax.jit(abs))
# A jitted function promises not to change, so `watch(jitted)(x)` compiles once.
_of_jitted: MutableMapping[object, jax.stages.Wrapped] = weakref.WeakKeyDictionary()


def claims(value: object) -> bool:
    return isinstance(value, (jax.Array, jax.stages.Wrapped)) or _nnx.is_object(value)


@jax.tree_util.register_pytree_node_class
class _LazyReport(Report):
    """Holds the logs, on their device, until it is read. So it can be returned from `jax.jit`."""

    def __init__(self, graph: Graph, logs: Logs) -> None:
        super().__init__(functools.cache(functools.partial(_ledger, graph, logs)))
        self._graph, self._logs = graph, logs

    def tree_flatten(self) -> tuple[tuple[Logs], Graph]:
        return (self._logs,), self._graph

    @classmethod
    def tree_unflatten(cls, graph: Graph, children: tuple[Logs]) -> _LazyReport:
        return cls(graph, *children)


def _ledger(graph: Graph, logs: Logs) -> Ledger:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(logs)):
        raise TypeError("a report has no values while it is traced: return it, and read it outside")
    logs, ledger = jax.device_get(logs), Ledger(graph.fits, _REPAIR)
    examples = np.shape(logs[graph.main.number].ran)  # Of a vmap or scan around it.
    for example in np.ndindex(examples):
        Replay(graph, jax.tree.map(lambda x, i=example: np.asarray(x)[i], logs), ledger).run()
    return ledger


def _run(
    held: Callable[[], Any], fits: Format | None, _path: bool, shell: Shell, arrays: list[jax.Array]
) -> tuple[Shell, list[jax.Array], _LazyReport]:
    closed, results = _calls.trace(held(), shell, arrays)
    narrow = None if fits is None else _in_16_bits(held(), shell, arrays, closed)
    graph = Graph(narrow or closed, fits, narrow is not None, _calls.labels(shell, arrays))
    surveyed = jax.custom_jvp(functools.partial(_interpreter.run, graph))

    @surveyed.defjvp
    def _(*_: object) -> NoReturn:
        raise TypeError("watch must be outside of differentiation: use watch(jax.grad(fn))")

    outputs, logs = surveyed(list(graph.constants.values()), arrays)
    if narrow is not None:  # That trace may have taken other branches.
        outputs = jaxpr_as_fun(closed)(*arrays)
    return results, outputs, _LazyReport(graph, logs)


def _in_16_bits(
    fn: Callable[..., Any], shell: Shell, arrays: list[jax.Array], closed: ClosedJaxpr
) -> ClosedJaxpr | None:
    """The jaxpr for 16-bit arguments, which alone shows the casts to float32. None if the call
    has such arguments already, or must not run twice, or has no such form."""
    avals = [jax.typeof(x) for x in arrays]
    once = _internals.has_effects_beyond_debugging(closed)
    if once or any(aval.dtype in (jnp.bfloat16, jnp.float16) for aval in avals):
        return None
    narrow = [
        x.astype(jnp.bfloat16) if aval.dtype == jnp.float32 and not aval.weak_type else x
        for aval, x in zip(avals, arrays)
    ]
    with contextlib.suppress(TypeError, NotImplementedError):  # A loop's carry may change type.
        return _calls.trace(fn, shell, narrow)[0]
    return None


def _jitted(held: Callable[[], Any]) -> jax.stages.Wrapped:
    return jax.jit(functools.partial(_run, held), static_argnums=(0, 1))


def watcher(fn: Callable[..., Any], fits: Format | None) -> Callable[..., tuple[Any, Report]]:
    if type(fn) is _JITTED and fn not in _of_jitted:
        _of_jitted[fn] = _jitted(weakref.ref(fn))
    run = _of_jitted[fn] if type(fn) is _JITTED else _jitted(lambda: fn)

    def attempt(nest: object, traced: tuple[type, ...]) -> tuple[Any, Report]:
        shell, arrays, objects = _calls.emptied(nest, traced)
        results, outputs, report = run(fits, _native.enabled, shell, arrays)
        (result, state), _ = results.filled(outputs)
        _nnx.update(objects, state)
        return result, report

    def watched(*args: Any, **kwargs: Any) -> tuple[Any, Report]:
        nest = {**_nnx.held_by(fn), "args": args, "kwargs": kwargs}  # What fn holds may change.
        if any(type(leaf) is float for leaf in jax.tree.leaves(nest)):
            # Traced, a learning rate can change without a new compilation. But it may be static.
            with contextlib.suppress(TypeError, ValueError):
                return attempt(nest, (*_calls.ARRAY_TYPES, float))
        try:
            return attempt(nest, _calls.ARRAY_TYPES)
        except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
            raise TypeError(
                "watch traces fn as jax.jit does, but fn needs an array's value in Python (see "
                "above): watch the part that can be jitted, and use detect_overflow for the rest"
            ) from error

    return watched
