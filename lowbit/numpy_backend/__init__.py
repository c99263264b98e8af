"""lowbit for NumPy arrays, with the narrow dtypes of ml_dtypes."""

from lowbit import _interrupts, _shared
from lowbit._shared import *  # noqa: F403

with _interrupts.held():
    from lowbit.numpy_backend._backend import NUMPY as _BACKEND  # noqa: F401

__all__ = []
__all__ += _shared.__all__
