"""The two programs of `fits=` and `drift`: the call as it is, and as it would be once converted.

A float32 jaxpr does not show ``x.astype(jnp.float32)``, nor the casts inside `jnp.mean`. So a
copy of the function is traced too, with its arguments and the arrays that it holds in float16, and
from the same state (`_past`). Where that can't be done, rounding stands in (`_rounding`).
"""

from __future__ import annotations

import functools
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lowbit.formats import _BY_DTYPE, BF16, Format
from lowbit.jax_backend import _nnx
from lowbit.jax_backend._overflow import _calls, _holders, _interpreter, _pairs, _places
from lowbit.jax_backend._overflow._calls import Call, Traced
from lowbit.jax_backend._overflow._graph import Graph, Input, Options
from lowbit.jax_backend._overflow._held import Copies
from lowbit.jax_backend._overflow._interpreter import Ran
from lowbit.jax_backend._overflow._nodes import Node, name_of
from lowbit.jax_backend._overflow._past import Past
from lowbit.jax_backend._overflow._rounding import Rounding
from lowbit.overflow import _nests
from lowbit.overflow._watching.families import F
from lowbit.overflow._watching.ledger import NOWHERE, Doubt, Site
from lowbit.quantization import QTensor

_FLOATS = ("float16", "bfloat16", "float32", "float64")


class Program(NamedTuple):
    traced: Traced
    graph: Graph


