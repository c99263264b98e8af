"""`use_recipe` on torch's own transformer, and on transformers' models and Trainer."""

import copy
import functools

import pytest
import torch
import transformers
from accelerate import hooks
from torch import nn

import lowbit
from lowbit import Recipe
from lowbit.torch_backend import quantize_model, use_recipe
from tests.training.common import error

pytestmark = pytest.mark.filterwarnings("error:the model uses the weight")

TOKENS = torch.arange(48).reshape(2, 24) * 7 % 64
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
MIXTURE = {**LLAMA, "num_local_experts": 3, "num_experts_per_tok": 2}
MODELS = {
    "gpt2": (SIZES, 4),  # Conv1D
    "falcon": (SIZES, 4),  # A Linear with a forward of its own
    "llama": (LLAMA, 7),
    "mixtral": (MIXTURE, 6),
    "gpt_oss": (MIXTURE, 6),  # Experts the other way round, with biases
    "llama4_text": (MIXTURE, 9),  # Experts by bmm
}


def language_model(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **MODELS[kind][0])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def gradients(model, loss):
    model.zero_grad()
    loss(model).backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def check_each_named_layer_and_no_other(model, loss, count):
    """A recipe for dW alone changes the gradients of exactly the weights that it is put on."""
    plain = gradients(model, loss)
    names = use_recipe(model, Recipe(dw_gradient="mxfp4"))
    got = gradients(model, loss)
    changed = [name for name in plain if not torch.allclose(got[name], plain[name], 1e-3, 1e-6)]
    assert len(names) == count
    assert [name.removesuffix(".weight") for name in changed] == names
    assert all(error(got[name], plain[name]) < 0.3 for name in changed)
    assert use_recipe(model, None) == names
    assert not [module for module in model.modules() if "forward" in vars(module)]


@pytest.mark.parametrize("kind", MODELS)
def test_transformers_models(kind):
    def loss(model):
        return model(TOKENS, labels=TOKENS).loss * 100

    check_each_named_layer_and_no_other(language_model(kind), loss, MODELS[kind][1])


def encoder(kind=nn.TransformerEncoderLayer):
    torch.manual_seed(0)
    return nn.TransformerEncoder(kind(32, 2, 48, 0, batch_first=True), 1)


class Block(nn.TransformerEncoderLayer):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


@pytest.mark.parametrize("kind", [nn.TransformerEncoderLayer, Block])
def test_torchs_transformer_calls_its_layers_in_inference_too(kind):
    model, (x, g) = encoder(kind), torch.randn(2, 2, 24, 32)
    check_each_named_layer_and_no_other(model, lambda model: (model(x) * g).sum(), 3)
    use_recipe(model, "mxfp4")
    for mask in (None, torch.arange(24).expand(2, -1) > 20):
        right = model.train()(x, src_key_padding_mask=mask).detach()
        with torch.no_grad():
            assert error(copy.deepcopy(model).eval()(x, src_key_padding_mask=mask), right) < 1e-3
            assert error(encoder()(x, src_key_padding_mask=mask), right) > 0.02


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * x @ self.weight.to(x.dtype).T


@pytest.mark.whole
@pytest.mark.parametrize("make", [encoder, lambda: Scaled(32, 8), lambda: nn.Linear(32, 8)])
def test_they_compile_whole(make):
    torch.compiler.reset()
    model, x = make(), torch.randn(2, 24, 32)
    plain = model(x).detach()
    use_recipe(model, Recipe("mxfp4"))
    got = torch.compile(model, fullgraph=True, backend="eager")(x).detach()
    assert error(got, model(x).detach()) < 1e-6 < 0.01 < error(got, plain)


def test_a_use_of_a_weight_that_is_no_product_is_refused():
    class Squared(nn.Linear):
        def forward(self, x):
            return torch.einsum("ti,oi->to", x, self.weight) + self.weight.square().sum()

    model = Squared(4, 4)
    use_recipe(model, "fp8")
    with pytest.raises(NotImplementedError, match=r"Squared uses its weight in einsum.*skip="):
        model(torch.ones(2, 4))


@pytest.mark.parametrize("kind", ["mamba", "falcon_mamba"])
def test_the_layer_that_mamba_bypasses_is_named(kind):
    config = transformers.AutoConfig.for_model(kind, hidden_size=32, num_hidden_layers=4)
    model = transformers.AutoModel.from_config(config)
    with pytest.warns(UserWarning, match=r"of (layers.\d.mixer.dt_proj,? ){3}and 1 more.*skip="):
        use_recipe(model, "mxfp8")
    assert len(use_recipe(model, "mxfp8", skip="dt_proj")) == 12


