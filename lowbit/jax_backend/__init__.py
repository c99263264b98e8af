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

# These need Flax, so they are imported when they are first used, and `import *` leaves them out.
_FOR_FLAX = {
    "QuantizedLinear": "_holding",
    "load_quantized": "_loading",
    "quantize_model": "_quantizing",
    "RecipeDot": "_use_recipe",
    "use_recipe": "_use_recipe",
}


def __getattr__(name: str) -> _Any:
    if name == "optim":
        return _importlib.import_module(f"{__name__}.optim")
    if name in _FOR_FLAX:
        _extras.require("flax", "flax", f"{__name__}.{name}")
        with _interrupts.held():
            return getattr(_importlib.import_module(f"{__name__}._layers.{_FOR_FLAX[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
