"""`watch` for JAX: traces the function, and compiles it again with a survey after each step.

``watch(fn)(x)`` takes the arrays out of the call (`_calls`), traces `fn`, decides what to measure
(`_graph`), and runs that (`_interpreter`), all in one `jax.jit`. The report holds only the logs
until it is read, when `_replay` turns them into events. With `fits`, the program that is watched
is the narrow one (`_narrowing`), and the wide one runs beside it for the result.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable

import jax

from lowbit.formats import Format
from lowbit.jax_backend import _internals, _nnx
from lowbit.jax_backend._overflow import _calls, _interpreter, _replay, _scopes
from lowbit.jax_backend._overflow._calls import Call, Shell, Traced
from lowbit.jax_backend._overflow._graph import Graph, Input, Options
from lowbit.jax_backend._overflow._logs import Logs
from lowbit.jax_backend._overflow._narrowing import Twins
from lowbit.overflow._watching import wording
from lowbit.overflow._watching.ledger import NOWHERE, Doubt, Ledger
from lowbit.overflow._watching.report import Report


def claims(value: object) -> bool:
    is_module = _nnx.is_object(value) or _scopes.is_equinox(value)
    return is_module or isinstance(value, (jax.Array, jax.stages.Wrapped))


def watcher(fn: Callable[..., Any], fits: Format | None) -> Callable[..., tuple[Any, Report]]:
    return _calls.compiled(fn, _run, fits)


@jax.tree_util.register_pytree_node_class
class _LazyReport(Report):
    """Holds the logs, on their device, until it is read. So it can be returned from `jax.jit`.

    A second program is the first with its `dtype` settings changed, which may or may not be meant.
    """

    def __init__(self, graphs: tuple[Graph, ...], logs: Sequence[Logs]) -> None:
        super().__init__(functools.cache(functools.partial(_ledger, graphs, logs)))
        self._graphs, self._logs = graphs, logs

    def tree_flatten(self) -> tuple[Sequence[Logs], tuple[Graph, ...]]:
        return self._logs, self._graphs

    @classmethod
    def tree_unflatten(cls, graphs: tuple[Graph, ...], logs: Sequence[Logs]) -> _LazyReport:
        return cls(graphs, logs)


def _ledger(graphs: Sequence[Graph], logs: Sequence[Logs]) -> Ledger:
    ledger, *others = map(_replay.ledger_of, graphs, logs)
    for other in others:
        first = next((each for each in other.listed() if each.harmful), None)
        if first is None:
            ledger.note("Nothing is harmful if the model's dtype=float32 is changed too.")
        elif not any(each.harmful for each in ledger.listed()):
            reason = f"if the model's dtype=float32 is changed too, then {wording.extent(first)}"
            ledger.doubt(first.site, reason)
    return ledger


_Ran = tuple[Shell, list[jax.Array], _LazyReport]


def _run(call: Call, fits: Format | None) -> _Ran:
    if fits is None:
        return _as_it_is(call, _calls.trace(call))
    twins = Twins(call, fits, drifting=False)
    doubt = _against_a_second_run(twins.wide.graph)
    if doubt is None:
        narrow = twins.narrow()
        programs = [each for each in (narrow, twins.reconfigured(narrow)) if each is not None]
        (outputs, _), *runs = twins.run(*programs)
        report = _LazyReport(tuple(x.graph for x in programs), [notes.logs for _, notes in runs])
    else:
        _, outputs, report = _as_it_is(call, twins.wide.traced)
        report._graphs[0].doubts.append(doubt)
    report._graphs[0].fits = fits
    return twins.wide.traced.shell, outputs, report


def _as_it_is(call: Call, traced: Traced) -> _Ran:
    inputs = list(map(Input, map(jax.typeof, call.arrays), _calls.labels(call)))
    graph = Graph(traced.closed, inputs, call.held.names, Options())
    outputs, notes = _interpreter.run(graph, call.arrays)
    return traced.shell, outputs, _LazyReport((graph,), [notes.logs])


def _against_a_second_run(graph: Graph) -> Doubt | None:
    reason = "must not happen twice, so only the wide run was watched"
    if any(_internals.is_reference(node.aval) for node in graph.constants):
        return Doubt(*NOWHERE, f"a write to the jax.Ref that fn holds {reason}")
    for step in graph.steps():
        if step.name == "io_callback" and step.outputs:
            return Doubt(*step.site, f"it {reason}")
    return None
