"""Tells from names, dtypes and shapes which stored tensors make up each weight.

Nothing is guessed: a tensor that looks like part of a quantized weight is understood, or an error.

Given fc.weight (FP8), fc.weight_scale and fc.bias, all three start out *free*. The FP8 codes
*claim* the scale that is named after them, and the two are one weight. fc.bias stays free, and is a
weight by itself. Had fc.qzeros stayed free too, it would be a *stray*, and the file refused.

To read another layout, add an entry to `LAYOUTS`, at the end of this file.
"""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Callable, NamedTuple

import numpy as np

from lowbit._conversion import FLOAT_DTYPES
from lowbit.checkpoints._configs import COMFY_MARKER, Declared
from lowbit.checkpoints._errors import CheckpointError
from lowbit.checkpoints._safetensors import DTYPES, Entry, Stored
from lowbit.checkpoints._weights import Scaling, Weight
from lowbit.formats import E2M1, E2M3, E4M3, Format
from lowbit.quantization._plan import for_rank, least_rank, part_types
from lowbit.quantization._qtensor import assemble, parse_header

_FLOAT_SCALES = ("float32", "bfloat16", "float16")
_E8M0_SCALES = ("uint8", "float8_e8m0fnu")
_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_PACKED_BITS = {"uint8": 8, "int8": 8, "float4_e2m1fn": 4}
_USUAL_SIDE = 128

_FOR_ACTIVATIONS = re.compile(
    r"(input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)|scale_input"
    r"|input_scale_ub|(gate_up|gate|up|down)_proj_(input|activation)_scale"
)
_FOR_QUANTIZING = re.compile(
    r"scal(?!ar)|zero_?point|qzeros|a(bs)?max|g_idx|codebook|quant|^SCB$|^weight_", re.I
)
_FOR_CODES = re.compile(r"weight|packed|blocks|codes|kernel|(?<![a-z])[qw](?![a-z])", re.I)
_FOR_A_WEIGHT = re.compile(r"weight_(global_)?(scale|zero_point|packed)|^scale_weight$|^qweight$")
_ANY_SCALE = re.compile(r"(?<![a-z])scal(es?|ing)(?![a-z])", re.I)
_NORM = re.compile(r"norm|(?<![a-z])ln", re.I)  # Flux and others call a norm's weight its scale.
_ORDINARY = re.compile(r"logit_scale|layer_scale|scale_shift_table")


def split(name: str) -> tuple[str, str]:
    """The module's name with its dot, and the parameter's."""
    module, dot, leaf = name.rpartition(".")
    return module + dot, leaf


def find_weights(
    tensors: Mapping[str, Stored], declared: Declared, is_partial: bool
) -> tuple[list[Weight], list[str]]:
    """The weights in stored order, and the names of the scales that are for activations."""
    free = dict(tensors)
    scaled = {}
    for stored in tensors.values():
        if stored.name in free and (weight := _claim(stored, free, declared)):
            scaled[stored.name] = weight
    for weight in scaled.values():
        if weight.name != weight.stored.name and weight.name in tensors:
            raise CheckpointError(f"both {weight.name} and {weight.stored.name} hold one weight")

    for_activations = _activation_scales(free, tensors, scaled, declared)
    markers = [name for name in free if split(name)[1] in ("scaled_fp8", COMFY_MARKER)]
    for name in (*for_activations, *markers):
        del free[name]
    if found := strays(list(free.values()), tensors.values()):
        raise CheckpointError(
            f"{found[0]} looks like a scale or another part of a quantized weight, in no layout "
            "that lowbit reads, or the rest of that weight is missing"
        )
    for stored in free.values():
        _check_unscaled(stored, declared, is_partial)
    kept = [each for name, each in tensors.items() if name in scaled or name in free]
    weights = [scaled.get(each.name) or Weight(each.name, each) for each in kept]
    if len({weight.name for weight in weights}) < len(weights):
        raise CheckpointError("a weight is stored twice, in two layouts")
    return weights, for_activations


