"""`stabilize` and `register_scale_rule`: running a user's function with no limit on exponents.

``call(fn, options, model, x)`` takes the arrays out of the arguments, the state of an NNX `model`
among them, traces `fn` on stand-ins for those, and runs the jaxpr. State that `fn` changed is
written back as plain floats, which must hold it.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Sequence
from typing import Any, Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from lowbit.jax_backend import _nnx
from lowbit.jax_backend._stable import _array, _context, _interpreter, _substitutes
from lowbit.jax_backend._stable._array import STensor, is_array, is_stensor
from lowbit.jax_backend._stable._dtypes import is_float
from lowbit.jax_backend._stable._expansions import USER_RULES
from lowbit.stable import _options
from lowbit.stable._errors import unfit_conversion
from lowbit.stable._numbers import components
from lowbit.stable._options import Options


def _is_beyond_range(x: object) -> bool:
    """Whether it is a Python float that JAX would round to inf or 0, or take for 0."""
    if not isinstance(x, float) or x == 0 or not math.isfinite(x):
        return False
    limits = jnp.finfo(jax.dtypes.canonicalize_dtype(float))
    return not float(limits.tiny) <= abs(x) <= float(limits.max)


def on_arrays(fn: Callable[..., Any], nest: Any, strict: bool = False) -> Any:
    """``fn(nest)``, in which all but the arrays of `nest` is static."""
    leaves, tree = jax.tree.flatten(nest, is_leaf=is_stensor)
    leaves = [np.asarray(x) if _is_beyond_range(x) else x for x in leaves]
    places = [place for place, x in enumerate(leaves) if is_array(x)]

    def function(*values: jax.Array) -> Any:
        given = dict(zip(places, values))
        return fn(jax.tree.unflatten(tree, [given.get(*pair) for pair in enumerate(leaves)]))

    return _array.run(function, [leaves[place] for place in places], strict)


def call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For a function that changes no state."""
    return on_arrays(lambda nest: fn(*nest[0], **nest[1]), (args, kwargs))


def stabilized(fn: Callable[..., Any], options: Options, /, *args: Any, **kwargs: Any) -> Any:
    _substitutes.warn_if_incomplete()
    nest = _nnx.held_by(fn), args, kwargs
    leaves, tree = jax.tree.flatten(nest, is_leaf=lambda x: is_stensor(x) or _nnx.has_state(x))
    places = [place for place, x in enumerate(leaves) if _nnx.has_state(x)]
    objects = [leaves[place] for place in places]
    graph, state = _nnx.split(objects)

    def function(given: tuple[list[object], object]) -> tuple[Any, object]:
        leaves, state = given
        before = jax.tree.leaves(state)
        copies = _nnx.merge(graph, state)
        for place, copy in zip(places, copies):
            leaves[place] = copy
        held, args, kwargs = jax.tree.unflatten(tree, leaves)
        return _nnx.holding(fn, held)(*args, **kwargs), _nnx.changed(copies, before)

    others = [None if _nnx.has_state(x) else x for x in leaves]
    result, changed = on_arrays(function, (others, state), options.strict)
    if changed:
        _nnx.update(objects, _as_stored(changed, state))
    return result


def _as_stored(changed: object, before: object) -> object:
    """State that was an STensor stays one. The rest must fit plain floats."""
    leaves = jax.tree_util.tree_leaves_with_path(before, is_leaf=is_stensor)
    unlimited = {path for path, x in leaves if is_stensor(x)}

    def stored(path: Sequence[object], x: object) -> object:
        if not isinstance(x, STensor) or path in unlimited:
            return x
        name = ".".join(str(part.key) for part in path[1:] if hasattr(part, "key"))
        return _fitted(x, f"storing {name or 'a Variable'}")

    return jax.tree_util.tree_map_with_path(stored, changed, is_leaf=is_stensor)


def _fitted(x: STensor, conversion: str) -> jax.Array:
    if _context.is_stabilized():  # An enclosing call will see to it.
        return x.to_array()
    plain, limits, lost = x.to_array(), jnp.finfo(x.dtype), jnp.zeros(x.shape, bool)
    for part, floats in zip(components(x._number()), (plain.real, plain.imag)):
        m, e = part.frexp()
        lost |= (e <= limits.minexp - limits.nmant) | (jnp.isinf(floats) & jnp.isfinite(m))
    if isinstance(lost, jax.core.Tracer):
        return jnp.where(lost, jnp.nan, plain)
    if lost.any():
        raise unfit_conversion(conversion, x.dtype.name)
    return plain


def register_rule(op: object, rule: Callable[..., Any]) -> bool:
    if not isinstance(op, Primitive):
        return False
    USER_RULES[op] = functools.partial(_by_user_rule, rule)
    _interpreter.forget_compiled()
    return True


def _by_user_rule(rule: Callable[..., Any], _: Primitive, *operands: Any, **params: Any) -> Any:
    """A parameter that is None is left out, unless the rule has a place for it."""
    taken = inspect.signature(rule).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        params = {name: x for name, x in params.items() if x is not None or name in taken}
    with _options.applied(None), _context.stabilizing():
        results = rule(
            *(_array.lift(x, None, ()) if is_float(x) else x for x in operands), **params
        )
        leaves = jax.tree.leaves(results, is_leaf=is_stensor)
        return [x.__jax_array__() if is_stensor(x) else x for x in leaves]
