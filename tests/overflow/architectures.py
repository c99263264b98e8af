"""Tiny random transformers models, whose weights can be scaled up until they break."""

import torch
import transformers

SETTINGS = {
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim",
    48: "intermediate_size d_ff ffn_dim hidden_dim moe_intermediate_size encoder_ffn_dim "
    "decoder_ffn_dim shared_expert_intermediate_size",
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers "
    "num_decoder_layers num_attention_heads num_heads n_head n_heads encoder_attention_heads "
    "decoder_attention_heads num_key_value_heads num_experts_per_tok eos_token_id",
    4: "num_local_experts num_experts state_size",
    8: "rotary_dim patch_size",
    16: "head_dim d_kv image_size",
    64: "vocab_size max_position_embeddings",
    1: "bos_token_id",
    0: "pad_token_id",
}
SIZES = {name: size for size, names in SETTINGS.items() for name in names.split()}
CAUSAL = (
    "llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 phi phi3 gpt2 gptj gpt_neox opt "
    "bloom falcon olmo2 cohere granite starcoder2 stablelm mamba"
)
OTHERS = "bert roberta distilbert albert electra deberta-v2 mpnet t5 bart vit"
NAMES = [*CAUSAL.split(), *OTHERS.split()]


def build(name, attention=None):
    kind = transformers.CONFIG_MAPPING[name]
    known = kind().to_dict()
    config = kind(**{key: size for key, size in SIZES.items() if key in known})
    torch.manual_seed(0)
    causal = name in CAUSAL.split()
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
    batch = {
        "input_ids": tokens,
        "attention_mask": (torch.arange(8) < torch.tensor([[8], [5]])).long(),
    }
    return {**batch, "decoder_input_ids": tokens} if model.config.is_encoder_decoder else batch


def halved(batch):
    return {name: x.half() if x.is_floating_point() else x for name, x in batch.items()}
