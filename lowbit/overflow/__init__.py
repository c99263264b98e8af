"""The overflow utilities, written once for every backend."""

from lowbit.overflow._compare import FormatComparison, Mismatches, compare_formats, find_mismatch
from lowbit.overflow._detect import detect_overflow
from lowbit.overflow._drifting.analysis import DriftRow
from lowbit.overflow._drifting.report import DriftReport
from lowbit.overflow._safe import flush_subnormals, safe_norm, safe_sum, safe_var
from lowbit.overflow._stats import TensorStats, tensor_stats
from lowbit.overflow._watch import drift, watch
from lowbit.overflow._watching.ledger import Doubt
from lowbit.overflow._watching.report import Event, Report

__all__ = [
    "Doubt",
    "DriftReport",
    "DriftRow",
    "Event",
    "FormatComparison",
    "Mismatches",
    "Report",
    "TensorStats",
    "compare_formats",
    "detect_overflow",
    "drift",
    "find_mismatch",
    "flush_subnormals",
    "safe_norm",
    "safe_sum",
    "safe_var",
    "tensor_stats",
    "watch",
]
