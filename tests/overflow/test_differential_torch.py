"""What `fits=` predicts, against what the real narrow run does."""

import copy
import random

import pytest
import torch
from torch.nn import functional  # noqa: F401  The programs use it.

from lowbit import FP16, drift, watch
from tests.overflow import architectures

# Each makes a new 4 x 4 value of earlier ones, a and b.
LINES = """\
{a} * {b}
{a} + {b}
{a} - {b}
{a} / {b}
{a} / ({b}.abs() + 1e-8)
{a} * 300
{a} * 1e-4
{a} @ {b}.T
{a}.exp()
({a}.abs() + 1e-8).log()
{a}.tanh()
{a}.sigmoid()
{a}.relu()
{a} * ({a} * {a}).mean(-1, keepdim=True).rsqrt()
{a}.softmax(-1)
{a}.softmax(-1, dtype=torch.float32).to({b}.dtype)
({a} + torch.full((4, 4), torch.finfo({a}.dtype).min, dtype={a}.dtype).triu(1)).softmax(-1)
{a}.masked_fill({b} > 0, torch.finfo({a}.dtype).min).softmax(-1)
functional.normalize({a})
functional.layer_norm({a}, (4,))
functional.gelu({a})
functional.dropout({a})
{a} + torch.randn_like({b})
({a}.float() ** 2).type_as({b})
({a}.float() * {b}.float() / 1e4).to(x.dtype)
({a}.to(torch.float32) * 1e3).clamp(-9, 9).to(dtype)
torch.where({a} > 1, {a}, {b})
{a}.clamp(min=torch.finfo({a}.dtype).tiny).log()
{a}.clone().mul_({b})
{a}.clone().index_add_(0, torch.tensor([0, 0, 1, 1]), {b})
torch.cat([{a}[:2], {b}.T[2:]])
{a}.cumsum(0)
{a}.gather(1, {b}.argsort(1))
written({a}, {b})""".splitlines()


def written(a, b):
    result = a.clone()
    result[1:3].T.add_(b[:, :2])
    return result


def program(seed):
    """A function of one array, which for odd seeds also returns a gradient, and that array."""
    chooser, names = random.Random(seed), ["x"]
    lines = ["def f(x):", "dtype = x.dtype", f"x = x.clone().requires_grad_({seed % 2 == 1})"]
    for number in range(chooser.randint(2, 5)):
        lines.append(
            f"v{number} = {chooser.choice(LINES).format(a=names[-1], b=chooser.choice(names))}"
        )
        names.append(f"v{number}")
    gradient = f", torch.autograd.grad({names[-1]}, x, torch.ones_like(x))" if seed % 2 else ""
    source, scope = "\n    ".join([*lines, f"return {names[-1]}{gradient}"]), dict(globals())
    exec(compile(source, "program.py", "exec"), scope)
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))
    return scope["f"], (x * chooser.choice([1e-3, 1, 1, 30, 300])).half().float(), source


def harm(report):
    first = report.first
    return first and (first.kind, first.source, first.phase)


@pytest.mark.parametrize(
    "seeds", [range(120), pytest.param(range(120, 800), marks=pytest.mark.whole)], ids=str
)
def test_generated_programs(seeds):
    harmed, wrong = 0, []
    for seed in seeds:
        f, x, source = program(seed)
        torch.manual_seed(seed)
        result, predicted = watch(f, fits=FP16)(x)
        after = torch.rand(1)
        torch.manual_seed(seed)
        torch.testing.assert_close(
            (result, after), (f(x), torch.rand(1)), rtol=0, atol=0, equal_nan=True
        )
        torch.manual_seed(seed)
        real = drift(f, FP16)(x)[1] if "randn" in source else watch(f)(x.half())[1]
        harmed += real.first is not None
        if harm(predicted) != harm(real) or predicted.unsure:
            wrong.append(f"seed {seed}\n{source}\n{predicted}\n{real}")
    assert not wrong, "\n\n".join([f"{len(wrong)} differ", *wrong[:5]])
    assert 0.2 < harmed / len(seeds) < 0.8


@pytest.mark.parametrize("attention", ["eager", None])
@torch.no_grad()
def test_architectures_as_their_weights_grow(attention, sample):
    wrong = []
    for name in sample(architectures.NAMES, 3):
        model, verdicts = architectures.build(name, attention), []
        batch = architectures.batch_for(model)
        for gain in (1, 30, 10, 10, 10, 10):
            wide, predicted = watch(architectures.scale(model, gain), fits=FP16)(**batch)
            narrow, real = watch(copy.deepcopy(model).half())(**architectures.halved(batch))
            assert torch.equal(wide[0], model(**batch)[0]) or not wide[0].isfinite().all()
            assert narrow[0].isfinite().all() or predicted.first, name
            verdicts.append(real.first is not None)
            if (predicted.first is not None) != verdicts[-1] or (
                predicted.unsure and not any(verdicts)
            ):
                wrong.append(f"{name}, round {len(verdicts)}\n{predicted}\n{real}")
            if verdicts[-1]:
                break
        assert (verdicts[0], verdicts[-1]) == (False, True), f"{name}\n{real}"
    assert not wrong, "\n\n".join(wrong)
