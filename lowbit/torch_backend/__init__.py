"""lowbit for torch tensors. Importing it registers the operators under ``torch.ops.lowbit``."""
# ruff: noqa: F401, F403

import importlib as _importlib
from typing import Any as _Any

from lowbit import _extras, _interrupts, _shared
from lowbit._shared import *

_extras.require("torch", "torch", "lowbit.torch_backend")

with _interrupts.held():
    from lowbit.torch_backend import _overflow, _pair, _pytree, _stable
    from lowbit.torch_backend._backend import TORCH as _BACKEND
    from lowbit.torch_backend._layers._holding import QuantizedLinear
    from lowbit.torch_backend._layers._loading import load_quantized
    from lowbit.torch_backend._layers._lora import merge_lora
    from lowbit.torch_backend._layers._quantizing import quantize_model
    from lowbit.torch_backend._layers._use_recipe import RecipeForward, use_recipe
    from lowbit.torch_backend._overflow import *
    from lowbit.torch_backend._stable import *

__all__ = ["QuantizedLinear", "load_quantized", "merge_lora", "quantize_model"]
__all__ += ["RecipeForward", "use_recipe"]
__all__ += _shared.__all__
__all__ += _stable.__all__
__all__ += _overflow.__all__


def __getattr__(name: str) -> _Any:
    if name == "optim":
        return _importlib.import_module(f"{__name__}.optim")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
