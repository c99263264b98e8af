"""Reads, judges and converts safetensors models, a slab at a time, with neither torch nor JAX."""

from lowbit.checkpoints._checkpoint import Checkpoint
from lowbit.checkpoints._convert import Conversion, TensorChange, convert
from lowbit.checkpoints._errors import CheckpointError, CheckpointWarning, DoesNotFitError
from lowbit.checkpoints._inspection import Inspection, inspect
from lowbit.checkpoints._tensor_report import TensorReport

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "CheckpointWarning",
    "Conversion",
    "DoesNotFitError",
    "Inspection",
    "TensorChange",
    "TensorReport",
    "convert",
    "inspect",
]
