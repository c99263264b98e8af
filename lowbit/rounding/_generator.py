"""The random stream in int32 array operations. docs/random-stream.md is its specification.

int32 stands in for uint32, which torch can't add or shift, and a pair of them for a 64-bit index,
which JAX lacks by default. Sums wrap, and right shifts are masked.

Element 37 lies in block 2, of 16 elements, at place 5. The generator turns that block's number into
16 bytes twice, for two *planes*. R's high byte is byte 5 of one, its low of the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

from lowbit._arguments import signed
from lowbit._stream import BLOCK, Stream, row_major
from lowbit._typing import Array
from lowbit.backend import Backend

_ROUNDS = 12
_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_PARITY = 0x1BD11BDA

_Int32 = Any  # An array or a Python int, which mypy can't mix in one expression.
_Int64 = tuple[_Int32, _Int32]  # The high and the low half.


def threefry4x32(
    counter: Sequence[_Int32], key: Sequence[_Int32], rounds: int = _ROUNDS
) -> list[Array]:
    """Threefry4x32 (Salmon, Moraes, Dror and Shaw, 2011) on words that broadcast together."""
    schedule = [*key, key[0] ^ key[1] ^ key[2] ^ key[3] ^ _PARITY]
    x = [word + schedule[i] for i, word in enumerate(counter)]
    for step in range(rounds):
        pairs = ((0, 3), (2, 1)) if step % 2 else ((0, 1), (2, 3))
        for (a, b), bits in zip(pairs, _ROTATIONS[step % 8]):
            x[a] = x[a] + x[b]
            x[b] = ((x[b] << bits) | _shift_right(x[b], 32 - bits)) ^ x[a]
        if step % 4 == 3:
            count = step // 4 + 1
            x = [word + schedule[(count + i) % 5] for i, word in enumerate(x)]
            x[3] = x[3] + count
    return x


def random_bits(backend: Backend, x: Array, stream: Stream) -> Array:
    """R for each element of `x`, which is not empty, and has an axis after those of the examples.

    If it may be split among devices, only operations that a compiler can partition without
    communication are used, even where that runs the generator once for each element.
    """
    xp, device, shape, shards = backend.xp, backend.device(x), tuple(x.shape), stream.shards
    origin, aligned = _origin(backend, stream, device)
    own = shape[origin.ndim - 1 :]
    all_strides = stream.strides or row_major(own)
    sizes, strides = list(own), list(all_strides)
    length = 1  # Of the last axes, as far as they are one run in the stream.
    while sizes and (strides[-1] == length or sizes[-1] == 1) and (shards == 1 or length == 1):
        length *= sizes.pop()
        strides.pop()
    aligned = aligned and all(step % BLOCK == 0 for step in strides)
    if length == 1 or (shards > 1 and not (aligned and length % (BLOCK * shards) == 0)):
        key, index = _indices(xp, origin, own, all_strides, device)
        return xp.broadcast_to(at_each_index(xp, key, index, index[1]), shape)

    count = (length + BLOCK - 1) // BLOCK + (0 if aligned else 1)
    key, index = _indices(xp, origin, [*sizes, count], [*strides, BLOCK], device)
    bits = _of_whole_blocks(xp, key, index, device)
    if aligned:
        bits = bits[..., :length]
    else:
        positions = xp.arange(length, device=device)
        phase = xp.astype(index[1][..., :1] & (BLOCK - 1), positions.dtype)
        bits = xp.take_along_axis(bits, positions + phase, axis=-1)
    return xp.reshape(bits, shape)


def _origin(backend: Backend, stream: Stream, device: object) -> tuple[Array, bool]:
    """The high and low halves of the key and of the index, and whether that starts a block."""
    xp, origin = backend.xp, stream.origin
    if isinstance(origin, tuple):
        words = [signed(number >> shift, 32) for number in origin for shift in (32, 0)]
        # A copy from the host would wait for a GPU, which a CUDA graph can't.
        filled = [xp.full((), word, dtype=xp.int32, device=device) for word in words]
        return xp.stack(filled), origin[1] % BLOCK == 0
    if origin.shape[-1] == 4:
        return backend.bitcast(origin, xp.int32), stream.aligned
    halves = xp.astype(xp.stack([origin >> 32, origin], axis=-1), xp.int32)
    return xp.asarray(xp.reshape(halves, (*origin.shape[:-1], 4)), device=device), stream.aligned


def at_each_index(xp: ModuleType, key: _Int64, index: _Int64, lane: Array) -> Array:
    """R in the block that holds `index`, at the place in it that the low bits of `lane` give."""

    def byte(plane: int) -> Array:
        words = _generate(key, index, plane)
        even_word = lane & 4 == 0
        first, second = (xp.where(even_word, *words[i : i + 2]) for i in (0, 2))
        return (xp.where(lane & 8 == 0, first, second) >> ((lane & 3) * 8)) & 0xFF

    return (byte(0) << 8) | byte(1)


def _of_whole_blocks(xp: ModuleType, key: _Int64, index: _Int64, device: object) -> Array:
    """R for all the elements of the blocks that hold `index`, joined along the last axis."""
    planes = xp.reshape(xp.arange(2, dtype=xp.int32, device=device), (2, *[1] * index[0].ndim))
    words = xp.stack(_generate(key, index, planes), axis=-1)[..., None]
    shifts = xp.arange(0, 32, 8, dtype=xp.int32, device=device)
    bits = (((words[0, ...] >> shifts) & 0xFF) << 8) | ((words[1, ...] >> shifts) & 0xFF)
    return xp.reshape(bits, (*bits.shape[:-3], bits.shape[-3] * BLOCK))


def _generate(key: _Int64, index: _Int64, plane: Array | int) -> list[Array]:
    high, low = index
    counter = [_shift_right(low, 4) | (high << 28), _shift_right(high, 4), plane, 0]
    return threefry4x32(counter, [key[1], key[0], 0, 0])


def _indices(
    xp: ModuleType, origin: Array, sizes: Sequence[int], strides: Sequence[int], device: object
) -> tuple[_Int64, _Int64]:
    """The key, and the first index + the sum of position * stride over a grid of `sizes`."""
    shape = (*origin.shape[:-1], *[1] * len(sizes))
    words = [xp.reshape(origin[..., i], shape) for i in range(4)]
    index = words[2], words[3]
    for axis, (size, stride) in enumerate(zip(sizes, strides)):
        if isinstance(size, int) and size > 2**32:
            raise ValueError(f"x has an axis of {size} elements, above 2**32: reshape it first")
        positions = xp.arange(size, dtype=xp.int32, device=device)
        positions = xp.reshape(positions, (size, *[1] * (len(sizes) - axis - 1)))
        if isinstance(size * stride, int) and size * stride <= 2**32:
            index = _add(index, (0, positions * signed(stride, 32)))
        else:
            index = _add(index, _multiply(positions, _halves(xp, stride)))
    return (words[0], words[1]), index


def _halves(xp: ModuleType, number: int) -> _Int64:
    if isinstance(number, int):
        return signed(number >> 32, 32), signed(number, 32)
    array = xp.asarray(number)  # A symbolic size, in an exported program.
    return xp.astype(array >> 16 >> 16, xp.int32), xp.astype(array, xp.int32)


def _multiply(positions: Array, stride: _Int64) -> _Int64:
    low, high = positions & 0xFFFF, _shift_right(positions, 16)
    by_low, by_high = stride[1] & 0xFFFF, _shift_right(stride[1], 16)
    product = (positions * stride[0] + high * by_high, low * by_low)
    for middle in (high * by_low, low * by_high):
        product = _add(product, (_shift_right(middle, 16), middle << 16))
    return product


def _add(a: _Int64, b: _Int64) -> _Int64:
    low = a[1] + b[1]
    carry = _shift_right((a[1] & b[1]) | ((a[1] | b[1]) & ~low), 31)
    return a[0] + b[0] + carry, low


def _shift_right(word: Array, bits: int) -> Array:
    return (word >> bits) & (2 ** (32 - bits) - 1)
