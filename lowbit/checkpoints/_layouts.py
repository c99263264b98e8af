"""The ways to store a quantized weight that lowbit reads: `LAYOUTS`, at the end of this file.

An entry names the tensors of one weight, and the config's options that it obeys. To read another
layout, add an entry, and put any new keys of its config in `_keys.py`.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import Callable, NamedTuple

import numpy as np

from lowbit._conversion import FLOAT_DTYPES
from lowbit.checkpoints import _grids, _views
from lowbit.checkpoints._declared import Declared
from lowbit.checkpoints._errors import CheckpointError
from lowbit.checkpoints._grids import E8M0_SCALES, FLOAT_SCALES, unknown
from lowbit.checkpoints._keys import OPTIONS, SWAPPED, TILED
from lowbit.checkpoints._safetensors import DTYPES, Stored
from lowbit.checkpoints._weights import Scaling, Weight
from lowbit.formats import E2M1, E2M3, E4M3, Format
from lowbit.quantization._plan import for_rank, least_rank, part_types
from lowbit.quantization._qtensor import assemble, parse_header
from lowbit.quantization._scheme import NAMED_SCHEMES

_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_PACKED_BITS = {"uint8": 8, "int8": 8, "float4_e2m1fn": 4}


def split(name: str) -> tuple[str, str]:
    """The module's name with its dot, and the parameter's."""
    module, dot, leaf = name.rpartition(".")
    return module + dot, leaf


def claim(codes: Stored, free: dict[str, Stored], declared: Declared) -> Weight | None:
    """The weight whose codes these are, if any. Its parts leave `free`."""
    for layout, pattern in _BY_DTYPE[codes.dtype]:
        if match := pattern.fullmatch(codes.name):
            module, leaf = split(codes.name)
            name = "weight" if match[1] is None else match[1]
            parts = [each.format(name=name, module=module, leaf=leaf) for each in layout.companions]
            if all(part in free for part in parts):
                return _read(layout, name, list(map(free.pop, [codes.name, *parts])), declared)
    return None


def _read(layout: Layout, name: str, parts: Sequence[Stored], declared: Declared) -> Weight:
    parts, is_transposed = layout.arrange(declared, parts)
    scaling = layout.read(declared, *parts)
    # A model may mix layouts. Only packed codes have nibbles, and only bytes are put in tiles.
    concerns = {SWAPPED: scaling.element.bits < 8, TILED: scaling.scales.dtype not in FLOAT_SCALES}
    for key in declared.options.difference(layout.options):
        if concerns[key]:
            raise CheckpointError(
                f"the config has {key} = {OPTIONS[key]!r}, which lowbit follows only in ModelOpt's "
                f"NVFP4 layout, and {parts[0]} is in another"
            )
    return Weight(name, parts[0], scaling._replace(transposed=True) if is_transposed else scaling)


def _as_stored(_: Declared, parts: Sequence[Stored]) -> tuple[Sequence[Stored], bool]:
    return parts, False


def _modelopt_order(declared: Declared, parts: Sequence[Stored]) -> tuple[Sequence[Stored], bool]:
    codes, scales, factor = parts
    is_transposed = False
    if codes.dtype == "uint8" and scales.fmt == E4M3 and len(codes.shape) > 1:
        *stack, height, width = codes.shape
        if TILED in declared.options:
            grid = (height, width // 8)
            padded = [-(-size // side) * side for size, side in zip(grid, _views.TILE)]
            if scales.shape != (*stack, *padded):
                raise CheckpointError(
                    f"the config has {TILED} = 'swizzled', and {scales} is not whole tiles of "
                    f"{list(_views.TILE)} for {codes}"
                )
            scales = _views.untiled(scales, *grid)
        elif stack and height % 8 == 0 < height and scales.shape == (*stack, height // 8, width):
            # Experts of [expert, in, out], packed along their inputs.
            codes, scales, is_transposed = _views.transposed(codes), _views.transposed(scales), True
    elif TILED in declared.options:
        raise unknown(codes, scales)
    codes = _views.with_nibbles_swapped(codes) if SWAPPED in declared.options else codes
    return (codes, scales, factor), is_transposed


def _qtensor(_: Declared, codes: Stored, header: Stored, *rest: Stored) -> Scaling:
    size = min(2**10, header.nbytes, *header.shape[-1:])  # Stacked layers have a copy each.
    text = header.read_bytes(0, size).tobytes().decode(errors="replace")
    try:
        scheme, dtype, padding = parse_header(text)
    except ValueError as error:
        raise CheckpointError(f"in {header.name}, {error}") from None
    shape = assemble([np.broadcast_to(np.uint8(0), codes.shape)], scheme, dtype, padding).shape
    applied, types = for_rank(scheme, len(shape)), [(x.shape, x.dtype) for x in (codes, *rest)]
    is_possible = len(shape) >= least_rank(applied) and min(shape, default=0) >= 0
    # Stacked matrices may each have their own single or global scale.
    fitting = [part_types(applied, shape, n) for n in (0, max(len(shape) - 2, 0)) if is_possible]
    is_transposed = codes.name.endswith(".transposed.codes")
    if types not in fitting or (is_transposed and len(shape) < 2):
        raise unknown(codes, rest[0])
    sides = zip(scheme.block or (None, None), (1, 1, *shape)[-2:])
    down, across = (side or size for side, size in sides)
    factors = _checked_factors(rest[1]) if scheme.global_scale else None
    scaling = Scaling(scheme.name, scheme.element, shape, rest[0], (down, across))
    return scaling._replace(transposed=is_transposed, scheme=scheme, factors=factors)


def _gpt_oss(declared: Declared, codes: Stored, scales: Stored) -> Scaling:
    fits = codes.shape == (*scales.shape, 16) and scales.shape
    if not fits or codes.dtype != "uint8" or scales.dtype not in E8M0_SCALES:
        raise unknown(codes, scales)
    shape = (*scales.shape[:-1], scales.shape[-1] * 32)
    # transformers keeps these experts as [expert, in, out] unless they are quantized.
    swap = "gpt_oss" in declared.model_types and codes.name.endswith("_blocks") and len(shape) == 3
    return Scaling("mxfp4", E2M1, shape, scales, (1, 32), transposed=swap)


def _mx(_: Declared, codes: Stored, scales: Stored) -> Scaling:
    if scales.dtype not in E8M0_SCALES or codes.dtype == "int8":
        raise unknown(codes, scales)
    if codes.nbytes == 24 * scales.nbytes > 0 and codes.dtype == "uint8":
        return _packed("mxfp6", E2M3, 32, codes, scales)
    return _packed("mxfp4", E2M1, 32, codes, scales)


def _bare_mxfp4(declared: Declared, codes: Stored, scales: Stored) -> Scaling:
    """Bytes with a scale may be integers, unless its name, its dtype or a config says MX."""
    is_named = scales.name == f"{codes.name}_scale_inv" or declared.has_mxfp4
    if scales.dtype not in (E8M0_SCALES if is_named else ["float8_e8m0fnu"]):
        raise unknown(codes, scales)
    return _packed("mxfp4", E2M1, 32, codes, scales)


def _fp8_with_bare_scale(declared: Declared, codes: Stored, scales: Stored) -> Scaling:
    """Floats that are only called scale may be learnt, unless they are a config's blocks."""
    if scales.dtype not in E8M0_SCALES and not _grids.is_declared_grid(declared, codes, scales):
        raise unknown(codes, scales)
    return _grids.fp8(declared, codes, scales)


