"""Takes quantized arrays apart and joins them, without changing a value.

Rows 128 to 255 of an `fp8_block` matrix are those rows of its codes, and row 1 of its scales. Rows
100 to 199 straddle two blocks, so first each row gets a copy of its block's scales, which makes the
blocks 1 x 128. Then the same rows are taken of both.
"""

# ruff: noqa: C419  # torch.compile traces these functions, and lists more surely than generators.
from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lowbit._arguments import as_int, is_int, kind_of
from lowbit._dispatch import find_backend
from lowbit._typing import Array, Shape
from lowbit.backend import Backend
from lowbit.quantization._blocks import spread
from lowbit.quantization._plan import for_rank
from lowbit.quantization._scheme import Scheme, named
from lowbit.rounding._fields import bytes_for

_ALL = slice(None)


class Packed(NamedTuple):
    """A QTensor's arrays. A single or global scale has the first axes of the values, if any."""

    parts: Sequence[Array]
    scheme: Scheme
    shape: Shape

    @property
    def backend(self) -> Backend:
        return find_backend("codes", self.parts[0])

    def side(self, axis: int) -> int | None:
        """The length along `axis` of a block, if its scales have that axis."""
        from_end = axis - len(self.shape)
        return 1 if self.scheme.block is None or from_end < -2 else self.scheme.block[from_end]


def take(packed: Packed, index: object) -> Packed:
    items, scheme = _one_for_each_axis(index, len(packed.shape)), packed.scheme
    last = len(items) - 1
    for axis in range(last, -1, -1):  # From the last, so that the others keep their place.
        item = items[axis]
        if isinstance(item, slice) and item == _ALL:
            continue
        packed = _columns(packed, item) if axis == last else _rows(packed, axis, item)
    return packed._replace(scheme=scheme) if len(packed.shape) == 1 else packed


def concatenate(pieces: Sequence[Packed], axis: int) -> Packed:
    shape, ndim = pieces[0].shape, len(pieces[0].shape)
    if not -ndim <= as_int("axis", axis) < ndim:
        raise ValueError(f"axis must be one of the {ndim} axes of {shape}, got {axis}")
    axis = int(axis) % ndim
    before, after = shape[:axis], shape[axis + 1 :]
    shapes = [each.shape for each in pieces]
    if any([(len(x), x[:axis], x[axis + 1 :]) != (ndim, before, after) for x in shapes]):
        raise ValueError(f"tensors must differ in shape only along axis {axis}, got {shapes}")
    if len(pieces) == 1:
        return pieces[0]
    if axis == ndim - 1:
        _check_columns_join(pieces)
    elif not _rows_join(pieces, axis):
        pieces = _alike([_row_by_row(each) for each in pieces], pieces)
    xp, parts = pieces[0].backend.xp, []
    for same in zip(*[each.parts for each in _alike(pieces, pieces)]):
        if same[0].ndim <= axis and not _are_equal(same):
            raise ValueError(
                "tensors must have the same single or global scale, and be known to: concatenate "
                "the values and quantize those, or keep them apart with QTensor.stack"
            )
        parts.append(xp.concat(list(same), axis=axis) if same[0].ndim > axis else same[0])
    size = sum([each.shape[axis] for each in pieces])
    return Packed(parts, pieces[0].scheme, (*before, size, *after))


def stack(pieces: Sequence[Packed]) -> Packed:
    if any([each.shape != pieces[0].shape for each in pieces]):
        raise ValueError(f"tensors must have one shape, got {[each.shape for each in pieces]}")
    first, xp = _alike(pieces, pieces)[0], pieces[0].backend.xp
    parts = [xp.stack(list(same)) for same in zip(*[each.parts for each in pieces])]
    scheme = for_rank(first.scheme, len(first.shape))
    return Packed(parts, scheme, (len(pieces), *first.shape))


