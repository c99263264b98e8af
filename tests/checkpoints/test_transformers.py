"""Against the real clients: transformers loads what lowbit writes, and lowbit reads theirs."""

import json
from pathlib import Path

import numpy as np
import pytest

import lowbit
from lowbit.checkpoints import Checkpoint, CheckpointError
from lowbit.checkpoints._compressed import TESTED_TYPES
from tests import hub
from tests.checkpoints.files import SCHEMES, convert, load, save_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5")
compressed_tensors = pytest.importorskip("compressed_tensors")

TOKENS = torch.randint(3, 64, (1, 24), generator=torch.Generator().manual_seed(0))
SMALL = {
    **dict.fromkeys(["hidden_size", "word_embed_proj_dim", "shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff"], 160),
    **dict.fromkeys(["hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 160),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["decoder_layers", "decoder_attention_heads", "num_experts_per_tok"], 2),
    **{"num_experts": 4, "num_local_experts": 4, "head_dim": 32, "d_kv": 32, "rotary_dim": 16},
    **{"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
LLAMA = {"hidden_size": 192, "head_dim": 96, "initializer_range": 0.1}  # Ragged in 128 by 128.
KINDS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"], "MaskedLM"),
    **dict.fromkeys(["t5", "bart"], "Seq2SeqLM"),
}


def loader(kind):
    return getattr(transformers, f"AutoModelFor{KINDS.get(kind, 'CausalLM')}")


def build(kind, dtype=torch.bfloat16, **settings):
    usual = transformers.AutoConfig.for_model(kind)
    small = {
        name: value
        for name, value in SMALL.items()
        if hasattr(usual, name) and not isinstance(getattr(type(usual), name, None), property)
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**small, **settings})
    return loader(kind).from_config(config, dtype=dtype).eval()


def loaded(folder, kind="llama", **options):
    model, report = loader(kind).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


@torch.no_grad()
def perplexity(model, tokens=TOKENS):
    return model(tokens, labels=tokens).loss.exp().item()


@torch.no_grad()
def logits(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **more).logits.float()


def quantized_in_memory(model, scheme):
    dtype = "bfloat16" if scheme == "nvfp4" else None  # compressed-tensors goes through that.
    for layer in model.model.layers:
        q, k, v, o, gate, up, down = (x for name, x in layer.named_parameters() if "_proj" in name)
        groups = [[q, k, v], [o], [gate, up], [down]]
        for group in groups if scheme == "nvfp4" else [[x] for each in groups for x in each]:
            values = lowbit.quantize(torch.cat([x.data for x in group]), scheme).dequantize(dtype)
            for weight, part in zip(group, values.split([len(x) for x in group])):
                weight.data = part.to(weight.dtype)
    return model


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_perplexity_is_that_of_quantize(scheme, dtype, tmp_path):
    model = build("llama", getattr(torch, dtype), tie_word_embeddings=dtype != "float32", **LLAMA)
    model.save_pretrained(tmp_path / "source", max_shard_size="500KB")
    assert convert(tmp_path / "source", tmp_path / "out", scheme).notes == ()
    result, expected = loaded(tmp_path / "out"), quantized_in_memory(model, scheme)
    is_exact = scheme != "nvfp4"  # Dividing by the inverse of the global scale can tip a tie.
    assert perplexity(result) == pytest.approx(perplexity(expected), rel=1e-6 if is_exact else 1e-3)
    torch.testing.assert_close(
        result.state_dict(), expected.state_dict(), rtol=0 if is_exact else 2**-7, atol=0
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_loads_without_dequantizing_too(scheme, tmp_path):
    """compressed-tensors then finds the layers by the config's targets and ignore list."""
    model = build("llama", tie_word_embeddings=True, **LLAMA)
    model.save_pretrained(tmp_path / "source")
    convert(tmp_path / "source", tmp_path / "out", scheme, skip=["layers.0.self_attn", "down_proj"])
    expected = logits(loaded(tmp_path / "out"))
    config = json.loads((tmp_path / "out/config.json").read_text())
    del config["quantization_config"]["dequantize"]
    (tmp_path / "out/config.json").write_text(json.dumps(config))
    result = loaded(tmp_path / "out")
    assert hasattr(result.model.layers[1].mlp.up_proj, "weight_scale")
    assert (logits(result) - expected).norm() < 0.03 * expected.norm()


def assert_loads_as_lowbit_reads_it(kind, folder, scheme, **options):
    notes = convert(folder / "source", folder / scheme, scheme, **options).notes
    convert(folder / scheme, folder / f"{scheme} back", "bf16")
    actual, expected = (logits(loaded(folder / name, kind)) for name in (scheme, f"{scheme} back"))
    assert torch.equal(actual, expected), (kind, scheme)
    return notes


def test_each_type_that_is_said_to_load_does(sample, tmp_path):
    for kind in sample(TESTED_TYPES, 8):
        build(kind).save_pretrained(tmp_path / kind / "source")
        for scheme in ("fp8_row", "mxfp4"):
            notes = assert_loads_as_lowbit_reads_it(kind, tmp_path / kind, scheme)
            expected = {"gpt2": "Conv1D", "mamba": "not whole blocks" * (scheme == "mxfp4")}.get(
                kind
            )
            assert [expected in note for note in notes] == [True] * bool(expected), (kind, notes)


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_and_the_head_load_when_included(tied, tmp_path):
    build("llama", tie_word_embeddings=tied).save_pretrained(tmp_path / "source")
    assert_loads_as_lowbit_reads_it("llama", tmp_path, "mxfp4", include="re:embed|lm_head")
    assert "model.embed_tokens.weight_packed" in load(tmp_path / "mxfp4")
    assert ("lm_head.weight_packed" in load(tmp_path / "mxfp4")) != tied


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_load_or_else_a_warning_says_so(scheme, tmp_path):
    build("qwen3_moe", hidden_size=192).save_pretrained(tmp_path / "source")
    notes = convert(tmp_path / "source", tmp_path / "plan", scheme, dry_run=True).notes
    if not notes:
        assert_loads_as_lowbit_reads_it("qwen3_moe", tmp_path, scheme)
        return
    assert f"transformers can't load this model's experts in {scheme}" in notes[0]
    with pytest.raises((AssertionError, RuntimeError)):
        assert_loads_as_lowbit_reads_it("qwen3_moe", tmp_path, scheme)


@pytest.mark.parametrize("skip", ["experts.0.up_proj", "experts.1.down_proj"])
def test_experts_that_are_partly_quantized_do_not_load(skip, tmp_path):
    build("qwen3_moe", hidden_size=192).save_pretrained(tmp_path / "source")
    with pytest.raises(CheckpointError, match="transformers can't load the result: it joins"):
        convert(tmp_path / "source", tmp_path / "out", "fp8_row", skip=skip, engine="transformers")
    with pytest.raises((AssertionError, RuntimeError)):
        assert_loads_as_lowbit_reads_it("qwen3_moe", tmp_path, "fp8_row", skip=skip)


@pytest.mark.parametrize(
    "preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16", "MXFP6A16", "MXFP4A16", "NVFP4A16"]
)
def test_what_compressed_tensors_wrote(preset, tmp_path):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = build("llama", **LLAMA)
    originals = {name: x.clone() for name, x in model.state_dict().items()}
    config = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config)
    for layer in filter(lambda layer: hasattr(layer, "weight_scale"), model.modules()):
        weights, x = layer.quantization_scheme.weights, layer.weight.data.abs()
        if hasattr(layer, "weight_global_scale"):
            layer.weight_global_scale.data = generate_gparam(-x.max(), x.max())
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(1)
        down = weights.block_structure or (1, weights.group_size or x.shape[1])
        block = x.shape if weights.strategy == "tensor" else down
        tops = torch.max_pool2d(x[None], block, ceil_mode=True).reshape(layer.weight_scale.shape)
        factor = getattr(layer, "weight_global_scale", None)
        layer.weight_scale.data = calculate_qparams(-tops, tops, weights, factor)[0]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path / "theirs", max_shard_size="200KB")
    compressor.update_config(tmp_path / "theirs")
    compressor.decompress_model(model)

    assert len(Checkpoint(tmp_path / "theirs")) < len(load(tmp_path / "theirs"))
    convert(tmp_path / "theirs", tmp_path / "back", "bf16")
    for name, ours in loaded(tmp_path / "back").state_dict().items():
        assert torch.equal(ours, model.state_dict()[name].bfloat16()), name
        assert (ours - originals[name]).norm() <= 0.2 * originals[name].norm()


