"""The operators behind scaled quantization."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowbit import _native as _core
from lowbit._native import Host
from lowbit._op import Call, Cut, Launch, Loss, Op, Result, Split
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.quantization import _native, _plan, _portable
from lowbit.quantization._plan import Quantization
from lowbit.quantization._scheme import Scheme
from lowbit.rounding import _fields

_Call = Call[Quantization]


class _FromFloats(Op[Quantization]):
    """Its array is the floats. A shard or a piece has one more: the `peak` of the whole."""

    parse = staticmethod(Quantization.from_text)

    def reads_stream(self, plan: Quantization) -> bool:
        return plan.reads_stream()

    def loss(self, plan: Quantization) -> Loss:
        return Loss(self.name, plan.scheme.element, scaled=True)

    def check(self, backend: Backend, call: _Call) -> None:
        plan, (x, *peak) = call.plan, call.arrays
        if backend.dtype_name(x) != plan.dtype:
            raise TypeError(
                f"x must be {plan.dtype} for the plan {plan.to_text()!r}, got {x.dtype}"
            )
        _plan.check_rank(plan.scheme, "x", x.ndim - call.examples)
        given = [(each.shape, backend.dtype_name(each)) for each in peak]
        if given not in ([], [(x.shape[: call.examples], "int32")]):
            raise ValueError(f"a shard's peak must be one int32 for each example, got {given}")

    def peak(self, backend: Backend, call: _Call) -> Array | None:
        if len(call.arrays) > 1 or not call.plan.scheme._needs_peak:
            return None
        return _portable.peak(backend, call.plan, call.arrays[0], call.examples)


class _Quantize(_FromFloats):
    """Gives the codes, the stored scales and, if the scheme has one, the global scale."""

    name = "quantize"

    def results(self, backend: Backend, call: _Call) -> list[Result]:
        return _plan.part_types(call.plan.scheme, call.arrays[0].shape, call.examples)

    def portable(self, backend: Backend, call: _Call) -> list[Array]:
        return _portable.quantize(backend, call.plan, call.stream, call.examples, *call.arrays)

    def kept(self, backend: Backend, call: _Call, results: Sequence[Array]) -> Array:
        plan = call.plan._replace(rounding="nearest")
        back = Call(plan, results, examples=call.examples, shape=call.arrays[0].shape)
        values: Array = backend._run(DEQUANTIZE, back)[0]
        return values

    def fits_core(self, call: _Call) -> bool:
        return 0 not in call.arrays[0].shape and _runs(call) is not None

    def core(self, host: Host, call: _Call, out: Sequence[Array], is_new: bool) -> None:
        plan, (x, *peak) = call.plan, call.arrays
        pairs = None if call.stream is None else call.stream.pairs()
        run, distance = _runs(call) or (0, 0)
        transposed = None
        if not (host.is_contiguous(x) or distance):
            transposed = _native.transposed_grid(host, plan, x, call.examples)
        x, peak = x if transposed else host.contiguous(x), list(map(host.contiguous, peak))
        _native.compiled(plan).quantize(
            transposed or _native.grid(plan.scheme, x.shape, call.examples), host.address(x),
            bool(transposed), _core.address_of(pairs), run, distance,
            host.address(peak[0]) if peak else 0, list(map(host.address, out)), host.threads(),
        )  # fmt: skip

    def custom_call(self, backend: Backend, call: _Call, launch: Launch) -> list[Array]:
        (x, *peak), results = call.arrays, self.results(backend, call)
        if call.stream is None:
            keys = backend.xp.zeros((*x.shape[: call.examples], 2), np.uint32)
        else:
            keys = call.stream.origin[..., :2]
        always_three = [*results, ((), "float32")][:3]
        attributes = _native.attributes(call.plan, x.shape, call.examples)
        peak = peak or [backend.xp.zeros(0, np.int32)]
        return launch(always_three, x, keys, *peak, in_place=None, **attributes)[: len(results)]

    def splits(self, call: _Call) -> list[Split]:
        return [[*each, None] for each in _between_blocks(call)]


class _Dequantize(Op[Quantization]):
    """From the arrays that quantizing gives, to floats of the call's shape."""

    name = "dequantize"
    parse = staticmethod(Quantization.from_text)
    gradient_error = (
        "dequantize has no gradient, but one is wanted for the scales: detach them, or train "
        "through fake_quantize"
    )

    def check(self, backend: Backend, call: _Call) -> None:
        _plan.check_parts(backend, call.plan.scheme, call.arrays, call.shape)

    def results(self, backend: Backend, call: _Call) -> list[Result]:
        return [(call.shape, call.plan.dtype)]

    def portable(self, backend: Backend, call: _Call) -> list[Array]:
        return [_portable.dequantize(backend, call.plan, call.arrays, call.shape)]

    def fits_core(self, call: _Call) -> bool:
        return 0 not in call.shape

    def core(self, host: Host, call: _Call, out: Sequence[Array], is_new: bool) -> None:
        scheme, parts = call.plan.scheme, list(map(host.contiguous, call.arrays))
        grid = _native.grid(scheme, call.shape, _plan.examples_in(scheme, parts))
        addresses = list(map(host.address, parts))
        _native.compiled(call.plan).dequantize(
            grid, addresses, host.address(out[0]), host.threads()
        )

    def custom_call(self, backend: Backend, call: _Call, launch: Launch) -> list[Array]:
        examples = _plan.examples_in(call.plan.scheme, call.arrays)
        parts = _native.three_operands(call.arrays)
        attributes = _native.attributes(call.plan, call.shape, examples)
        return launch(self.results(backend, call), *parts, in_place=None, **attributes)

    def splits(self, call: _Call) -> list[Split]:
        every = [cuts(call.plan.scheme, axis) for axis in range(-len(call.shape), 0)]
        return [[*[*parts, None][: len(call.arrays)], values] for values, *parts in every]


