"""The operators that a backend registers with its framework."""

from __future__ import annotations

from typing import Any

from lowbit._op import Op
from lowbit.layers._ops import LINEAR
from lowbit.layers._rotation import ROTATE
from lowbit.overflow._ops import SURVEY
from lowbit.overflow._warnings import WARN
from lowbit.quantization._ops import DEQUANTIZE, FAKE_QUANTIZE, QUANTIZE
from lowbit.rounding._ops import CONVERT, REGROUP
from lowbit.stable._ops import KERNEL
from lowbit.stable._rules.matrices import MATRIX_EXP

OPERATORS: list[Op[Any]] = [
    CONVERT, REGROUP, QUANTIZE, DEQUANTIZE, FAKE_QUANTIZE, LINEAR, ROTATE, SURVEY, WARN, KERNEL,
    MATRIX_EXP,
]  # fmt: skip
