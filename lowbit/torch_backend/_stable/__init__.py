"""STensor in torch."""

from lowbit.torch_backend._stable._tensor import STensor

__all__ = ["STensor"]
