"""`keep_in_fp32` and `repair`, against the same model in float32."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from lowbit import drift, watch
from lowbit.torch_backend import keep_in_fp32, repair
from tests.overflow import architectures


class Block(nn.Module):
    def __init__(self, gain, norm):
        super().__init__()
        self.norm, self.up, self.down = norm(8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.up.weight.data *= gain
        self.down.weight.data *= gain

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


class Model(nn.Module):
    def __init__(self, gains=(1, 1500, 1), norm=nn.LayerNorm):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block(gain, norm) for gain in gains)
        self.norm, self.head = norm(8), nn.Linear(8, 3)

    def forward(self, x, scale=1):
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x)) * scale


X = torch.randn(16, 8, generator=torch.Generator().manual_seed(1))


def narrowed(model, how):
    """A function that runs the model, or a copy of it, in float16."""
    if how == "half":
        model.half()

    def run(model=model):
        with torch.autocast("cpu", torch.float16, enabled=how == "autocast"):
            return model(X.half() if how == "half" else X)

    return run


def is_right(result, expected):
    return torch.allclose(result.float(), expected, atol=0.02)


@pytest.mark.parametrize("how", ["half", "autocast"])
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm, lambda n: nn.GroupNorm(1, n)])
def test_repair_keeps_the_one_module(how, norm):
    model = Model(norm=norm)
    expected, run = model(X), narrowed(model, how)
    assert not is_right(run(), expected)
    assert repair(model, run) == ["blocks.1.down"]
    assert is_right(run(), expected)
    assert run().dtype == torch.float16
    assert repair(model, run) == []
    if how == "half":
        wide = [name for name, p in model.named_parameters() if p.dtype == torch.float32]
        assert wide == ["blocks.1.down.weight", "blocks.1.down.bias"]


@pytest.mark.parametrize("how", ["half", "autocast"])
def test_a_kept_model_trains_and_can_be_copied(how):
    model, wide = Model(), Model()
    run = narrowed(keep_in_fp32(model, "blocks.1.down"), how)  # Converted afterwards.
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(run(each), run())
        each.head.weight.data.zero_()
        assert not torch.equal(run(each), run())
    assert list(model.state_dict()) == list(wide.state_dict())
    assert list(inspect.signature(model.head.forward).parameters) == ["input"]
    run().sum().backward()
    wide(X).sum().backward()
    assert torch.allclose(model.norm.weight.grad.float(), wide.norm.weight.grad, atol=0.1)


@pytest.mark.parametrize("how", ["half", "autocast"])
def test_a_kept_model_compiles_to_one_graph(how):
    wide, model = (
        nn.Sequential(Model(), nn.BatchNorm1d(3)),
        nn.Sequential(Model(), nn.BatchNorm1d(3)),
    )
    run = narrowed(model, how)
    model = pickle.loads(pickle.dumps(keep_in_fp32(model, ["0.blocks.1.down", "0.head"])))
    torch.compiler.reset()
    expected = run(copy.deepcopy(model))
    assert torch.equal(run(torch.compile(model, backend="eager", fullgraph=True)), expected)
    wide(X)
    assert is_right(model[1].running_mean, wide[1].running_mean)
    assert model[1].weight.dtype == (torch.float16 if how == "half" else torch.float32)


def error_of(narrow, wide):
    return (narrow.float() - wide).norm() / wide.norm()


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize(("gain", "rtol"), [(1500, 0.05), (4500, 0.05), (4500, 1e-3)])
@torch.no_grad()
def test_huge_attention_scores(attention, gain, rtol):
    """At 4500, the scores are also larger than float16's mask."""
    model = architectures.build("llama", attention)
    model = architectures.scale(model, gain, ["q_proj", "k_proj"]).half()
    tokens = torch.randint(64, (2, 16), generator=torch.Generator().manual_seed(0))
    expected = copy.deepcopy(model).float()(tokens).logits
    names = repair(model, lambda: model(tokens).logits, rtol=rtol)
    assert error_of(model(tokens).logits, expected) <= rtol
    assert rtol < 0.05 or "" not in names
    other = torch.cat([tokens[:, :8], tokens[:, :8]], 1)
    assert torch.equal(model(other).logits[:, :8], model(tokens).logits[:, :8])


@torch.no_grad()
def test_a_large_cache_does_not_hide_wrong_logits():
    model = architectures.scale(architectures.build("llama", "eager"), 100, ["q_proj", "k_proj"])
    wide = copy.deepcopy(architectures.scale(model, 30, ["v_proj"]).bfloat16()).float()
    tokens = torch.randint(64, (2, 64), generator=torch.Generator().manual_seed(0))
    report = drift(wide, "bf16")(tokens)[1]
    assert report.error < 0.05 < error_of(model(tokens).logits, wide(tokens).logits)
    assert "the result's 'logits' is" in str(report)
    repair(model, lambda: model(tokens))
    assert error_of(model(tokens).logits, wide(tokens).logits) <= 0.05


def test_a_compiled_model_has_the_names_of_its_reports():
    model = torch.compile(Model().half(), backend="eager")
    assert repair(model, lambda: model(X.half())) == ["blocks.1.down"]
    assert keep_in_fp32(model, "head").head.weight.dtype == torch.float32


def test_a_weight_that_is_inf_is_beyond_repair():
    model = nn.Linear(8, 8).half()
    model.weight.data[0, 0] = torch.inf
    with pytest.raises(RuntimeError, match="already holds inf"):
        repair(model, lambda: model(X.half()))


