"""STensor against plain floats, rescaling by hand and log space, on the forward pass of an HMM."""

import functools
import os
import subprocess
import sys

os.environ.setdefault("XLA_FLAGS", "--xla_cpu_multi_thread_eigen=false")

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks._timing import best_times, print_table
from lowbit import stabilize, stensor

SIZES = (8, 1), (64, 32), (512, 32)
TARGETS = {"torch": (5, 3.5, 1.5), "jax": ("", 4, 2)}
HEADER = "states, batch", "plain, us a step", "by hand", "logsumexp", "STensor", "target"


def model(states, batch, steps, left_to_right):
    """Its emissions are near 1, so that the plain loop meets no slow subnormals."""
    random = np.random.default_rng(0)
    transitions = random.uniform(0.1, 1, (states, states))
    start = np.full((batch, states), 1 / states)
    if left_to_right:
        transitions *= np.eye(states) + np.eye(states, k=1)
    transitions /= transitions.sum(1, keepdims=True)
    emissions = random.uniform(0.9, 1.1, (steps, batch, states))
    return [x.astype(np.float32) for x in (start, transitions, emissions)]


def far_apart(start):
    """Exponents as after a long left-to-right sequence: no scale can be shared."""
    return -40 * np.arange(start.shape[-1], dtype=np.float32) * np.ones_like(start)


def steps_of(xp, logsumexp):
    def plain(a, transitions, e):
        return (a @ transitions) * e

    def by_hand(state, transitions, e):
        a = (state[0] @ transitions) * e
        total = a.sum(-1)[:, None]
        return a / total, state[1] + xp.log(total)

    def in_logs(a, transitions, e):
        return logsumexp(a[:, :, None] + transitions, 1) + e

    return plain, by_hand, in_logs


def torch_loop(step, state, transitions, emissions):
    emissions = list(emissions)

    def run():
        a = state
        for e in emissions:
            a = step(a, transitions, e)

    return run


def jax_loop(step, *arrays, wrap=lambda f: f):
    def scan(state, transitions, emissions):
        return jax.lax.scan(lambda a, e: (step(a, transitions, e), None), state, emissions)[0]

    compiled = jax.jit(wrap(scan))
    return lambda: jax.block_until_ready(compiled(*arrays))


def loops(framework, states, batch, steps, left_to_right=False):
    xp, loop = (torch, torch_loop) if framework == "torch" else (jnp, jax_loop)
    stable_loop = loop if framework == "torch" else functools.partial(loop, wrap=stabilize)
    arrays = model(states, batch, steps, left_to_right)
    start, transitions, emissions = map(xp.asarray, arrays)
    plain, by_hand, in_logs = steps_of(xp, (torch if xp is torch else jax.nn).logsumexp)
    powers = xp.asarray(far_apart(arrays[0]) * left_to_right)
    logs = xp.log(start) + powers * np.log(2).item(), xp.log(transitions), xp.log(emissions)
    return {
        "plain": loop(plain, start, transitions, emissions),
        "by hand": loop(by_hand, (start, xp.zeros((batch, 1))), transitions, emissions),
        "logsumexp": loop(in_logs, *logs),
        "STensor": stable_loop(plain, start * stensor(powers).exp2(), transitions, emissions),
    }


def step_table(framework, title, left_to_right):
    rows = []
    for (states, batch), target in zip(SIZES, TARGETS[framework]):
        steps = 8 if states > 64 else 100
        times = best_times(loops(framework, states, batch, steps, left_to_right))
        plain = times.pop("plain")
        if left_to_right:
            target = "under logsumexp" if states >= 64 else ""
        ratios = [time / plain for time in times.values()]
        rows.append([f"{states}, {batch}", plain / steps * 1e6, *ratios, str(target)])
    print_table(f"{title}: time as a multiple of the plain loop's", HEADER, rows)


def growth_table():
    lengths, rows = (100, 1000, 10000), []
    for framework in TARGETS:
        calls = {n: loops(framework, 64, 4, n, left_to_right=True)["STensor"] for n in lengths}
        times = best_times(calls, rounds=3)
        rows.append([framework, *(times[n] / n * 1e6 for n in lengths)])
    header = ["", *(f"{n} steps" for n in lengths)]
    print_table("Left to right, 64 states, batch 4: us a step", header, rows)


def training_table():
    rows = []
    for states, batch in SIZES:
        start, transitions, emissions = map(torch.asarray, model(states, batch, 100, False))
        emissions = emissions[: 20 if states > 64 else None]
        transitions.requires_grad_()

        def likelihood(a, transitions, emissions):
            for e in emissions:
                a = (a @ transitions) * e
            return a.sum().log()

        def train(function, a, transitions=transitions, emissions=emissions):
            torch.autograd.grad(function(a, transitions, emissions), transitions)

        calls = {
            "plain": (likelihood, start),
            "STensor": (likelihood, stensor(start)),
            "stabilize": (stabilize(likelihood), start),
        }
        times = best_times({n: functools.partial(train, *pair) for n, pair in calls.items()}, 40, 0)
        plain = times.pop("plain")
        ratios = [time / plain for time in times.values()]
        target = "4; 5" if states == 64 else ""
        rows.append([f"{states}, {batch}", plain / len(emissions) * 1e6, *ratios, target])
    title = "torch eager, forward and backward: time as a multiple of the plain loop's"
    print_table(title, [*HEADER[:2], "STensor", "stabilize", "target"], rows)


