"""The overflow utilities in torch."""

from lowbit.torch_backend._overflow._ops import (  # noqa: F401
    staged,
    survey,
    warn_when_run,
    words_if_known,
)
from lowbit.torch_backend._overflow._precision import keep_in_fp32
from lowbit.torch_backend._overflow._repair import repair
from lowbit.torch_backend._overflow._session import claims, watcher, watching  # noqa: F401

__all__ = ["keep_in_fp32", "repair", "watching"]