def test_only_layers_that_the_model_bypasses_are_named():
    class Attention(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.read = Attention(8, 2), nn.Linear(8, 8)
            self.inner = nn.ModuleDict({name: nn.Linear(8, 8) for name in "abcd"})

        def reset_parameters(self):
            nn.init.zeros_(self.inner.a.weight)

        def project(self, rows):
            return [nn.functional.linear(row, self.read.weight) for row in rows]

        @torch.enable_grad()
        def forward(self, x):
            x = self.inner["a"](self.inner["b"](x.to(self.inner.b.weight.dtype)))
            x = self.inner.d(x) @ self.inner.d.weight.t()
            return self.project(self.attention(self.inner.c(x))), self.inner.c.weight.norm()

    with pytest.warns(UserWarning, match="of attention.out_proj, read, inner.d without") as caught:
        use_recipe(Model(), "mxfp8")
    assert [each.filename for each in caught] == [__file__]


def test_a_forward_that_others_replaced():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)), torch.randn(4, 32)
    plain = model[0](x)
    hooks.add_hook_to_module(model[0], hooks.ModelHook())
    model[1].forward = functools.partial(nn.Linear.forward, model[1])
    with pytest.raises(ValueError, match="forward of 1 has been replaced"):
        use_recipe(model, "mxfp4")
    assert torch.equal(model[0](x), plain)
    assert use_recipe(model, "mxfp4", skip="1") == ["0"]
    assert torch.equal(
        model[0](x), lowbit.linear(x, model[0].weight, model[0].bias, recipe="mxfp4")
    )
    assert use_recipe(model, None) == ["0"]
    assert torch.equal(model[0](x), plain)


def test_recipes_can_be_mixed_and_undone_in_part():
    model = language_model("llama")
    assert use_recipe(model, "mxfp8", include="lm_head")[-1] == "lm_head"
    assert len(use_recipe(model, "nvfp4", skip="mlp")) == 4
    assert "'mxfp8'" in repr(model.model.layers[0].mlp.up_proj.forward)
    assert len(use_recipe(model, None, skip="self_attn")) == 4
    assert len(use_recipe(model, None)) == 4


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", None])
def test_packing_takes_the_same_layers_and_ends_their_recipe(kind):
    model, plain = (language_model(kind) if kind else encoder() for _ in range(2))
    assert (
        use_recipe(model, "mxfp4")
        == quantize_model(model, "mxfp8")
        == quantize_model(plain, "mxfp8")
    )
    x = TOKENS if kind else torch.randn(2, 24, 32)
    assert error(model(x)[0].detach(), plain(x)[0].detach()) < 1e-6
    assert use_recipe(model, None) == []


def test_a_recipe_that_reaches_no_layer_warns():
    model = nn.Sequential(nn.Linear(32, 8))
    quantize_model(model, "mxfp4")
    with pytest.warns(UserWarning, match="packed layers always") as caught:
        assert use_recipe(model, "fp8") == []
    assert caught[0].filename == __file__


@pytest.mark.whole
def test_trainer_resumes_bit_for_bit(tmp_path):
    def train(recipe, resume=None):
        model = language_model("llama")
        use_recipe(model, recipe)
        model.gradient_checkpointing_enable()
        options = transformers.TrainingArguments(
            tmp_path / str(recipe), max_steps=6, save_steps=3, learning_rate=1e-2, use_cpu=True,
            per_device_train_batch_size=2, gradient_accumulation_steps=2, bf16=True,
            report_to=[], disable_tqdm=True,
        )  # fmt: skip
        rows = [{"input_ids": row, "labels": row} for row in TOKENS.repeat(6, 1)]
        transformers.Trainer(model, options, train_dataset=rows).train(resume)
        return model

    model, start = train("nvfp4"), language_model("llama")
    resumed, wide = train("nvfp4", str(tmp_path / "nvfp4/checkpoint-3")), train(None)
    assert all(map(torch.equal, model.parameters(), resumed.parameters()))
    assert not all(map(torch.equal, model.parameters(), wide.parameters()))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "nvfp4/checkpoint-6")
    before, after = (each(TOKENS, labels=TOKENS).loss for each in (start, loaded))
    assert after < 0.9 * before
