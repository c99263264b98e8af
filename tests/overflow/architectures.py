"""Tiny random transformers models, whose weights can be scaled up until they break."""

import torch
import transformers

SIZES = {
    **dict.fromkeys(("hidden_size", "d_model", "n_embd", "dim", "embedding_size"), 32),
    **dict.fromkeys(("intermediate_size", "d_ff", "ffn_dim", "hidden_dim", "moe_intermediate_size"), 48),
    **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim", "shared_expert_intermediate_size"), 48),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layer", "n_layers"), 2),
    **dict.fromkeys(("encoder_layers", "decoder_layers", "num_decoder_layers"), 2),
    **dict.fromkeys(("num_attention_heads", "num_heads", "n_head", "n_heads"), 2),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads", "num_key_value_heads"), 2),
    **{"head_dim": 16, "d_kv": 16, "rotary_dim": 8, "word_embed_proj_dim": 32, "vocab_size": 64},
    **{"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 2},
    **{"image_size": 16, "patch_size": 8, "max_position_embeddings": 64, "state_size": 4},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}  # fmt: skip
NAMES = (
    "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 phi phi3 gpt2 gptj gpt_neox opt bloom "
    "falcon olmo2 cohere granite starcoder2 stablelm mamba bert roberta distilbert albert electra "
    "deberta-v2 mpnet t5 bart vit"
).split()


def build(name, attention=None, **settings):
    kind = transformers.CONFIG_MAPPING[name]
    known = kind().to_dict()
    config = kind(**{key: size for key, size in SIZES.items() if key in known}, **settings)
    torch.manual_seed(0)
    causal = NAMES.index(name) < NAMES.index("bert")
    auto = transformers.AutoModelForCausalLM if causal else transformers.AutoModel
    return auto.from_config(config, attn_implementation=attention).eval()


def scale(model, gain, words=("",)):
    """Multiplies the matrices whose names have one of the words."""
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and any(word in name for word in words):
            weight.data *= gain
    return model


def batch_for(model):
    """Two sequences, of which one is padded."""
    generator = torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(2, 3, 16, 16, generator=generator)}
    tokens = torch.randint(3, 64, (2, 8), generator=generator)
    batch = {"input_ids": tokens, "attention_mask": (torch.arange(8) < torch.tensor([[8], [5]])).long()}
    return {**batch, "decoder_input_ids": tokens} if model.config.is_encoder_decoder else batch


def halved(batch):
    return {name: x.half() if x.is_floating_point() else x for name, x in batch.items()}
