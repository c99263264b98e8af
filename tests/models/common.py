"""Tiny transformers models, and the dense models that packed ones must agree with."""

import copy

import torch

import lowbit
from tests.versions import require

SIZES = {
    **{"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
_GROUPED = {**SIZES, "num_key_value_heads": 2}
_EXPERTS = {**_GROUPED, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": {**_GROUPED, "tie_word_embeddings": True},
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 2, "n_head": 4, "eos_token_id": 2},
    "mixtral": {**_EXPERTS, "num_local_experts": 4},
    "gpt_oss": {**_EXPERTS, "num_local_experts": 4, "head_dim": 16, "intermediate_size": 64},
    "qwen2_moe": {
        **_EXPERTS,
        **{"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    },
    "llama4_text": {
        **_EXPERTS,
        "num_local_experts": 4,
        "head_dim": 16,
        "intermediate_size_mlp": 64,
    },
    "jetmoe": {**_EXPERTS, "num_local_experts": 4, "kv_channels": 16, "num_attention_heads": None},
    "falcon": {**SIZES, "intermediate_size": None},
    "mamba": {**SIZES, "intermediate_size": None, "num_attention_heads": None},
    "gpt_neox": SIZES,
}
IDS = torch.arange(3, 27).reshape(2, 12)


def tiny(kind, **options):
    import transformers

    require("transformers", (5, 0))

    sizes = {name: size for name, size in CONFIGS[kind].items() if size is not None}
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.1)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def logits(model):
    with torch.no_grad():
        return model(IDS).logits


def fake_quantized(model, names, scheme):
    """A dense copy, with blocks along the inputs of each layer that is named."""
    dense = copy.deepcopy(model)
    parameters = dict(dense.named_parameters())
    for name in names:
        weight = parameters.get(name, parameters.get(f"{name}.weight"))
        if weight.ndim == 3:
            swaps = model.config.model_type in ("gpt_oss", "llama4_text")
        else:
            swaps = type(dense.get_submodule(name)).__name__ == "Conv1D"
        rows = weight.data.mT if swaps else weight.data
        rows.copy_(lowbit.fake_quantize(rows, scheme))
    return dense


def assert_close(actual, expected, tolerance=1e-5):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def snapshot(model):
    """All that a failed call must leave as it was."""
    tensors = {**dict(model.named_buffers()), **model.state_dict()}
    values = {name: x.dtype if x.is_meta else x.tolist() for name, x in tensors.items()}
    return values, [type(module) for module in model.modules()]