def compiled_table():
    rows = []
    for (states, batch), steps in [(SIZES[1], 1), (SIZES[1], 16), (SIZES[2], 1)]:
        start, transitions, emissions = map(torch.asarray, model(states, batch, steps, False))

        def advance(a, transitions, emissions):
            for e in emissions:
                a = (a @ transitions) * e
            return a

        torch.compiler.reset()
        compiled = torch.compile(advance, fullgraph=True, dynamic=False)
        calls = {
            (kind, function): functools.partial(function, a, transitions, tuple(emissions))
            for kind, a in (("plain", start), ("STensor", stensor(start)))
            for function in (advance, compiled)
        }
        times = [time / steps * 1e6 for time in best_times(calls).values()]
        rows.append([f"{states}, {batch}", steps, *times, times[3] / times[2], 1])
    header = ["states, batch", "steps a call", "plain", "compiled", "STensor", "compiled"]
    print_table("torch.compile: us a step", [*header, "over eager", "target"], rows)


def elimination_table():
    a = torch.randn(640, 640, generator=torch.Generator().manual_seed(0))
    fading = torch.eye(640) * 4 + torch.eye(640).roll(1, 0).tril()
    apart = stensor(a) * stensor(torch.arange(640.0)[:, None] * 40).exp2()
    rows = []
    for name, plain, s, target in [
        ("well scaled", a, stensor(a) * 2.0**900, 3),
        ("banded, with an inverse that fades", fading, stensor(fading), ""),
        ("rows far apart in scale", a, apart, ""),
    ]:
        ratios = []
        for function in (torch.linalg.slogdet, torch.linalg.inv):
            calls = {n: functools.partial(function, x) for n, x in enumerate([plain, s])}
            times = best_times(calls, rounds=9 if target else 1)
            ratios.append(times[1] / times[0])
        rows.append([name, *ratios, target])
    title = "torch, 640 x 640: time as a multiple of plain floats'"
    print_table(title, ["matrix", "slogdet", "inv", "target"], rows)


def jax_table():
    a = jnp.asarray(np.random.default_rng(0).normal(size=(640, 640)), jnp.float32)
    start, transitions, emissions = map(jnp.asarray, model(64, 32, 100, False))

    def likelihood(transitions):
        scanned = jax.lax.scan(lambda a, e: ((a @ transitions) * e, None), start, emissions)
        return jnp.log(scanned[0].sum())

    rows = []
    for name, function, x, target in [
        ("slogdet, 640 x 640", jnp.linalg.slogdet, a, 3),
        ("inv, 640 x 640", jnp.linalg.inv, a, 3),
        ("HMM, 64 states, batch 32, with its gradient", jax.grad(likelihood), transitions, 5),
    ]:
        calls = {
            n: lambda f=f, x=x: jax.block_until_ready(f(x))
            for n, f in enumerate(map(jax.jit, [function, stabilize(function)]))
        }
        times = best_times(calls)
        rows.append([name, times[1] / times[0], target])
    print_table("jit(stabilize(f)): time as a multiple of jit(f)'s", ["f", "time", "target"], rows)
    rows = []
    for length in (12_500, 50_000):
        x = stensor(jnp.ones(length))
        memory = jax.jit(stabilize(jnp.convolve)).lower(x, x).compile().memory_analysis()
        rows.append([length, memory.temp_size_in_bytes / 2**20])
    title = "JAX, the full convolution of two sequences"
    print_table(title, ["length of each", "working memory, MB"], rows)


CONVOLUTION = """
import re, sys, time, torch, lowbit
torch.set_num_threads(1)
def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 2**10
x = lowbit.stensor(torch.rand(1, 1, int(sys.argv[1]))) * 2.0**-900
before, start = peak(), time.perf_counter()
torch.conv1d(x, x, padding=x.shape[-1] - 1)
print(time.perf_counter() - start, peak() - before)
"""


def convolution_table():
    """Each in a process of its own, since a peak of memory never falls. It needs Linux."""
    rows = []
    for length in (12_500, 50_000):
        output = subprocess.check_output([sys.executable, "-c", CONVOLUTION, str(length)])
        rows.append([length, *map(float, output.split())])
    title = "torch, the full convolution of two sequences"
    print_table(title, ["length of each", "seconds", "more memory at the peak, MB"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for kind, left_to_right in (("dense", False), ("left to right", True)):
        step_table("torch", f"torch eager, one thread, {kind}", left_to_right)
        step_table("jax", f"jit(stabilize(scan)), {kind}", left_to_right)
    growth_table()
    training_table()
    compiled_table()
    elimination_table()
    convolution_table()
    jax_table()