class Angles(nn.Module):
    def forward(self, x):
        return (x * 333.3).cos() + torch.randn_like(x) / 10


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_what_is_finite_but_wrong_is_kept_too(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(Angles(), nn.Dropout(), nn.Linear(8, 8)).to(dtype)
    x, state = X.to(dtype) * 9, torch.get_rng_state()
    assert repair(model, lambda: model(x), rtol=None) == []
    assert repair(model, lambda: model(x).sum().backward()) == []
    assert repair(model, lambda: model(x)) == ["0"]
    assert torch.equal(torch.get_rng_state(), state)


def test_what_never_agrees_raises():
    model, inputs = Model((1,)).half(), iter(X.half().expand(9, -1, -1).flatten(0, 1))
    with pytest.raises(RuntimeError, match="same result each time"):
        repair(model, lambda: model(next(inputs)))
    assert is_untouched(model)
    with pytest.raises(ValueError, match="rtol must be 0 or more"):
        repair(model, lambda: model(X.half()), rtol=float("nan"))
    with pytest.raises(TypeError, match="rtol must be a number"):
        repair(model, lambda: model(X.half()), rtol="1")


class Tied(nn.Module):
    def __init__(self, functional):
        super().__init__()
        self.embed, self.mix, self.norm = nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8)
        self.embed.weight.data *= 3000
        self.norm.weight.data *= 30
        self.head = None if functional else nn.Linear(8, 9, bias=False)
        if self.head:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.norm(self.mix(self.embed(tokens)))
        return self.head(x) if self.head else x @ self.embed.weight.T


@pytest.mark.parametrize(("functional", "names"), [(False, ["head"]), (True, ["norm", "embed"])])
def test_a_tied_head(functional, names):
    torch.manual_seed(0)
    model, tokens = Tied(functional).half(), torch.arange(9)
    expected = copy.deepcopy(model).float()(tokens)
    assert repair(model, lambda: model(tokens)) == names
    assert error_of(model(tokens), expected) < 0.01


def test_prediction_knows_what_is_kept():
    assert watch(Model(), fits="fp16")(X)[1].first.module == "blocks.1.down"
    assert watch(keep_in_fp32(Model(), ["blocks.1.down"]), fits="fp16")(X)[1].first is None


@pytest.mark.parametrize("names", [[""], ["blocks"], ["blocks.1", "blocks.1.down"]])
def test_whole_parts_can_be_kept(names):
    assert is_right(keep_in_fp32(Model().half(), names)(X.half()), Model()(X))


def test_running_statistics_are_still_updated():
    model = keep_in_fp32(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).half(), ["0"])
    model(X.half() + 5)
    expected = 0.1 * model[0](X + 5).mean(0)
    assert torch.allclose(model[1].running_mean.float(), expected, atol=1e-3)
    assert model[1].num_batches_tracked == 1


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    expected = model(X)
    assert is_right(keep_in_fp32(model.half(), ["0"])(X.half()), expected)
    assert model[2].weight is model[0].weight


class Sum(nn.Module):
    def __init__(self):
        super().__init__()
        self.term, self.norm = nn.Linear(8, 8), nn.LayerNorm(8)

    def forward(self, x):
        return self.norm(x * 15000 + self.term(x) + self.term.weight.new_tensor(0) + x * 15000)


class Scores(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return ((self.query(x) * 300) @ (self.key(x) * 300).T).softmax(-1) @ x


@pytest.mark.parametrize(("kind", "names"), [(Sum, ["0.term"]), (Scores, ["0"])])
def test_trouble_between_modules(kind, names):
    torch.manual_seed(0)
    model = nn.Sequential(kind(), nn.Linear(8, 2))
    expected, run = model(X), narrowed(model, "half")
    assert repair(model, run) == names
    assert is_right(run(), expected)


def test_a_run_that_raises_on_the_nans():
    model = Model().half()
    assert repair(model, lambda: torch.multinomial(model(X.half()).softmax(-1), 1)) == [
        "blocks.1.down"
    ]


@pytest.mark.parametrize("how", ["half", "autocast"])
def test_the_trials_leave_no_nan_in_statistics_or_gradients(how):
    model = nn.Sequential(Block(1500, nn.LayerNorm), nn.LayerNorm(8), nn.BatchNorm1d(8))
    run = narrowed(model, how)
    weight = model[0].down.weight
    weight.grad = torch.ones_like(weight)
    assert repair(model, lambda: run()[0, 0].backward()) == ["0.down"]
    assert (model[2].running_mean.tolist(), model[2].running_var.tolist()) == ([0] * 8, [1] * 8)
    assert model[2].num_batches_tracked == 0
    assert torch.equal(weight.grad, torch.ones(8, 8))
    assert model[1].weight.grad is None


def is_untouched(model):
    halves = all(p.dtype == torch.float16 for p in model.parameters())
    return halves and not any("forward" in vars(each) for each in model.modules())


def test_what_float32_does_not_cure_changes_nothing():
    model = Model().half()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"do not cure(.|\n)*division by zero"):
        repair(model, lambda: model(X.half()) / 0)
    assert is_untouched(model)
    assert all(map(torch.equal, before.values(), model.state_dict().values()))


def test_bad_arguments_change_nothing():
    model = Model().half()
    with pytest.raises(ValueError, match=r"did you mean 'blocks\.1\.down'"):
        keep_in_fp32(model, ["head", "blocks.1.dwn"])
    with pytest.raises(TypeError, match="as strings"):
        keep_in_fp32(model, [model.head])
    with pytest.raises(TypeError, match="list of module paths"):
        keep_in_fp32(model, None)
    with pytest.raises(TypeError, match="run must be a function"):
        repair(model, X)
    with pytest.raises(ValueError, match="must call the model"):
        repair(model, lambda: None)
    with pytest.raises(KeyError):
        repair(model, lambda: {}["mine"])
    assert is_untouched(model)
