"""Between tensors and the rules' numbers.

An STensor holds mantissas of its own dtype and exponents with the same strides, so that a view of
it is that view of both. A complex number's two int32 exponents lie in one int64.

So [3, 2**-500] is held as [0.75, 0.5] and [2, -499]. `to_number` gives a rule those two tensors,
and `from_number` wraps the two of its answer. The wrapper itself has a shape, but no memory.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from lowbit.stable import _api
from lowbit.stable._numbers import Complex, Number, Real, from_plain
from lowbit.stable._rules.order import equal
from lowbit.torch_backend import _internals
from lowbit.torch_backend._state import is_readable
from lowbit.torch_backend._tensors import TENSORS

if TYPE_CHECKING:
    from typing_extensions import TypeGuard

Value = TypeVar("Value")
Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]
"""A dtype, a shape and strides."""

PRECISION = {
    torch.float16: torch.float16,
    torch.bfloat16: torch.bfloat16,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex32: torch.float16,
    torch.complex64: torch.float32,
    torch.complex128: torch.float64,
}
"""The dtypes that an STensor can have, and that of each one's parts."""


class Stored(_api.STensor, Tensor):  # type: ignore[misc, override]
    """The storage of an STensor, apart from its behaviour."""

    _mantissa: Tensor
    _exponent: Tensor
    _copied_from_a_slice = False
    _concrete: type[Stored]
    """The class to make."""
    _negated = False
    """`is_neg()`, which would cost a call to `__torch_function__`."""
    _known_layout: tuple[Tensor | None, Layout | None] = None, None
    """Mantissas that a shortcut made, and their layout, which the next then need not read."""


def is_float(x: object) -> TypeGuard[Tensor]:
    return isinstance(x, Tensor) and x.dtype in PRECISION


def float_tensors(nest: Iterable[object]) -> list[Tensor]:
    found = []
    for item in nest:
        if isinstance(item, (list, tuple)):
            found += float_tensors(item)
        elif is_float(item):
            found.append(item)
    return found


def working(precision: torch.dtype) -> torch.dtype:
    return torch.float64 if precision is torch.float64 else torch.float32


def wrap(mantissa: Tensor, exponent: Tensor) -> Stored:
    layout = mantissa.shape, mantissa.stride(), mantissa.storage_offset()
    made = _internals.make_wrapper(
        Stored._concrete, *layout, None, mantissa.dtype, torch.strided, mantissa.device
    )
    made._mantissa, made._exponent = mantissa, exponent
    return made


def keep_layout(result: Stored, operands: _internals.Args) -> None:
    """A result is shown in the layout of an operand that has as many dimensions."""
    for x in operands:
        if type(x) is type(result) and x._stable_dims and x._mantissa.ndim == result._mantissa.ndim:
            result._stable_dims = x._stable_dims


def with_bits(x: Stored, conj: bool, neg: bool) -> Stored:
    """Marks it as the lazy conjugate or negative of its parts, as torch does for some views."""
    if conj or neg:
        _internals.set_conj(x, conj and x._mantissa.is_complex())
        _internals.set_neg(x, neg)
        x._negated = neg
    return x


def unpacked(exponent: Tensor) -> Tensor:
    return exponent.unsqueeze(-1).view(torch.int32)


def packed(exponents: Tensor) -> Tensor:
    return exponents.view(torch.int64).squeeze(-1)


def to_number(x: Tensor) -> Number:
    """Of an STensor or a plain tensor of floats. It may share their memory."""
    if not isinstance(x, Stored):
        if x.is_neg() or x.is_conj() or _internals.is_zero_tensor(x):
            x = torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)
        return from_plain(TENSORS, x)
    m, e = x._mantissa, x._exponent
    found: Number
    if m.is_complex():
        both = Real(TENSORS, torch.view_as_real(m).to(working(PRECISION[m.dtype])), unpacked(e))
        found = Complex(both[..., 0], both[..., 1])
        found = found.conj() if x.is_conj() else found
    else:
        found = Real(TENSORS, m if m.element_size() > 2 else m.float(), e)
    return -found if x._negated else found


def from_number(x: Number, precision: torch.dtype) -> Stored:
    """A new STensor, which shares no memory with anything else."""
    x = x.astype(precision).normal()
    if isinstance(x, Complex):
        m = torch.stack([x.real.mantissa, x.imag.mantissa], -1).to(precision)
        e = torch.stack([x.real.exponent, x.imag.exponent], -1)
        return wrap(torch.view_as_complex(m.contiguous()), packed(e.contiguous()))
    m, e = x.mantissa, x.exponent
    if not x.fresh or m.stride() != e.stride():
        m, e = (part.clone(memory_format=torch.contiguous_format) for part in (m, e))
    return wrap(m if m.dtype is precision else m.to(precision), e)


def as_dtype(x: Number, dtype: torch.dtype) -> Number:
    """Real or complex, as `dtype` is."""
    return Complex(x.real, x.imag) if dtype.is_complex else x.real


def converted(x: Tensor, dtype: torch.dtype) -> Stored:
    """A new STensor of `dtype` with the values of any tensor."""
    if not is_float(x):
        x = x.to(working(PRECISION[dtype]))
    return from_number(as_dtype(to_number(x), dtype), PRECISION[dtype])


def as_stensor(x: Value) -> Value | Stored:
    """Of plain floats. Anything else stays as it is."""
    return converted(x, x.dtype) if is_float(x) and not isinstance(x, Stored) else x


def to_plain(x: Number, dtype: torch.dtype) -> Tensor:
    """The nearest floats. A real `dtype` drops the imaginary part."""
    x = as_dtype(x, dtype)
    if PRECISION[dtype] is torch.float64:
        x = x.astype(torch.float64)
    return x.plain().to(dtype)


def unfit(x: Number, plain: Tensor, normal: bool = False) -> Tensor:
    """Where `plain` has inf or 0 in place of a number, or a subnormal if it must be `normal`."""
    if isinstance(x, Complex):
        return unfit(x.real, plain.real, normal) | unfit(x.imag, plain.imag, normal)
    plain = plain.real
    vanished = plain.abs() < torch.finfo(plain.dtype).tiny if normal else plain == 0
    return (plain.isinf() & x.mantissa.isfinite()) | (vanished & (x.mantissa != 0))


def fitted(x: Number, dtype: torch.dtype, error: Exception, whole: bool = False) -> Tensor:
    """As plain floats. If some do not fit it raises `error`, or in traced code makes them NaN.

    To fit `whole`, a value must lose no digit by becoming a subnormal.
    """
    x = as_dtype(x, dtype)
    plain = to_plain(x, dtype)
    lost = unfit(x, plain)
    if whole:
        rounded, kept = x.astype(PRECISION[dtype]), from_plain(TENSORS, plain)
        lost = lost | (unfit(x, plain, normal=True) & ~equal(rounded, kept))
    if not is_readable(plain):
        return torch.where(lost, torch.nan, plain)
    if lost.any():
        raise error
    return plain
