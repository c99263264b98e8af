"""Warns where a scheme suits an array so badly that the caller can't have meant it."""

# ruff: noqa: C419  # torch.compile traces these functions, and lists more surely than generators.
from __future__ import annotations

import math
import warnings

from lowbit._op import Call
from lowbit._typing import Array, Shape
from lowbit.backend import Backend
from lowbit.quantization._ops import QUANTIZE
from lowbit.quantization._plan import Quantization
from lowbit.quantization._scheme import FP32, Scheme

_KERNEL_SIDE = 7  # A last axis up to this long, after two others, is taken for a convolution's.
_LARGE = 1024  # In an array of fewer elements, the size of the scales is of no account.


def warn(message: str) -> None:
    """torch.compile calls it while it traces, and leaves it out of the program."""
    warnings.warn(message, stacklevel=4)


def about_blocks(backend: Backend, scheme: Scheme, shape: Shape, result: Array) -> None:
    """If the shape cuts the blocks down to next to nothing."""
    if scheme.block is None or scheme.block == (1, 1) or len(shape) < 2:
        return
    down, across = scheme.block
    # A size may be symbolic unless the result is concrete. Then it can be compared only with 1.
    if (down == 1 or shape[-2] == 1) and (across == 1 or shape[-1] == 1):
        held = 1 if any([size != 1 for size in shape]) and 0 not in shape else 0
    elif len(shape) > 2 and backend.is_concrete(result) and shape[-1] <= _KERNEL_SIDE:
        held = math.prod([min(side or size, size) for side, size in zip(scheme.block, shape[-2:])])
        is_cut = across != 1 and shape[-1] < (across or math.inf)
        held = held if is_cut and held < 16 and math.prod(shape) >= _LARGE else 0
    else:
        held = 0
    if held:
        elements = "one element" if held == 1 else f"{held} elements"
        warn(
            f"the blocks of {scheme.name} hold {elements} each in an array of this shape, so the "
            "scales take much of the room. Blocks run along the last axis: reshape a convolution's "
            "weight to [out, -1] first"
        )


def about_range(backend: Backend, plan: Quantization, x: Array, result: Array) -> None:
    """If a block needs a scale that only a global scale would bring into the format's range."""
    scheme, xp = plan.scheme, backend.xp
    if scheme.global_scale or scheme.scale.max > 2.0**32 or not backend.is_concrete(result):
        return
    unlimited = Quantization(Scheme(scheme.element, scheme.block), plan.dtype)
    needed = backend._run(QUANTIZE, Call(unlimited, [x]))[1]
    # Below this, not even a block's largest element is a normal one. Zeros get FP32.min_normal.
    least = scheme.scale.min_subnormal * scheme.element.min_normal / scheme.element.max
    most = scheme.scale.max + (0 if plan.rule == "ceil" else scheme.scale.ulp(scheme.scale.max) / 2)
    too_small, too_large = (needed < least) & (needed != FP32.min_normal), needed > most
    if xp.any(too_small | too_large):
        size, fate = ("large", "NaN") if xp.any(too_large) else ("small", "zeros, or nearly")
        remedy = "float32 scales" if scheme.block is None else "global_scale=True"
        warn(
            f"some blocks are too {size} for the {scheme.scale.name} scales of {scheme.name}, "
            f"which has no global_scale, and come back as {fate}: give the Scheme {remedy}"
        )
