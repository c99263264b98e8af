"""What a checkpoint says of its own quantization, in all the places where tools say it."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from lowbit.checkpoints import _configs, _files, _keys
from lowbit.checkpoints._errors import CheckpointError, brief
from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._safetensors import Stored
from lowbit.checkpoints._source import MODELOPT_CONFIG, Source

COMFY_MARKER = "comfy_quant"  # A tensor of JSON, beside a layer's weight.
_COMFY_KEY = "_quantization_metadata"

Configs = dict[str, JsonObject]  # Each by the words that name it in a message.


class Declared(NamedTuple):
    """All that the configs settle about the tensors.

    Attributes:
        blocks: The block shapes that they name.
        is_weights_only: Whether they rule out stored scales for activations and the cache.
        options: Those of `_keys.OPTIONS` that are set.
        ranks: For how many tensor-parallel ranks a fused weight may have been cut up.
        is_own: Whether lowbit wrote it.
        has_mxfp4: Whether they say that some weights are MXFP4.
        is_pruned: Whether they alone say how many experts each layer has.
        wide_layers: The names, or patterns, of layers that are not quantized.
    """

    model_types: list[str]
    is_quantized: bool = False
    blocks: tuple[tuple[int, int], ...] = ()
    is_weights_only: bool = False
    options: frozenset[str] = frozenset()
    ranks: int = 1
    is_own: bool = False
    has_mxfp4: bool = False
    is_pruned: bool = False
    wide_layers: frozenset[str] = frozenset()


def find_configs(
    source: Source, config: JsonObject, metadata: Mapping[str, str], has_codes: bool, where: str
) -> Configs:
    """Beside plain floats, or a config of lowbit's, what other tools have left is stale."""
    parts = _configs.parts(_own_config(metadata, where) or config)
    found: dict[str, object] = {}
    for part in parts:
        for key in _configs.CONFIG_KEYS:
            if part.get(key):
                found[f"{'another' if found else 'the'} {key} of {where}"] = part[key]
    if has_codes and not any(map(_is_own, found.values())):
        path, key = source.folder / MODELOPT_CONFIG, _configs.CONFIG_KEYS[0]
        if source.owns_folder and os.path.lexists(path):
            found[str(path)] = _files.read_json(path, unique=True)
        if key in metadata:
            what = f"the {key} in the metadata of {where}"
            found[what] = _files.parse_json(metadata[key].encode(), what)
        comfy = _comfy_metadata(metadata, where)
        if "quant_algo" in comfy or "quant_method" in comfy:
            found[f"{_COMFY_KEY} in {where}"] = comfy  # SGLang keeps its config under this key.
        index = _configs.index_metadata(source.rest_of_index)
        found.update(_loose_options([*parts, metadata, comfy, index], where))
    return {what: _as_object(value, what) for what, value in found.items()}


def _loose_options(places: Iterable[Mapping[str, object]], where: str) -> Configs:
    """Those that stand by themselves, outside a quantization config. Metadata holds only text."""
    found: Configs = {}
    for place in places:
        for key in _keys.OPTIONS.keys() & place.keys():
            value = {"true": True, "false": False}.get(str(place[key]).lower(), place[key])
            found[f"the setting {key} = {brief(value)} of {where}"] = {key: value}
    return found


def _comfy_metadata(metadata: Mapping[str, str], where: str) -> JsonObject:
    return _files.parse_json(metadata.get(_COMFY_KEY, "{}").encode(), f"{_COMFY_KEY} in {where}")


def _own_config(metadata: Mapping[str, str], where: str) -> JsonObject | None:
    if _configs.OWN_KEY not in metadata:
        return None
    own = _files.parse_json(metadata[_configs.OWN_KEY].encode(), f"lowbit's metadata in {where}")
    if own.get("version") != _configs.OWN_VERSION:
        raise CheckpointError(
            f"{where} has lowbit metadata of version {brief(own.get('version'))}, and this "
            f"lowbit reads version {_configs.OWN_VERSION}: upgrade it"
        )
    return own


def _is_own(config: object) -> bool:
    """compressed-tensors itself always adds its version."""
    if not isinstance(config, dict) or "version" in config:
        return False
    return config.get("quant_method") == "compressed-tensors" and config.get("dequantize") is True


def _as_object(value: object, what: str) -> JsonObject:
    if not isinstance(value, dict):
        raise CheckpointError(f"{what} must be an object, got {brief(value)}")
    return value


def _section(parent: JsonObject, key: str, what: str) -> JsonObject:
    return _as_object(parent.get(key) or {}, f"in {what}, {key}")


def _settings(configs: Configs) -> list[tuple[str, JsonObject]]:
    return [
        (what, section)
        for what, config in configs.items()
        for section in (config, *(_section(config, key, what) for key in _keys.WRAPPERS))
    ]


