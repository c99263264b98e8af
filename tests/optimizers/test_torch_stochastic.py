"""`stochastic` in torch: on every optimizer, under the tools that drive one, and its refusals."""

import copy
import pickle
import pickletools

import numpy as np
import pytest
import torch

import lowbit
from lowbit.torch_backend.optim import AdamW, stochastic
from tests.optimizers import reference
from tests.optimizers.test_torch_interface import (
    assert_identical,
    everything,
    loss,
    model,
    saved_and_loaded,
    train,
)
from tests.rounding.reference import assert_same, random_bits
from tests.torch_backend.common import noise

NAMES = [
    name
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS")
]
CASES = [(name, {}) for name in NAMES] + [
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "foreach": True}),
    ("Adam", {"fused": True}),
    ("Adagrad", {"initial_accumulator_value": 0.5}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
]


def start(name, options, dtype, wrap=stochastic):
    weights = [torch.nn.Parameter(torch.ones(shape, dtype=dtype)) for shape in [(64, 48), (5, 8)]]
    lr = 0.5 if name == "Adadelta" else 1e-3 if name in ("Adagrad", "Muon") else 1e-4
    return weights, wrap(getattr(torch.optim, name)(weights, lr=lr, **options))


def advance(weights, optimizer, steps):
    for step in steps:
        for weight in weights:
            drawn = torch.randn(weight.shape, generator=torch.Generator().manual_seed(step))
            gradient = (1 + drawn).bfloat16().half().to(weight.dtype)
            sparse = isinstance(optimizer, torch.optim.SparseAdam)
            weight.grad = gradient.to_sparse(1) if sparse else gradient
        optimizer.step()
    return weights, optimizer.state_dict()["state"]


@pytest.mark.parametrize(("name", "options"), CASES)
def test_each_follows_float32(name, options):
    expected = advance(*start(name, options, torch.float32, lambda x: x), range(30))
    assert_identical(advance(*start(name, options, torch.float32), range(30)), expected)
    for dtype in (torch.bfloat16, torch.float16):
        weights, optimizer = start(name, options, dtype)
        advance(weights, optimizer, range(30))
        assert isinstance(optimizer, getattr(torch.optim, name))
        error, moved = weights[0].double() - expected[0][0], (1 - expected[0][0]).mean().item()
        assert abs(error.mean()) < 4 * error.std() / error.numel() ** 0.5 + 0.01 * moved < moved
        dtypes = {x.dtype for x in optimizer.state[weights[0]].values() if np.ndim(x)}
        is_delicate = "amsgrad" in options or "centered" in options
        assert dtypes <= {torch.bfloat16, torch.float32 if is_delicate else None}


@pytest.mark.parametrize(("name", "options"), CASES)
def test_each_resumes_and_copies_bit_for_bit(name, options):
    weights, optimizer = start(name, options, torch.float16, lambda x: stochastic(x, np.int64(5)))
    advance(weights, optimizer, range(3))
    resumed = start(name, options, torch.float16)
    for mine, theirs in zip(resumed[0], weights):
        mine.data.copy_(theirs)
    resumed[1].load_state_dict(saved_and_loaded(optimizer.state_dict()))
    assert_identical(resumed[1].state_dict()["state"], optimizer.state_dict()["state"])
    runs = [resumed, copy.deepcopy((weights, optimizer))]
    runs.append(pickle.loads(pickle.dumps((weights, optimizer))))
    expected = advance(weights, optimizer, range(3, 6))
    for run in runs:
        assert_identical(advance(*run, range(3, 6)), expected)


def test_the_bits_are_the_documented_ones(isa):
    idle, weight = torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(noise(999).half())
    before, gradient = weight.detach().float().numpy(), noise(999).flip(0).half()
    optimizer, weight.grad = stochastic(torch.optim.SGD([idle, weight], 2**-7, 0.5), 9), gradient
    optimizer.step()
    key, wide = reference.step_key(9, 1), gradient.float().numpy()
    expected = reference.written(
        before - wide / 128, np.float16, random_bits((999,), key, 2**40), 0
    )
    assert_same(weight.detach().numpy(), expected)
    random = random_bits((999,), key, reference.offset_of_path("1", "momentum_buffer"))
    got = optimizer.state[weight]["momentum_buffer"].float().numpy()
    assert_same(got, reference.written(wide, reference.BF16, random, 0).astype(np.float32))


def test_float16_steps_keep_their_size_after_loading_too():
    weight = torch.nn.Parameter(torch.zeros(4096, dtype=torch.float16))
    optimizer = stochastic(torch.optim.Adam([weight], lr=1e-3))
    for _ in range(10):
        before, weight.grad = weight.detach().float(), torch.full_like(weight, 1e-4)
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        assert ((before - weight) / 1e-3 - 1).abs().max() < 0.05