def _nvfp4(_: Declared, codes: Stored, scales: Stored, factor: Stored) -> Scaling:
    if scales.fmt != E4M3 or codes.dtype == "int8":
        raise unknown(codes, scales)
    scaling = _packed("nvfp4", E2M1, 16, codes, scales)
    divides = factor.name.endswith("_global_scale")  # ModelOpt's multiplies.
    if factor.dtype in FLOAT_SCALES and math.prod(factor.shape) == 1:
        return scaling._replace(factor=_global_scale(factor, divides), divides=divides)
    # Stacked experts may have one each.
    stack = codes.shape[:-2]
    has_one_each = stack and factor.shape in (stack, (*stack, 1), (*stack, 1, 1))
    if divides or not has_one_each or (codes.dtype, factor.dtype) != ("uint8", "float32"):
        raise unknown(codes, factor)
    factors = _checked_factors(_grids.reshaped(factor, stack))
    return scaling._replace(scheme=NAMED_SCHEMES["nvfp4"], factors=factors)


def _checked_factors(factors: Stored) -> Stored:
    if not all(0 <= each < math.inf for each in factors.read().flat):
        raise CheckpointError(
            f"the global scale {factors.name} is negative or not finite: the file is damaged"
        )
    return factors


def _global_scale(stored: Stored, divides: bool) -> float:
    value = float(stored.read().item())
    if not 0 <= value < math.inf or (divides and value == 0):
        raise CheckpointError(f"the global scale {stored.name} is {value}: the file is damaged")
    return value