def _activation_scales(
    free: Mapping[str, Stored],
    tensors: Mapping[str, Stored],
    scaled: Iterable[str],
    declared: Declared,
) -> list[str]:
    """Away from a quantized layer, a q_scale may also be a parameter that the model has learnt."""
    layers = {split(name)[0] for name in scaled}
    is_quantized = bool(layers) or any(map(_is_float_codes, tensors.values()))

    def is_likely(stored: Stored) -> bool:
        is_expected = declared.is_quantized or (is_quantized and math.prod(stored.shape) == 1)
        return split(stored.name)[0] in layers or (is_expected and not declared.is_weights_only)

    named = (each for each in free.values() if _FOR_ACTIVATIONS.fullmatch(split(each.name)[1]))
    return [stored.name for stored in named if is_likely(stored)]


def needs_a_scale(tensor: Entry) -> bool:
    """Whether, in a quantized model, it can only be the codes of a weight."""
    is_packed = tensor.dtype == "uint8" and tensor.name.endswith(("weight", "_blocks", ".blocks"))
    return _is_float_codes(tensor) or (is_packed and len(tensor.shape) > 1)


def _is_float_codes(tensor: Entry) -> bool:
    return len(tensor.shape) > 1 and tensor.fmt is not None and tensor.dtype not in FLOAT_DTYPES


def _is_codes(tensor: Entry) -> bool:
    """Whether it could be a quantized matrix. Integers may well be indices or masks."""
    is_integer = len(tensor.shape) > 1 and "int" in tensor.dtype
    return _is_float_codes(tensor) or (is_integer and bool(_FOR_CODES.search(tensor.name)))


def _claim(codes: Stored, free: dict[str, Stored], declared: Declared) -> Weight | None:
    """The weight whose codes these are, if any. Its parts leave `free`."""
    for layout, pattern in zip(LAYOUTS, _PATTERNS):
        if codes.dtype in layout.dtypes and (match := pattern.fullmatch(codes.name)):
            module, leaf = split(codes.name)
            name = "weight" if match[1] is None else match[1]
            parts = [each.format(name=name, module=module, leaf=leaf) for each in layout.companions]
            if all(part in free for part in parts):
                scaling = layout.read(declared, *map(free.pop, [codes.name, *parts]))
                _claim_redundant(name, scaling, free)
                return Weight(name, codes, scaling)
    return None


def _claim_redundant(name: str, scaling: Scaling, free: dict[str, Stored]) -> None:
    """compressed-tensors has at times written a symmetric weight's zero point, and its shape."""
    zeros, shape = free.get(f"{name}_zero_point"), free.get(f"{name}_shape")
    if zeros is not None and not zeros.read_bytes(0, zeros.nbytes).any():
        del free[zeros.name]
    is_shape = shape is not None and shape.dtype in ("int32", "int64") and shape.shape == (2,)
    if shape is not None and is_shape and tuple(shape.read().tolist()) == scaling.shape:
        del free[shape.name]


def _unknown(codes: Stored, scales: Stored) -> CheckpointError:
    return CheckpointError(f"{codes} with the scale {scales} is no layout that lowbit reads")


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
        raise _unknown(codes, rest[0])
    sides = zip(scheme.block or (None, None), (1, 1, *shape)[-2:])
    down, across = (side or size for side, size in sides)
    factors = rest[1] if scheme.global_scale else None
    if factors is not None and not all(0 <= each < math.inf for each in factors.read().flat):
        raise CheckpointError(f"the global scale {factors.name} is not one: the file is damaged")
    scaling = Scaling(scheme.name, scheme.element, shape, rest[0], (down, across))
    return scaling._replace(transposed=is_transposed, scheme=scheme, factors=factors)


def _gpt_oss(declared: Declared, codes: Stored, scales: Stored) -> Scaling:
    fits = codes.shape == (*scales.shape, 16) and scales.shape
    if not fits or codes.dtype != "uint8" or scales.dtype not in _E8M0_SCALES:
        raise _unknown(codes, scales)
    shape = (*scales.shape[:-1], scales.shape[-1] * 32)
    # transformers keeps these experts as [expert, in, out] unless they are quantized.
    swap = "gpt_oss" in declared.model_types and codes.name.endswith("_blocks") and len(shape) == 3
    return Scaling("mxfp4", E2M1, shape, scales, (1, 32), transposed=swap)


