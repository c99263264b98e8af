"""All that lowbit knows of JAX's private attributes, parameters and names, in every version.

`flow_of` reads a while loop's ``cond_nconsts``. If a JAX has dropped that, the
call raises `MissingInternal`, and programs without such a loop go on working. Nothing is looked up
on import. A name that is only compared with text would fail silently, so the functions at the end
look for each in a small program that is known to have it.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import math
import operator
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Callable, NamedTuple

import jax
import jax.experimental
import jax.scipy.linalg
import jax.scipy.special
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive

Params = Mapping[str, Any]

# Stands for a function, such as ldexp, that JAX expands only after differentiating it.
_COMPOSITE = "call_hi_primitive"
# Primitives that only call a jaxpr.
CALLS = {"jit", "pjit", "call", "closed_call", "core_call", "checkpoint", "remat", "remat2"}
CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", _COMPOSITE}
# What is left of a custom_vjp function in forward mode, where it has no derivative.
CUSTOM_VJP_TANGENT = "custom_lin"
# Functions of jax.numpy, as `function_name` gives them.
FREXP, LDEXP, NAN_TO_NUM, SIGNBIT = ("frexp", "Frexp"), "Ldexp", "nan_to_num", "signbit"

_TRACING_FUNCTION = "trace_to_jaxpr"
_FUNCTION_FILES = (os.path.join("nn", "functions.py"), "special.py")


class Mark(NamedTuple):
    """An entry of an equation's name stack: a named scope, or else a transformation."""

    name: str
    is_scope: bool


JVP, TRANSPOSE = Mark("jvp", False), Mark("transpose", False)
CHECKPOINT, RECOMPUTED = Mark("checkpoint", True), Mark("rematted_computation", True)


class MissingInternal(RuntimeError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"this feature of lowbit needs {name}, which JAX {jax.__version__} does not have: "
            "upgrade lowbit, or use a JAX from 0.6.2 to 0.12"
        )


def _attribute(owner: object, path: str) -> Any:
    try:
        return operator.attrgetter(path)(owner)
    except AttributeError as error:
        raise MissingInternal(f"{type(owner).__name__}.{path}") from error


def _parameter(params: Params, *names: str) -> Any:
    """By the first of the names that it has had."""
    for name in names:
        if name in params:
            return params[name]
    raise MissingInternal(f"the equation parameter {' or '.join(names)}")


def bind(equation: JaxprEqn, operands: Sequence[Any], params: Params) -> list[jax.Array]:
    """Does what the equation does, with other operands and parameters."""
    prepared = _attribute(equation.primitive, "get_bind_params")(dict(params))
    functions, params = prepared if isinstance(prepared, tuple) else ((), prepared)
    with _attribute(equation, "ctx.manager"):
        results = equation.primitive.bind(*functions, *operands, **params)
    return list(results) if equation.primitive.multiple_results else [results]


def called(equation: JaxprEqn) -> Jaxpr | ClosedJaxpr:
    """The jaxpr of an equation that only calls one."""
    if equation.primitive.name == _COMPOSITE:
        expand = functools.partial(_attribute(equation.primitive, "to_lojax"), **equation.params)
        return jax.make_jaxpr(expand)(*(x.aval for x in equation.invars))
    return _parameter(equation.params, "jaxpr", "call_jaxpr", "fun_jaxpr", "call")


def function_name(equation: JaxprEqn) -> str | None:
    """That of the jitted or composite function that it calls."""
    if equation.primitive.name == _COMPOSITE:
        return type(_parameter(equation.params, "_prim")).__name__
    is_jit = equation.primitive.name in ("jit", "pjit")
    return _parameter(equation.params, "name") if is_jit else None


def jaxprs_in(equation: JaxprEqn) -> list[Jaxpr]:
    leaves = jax.tree.leaves(list(equation.params.values()))
    opened = [x.jaxpr if isinstance(x, ClosedJaxpr) else x for x in leaves]
    return [x for x in opened if isinstance(x, Jaxpr)]


