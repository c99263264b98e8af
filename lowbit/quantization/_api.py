"""The public functions: they document and validate, and leave the work to a backend."""

from __future__ import annotations

from collections.abc import Sequence

from lowbit._arguments import as_int
from lowbit._dispatch import find_backend
from lowbit._op import Call
from lowbit._typing import Array, ArrayT, Key
from lowbit.backend import Backend
from lowbit.quantization import _native, _plan, _portable, _qtensor, _warnings
from lowbit.quantization._ops import FAKE_QUANTIZE, QUANTIZE
from lowbit.quantization._plan import Quantization
from lowbit.quantization._qtensor import QTensor
from lowbit.quantization._scheme import Scheme, as_scheme
from lowbit.rounding import _checks


def quantize(
    x: ArrayT,
    scheme: Scheme | str,
    *,
    rounding: str = "nearest",
    key: Key = None,
    scale_rule: str | None = None,
) -> QTensor[ArrayT]:
    """Divides each block of `x` by a scale that fits it to the element format, and rounds it.

    Elements saturate. A block that holds inf or NaN gets a NaN scale, and so comes back as NaN. No
    gradient passes through: for training, use `fake_quantize`.

    Args:
        x: A bfloat16, float16, float32 or float64 array. The last blocks may be ragged.
        scheme: A `Scheme`, or ``"fp8"`` (one scale), ``"fp8_row"``, ``"fp8_block"`` (128 by 128),
            ``"mxfp8"``, ``"mxfp6"``, ``"mxfp4"`` or ``"nvfp4"``.
        rounding: How the elements are rounded, as in `encode`. It doesn't change the scales.
        key: What stochastic rounding draws from, as in `encode`.
        scale_rule: By default a scale is rounded to nearest, and one of E8M0 follows OCP's rule,
            ``"floor"``. Both may clip a block's largest elements. ``"ceil"`` takes the smallest
            scale that clips none, so that stochastic rounding is unbiased. ``"mse"`` tries up to
            ten around the default, and takes the one with the least squared error in its block.

    >>> import numpy as np
    >>> q = quantize(np.array([[500.0, 3.0]], np.float32), "mxfp8")
    >>> q.scales.tolist(), q.dequantize().tolist()
    ([[1.0]], [[448.0, 3.0]])
    >>> quantize(np.array([[500.0, 3.0]]), "mxfp8", scale_rule="ceil").dequantize().tolist()
    [[512.0, 3.0]]
    """
    backend, scheme = find_backend("x", x), as_scheme(scheme)
    plan = _checked(backend, x, scheme, rounding, scale_rule)
    parts = backend._run(QUANTIZE, _call(backend, plan, x, key))
    _warnings.about_blocks(backend, scheme, x.shape, parts[0])
    _warnings.about_range(backend, plan, x, parts[0])
    return _qtensor.assemble(parts, scheme, plan.dtype, _qtensor.padding_of(scheme, x.shape))


def fake_quantize(
    x: ArrayT,
    scheme: Scheme | str,
    axis: int = -1,
    *,
    rounding: str = "nearest",
    key: Key = None,
    scale_rule: str | None = None,
) -> ArrayT:
    """``quantize(x, ...).dequantize()``, with the gradient of the identity.

    Blocks run along `axis`: it is moved to the end, and back in the result, which is a view.

    >>> import numpy as np
    >>> fake_quantize(np.array([0.7, 2.6, 5.5]), "mxfp4").tolist()
    [0.5, 3.0, 6.0]
    >>> fake_quantize(np.array([[0.7, 70.0], [5.5, 1.0]]), "mxfp4", axis=0).tolist()
    [[0.5, 64.0], [6.0, 0.0]]
    """
    backend = find_backend("x", x)
    plan = _checked(backend, x, as_scheme(scheme), rounding, scale_rule)
    axis, ndim = as_int("axis", axis), max(x.ndim, 1)
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis must be from {-ndim} to {ndim - 1} for this x, got {axis}")
    is_last = axis in (-1, ndim - 1)
    x = x if is_last else backend.xp.moveaxis(x, axis, -1)
    values = backend._run(FAKE_QUANTIZE, _call(backend, plan, x, key))[0]
    if ndim > 2:  # A column is stored nowhere, and is what a batch of one token gives.
        _warnings.about_blocks(backend, plan.scheme, x.shape, values)
    _warnings.about_range(backend, plan, x, values)
    return values if is_last else backend.xp.moveaxis(values, -1, axis)


