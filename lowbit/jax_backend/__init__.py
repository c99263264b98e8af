"""lowbit for JAX arrays."""
# ruff: noqa: F401, F403

import importlib as _importlib
from typing import Any as _Any

from lowbit import _extras, _interrupts, _shared
from lowbit._shared import *

_extras.require("jax", "jax", "lowbit.jax_backend")

with _interrupts.held():
    from lowbit.jax_backend import _pytree, _stable
    from lowbit.jax_backend._backend import JAX as _BACKEND
    from lowbit.jax_backend._stable import *

__all__ = []
__all__ += _shared.__all__
__all__ += _stable.__all__


def __getattr__(name: str) -> _Any:
    if name == "optim":
        return _importlib.import_module(f"{__name__}.optim")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