def _packed(layout: str, element: Format, side: int, codes: Stored, scales: Stored) -> Scaling:
    bits, scales = _PACKED_BITS.get(codes.dtype), _grids.squeezed(codes, scales)
    has_same_rows = codes.shape and scales.shape and codes.shape[:-1] == scales.shape[:-1]
    if bits is None or not has_same_rows:
        raise unknown(codes, scales)
    if codes.shape[-1] * bits != scales.shape[-1] * side * element.bits:
        raise unknown(codes, scales)
    shape = (*scales.shape[:-1], scales.shape[-1] * side)
    return Scaling(layout, element, shape, scales, (1, side))


class Layout(NamedTuple):
    """One way to store a weight. The first entry whose tensors are all there reads it, or refuses.

    Attributes:
        codes: A pattern for the name of the codes. Its first group is the weight's name.
        companions: The other tensors' names. {module} and {leaf} are the two parts of the codes'.
        read: Takes the `Declared`, the codes and then the companions, in the usual order.
        options: Those keys of a config that `arrange` obeys. With any other, it is refused.
        arrange: Gives the tensors in the usual order, and whether that transposed the weight.
    """

    codes: str
    dtypes: Collection[str]
    companions: tuple[str, ...]
    read: Callable[..., Scaling]
    options: tuple[str, ...] = ()
    arrange: Callable[[Declared, Sequence[Stored]], tuple[Sequence[Stored], bool]] = _as_stored


_ANY = frozenset(DTYPES.values())
_NOT_FLOATS = _ANY.difference(FLOAT_DTYPES)
_CODES = r"(?:(.*?)(?:\.transposed)?\.)?codes"
_QTENSOR = ("{module}header", "{module}stored_scales")
_OF_A_LAYER = ("{name}_scale", "{name}_scale_inv", "{module}scale_{leaf}")
# Stacked experts are a parameter such as down_proj, with a down_proj_weight_scale.
_SCALES = (*_OF_A_LAYER, "{name}_weight_scale", "{name}_weight_scale_inv")
_MODELOPT = (
    *((scale, "{name}_scale_2") for scale in _OF_A_LAYER),
    ("{name}_weight_scale", "{name}_weight_scale_2"),
)
LAYOUTS = (
    # The state_dict of a QTensor.
    Layout(_CODES, _ANY, (*_QTENSOR, "{module}global_scale"), _qtensor),
    Layout(_CODES, _ANY, _QTENSOR, _qtensor),
    # GPT-OSS.
    Layout(r"(.*)_blocks", _NOT_FLOATS, ("{name}_scales",), _gpt_oss),
    Layout(r"(.*)\.blocks", _NOT_FLOATS, ("{name}.scales",), _gpt_oss),
    # compressed-tensors, below 8 bits.
    Layout(r"(.*)_packed", _ANY, ("{name}_scale", "{name}_global_scale"), _nvfp4),
    Layout(r"(.*)_packed", _ANY, ("{name}_scale",), _mx),
    # FP8 from any tool.
    *(Layout(r"(.*)", _FP8, (scale,), _grids.fp8) for scale in _SCALES),
    # ModelOpt's NVFP4.
    *(
        Layout(r"(.*)", _PACKED_BITS, scales, _nvfp4, (SWAPPED, TILED), _modelopt_order)
        for scales in _MODELOPT
    ),
    # MXFP4 under the weight's own name.
    *(Layout(r"(.*)", _PACKED_BITS, (scale,), _bare_mxfp4) for scale in _SCALES),
    # DeepSeek V4.
    Layout(r"((?:.*\.)?weight)", _FP8, ("{module}scale",), _fp8_with_bare_scale),
    Layout(r"((?:.*\.)?weight)", _PACKED_BITS, ("{module}scale",), _bare_mxfp4),
)
_BY_DTYPE = {
    dtype: [(each, re.compile(each.codes, re.DOTALL)) for each in LAYOUTS if dtype in each.dtypes]
    for dtype in _ANY
}
