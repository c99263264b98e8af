"""The operators behind one parameter's step."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Callable, NamedTuple, Optional

import numpy as np

from lowbit import _native
from lowbit._conversion import FLOAT_DTYPES, Conversion
from lowbit._native import Host
from lowbit._op import Call, Launch, Op, Result
from lowbit._stream import Stream
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import FP16
from lowbit.optimizers import _blocks, _rounding
from lowbit.optimizers._rules import Adam, OptaxAdam, Rule
from lowbit.rounding._ops import CONVERT

_TO_FLOAT16 = Conversion("encode", FP16, "float32", "uint16", "stochastic")
_COMPILED_TO_FLOAT16 = _native.compiled(_TO_FLOAT16)
_RANDOM_BITS = Conversion("random_bits", FP16, "any", "int32", "stochastic")
_TASK = struct.Struct("13Q")


class Step(NamedTuple):
    rule: Rule
    row_axes: int | None = None
    """None if the state is moments. Else it is their codes and scales, as `_blocks` has them."""


class _Step(Op[Step]):
    """From the weights, their gradients and the state to the new weights and state.

    The gradients have the weights' dtype, or are float32. `out` is the weights and state.
    """

    name = "step"
    elementwise = True
    seen_by = "none"

    def reads_stream(self, plan: Step) -> bool:
        return True

    def results(self, backend: Backend, call: Call[Step]) -> list[Result]:
        weights, _, *state = call.arrays
        return [(x.shape, backend.dtype_name(x)) for x in (weights, *state)]

    def portable(self, backend: Backend, call: Call[Step]) -> list[Array]:
        def draw() -> Array:
            return _random_bits(backend, call.arrays[0], call.stream)

        return stepped(backend, call.plan, call.arrays, draw)

    def fits_core(self, call: Call[Step]) -> bool:
        weights, stream = call.arrays[0], call.stream
        if stream is None or weights.dtype.itemsize > 4:
            return False
        return not stream.strides or stream.runs(weights.shape) is not None

    def core(self, host: Host, call: Call[Step], out: Sequence[Array], is_new: bool) -> None:
        assert call.stream is not None
        arrays = list(map(host.contiguous, call.arrays))
        tasks = [task(host, arrays, call.plan.row_axes, call.stream)]
        run_tasks(host, call.plan.rule, call.stream.origin[0], tasks, [host.address(arrays[1])])
        for target, written in zip(out, [arrays[0], *arrays[2:]]):
            if written is not target:
                target[...] = written


class _StepInBlocks(_Step):
    """The same for a state of 8 bits, where an element's code depends on its neighbours."""

    name = "step_in_blocks"
    elementwise = False


def stepped(
    backend: Backend, plan: Step, arrays: Sequence[Array], draw: Callable[[], Array]
) -> list[Array]:
    """The results of a step. `draw` gives each element's R, and is called only if they round."""
    (rule, axes), (weights, _, *state) = plan, arrays
    wide, *moments = rule.apply(backend.xp, *widened(backend, arrays, axes))
    dtype = backend.dtype_name(weights)
    if axes is None and dtype not in _rounding.NARROW_DTYPES:
        return [wide, *moments]
    random = draw()
    written = _rounding.rounded(backend, wide, dtype, random, 0)
    return [written, *_stored(backend, moments, state, axes, random)]


def task(host: Host, arrays: Sequence[Array], row_axes: int | None, stream: Stream) -> bytes:
    """What the core must know of a step's contiguous arrays, but for where the gradients lie.

    It is StepTask in core_cpp/bindings/python/optimizers.cpp, and holds while the arrays stay put.
    """
    weights, gradients, *state = arrays
    addresses, count = list(map(host.address, state)), host.size(weights)
    if row_axes is not None:
        addresses.insert(2, 0)  # There is no third moment before the scales.
    return _TASK.pack(
        *(FLOAT_DTYPES.index(host.dtype_name(x)) for x in (weights, gradients)),
        count,
        0 if row_axes is None else _blocks.row_length(weights.shape, row_axes),
        stream.origin[1],
        *((stream.strides and stream.runs(weights.shape)) or (count, 0)),
        host.address(weights),
        *addresses,
        *[0] * (5 - len(addresses)),
    )


