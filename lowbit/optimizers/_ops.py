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
        is_regular = stream is not None and (not stream.strides or stream.runs(weights.shape))
        return bool(is_regular) and weights.dtype.itemsize <= 4

    def core(self, host: Host, call: Call[Rule], out: Sequence[Array], is_new: bool) -> None:
        arrays, stream = list(map(host.contiguous, call.arrays)), call.stream
        assert stream is not None
        count = host.size(arrays[0])
        runs = stream.runs(arrays[0].shape) if stream.strides else None
        step = _native.core.adam_step if isinstance(call.plan, Adam) else _native.core.sgd_step
        step(
            call.plan, FLOAT_DTYPES.index(host.dtype_name(arrays[0])),
            FLOAT_DTYPES.index(host.dtype_name(arrays[1])), _TO_FLOAT16,
            list(map(host.address, arrays)), count, (*stream.origin, *(runs or (count, 0))),
            host.threads(),
        )  # fmt: skip
        del arrays[1]
        for target, written in zip(out, arrays):
            if written is not target:
                target[...] = written  # type: ignore[index]


STEP = _Step()
