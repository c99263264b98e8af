"""The operator behind `linear` on a packed weight."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from lowbit._conversion import FLOAT_DTYPES
from lowbit._native import Host
from lowbit._op import Call, Launch, Op, Result, Split
from lowbit._typing import Array
from lowbit.backend import Backend
from lowbit.layers import _native, _panels
from lowbit.layers._plan import Product, check_operands, operands, weight_shape
from lowbit.quantization._native import attributes, three_operands
from lowbit.quantization._ops import DEQUANTIZE, cuts
from lowbit.quantization._plan import Quantization

_Call = Call[Product]


class _Linear(Op[Product]):
    """A few tokens go to the core's kernel, and many to the framework's own matrix product."""

    name = "linear"
    parse = staticmethod(Product.from_text)
    differentiable = maps_first = True
    gradient_error = (
        "linear has no gradient for a packed weight, but one is wanted for its scales: detach "
        "them, or train a plain weight with a recipe"
    )

    def check(self, backend: Backend, call: _Call) -> None:
        x, shape = call.arrays[0], call.shape
        if backend.dtype_name(x) != call.plan.dtype:
            raise TypeError(f"x must be {call.plan.dtype} for its plan, got {x.dtype}")
        if not shape or (*x.shape[:-1], shape[-1]) != shape or x.ndim != len(shape):
            raise ValueError(f"x of shape {tuple(x.shape)} can't give a result of shape {shape}")
        check_operands(backend, call.plan, call.arrays, weight_shape(call), call.examples)

    def results(self, backend: Backend, call: _Call) -> list[Result]:
        return [(call.shape, call.plan.dtype)]

    def portable(self, backend: Backend, call: _Call) -> list[Array]:
        # Where a compiler splits arrays among devices, it is a weight's rows that it splits.
        return [self._by_panels(backend, call, call.plan.transposed or not backend.mutable)]

    def fits_core(self, call: _Call) -> bool:
        x, _, bias = operands(call.plan, call.arrays)
        return (
            call.examples == 0
            and 0 not in (*x.shape, *call.shape)
            and max(x.dtype.itemsize, 0 if bias is None else bias.dtype.itemsize) <= 4
            and math.prod(x.shape[:-1])
            <= _native.most_tokens(call.plan.dtype, call.plan.transposed)
        )

    def core(self, host: Host, call: _Call, out: Sequence[Array], is_new: bool) -> None:
        x, parts, bias = operands(call.plan, list(map(host.contiguous, call.arrays)))
        weight = _native.PreparedWeight(host, call.plan.scheme, parts, weight_shape(call))
        weight.multiply(x, bias, call.plan.transposed, out[0])

    def custom_call(self, backend: Backend, call: _Call, launch: Launch) -> list[Array]:
        if not self.fits_core(call):
            return [self._by_panels(backend, call, call.plan.transposed)]
        plan, (x, parts, bias) = call.plan, operands(call.plan, call.arrays)
        bias = backend.xp.zeros(0, x.dtype) if bias is None else bias
        dtypes = [FLOAT_DTYPES.index(backend.dtype_name(each)) for each in (x, bias)]
        layout = np.array([plan.transposed, math.prod(x.shape[:-1]), *dtypes], np.int64)
        weight = attributes(Quantization(plan.scheme, "float32"), weight_shape(call), 0)
        results = self.results(backend, call)
        return launch(
            results, x, *three_operands(parts), bias, in_place=None, layout=layout, **weight
        )

    def variables(self, call: _Call) -> Sequence[int]:
        has_bias = operands(call.plan, call.arrays)[2] is not None
        return (0, len(call.arrays) - 1) if has_bias else (0,)

    def tangent(self, backend: Backend, call: _Call) -> Array:
        return backend._run(self, call)[0]

    def gradient(self, backend: Backend, call: _Call, variable: int) -> Array:
        xp, (of_result, parts, _) = backend.xp, operands(call.plan, call.arrays)
        if variable == 0:
            back = call.plan._replace(transposed=not call.plan.transposed)
            return self.tangent(
                backend, dataclasses.replace(call, plan=back, arrays=[of_result, *parts])
            )
        tokens = tuple(range(call.examples, of_result.ndim - 1))
        wide = xp.float64 if call.plan.dtype == "float64" else xp.float32
        return xp.sum(of_result, axis=tokens, dtype=wide) if tokens else of_result

    def splits(self, call: _Call) -> list[Split]:
        count, has_bias = len(call.arrays), len(self.variables(call)) == 2
        values, codes, scales = cuts(call.plan.scheme, -1 if call.plan.transposed else -2)
        outputs = (-1, values[1])
        of_parts = [codes, scales, None][: count - 1 - has_bias]
        tokens = [(axis, 1) for axis in range(-len(call.shape), -1)]
        return [
            [None, *of_parts, *[outputs] * has_bias, outputs],
            *([cut, *[None] * (count - 1), cut] for cut in tokens),
        ]

    def weight(self, backend: Backend, call: _Call) -> Array:
        """All of its values, in float32."""
        x, parts, _ = operands(call.plan, call.arrays)
        shape = (*x.shape[: call.examples], *weight_shape(call))
        plan = Quantization(call.plan.scheme, "float32")
        return backend._run(DEQUANTIZE, Call(plan, parts, shape=shape))[0]

    def _by_panels(self, backend: Backend, call: _Call, of_columns: bool) -> Array:
        if call.examples == 0:
            return _panels.multiply(backend, call, of_columns)

        def one_example(index: int, y: Array) -> Array:
            arrays = [backend._window(each, 0, index, 1)[0, ...] for each in call.arrays]
            example = Call(call.plan, arrays, None, call.examples - 1, call.shape[1:])
            return backend._put(y, 0, index, backend._run(self, example)[0][None, ...])

        empty = _panels.zeros(backend, call.shape, call.arrays[0])
        return backend._fold(call.shape[0], one_example, empty)


LINEAR = _Linear()