class Body(NamedTuple):
    """A jaxpr whose first arguments are the operands from `start` to `stop`, on every turn."""

    jaxpr: ClosedJaxpr
    start: int
    stop: int


class Flow(NamedTuple):
    """A scan, a while or a cond. A body's other arguments come from the operands from `first` on:
    `carried` values that each turn hands to the next, and then a slice of each that is scanned."""

    name: str
    bodies: tuple[Body, ...]  # A scan's one, a while's condition and body, or the branches.
    first: int
    carried: int = 0
    length: int = 0
    reverse: bool = False
    unroll: int = 1


def flow_of(equation: JaxprEqn) -> Flow | None:
    name, count = equation.primitive.name, len(equation.invars)
    read = functools.partial(_parameter, equation.params)
    if name == "cond":
        return Flow(name, tuple(Body(branch, 1, count) for branch in read("branches")), count)
    if name == "while":
        split, first = read("cond_nconsts"), read("cond_nconsts") + read("body_nconsts")
        bodies = Body(read("cond_jaxpr"), 0, split), Body(read("body_jaxpr"), split, first)
        return Flow(name, bodies, first, count - first)
    if name != "scan":
        return None
    if "num_carry" in equation.params:
        carried, first = read("num_carry"), read("num_consts")
    else:
        first, carried = map(len, list(_attribute(read("num_carry", "ft_in"), "unpack")())[:2])
    options = map(read, ("length", "reverse", "unroll"))
    return Flow(name, (Body(read("jaxpr"), 0, first),), first, carried, *options)


def branches_by_platform(params: Params) -> dict[str, ClosedJaxpr]:
    """Of a cond, if the platform is what chooses. "default" is for any other."""
    pairs = zip(params.get("branches_platforms") or (), _parameter(params, "branches"))
    return {name: branch for names, branch in pairs for name in names or ["default"]}


def solver(params: Params) -> tuple[ClosedJaxpr, slice, slice]:
    """The jaxpr that does a custom_linear_solve, and the two runs of operands that it takes."""
    matvec, vecmat, solve, transposed = _parameter(params, "const_lengths")
    start = matvec + vecmat
    jaxpr = _attribute(_parameter(params, "jaxprs"), "solve")
    return jaxpr, slice(start, start + solve), slice(start + solve + transposed, None)


def shard_map_of(params: Params) -> tuple[Jaxpr, Callable[..., Any]]:
    """The jaxpr of a shard_map, and a function that maps any other function in the same way."""
    names = "mesh", "in_specs", "out_specs", "check_vma"
    options = {name: _parameter(params, name) for name in names}
    axes = set(_parameter(params, "newly_manual_axes", "manual_axes"))
    return _parameter(params, "jaxpr"), functools.partial(jax.shard_map, axis_names=axes, **options)


def sparse_function(primitive: Primitive) -> Callable[..., Any]:
    """What a primitive of `jax.experimental.sparse` computes, written with dense operations."""
    module = importlib.import_module(f"jax.experimental.sparse.{primitive.name.split('_')[0]}")
    return _attribute(module, f"_{primitive.name}_impl")


def is_reference(aval: object) -> bool:
    return hasattr(aval, "inner_aval")


_FOLDING = "jax._src.interpreters.partial_eval"
_REPLACEABLE = [
    ("canonicalize", "jax._src.dtypes", "canonicalize_value"),
    ("convert", "jax._src.lax.lax", "_convert_element_type"),
    ("array", "jax._src.numpy.array_constructors", "array"),
    ("array", "jax.numpy", "array"),
    ("expm_fraction", "jax._src.scipy.linalg", "_calc_P_Q"),
    ("expm_divide", "jax._src.scipy.linalg", "_solve_P_Q"),
    ("expm_square", "jax._src.scipy.linalg", "_squaring"),
]


def _names_of(module: str) -> dict[Any, Any]:
    return getattr(sys.modules.get(module), "__dict__", {})


