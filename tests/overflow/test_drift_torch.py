"""`drift` in torch, against narrow runs that are made by hand."""

import copy
import functools
import json
import math
import pickle
import random

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import lowbit
from lowbit import BF16, FP16, drift
from lowbit.torch_backend import keep_in_fp32
from tests.overflow import architectures
from tests.overflow.networks import Net, nothing_is_left
from tests.overflow.watching import line_of


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def error_of(narrow, wide):
    return ((narrow.double() - wide).norm() / wide.double().norm()).item()


def rotary(rates):
    positions = torch.arange(4096).to(rates.dtype)
    angles = torch.outer(positions, rates)
    both = torch.cat([angles, angles], -1)
    return both.cos(), both.sin()


RATES = 1e4 ** -torch.linspace(0, 1, 32)


def test_rotary_angles():
    worst = drift(rotary, BF16)(RATES)[1].worst
    assert worst.op in ("cos", "sin")
    assert worst.before < 0.01 < 0.3 < worst.after
    assert (worst.cause.op, worst.cause.source) == ("mul", line_of(rotary, "outer"))


def test_a_variance_that_cancels():
    def variance(x):
        return (x * x).mean() - x.mean() ** 2

    x = torch.randn(4096) + 100
    result, report = drift(variance, torch.bfloat16)(x)
    assert result == variance(x)
    assert report.error == pytest.approx(error_of(variance(x.bfloat16()), result))
    assert (report.worst.op, report.first) == ("sub", None)
    assert "nearly equal" in str(report)


@pytest.mark.parametrize(
    "update",
    [
        lambda w, g: w.add_(g * 1e-3),
        lambda w, g: w + 1e-3,
        lambda w, g: w.add_(g, alpha=1e-3),
        lambda w, g: w + 1e-3 * (g + 2 - w),
    ],
)
def test_an_absorbed_add_is_summed_over_its_runs(update):
    def loop(w, g):
        for _ in range(200):
            w = update(w, g)
        return w * 1.7

    report = drift(loop, BF16)(torch.rand(64) + 1, torch.rand(64) + 1)[1]
    assert (report.worst.op, report.worst.cause) == ("add", None)
    assert report.worst.added == pytest.approx(report.error, rel=0.1)


def test_what_feeds_nothing_is_no_row():
    def fn(x):
        (x * 1001).cos().sum().item()
        return (x + 1).sum().item()

    assert {row.op for row in drift(fn, BF16)(torch.randn(99))[1].rows} == {"add", "sum"}


