"""Watching and STensor leave the process as they found it, under threads and under Ctrl-C."""

import contextlib
import itertools
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import _python_dispatch

from lowbit import STensor, stensor, watch
from lowbit.torch_backend import watching
from tests.overflow.networks import Net, half, nothing_is_left


def overlapping(run, meanwhile=lambda: None):
    """`run(pause)` in two threads, of which the first to start is also the first to finish."""
    paused, resumed = ([threading.Event() for _ in range(2)] for _ in range(2))

    def turn(i):
        try:
            return run(lambda: (paused[i].set(), resumed[i].wait()))
        finally:
            paused[i].set()

    with ThreadPoolExecutor(2) as pool:
        try:
            futures = []
            for i in range(2):
                futures.append(pool.submit(turn, i))
                paused[i].wait()
            meanwhile()
            resumed[0].set()
            futures[0].result()
        finally:
            for each in resumed:
                each.set()
        return [each.result() for each in futures]


def test_two_watchers_leave_the_compiler_on():
    compiled = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
    x, filters = torch.zeros(1), list(warnings.filters)

    def run(pause):
        with watching(Net().half()) as report:
            pause()
            inside = compiled(x).item()
            Net().half()(half(1, 1))
        return inside, report.first.module

    assert overlapping(run) == [(0, "body.2")] * 2
    assert warnings.filters == filters
    assert not _python_dispatch.is_in_torch_dispatch_mode()
    assert nothing_is_left(nn.Module())
    assert compiled(x).item() == 1


@pytest.mark.filterwarnings("error:.*global hooks")
def test_a_third_thread_and_the_watchers_leave_each_other_alone():
    net = Net().half()
    compiled = torch.compile(net, backend="eager")

    def run(pause):
        with watching(net) as report:
            assert (net(half(1e-3, 1e-3)) * 1e4).isinf().all()
            pause()
        return str(report)

    def meanwhile():
        assert compiled(half(1, 1)).isinf().all()
        warnings.filterwarnings("ignore", "added meanwhile")

    assert overlapping(run, meanwhile) == overlapping(run)
    assert warnings.filters[0][1].pattern == "added meanwhile"


def test_recurrent_layers_in_two_threads_leave_the_fused_kernels_on(monkeypatch):
    monkeypatch.setattr(torch.backends, "flags_frozen", lambda: True)  # As torch's test kit does.

    def run(pause):
        class Pausing(_python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                if not torch.backends.mkldnn.enabled:
                    pause()
                return func(*args, **kwargs or {})

        layer, x = nn.LSTM(2, 2), stensor(torch.ones(1, 1, 2))
        mode = Pausing()  # torch 2.8 crashes on popping one that nothing else refers to.
        _python_dispatch._push_mode(mode)
        try:
            return type(layer(x, (x, x))[0])
        finally:
            _python_dispatch._pop_mode()

    assert all(issubclass(kind, STensor) for kind in overlapping(run))
    assert (torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled) == (True, True)


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (1, 2, 3)])
def test_attention_keeps_its_range_with_the_fused_kernels_on(batch):
    q, k, v = torch.randn(3, *batch, 4, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.ones(4, 4, dtype=torch.bool).tril()
    found = functional.scaled_dot_product_attention(q, k, STensor(v, 5000), mask)
    expected = functional.scaled_dot_product_attention(q, k, v, mask)
    torch.testing.assert_close((found * STensor(torch.ones(()), -5000)).to_array(), expected)


def test_ctrl_c_at_any_line_of_starting_or_ending_leaves_nothing():
    net, x = Net().half(), half(1, 1)
    watched = watch(lambda x: x + 1, fits="fp16")
    watched(x)
    filters, files = list(warnings.filters), ("_switches.py", "_session.py", "_api.py")

    def interrupted_at(step):
        steps = itertools.count()

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith(files):
                return None
            if event == "line" and next(steps) == step:
                signal.raise_signal(signal.SIGINT)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            watched(x)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(before)
        return False

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for step in itertools.takewhile(interrupted_at, itertools.count()):
            assert nothing_is_left(net), step
            assert warnings.filters == filters, step
            assert not _python_dispatch.is_in_torch_dispatch_mode(), step
    finally:
        signal.signal(signal.SIGINT, handler)
    assert step > 50
    assert watch(net)(x)[1].first.module == "body.2"


def test_ctrl_c_in_a_backward_pass_leaves_no_hook_on_a_leaf():
    def interrupt(grad):
        raise KeyboardInterrupt

    w = torch.ones(2, requires_grad=True)
    middle = stensor(w) * 2
    middle.register_hook(interrupt)
    with contextlib.suppress(KeyboardInterrupt):
        middle.sum().to_array().backward()
    assert w.grad is None
    assert not w._backward_hooks


FIRST_USES = """
import importlib, sys, threading, torch, lowbit
from concurrent.futures import ThreadPoolExecutor

x = torch.tensor([300.0, 1.0]).half()
uses = [
    lambda: lowbit.watch(lambda x: x * x)(x)[1].first.op == "mul",
    lambda: torch.linalg.det(lowbit.stensor(x.float()).diag() ** 2).item() == 90000,
    lambda: lowbit.stabilize(torch.nn.functional.gelu)(x)[0].item() == 300,
    lambda: lowbit.round_to(x, "e4m3").tolist() == [288, 1],
    lambda: lowbit.quantize(x.float(), "fp8_row").shape == (2,),
    lambda: bool(importlib.import_module("torch.distributed.tensor").DTensor),
]
start = threading.Barrier(len(uses))
sys.setswitchinterval(1e-4)
with ThreadPoolExecutor(len(uses)) as pool:
    results = list(pool.map(lambda use: (start.wait(), use())[1], uses))
assert all(results), results
"""


@pytest.mark.whole
def test_first_uses_at_once():
    subprocess.run([sys.executable, "-c", FIRST_USES], check=True, timeout=600)


INTERRUPTED_FIRST_USES = """
import signal, sys, torch, lowbit

class Interrupting:
    "Ctrl-C at each of lowbit's modules that is imported. A module counts once."
    def find_spec(self, name, path, target=None):
        if name.startswith("lowbit.torch_backend.") and name not in seen:
            seen.add(name)
            signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
seen, interrupts, x = set(), 0, torch.tensor([300.0, 1.0]).half()
sys.meta_path.insert(0, Interrupting())
for use in (
    lambda: (lowbit.stensor(x) ** 4).log10()[1].item() == 0,
    lambda: lowbit.watch(lambda x: x * x)(x)[1].first.op == "mul",
):
    try:
        use()
    except KeyboardInterrupt:
        interrupts += 1
    assert use()
assert interrupts == 2, interrupts
"""


def test_the_call_after_an_interrupted_first_use_works():
    subprocess.run([sys.executable, "-c", INTERRUPTED_FIRST_USES], check=True, timeout=600)