def _one_for_each_axis(index: object, ndim: int) -> list[Any]:
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [at for at, item in enumerate(items) if item is Ellipsis]
    if len(gaps) > 1 or len(items) - len(gaps) > ndim:
        raise IndexError(f"a QTensor of {ndim} axes got too many indices: {index!r:.80}")
    picks = [at for at, item in enumerate(items) if not isinstance(item, slice) and at not in gaps]
    arrays = [at for at in picks if _has_axes(items[at])]
    # The frameworks disagree on the order of the axes if a slice parts an array from an int.
    if len(arrays) > 1 or (arrays and picks[-1] - picks[0] >= len(picks)):
        raise IndexError(
            "a QTensor takes one index array, with any ints right beside it: index it in steps"
        )
    at, rest = gaps[0] if gaps else len(items), [_ALL] * (ndim - len(items) + len(gaps))
    return [*items[:at], *rest, *items[at + 1 :]]


def _has_axes(item: object) -> bool:
    return isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0


def _rows(packed: Packed, axis: int, item: Any) -> Packed:
    """Along any axis but the last."""
    side, size = packed.side(axis), packed.shape[axis]
    item = of_scales = _checked(packed, axis, item)
    if side != 1:
        start, stop, step = item.indices(size) if isinstance(item, slice) else (0, 0, 0)
        if side is None and step:
            of_scales = _ALL
        elif side is not None and step == 1 and start % side == 0:
            of_scales = slice(start // side, (stop + side - 1) // side)
        else:
            packed = _row_by_row(packed)
    parts = _indexed(packed.parts, axis, item, of_scales)
    return Packed(parts, packed.scheme, (*parts[0].shape[:-1], packed.shape[-1]))


def _columns(packed: Packed, item: object) -> Packed:
    axis, bits = len(packed.shape) - 1, min(packed.scheme.element.bits, 8)
    side, size = packed.side(axis), packed.shape[axis]
    start, stop, step = item.indices(size) if isinstance(item, slice) else (0, 0, 0)
    stop = max(start, stop)
    cuts_a_byte = start * bits % 8 or (stop < size and stop * bits % 8)
    if step != 1 or start % (side or 1) or cuts_a_byte:
        raise IndexError(
            f"the last axis of {packed.scheme.name} takes only a slice, with no step, that starts "
            f"on a block and cuts no byte of codes, got {item!r:.80}: index dequantize()'s result"
        )
    of_codes = slice(start * bits // 8, bytes_for(stop, bits))
    of_scales = _ALL if side is None else slice(start // side, (stop + side - 1) // side)
    parts = _indexed(packed.parts, axis, of_codes, of_scales)
    return Packed(parts, packed.scheme, (*packed.shape[:-1], stop - start))


def _indexed(parts: Sequence[Array], axis: int, of_codes: object, of_scales: object) -> list[Array]:
    return [
        part[(*[_ALL] * axis, item, ...)] if part.ndim > axis else part
        for part, item in zip(parts, (of_codes, of_scales, of_scales))
    ]


def _checked(packed: Packed, axis: int, item: Any) -> Any:
    """`item` in a form that every framework takes. JAX would clamp what is out of range."""
    backend, size = packed.backend, packed.shape[axis]
    if isinstance(item, slice):
        if item.step is None or operator.index(item.step) >= 0:
            return item
        item = np.arange(*item.indices(size))  # torch has no negative steps.
    if is_int(item) or kind_of(item) == "torch.SymInt":
        _check_range(item, item, axis, size)
        return item
    if isinstance(item, (list, range)) and all([is_int(each) for each in item]):
        _check_range(min([0, *item]), max([-size, *item]), axis, size if item else max(size, 1))
        return backend.xp.asarray(
            list(item), dtype=backend.xp.int32, device=backend.device(packed.parts[0])
        )
    if isinstance(item, (list, np.ndarray)) and not backend.owns(item):
        item = backend.xp.asarray(np.array(item), device=backend.device(packed.parts[0]))
    dtype = backend.dtype_name(item) if backend.owns(item) else kind_of(item)
    if not backend.owns(item) or not (
        dtype.startswith(("int", "uint")) or (dtype == "bool" and item.shape == (size,))
    ):
        raise IndexError(
            f"axis {axis} of a QTensor takes an int, a slice, an array of ints or {size} bools, "
            f"got {dtype}{getattr(item, 'shape', '')}"
        )
    if dtype != "bool" and 0 not in item.shape and backend.is_concrete(item):
        _check_range(int(backend.xp.min(item)), int(backend.xp.max(item)), axis, size)
    # torch takes no other ints, and would read uint8 as bools.
    return (
        item if dtype in ("bool", "int32", "int64") else backend.xp.astype(item, backend.xp.int32)
    )


def _check_range(least: int, most: int, axis: int, size: int) -> None:
    if least < -size or most >= size:
        wrong = least if least < -size else most
        raise IndexError(f"index {wrong} is out of range for axis {axis}, of size {size}")


def _row_by_row(packed: Packed) -> Packed:
    """The same values in blocks of one row."""
    (codes, scales, *global_scale), scheme, shape = packed
    xp, (down, across) = packed.backend.xp, scheme.block or (None, None)
    if down == 1:
        return packed
    scales = xp.reshape(scales, (*scales.shape, *[1] * (len(shape) - scales.ndim)))
    scales = spread(xp, scales, len(shape) - 2, down, shape[-2])
    scales = xp.broadcast_to(scales, (*shape[:-1], scales.shape[-1]))
    parts = [codes, xp.asarray(scales, copy=True), *global_scale]
    return Packed(parts, named(scheme._with_block((1, across))), shape)


def _rows_join(pieces: Sequence[Packed], axis: int) -> bool:
    """Whether the scales can be joined along `axis` as they are."""
    first, side = pieces[0], pieces[0].side(axis)
    if any([each.scheme._spec != first.scheme._spec for each in pieces]):
        return False
    if first.scheme.block is None:
        scales = [each.parts[1] for each in pieces]
        if any([each.ndim != scales[0].ndim for each in scales]):
            return False
        return scales[0].ndim > axis or _are_equal(scales)
    return side is not None and all([each.shape[axis] % side == 0 for each in pieces[:-1]])


def _check_columns_join(pieces: Sequence[Packed]) -> None:
    scheme, side = pieces[0].scheme, pieces[0].side(len(pieces[0].shape) - 1)
    sizes = [each.shape[-1] for each in pieces]
    bits = min(scheme.element.bits, 8)
    if side is None or any([size % side or size * bits % 8 for size in sizes[:-1]]):
        raise ValueError(
            f"tensors of {scheme.name} join along the last axis only between whole blocks and "
            f"bytes, got the lengths {sizes}: concatenate the values and quantize those"
        )


def _alike(pieces: Sequence[Packed], given: Sequence[Packed]) -> Sequence[Packed]:
    """`pieces`, if their parts can be joined. An error speaks of those that were `given`."""
    if any([each.scheme._spec != pieces[0].scheme._spec for each in pieces]):
        names = ", ".join([each.scheme.name for each in given])
        raise ValueError(f"tensors must have one scheme, got {names}")
    if any([each.parts[-1].ndim != pieces[0].parts[-1].ndim for each in pieces]):
        shapes = [tuple(each.parts[-1].shape) for each in given]
        raise ValueError(f"tensors must have single or global scales of one rank, got {shapes}")
    return pieces


def _are_equal(scales: Sequence[Array]) -> bool:
    """False too where a trace hides them."""
    if all([each is scales[0] for each in scales]):
        return True
    backend = find_backend("scales", scales[0])
    xp = backend.xp
    differ = xp.any(xp.stack(list(scales)) != scales[0])
    return backend._known_integers(xp.reshape(xp.astype(differ, xp.int32), (1,))) == [0]
