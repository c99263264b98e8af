"""The linear layer: on packed weights, or trained in few bits."""

from lowbit.layers._api import linear

__all__ = ["linear"]
