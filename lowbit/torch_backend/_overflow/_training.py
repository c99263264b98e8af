"""Counts an optimizer's iterations, and tells a loss scaler's probing from harm.

A scaler starts at 65536, and halves that whenever a gradient overflows, skipping the step. So such
an overflow is entered with the excuse "probing". When the iteration ends, the excuse stands if the
scaler noticed and the weights are sound. An overflow that it could not see, or that would be there
with no scale at all, is harmful. So is any NaN that no overflow explains.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping
from types import FrameType

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowbit.optimizers._blocks import NAN_SCALE
from lowbit.overflow._watching.families import Operation
from lowbit.overflow._watching.ledger import Ledger, Origin, Site
from lowbit.overflow._watching.origins import Finding
from lowbit.torch_backend._overflow import _places
from lowbit.torch_backend._overflow._measure import FLOATS, holds_floats, measure
from lowbit.torch_backend._overflow._schemas import Invocation
from lowbit.torch_backend._overflow._taints import Taints
from lowbit.torch_backend._state import is_dtensor

CHECK, UPDATE = "amp_foreach_non_finite_check_and_unscale", "amp_update_scale"


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (x for group in optimizer.param_groups for x in group["params"])


def is_lowbits(optimizer: Optimizer) -> bool:
    """Those write from C++, where no operator shows. Importing them to ask would take seconds."""
    return any(kind.__module__.startswith("lowbit.") for kind in type(optimizer).__mro__)


def local(x: Tensor) -> Tensor:
    return x.to_local() if is_dtensor(x) else x


def floats_in(state: Mapping[str, object]) -> Iterator[Tensor]:
    """Those of one of lowbit's optimizers. A block of an 8-bit moment overflows by its scale."""
    for name, x in state.items():
        if holds_floats(x):
            yield local(x)
        elif isinstance(x, Tensor) and x.dtype is torch.uint8 and name.endswith("_scales"):
            yield torch.where(local(x) == NAN_SCALE, math.inf, 0.0)


class Training:
    def __init__(self, ledger: Ledger, taints: Taints) -> None:
        self._ledger, self._taints = ledger, taints
        self._optimizer: Optimizer | None = None
        self._scaler: torch.amp.GradScaler | None = None
        self.step_frame: FrameType | None = None  # That of the latest step that has not returned.
        self._probes: set[Origin] = set()
        # In this iteration:
        self._counted = self._checked = self._found_inf = False
        self.backward_ran = False  # And no optimizer has stepped since.

    def follow(self, optimizer: Optimizer | None, scaler: torch.amp.GradScaler | None) -> None:
        self._optimizer, self._scaler = optimizer, scaler
        self._ledger.step = None if optimizer is None else 0

    @property
    def is_probing(self) -> bool:
        return bool(self._probes)

    def is_in_step(self) -> bool:
        frame: FrameType | None = self.step_frame and sys._getframe(1)
        while frame is not None and frame is not self.step_frame:
            frame = frame.f_back
        return frame is not None

    def is_stepping(self, site: Site) -> bool:
        return not site.module and site.phase == "forward" and self.is_in_step()

    def probes(self, call: Invocation, op: Operation, finding: Finding) -> bool:
        """Whether a smaller loss scale would avoid this."""
        if self._scaler is None or not self._scaler.is_enabled() or finding.kind != "overflow":
            return False
        if call.node is None and not _places.is_called_by("torch.amp"):
            return False
        scale = self._scaler.get_scale()
        return scale >= 1 and (finding.magnitude or 0) <= scale * op.fmt.max

    def note(self, origin: Origin) -> None:
        if origin.excuse == "probing":
            self._probes.add(origin)

    def after_scaler(self, call: Invocation) -> None:
        """`call` is one of `CHECK` and `UPDATE`."""
        if call.name == UPDATE:
            self._end_iteration()
        else:
            self._checked = True
            self._found_inf |= bool(call.args[1].item())

    def before_model(self) -> None:
        """Notices the iterations that ended without a step, and with no word of it."""
        if self.is_in_step():  # A closure may call the model many times.
            return
        if self._checked and self._found_inf:
            self._end_iteration()
        elif self.backward_ran and self._optimizer and not self._has_gradients():
            self._count()

    def _has_gradients(self) -> bool:
        weights = () if self._optimizer is None else parameters_of(self._optimizer)
        return any(x.grad is not None for x in weights)

    def after_step(self, optimizer: Optimizer) -> None:
        began, self.step_frame, self.backward_ran = self.step_frame, None, False
        if self._probes:
            weights = [x for x in parameters_of(optimizer) if x.dtype in FLOATS]
            weights = list(map(local, weights))
            if any(measure(x).bad for x in weights if self._taints.of(x) or is_lowbits(optimizer)):
                self._withdraw_excuses()
        followed = self._optimizer
        # One optimizer may wrap another, and a subclass's step may call that of its base.
        if began and followed is not None and optimizer.param_groups is followed.param_groups:
            self._count()
            self._counted = True

    def _count(self) -> None:
        self.backward_ran = False
        if self._ledger.step is not None:
            self._ledger.step += 1

    def _end_iteration(self) -> None:
        if not self._found_inf:
            # In a prediction the scaler sees only the wide run, which need not overflow.
            if self._ledger.fits is None or any(each.hidden_by for each in self._probes):
                self._withdraw_excuses()
        elif not self._counted and (self.backward_ran or self._has_gradients()):
            self._count()
        for origin in self._probes:
            origin.suspect = False
            if origin.excuse is not None:  # Clipping may have hidden it, after the scaler saw it.
                origin.hidden_by = ""
        if self._probes:
            self._taints.forget_probes()
        self._probes.clear()
        self._counted = self._checked = self._found_inf = False

    def _withdraw_excuses(self) -> None:
        suspects = [origin for origin in self._probes if origin.suspect]
        for origin in suspects:
            origin.excuse, origin.suspect = None, False
        for origin in sorted(suspects, key=lambda each: each.when):
            origin.blame()
