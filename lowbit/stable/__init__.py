"""STensor, written once for every backend."""

from lowbit.stable._api import STensor, register_scale_rule, stabilize, stensor
from lowbit.stable._contractions import einsum, tensordot, transpose

__all__ = [
    "STensor",
    "einsum",
    "register_scale_rule",
    "stabilize",
    "stensor",
    "tensordot",
    "transpose",
]
