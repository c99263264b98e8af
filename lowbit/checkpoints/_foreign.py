"""Knows other tools' files by their tensors, so that a refusal can name them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from lowbit._conversion import FLOAT_DTYPES
from lowbit.checkpoints._errors import CheckpointError
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._safetensors import Entry


class _Foreign(NamedTuple):
    """One tensor's name ends in `codes`, and another's has `companion` in its place."""

    name: str
    codes: str
    companion: str
    dtypes: tuple[str, ...] = ()  # Any integers, if there are none.


_QUANTO_CODES = ("int8", "uint8", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2")
_FORMATS = (
    _Foreign("GPTQ", "qweight", "g_idx"),
    _Foreign("SVDQuant (Nunchaku)", "qweight", "wscales"),
    _Foreign("AWQ or GPTQ", "qweight", "qzeros"),
    _Foreign("AWQ or GPTQ", "qweight", "scales"),
    _Foreign("bitsandbytes' int8", "weight", "SCB"),
    _Foreign("bitsandbytes' 4 bits", "weight", "weight.absmax", ("uint8", "bfloat16", "float16")),
    _Foreign("MLX", "weight", "scales", ("uint32",)),
    _Foreign("quanto", "._data", "._scale", _QUANTO_CODES),
    _Foreign("quanto", "._data._data", "._scale"),
    _Foreign("torchao", "_qdata", "_scale", _QUANTO_CODES),
    _Foreign("HQQ", "W_q", "scale"),
    _Foreign("EXL2", "q_weight", "q_scale"),
    _Foreign("EXL3", "trellis", "suh"),
    _Foreign("AQLM", "codes", "codebooks"),
    _Foreign("compressed-tensors' packed integers", "weight_packed", "weight_scale", ("int32",)),
    _Foreign("int8 (W8A8 or W8A16)", "weight", "weight_scale", ("int8",)),
)
_ENDINGS = tuple({each.codes for each in _FORMATS})
# Beside packed floats, these are never wider than 8 bits.
_SCALES = ("scale", "scales", "scale_weight", "weight_scale", "weight_scales", "weight_scale_inv")
_LORA = re.compile(r"(.*?)[._]lora[._](A|B|a|b|down|up|embedding_[AB])(\..*)?", re.DOTALL)
ADAPTER = "a peft or LoRA adapter, which holds only a change to its base model"


def refuse_known(tensors: Mapping[str, Entry], config: JsonObject) -> None:
    for codes in (each for each in tensors.values() if each.name.endswith(_ENDINGS)):
        for known in _FORMATS:
            has_dtype = codes.dtype in known.dtypes if known.dtypes else "int" in codes.dtype
            if has_dtype and codes.name.endswith(known.codes):
                companion = codes.name.removesuffix(known.codes) + known.companion
                if companion in tensors and tensors[companion].dtype != "float8_e8m0fnu":
                    raise _refusal(f"{codes} with {companion}", known.name)
    for codes in filter(_is_integer_matrix, tensors.values()):
        module = codes.name[: codes.name.rfind(".") + 1]
        scales = filter(None, (tensors.get(module + leaf) for leaf in _SCALES))
        if scale := next((each for each in scales if each.dtype in FLOAT_DTYPES), None):
            raise _refusal(f"{codes} with {scale}", "an integer quantization (int8 or int4)")
    settings = config.get("quantization")
    if isinstance(settings, dict) and "bits" in settings and "quantization_config" in config:
        raise _refusal("by its config, the model", "MLX")


def _is_integer_matrix(tensor: Entry) -> bool:
    is_weight = tensor.name.rpartition(".")[2] in ("weight", "qweight", "weight_packed")
    return is_weight and "int" in tensor.dtype and len(tensor.shape) > 1


def _refusal(what: str, tool: str) -> CheckpointError:
    return CheckpointError(
        f"{what} is in the format of {tool}, which is no layout that lowbit reads: convert the "
        "unquantized model, or dequantize this one with the tool that made it"
    )


def is_adapter(matrices: Collection[str]) -> bool:
    """Whether most are low-rank factors, of weights that are not there."""
    layers = [match[1] for match in map(_LORA.fullmatch, matrices) if match]
    bases = {f"{layer}{part}.weight" for layer in layers for part in ("", ".base_layer")}
    return 2 * len(layers) > len(matrices) and bases.isdisjoint(matrices)