class Twins:
    """For `drift`, dtypes that the code spells out stay. A prediction takes bfloat16 for `fmt`."""

    def __init__(self, call: Call, fmt: Format, drifting: bool) -> None:
        self.call, self.fmt, self.drifting = call, fmt, drifting
        self._nest = list(_nests.walk(call.shell.filled(call.arrays)[0]))
        self._refused_eps: Site | None = None
        self._kept = set[int]()  # The arrays that stay wide.
        self._past = Past(call.held, set(map(type, self._nest)))
        traced = _calls.trace(call, lend=self._past.call)
        used = set(map(id, traced.closed.consts))
        self._extras = [x for x in call.held.arrays if _is_weight(x, used)]
        self.arrays = [*call.arrays, *self._extras]
        labels = [*_calls.labels(call), *(call.held.names[id(x)] for x in self._extras)]
        self._inputs = [Input(jax.typeof(x), label) for x, label in zip(self.arrays, labels)]
        self.wide = self._program(traced, Options(measured=False))

    def _program(self, traced: Traced, options: Options) -> Program:
        options = options._replace(whole_draws=self.drifting)
        graph = Graph(traced.closed, self._inputs, self.call.held.names, options)
        graph.refused_eps = self._refused_eps
        if options.again:
            _pairs.find_lost_numbers(graph, self.wide.graph, self.fmt)
        return Program(traced, graph)

    def narrow(self) -> Program:
        dtype = self._dtype()
        is_native = dtype == "float64" or _BY_DTYPE[dtype] == self.fmt
        rounding = None if is_native else Rounding(self.fmt, frozenset({dtype}))
        try:
            traced, doubts = self._traced_in(jax.dtypes.canonicalize_dtype(dtype))
        except Exception as error:  # The wide trace went well, so the dtype is the cause.
            return self._all_rounded(f"fn can't be traced in {dtype} ({_gist(error)})")
        program = self._program(traced, Options(again=True, rounding=rounding))
        program.graph.doubts += doubts
        if dtype != "float64" and dtype not in _dtypes(program.graph):
            if not self.drifting:
                return self._all_rounded("fn has no float argument or weight to convert")
            reason = "fn has no float argument or weight to convert: pass its floats as arguments"
            program.graph.doubts.append(Doubt(*NOWHERE, reason))
        if rounding and dtype == "float32":
            program.graph.notes.append(f"What fn casts to float32 is rounded to {self.fmt} too.")
        elif self.fmt.bits < 32:
            program.graph.doubts += self._out_of_reach(program.graph)
            program.graph.notes += _on_promotion(program.graph)
        return program

    def reconfigured(self, narrow: Program) -> Program | None:
        """Many Flax models have ``dtype=jnp.float32`` by default, and are converted by changing
        that. If the narrow program is mostly wide, this is the one in which they have been."""
        dtype, options = self._dtype(), narrow.graph.options
        if not _on_promotion(narrow.graph) or narrow.traced is self.wide.traced:
            return None
        try:
            traced = self._attempt(np.dtype(dtype), reconfigure=True)
        except Exception:  # Then those are not settings of that kind.
            return None
        other = self._program(traced, options)
        return other if _on_promotion(other.graph) != _on_promotion(narrow.graph) else None

    def run(self, *narrow: Program) -> list[Ran]:
        """The wide run comes first. A narrow loop may never end, so it gets only so many turns."""
        wide = _interpreter.run(self.wide.graph, self.arrays, self.drifting)
        loops = [step.blocks[-1] for step in self.wide.graph.steps() if step.name == "while"]
        turns = jnp.array([0, *(wide[1].logs[body.number].runs for body in loops)]).max()
        most = 1000 + 10 * jnp.minimum(turns, 10**8)
        return [
            wide,
            *(_interpreter.run(x.graph, self.arrays, self.drifting, most) for x in narrow),
        ]

    def _dtype(self) -> str:
        """The format's own if JAX computes in it, and else one that stands in."""
        fmt = self.fmt
        if not self.drifting and fmt.bits <= 16 and "bfloat16" in _dtypes(self.wide.graph):
            return "bfloat16"
        for name in _FLOATS:
            if _BY_DTYPE[name] == fmt:
                return name
        return "bfloat16" if fmt.mantissa_bits <= BF16.mantissa_bits else "float32"

    def _traced_in(self, dtype: np.dtype[Any]) -> tuple[Traced, list[Doubt]]:
        self._kept = _ids(each for each in self._nest if _holders.is_packed(each))
        self._kept |= {id(self.arrays[i]) for i in self.call.numbers}
        # NumPy code can't take a traced table, and an optimizer may keep its state wider.
        tables = {id(x) for x in self._extras if isinstance(x, np.ndarray)}
        state = _ids(each for each in self._nest if type(each).__module__.startswith("optax"))
        try:
            return self._attempt(dtype), []
        except Exception as error:
            if _is_from(error, "optax") and dtype == "float16" and "eps" in _gist(error):
                self._refused_eps = _places.site_of_error("update", error)
            if (tables | state) <= self._kept:
                raise
            self._kept |= tables | state
            traced = self._attempt(dtype)
            unexplained = _is_from(error, "optax") and not self._refused_eps
            reason = f"the optimizer's state was left wide, as fn refuses {dtype} ({_gist(error)})"
            return traced, [Doubt(*NOWHERE, reason)] if unexplained else []

    def _attempt(self, dtype: np.dtype[Any], reconfigure: bool = False) -> Traced:
        def converts(x: jax.Array) -> bool:
            return name_of(x.dtype) in _FLOATS and x.dtype != dtype and id(x) not in self._kept

        held = [x for x, _ in self.call.held.parts.values() if isinstance(x, QTensor)]
        packed = [x for x in (*self._nest, *held) if _nests.is_qtensor(x)]
        if not any(map(converts, self.arrays)) and all(x.dtype == dtype for x in packed):
            return self.wide.traced
        narrow = [jnp.astype(x, dtype) if converts(x) else x for x in self.arrays]
        count = len(self.call.arrays)
        extras = [(x if converts(x) else None, y) for x, y in zip(self._extras, narrow[count:])]
        call = self.call._replace(arrays=narrow[:count])
        edits = {
            key: {"dtype": dtype}
            for key, (holder, parts) in self.call.held.parts.items()
            if reconfigure and _names_float32(parts.get("dtype"))
            if not isinstance(holder, types.FunctionType)
        }
        lend = functools.partial(self._past.rehearsal, edits)

        def prepare(nest: object, objects: Sequence[object]) -> Copies:
            _convert_packed(nest, dtype.name, spared=held)
            _prepare_nnx(dtype if reconfigure else None, objects)
            return {id(q): q._in_dtype(dtype.name) for q in held}

        return _calls.trace(call, extras, lend, prepare)

    def _all_rounded(self, why: str) -> Program:
        rounding = Rounding(self.fmt, frozenset(_FLOATS))
        program = self._program(self.wide.traced, Options(again=True, rounding=rounding))
        program.graph.notes.append(
            f"Every float was rounded to {self.fmt}, even one that is cast to float32, as {why}."
        )
        return program

    def _out_of_reach(self, narrow: Graph) -> list[Doubt]:
        """Arrays that both traces have are older than either, and were not converted."""
        older = {id(x) for x in self.wide.graph.constants.values() if isinstance(x, jax.Array)}
        missed = {node for node, x in narrow.constants.items() if id(x) in older and _is_wide(node)}
        reason = (
            "it reads an array that fn holds where lowbit can't convert it, as in a class or an "
            "imported module: pass that array as an argument"
        )
        readers = (step for step in narrow.steps() if not missed.isdisjoint(step.inputs))
        return [Doubt(*step.site, reason) for step in readers if step.family is not F.CAST]