class _FakeQuantize(_FromFloats):
    name = "fake_quantize"
    differentiable = True

    def results(self, backend: Backend, call: _Call) -> list[Result]:
        return [(call.arrays[0].shape, call.plan.dtype)]

    def portable(self, backend: Backend, call: _Call) -> list[Array]:
        return [QUANTIZE.kept(backend, call, backend._run(QUANTIZE, call))]

    def splits(self, call: _Call) -> list[Split]:
        return [[values, values] for values, _, _ in _between_blocks(call)]


def _runs(call: _Call) -> tuple[int, int] | None:
    """How the rows lie in the random stream, if the core can follow that."""
    shape = call.arrays[0].shape[call.examples :]
    if call.stream is None or not call.stream.strides:
        return 0, 0
    runs = call.stream.runs(shape)
    return runs if runs is not None and runs[0] % shape[-1] == 0 else None


def cuts(scheme: Scheme, axis: int) -> tuple[Cut, Cut, Cut | None]:
    """Those of the values, the codes and the scales, between whole blocks and bytes.

    The scales have none where one of them serves the whole axis.
    """
    side = None if scheme.block is None else 1 if axis < -2 else scheme.block[axis]
    bits = scheme.element.bits
    codes, size = _fields.grain(bits) if axis == -1 and bits < 8 else (1, 1)
    values = math.lcm(side or 1, codes)
    of_scales = None if side is None else (axis, values // side)
    return (axis, values), (axis, values // codes * size), of_scales


def _between_blocks(call: _Call) -> list[tuple[Cut, Cut, Cut | None]]:
    """The cuts that leave every block whole. A single scale comes from the `peak`."""
    if call.plan.needs_whole:
        return []
    every = [cuts(call.plan.scheme, axis) for axis in range(-call.arrays[0].ndim, 0)]
    return [each for each in every if call.plan.scheme.block is None or each[2] is not None]


QUANTIZE, DEQUANTIZE, FAKE_QUANTIZE = _Quantize(), _Dequantize(), _FakeQuantize()
