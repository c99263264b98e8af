"""The linear layer: on packed weights, or trained in few bits."""

from lowbit.layers._api import linear
from lowbit.layers._recipes import Quantizer, Recipe, as_recipe

__all__ = ["Quantizer", "Recipe", "as_recipe", "linear"]