def _names_float32(setting: object) -> bool:
    is_name = isinstance(setting, (str, np.dtype)) and setting == "float32"
    return is_name or setting is jnp.float32 or setting is np.float32


def _convert_packed(nest: object, dtype: str, spared: Sequence[object]) -> None:
    """Packed weights name their dtype, which would lift the model back. The scales stay as they
    are. `nest` is a copy, apart from what is `spared`."""
    originals = set(map(id, spared))
    for each in _nests.walk(nest):
        if isinstance(each, QTensor) and id(each) not in originals:
            each._dtype = dtype
        elif hasattr(type(each), "_rehearse_in") and "_text" in vars(each):
            each._rehearse_in(dtype)


def _prepare_nnx(for_float32: np.dtype[Any] | None, objects: Sequence[object]) -> None:
    """`nnx.Embed` notes its table's first dtype, and would lift the whole model back to that."""
    nnx = _nnx.module()
    for _, each in nnx.iter_graph(tuple(objects)) if objects else ():
        table = each.embedding if isinstance(each, nnx.Embed) else None
        is_plain = isinstance(table, nnx.Variable) or _nests.is_qtensor(table)
        if is_plain and isinstance(each.dtype, np.dtype):  # Users write jnp.float32, which is none.
            each.dtype = each.embedding.dtype
        is_set = isinstance(each, nnx.Module) and _names_float32(vars(each).get("dtype"))
        if is_set and for_float32 is not None:
            each.dtype = for_float32


def _on_promotion(narrow: Graph) -> list[str]:
    products = [step for step in narrow.steps() if step.family is F.CONTRACT]
    wide = [step for step in products if all(map(_is_wide, step.inputs))]
    if 2 * len(wide) <= len(products):
        return []
    return [
        f"{len(wide)} of {len(products)} matrix products stay wide, from {wide[0].site.source} on: "
        "fn names float32 there, or promotes to it."
    ]


def _gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _is_from(error: Exception, package: str) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith(package)


def _is_wide(node: Node) -> bool:
    return (
        node.is_float
        and node.size > 1
        and not node.aval.weak_type
        and node.aval.dtype.itemsize >= 4
    )


def _is_weight(x: Any, used: set[int]) -> bool:
    if name_of(x.dtype) not in _FLOATS:
        return False
    if isinstance(x, jax.core.Tracer):  # It may be left over from another trace.
        return id(x) in used
    return x.ndim > 0 if isinstance(x, np.ndarray) else not x.is_deleted()


def _ids(nests: Iterator[object]) -> set[int]:
    return {id(leaf) for nest in nests for leaf in jax.tree.leaves(nest)}


def _dtypes(graph: Graph) -> set[str]:
    nodes = [node for step in graph.steps() for node in (*step.inputs, *step.outputs)]
    return {name_of(x.aval.dtype) for x in (*nodes, *graph.main.params) if x.held is not None}
