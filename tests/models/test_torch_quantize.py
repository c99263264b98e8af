"""quantize_model and merge_lora, against dense models with the same values."""

import copy

import peft
import pytest
import torch
import transformers
from torch import nn

import lowbit
from lowbit.torch_backend import merge_lora, quantize_model
from lowbit.torch_backend._layers._weight import PackedWeight
from tests.checkpoints.files import SCHEMES
from tests.models.common import CONFIGS, IDS, assert_close, fake_quantized, logits, snapshot, tiny


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_packed_model_is_the_fake_quantized_one(kind, monkeypatch):
    original, model = tiny(kind), tiny(kind)
    names = quantize_model(model, "mxfp4")
    dense = fake_quantized(original, names, "mxfp4")
    wide = [name for name, x in model.named_parameters() if x.ndim > 1 and "bias" not in name]
    roles = ("embed", "wte", "wpe", "head", "gate.", "router", "conv1d", "A_log")
    assert [name for name in wide if not any(role in name for role in roles)] == []
    monkeypatch.setattr(PackedWeight, "_read", None)  # No weight is dequantized whole.
    assert_close(logits(model), logits(dense))
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(IDS)}
    assert torch.equal(model.generate(IDS, **options), dense.generate(IDS, **options))


@pytest.mark.parametrize("kernel", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_experts_pass_gradients_with_each_of_transformers_kernels(kind, kernel):
    original, model = (tiny(kind, experts_implementation=kernel) for _ in range(2))
    dense = fake_quantized(original, quantize_model(model, "fp8_block"), "fp8_block")
    model = copy.deepcopy(model.double()).float()
    for each in (model, dense):
        each(IDS, labels=IDS).loss.backward()
    assert_close(*(each.model.embed_tokens.weight.grad for each in (model, dense)))


@pytest.mark.whole
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt_oss"])
def test_models_compile_whole(kind, dtype):
    model = tiny(kind, dtype=dtype)
    quantize_model(model, "nvfp4")
    torch.compiler.reset()
    results = []
    for each in (torch.compile(model, backend="aot_eager", fullgraph=True), model):
        loss = each(IDS, use_cache=False).logits.square().mean()
        results += torch.autograd.grad(loss, model.get_input_embeddings().weight)
    assert_close(*results, 1e-5 if dtype == torch.float32 else 3e-2)


@pytest.mark.whole
def test_experts_compile_around_graph_breaks():
    model = tiny("gpt_oss", experts_implementation="eager")
    quantize_model(model, "nvfp4")
    torch.compiler.reset()
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 3, 64)
    with torch.no_grad():
        assert_close(torch.compile(mlp, backend="eager")(x)[0], mlp(x)[0])


def test_t5_keeps_its_float32_layers():
    config = transformers.T5Config(vocab_size=96, d_model=32, d_ff=64, num_layers=1, num_heads=2)
    model = transformers.T5EncoderModel(config).eval().half()
    block = model.encoder.block[0].layer[1].DenseReluDense
    block.wo.float().weight.data *= 1e6
    assert not any(name.endswith(".wo") for name in quantize_model(model, "fp8_row"))
    assert len(quantize_model(model, "fp8_row", include="wo")) == 1
    y = block(torch.randn(3, 32).half())
    assert y.dtype == torch.float32
    assert 65504 < y.abs().max() < torch.inf


@pytest.mark.parametrize("training", [False, True])
def test_torchs_own_transformer(training):
    model = nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True).train(training)
    original, x = copy.deepcopy(model), torch.randn(2, 5, 32)
    names = quantize_model(model, "mxfp4")
    assert names == ["self_attn.out_proj", "linear1", "linear2"]
    with torch.set_grad_enabled(training):
        assert_close(model(x), fake_quantized(original, names, "mxfp4")(x))


def toy():
    names = ("q_proj", "k_proj", "v_proj", "o_proj", "gate", "lm_head", "a", "tied_to_a")
    model = nn.ModuleDict({name: nn.Linear(37, 20) for name in names})
    model["embed"], model["again"] = nn.Embedding(9, 32), model["o_proj"]
    model["tied_to_a"].weight = model["a"].weight
    model["k_proj"].weight.data *= 30
    return model


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "q_proj k_proj v_proj o_proj"),
        ({"skip": "again"}, "q_proj k_proj v_proj"),
        ({"skip": ["[qk]_proj", "re:^v"], "include": ["lm_head", "embed"]}, "o_proj lm_head embed"),
        ({"skip": "_proj", "include": "tied_to_a"}, "tied_to_a"),
    ],
)
def test_layers_are_chosen_as_convert_does(options, names):
    model = toy()
    assert quantize_model(model, "nvfp4", **options) == names.split()
    assert [
        name for name, x in model.named_children() if hasattr(x.weight, "codes")
    ] == names.split()
    assert model["again"] is model["o_proj"]


def test_a_wrapped_head_is_still_a_head():
    model = nn.ModuleDict({"fc": nn.Linear(32, 4), "lm_head": torch.compile(nn.Linear(32, 4))})
    assert quantize_model(model, "mxfp4") == ["fc"]


def test_fused_layers_share_a_global_scale():
    model = toy()
    expected = lowbit.quantize(torch.cat([model[f"{x}_proj"].weight for x in "qkv"]), "nvfp4")
    quantize_model(model, "nvfp4")
    weights = [model[f"{x}_proj"].weight for x in "qkv"]
    assert torch.equal(torch.cat([x.dequantize() for x in weights]), expected.dequantize())
    assert model["o_proj"].weight.global_scale < expected.global_scale / 10


