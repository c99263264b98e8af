"""`watching` with an optimizer and a scaler, and what it is unsure of."""

import pickle
import pickletools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from lowbit import FP16, watch
from lowbit.torch_backend import optim, watching
from tests.overflow.networks import Net, half, linear

OPTIMIZERS = {
    "plain": lambda weights: torch.optim.Adam(weights, 1e-3),
    "fused": lambda weights: torch.optim.Adam(weights, 1e-3, fused=True),
    "lowbit": lambda weights: optim.AdamW(weights, 1e-3),
}


def loop(
    kind="plain", steps=8, fault=lambda step, y: y, scale=2.0**20, clip=True, told=True, fits=None
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2))
    optimizer, scaler = OPTIMIZERS[kind](model.parameters()), torch.amp.GradScaler("cpu", scale)
    with watching(model, fits, optimizer=optimizer, scaler=scaler if told else None) as report:
        for step in range(steps):
            with torch.autocast("cpu", torch.float16):
                loss = fault(step, model(torch.randn(3, 4))).float().sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
            scaler.step(optimizer)
            scaler.update()
    return report, scaler.get_scale()


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("clip", [False, True])
def test_a_scaler_finds_its_scale_and_skipped_steps_count(kind, clip):
    report, scale = loop(kind, clip=clip)
    assert scale < 2**16
    assert (report.first, report.unsure) == (None, [])
    assert (report.events[0].kind, report.events[0].step) == ("overflow", 0)
    late = loop(kind, 10, lambda step, y: y * (1e9 if step == 9 else 1), clip=clip)[0].first
    assert (late.op, late.phase, late.step) == ("mul", "forward", 9)


@pytest.mark.parametrize("scale", [2.0**20, 2.0**14])
def test_a_scaler_finds_its_scale_in_a_prediction(scale):
    report = loop("lowbit", scale=scale, fits=FP16)[0]
    assert (report.first, report.unsure) == (None, [])


@pytest.mark.parametrize("scale", [2.0**15, 2.0**20])
def test_a_prediction_of_gradients_that_accumulate_while_the_scaler_probes(scale):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))
    optimizer, scaler = optim.SGD(model.parameters(), 1e-3), torch.amp.GradScaler("cpu", scale)
    with watching(model, FP16, optimizer=optimizer, scaler=scaler) as report:
        for _ in range(2):
            for _ in range(3):
                with torch.autocast("cpu", torch.float16):
                    loss = model(torch.randn(3, 4)).float().sum()
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert (report.first, report.events[0].kind) == (None, "overflow")


def test_a_closure_that_runs_many_times_is_one_step():
    model = linear(1)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(torch.ones(2)).square().sum()
        loss.backward()
        return loss

    with watching(model, optimizer=optimizer) as report:
        optimizer.step(closure)
        (half(300) * 300).item()
    assert report.first.step == 1


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_watching_goes_on_after_a_step_that_raises(kind):
    model = linear(1)
    with watching(model) as report:
        with pytest.raises(ZeroDivisionError):
            OPTIMIZERS[kind](model.parameters()).step(lambda: 1 / 0)
        with torch.no_grad():
            (half(300) * 300).item()
    assert report.first.op == "mul"
    assert "learning rate" not in str(report)


def test_without_the_scaler_its_overflows_are_harmful():
    assert loop(told=False)[0].first.phase == "backward"


def hooked(y, hook):
    y.register_hook(hook)
    return y


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: (y * 0).sqrt(),
        lambda y: hooked(y, lambda g: (g * 300).nan_to_num(0, 0, 0)),
        lambda y: hooked(y, lambda g: g * 1e9),
    ],
    ids=["an infinite slope", "hidden from the scaler", "beyond any scale"],
)
def test_what_no_scale_mends_is_harmful(fault):
    first = loop(fault=lambda step, y: fault(y) if step == 2 else y, steps=4, scale=1024)[0].first
    assert (first.phase, first.step) == ("backward", 2)


