"""The operator behind one parameter's step."""

from __future__ import annotations

from collections.abc import Sequence

from lowbit import _native
from lowbit._conversion import FLOAT_DTYPES, Conversion
from lowbit._native import Host
from lowbit._op import Call, Op, Result
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.formats import FP16
from lowbit.optimizers import _rounding
from lowbit.optimizers._rules import Adam, Rule
from lowbit.rounding._ops import CONVERT

_FLOAT32 = FLOAT_DTYPES.index("float32")
_TO_FLOAT16 = _native.compiled(Conversion("encode", FP16, "float32", "uint16", "stochastic"))
_RANDOM_BITS = Conversion("random_bits", FP16, "any", "int32", "stochastic")


class _Step(Op[Rule]):
    """From the weights, their gradients and the moments to the new weights and moments.

    The gradients have the weights' dtype, or are float32. `out` is the weights and moments.
    """

    name = "step"
    elementwise = True
    seen_by = "none"

    def reads_stream(self, plan: Rule) -> bool:
        return True

    def results(self, backend: Backend, call: Call[Rule]) -> list[Result]:
        weights, _, *moments = call.arrays
        return [(x.shape, backend.dtype_name(x)) for x in (weights, *moments)]

    def portable(self, backend: Backend, call: Call[Rule]) -> list[Array]:
        xp, weights = backend.xp, call.arrays[0]
        if backend.dtype_name(weights) not in _rounding.NARROW_DTYPES:
            return call.plan.apply(
                xp, *(xp.astype(x, weights.dtype, copy=False) for x in call.arrays)
            )
        wide = call.plan.apply(xp, *(xp.astype(x, xp.float32, copy=False) for x in call.arrays))
        (random,) = backend._run(CONVERT, Call(_RANDOM_BITS, [weights], call.stream))
        return [
            _rounding.rounded(backend, x, dtype, random, min(write, 2))
            for write, (x, (_, dtype)) in enumerate(zip(wide, self.results(backend, call)))
        ]

    def fits_core(self, call: Call[Rule]) -> bool:
        weights, stream = call.arrays[0], call.stream
        if stream is None or weights.dtype.itemsize > 4:
            return False
        return not stream.strides or stream.runs(weights.shape) is not None

    def core(self, host: Host, call: Call[Rule], out: Sequence[Array], is_new: bool) -> None:
        stream, weights, gradients = call.stream, call.arrays[0], call.arrays[1]
        assert stream is not None
        arrays, count = call.arrays, host.size(weights)
        if not all(map(host.is_contiguous, arrays)):
            arrays = list(map(host.contiguous, arrays))
        dtype = FLOAT_DTYPES.index(host.dtype_name(weights))
        runs = stream.runs(weights.shape) if stream.strides else (count, 0)
        step = _native.core.adam_step if type(call.plan) is Adam else _native.core.sgd_step
        step(
            call.plan, dtype, dtype if gradients.dtype == weights.dtype else _FLOAT32, _TO_FLOAT16,
            list(map(host.address, arrays)), count, stream.origin + runs, host.threads(),
        )  # fmt: skip
        if arrays is not call.arrays:
            for target, written in zip(out, [arrays[0], *arrays[2:]]):
                target[...] = written


STEP = _Step()
