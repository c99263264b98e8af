"""Saving and loading, the tools that drive an optimizer, and bad input."""

import copy
import functools
import io
import itertools
import pickle
import signal
import sys

import pytest
import torch

from lowbit.torch_backend.optim import SGD, AdamW, stochastic
from tests.torch_backend.common import noise

KINDS = [AdamW, functools.partial(AdamW, amsgrad=True), SGD, functools.partial(SGD, momentum=0.9)]
IN_BLOCKS = functools.partial(AdamW, state_bits=8)


def wrapped_adam(parameters, lr=1e-3, seed=0):
    return stochastic(torch.optim.Adam(parameters, lr), seed)


def model(dtype=torch.bfloat16):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 33), torch.nn.Tanh(), torch.nn.Linear(33, 5)
    return torch.nn.Sequential(*layers).to(dtype)


def loss(net):
    return net(noise(16, 8).to(net[0].weight.dtype)).float().square().mean() * 1e-2


def train(net, optimizer, steps, schedule=None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net).backward()
        optimizer.step()
        if schedule is not None:
            schedule.step()


def everything(net, optimizer):
    return [*net.parameters()], optimizer.state_dict()["state"]


def assert_identical(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("kind", [*KINDS, IN_BLOCKS])
def test_a_resumed_run_is_the_unbroken_one(kind, dtype):
    def start(seed):
        net = model(dtype)
        optimizer = kind(net.parameters(), lr=1e-2, seed=seed)
        return net, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    net, optimizer, schedule = unbroken = start(seed=2**64 - 1)
    train(net, optimizer, 4, schedule)
    resumed = start(seed=0)
    for part, state in zip(resumed, saved_and_loaded([part.state_dict() for part in unbroken])):
        part.load_state_dict(state)
    assert_identical(everything(*resumed[:2]), everything(net, optimizer))
    for run in (unbroken, resumed):
        train(*run[:2], 4, run[2])
    assert_identical(everything(*resumed[:2]), everything(net, optimizer))


def test_copies_and_loaded_states_share_nothing():
    net = model(torch.float16)
    optimizer = AdamW(net.parameters(), seed=5)
    train(net, optimizer, 2)
    twin = copy.deepcopy(net)
    runs = [copy.deepcopy((net, optimizer)), pickle.loads(pickle.dumps((net, optimizer)))]
    runs.append((twin, AdamW(twin.parameters())))
    runs[-1][1].load_state_dict(optimizer.state_dict())
    train(net, optimizer, 2)
    for run in runs:
        train(*run, 2)
        assert_identical(everything(*run), everything(net, optimizer))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(AdamW, {"foreach": True}), (AdamW, {"fused": True}), (SGD, {"momentum": 0.9})],
)
def test_states_go_both_ways_between_torch_and_lowbit(kind, options):
    theirs, nets = getattr(torch.optim, kind.__name__), [model(torch.float32) for _ in range(2)]
    train(nets[0], theirs(nets[0].parameters(), **options), 6)
    state = None
    for each in (theirs, kind, theirs):
        optimizer = each(nets[1].parameters(), **options)
        if state is not None:
            optimizer.load_state_dict(saved_and_loaded(state))
        train(nets[1], optimizer, 2)
        state = optimizer.state_dict()
    torch.testing.assert_close([*nets[1].parameters()], [*nets[0].parameters()])


def test_hooks_on_loading_see_plain_tensors():
    net, seen = model(torch.float16), []
    optimizer = AdamW(net.parameters())
    train(net, optimizer, 1)
    optimizer.register_load_state_dict_pre_hook(lambda _, s: seen.append(s["state"][0]["exp_avg"]))
    optimizer.register_load_state_dict_post_hook(
        lambda o: seen.append(o.state[net[0].weight]["exp_avg"])
    )
    optimizer.load_state_dict(optimizer.state_dict())
    assert [moment.dtype for moment in seen] == [torch.bfloat16] * 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_six_bytes_a_parameter_and_no_temporary(dtype):
    weight = torch.nn.Parameter(torch.ones(10_000, dtype=dtype))
    optimizer, weight.grad = AdamW([weight]), torch.ones_like(weight)
    optimizer.step()
    state = optimizer.state[weight]
    assert weight.nbytes + sum(x.nbytes for x in state.values()) == 6 * 10_000 + 8
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 1000


def test_the_count_of_steps_goes_past_float32s():
    weight = torch.nn.Parameter(torch.ones(3))
    optimizer, weight.grad = SGD([weight]), torch.ones(3)
    optimizer.step()
    optimizer.state[weight]["step"] += 2**24 - 1
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert optimizer.state[weight]["step"].item() == 2**24 + 1


def test_a_grad_scaler_unscales_in_float32_and_skips_overflows():
    weight = torch.nn.Parameter(torch.zeros(4096, dtype=torch.float16))
    optimizer, scaler = SGD([weight], lr=2.0**20), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    for size in (1.0, 2.0**-30):  # The first overflows, and float16 has nothing near the second.
        optimizer.zero_grad()
        scaler.scale(weight.float().sum() * size).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (scaler.get_scale(), optimizer.state[weight]["step"]) == (2.0**19, 1)
    assert (weight == -(2.0**-10)).all()


def test_closures_hooks_tensor_rates_and_compile():
    nets, calls = [model(), model()], []
    train(nets[0], AdamW(nets[0].parameters(), lr=2**-7), 2)
    optimizer = AdamW(nets[1].named_parameters(), lr=torch.tensor(2**-7))
    optimizer.register_step_post_hook(lambda *_: calls.append(1))

    def closure():
        optimizer.zero_grad()
        value = loss(nets[1])
        value.backward()
        return value

    assert optimizer.step(closure) == loss(model())
    closure()
    torch.compile(lambda: optimizer.step(), backend="aot_eager")()
    assert_identical([*nets[1].parameters()], [*nets[0].parameters()])
    assert calls == [1, 1]
    assert isinstance(optimizer, torch.optim.AdamW)