def test_extra_memory_is_a_few_copies_of_the_largest_parameter():
    weights = [torch.nn.Parameter(torch.ones(256, 256, dtype=torch.bfloat16)) for _ in range(24)]
    optimizer = stochastic(torch.optim.Adam(weights))
    advance(weights, optimizer, range(1))
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda x: x.start_ns())
    held = np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"])
    assert 4 <= held.max() / (4 * 256 * 256) <= 8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_schedulers_hooks_closures_and_new_groups(scheduler_first):
    nets, calls = [model(), model()], []
    plain = stochastic(torch.optim.NAdam(nets[0].parameters(), lr=2**-8))
    for rate in (2**-8, 2**-9):
        plain.param_groups[0]["lr"] = rate
        train(nets[0], plain, 1)

    optimizer = torch.optim.NAdam(nets[1][0].parameters(), lr=2**-8)
    optimizer.register_step_pre_hook(lambda o, *_: calls.append(o.param_groups[0]["params"][0]))
    if not scheduler_first:
        optimizer = stochastic(optimizer)
    optimizer.add_param_group({"params": nets[1][2].parameters()})
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer = stochastic(optimizer)
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))

    def closure():
        optimizer.zero_grad()
        (value := loss(nets[1])).backward()
        return value

    assert optimizer.step(closure) == loss(model())
    schedule.step()
    closure()
    optimizer.step()
    assert_identical(everything(nets[1], optimizer), everything(nets[0], plain))
    assert list(map(id, calls)) == [id(nets[1][0].weight), id("after")] * 2


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_unscales_in_float32_and_skips_overflows(fused):
    weights = [torch.nn.Parameter(torch.zeros(9, dtype=x)) for x in (torch.float16, torch.float32)]
    optimizer = stochastic(torch.optim.SGD(weights, lr=2.0**20, fused=fused))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for size in (1.0, 2.0**-30):
        optimizer.zero_grad()
        scaler.scale(sum(weight.float().sum() for weight in weights) * size).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2.0**19
    assert all((weight == -(2.0**-10)).all() for weight in weights)


class Normalized(torch.optim.Optimizer):
    """It computes across parameters, counts in three places, and looks ahead with its closure."""

    def __init__(self, parameters):
        super().__init__(parameters, {"count": 0})
        self.count = 0

    @torch.no_grad()
    def step(self, closure=None):
        weights = [x for group in self.param_groups for x in group["params"]]
        if closure is not None:
            for weight in weights:
                weight += 1
            value = torch.enable_grad()(closure)()
        norm = torch.cat([x.grad.flatten() for x in weights]).norm()
        self.count += 1
        self.param_groups[0]["count"] += 1
        self.state["count"] = self.state.get("count", 0) + 1
        for weight in weights:
            weight.data = weight.data - weight.grad / norm
        return None if closure is None else value


def test_an_unknown_optimizer_sees_all_its_parameters_at_once():
    weights = [torch.nn.Parameter(torch.ones(2**17, dtype=x)) for x in (torch.half, torch.float)]
    optimizer = stochastic(Normalized(weights))

    def closure():
        optimizer.zero_grad()
        (value := sum(weight.float().square().mean() for weight in weights)).backward()
        return value

    assert optimizer.step(closure) == 8
    optimizer.step()
    assert all((weight == 2 - 2 * 2**-9).all() for weight in weights)
    assert (optimizer.count, optimizer.param_groups[0]["count"], optimizer.state["count"]) == (
        2,
    ) * 3
    apart = stochastic(Normalized(weights), separable=True)
    assert stochastic(apart, separable=True) is stochastic(apart) is apart
    with pytest.raises(ValueError, match="stochastic already, with separable=True"):
        stochastic(apart, separable=False)
    apart.step()
    assert apart.count == 2


def test_a_failed_step_leaves_the_optimizer_whole():
    table = torch.nn.Embedding(9, 8, sparse=True).bfloat16()
    optimizer, before = stochastic(torch.optim.Adam(table.parameters())), table.weight.clone()
    table(torch.tensor([1])).sum().backward()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert optimizer.param_groups[0]["params"][0] is table.weight
    assert torch.equal(table.weight, before)


def test_a_pickle_names_only_public_paths():
    data = pickle.dumps(stochastic(torch.optim.Adam([torch.ones(1)])), 2)
    names = [text for _, text, _ in pickletools.genops(data) if str(text).startswith("lowbit")]
    assert names == ["lowbit.torch_backend.optim stochastic"]


def test_lowbits_own_only_take_the_seed():
    optimizer = AdamW(model().parameters(), seed=3)
    assert stochastic(optimizer).param_groups[0]["seed"] == 3
    assert type(stochastic(optimizer, 4)) is AdamW
    assert optimizer.param_groups[0]["seed"] == 4


def test_refusals():
    def adam(**attributes):
        optimizer = torch.optim.Adam(weights)
        vars(optimizer).update(attributes)
        return optimizer

    weights = [*model().parameters()]
    for optimizer, message in [
        (torch.optim.LBFGS(weights), "can't serve LBFGS"),
        (torch.optim.Adam, "pass an instance"),
        (torch.optim.Adam(weights, capturable=True), "capturable=True"),
        (torch.optim.Adam(weights, differentiable=True), "differentiable=True"),
        (adam(base=adam()), "wraps the optimizer `base`"),
        (adam(slow={weights[0]: 1}), "through `slow`"),
        (adam(step=lambda: None), "has been replaced"),
    ]:
        kind = type(optimizer)
        with pytest.raises((TypeError, ValueError), match=message):
            stochastic(optimizer)
        assert type(optimizer) is kind
    with pytest.raises(ValueError, match="seed must be from"):
        stochastic(adam(), -1)


def test_a_moving_average_follows_float32_if_it_is_rounded_stochastically():
    def average(old, new, count):
        exact = torch.lerp(old.float(), new.float(), 0.001)
        return lowbit.cast(exact, old.dtype, rounding="stochastic")

    torch.manual_seed(0)
    for function, mean in [(average, 2 - 0.999**1000), (lambda a, b, _: a.lerp(b, 0.001), 1)]:
        ema, target = torch.ones(4096).bfloat16(), torch.full((4096,), 2).bfloat16()
        for count in range(1000):
            ema = function(ema, target, count)
        assert ema.float().mean().item() == pytest.approx(mean, abs=0.004)
