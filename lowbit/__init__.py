"""Compute in few bits, in PyTorch, JAX and NumPy, behind one API.

Every function takes any framework's arrays and returns the same kind, on the same device.
Importing lowbit imports no framework.
"""

import importlib as _importlib
from typing import Any as _Any

from lowbit import _built_in, _config, _shared  # noqa: F401
from lowbit._shared import *  # noqa: F403

__all__ = []
__all__ += _shared.__all__


def __getattr__(name: str) -> _Any:
    if name in ("torch_backend", "jax_backend", "numpy_backend", "checkpoints", "testing"):
        return _importlib.import_module(f"lowbit.{name}")
    if name == "__version__":
        return _config.version("lowbit")
    raise AttributeError(f"module 'lowbit' has no attribute {name!r}")


def _scripted(name: str) -> _Any:
    return lambda: getattr(_importlib.import_module("lowbit.torch_backend")._pair, name)


# TorchScript asks a function for a stand-in that it can compile.
for _name in ("round_to_fp8_represented_as_int8", "undo_int8_fp8"):
    getattr(_shared, _name).__prepare_scriptable__ = _scripted(_name)
