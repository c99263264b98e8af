"""How torch computes in a narrow format, for `fits=` and `drift`.

float16 and bfloat16 are simply used. E4M3 has a dtype but hardly a kernel, and most formats have
neither. Their values are *carried* in a dtype that holds them all, float16 for E4M3, and each
result of that dtype is rounded. So ``x.dtype``, casts and promotion work as for the real thing.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Callable

import torch
from torch import Tensor

from lowbit.formats import BF16, FP16, Format
from lowbit.overflow._compare import FormatComparison
from lowbit.rounding import round_to
from lowbit.torch_backend._overflow._measure import format_of
from lowbit.torch_backend._overflow._schemas import Invocation, flat, mapped
from lowbit.torch_backend._state import is_plain

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

CONVERTIBLE = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def is_float(x: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor of a dtype that a conversion changes."""
    return isinstance(x, Tensor) and x.dtype in CONVERTIBLE


class Narrow:
    def __init__(self, fmt: Format) -> None:
        own = next((dtype for dtype in CONVERTIBLE if format_of(dtype) == fmt), None)
        self.fmt, self.carried = fmt, own is None
        self.dtype = own or _carrier(fmt)
        self.sources: dict[torch.dtype, None] = {}  # Those of what was converted, in order.

    def converted(self, x: Tensor) -> Tensor:
        """A new tensor, as ``.half()`` gives."""
        self.sources[x.dtype] = None
        return self.cast(x)

    def cast(self, x: Tensor) -> Tensor:
        rounds = self.carried and is_plain(x)
        return (self._rounded(x) if rounds else x).to(self.dtype, copy=True)

    def _rounded(self, x: Tensor) -> Tensor:
        fmt = self.fmt
        if fmt._is_narrow:
            rounded = round_to(x if x.itemsize > 2 else x.float(), fmt)
        else:
            exponent = (torch.frexp(x.double())[1] - 1).clamp(min=fmt._min_exponent)
            spacing = torch.exp2((exponent - fmt.mantissa_bits).double())
            rounded = (x / spacing).round() * spacing
            rounded = torch.where(rounded.abs() > fmt.max, rounded * math.inf, rounded)
        # Masks stay masks, though the format may have no inf.
        return torch.where(x < -0.99 * torch.finfo(x.dtype).max, x, rounded)

    def run(self, call: Invocation) -> object:
        """A random draw is that of the wide run, rounded: a narrow one takes other bits."""
        if call.traits.draws and not any(word in call.name for word in ("attention", "rnn")):
            return self.run_wider(call, next(iter(self.sources), torch.float32))
        returned = call.traits.run(*call.args, **call.kwargs)
        for x in call.results(returned) if self.carried else ():
            if isinstance(x, Tensor) and x.dtype is self.dtype and is_plain(x):
                x.copy_(self._rounded(x))
        return returned

    def run_wider(
        self,
        call: Invocation,
        wider: torch.dtype,
        dtypes: Mapping[int, torch.dtype] | None = None,
        rounds: bool = True,
    ) -> object:
        """Runs `call` on copies of its narrow tensors: in their `dtypes`, by id, or in `wider`."""
        copies: dict[int, Tensor] = {}
        used: set[torch.dtype] = set()

        def widen(value: object) -> object:
            if value is self.dtype:
                used.add(wider)
                return wider
            if not isinstance(value, Tensor) or not value.is_floating_point():
                return value
            dtype = (dtypes or {}).get(id(value), wider)
            if value.dtype is self.dtype:
                used.add(dtype)
            elif dtypes is None or id(value) not in dtypes:
                return value
            return copies.setdefault(id(value), value.to(dtype))

        args, kwargs = mapped(widen, (call.args, call.kwargs))
        returned = call.traits.run(*args, **kwargs)
        originals = {id(copies[id(x)]): x for x in call.written() if id(x) in copies}
        for x in originals.values():
            new = copies[id(x)]
            x = x if x.shape == new.shape else x.resize_(new.shape)
            x.copy_(self.cast(new) if x.dtype is self.dtype else new)

        def narrow(x: object) -> object:
            if id(x) in originals:
                return originals[id(x)]
            return self.cast(x) if rounds and isinstance(x, Tensor) and x.dtype in used else x

        return mapped(narrow, returned)


def _carrier(fmt: Format) -> torch.dtype:
    holds = FormatComparison(()).holds
    if holds(FP16, fmt):
        return torch.float16
    return torch.bfloat16 if holds(BF16, fmt) else torch.float64


def random_state(*values: object) -> Callable[[], None]:
    """Gives what brings back the present state of the generators among `values`, and of those that
    serve the CPU and the tensors among them."""
    devices = {x.device for x in flat(values) if isinstance(x, (Tensor, torch.Generator))}
    devices |= {x for x in flat(values) if isinstance(x, torch.device)}
    generators = [torch.default_generator, *(x for x in values if isinstance(x, torch.Generator))]
    states = [(each, each.get_state()) for each in generators]
    others = [(torch.get_device_module(x), x) for x in devices if x.type not in ("cpu", "meta")]
    other_states = [module.get_rng_state(device) for module, device in others]

    def restore() -> None:
        for generator, state in states:
            generator.set_state(state)
        for (module, device), state in zip(others, other_states):
            module.set_rng_state(state, device)

    return restore


@contextlib.contextmanager
def same_draws_after(call: Invocation) -> Iterator[None]:
    """Whatever the block draws for `call` is drawn again after it."""
    restore = random_state(*call.args, *call.kwargs.values())
    try:
        yield
    finally:
        restore()
