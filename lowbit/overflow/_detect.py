"""`detect_overflow`: whether arrays hold NaN or inf."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Collection, Iterable, Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np

from lowbit._arguments import kind_of
from lowbit._dispatch import find_backend
from lowbit._typing import Array, Scalar
from lowbit.backend import Backend
from lowbit.formats import _BY_DTYPE
from lowbit.overflow import _limits, _nests, _ops, _survey
from lowbit.overflow._survey import NAN, NEGATIVE_INF, POSITIVE_INF
from lowbit.overflow._warnings import name_the_bad, warn

if TYPE_CHECKING:
    from lowbit.stable import STensor

_INTEGERS = ("bool", "int", "uint")


def detect_overflow(
    var: object, ctx: str = "", *, thresholds: Iterable[float] = ()
) -> bool | Scalar:
    """Whether `var` holds NaN or inf. If so, it warns on the ``lowbit`` logger.

    Args:
        var: An array of any dtype, or a nest of them: lists, dicts, dataclasses, a module.
            Of a module it reads the weights and the buffers, but not their gradients, and names
            the bad ones. An STensor that is merely beyond its dtype's range holds no inf.
        ctx: What to call it in the warnings, ``"{ctx} has nans"`` and ``"{ctx} has inf"``.
        thresholds: Magnitudes to warn of too, as ``"{ctx}: n100=3"`` when 3 elements reach 100.
            They don't change the result.

    The result is a bool. Under `jax.jit`, `vmap` or `torch.compile` it is a boolean scalar array,
    and the warnings come each time that the program runs.

    >>> import numpy as np
    >>> detect_overflow({"loss": np.float16(2.5), "logits": np.array([1.0, -np.inf])}, "step 7")
    True
    """
    if not isinstance(ctx, str):
        raise TypeError(f"ctx must be a string, got {kind_of(ctx)}")
    limits = _checked(thresholds)
    leaves = _nests.leaves(var)
    if not leaves and not (var is None or isinstance(var, (list, tuple, dict, Iterator))):
        raise TypeError(f"var must be an array or a nest of arrays, got {kind_of(var)}")
    known, traced, tracer = [0] * (2 + len(limits)), [], None
    bad = set()
    for leaf in leaves:
        backend, x = _plain(leaf)
        dtype = backend.dtype_name(x)
        if dtype not in _BY_DTYPE:
            if _has_no_numbers(x, dtype) or (not limits and dtype.startswith(_INTEGERS)):
                continue
            x = _survey.as_floats(backend, "var", x)
            dtype = backend.dtype_name(x)
        wanted = [_limits.edge(_BY_DTYPE[dtype], limit) for limit in limits]
        edges, places = _survey.arranged(wanted) if limits else ((), [])
        answer = _ops.survey_if_known(backend, x, edges)
        inf = answer[POSITIVE_INF] + answer[NEGATIVE_INF]
        counts = [answer[NAN], inf] + [answer[place] + inf for place in places]
        if isinstance(answer, list):
            known = [a + b for a, b in zip(known, counts)]
            if counts[0] or counts[1]:
                bad.add(id(leaf))
        else:
            traced.append(backend.xp.stack(counts))
            tracer = backend
    labels = [f"{limit:.15g}" for limit in limits]
    if tracer is None:
        found = warn(known, ctx, labels)
        if found and callable(var):
            name_the_bad([name for name, x in _nests.named(var).items() if id(x) in bad], ctx)
        return found
    if any(known):
        traced.append(tracer.xp.asarray(known, device=tracer.device(traced[0])))
    return tracer._warn_when_run(traced, ctx, labels)


def _checked(thresholds: Iterable[float]) -> list[float]:
    if isinstance(thresholds, str) or not isinstance(thresholds, (tuple, Collection, Iterator)):
        raise TypeError(f"thresholds must be a sequence of numbers, got {kind_of(thresholds)}")
    limits = list(thresholds)
    for limit in limits:
        if not isinstance(limit, (int, float, numbers.Real)):
            raise TypeError(f"thresholds must be numbers, got {kind_of(limit)}")
        if math.isnan(limit) or limit < 0:
            raise ValueError(f"thresholds are magnitudes, so must be 0 or more, got {limit}")
    return [float(limit) for limit in limits]


def _plain(leaf: Any) -> tuple[Backend, Array]:
    """An array of some backend, with the NaNs, the infs and the magnitudes of `leaf`."""
    if _nests.is_stensor(leaf):
        leaf = _saturated(leaf)
    try:
        return find_backend("var", leaf), leaf
    except TypeError:
        if isinstance(leaf, numbers.Rational):  # It is finite, however large.
            leaf = float(min(abs(Fraction(leaf)), Fraction(sys.float_info.max)))
        x = leaf.dequantize() if _nests.is_qtensor(leaf) else np.asarray(leaf)
        return find_backend("var", x), x


def _saturated(stensor: STensor) -> Array:
    """Its values, where those that are only too large for the dtype are the dtype's largest."""
    shown = stensor._shown_data()
    backend = find_backend("var", shown)
    xp = backend.xp
    mantissas, values = (
        _survey.as_floats(backend, "var", part) for part in (shown, stensor.to_array())
    )
    largest = _BY_DTYPE[backend.dtype_name(values)].max
    return xp.where(xp.isfinite(mantissas), xp.clip(values, -largest, largest), mantissas)


def _has_no_numbers(x: Array, dtype: str) -> bool:
    """Keys, text, and float0, which is what JAX gives for the gradient of an integer."""
    float0 = dtype == "void" and not x.dtype.itemsize
    return float0 or dtype.startswith(("key<", "str_", "bytes_"))
