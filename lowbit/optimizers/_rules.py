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