@functools.cache
def replaceable() -> tuple[list[tuple[str, dict[Any, Any], object]], list[str]]:
    """The functions that round constants, and the steps of `expm`; and the names this JAX lacks.

    For each it gives its role, the table in which its callers look it up, and its key there.
    """
    folds = _names_of(_FOLDING).get("const_fold_rules", {})
    named: dict[str, tuple[str, dict[Any, Any], object]] = {
        f"{_FOLDING}.const_fold_rules": ("fold", folds, jax.lax.convert_element_type_p),
        **{f"{m}.{name}": (role, _names_of(m), name) for role, m, name in _REPLACEABLE},
    }
    found = [(role, table, key) for role, table, key in named.values() if key in table]
    if "canonicalize_value" in (api := _names_of("jax._src.api")):  # A copy, which `grad` calls.
        found.append(("canonicalize", api, "canonicalize_value"))
    return found, [name for name, (_, table, key) in named.items() if key not in table]


def scatter_function(params: Params) -> ClosedJaxpr | None:
    """What a scatter makes of an element and its update, unless it just overwrites."""
    jaxpr = _parameter(params, "update_jaxpr")
    return jaxpr and ClosedJaxpr(jaxpr, _parameter(params, "update_consts"))


def pool_takes_largest(params: Params) -> bool:
    return _parameter(params, "select_prim") is jax.lax.ge_p


def with_constants_as_arguments(closed: ClosedJaxpr) -> ClosedJaxpr:
    """They come before the other arguments."""
    jaxpr = closed.jaxpr
    arguments = [*jaxpr.constvars, *jaxpr.invars]
    unnamed = _attribute(jaxpr, "debug_info._replace")(arg_names=("",) * len(arguments))
    return ClosedJaxpr(jaxpr.replace(constvars=[], invars=arguments, debug_info=unnamed), ())


def leave_composites_to(primitive: Primitive) -> None:
    """Tells JAX not to expand those in the primitive's jaxpr. Older JAX has none."""
    setattr(primitive, "is_high", lambda *_, **__: False)  # noqa: B010


def with_float64() -> AbstractContextManager[object]:
    """A context in which this thread, and no other, has float64."""
    return _attribute(jax if hasattr(jax, "enable_x64") else jax.experimental, "enable_x64")(True)


def is_for_export(lowering: object) -> bool:
    return _attribute(lowering, "module_context.lowering_parameters.for_export")


def shard_count(lowering: object) -> int:
    """Among how many devices XLA may yet split the operands."""
    axes = _attribute(lowering, "module_context.axis_context")
    if hasattr(axes, "mesh"):  # Inside shard_map.
        manual = _attribute(axes, "manual_axes")
        return math.prod(n for name, n in axes.mesh.shape.items() if name not in manual)
    return getattr(axes, "num_devices", 1)


def mapped_axes(params: Params) -> dict[str, int]:
    """Those of a shard_map, with their sizes."""
    options = shard_map_of(params)[1].keywords  # type: ignore[attr-defined]
    return {name: n for name, n in options["mesh"].shape.items() if name in options["axis_names"]}


def bind_unchecked(equation: JaxprEqn, operands: Sequence[Any], params: Params) -> list[jax.Array]:
    """As `bind`, but also in a shard_map that does not keep track of what varies among devices."""
    if equation.primitive.name == "psum_invariant":
        return jax.lax.psum(list(operands), _parameter(params, "axes"))
    if equation.primitive.name == "all_gather_invariant":
        name, axis, tiled = (
            _parameter(params, key) for key in ("axis_name", "all_gather_dimension", "tiled")
        )
        return [jax.lax.all_gather(operands[0], name, axis=axis, tiled=tiled)]
    return bind(equation, operands, params)


def fills_with_nan(equation: JaxprEqn) -> bool:
    """Whether it is a gather that does so for an index out of bounds, if it gathers floats."""
    if equation.primitive.name != "gather":
        return False
    mode, fill = (_parameter(equation.params, name) for name in ("mode", "fill_value"))
    return mode == jax.lax.GatherScatterMode.FILL_OR_DROP and (fill is None or bool(fill != fill))


