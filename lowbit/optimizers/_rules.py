"""One step of AdamW or SGD as plain numbers, and as the array operations that the core fuses.

The fields are those of the structs in core_cpp/kernels/optimizers/kernels.h.
"""

from __future__ import annotations

from types import ModuleType
from typing import NamedTuple, Union

from lowbit._typing import Array


class Adam(NamedTuple):
    gradient_factor: float  # Undoes a loss scale, and is negative to maximize.
    beta1: float
    rest1: float
    beta2: float
    rest2: float
    root_correction: float
    eps: float
    step_size: float
    kept: float  # What weight decay leaves of a weight.

    def apply(
        self, xp: ModuleType, weights: Array, gradients: Array, *moments: Array
    ) -> list[Array]:
        """The new weights and moments. A third moment is AMSGrad's largest second one."""
        gradients = gradients * self.gradient_factor
        first = moments[0] * self.beta1 + gradients * self.rest1
        second = moments[1] * self.beta2 + gradients * self.rest2 * gradients
        seconds = [second, *(xp.maximum(second, largest) for largest in moments[2:])]
        root = xp.sqrt(seconds[-1]) * self.root_correction + self.eps
        return [weights * self.kept - first * self.step_size / root, first, *seconds]


class Sgd(NamedTuple):
    gradient_factor: float
    weight_decay: float
    momentum: float
    rest: float  # What dampening leaves of a gradient.
    look_ahead: float  # The momentum for Nesterov's method, or else zero.
    step_size: float

    def apply(
        self, xp: ModuleType, weights: Array, gradients: Array, *moments: Array
    ) -> list[Array]:
        """The new weights and, if there is one, the new momentum."""
        gradients = gradients * self.gradient_factor
        if self.weight_decay:
            gradients = gradients + weights * self.weight_decay
        if not moments:
            return [weights - gradients * self.step_size]
        velocity = moments[0] * self.momentum + gradients * self.rest
        direction = gradients + velocity * self.look_ahead if self.look_ahead else velocity
        return [weights - direction * self.step_size, velocity]


Rule = Union[Adam, Sgd]


class OptaxAdam(NamedTuple):
    """Its numbers are arrays, as a compiled program computes them."""

    beta1: Array
    rest1: Array
    beta2: Array
    rest2: Array
    of_first: Array  # These three correct the moments' bias.
    of_gradient: Array  # Zero but for Nesterov's method.
    of_second: Array
    eps_root: Array
    eps: Array
    weight_decay: Array
    step_size: Array  # The learning rate, negated.

    def apply(
        self, xp: ModuleType, weights: Array, gradients: Array, *moments: Array
    ) -> list[Array]:
        """What to add to the weights, and the new moments."""

        def times(a: Array, b: Array) -> Array:
            # XLA would fuse a bare product with a sum, and so differ from the core.
            return xp.where(xp.isnan(a * b), xp.nan, a * b)

        first = times(moments[0], self.beta1) + times(gradients, self.rest1)
        second = times(moments[1], self.beta2) + times(gradients * gradients, self.rest2)
        root = xp.sqrt(times(second, self.of_second) + self.eps_root) + self.eps
        direction = (times(first, self.of_first) + times(gradients, self.of_gradient)) / root
        return [times(direction + times(weights, self.weight_decay), self.step_size), first, second]
