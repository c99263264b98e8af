"""Loads a compressed-tensors folder by the rules in vLLM's source, with neither vLLM nor lowbit.

Where 0.30 and 0.36 differ, the stricter rule is here. Each function names the part of vLLM whose
behaviour it describes. Kernels, and their limits, are not modelled.
"""

import json
import re

import numpy as np

from tests.checkpoints.files import E4M3, load
from tests.checkpoints.test_layouts import fp4, spread

JOINED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class RefusedError(Exception):
    pass


def require(condition, why):
    if not condition:
        raise RefusedError(why)


def is_ignored(config, name):
    """should_ignore_layer: by its own name, or else by those of all its parts."""

    def is_listed(name):
        patterns = config["ignore"]
        return any(re.match(x[3:], name) if x.startswith("re:") else x == name for x in patterns)

    parent, _, leaf = name.rpartition(".")
    parts = {is_listed(f"{parent}.{part}") for part in JOINED.get(leaf, [leaf])}
    require(is_listed(name) or len(parts) == 1, f"the parts of {name} have different schemes")
    return is_listed(name) or parts.pop()


def kind_of(group, for_experts):
    """_get_scheme_from_parts for a linear layer, and get_moe_method for experts."""
    weights, inputs = group["weights"], group["input_activations"]
    require(weights["type"] == "float" and weights["symmetric"], "no scheme")
    key = (weights["num_bits"], weights["strategy"], weights.get("group_size"))
    named = {(4, "tensor_group", 16): "nvfp4", (4, "group", 32): "mxfp4", (8, "group", 32): "mxfp8"}
    if key in named:
        require(inputs is None, "these would need calibrated or 4-bit activations")
        require(named[key] != "mxfp8" or weights["scale_dtype"] == "torch.uint8", "no scheme")
        return named[key]
    require(key[0] == 8 and group["format"] == "float-quantized", "no scheme")
    require(inputs is None or (inputs["dynamic"] and inputs["type"] == "float"), "no input_scale")
    if for_experts or key[1] == "block":
        pair = (key[1], inputs and inputs["strategy"])
        require(pair in (("channel", "token"), ("block", "group")), "no FP8 method")
    return key[1]


def joined_weight(tensors, parts, kind, for_experts=False):
    """create_weights and process_weights_after_loading: the rows of all the parts, as one."""

    def stacked(leaf, dtype=None):
        require(all(f"{part}.{leaf}" in tensors for part in parts), f"{parts} lack {leaf}")
        arrays = [tensors.pop(f"{part}.{leaf}") for part in parts]
        require(dtype is None or arrays[0].dtype == dtype, f"{parts} have the wrong dtype")
        return np.concatenate(arrays), [len(x) for x in arrays]

    if kind is None:
        weight = stacked("weight")[0]
        require(weight.itemsize > 1, f"{parts} are quantized, and ignored")
        return weight.astype(float)
    is_packed = kind in ("nvfp4", "mxfp4")
    codes, rows = stacked("weight_packed", np.uint8) if is_packed else stacked("weight", E4M3)
    codes, scales = fp4(codes) if is_packed else codes.astype(float), stacked("weight_scale")[0]
    if kind == "nvfp4":
        factors = stacked("weight_global_scale", np.float32)[0]
        factor = factors[0] if for_experts else factors.max()
        return codes * spread(scales, 1, 16, codes.shape) / factor
    if kind == "block":
        require(not any(count % 128 for count in rows[:-1]), "a part is not whole blocks")
        return codes * spread(scales, 128, 128, codes.shape)
    if kind in ("mxfp4", "mxfp8"):
        return codes * spread(2.0 ** (scales - 127.0), 1, 32, codes.shape)
    return codes * (scales.repeat(rows)[:, None] if kind == "tensor" else scales)


def load_as_vllm(folder):
    """The values that it would compute with, under the checkpoint's names."""
    tensors = load(folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    (group,) = config["config_groups"].values()
    require(group["targets"] == ["Linear"], "an embedding takes only integers")
    rows = {name.rpartition(".")[0]: len(x) for name, x in tensors.items() if "scale" not in name}
    values = {}
    for layer in rows:
        parent, _, leaf = layer.rpartition(".")
        joined = next((name for name, parts in JOINED.items() if leaf in parts), leaf)
        parts = [f"{parent}.{part}" for part in JOINED.get(joined, [leaf])]
        parts = parts if leaf != joined else [layer]
        if layer != parts[0]:
            continue
        experts = re.match(r".*\.experts\b", layer)
        if experts:  # The first expert speaks for all, under vLLM's own names.
            names = (f"{experts[0]}.0.{part}_proj" for part in ("gate", "up", "down"))
            ignored = {is_ignored(config, name) for name in names}
            require(len(ignored) == 1, "the experts' layers have different schemes")
            is_wide = ignored.pop()
        else:  # Embeddings, heads, norms and routers are built without a scheme.
            is_wide = "_proj" not in leaf or is_ignored(config, f"{parent}.{joined}")
        if experts and layer == experts[0]:
            require(is_wide, "stacked experts are wide, and not ignored")
            continue
        kind = None if is_wide else kind_of(group, bool(experts))
        whole = joined_weight(tensors, parts, kind, bool(experts))
        ends = np.cumsum([rows[part] for part in parts])[:-1]
        values.update(zip((f"{part}.weight" for part in parts), np.split(whole, ends)))
    require(not any("weight" in name for name in tensors), f"no place for {list(tensors)}")
    return {**values, **tensors}
