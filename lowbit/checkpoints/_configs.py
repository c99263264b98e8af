"""What a model's config says of the model, and what a converted one is made to say."""

from __future__ import annotations

import json
import re
from collections.abc import Container, Mapping

from lowbit.checkpoints._files import JsonObject
from lowbit.checkpoints._keys import OPTIONS

# Under this key of a file's metadata, a quantized file with no config.json beside it has
# {"version": 1, "quantization_config": ...}. Files in the wild hold it: a change is a new version.
OWN_KEY = "lowbit"
OWN_VERSION = 1
CONFIG_KEYS = ("quantization_config", "compression_config")
_STALE_IN_CONFIG = (*CONFIG_KEYS, *OPTIONS, "expert_dtype")
# Metadata that describes the old bytes. Keys that start with ss_ tell how a model was trained.
_STALE_METADATA = re.compile(
    r"(?!ss_)(.*[._-])?(quant\w*|compress\w*|(mx|nv)?fp[468]\w*|precision|dtype)([._-].*)?"
    rf"|{OWN_KEY}|modelspec\.hash_sha256|sshs_\w+_hash|save_format|scale_fmt|weight_block_size"
    rf"|{'|'.join(OPTIONS)}|group_size",
    re.I,
)


def parts(config: JsonObject) -> list[JsonObject]:
    """A config, and those of the model's text, vision and other parts."""
    inner = (value for key, value in config.items() if key not in CONFIG_KEYS)
    return [config, *[value for value in inner if isinstance(value, dict)]]


def model_types(config: JsonObject) -> list[str]:
    """That of the whole model first."""
    found = (part.get("model_type") for part in parts(config))
    return [each for each in found if isinstance(each, str) and each]


def model_dtype(config: JsonObject) -> str:
    """The dtype for weights that were quantized and are no longer."""
    found = (part.get(key) for part in parts(config) for key in ("dtype", "torch_dtype"))
    known = (str(each) for each in found if each in ("bfloat16", "float16", "float32"))
    return next(known, "bfloat16")


def new_config(
    config: JsonObject, dtype: str | None, quantization: JsonObject | None
) -> JsonObject:
    def updated(part: JsonObject) -> JsonObject:
        return {
            key: dtype if dtype and key in ("dtype", "torch_dtype") and value else value
            for key, value in part.items()
            if not _is_stale_in_config(key, value)
        }

    result: JsonObject = {
        key: updated(value) if isinstance(value, dict) else value
        for key, value in updated(config).items()
    }
    return result if quantization is None else {**result, CONFIG_KEYS[0]: quantization}


def new_metadata(
    metadata: Mapping[str, str], tensors: Container[str], quantization: JsonObject | None
) -> dict[str, str]:
    """An entry whose value names a tensor says that two are tied, whatever their names."""
    kept = {key: text for key, text in metadata.items() if text in tensors or not _is_stale(key)}
    result = {"format": "pt", **kept}  # transformers 4 refuses a file whose metadata has no format.
    if quantization is not None:
        result[OWN_KEY] = json.dumps({"version": OWN_VERSION, CONFIG_KEYS[0]: quantization})
    return result


def new_index(index: JsonObject, places: Mapping[str, str], nbytes: int) -> JsonObject:
    metadata = {key: value for key, value in index_metadata(index).items() if not _is_stale(key)}
    return {
        **{key: value for key, value in index.items() if not _is_stale(key)},
        "metadata": {**metadata, "total_size": nbytes},
        "weight_map": dict(sorted(places.items())),
    }


def index_metadata(index: JsonObject) -> JsonObject:
    metadata = index.get("metadata")
    return metadata if isinstance(metadata, dict) else {}


def _is_stale(key: str) -> bool:
    return bool(_STALE_METADATA.fullmatch(key[:200]))


def _is_stale_in_config(key: str, value: object) -> bool:
    """Unless it is an object, "quantization" is a label or a part of the model's design."""
    return key in _STALE_IN_CONFIG or (key == "quantization" and isinstance(value, dict))
