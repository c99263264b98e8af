"""Whether an operation without a scale rule lost a result to the range of plain floats.

``zeta(2000, 2)`` is 2**-2000, and comes back from float64 as 0. ``fmod(4, 2)`` is 0 too, but
exactly. Nothing in the two results tells them apart, so these tables say what is known of each
operation, under both frameworks' names. Of any other, a 0 or an inf is a loss:

- in an elementwise operation, wherever its operands are finite and not zero;
- in the others, which are sums of products, if some operand is so large or small that a product of
  a few could leave the range. Without such an operand, their zeros come from zeros or cancellation.
"""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any, Callable

from lowbit._typing import Array

# They select, count, draw or work in logarithms: each 0 and inf of theirs is meant.
_EXACT = set(
    str.split(
        "fmod remainder rem round nextafter nan_to_num reduce_precision bitcast_convert_type "
        "pmax pmin lowbit_convert lowbit_quantize lowbit_fake_quantize lowbit_regroup "
        "lowbit_dequantize "
        "erfinv erf_inv special_ndtri elu celu hardshrink softshrink hardsigmoid hardswish "
        "hardshrink_backward softshrink_backward hardsigmoid_backward hardswish_backward _to_copy "
        "histc histogram _histogramdd_bin_edges _histogramdd_from_bin_cts _unique _aminmax "
        "_histogramdd_from_bin_tensors unique_dim_consecutive _ctc_loss _ctc_loss_backward "
        "fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask "
        "max_unpool2d max_unpool3d fractional_max_pool2d fractional_max_pool3d _to_sparse "
        "_to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc _pack_padded_sequence "
        "masked_scatter_backward _sparse_coo_tensor_with_dims_and_tensors sparse_compressed_tensor"
    )
)
# They cross zero, or are polynomials, and never fade towards it.
_ZEROS_EXACT = ("lgamma", "mvlgamma", "digamma", "sinc")
_POLYNOMIAL = "_polynomial_"

# How many operands a product may have, by the start of a name. The default is `_DEGREE`.
_DEGREES = {
    1: ("upsample", "_upsample", "reflection_pad", "replication_pad", "linalg_pinv", "max_pool"),
    2: ("grid_sampler", "_embedding_bag", "_prelu", "linalg_lstsq", "huber", "smooth_l1"),
}
_DEGREE = 4


def _is_pole_of_gamma(xp: Any, *operands: Array) -> Any:
    x = operands[-1]
    return (x <= 0) & (x == xp.round(x))


def _is_pole_of_zeta(xp: Any, x: Array, start: Array) -> Any:
    return (x == 1) | _is_pole_of_gamma(xp, start * 1.0)


_POLES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["lgamma", "digamma"], _is_pole_of_gamma),
    "mvlgamma": lambda xp, x: abs(x) < 2.0**60,
    "polygamma": _is_pole_of_gamma,
    **dict.fromkeys(["zeta", "special_zeta"], _is_pole_of_zeta),
}


def _is_inexact(xp: Any, x: Array) -> bool:
    return xp.isdtype(x.dtype, ("real floating", "complex floating"))


def _is_ordinary(xp: Any, x: Array) -> Any:
    return xp.isfinite(x) & (x != 0)


def _all_of(masks: Sequence[Array]) -> Any:
    return functools.reduce(operator.and_, masks, True)


def _is_extreme(xp: Any, x: Array, like: Array, degree: float) -> Any:
    """Whether `degree` factors like some entry of `x` could leave the range of `like`."""
    limits, size = xp.finfo(like.dtype), abs(x)
    least = (float(limits.smallest_normal) / float(limits.eps)) ** (1 / degree)
    return xp.any(_is_ordinary(xp, x) & ((size < least) | (size > 1 / least)))


def _is_small(xp: Any, result: Array) -> Any:
    limits = xp.finfo(result.dtype)  # In 16 bits, subnormals are everyday numbers.
    return result == 0 if limits.bits < 32 else abs(result) < float(limits.smallest_normal)


def lost(
    xp: Any,
    name: str,
    operands: Sequence[Array],
    result: Array,
    pointwise: bool,
    degree: float | None = None,
) -> Any:
    """Where `result` has lost a value. It is None if the operation cannot lose any."""
    floats = [x for x in operands if _is_inexact(xp, x)]
    if name in _EXACT or not floats or not _is_inexact(xp, result):
        return None
    small, large = _is_small(xp, result), xp.isinf(result)
    if not pointwise:
        known = (count for count, starts in _DEGREES.items() if name.startswith(starts))
        degree = degree or next(known, _DEGREE)
        risks = [_is_extreme(xp, x, result, degree) for x in floats]
        finite = _all_of([xp.all(xp.isfinite(x)) for x in floats])
        return (small | (large & finite)) & functools.reduce(operator.or_, risks)
    if name in _POLES:
        large = large & ~_POLES[name](xp, *operands)
    if _POLYNOMIAL in name:  # Their recurrences subtract one inf from another.
        large = ~xp.isfinite(result)
    found = large if name in _ZEROS_EXACT or _POLYNOMIAL in name else small | large
    if len(operands) == 1:  # The inverse functions have their roots and poles there.
        found = found & (abs(floats[0]) != 1)
    return found & _all_of([_is_ordinary(xp, x) for x in floats])


def lost_in_packed_product(xp: Any, operands: Sequence[Array], weight: Array, result: Array) -> Any:
    """`operands` begin with x. `weight` has the float32 values, whose size the codes hide."""
    x, *others = [each for each in operands if _is_inexact(xp, each)]
    # XLA reads a subnormal as zero.
    weight = xp.where((weight == 0) & (abs(weight).view(xp.int32) != 0), 2.0**-126, weight)
    risk = _is_extreme(xp, x, result, 2) | _is_extreme(xp, weight, result, 2)
    fades = _is_small(xp, result) & xp.any(x != 0, axis=-1, keepdims=True) & risk
    finite = _all_of([xp.all(xp.isfinite(each)) for each in (x, weight, *others)])
    return fades | (~xp.isfinite(result) & finite)


def suspect(xp: Any, operands: Sequence[Array], result: Array) -> Any:
    """Whether an operator of which nothing is known made a 0 or an inf from no such numbers."""
    floats = [x for x in operands if _is_inexact(xp, x)]
    ordinary = [
        _is_ordinary(xp, x) if x.shape == result.shape else xp.all(_is_ordinary(xp, x))
        for x in floats
    ]
    return xp.any(((result == 0) | xp.isinf(result)) & _all_of(ordinary))


def warn_of_unknown(operation: str, seen: bool = True) -> None:
    """`seen` is False where the results cannot be looked at."""
    what = "gave 0 or inf from finite, nonzero operands" if seen else "is being traced"
    warnings.warn(
        f"{operation} has no scale rule and {what}, so lowbit cannot tell whether values left the "
        "range of plain floats in it: give it a rule with register_scale_rule",
        RuntimeWarning,
        stacklevel=2,
    )