def _mx(_: Declared, codes: Stored, scales: Stored) -> Scaling:
    if scales.dtype not in _E8M0_SCALES or codes.dtype == "int8":
        raise _unknown(codes, scales)
    if codes.nbytes == 24 * scales.nbytes > 0 and codes.dtype == "uint8":
        return _packed("mxfp6", E2M3, 32, codes, scales)
    return _packed("mxfp4", E2M1, 32, codes, scales)


def _bare_mxfp4(_: Declared, codes: Stored, scales: Stored) -> Scaling:
    """Under another name than _scale_inv, bytes with a scale may as well be integers."""
    if scales.name != f"{codes.name}_scale_inv" or scales.dtype not in _E8M0_SCALES:
        raise _unknown(codes, scales)
    return _packed("mxfp4", E2M1, 32, codes, scales)


def _nvfp4(_: Declared, codes: Stored, scales: Stored, factor: Stored) -> Scaling:
    if scales.fmt != E4M3 or codes.dtype == "int8":
        raise _unknown(codes, scales)
    if factor.dtype not in _FLOAT_SCALES or math.prod(factor.shape) != 1:
        raise _unknown(codes, factor)
    divides = factor.name.endswith("_global_scale")  # ModelOpt's multiplies.
    value = _global_scale(factor, divides)
    return _packed("nvfp4", E2M1, 16, codes, scales)._replace(factor=value, divides=divides)


def _global_scale(stored: Stored, divides: bool) -> float:
    value = float(stored.read().item())
    if not 0 <= value < math.inf or (divides and value == 0):
        raise CheckpointError(f"the global scale {stored.name} is {value}: the file is damaged")
    return value


def _packed(layout: str, element: Format, side: int, codes: Stored, scales: Stored) -> Scaling:
    bits = _PACKED_BITS.get(codes.dtype)
    has_same_rows = codes.shape and scales.shape and codes.shape[:-1] == scales.shape[:-1]
    if bits is None or not has_same_rows:
        raise _unknown(codes, scales)
    if codes.shape[-1] * bits != scales.shape[-1] * side * element.bits:
        raise _unknown(codes, scales)
    shape = (*scales.shape[:-1], scales.shape[-1] * side)
    return Scaling(layout, element, shape, scales, (1, side))


def _fp8(declared: Declared, codes: Stored, scales: Stored) -> Scaling:
    if codes.fmt is None or scales.dtype not in (*_FLOAT_SCALES, *_E8M0_SCALES):
        raise _unknown(codes, scales)
    sizes = (1, 1, *codes.shape)[-2:]
    if math.prod(scales.shape) == 1:
        grid: tuple[int, ...] = (1, 1)
    elif len(codes.shape) > 1 and scales.shape in (codes.shape[:-1], codes.shape[:-2]):
        grid = (sizes[0], 1) if scales.shape == codes.shape[:-1] else (1, 1)
    elif len(scales.shape) == len(codes.shape) > 1 and scales.shape[:-2] == codes.shape[:-2]:
        grid = scales.shape[-2:]
    else:
        raise _unknown(codes, scales)

    if all(count in (1, size) for count, size in zip(grid, sizes)):
        down, across = (max(size, 1) if count == 1 else 1 for count, size in zip(grid, sizes))
    else:
        down, across = _block_shape(codes, scales, declared)
    if grid == (1, 1):
        layout = "fp8"
    elif (down, across) == (1, 32) and scales.dtype in _E8M0_SCALES:
        layout = "mxfp8"
    else:
        layout = "fp8_row" if down == 1 and grid[1] == 1 else "fp8_block"
    layout += "" if codes.fmt == E4M3 else f" ({codes.fmt})"
    return Scaling(layout, codes.fmt, codes.shape, scales, (down, across))


