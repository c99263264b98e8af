"""The overflow utilities in torch."""

from lowbit.torch_backend._overflow._api import watching
from lowbit.torch_backend._overflow._precision import keep_in_fp32
from lowbit.torch_backend._overflow._repair import repair

__all__ = ["keep_in_fp32", "repair", "watching"]
