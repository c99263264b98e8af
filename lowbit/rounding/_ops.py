"""The operators behind every rounding and packing function."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from lowbit import _native
from lowbit._conversion import Conversion, Regrouping
from lowbit._native import Host
from lowbit._op import Call, Launch, Loss, Op, Result, Split
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.rounding import _fields, _generator, _recode


class _Convert(Op[Conversion]):
    """Encodes, decodes or rounds each element, or gives its random bits."""

    name = "convert"
    parse = staticmethod(Conversion.from_text)
    elementwise = differentiable = True

    def reads_stream(self, plan: Conversion) -> bool:
        return plan.reads_stream()

    def has_gradient(self, plan: Conversion) -> bool:
        return plan.has_gradient()

    def loss(self, plan: Conversion) -> Loss | None:
        if plan.operation not in ("encode", "round_to"):
            return None
        casts = plan.operation == "encode" and plan.has_gradient()
        return Loss("cast" if casts else plan.operation, plan.fmt)

    def kept(self, backend: Backend, call: Call[Conversion], results: Sequence[Array]) -> Array:
        if call.plan.has_gradient():
            return results[0]
        back = Conversion("decode", call.plan.fmt, call.plan.result, "float32")
        values: Array = backend._run(self, Call(back, results))[0]
        return values

    def check(self, backend: Backend, call: Call[Conversion]) -> None:
        plan, (x,) = call.plan, call.arrays
        if backend.dtype(plan.result) is None:
            raise ValueError(f"{plan.to_text()!r} gives {plan.result}, which {backend.name} lacks")
        if plan.operation != "random_bits" and backend.dtype_name(x) != plan.source:
            raise TypeError(
                f"x must be {backend.dtype(plan.source)} for the conversion {plan.to_text()!r}, "
                f"got {x.dtype}"
            )

    def results(self, backend: Backend, call: Call[Conversion]) -> list[Result]:
        return [(call.arrays[0].shape, call.plan.result)]

    def portable(self, backend: Backend, call: Call[Conversion]) -> list[Array]:
        xp, plan, (x,), stream = backend.xp, call.plan, call.arrays, call.stream
        shape = tuple(x.shape)
        if 0 in shape:
            return [xp.empty(shape, dtype=backend.dtype(plan.result), device=backend.device(x))]
        rows = x[..., None] if x.ndim == call.examples else x  # NumPy's scalars warn as they wrap.
        random = None if stream is None else _generator.random_bits(backend, rows, stream)
        result = xp.reshape(_recode.apply(backend, plan, rows, random), shape)
        if plan.operation == "random_bits" and stream is not None and stream.shards > 1:
            result = backend._sharded_like(result, x)
        return [result]

    def fits_core(self, call: Call[Conversion]) -> bool:
        return True

    def core(self, host: Host, call: Call[Conversion], out: Sequence[Array], is_new: bool) -> None:
        x, result, stream = call.arrays[0], out[0], call.stream
        kernel, source, target = _native.compiled(call.plan), host.address(x), host.address(result)
        origin = (0, 0) if stream is None else None if stream.strides else stream.origin
        contiguous = host.is_contiguous(x) and (is_new or host.is_contiguous(result))
        if contiguous and type(origin) is tuple:
            key, offset = origin
            kernel.run_contiguous(host.size(x), source, target, is_new, key, offset, host.threads())
            return
        pairs = None if stream is None else stream.pairs()
        kernel.run(
            x.shape, source, host.strides(x), target, host.strides(result), host.strides_in_bytes,
            is_new, _native.address_of(pairs), () if stream is None else x.shape[: call.examples],
            () if stream is None else stream.strides, host.threads(),
        )  # fmt: skip

    def custom_call(self, backend: Backend, call: Call[Conversion], launch: Launch) -> list[Array]:
        origin = np.zeros(4, np.uint32) if call.stream is None else call.stream.origin
        fields = np.array(_native.fields(call.plan), np.int32)
        return launch(self.results(backend, call), call.arrays[0], origin, conversion=fields)


class _Regroup(Op[Regrouping]):
    """Packs or unpacks the last axis."""

    name = "regroup"
    parse = staticmethod(Regrouping.from_text)
    fuses = True

    def check(self, backend: Backend, call: Call[Regrouping]) -> None:
        (x,), shape = call.arrays, call.shape
        rows = (x.shape, shape) if call.plan.packing else (shape, x.shape)
        if (
            backend.dtype_name(x) != "uint8"
            or not 0 < x.ndim == len(shape)
            or (*rows[0][:-1], _fields.bytes_for(rows[0][-1], call.plan.bits)) != tuple(rows[1])
        ):
            raise ValueError(f"{call.plan} can't make {shape} of {x.dtype} {tuple(x.shape)}")

    def results(self, backend: Backend, call: Call[Regrouping]) -> list[Result]:
        return [(call.shape, "uint8")]

    def portable(self, backend: Backend, call: Call[Regrouping]) -> list[Array]:
        widths = (call.plan.bits, 8) if call.plan.packing else (8, call.plan.bits)
        return [_fields.regroup(backend, call.arrays[0], *widths, call.shape[-1])]

    def fits_core(self, call: Call[Regrouping]) -> bool:
        return call.plan.bits < 8

    def core(self, host: Host, call: Call[Regrouping], out: Sequence[Array], is_new: bool) -> None:
        x, (packing, bits) = host.contiguous(call.arrays[0]), call.plan
        rows, count = math.prod(x.shape[:-1]), (x.shape if packing else call.shape)[-1]
        addresses = host.address(x), host.address(out[0])
        _native.core.repack(packing, bits, rows, count, *addresses, host.threads())

    def splits(self, call: Call[Regrouping]) -> list[Split]:
        last = [(-1, length) for length in _fields.grain(call.plan.bits)]
        rows: list[Split] = [[(axis, 1)] * 2 for axis in range(-len(call.shape), -1)]
        return [*rows, last if call.plan.packing else last[::-1]]


CONVERT, REGROUP = _Convert(), _Regroup()