def test_a_step_that_should_have_been_skipped():
    model = linear(1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler("cpu")
    with watching(model, optimizer=optimizer, scaler=scaler) as report:
        with torch.autocast("cpu", torch.float16):
            scaler.scale(model(torch.ones(2)).float().sum()).backward()
        optimizer.step()
    assert (report.first.kind, report.first.step) == ("overflow", 0)


def test_steps_that_the_loop_skips_itself_count():
    model = linear(1).half()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watching(model, optimizer=optimizer) as report:
        for step in range(5):
            optimizer.zero_grad()
            squares = model(half(300, 1)) ** 2
            (squares if step == 4 else squares.tanh()).sum().backward()
            if step % 2:
                optimizer.step()
    assert (report.first.op, report.first.step) == ("pow", 4)


@pytest.mark.parametrize("name", ["optimizer", "scaler"])
def test_bad_arguments(name):
    with pytest.raises(TypeError, match=f"{name} must be"), watching(Net(), **{name: 3}):
        pass


@torch.library.custom_op("lowbit_tests::norm", mutates_args=())
def opaque_norm(x: torch.Tensor) -> torch.Tensor:
    return x * (x * x).mean().rsqrt()


def in_a_thread(x):
    results = []
    thread = threading.Thread(target=lambda: results.append(x * x))
    thread.start()
    thread.join()
    return results


def in_a_pool(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.square, x).result()


def upcast_if_half(x):
    if x.dtype == torch.float16:
        x = x.float()
    return x * x


class Settings:
    dtype = torch.float32


def in_a_set_dtype(x):
    return x.to(Settings().dtype) ** 2


@pytest.mark.parametrize(
    ("fn", "words", "only_on_harm"),
    [
        (opaque_norm, "seen into", True),
        (in_a_thread, "thread", False),
        (in_a_pool, "thread", False),
        (upcast_if_half, "tests a dtype", True),
        (in_a_set_dtype, "follows the model", True),
        (lambda x: x + 1 if (x + 0.01 > x).all() else x, "other branch", True),
        (lambda x: ((x + 0.01) - x).multinomial(1), "raises", True),
        (lambda x: x.masked_fill(x < 0, -1e9), "raises", False),
        (lambda x: torch.from_numpy(x.numpy() ** 2), "leave torch", False),
        (lambda x: torch.full((2,), 300.0) ** 2, "nothing would be converted", False),
    ],
)
def test_what_cannot_be_judged_gives_no_all_clear(fn, words, only_on_harm):
    report = watch(fn, fits=FP16)(torch.full((2,), 300.0))[1]
    assert report.first is None
    assert words in report.unsure[0].reason
    assert "Nothing harmful" not in str(report)
    assert "drift" in str(report)
    assert bool(watch(fn, fits=FP16)(torch.ones(2))[1].unsure) != only_on_harm


def test_a_real_run_is_unsure_of_the_same_and_leaves_threads_as_they_were():
    methods = threading.Thread.start, ThreadPoolExecutor.submit
    for fn in (opaque_norm, in_a_thread, in_a_pool):
        assert watch(fn)(half(300, 300))[1].unsure
    assert methods == (threading.Thread.start, ThreadPoolExecutor.submit)
    assert watch(lambda x: (threading.Thread(target=int).start(), x + 1))(half(1))[1].unsure == []


def test_a_report_pickles_with_public_names_only():
    report = watch(lambda x: (Net().half()(x), opaque_norm(x * 300)))(half(1, 1))[1]
    stored = pickle.dumps(report, 2)
    again = pickle.loads(stored)
    assert (str(again), again.to_json()) == (str(report), report.to_json())
    assert (again._repr_html_(), again.unsure) == (report._repr_html_(), report.unsure)
    assert again.plot().axes
    assert not [name for op, name, _ in pickletools.genops(stored) if "lowbit._" in str(name)]
    assert b"overflow._" not in stored