def test_gpt_oss_experts_as_transformers_reads_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    rng = np.random.default_rng(0)
    blocks = rng.integers(0, 256, (3, 96, 2, 16), np.uint8)
    scales = rng.integers(110, 140, (3, 96, 2), np.uint8)
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    expected = convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales))
    actual = Checkpoint(save_model(tmp_path, tensors, config))["experts.down_proj"]
    np.testing.assert_array_equal(actual, expected.float().numpy(), strict=True)


def test_deepseek_blocks_as_transformers_reads_them(tmp_path):
    build("llama", hidden_size=256, head_dim=128, intermediate_size=384).save_pretrained(
        tmp_path / "a"
    )
    convert(tmp_path / "a", tmp_path / "blocks", "fp8_block")
    tensors = {
        name.replace("_scale", "_scale_inv"): x for name, x in load(tmp_path / "blocks").items()
    }
    config = json.loads((tmp_path / "a/config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    source = save_model(tmp_path / "deepseek", tensors, config)
    convert(source, tmp_path / "back", "bf16")
    theirs = loaded(source, quantization_config=transformers.FineGrainedFP8Config(dequantize=True))
    torch.testing.assert_close(loaded(tmp_path / "back").state_dict(), theirs.state_dict())


@pytest.mark.whole
@pytest.mark.parametrize("scheme", ["fp8_row", "mxfp4"])
def test_a_trained_model_by_its_name(scheme, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    with hub.downloading(name):
        model = loader("llama").from_pretrained(name, dtype=torch.float32)
    convert(name, tmp_path / "out", scheme)
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :256]
    before = perplexity(model, tokens)
    after = perplexity(loaded(tmp_path / "out", dtype=torch.float32), tokens)
    assert after == pytest.approx(perplexity(quantized_in_memory(model, scheme), tokens), rel=1e-5)
    assert after != before