def test_each_layer_draws_its_own_bits_from_the_key():
    def codes(key):
        torch.manual_seed(0)
        layer = nn.Linear(64, 8)
        model = nn.Sequential(layer, copy.deepcopy(layer))
        quantize_model(model, "mxfp4", rounding="stochastic", key=key, scale_rule="ceil")
        return [str(each.weight.codes.tolist()) for each in model]

    assert codes(1) == codes(1)
    assert len({*codes(1), *codes(2), *codes(None)}) == 6


def test_hooks_stay_and_a_second_call_warns():
    model, calls = nn.Sequential(nn.Linear(32, 4)), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    quantize_model(model, "fp8")
    model(torch.ones(32))
    with pytest.warns(UserWarning, match="no layer to quantize"):
        assert quantize_model(model, "mxfp4") == []
    assert calls == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int4"}, "scheme"),
        ({"skip": "nothing"}, "'nothing' matches no tensor"),
        ({"include": "lm_head.bias"}, "lm_head.bias"),
        ({"rounding": "even"}, "rounding"),
        ({"scale_rule": "best"}, "scale_rule"),
        ({"rounding": "stochastic", "key": -1}, "key"),
        ({"include": "lm_head"}, "float8"),
    ],
)
def test_an_error_leaves_the_model_as_it_was(options, message):
    model = toy()
    model["lm_head"].to(torch.float8_e4m3fn)
    before = snapshot(model)
    with pytest.raises((TypeError, ValueError), match=message):
        quantize_model(model, **{"scheme": "nvfp4", **options})
    assert snapshot(model) == before


def with_lora(model, size, **options):
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["0"], **options}))
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=size)
    return tuned


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_trains_as_on_the_dense_model_and_merges(kind, options):
    original, model = tiny(kind), tiny(kind)
    dense = fake_quantized(original, quantize_model(model, "fp8_row"), "fp8_row")
    base, tuned = logits(model), []
    for each in (model, dense):
        torch.manual_seed(1)
        tuned.append(with_lora(each, 0.05, target_modules="all-linear", **options))
        tuned[-1](IDS, labels=IDS).loss.backward()
    gradients = [[x.grad.flatten() for x in each.parameters() if x.requires_grad] for each in tuned]
    assert_close(*map(torch.cat, gradients), 1e-4)
    expected = logits(tuned[0])
    with pytest.raises(RuntimeError, match=r"read-only.*merge_lora"):
        tuned[0].merge_and_unload()
    assert_close(logits(tuned[0]), expected, 0)
    merged = merge_lora(tuned[0], rounding="nearest")
    assert merged is model
    assert not any("lora" in name for name in merged.state_dict())
    assert (logits(merged) - expected).norm() < 0.3 * (base - expected).norm()


@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_gpt2_is_packed_under_its_adapters(options):
    tuned = with_lora(tiny("gpt2"), 0.05, target_modules=["c_proj"], fan_in_fan_out=True, **options)
    expected = logits(tuned)
    names = quantize_model(tuned, lowbit.Scheme("fp16", 32))
    assert not any("lora" in name for name in names)
    assert_close(logits(tuned), expected, 1e-2)
    assert_close(logits(merge_lora(tuned)), expected, 1e-2)


def merged_into(scheme, size, rounding, **options):
    """A packed weight, what an adapter adds to it, and the merged weight."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512))
    nn.init.normal_(model[0].weight, std=0.02)
    quantize_model(model, scheme, **options)
    before, tuned = model[0].weight.dequantize(), with_lora(model, size)
    delta = model[0].get_delta_weight("default").detach()
    return before, delta, merge_lora(tuned, rounding=rounding, key=0)[0].weight.dequantize()


@pytest.mark.parametrize("rule", [None, "ceil", "mse"])
@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4"])
def test_a_small_lora_survives_only_stochastic_rounding(scheme, rule):
    before, _, after = merged_into(scheme, 4e-4, "nearest", scale_rule=rule)
    assert torch.equal(after, before)
    before, delta, after = merged_into(scheme, 4e-3, "stochastic", scale_rule=rule)
    assert 0.9 < ((after - before) * delta).sum() / delta.square().sum() < 1.02
    assert (after != before).float().mean() < 0.15


@pytest.mark.parametrize("scheme", [*SCHEMES, lowbit.Scheme("e3m2", (16, 48), "bf16")], ids=str)
def test_a_large_lora_is_not_clipped(scheme):
    before, delta, after = merged_into(scheme, 2.0, "nearest")
    fresh = lowbit.fake_quantize(before + delta, scheme, scale_rule="ceil")
    assert (after - before - delta).norm() < 1.1 * (fresh - before - delta).norm()


def test_a_failed_merge_changes_nothing():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    quantize_model(model, "mxfp4")
    tuned = with_lora(model, 1.0, target_modules=["0", "1"], lora_bias=True)
    model[1].lora_A["default"].weight.data[0, 0] = torch.inf
    before = snapshot(tuned)
    with pytest.raises(ValueError, match=r"model\.1 makes its weight inf"):
        merge_lora(tuned)
    assert snapshot(tuned) == before
    with pytest.raises(TypeError, match="peft_model"):
        merge_lora(model)