def test_through_the_backward_pass():
    def gradient(x):
        y = x.sin() * 1e-3 + x
        return torch.autograd.grad(y.sum(), x)[0]

    x = (torch.rand(99) * 1000).requires_grad_()
    report = drift(gradient, BF16)(x)[1]
    assert report.error == pytest.approx(error_of(gradient(x.bfloat16()), gradient(x)), rel=1e-3)
    worst = report.worst
    assert (worst.op, worst.phase, worst.source) == ("cos", "backward", line_of(gradient, "sin"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_the_error_is_that_of_the_converted_model(dtype, sample):
    for name in sample(architectures.NAMES, 2):
        model = architectures.build(name, "eager")
        batch = architectures.batch_for(model)
        result, report = drift(lambda model=model, **batch: model(**batch)[0], dtype)(**batch)
        assert torch.equal(result, model(**batch)[0])
        narrow = {key: x.to(dtype) if x.is_floating_point() else x for key, x in batch.items()}
        assert report.error == pytest.approx(
            error_of(model.to(dtype)(**narrow)[0], result), rel=1e-2
        )
        assert report.worst.after < 0.5, f"{name}: {report}"
        assert (report.first, report.unsure) == (None, [])


def test_gradients_that_meet_in_another_order_are_no_drift():
    def gradient(x):
        wide = x.float()
        y = x + (wide * wide.square().mean().rsqrt()).to(x.dtype)
        return torch.autograd.grad(y.sin().sum(), x)

    rows = drift(gradient, FP16)(torch.randn(64, requires_grad=True))[1].rows
    assert ("add", "backward") in [(row.op, row.phase) for row in rows]
    assert max(row.after for row in rows) < 0.05


def test_the_modules_in_which_the_error_begins_are_those_to_keep():
    model = nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    model[0].bias.data += 64
    x = torch.randn(8, 64).bfloat16().float()
    report = drift(model, BF16)(x)[1]
    assert (report.worst.module, report.worst.cause.module) == ("1", "0")
    assert report.modules["0"] > 0.6
    assert drift(keep_in_fp32(model, "0"), BF16)(x)[1].error < report.error / 10


def test_under_torch_func_and_with_sparse_gradients():
    layer, table = nn.Linear(8, 8), nn.Embedding(9, 8, sparse=True)

    def gradients(x):
        table(torch.tensor([1, 2])).square().sum().backward()
        return torch.vmap(torch.func.grad(lambda y: layer(y).square().sum()))(x), table.weight.grad

    for _ in range(2):  # The second time there are gradients to add to.
        assert 0 < drift(gradients, FP16)(torch.randn(3, 8))[1].error < 2e-3
    assert lowbit.watch(gradients, fits=FP16)(torch.randn(3, 8))[1].first is None


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
        self.body[3].weight = self.body[0].weight
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(x.dtype)
        return self.body(x + torch.randn_like(x) + random.random() + np.random.rand())


@pytest.mark.parametrize("make", [torch.optim.Adam, lowbit.torch_backend.optim.AdamW])
@pytest.mark.parametrize("dtype", [BF16, lowbit.E4M3])
def test_everything_is_left_as_the_wide_run_leaves_it(make, dtype):
    def train(wrap):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model, x, total = Counting(), torch.randn(8, 4), torch.zeros(())
        optimizer, generator = make(model.parameters()), torch.Generator().manual_seed(1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

        def step(x):
            loss = (
                model(x.mul_(2) + torch.rand(4, generator=generator, dtype=x.dtype)).square().mean()
            )
            loss.backward()
            optimizer.step()
            schedule.step()
            total.add_(loss.detach())
            return loss

        losses = [wrap(step)(x) for _ in range(2)]
        gradients = [weight.grad for weight in model.parameters()]
        state = model.state_dict(), optimizer.state_dict()["state"], schedule.get_last_lr()
        assert (model.calls, model.seen) == (2, [torch.float32] * 2)
        assert nothing_is_left(model)
        return losses, gradients, state, x, total, torch.rand(1), random.random()

    def drifting(step):
        def call(x):
            loss, report = drift(step, dtype)(x)
            assert 0 < report.error < 4 * dtype.eps
            return loss

        return call

    torch.testing.assert_close(train(drifting), train(lambda step: step), rtol=0, atol=0)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*past_key_values")
def test_a_cache_is_filled_once():
    model, tokens = architectures.build("llama"), torch.tensor([[3, 4, 5]])
    cache = transformers.DynamicCache()
    for length in (3, 6):
        report = drift(lambda: model(tokens, past_key_values=cache).logits, BF16)()[1]
        assert (cache.get_seq_length(), cache.layers[0].keys.dtype) == (length, torch.float32)
        assert 0 < report.error < 0.02


def table_like(x):
    return torch.arange(4).to(x.dtype) / 3


TABLES = {}


class Tabled(nn.Module):
    own = {}  # noqa: RUF012

    def forward(self, x):
        return x * self.own.setdefault(4, table_like(x)) * TABLES.setdefault(4, table_like(x))


def test_what_the_narrow_run_caches_is_taken_back():
    x, cache, last = torch.randn(4), {}, None

    def fn(x):
        nonlocal last
        last = x if last is None else last + x
        return Tabled()(last) * cache.setdefault(4, table_like(x))

    result, report = drift(fn, BF16)(x)
    table = table_like(x)
    assert torch.equal(result, x * table * table * table)
    assert report.unsure == []


def test_a_cache_that_is_out_of_reach_is_no_all_clear():
    x, tables = torch.randn(4), []
    table = functools.cache(lambda: tables.pop())

    def fn(x):
        tables.append(table_like(x))
        return x * table()

    (doubt,) = drift(fn, BF16)(x)[1].unsure
    assert (doubt.op, "cache" in doubt.reason) == ("mul", True)


def test_an_overflow_that_the_sample_misses_is_worst():
    x = torch.ones(100_000)
    x[1] = 300
    worst = drift(lambda x: (x * x).sum(dtype=torch.float32), FP16)(x)[1].worst
    assert (worst.op, worst.after, worst.cause) == ("mul", math.inf, None)


def test_a_result_that_is_the_same_or_has_masks_gets_no_warning():
    x = torch.linspace(0, 1000, 50)
    text = str(drift(lambda x: ((x * 3.1).cos() > 2).long(), BF16)(x)[1])
    assert text.startswith("In bf16 the result is the same.")
    assert "Try" not in text
    assert "inf" not in str(drift(lambda x: x.masked_fill(x > 9, -math.inf), BF16)(x)[1])


@pytest.mark.parametrize("fmt", ["e4m3", "e5m2", "e3m2", lowbit.Format(6, 9), lowbit.Format(8, 2)])
def test_rounding_stands_in_for_a_dtype(fmt):
    def rounded(x):
        return lowbit.round_to(x, fmt)

    x = torch.randn(64, 8)
    result, report = drift(lambda x: (x * x + x).tanh(), fmt)(x)
    y = rounded(x)
    expected = rounded(rounded(rounded(y * y) + y).tanh())
    assert report.error == pytest.approx(error_of(expected, result), rel=0.02)


def test_rounding_stands_in_for_a_kernel_and_tables_follow():
    table, x = torch.randn(8, 8), torch.randn(8, 8)

    def fn(x):
        return torch.fft.rfft(x @ table).abs(), torch.linalg.qr(x).R, x.clone().cumsum_(0).numpy()

    assert 1e-3 < drift(fn, BF16)(x)[1].error < 2e-2


def test_harm_in_the_narrow_run():
    def upcast(x, wanted=False):
        return x.to(torch.float32 if wanted else x.dtype) ** 2

    report = drift(upcast, FP16)(torch.tensor([300.0]))[1]
    assert (report.error, report.first.op, report.worst.op) == (math.inf, "pow", "pow")
    assert json.loads(report.to_json())["error"] is None
    assert "does not fit" in drift(torch.neg, FP16)(torch.tensor([1e5]))[1].first.detail
    net = Net()
    report = drift(lambda: net(torch.ones(2)).softmax(0).multinomial(1), FP16)()[1]
    assert (report.first.module, report.error) == ("body.2", math.inf)
    assert net.body[0].weight.dtype == torch.float32


def test_a_harmless_overflow_and_a_mask_are_not_worst():
    def fn(x):
        return (x**3).tanh() + x.masked_fill(x > 9, torch.finfo(x.dtype).min).softmax(0)

    report = drift(fn, FP16)(torch.tensor([100.0, 0.3, 0.4]))[1]
    assert max(row.after for row in report.rows) < 0.01


def test_an_error_leaves_the_model_as_it_was():
    model = Counting()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="shapes"):
        drift(model, BF16)(torch.ones(3, 5))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert nothing_is_left(model)
    with pytest.raises(ValueError, match="dtype is the unknown format"):
        drift(model, "fp17")
    with pytest.raises(ValueError, match="lazy module"):
        drift(nn.LazyLinear(2), BF16)(torch.ones(3))


def test_nothing_to_compare_or_to_convert_is_no_all_clear():
    assert "returns nothing" in drift(lambda x: None, BF16)(torch.ones(1))[1].unsure[0].reason
    assert "nothing was converted" in str(drift(lambda: torch.ones(2) / 3, BF16)()[1])
    assert "bf16 already" in drift(torch.exp, BF16)(torch.ones(1).bfloat16())[1].unsure[0].reason


def test_the_report_as_text_json_html_plot_and_pickle(tmp_path):
    model = nn.Sequential()
    model.add_module("<b>$\\x$", nn.Linear(32, 32))
    report = drift(lambda x: functional.relu(model(rotary(x)[0][:, :32])), BF16)(RATES)[1]
    first, worst, place, cause, *_, advice = str(report).splitlines()
    assert (first[:22], worst[:10]) == ("In bf16 the result is ", "Worst: cos")
    assert "test_drift_torch.py" in place
    assert "rounding in mul" in cause
    assert "float32" in advice
    content = json.loads(report.to_json())
    assert (content["error"], content["worst"]["op"]) == (report.error, "cos")
    assert len(content["rows"]) == len(report.rows)
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()
    again = pickle.loads(pickle.dumps(report))
    assert again.rows == report.rows
    again.plot(tmp_path / "drift.png")
    assert (tmp_path / "drift.png").read_bytes().startswith(b"\x89PNG")