def test_sparse_gradients_are_taken_as_dense():
    def run(sparse):
        table = torch.nn.Embedding.from_pretrained(noise(9, 8).bfloat16(), False, sparse=sparse)
        table(torch.tensor([1, 4, 4])).sum().backward()
        SGD(table.parameters(), 0.01).step()
        return table.weight

    assert torch.equal(run(True), run(False))


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("SGD", {}), ("SGD", {"momentum": 0.5, "dampening": 0.1, "weight_decay": 0.1})],
)
def test_a_parameter_that_is_listed_twice_is_treated_as_torch_treats_it(name, options):
    def run(kind):
        weight, other = torch.nn.Parameter(noise(1000)), torch.nn.Parameter(noise(7))
        optimizer = kind([weight, other, weight], 0.25, **options)
        for step in range(4):
            weight.grad, other.grad = noise(1000) + step, noise(7)
            optimizer.step()
            if step == 2:
                optimizer.load_state_dict(optimizer.state_dict())
        return weight, other

    theirs = getattr(torch.optim, name)
    torch.testing.assert_close(run({"AdamW": AdamW, "SGD": SGD}[name]), run(theirs))
    torch.testing.assert_close(run(lambda *a, **k: stochastic(theirs(*a, **k))), run(theirs))


@pytest.mark.parametrize("kind", [*KINDS[::3], IN_BLOCKS, wrapped_adam])
def test_ctrl_c_takes_effect_when_the_step_is_complete(kind):
    """The signal comes before each of a sample of the lines that lowbit runs in a step."""

    def interrupted(steps_before, line):
        net, lines = model(), itertools.count()
        net[2].weight.data = net[2].weight.data.T.contiguous().T  # It takes the slower way.
        optimizer = kind(net.parameters(), lr=0.1)
        train(net, optimizer, steps_before)
        optimizer.zero_grad()
        loss(net).backward()

        def trace(frame, event, _):
            if frame.f_globals.get("__name__", "").startswith("lowbit.torch_backend.optim"):
                if event == "line" and next(lines) == line:
                    signal.raise_signal(signal.SIGINT)
                return trace

        tracer, caught = sys.gettrace(), False
        sys.settrace(trace)
        try:
            optimizer.step()
        except KeyboardInterrupt:
            caught = True
        finally:
            sys.settrace(tracer)
        assert caught == (line is not None)
        if torch.equal(net[0].weight, before[0].weight):
            optimizer.step()
        train(net, optimizer, 1)
        return everything(net, optimizer), next(lines)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for steps_before in (0, 2):
            before = model()
            train(before, kind(before.parameters(), lr=0.1), steps_before)
            expected, count = interrupted(steps_before, None)
            for line in range(0, count, count // 12):
                assert_identical(interrupted(steps_before, line)[0], expected)
    finally:
        signal.signal(signal.SIGINT, handler)


def test_tensors_that_move_between_steps_are_followed():
    def run(disturb):
        net = model()
        optimizer = AdamW(net.parameters(), lr=0.1)
        train(net, optimizer, 2)
        disturb(net[0].weight, optimizer.state[net[0].weight])
        optimizer.step()
        return everything(net, optimizer)

    for disturb in [
        lambda weight, _: setattr(weight, "data", weight.data.clone()),
        lambda weight, _: setattr(weight, "grad", weight.grad.T.contiguous().T),
        lambda weight, _: setattr(weight, "grad", weight.grad.to_sparse()),
        lambda _, state: state.update(exp_avg=state["exp_avg"].clone()),
        lambda _, state: setattr(state["exp_avg_sq"], "data", state["exp_avg_sq"].clone()),
    ]:
        assert_identical(run(disturb), run(lambda *_: None))


def test_autograd_notices_the_write():
    weight = torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    stale, weight.grad = (weight * weight).sum(), torch.ones_like(weight)
    AdamW([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": -1}, "seed must be from"),
        ({"seed": None}, "seed must be an int"),
        ({"state_bits": 4}, "state_bits must be 8, or None"),
        ({"state_bits": 8.0}, "state_bits must be 8, or None"),
        ({"state_bits": 8, "amsgrad": True}, "amsgrad=True can't have state_bits=8"),
        ({"lr": -1}, "learning rate"),
        ({"differentiable": True}, "differentiable=True is not supported"),
        ({"capturable": True}, "capturable=True is not supported"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AdamW(model().parameters(), **options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: layer.float(), "but its state is torch.bfloat16"),
        (lambda layer: layer.to(torch.float8_e4m3fn), "must be dense and bfloat16"),
        (lambda layer: layer.bias.untyped_storage().resize_(0), "storage has been cut"),
        (lambda layer: layer.bias.grad.untyped_storage().resize_(2), "storage has been cut"),
        (lambda layer: setattr(layer.bias, "data", layer.bias.data[:2]), "but its gradient is"),
        (lambda layer: setattr(layer.bias, "data", layer.bias[:1].expand(5)), "share memory"),
    ],
)
def test_a_refused_step_changes_nothing(spoil, message):
    net = model()
    optimizer = AdamW(net.parameters(), lr=0.1)
    train(net, optimizer, 1)
    before = copy.deepcopy((net[0].weight, optimizer.state_dict()["state"]))
    spoil(net[2])
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_identical((net[0].weight, optimizer.state_dict()["state"]), before)