def _block_shape(codes: Stored, scales: Stored, declared: Declared) -> tuple[int, int]:
    """The last blocks may be ragged, so that many block shapes give the same grid of scales."""
    (height, width), grid = codes.shape[-2:], scales.shape[-2:]
    fitting = {
        (min(down, max(height, 1)), min(across, max(width, 1)))
        for down, across in declared.blocks
        if (-(-height // down), -(-width // across)) == grid
    }
    if len(fitting) == 1:
        return fitting.pop()
    if not fitting and scales.dtype in _E8M0_SCALES and (height, width) == (grid[0], grid[1] * 32):
        return 1, 32
    if not declared.blocks and (height, width) == tuple(count * _USUAL_SIDE for count in grid):
        return _USUAL_SIDE, _USUAL_SIDE
    if not declared.blocks:
        raise CheckpointError(
            f"the block size of {codes} doesn't follow from {scales}: read it from a folder whose "
            "config.json has a quantization_config with the weight_block_size"
        )
    raise CheckpointError(
        f"{codes} with the scale {scales} fits {'several' if fitting else 'none'} of the config's "
        f"block sizes {[list(block) for block in declared.blocks]}"
    )


def strays(free: Sequence[Entry], tensors: Iterable[Entry]) -> list[Entry]:
    """Those of the unclaimed tensors that look like parts of a quantized weight.

    Ordinary parameters may be called scale, but not beside codes, or after a weight.
    """
    homes = set()
    for codes in filter(_is_codes, tensors):
        homes |= {split(codes.name)[0], f"{codes.name}."}
    # If some codes have no scale, theirs could be anywhere.
    any_unscaled = any(map(_is_float_codes, free))

    def is_stray(tensor: Entry) -> bool:
        module, leaf = split(tensor.name)
        parent, child = split(module[:-1])
        is_near = module in homes or (parent in homes and "quant" in child)
        return not _ORDINARY.search(tensor.name) and bool(
            _FOR_A_WEIGHT.search(leaf)
            or (is_near and _FOR_QUANTIZING.search(leaf))
            or (any_unscaled and _ANY_SCALE.search(tensor.name) and not _NORM.search(module))
            or (tensor.dtype == "uint8" and leaf.endswith("blocks") and tensor.shape[-1:] == (16,))
        )

    return list(filter(is_stray, free))


def _check_unscaled(stored: Stored, declared: Declared, is_partial: bool) -> None:
    if stored.fmt is not None and stored.fmt.bits == 6:
        raise CheckpointError(f"{stored} can't be read: safetensors leaves its bit order open")
    if needs_a_scale(stored) and (is_partial or declared.is_quantized):
        reason = (
            "which may be in another shard: name the model's folder"
            if is_partial
            else "though the config says that the model is quantized"
        )
        raise CheckpointError(f"{stored} has no scale, {reason}")


class Layout(NamedTuple):
    """One way to store a weight. The first entry whose tensors are all there reads it, or refuses.

    Attributes:
        codes: A pattern for the name of the codes. Its first group is the weight's name.
        companions: The other tensors' names. {module} and {leaf} are the two parts of the codes'.
        read: Takes the `Declared`, the codes and then the companions.
    """

    codes: str
    dtypes: Collection[str]
    companions: tuple[str, ...]
    read: Callable[..., Scaling]


_ANY = frozenset(DTYPES.values())
_NOT_FLOATS = _ANY.difference(FLOAT_DTYPES)
_CODES = r"(?:(.*?)(?:\.transposed)?\.)?codes"
_QTENSOR = ("{module}header", "{module}stored_scales")
_SCALE_NAMES = ("{name}_scale", "{name}_scale_inv", "{module}scale_{leaf}")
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
    # Codes under the weight's own name: FP8, ModelOpt's NVFP4, and MXFP4.
    *(Layout(r"(.*)", _FP8, (scale,), _fp8) for scale in _SCALE_NAMES),
    *(Layout(r"(.*)", _PACKED_BITS, (scale, "{name}_scale_2"), _nvfp4) for scale in _SCALE_NAMES),
    *(Layout(r"(.*)", _PACKED_BITS, (scale,), _bare_mxfp4) for scale in _SCALE_NAMES),
)
_PATTERNS = [re.compile(layout.codes, re.DOTALL) for layout in LAYOUTS]
