"""The public functions: they document and validate, and leave the work to a backend."""

from __future__ import annotations

from lowbit._dispatch import find_backend
from lowbit._op import Call
from lowbit._typing import Array, ArrayT, Key
from lowbit.backend import Backend
from lowbit.quantization import _plan, _qtensor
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
        scale_rule: For E8M0 scales only. ``"floor"``, the default, is OCP's rule, which may clip a
            block's largest elements. ``"ceil"`` takes the smallest scale that clips none.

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
    return _qtensor.assemble(parts, scheme, plan.dtype, _qtensor.padding_of(scheme, x.shape))


def fake_quantize(
    x: ArrayT,
    scheme: Scheme | str,
    *,
    rounding: str = "nearest",
    key: Key = None,
    scale_rule: str | None = None,
) -> ArrayT:
    """``quantize(x, ...).dequantize()``, with the gradient of the identity.

    >>> import numpy as np
    >>> fake_quantize(np.array([0.7, 2.6, 5.5]), "mxfp4").tolist()
    [0.5, 3.0, 6.0]
    """
    backend = find_backend("x", x)
    plan = _checked(backend, x, as_scheme(scheme), rounding, scale_rule)
    return backend._run(FAKE_QUANTIZE, _call(backend, plan, x, key))[0]


def _checked(
    backend: Backend, x: Array, scheme: Scheme, rounding: str, scale_rule: str | None
) -> Quantization:
    dtype = _checks.float_dtype(backend, "x", x)
    _checks.mode(rounding, True)
    if scale_rule is not None:
        if not isinstance(scale_rule, str) or scale_rule not in ("floor", "ceil"):
            raise ValueError(f"scale_rule must be 'floor', 'ceil' or None, got {scale_rule!r}")
        if not scheme._has_power_of_two_scales:
            raise ValueError(
                f"scale_rule={scale_rule!r} is for E8M0 scales, and {scheme.name} has "
                f"{scheme.scale.name} ones: leave it out"
            )
    _plan.check_rank(_plan.for_rank(scheme, x.ndim), "x", x.ndim)
    return Quantization(_plan.for_rank(scheme, x.ndim), dtype, rounding, scale_rule == "ceil")


def _call(backend: Backend, plan: Quantization, x: Array, key: Key) -> Call[Quantization]:
    return Call(plan, [x], backend._stream(key, 0, x) if plan.reads_stream() else None)
