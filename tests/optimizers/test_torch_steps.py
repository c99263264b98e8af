"""The values that a step writes: against the reference, torch's optimizers and known answers."""

import itertools

import numpy as np
import pytest
import torch

from lowbit import _chunks, _native
from lowbit.optimizers import _rounding
from lowbit.torch_backend.optim import SGD, AdamW, _base, stochastic
from tests.frameworks import FRAMEWORKS
from tests.optimizers import reference
from tests.optimizers.reference import problem
from tests.rounding.reference import assert_same, random_bits
from tests.torch_backend.common import independent, noise

TORCH = FRAMEWORKS["torch"]
SEED = 2**63 + 2**31 + 5
CASES = [
    (AdamW, {}),
    (AdamW, {"amsgrad": True, "lr": 0.3, "eps": 1e-20, "weight_decay": 0}),
    (SGD, {"lr": 0.01}),
    (SGD, {"lr": 0.01, "momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    (SGD, {"lr": 0.01, "momentum": 0.8, "nesterov": True}),
]


def train(kind, options, weights, gradients, layout=lambda x: x, seed=SEED):
    """The weights and moments of the third parameter of an optimizer."""
    parameter = torch.nn.Parameter(layout(TORCH.array(weights)))
    idle = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
    optimizer = kind([{"params": idle}, {"params": [parameter]}], seed=seed, **options)
    if gradients[0].dtype != weights.dtype:
        parameter.grad_dtype = None
    for gradient in gradients:
        parameter.grad = layout(TORCH.array(gradient))
        optimizer.step()
    moments = [x for name, x in optimizer.state[parameter].items() if name != "step"]
    return [TORCH.numpy(x) for x in (parameter, *moments)]


def check(kind, options, weights, gradients, **rest):
    def random(step):
        return random_bits(weights.shape, reference.step_key(SEED, step), 2 * 2**40)

    oracle = reference.adamw if kind is AdamW else reference.sgd
    expected = oracle(weights, gradients, random, **options)
    got = train(kind, options, weights, gradients, **rest)
    assert len(got) == len(expected)
    for mine, theirs in zip(got, expected):
        assert_same(mine, theirs, note=f"{kind.__name__} {options}")


@pytest.fixture
def exact_roots(monkeypatch):
    """torch's own float32 square root may be off by one in the last place."""
    monkeypatch.setattr("array_api_compat.torch.sqrt", lambda x: x.double().sqrt().float())


@pytest.mark.usefixtures("exact_roots")
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_against_the_reference(isa, dtype):
    for (kind, options), hard in itertools.product(CASES, [False, True]):
        check(kind, options, *problem((7, 331), dtype, hard=hard))
    for shape in [(), (0, 3), (1,), (256,)]:
        check(AdamW, {}, *problem(shape, dtype))


@pytest.mark.usefixtures("exact_roots")
@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_gradients_of_another_dtype(isa):
    for dtype, other in itertools.permutations(["bfloat16", "float16", "float32"], 2):
        for kind, options in CASES[::3]:
            check(kind, options, *problem((999,), dtype, gradient_dtype=other, hard=True))


@pytest.mark.usefixtures("exact_roots")
def test_strides_chunks_threads_and_flush_to_zero_change_nothing(isa, monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK", 5000)
    arrays, before = problem((9, 5, 40, 41), "bfloat16", 2, hard=True), torch.get_num_threads()
    check(AdamW, {}, *arrays, layout=lambda x: x.contiguous(memory_format=torch.channels_last))
    try:
        torch.set_num_threads(3)
        expected = train(AdamW, {}, *arrays)
        check(AdamW, {}, *arrays)
        torch.set_num_threads(1)
        torch.set_flush_denormal(_native.enabled)
        got = train(AdamW, {}, *arrays)
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)
    for mine, theirs in zip(got, expected):
        assert_same(mine, theirs)


def test_known_answers(isa):
    """A change here breaks the exact resumption of every saved run."""
    assert _base.step_key(0, 1) == 0xE46A8B6E93E22525
    assert _base.step_key(SEED, 2**32 + 7) == 0x2962D8D5901B598F
    weights = np.linspace(1, 2, 8).astype(reference.BF16)
    gradients = [np.linspace(-1, 3, 8).astype(reference.BF16) / n for n in (1, 2, 4)]
    gradients = [gradient.astype(reference.BF16) for gradient in gradients]
    adam, sgd = (train(*CASES[i], weights, gradients, seed=7) for i in (0, 3))
    assert [x.view(np.uint16).byteswap().tobytes().hex(" ", 2) for x in (*adam, *sgd)] == [
        "3f80 3f92 3fa5 3fb7 3fc9 3fda 3fee 3fff",
        "be1a bd84 3cb0 3ddd 3e48 3e8f 3ebb 3ee7",
        "3aac 397b 37df 3a2f 3b0f 3b94 3bfc 3c40",
        "3f84 3f94 3fa3 3fb3 3fc3 3fd0 3fe0 3ff1",
        "bf91 bea4 3efe 3fa7 4009 403c 4070 4092",
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_wide_parameters_match_torch(kind, options, maximize, dtype):
    def run(kind):
        torch.manual_seed(0)
        a, b, late = (torch.nn.Parameter(torch.randn(33, 9, dtype=dtype)) for _ in range(3))
        groups = [{"params": [a]}, {"params": [b], "lr": 0.02, "weight_decay": 0.3}]
        optimizer = kind(groups, maximize=maximize, **options)
        optimizer.add_param_group({"params": [late]})
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40)
        for step in range(30):
            optimizer.zero_grad()
            for parameter in (a, b, late)[: 2 if step % 7 < 3 else 3]:
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
            schedule.step()
        states = optimizer.state_dict()["state"].values()
        return [a, b, late, *(x for state in states for k, x in state.items() if k != "step")]

    tolerance = 1e-13 if dtype == torch.float64 else 5e-6
    expected = run(getattr(torch.optim, kind.__name__))
    torch.testing.assert_close(run(kind), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_small_steps_add_up(dtype):
    size = torch.finfo(dtype).eps / 8
    for kind, mean in [(SGD, 1 + 512 * size), (torch.optim.SGD, 1)]:
        weight = torch.nn.Parameter(torch.ones(10_000, dtype=dtype))
        optimizer, weight.grad = kind([weight], lr=size), -torch.ones_like(weight)
        for _ in range(512):
            optimizer.step()
        assert weight.double().mean().item() == pytest.approx(mean, abs=2.5 * size)


def test_bits_differ_by_seed_step_and_parameter_and_by_nothing_else():
    def rounded(seed, torch_seed=0):
        torch.manual_seed(torch_seed)
        weights = [torch.nn.Parameter(torch.ones(8192, dtype=torch.bfloat16)) for _ in range(3)]
        groups = [{"params": weights[:2]}, {"params": weights[2:]}]
        optimizer, results, before = SGD(groups, 2**-8, seed=seed), [], torch.get_rng_state()
        for _ in range(2):
            for weight in weights:
                weight.data, weight.grad = torch.ones_like(weight), -torch.ones_like(weight)
            optimizer.step()
            results += [weight.detach() for weight in weights]
        assert torch.equal(torch.get_rng_state(), before)
        return results

    assert all(map(torch.equal, rounded(0), rounded(0, torch_seed=1)))
    assert all(itertools.starmap(independent, itertools.combinations(rounded(0) + rounded(1), 2)))


def test_the_three_writes_are_unbiased_and_all_but_independent():
    random = np.arange(2**16)
    writes = [random * _rounding.NEXT_WRITE**write % 2**16 for write in range(3)]
    assert all(np.array_equal(np.sort(each), random) for each in writes)
    cells = np.histogramdd(np.transpose(writes), 8, [(0, 2**16)] * 3)[0]
    joint = cells.cumsum(0).cumsum(1).cumsum(2) / 2**16
    each = np.arange(1, 9) / 8
    assert np.abs(joint - np.einsum("i,j,k", each, each, each)).max() < 5e-4


@pytest.mark.parametrize("size", [2**-24, 1e-6, 1e-4, 6e4])
def test_float16_steps_keep_their_size_for_any_gradient(size):
    weight = torch.nn.Parameter(torch.zeros(4096, dtype=torch.float16))
    optimizer = AdamW([weight], lr=1e-3, eps=1e-12, weight_decay=0)
    for _ in range(30):
        before, weight.grad = weight.detach().float(), torch.full_like(weight, size)
        optimizer.step()
        assert ((before - weight) / 1e-3 - 1).abs().max() < 0.07


def test_moments_follow_float32_ones_over_a_long_run():
    moments = []
    for dtype in (torch.float32, torch.bfloat16):
        weight = torch.nn.Parameter(torch.zeros(4096, dtype=dtype))
        optimizer = AdamW([weight])
        for step in range(1500):  # Rounded to nearest, the second moment would never decay.
            weight.grad = noise(4096).bfloat16().to(dtype) * (1 if step < 100 else 2**-4)
            optimizer.step()
        moments.append(optimizer.state[weight]["exp_avg_sq"].float())
    assert (moments[1] / moments[0]).mean().item() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("kind", [AdamW, lambda *a, **k: stochastic(torch.optim.AdamW(*a, **k))])
def test_amsgrad_follows_float32(kind):
    roots = []
    for each, dtype in [(torch.optim.AdamW, torch.float32), (kind, torch.bfloat16)]:
        weight, generator = torch.nn.Parameter(torch.zeros(256, dtype=dtype)), torch.Generator()
        optimizer = each([weight], betas=(0.9, 0.99), amsgrad=True)
        for _ in range(500):
            weight.grad = (1 + torch.randn(256, generator=generator) / 9).bfloat16().to(dtype)
            optimizer.step()
        roots.append(optimizer.state[weight]["max_exp_avg_sq"].float().sqrt())
    torch.testing.assert_close(*roots, rtol=1e-5, atol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_draws_the_same_bits():
    arrays = problem((300, 500), "bfloat16")
    on_cuda = train(AdamW, {}, *arrays, layout=torch.Tensor.cuda)
    for got, expected in zip(on_cuda, train(AdamW, {}, *arrays)):
        assert (got != expected).mean() < 1e-3
