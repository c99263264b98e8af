"""`drift` for JAX: runs the wide program and the narrow one in one `jax.jit`, and compares them.

`_narrowing` makes the two, `_pairs` says which values belong together, `_samples` keeps a little of
each, and `_course` turns that into errors.
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from typing import Any, Callable

import jax
import numpy as np

from lowbit.formats import Format
from lowbit.jax_backend import _internals
from lowbit.jax_backend._overflow import _calls, _replay
from lowbit.jax_backend._overflow._calls import Call, Shell
from lowbit.jax_backend._overflow._course import Course
from lowbit.jax_backend._overflow._graph import Graph
from lowbit.jax_backend._overflow._interpreter import Notes
from lowbit.jax_backend._overflow._logs import Logs
from lowbit.jax_backend._overflow._narrowing import Program, Twins
from lowbit.jax_backend._overflow._pairs import Pairs
from lowbit.jax_backend._overflow._samples import Samples
from lowbit.overflow._drifting.analysis import Analysis, DriftRow, Trace, analyse
from lowbit.overflow._drifting.gaps import Values
from lowbit.overflow._drifting.report import DriftReport
from lowbit.overflow._drifting.results import Numbers, compare_results, is_scaled, numbers_in


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Plan:
    fmt: Format
    narrow: Program
    pairs: Pairs


_Findings = tuple[_Plan, Samples, list[jax.Array], Notes]


def drifter(fn: Callable[..., Any], fmt: Format) -> Callable[..., tuple[Any, DriftReport]]:
    compiled = _calls.compiled(fn, _run, fmt)

    def drifted(*args: Any, **kwargs: Any) -> tuple[Any, DriftReport]:
        result, findings = compiled(*args, **kwargs)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(findings)):
            raise TypeError("drift must be outside of jit and vmap: use drift(jax.vmap(fn), dtype)")
        found = _analysis(result, *findings)  # At once, so that the report keeps no samples.
        return result, DriftReport(lambda: found)

    return drifted


def _run(call: Call, fmt: Format) -> tuple[Shell, list[jax.Array], _Findings]:
    twins = Twins(call, fmt, drifting=True)
    if any(_internals.is_reference(node.aval) for node in twins.wide.graph.constants):
        raise TypeError(
            "drift runs fn twice, so fn must not hold a jax.Ref: pass the array and return it"
        )
    narrow = twins.narrow()
    plan = _Plan(fmt, narrow, Pairs(narrow.graph, twins.wide.graph))
    (outputs, notes), narrow_run = twins.run(narrow)
    return twins.wide.traced.shell, outputs, (plan, notes.samples, *narrow_run)


def _analysis(
    result: object, plan: _Plan, wide: Samples, outputs: list[jax.Array], notes: Notes
) -> Analysis:
    (traced, graph), (wide, notes) = plan.narrow, jax.device_get((wide, notes))
    ledger = _replay.ledger_of(graph, notes.logs)
    course = Course(plan.pairs, wide, notes.samples, plan.fmt, ledger)
    course.follow(graph)
    made = (course.made.get(graph.main.results[i]) for i in traced.returned)
    narrow_result = traced.shell.filled(outputs)[0][0]
    outcome = compare_results(_numbers(result), _numbers(narrow_result), plan.fmt, ledger)
    results = [index for index in made if index is not None]
    found = analyse(Trace(plan.fmt, ledger, course.steps, results, outcome))
    return found._replace(rows=_recounted(found.rows, graph, notes.logs))


def _recounted(rows: list[DriftRow], graph: Graph, logs: Logs) -> list[DriftRow]:
    """A loop has more turns than were kept, and one softmax is several steps."""
    runs: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    looping = set[tuple[str, ...]]()
    for block in graph.main.nested():
        steps = [step for step in block.steps if not all(node.same for node in step.outputs)]
        looping.update(step.site for step in steps if block.depth)
        turns = int(logs[block.number].runs)
        for step in steps:
            runs[step.site][step.name] += turns

    def recounted(row: DriftRow) -> DriftRow:
        site = row.op, row.module, row.source, row.phase
        count = min(runs[site].values(), default=1) or 1
        count = count if site in looping else min(count, row.runs)
        return row if count == row.runs else dataclasses.replace(row, runs=count)

    return list(map(recounted, rows))


def _numbers(result: object) -> Numbers:
    leaves = jax.tree.leaves(result, is_leaf=is_scaled)
    plain = [x for x in leaves if not is_scaled(x)]
    arrays = _calls.emptied(plain, (*_calls.ARRAY_TYPES, float))[1]
    return numbers_in([*arrays, *filter(is_scaled, leaves)], _to_numpy)


def _to_numpy(x: jax.Array) -> Values | None:
    return None if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) else np.asarray(x)
