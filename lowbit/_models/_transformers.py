"""All that lowbit asks of transformers 5, whose models are not laid out as their files are.

A Mixtral file has ``block_sparse_moe.experts.3.w1.weight``. The model has one tensor for the w1 and
w3 of all the experts, ``mlp.experts.gate_up_proj``. transformers has a table of such *renamings*
and *converters*, and `route` follows it. Its converters stack and join packed weights as they would
any tensors.
"""

from __future__ import annotations

import copy
import functools
import re
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Callable, NamedTuple

from lowbit._extras import require
from lowbit.checkpoints._checkpoint import Model
from lowbit.checkpoints._configs import CONFIG_KEYS
from lowbit.checkpoints._errors import CheckpointError, CheckpointWarning, brief, some

# Tensors that old files hold and today's models compute.
_COMPUTED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$"
# Parts for another task than the model's, which many files hold too.
_OTHER_TASKS = re.compile(r"(^|\.)(pooler|cls|lm_head|classifier|score|qa_outputs|vocab_\w+)\.")
# transformers raises for a quantization with no quant_method. An unknown one it only logs.
_PACKED_BY_LOWBIT = {"note": "Packed by lowbit: load it with lowbit.torch_backend.load_quantized"}


class Converter(NamedTuple):
    """`run` reads the file's `sources`, and gives tensors by the model's names."""

    sources: list[str]
    run: Callable[[], Mapping[str, Any]]


class Routes(NamedTuple):
    """`direct` maps the model's names to the file's."""

    direct: dict[str, str]
    converters: dict[str, Converter]
    left_over: list[str]


def is_model(module: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return isinstance(module, getattr(modeling, "PreTrainedModel", ()))


def builder(checkpoint: Model, dtype: object, default: object) -> Callable[[], Any]:
    """Imports the class that the config names. No code of the checkpoint's own is run."""
    named, path = checkpoint.config.get("architectures"), checkpoint.source.config
    if path is None or not isinstance(named, list) or not named:
        raise CheckpointError(
            f"{checkpoint.name} has no config.json that names its architecture: build the model, "
            "on the meta device if you like, and pass it as model="
        )
    require("transformers", "transformers", "load_quantized without a model")
    import transformers
    from transformers import initialization

    cls = getattr(transformers, str(named[0]), None)
    if not isinstance(cls, type) or not issubclass(cls, transformers.PreTrainedModel):
        raise CheckpointError(
            f"{checkpoint.name} is a {brief(named[0])}, which transformers "
            f"{transformers.__version__} doesn't have: build it and pass it as model="
        )
    config = transformers.AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    config.name_or_path = checkpoint.name
    _forget_quantization(config)
    dtype = dtype or config.dtype or config.get_text_config().dtype or default

    def build() -> Any:
        with initialization.meta_device_safe_creation_ops():
            return cls._from_config(config, dtype=dtype).eval()

    return build


def read_generation_config(model: Any, checkpoint: Model) -> None:
    folder = checkpoint.source.folder
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = type(model.generation_config).from_pretrained(folder)


def route(
    model: Any, names: Iterable[str], places: Collection[str], read: Callable[[str, str], object]
) -> Routes:
    """`read(name, place)` gives a file's tensor, in the dtype of the model's."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    table = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in table if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in table if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    known, prefix = dict.fromkeys(places, True), model.base_model_prefix
    routes = Routes({}, {}, [])
    started: dict[str, Any] = {}
    for name in sorted(names, key=loading.dot_natural_key):
        place, pattern = loading.rename_source_key(name, renamings, converters, prefix, known)
        if place not in known:
            place, pattern = loading.rename_source_key(name, [], [], prefix, known)
        if place not in known or place in routes.direct:
            routes.left_over.append(name)
        elif pattern is None:
            routes.direct[place] = name
        else:
            if place not in started:
                started[place] = new = copy.deepcopy(by_pattern[pattern])
                run = functools.partial(new.convert, place, model=model, config=model.config)
                routes.converters[place] = Converter([], run)
            started[place].add_tensor(place, name, pattern, functools.partial(read, name, place))
            routes.converters[place].sources.append(name)
    return routes


def not_excused(model: Any, left_over: Iterable[str], computed: Collection[str]) -> list[str]:
    """Those of a file's tensors that the model should have had a place for.

    It needs none for the `computed` buffers, nor for another task's head, of which this warns.
    """
    patterns = [_COMPUTED, *(model._keys_to_ignore_on_load_unexpected or ())]
    prefix = f"{model.base_model_prefix}."
    own = {name.removeprefix(prefix) for name in computed}
    names = [
        x for x in left_over if x.removeprefix(prefix) not in own and not _matches(patterns, x)
    ]
    if heads := [name for name in names if _OTHER_TASKS.search(name)]:
        message = f"{type(model).__name__} has no use for {some(heads)}"
        warnings.warn(message, CheckpointWarning, stacklevel=5)
    return [name for name in names if name not in heads]


def may_be_missing(model: Any, name: str) -> bool:
    """wav2vec2's files lack the vector that masks its inputs in training."""
    return _matches(["masked_spec_embed$", *(model._keys_to_ignore_on_load_missing or ())], name)


def keeps_float32(model: Any, name: str, dtype: str) -> bool:
    always = model._keep_in_fp32_modules_strict if dtype in ("float16", "bfloat16") else None
    in_float16 = model._keep_in_fp32_modules if dtype == "float16" else None
    return _matches(
        [each.replace("*", ".*") for each in (*(always or ()), *(in_float16 or ()))], name
    )


def tied_pairs(model: Any) -> list[tuple[str, str]]:
    return list(model.all_tied_weights_keys.items())


def initialize(model: Any, module: object) -> None:
    """Writes the first values of a module's tensors, in place."""
    model._init_weights(module)


def mark_loaded(modules: Iterable[Any], dtype: object) -> None:
    """So that nothing initializes them later, and no saved config names the file's layout."""
    for module in modules:
        module._is_hf_initialized = True
        if is_model(module):
            _forget_quantization(module.config)
            module.config.dtype = dtype or module.config.dtype


def save_by(model: Any, save: Callable[..., object]) -> None:
    """Makes `save`, which calls `save_packed`, the `save_pretrained` of this one model."""
    model._weight_conversions = []  # They would be run backwards, on codes and scales.
    model.save_pretrained = functools.partial(save, model)


def save_packed(model: Any, /, *args: object, **options: object) -> object:
    """`save_pretrained`, with a config that `from_pretrained` refuses.

    It would otherwise take the packed weights for missing ones, and draw them at random. The config
    has the entry only meanwhile, because dense models may share it.
    """
    settings, key = vars(model.config), CONFIG_KEYS[0]
    before = settings.get(key)
    settings[key] = dict(_PACKED_BY_LOWBIT)
    try:
        return type(model).save_pretrained(model, *args, **options)
    finally:
        del settings[key]
        if before is not None:
            settings[key] = before


def _forget_quantization(config: object) -> None:
    for key in CONFIG_KEYS:
        vars(config).pop(key, None)
    for name in getattr(config, "sub_configs", ()):
        if (part := getattr(config, name, None)) is not None:
            _forget_quantization(part)


def _matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