def run_tasks(host: Host, rule: Rule, key: int, tasks: list[bytes], gradients: list[int]) -> None:
    """Steps any number of parameters in one call of the core. `gradients` are addresses."""
    steps = _native.core.adam_steps if type(rule) is Adam else _native.core.sgd_steps
    steps(rule, key, _COMPILED_TO_FLOAT16, b"".join(tasks), gradients, host.threads())


class _Update(Op[Optional[int]]):
    """optax's AdamW. The plan is `Step.row_axes`.

    The arrays are the weights, their gradients, the state and the numbers of an `OptaxAdam`. The
    results are the updates, in the gradients' dtype, and the new state. The updates of 16-bit
    weights lead to stochastically rounded ones.
    """

    name = "update"

    def reads_stream(self, plan: int | None) -> bool:
        return True

    def results(self, backend: Backend, call: Call[int | None]) -> list[Result]:
        return [(x.shape, backend.dtype_name(x)) for x in call.arrays[1:-1]]

    def portable(self, backend: Backend, call: Call[int | None]) -> list[Array]:
        xp, (weights, gradients, *state, numbers) = backend.xp, call.arrays
        each = (*numbers.shape[:-1], *[1] * (weights.ndim - call.examples))
        rule = OptaxAdam(*(xp.reshape(numbers[..., i], each) for i in range(numbers.shape[-1])))
        step, *moments = rule.apply(xp, *widened(backend, call.arrays[:-1], call.plan))
        random = _random_bits(backend, weights, call.stream, call.examples)
        step = xp.astype(_rounding.update(backend, weights, step, random), gradients.dtype)
        return [step, *_stored(backend, moments, state, call.plan, random)]

    def custom_call(self, backend: Backend, call: Call[int | None], launch: Launch) -> list[Array]:
        assert call.stream is not None
        weights, gradients, *state, numbers = call.arrays
        if call.examples or weights.dtype.itemsize > 4:
            return self.portable(backend, call)
        return launch(
            self.results(backend, call), numbers, call.stream.origin, weights, gradients, *state,
            in_place={4 + i: 1 + i for i in range(len(state))},
            dtype=np.int32(FLOAT_DTYPES.index(backend.dtype_name(weights))),
            gradient_dtype=np.int32(FLOAT_DTYPES.index(backend.dtype_name(gradients))),
            row=np.int64(0 if call.plan is None else _blocks.row_length(weights.shape, call.plan)),
            to_float16=np.array(_native.fields(_TO_FLOAT16), np.int32),
        )  # fmt: skip


def widened(backend: Backend, arrays: Sequence[Array], row_axes: int | None) -> list[Array]:
    """The weights, gradients and moments in float32, or in the weights' dtype if that is wider."""
    xp, (weights, gradients, *state) = backend.xp, arrays
    moments = state if row_axes is None else _blocks.decoded(backend, state, row_axes)
    dtype = xp.float32 if weights.dtype.itemsize < 4 else weights.dtype
    return [xp.astype(x, dtype, copy=False) for x in (weights, gradients, *moments)]


def _random_bits(backend: Backend, x: Array, stream: Stream | None, examples: int = 0) -> Array:
    call = Call(_RANDOM_BITS, [x], stream, examples)
    # Where arrays can't be written, this is already inside an operator that a compiler lowers.
    return (backend._run(CONVERT, call) if backend.mutable else CONVERT.portable(backend, call))[0]


def _stored(
    backend: Backend,
    moments: Sequence[Array],
    before: Sequence[Array],
    row_axes: int | None,
    random: Array,
) -> list[Array]:
    if row_axes is not None:
        return _blocks.encoded(backend, moments, row_axes, random)
    return [
        _rounding.rounded(backend, moment, backend.dtype_name(old), random, write)
        for write, (moment, old) in enumerate(zip(moments, before), 1)
    ]


STEP, STEP_IN_BLOCKS, UPDATE = _Step(), _StepInBlocks(), _Update()