def guarded_callback(params: Params) -> dict[str, Any]:
    """Those of a pure_callback that can't raise. Its one more result is NaN where it would have."""
    callback, avals = (_parameter(params, name) for name in ("callback", "result_avals"))

    def guarded(*args: object) -> list[object]:
        try:
            return [*callback(*args), np.float32(0)]
        except Exception:
            return [*(np.zeros(x.shape, x.dtype) for x in avals), np.float32("nan")]

    flag = jax.core.ShapedArray((), np.dtype("float32"))
    return {**params, "callback": guarded, "result_avals": (*avals, flag)}


def whole_exponent(equation: JaxprEqn) -> int | None:
    return _parameter(equation.params, "y") if equation.primitive.name == "integer_pow" else None


def is_draw(equation: JaxprEqn) -> bool:
    """Whether it calls one of the samplers of `jax.random`."""
    if equation.primitive.name not in ("jit", "pjit"):
        return False
    source = _attribute(called(equation), "jaxpr.debug_info.func_src_info") or ""
    return os.path.join("jax", "_src", "random") in source


def name_stack(equation: JaxprEqn) -> list[Mark]:
    stack = _attribute(equation, "source_info.name_stack.stack")
    return [Mark(each.name, type(each).__name__ == "Scope") for each in stack]


def frames(equation: JaxprEqn, in_a_call: bool) -> Iterator[tuple[str, int, str]]:
    """The file, line and function of each frame that made it, innermost first.

    A jitted function is traced once, so its callers then are not those now, and are left out.
    """
    traceback = _attribute(equation, "source_info.traceback")
    for frame in _attribute(traceback, "frames") if traceback else ():
        if in_a_call and _TRACING_FUNCTION in frame.function_name:
            return
        yield frame.file_name, frame.line_num, frame.function_name


def holds_named_functions(file: str) -> bool:
    """Whether it is that of `jax.nn.softmax` and its like, which users know by name."""
    return file.endswith(_FUNCTION_FILES)


@functools.cache
def _sample() -> tuple[ClosedJaxpr, list[JaxprEqn]]:
    """A program that prints, calls, differentiates and recomputes; and all of its equations."""

    def caller(x: jax.Array) -> jax.Array:
        jax.debug.print("")
        return jax.checkpoint(jax.jit(lambda x: jax.lax.sin(x)))(x)

    with jax.disable_jit(False):
        closed = jax.make_jaxpr(jax.value_and_grad(caller))(1.0)
    equations = list(closed.jaxpr.eqns)
    for equation in equations:
        equations += [each for inner in jaxprs_in(equation) for each in inner.eqns]
    return closed, equations


@functools.cache
def check_calls() -> None:
    for equation in _sample()[1]:
        if jaxprs_in(equation) and equation.primitive.name not in CALLS:
            raise MissingInternal(f"a known name for the call {equation.primitive.name!r}")


@functools.cache
def check_name_stacks() -> None:
    found = {mark for equation in _sample()[1] for mark in name_stack(equation)}
    for mark in (JVP, TRANSPOSE, RECOMPUTED):
        if mark not in found:
            raise MissingInternal(f"{mark.name!r} in the name stacks of its equations")


@functools.cache
def missing_details() -> list[str]:
    """What a report can do without, if it says so."""
    equations = _sample()[1]
    sine = next(each for each in equations if each.primitive is jax.lax.sin_p)
    known = map(inspect.unwrap, (jax.nn.softmax, jax.scipy.special.erf))
    found = {
        f"a function {_TRACING_FUNCTION}, so source lines may be wrong": all(
            function != "caller" for _, _, function in frames(sine, in_a_call=True)
        ),
        f"the files {' and '.join(_FUNCTION_FILES)}, so functions go by their parts' names": all(
            holds_named_functions(inspect.getfile(function)) for function in known
        ),
    }
    return [f"This JAX lacks {what}." for what, is_there in found.items() if not is_there]
