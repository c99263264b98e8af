"""torch's products, convolutions and linear algebra, on the shared rules.

Most of this is torch's conventions. The rule's `lu` of [[1, 2], [2, 4]] swaps the rows and meets a
zero. torch wants that as LAPACK has it: the pivots [2, 2], counted from 1, and an `info` of 2.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Callable, Union

import torch
from torch import Tensor

from lowbit.stable._numbers import Complex, Number, Real, exponents, where
from lowbit.stable._portable import ZERO_EXPONENT
from lowbit.stable._rules import factorisations, matrices, products, reductions
from lowbit.stable._rules.factorisations import Factorise
from lowbit.stable._rules.products import Window
from lowbit.torch_backend import _internals
from lowbit.torch_backend._internals import Operator
from lowbit.torch_backend._stable._pointwise import scaled
from lowbit.torch_backend._stable._registry import adapts, handles, run_plainly
from lowbit.torch_backend._stable._storage import as_stensor
from lowbit.torch_backend._state import is_readable
from lowbit.torch_backend._tensors import TENSORS

aten = torch.ops.aten
Results = Sequence[Union[Number, Tensor]]
Sizes = Sequence[int]


def _product(ranks: tuple[int, int], a: Number | Tensor, b: Number | Tensor) -> Number:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        raise RuntimeError("a product needs floats on both sides, got an STensor and integers")
    if (a.ndim, b.ndim) != ranks or a.shape[-1] != b.shape[max(-2, -b.ndim)]:
        raise RuntimeError(f"shapes {a.shape} and {b.shape} cannot be multiplied")
    result = products.matmul(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    return result.reshape(a.shape[:-1]) if b.ndim == 1 else result


def _added(
    product: Callable[..., Number], x: Number, *pair: Number, beta: complex = 1, alpha: complex = 1
) -> Number:
    result = scaled(product(*pair), alpha)
    x = x.broadcast_to(result.shape)
    return result if beta == 0 else result + scaled(x, beta)


_mm = adapts("mm.default")(functools.partial(_product, (2, 2)))
_bmm = adapts("bmm.default")(functools.partial(_product, (3, 3)))
_mv = adapts("mv.default")(functools.partial(_product, (2, 1)))
_dot = adapts("dot.default")(functools.partial(_product, (1, 1)))
adapts("vdot.default")(lambda a, b: _dot(a.conj(), b))
adapts("addmm.default")(functools.partial(_added, _mm))
adapts("baddbmm.default")(functools.partial(_added, _bmm))
adapts("addmv.default")(functools.partial(_added, _mv))
adapts("addbmm.default")(
    functools.partial(_added, lambda a, b: products.contract(a, b, ((0, 2), (0, 1)), ((), ())))
)


@handles("_trilinear")
def _trilinear(_: Operator, *args: Any) -> Tensor:
    """The product of three tensors, each with some axes of size 1 added, summed over some."""
    rank = args[0].ndim + len(args[3])
    *missing, summed = ({axis % rank for axis in axes} for axes in args[3:7])
    axes = [[axis for axis in range(rank) if axis not in gone] for gone in (*missing, summed)]
    operands = [each for x, own in zip(args, axes[:3]) for each in (as_stensor(x), own)]
    present = [axis for axis in axes[3] if any(axis in own for own in axes[:3])]
    found = torch.einsum(*operands, present)
    return found[tuple(slice(None) if axis in present else None for axis in axes[3])].contiguous()


@adapts("trace", lambda x: x.ndim == 2)
def _trace(x: Number) -> Number:
    return reductions.total(factorisations.diagonal(x), (0,))[0]


def per_axis(values: Sizes, rank: int) -> list[int]:
    return list(values) * (rank if len(values) == 1 else 1)


def _swap_channels(x: Number, groups: int) -> Number:
    """From (groups * a, b, ...) to (groups * b, a, ...)."""
    first, second, *rest = x.shape
    moved = x.reshape((groups, first // groups, second, *rest)).moveaxis(1, 2)
    return moved.reshape((groups * second, first // groups, *rest))


def _convolve(
    x: Number, weight: Number, slide: Sequence[Sizes], transposed: bool, extra: Sizes, groups: int
) -> Number:
    sizes = weight.shape[2:]
    strides, paddings, dilations, extra = (per_axis(v, len(sizes)) for v in (*slide, extra))
    if not transposed:
        windows = list(map(Window, sizes, strides, zip(paddings, paddings), dilations))
        return products.convolve(x, weight, windows, groups)
    edges = [d * (size - 1) - p for size, p, d in zip(sizes, paddings, dilations)]
    padded = [(edge, edge + more) for edge, more in zip(edges, extra)]
    windows = list(map(Window, sizes, [1] * len(sizes), padded, dilations, strides))
    flipped = _swap_channels(weight, groups).flip(*range(2, weight.ndim))
    return products.convolve(x, flipped, windows, groups)


@adapts("convolution", empty=False, with_operator=True)
def _convolution(
    operator: Operator, x: Number, weight: Number, bias: Number | None, *settings: Any
) -> Number:
    shapes = (y and y.real.mantissa.to("meta") for y in (x, weight, bias))
    operator(*shapes, *settings)  # Checks the arguments.
    result = _convolve(x, weight, settings[:3], *settings[3:])
    return result if bias is None else result + bias.reshape((-1,) + (1,) * (x.ndim - 2))


@adapts("convolution_backward", empty=False)
def _convolution_backward(
    grad: Number, x: Number, weight: Number, bias_sizes: object, *settings: Any
) -> object:
    *slide, transposed, _, groups, wanted = settings
    sizes, rank = weight.shape[2:], weight.ndim - 2
    strides, paddings, dilations = (per_axis(values, rank) for values in slide)
    results: list[Number | None] = [None] * 3
    if wanted[0]:
        axes = zip(x.shape[2:], sizes, strides, paddings, dilations)
        unread = [(n + 2 * p - d * (size - 1) - 1) % s for n, size, s, p, d in axes]
        found = _convolve(grad, weight, slide, not transposed, unread, groups)
        results[0] = found[(..., *(slice(n) for n in x.shape[2:]))]
    if wanted[1]:
        wide, narrow = (grad, x) if transposed else (x, grad)
        windows = list(map(Window, narrow.shape[2:], dilations, zip(paddings, paddings), strides))
        by_group = _swap_channels(wide.moveaxis(0, 1), groups).moveaxis(0, 1)
        found = products.convolve(by_group, narrow.moveaxis(0, 1), windows, groups)
        results[1] = found.moveaxis(0, 1)[(..., *(slice(size) for size in sizes))]
    if wanted[2]:
        results[2] = reductions.total(grad, (0, *range(2, grad.ndim))).reshape((-1,))
    return tuple(results)


def _is_matrix(a: Tensor) -> bool:
    return a.ndim >= 2


def _is_square(a: Tensor) -> bool:
    return a.ndim >= 2 and a.shape[-1] == a.shape[-2]


def _info(factors: Number, name: str, check_errors: bool) -> Tensor:
    """As in LAPACK: the place, from 1, of the first zero on the diagonal, or else 0."""
    zeros = exponents(factorisations.diagonal(factors)) == ZERO_EXPONENT
    info = torch.where(zeros.any(-1), zeros.int().argmax(-1) + 1, 0).int()
    if check_errors:
        _internals.check_lapack_info(info, name, is_matrix=info.ndim == 0)
    return info


@functools.cache
def _factors_the_transpose(operator: Operator) -> bool:
    """Whether this torch does so for a contiguous real matrix, as its backward then expects."""
    with _internals.no_dispatch():
        a = torch.tensor([[2.0, 0.0], [1.0, 2.0]], dtype=torch.float64, device="cpu")
        results = operator(a, a) if "solve" in operator.__name__ else operator(a)
        return bool(next(x for x in results[1:] if x.ndim == 2)[0, 1] != 0)


def _lu(operator: Operator, a: Number) -> tuple[Number, Tensor, Tensor, bool]:
    transposed = (
        isinstance(a, Real) and a.mantissa.is_contiguous() and _factors_the_transpose(operator)
    )
    return (*factorisations.lu(a.transposed if transposed else a), transposed)


@adapts("_linalg_det _linalg_slogdet", _is_square, empty=False, with_operator=True)
def _det(operator: Operator, a: Number) -> Results:
    factors, pivots, _, _ = _lu(operator, a)
    if "slogdet" not in operator.__name__:
        return factorisations.determinant(factors, pivots), factors, (pivots + 1).int()
    return (*factorisations.slogdet(factors, pivots), factors, (pivots + 1).int())


@adapts("linalg_lu_factor_ex", _is_matrix, empty=False)
def _lu_factor(a: Number, pivot: bool = True, check_errors: bool = False) -> Results:
    if not pivot:
        return NotImplemented
    factors, pivots, _ = factorisations.lu(a)
    info = _info(factors, "torch.linalg.lu_factor_ex", check_errors)
    return factors, (pivots + 1).int(), info


def _same_batch(a: Number, b: Number) -> tuple[Number, Number]:
    if b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"Incompatible shapes of A and B: {a.shape} and {b.shape}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.broadcast_to((*batch, *a.shape[-2:])), b.broadcast_to((*batch, *b.shape[-2:]))


def _solved(factors: Number, order: Tensor, b: Number, left: bool, transposed: bool) -> Number:
    factors, b = _same_batch(factors, b if left else b.transposed)
    x = factorisations.solve_factored(factors, order.expand(b.shape[:-1]), b, transposed == left)
    return x if left else x.transposed


@adapts("_linalg_solve_ex", _is_square, empty=False, with_operator=True)
def _solve(
    operator: Operator, a: Number, b: Number, left: bool = True, check_errors: bool = False
) -> Results:
    vector = b.ndim == 1 or b.shape == a.shape[:-1]
    if vector and not left:
        return NotImplemented
    factors, pivots, order, transposed = _lu(operator, a)
    info = _info(factors, "torch.linalg.solve_ex", check_errors)
    # The transpose's factors are for the backward pass. Its pivots suit badly scaled rows less.
    own, _, order = factorisations.lu(a) if transposed else (factors, pivots, order)
    x = _solved(own, order, b[..., None] if vector else b, left, False)
    return x[..., 0] if vector else x, factors, (pivots + 1).int(), info


def _identity(a: Number) -> Real:
    like = a.real.mantissa
    return Real(TENSORS, torch.eye(a.shape[-1], dtype=like.dtype, device=like.device))


@adapts("linalg_inv_ex", _is_square, empty=False)
def _inv(a: Number, check_errors: bool = False) -> Results:
    factors, _, order = factorisations.lu(a)
    info = _info(factors, "linalg.inv_ex", check_errors)
    return _solved(factors, order, _identity(a), True, False), info


@adapts("linalg_lu_solve", _is_square, empty=False)
def _lu_solve(
    factors: Number, pivots: Tensor, b: Number, left: bool = True, adjoint: bool = False
) -> Number:
    permutation = aten.lu_unpack(factors.real.mantissa, pivots, False, True)[0]
    factors = factors.conj() if adjoint else factors
    return _solved(factors, permutation.argmax(-2), b, left, adjoint)


@adapts("linalg_solve_triangular", _is_square, empty=False)
def _solve_triangular(
    a: Number, b: Number, upper: bool, left: bool = True, unitriangular: bool = False
) -> Number:
    a, b = _same_batch(a, b) if left else _same_batch(a.transposed, b.transposed)
    x = factorisations.solve_triangular(a, b, upper != left, unitriangular)
    return x if left else x.transposed


@adapts("triangular_solve", empty=False)
def _triangular_solve(
    b: Number, a: Number, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Results:
    if not _is_square(a.real.mantissa):
        return NotImplemented
    x = _solve_triangular(
        a.transposed if transpose else a, b, upper != transpose, True, unitriangular
    )
    return x, _same_batch(a, b)[0]


@adapts("cholesky_solve", empty=False)
def _cholesky_solve(b: Number, factor: Number, upper: bool = False) -> Number:
    if not _is_square(factor.real.mantissa):
        return NotImplemented
    lower = factor.transposed.conj() if upper else factor
    return _solve_triangular(lower.transposed.conj(), _solve_triangular(lower, b, False), True)


adapts("cholesky_inverse", _is_square, empty=False)(
    lambda factor, upper=False: _cholesky_solve(_identity(factor), factor, upper)
)


@handles("linalg_lu")
def _permuted_lu(_: Operator, a: Tensor, pivot: bool = True) -> object:
    if not pivot or a.numel() == 0:
        return NotImplemented
    return aten.lu_unpack(*aten.linalg_lu_factor_ex(a)[:2])


@adapts("lu_unpack", _is_matrix, with_operator=True)
def _lu_unpack(operator: Operator, factors: Number, pivots: Tensor, *flags: bool) -> Results:
    if flags[:1] == (False,):
        return NotImplemented
    permutation = Real(TENSORS, operator(factors.real.mantissa, pivots, *flags)[0])
    height, width = factors.shape[-2:]
    rows, columns = factors.arange(height)[:, None], factors.arange(width)
    lower = where(rows > columns, factors, rows == columns)[..., : min(height, width)]
    upper = where(rows <= columns, factors, 0)[..., : min(height, width), :]
    if isinstance(factors, Complex):
        return Complex(permutation, permutation.imag), lower, upper
    return permutation, lower, upper


def _eigh(run: Factorise, a: Number, half: str = "L", *_: object) -> Results:
    a = factorisations.triangle(a, half.upper() == "U") if _is_square(a.real.mantissa) else a
    return factorisations.spectral(run, a, 0, 2)


def _cholesky(run: Factorise, a: Number, upper: bool = False, **_: object) -> Results:
    if not _is_square(a.real.mantissa):
        run(a.real.mantissa)  # Raises torch's error.
    return factorisations.cholesky(run, factorisations.triangle(a, upper), upper)


_FACTORISATIONS: dict[str, Callable[..., Results]] = {
    "linalg_qr": lambda run, a, *_: factorisations.qr(run, a),
    "_linalg_svd": lambda run, a, *_, **__: factorisations.spectral(run, a, 1, 3),
    "linalg_eig": lambda run, a: factorisations.spectral(run, a, 0, 2),
    "_linalg_eigh": _eigh,
    "linalg_cholesky_ex": _cholesky,
}


@adapts(" ".join(_FACTORISATIONS), _is_matrix, empty=False, with_operator=True)
def _factorised(operator: Operator, a: Number, *args: object, **kwargs: object) -> Results:
    rule = _FACTORISATIONS[operator.overloadpacket.__name__]
    return tuple(rule(lambda x: run_plainly(operator, x, *args, **kwargs), a, *args, **kwargs))


@adapts("linalg_matrix_exp", _is_square, empty=False)
def _matrix_exp(a: Number) -> Number:
    return matrices.matrix_exp(a) if is_readable(a.real.mantissa) else matrices.whole_matrix_exp(a)
