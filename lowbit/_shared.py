"""The names that `lowbit` and each of its backends all export."""

from lowbit import formats, layers, overflow, quantization, rounding, stable
from lowbit._config import show_config
from lowbit._dispatch import backend_of, register_backend
from lowbit.backend import Backend
from lowbit.formats import *  # noqa: F403
from lowbit.layers import *  # noqa: F403
from lowbit.overflow import *  # noqa: F403
from lowbit.quantization import *  # noqa: F403
from lowbit.rounding import *  # noqa: F403
from lowbit.stable import *  # noqa: F403

__all__ = ["Backend", "backend_of", "register_backend", "show_config"]
__all__ += formats.__all__
__all__ += rounding.__all__
__all__ += stable.__all__
__all__ += overflow.__all__
__all__ += quantization.__all__
__all__ += layers.__all__
