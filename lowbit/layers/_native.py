"""A packed weight as the C++ core multiplies by it."""

from __future__ import annotations

from collections.abc import Sequence

from lowbit import _native
from lowbit._conversion import FLOAT_DTYPES
from lowbit._native import Host
from lowbit._typing import Array, ArrayT, Shape
from lowbit.backend import Backend
from lowbit.quantization._native import compiled, grid
from lowbit.quantization._plan import Quantization
from lowbit.quantization._scheme import Scheme

_DTYPES = {name: number for number, name in enumerate(FLOAT_DTYPES) if name != "float64"}


def most_tokens(dtype: str, transposed: bool) -> int:
    """Above this, the framework's own matrix product is faster than the core's kernel."""
    return 24 if transposed or dtype == "bfloat16" else 64


class PreparedWeight:
    """A QTensor keeps one, so that an eager call on a small layer need not check it all again."""

    def __init__(self, host: Host, scheme: Scheme, parts: Sequence[Array], shape: Shape) -> None:
        self.host, self.parts, self.shape = host, parts, shape
        self.addresses, self.codes_shape = list(map(host.address, parts)), parts[0].shape
        plan = compiled(Quantization(scheme, "float32"))
        self.kernel = _native.core.PackedWeight(plan, grid(scheme, shape), self.addresses)

    @staticmethod
    def of(
        backend: Backend, scheme: Scheme, parts: Sequence[Array], shape: Shape
    ) -> PreparedWeight | None:
        """That of checked `parts`, if the core can read them where they lie."""
        hosts = [backend._idle_host(part, None) for part in parts]
        if hosts[0] is None or None in hosts or 0 in shape:
            return None
        return PreparedWeight(hosts[0], scheme, parts, shape)

    def multiply(self, x: Array, bias: Array | None, transposed: bool, out: Array) -> None:
        host = self.host
        self.kernel.multiply(
            transposed, host.size(x) // x.shape[-1], host.address(x), _DTYPES[host.dtype_name(x)],
            0 if bias is None else host.address(bias),
            0 if bias is None else _DTYPES[host.dtype_name(bias)],
            host.address(out), host.threads(),
        )  # fmt: skip

    def try_product(
        self, host: Host, x: ArrayT, bias: Array | None, transposed: bool
    ) -> ArrayT | None:
        """The result, or None if anything at all is unusual. `x` and `bias` are idle."""
        inputs, outputs = self.shape if transposed else self.shape[::-1]
        shape, dtype, parts = x.shape, host.dtype_name(x), self.parts
        if (
            host is not self.host
            or not shape
            or shape[-1] != inputs
            or dtype not in _DTYPES
            or not 0 < host.size(x) <= inputs * most_tokens(dtype, transposed)
            or not (bias is None or (bias.shape == (outputs,) and host.dtype_name(bias) in _DTYPES))
            or list(map(host.address, parts)) != self.addresses
            or parts[0].shape != self.codes_shape
            or host.wants_gradient(parts[-1])
        ):
            return None
        y = host.empty(x, (*shape[:-1], outputs))
        self.multiply(x, bias, transposed, y)
        return y
