"""The Triton kernels of the operators that have one."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any, Callable

from torch import Tensor

from lowbit import _native
from lowbit._op import Call, Op, Plan
from lowbit.layers._ops import LINEAR
from lowbit.layers._rotation import ROTATE
from lowbit.optimizers._ops import STEP, STEP_IN_BLOCKS
from lowbit.overflow._ops import SURVEY
from lowbit.quantization._ops import DEQUANTIZE, FAKE_QUANTIZE, QUANTIZE
from lowbit.rounding._ops import CONVERT
from lowbit.torch_backend._triton import (
    _linear,
    _quantization,
    _rotation,
    _rounding,
    _steps,
    _survey,
)
from lowbit.torch_backend._triton._launch import Failure

KERNELS: dict[Op[Any], Callable[[Call[Any], Sequence[Tensor], Sequence[Tensor]], bool]] = {
    CONVERT: _rounding.convert,
    QUANTIZE: _quantization.quantize,
    FAKE_QUANTIZE: _quantization.quantize,
    DEQUANTIZE: _quantization.dequantize,
    LINEAR: _linear.linear,
    ROTATE: _rotation.rotate,
    SURVEY: _survey.survey,
    STEP: _steps.step,
    STEP_IN_BLOCKS: _steps.step,
}
"""Each takes a call, its arrays, and the tensors to write, which lie exactly on those or off them.
None is empty. It does the work, or does nothing and returns False."""

_HAS_TRITON = importlib.util.find_spec("triton") is not None


def serves(op: Op[Plan], x: Tensor) -> bool:
    return _native.enabled and _HAS_TRITON and x.is_cuda and op in KERNELS


def run(op: Op[Plan], call: Call[Plan], results: Sequence[Tensor]) -> bool:
    """Writes the results, or returns False with the arrays as they were."""
    arrays: Sequence[Tensor] = call.arrays  # type: ignore[assignment]
    if not all(x.numel() for x in (*arrays, *results)):
        return not any(x.numel() for x in results)
    try:
        return KERNELS[op](call, arrays, results)
    except Failure:
        return False