def peak_of(x: Array, scheme: Scheme | str) -> Array:
    """The magnitude that sets the single or global scale of `x`, as float32 bits in a scalar int32.

    That of several arrays, or of all the pieces of one, is the maximum of theirs.
    """
    backend = find_backend("x", x)
    plan = _checked(backend, x, as_scheme(scheme), "nearest", None)
    x = backend._stored_values(x)[0]
    host = backend._host(x)
    if host is None or 0 in x.shape:
        return backend.xp.asarray(_portable.peak(backend, plan, x, 0))
    found = _native.peak(host, plan, x)
    return backend.xp.asarray(found, dtype=backend.xp.int32, device=backend.device(x))


def quantize_with_peak(
    x: ArrayT,
    scheme: Scheme | str,
    peak: Array | None,
    *,
    rounding: str = "nearest",
    key: Key = None,
    scale_rule: str | None = None,
) -> QTensor[ArrayT]:
    """`quantize`, for a part of a whole whose `peak_of` is `peak`. It gives no warnings."""
    backend, scheme = find_backend("x", x), as_scheme(scheme)
    plan = _checked(backend, x, scheme, rounding, scale_rule)
    call = _call(backend, plan, x, key)
    if peak is not None and scheme._needs_peak:
        if plan.needs_whole:
            raise ValueError(
                f"scale_rule='mse' judges the one scale of {scheme.name} by the whole array: "
                "quantize it in one piece"
            )
        call.arrays = [x, peak]
        QUANTIZE.check(backend, call)
    parts = backend._run(QUANTIZE, call)
    return _qtensor.assemble(parts, scheme, plan.dtype, _qtensor.padding_of(scheme, x.shape))


def quantize_sharing(
    xs: Sequence[ArrayT],
    scheme: Scheme | str,
    *,
    rounding: str = "nearest",
    keys: Sequence[Key] | None = None,
    scale_rule: str | None = None,
) -> list[QTensor[ArrayT]]:
    """Quantizes each of `xs` with its own key. If the scheme has a global scale, all share it."""
    keys = [None] * len(xs) if keys is None else keys
    if len(keys) != len(xs):
        raise ValueError(f"keys must hold one key for each of {len(xs)} arrays, got {len(keys)}")
    peak = None
    if len(xs) > 1 and as_scheme(scheme).global_scale:
        xp = find_backend("xs", xs[0]).xp
        peak = xp.max(xp.stack([peak_of(x, scheme) for x in xs]))
    return [
        quantize_with_peak(x, scheme, peak, rounding=rounding, key=key, scale_rule=scale_rule)
        for x, key in zip(xs, keys)
    ]


def _checked(
    backend: Backend, x: Array, scheme: Scheme, rounding: str, scale_rule: str | None
) -> Quantization:
    dtype = _checks.float_dtype(backend, "x", x)
    _checks.mode(rounding, True)
    rule = _plan.rule_of(scheme, scale_rule)
    ndim = x.ndim
    if ndim < 2:
        scheme = _plan.for_rank(scheme, ndim)
        _plan.check_rank(scheme, "x", ndim)
    return Quantization(scheme, dtype, rounding, rule)


def _call(backend: Backend, plan: Quantization, x: Array, key: Key) -> Call[Quantization]:
    return Call(plan, [x], backend._stream(key, 0, x) if plan.reads_stream() else None)