def check_methods(configs: Configs, where: str) -> None:
    for what, settings in _settings(configs):
        method = settings.get("quant_method")
        if method is not None and _keys.plain(method) not in _keys.METHODS:
            raise CheckpointError(
                f"{where} is quantized by {brief(method)}, which lowbit doesn't read (it reads "
                f"{', '.join(_keys.METHODS)}): convert the unquantized model"
            )
        sparsity = _section(settings, "sparsity_config", what).get("format", "dense")
        if settings.get("transform_config") or sparsity != "dense":
            raise CheckpointError(
                f"{what} has a transform_config or a sparse format, which lowbit can't undo"
            )


def declared(configs: Configs, config: JsonObject, index: JsonObject) -> Declared:
    """`index` is the metadata of the index."""
    settings = _settings(configs)
    groups = [group for what, each in settings for group in _groups(each, what)]
    has_cache = any(
        each.get(key) for _, each in settings for key in ("kv_cache_scheme", "kv_cache_quant_algo")
    )
    is_own = any(map(_is_own, configs.values()))
    lists = (each.get(key) for _, each in settings for key in _keys.WIDE_LAYERS)
    return Declared(
        model_types=_configs.model_types(config),
        is_quantized=bool(configs),
        blocks=next(filter(None, (_blocks(each, what) for what, each in settings)), ()),
        is_weights_only=bool(groups) and not has_cache and not any(map(_is_calibrated, groups)),
        options=options(configs),
        ranks=1 if is_own else _ranks(config, [index, *configs.values(), config]),
        is_own=is_own,
        has_mxfp4=any(
            "mxfp4" in str(each.get(key)).lower()
            for _, each in settings
            for key in ("quant_algo", "store_dtype")
        ),
        is_pruned=any(each.get(_keys.PRUNED) for _, each in settings),
        wide_layers=frozenset(str(x) for each in lists if isinstance(each, list) for x in each),
    )


def options(configs: Configs) -> frozenset[str]:
    found = set()
    for key, value in _keys.OPTIONS.items():
        said = {
            _keys.plain(each[key]) == value: what
            for what, each in _settings(configs)
            if each.get(key) is not None
        }
        if len(said) > 1:
            raise CheckpointError(f"{said[True]} and {said[False]} disagree on {key}")
        found |= {key} if True in said else set()
    return frozenset(found)


def _groups(settings: JsonObject, what: str) -> list[JsonObject]:
    groups = _section(settings, "config_groups", what).values()
    return [group if isinstance(group, dict) else {} for group in groups]


def _is_calibrated(group: JsonObject) -> bool:
    sides = (group.get(f"{side}_activations") for side in ("input", "output"))
    return any(isinstance(each, dict) and each.get("dynamic") is not True for each in sides)


def _blocks(settings: JsonObject, what: str) -> tuple[tuple[int, int], ...]:
    blocks, sizes = [settings.get("weight_block_size")], [settings.get("group_size")]
    for group in _groups(settings, what):
        weights = _section(group, "weights", what)
        blocks.append(weights.get("block_structure"))
        sizes.append(weights.get("group_size"))
    if _keys.plain(settings.get("quant_algo")) in ("fp8_pb", "fp8_pb_wo", "fp8_block_scales"):
        blocks.append([sizes.pop(0) or 128] * 2)
    elif _keys.plain(settings.get("quant_algo")) not in (None, "mxfp8"):
        sizes.pop(0)  # It is that of the 4-bit layers, whose shapes show it.
    # To auto-round, a group of 0 is the whole tensor, and one with two sides is a block.
    sizes = [size for size in sizes if size not in (None, -1, 0)]
    blocks += [size if isinstance(size, list) else [1, size] for size in sizes]
    return tuple(sorted({_block(block, what) for block in blocks if block is not None}))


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


def _ranks(config: JsonObject, places: list[JsonObject]) -> int:
    counts = [place.get("tp_size") for place in places]
    for part in _configs.parts(config):
        is_mimo = str(part.get("model_type")).startswith("mimo_v2")
        if is_mimo or part.get("attention_projection_layout") == "fused_qkv":
            counts.append(part.get("num_key_value_heads"))
    numbers = (each for each in counts if isinstance(each, (int, float)))
    return next((int(each) for each in numbers if each > 1 and each % 1 == 0), 1)


def check_comfy_formats(tensors: Iterable[Stored], metadata: Mapping[str, str], where: str) -> None:
    """ComfyUI's block formats have ModelOpt's names, with scales and nibbles in another order."""
    what = f"{_COMFY_KEY} in {where}"
    layers = list(_section(_comfy_metadata(metadata, where), "layers", what).values())
    for marker in (each for each in tensors if each.name.rpartition(".")[2] == COMFY_MARKER):
        text = marker.read_bytes(0, 2**16).tobytes()
        layers.append(_files.parse_json(text, f"{marker.name} in {where}"))
    for layer in layers:
        settings = layer if isinstance(layer, dict) else {"format": layer}
        if settings.get("format") not in _keys.COMFY_FORMATS:
            raise CheckpointError(
                f"{where} has ComfyUI's format {brief(settings.get('format'))}, and of ComfyUI's "
                "formats lowbit reads only FP8"
            )
        _keys.check_comfy(settings, f"ComfyUI's description of a layer in {where}")
