"""Works out which FP8 codes each scale is for, from the shapes and the config.

For codes of [200, 320], scales of [1] are for the whole, and [200, 1] for a row each. Scales of
[2, 3] may be for blocks of 128 by 128, or of 100 by 107, and only a config can say which.
"""

from __future__ import annotations

import dataclasses
import math

from lowbit.checkpoints import _views
from lowbit.checkpoints._declared import Declared
from lowbit.checkpoints._errors import CheckpointError
from lowbit.checkpoints._safetensors import Stored
from lowbit.checkpoints._weights import Scaling
from lowbit.formats import E4M3

FLOAT_SCALES = ("float32", "bfloat16", "float16")
E8M0_SCALES = ("uint8", "float8_e8m0fnu")
_USUAL_SIDE = 128
_INPUTS_FIRST = ("llama4", "llama4_text", "gpt_oss")  # Their experts are [expert, in, out].


def unknown(codes: Stored, scales: Stored) -> CheckpointError:
    return CheckpointError(f"{codes} with the scale {scales} is no layout that lowbit reads")


def reshaped(stored: Stored, shape: tuple[int, ...]) -> Stored:
    return dataclasses.replace(stored, shape=shape)


def squeezed(codes: Stored, scales: Stored) -> Stored:
    """Some tools keep the axes by which scales broadcast: [out, blocks, 1] or [m, 1, n, 1]."""
    shape, more = scales.shape, len(scales.shape) - len(codes.shape)
    if len(codes.shape) > 1 and more == 1 and shape[-1] == 1 and shape[:-2] == codes.shape[:-1]:
        return reshaped(scales, shape[:-1])
    if len(codes.shape) > 1 and more == 2 and shape[-3] == shape[-1] == 1:
        return reshaped(scales, (*shape[:-3], shape[-2]))
    return scales


def fp8(declared: Declared, codes: Stored, stored: Stored) -> Scaling:
    scales = squeezed(codes, stored)
    if codes.fmt is None or scales.dtype not in (*FLOAT_SCALES, *E8M0_SCALES):
        raise unknown(codes, stored)
    sizes, grid = (1, 1, *codes.shape)[-2:], _grid(declared, codes, scales)
    if all(count in (1, size) for count, size in zip(grid, sizes)):
        down, across = (max(size, 1) if count == 1 else 1 for count, size in zip(grid, sizes))
    elif block := _block_within_ranks(declared, codes, scales):
        scales = _views.for_each_row(scales, sizes[0], block[0], declared.ranks)
        down, across = 1, block[1]
    else:
        down, across = _block(declared, codes, scales, broadcasts=scales is not stored)
    if grid == (1, 1):
        layout = "fp8"
    elif (down, across) == (1, 32) and scales.dtype in E8M0_SCALES:
        layout = "mxfp8"
    else:
        layout = "fp8_row" if down == 1 and grid[1] == 1 else "fp8_block"
    layout += "" if codes.fmt == E4M3 else f" ({codes.fmt})"
    return Scaling(layout, codes.fmt, codes.shape, scales, (down, across))


def _grid(declared: Declared, codes: Stored, scales: Stored) -> tuple[int, ...]:
    """How many scales lie down a matrix, and across it."""
    shape, stack = codes.shape, codes.shape[:-2]
    if math.prod(scales.shape) == 1 or (stack and scales.shape in (stack, (*stack, 1))):
        return 1, 1
    if len(shape) > 1 and len(scales.shape) == len(shape) and scales.shape[:-2] == stack:
        return scales.shape[-2:]
    # A vector has a scale for each output.
    by_row = len(shape) > 1 and scales.shape == shape[:-1]
    by_column = len(shape) == 3 and scales.shape == (*stack, shape[-1])
    if by_column and any(kind in _INPUTS_FIRST for kind in declared.model_types):
        return 1, shape[-1]
    if by_row and by_column and not declared.model_types:
        raise CheckpointError(
            f"{scales} may be for the rows or for the columns of {codes}: read it from a folder "
            "whose config.json has the model_type"
        )
    if not by_row and not by_column:
        raise unknown(codes, scales)
    return (shape[-2], 1) if by_row else (1, shape[-1])


def _fitting(
    declared: Declared, height: int, width: int, grid: tuple[int, ...]
) -> set[tuple[int, int]]:
    """The last blocks may be ragged, so that many block shapes give the same grid of scales."""
    return {
        (min(down, max(height, 1)), min(across, max(width, 1)))
        for down, across in declared.blocks
        if (-(-height // down), -(-width // across)) == grid
    }


def is_declared_grid(declared: Declared, codes: Stored, scales: Stored) -> bool:
    if len(codes.shape) != 2:
        return False
    return bool(_fitting(declared, codes.shape[0], codes.shape[1], scales.shape))


def _block_within_ranks(
    declared: Declared, codes: Stored, scales: Stored
) -> tuple[int, int] | None:
    """The block shape, if each rank's rows were quantized apart, and then joined."""
    ranks = declared.ranks
    if ranks == 1 or len(codes.shape) != 2 or codes.shape[0] % ranks or scales.shape[0] % ranks:
        return None
    (height, width), (rows, columns) = codes.shape, scales.shape
    apart = _fitting(declared, height // ranks, width, (rows // ranks, columns))
    if len(apart) != 1 or 0 in codes.shape:
        return None
    block = apart.pop()
    if whole := _fitting(declared, height, width, scales.shape):
        # Only q, k and v are stored rank by rank. If each has whole blocks, it makes no difference.
        is_same = block in whole and height // ranks % block[0] == 0
        return None if is_same or "qkv" not in codes.name else block
    return block


def _block(declared: Declared, codes: Stored, scales: Stored, broadcasts: bool) -> tuple[int, int]:
    (height, width), grid = codes.shape[-2:], scales.shape[-2:]
    fitting = _fitting(declared, height, width, grid)
    if len(fitting) == 1:
        return fitting.pop()
    if not fitting and scales.dtype in E8M0_SCALES and (height, width) == (grid[0], grid[1] * 32):
        return 1, 32
    # In [out, blocks, 1] each row has its own scales, so the config need only give their width.
    of_a_row = _fitting(declared, 1, width, (1, grid[1]))
    if broadcasts and grid[0] == height and not fitting and len(of_a_row) == 1:
        return of_a_row.pop()
    if not declared.blocks:
        if (height, width) == tuple(count * _USUAL_SIDE for count in grid):
            return _USUAL_SIDE, _USUAL_SIDE
        down, across = map(_only_side, (height, width), grid)
        if broadcasts and down and across:
            return down, across
        raise CheckpointError(
            f"the block size of {codes} doesn't follow from {scales}: read it from a folder whose "
            "config.json has a quantization_config with the weight_block_size"
        )
    cause = ""
    for down, across in declared.blocks:
        rows, columns = grid[0] - -(-height // down), grid[1] - -(-width // across)
        if not fitting and min(rows, columns) == 0:
            cause = (
                ". It has too many, as if it was quantized shard by shard for tensor parallelism: "
                "if the shards are equal runs of rows, give their number as tp_size in config.json"
            )
    raise CheckpointError(
        f"{codes} with the scale {scales} fits {'several' if fitting else 'none'} of the config's "
        f"block sizes {[list(block) for block in declared.blocks]}{cause}"
    )


def _only_side(size: int, count: int) -> int | None:
    """That of `count` whole blocks, unless a power of two with a ragged end gives as many."""
    if not size or not count or size % count:
        return None
    side = size // count
    power = 1 << (side - 1).bit_length()
    return side if count == 1 or power == side or -(-size // power) != count else None
