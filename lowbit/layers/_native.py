"""A packed weight as the C++ core multiplies by it."""

from __future__ import annotations

from collections.abc import Sequence

from lowbit import _native
from lowbit._conversion import FLOAT_DTYPES
from lowbit._native import Host
from lowbit._typing import Array, ArrayT, Shape
from lowbit.backend import Backend
from lowbit.quantization import QTensor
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
        """`parts` are contiguous, and have been checked."""
        self.host, self.parts, self.shape = host, parts, shape
        self.addresses, self.codes_shape = list(map(host.address, parts)), parts[0].shape
        plan = compiled(Quantization(scheme, "float32"))
        self.kernel = _native.core.PackedWeight(plan, grid(scheme, shape), self.addresses)

    def is_current(self) -> bool:
        """Whether the parts still lie where they did."""
        return (
            list(map(self.host.address, self.parts)) == self.addresses
            and self.parts[0].shape == self.codes_shape
        )

    def multiply(self, x: Array, bias: Array | None, transposed: bool, out: Array) -> None:
        host, address = self.host, self.host.address
        self.kernel.multiply(
            transposed, host.size(x), address(x), _DTYPES[host.dtype_name(x)],
            0 if bias is None else address(bias),
            0 if bias is None else _DTYPES[host.dtype_name(bias)],
            address(out), host.threads(),
        )  # fmt: skip

    def try_product(self, x: ArrayT, bias: Array | None, transposed: bool) -> ArrayT | None:
        """The result, or None if anything at all is unusual. No argument has been checked."""
        host = self.host
        if host.is_observed() or not (_native.enabled and host.is_ready(x) and self.is_current()):
            return None
        inputs, outputs = self.shape[not transposed], self.shape[transposed]
        shape, dtype = [*x.shape], host.dtype_name(x)
        if (
            shape[-1:] != [inputs]
            or dtype not in _DTYPES
            or not 0 < host.size(x) <= inputs * most_tokens(dtype, transposed)
            or host.wants_gradient(self.parts[-1])
        ):
            return None
        if bias is not None and not (
            host.is_ready(bias) and bias.shape == (outputs,) and host.dtype_name(bias) in _DTYPES
        ):
            return None
        shape[-1] = outputs
        y = host.empty(x, shape, dtype)
        self.multiply(x, bias, transposed, y)
        return y


def prepare(backend: Backend, weight: QTensor[ArrayT]) -> None:
    """Gives a checked `weight` a `PreparedWeight`, if the core can read its parts in place."""
    host = backend._host(weight.codes)
    if host is None or (weight._prepared is not None and weight._prepared.is_current()):
        return
    if 0 not in weight.shape and all(map(host.is_ready, weight._parts)):
        weight._prepared = PreparedWeight(host, weight.scheme, weight._parts, weight.shape)
