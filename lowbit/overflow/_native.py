"""A survey in the terms of core_cpp/kernels/overflow/tally.h."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from lowbit import _core
from lowbit.formats import _BY_DTYPE
from lowbit.overflow._survey import magnitude_mask


def question(dtype: str, edges: Sequence[int]) -> list[int]:
    """The fields of the struct of that name."""
    fmt = _BY_DTYPE[dtype]
    item_size, lone_nan = (fmt.bits + 7) // 8, fmt.specials == "fnuz"
    return [item_size, magnitude_mask(fmt), fmt._max_code, fmt.has_inf, lone_nan, *edges]


@functools.lru_cache(maxsize=256)
def compiled(dtype: str, edges: tuple[int, ...]) -> _core.Survey:
    return _core.Survey(question(dtype, edges))
