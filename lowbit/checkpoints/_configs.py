"""What a checkpoint says of its own quantization, and what a converted one is made to say."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lowbit.checkpoints import _files
from lowbit.checkpoints._errors import CheckpointError, brief
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._safetensors import Stored

# Under this key of a file's metadata, a quantized file with no config.json beside it has
# {"version": 1, "quantization_config": ...}. Files in the wild hold it: a change is a new version.
_OWN_KEY = "lowbit"
_OWN_VERSION = 1
COMFY_MARKER = "comfy_quant"  # A tensor of JSON, beside a layer's weight.
_COMFY_KEY = "_quantization_metadata"
_CONFIG_KEYS = ("quantization_config", "compression_config")
_METHODS = ("compressed-tensors", "fp8", "mxfp8", "fbgemm_fp8", "mxfp4", "modelopt")


class Declared(NamedTuple):
    """What a config says. `blocks` are the block shapes that it names."""

    model_types: list[str]
    is_quantized: bool
    blocks: list[tuple[int, int]]
    is_weights_only: bool = False


def declared(config: JsonObject, metadata: Mapping[str, str], where: str) -> Declared:
    found = _quantization_config(config, metadata, where)
    if found is None:
        return Declared(model_types(config), False, [])
    what = f"the quantization_config of {where}"
    if not isinstance(found, dict):
        raise CheckpointError(f"{what} must be an object, got {brief(found)}")
    method = found.get("quant_method")
    if method is not None and method not in _METHODS:
        raise CheckpointError(
            f"{where} is quantized by {brief(method)}, which lowbit doesn't read: it reads "
            f"{', '.join(_METHODS)}"
        )
    sparsity = _section(found, "sparsity_config", what).get("format", "dense")
    if found.get("transform_config") or sparsity != "dense":
        raise CheckpointError(
            f"{what} has a transform_config or a sparse format, which lowbit can't undo"
        )
    blocks = [found.get("weight_block_size")]
    groups = _section(found, "config_groups", what)
    is_weights_only = bool(groups) and not found.get("kv_cache_scheme")
    for group in groups.values():
        group = group if isinstance(group, dict) else {}
        is_weights_only &= not (group.get("input_activations") or group.get("output_activations"))
        weights = _section(group, "weights", what)
        size = weights.get("group_size")
        blocks += [weights.get("block_structure"), None if size in (None, -1) else [1, size]]
    shapes = {_block(block, what) for block in blocks if block is not None}
    return Declared(model_types(config), True, sorted(shapes), is_weights_only)


def _quantization_config(config: JsonObject, metadata: Mapping[str, str], where: str) -> object:
    if _OWN_KEY in metadata:
        own = _files.parse_json(metadata[_OWN_KEY].encode(), f"lowbit's metadata in {where}")
        if own.get("version") != _OWN_VERSION:
            raise CheckpointError(
                f"{where} has lowbit metadata of version {brief(own.get('version'))}, and this "
                f"lowbit reads version {_OWN_VERSION}: upgrade it"
            )
        config = own
    found = (part.get(key) for part in _parts(config) for key in _CONFIG_KEYS)
    return next(filter(None, found), None)


def _parts(config: JsonObject) -> list[JsonObject]:
    """A config, and those of the model's text, vision and other parts."""
    return [config, *[value for value in config.values() if isinstance(value, dict)]]


def _section(parent: JsonObject, key: str, what: str) -> JsonObject:
    section = parent.get(key) or {}
    if not isinstance(section, dict):
        raise CheckpointError(f"in {what}, {key} must be an object, got {brief(section)}")
    return section


def _block(block: object, what: str) -> tuple[int, int]:
    if isinstance(block, str):  # Older compressed-tensors wrote "128x128".
        block = [int(s) if s.isdecimal() and len(s) < 10 else s for s in block.split("x")]
    if isinstance(block, list):  # Some editors write 128.0.
        block = [int(s) if isinstance(s, float) and s.is_integer() else s for s in block]
    if not isinstance(block, list) or not _files.are_sizes(block, [2]):
        raise CheckpointError(
            f"{what} has the impossible block size {brief(block)}: it takes two whole numbers"
        )
    if 0 in block:
        raise CheckpointError(f"{what} has the empty block size {block}")
    return block[0], block[1]


def check_comfy_formats(tensors: Iterable[Stored], metadata: Mapping[str, str], where: str) -> None:
    """ComfyUI's block formats have ModelOpt's names, with scales and nibbles in another order."""
    layers: list[object] = []
    if _COMFY_KEY in metadata:
        what = f"{_COMFY_KEY} in {where}"
        parsed = _files.parse_json(metadata[_COMFY_KEY].encode(), what)
        layers += _section(parsed, "layers", what).values()
    for marker in (each for each in tensors if each.name.rpartition(".")[2] == COMFY_MARKER):
        text = marker.read_bytes(0, 2**16).tobytes()
        layers.append(_files.parse_json(text, f"{marker.name} in {where}"))
    for layer in layers:
        fmt = layer.get("format") if isinstance(layer, dict) else layer
        if fmt not in ("float8_e4m3fn", "float8_e5m2"):
            raise CheckpointError(
                f"{where} has ComfyUI's format {brief(fmt)}, and of ComfyUI's formats lowbit "
                "reads only FP8"
            )


def model_types(config: JsonObject) -> list[str]:
    """That of the whole model first."""
    found = (part.get("model_type") for part in _parts(config))
    return [each for each in found if isinstance(each, str) and each]


def model_dtype(config: JsonObject) -> str:
    """The dtype for weights that were quantized and are no longer."""
    found = (part.get(key) for part in _parts(config) for key in ("dtype", "torch_dtype"))
    known = (str(each) for each in found if each in ("bfloat16", "float16", "float32"))
    return next(known, "bfloat16")


def new_config(
    config: JsonObject, dtype: str | None, quantization: JsonObject | None
) -> JsonObject:
    def updated(part: JsonObject) -> JsonObject:
        return {
            key: dtype if dtype and key in ("dtype", "torch_dtype") and value else value
            for key, value in part.items()
            if key not in _CONFIG_KEYS
        }

    result: JsonObject = {
        key: updated(value) if isinstance(value, dict) else value
        for key, value in updated(config).items()
    }
    return result if quantization is None else {**result, _CONFIG_KEYS[0]: quantization}


def new_metadata(metadata: Mapping[str, str], quantization: JsonObject | None) -> dict[str, str]:
    stale = (_OWN_KEY, _COMFY_KEY, "modelspec.hash_sha256")
    # transformers 4 refuses a file whose metadata has no format.
    result = {"format": "pt", **{key: text for key, text in metadata.items() if key not in stale}}
    if quantization is not None:
        result[_OWN_KEY] = json.dumps({"version": _OWN_VERSION, _CONFIG_KEYS[0]: quantization})
    return result
