"""Watches one program, written against a small common namespace, in torch and in JAX."""

import inspect
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch

import lowbit
from tests.frameworks import FRAMEWORKS, dtype_of


def _torch_grad(fn):
    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(fn(x), x)[0]

    return gradient


class Namespace(SimpleNamespace):
    def __getattr__(self, name):
        return getattr(self.library, name)

    def make(self, values, dtype="float16"):
        return FRAMEWORKS[self.name].array(np.array(values, dtype_of(dtype)))

    def report(self, program, *inputs, dtype="float16", fits=None):
        """Of ``program(self, *arrays)``."""
        arrays = [self.make(values, dtype) for values in inputs]
        return lowbit.watch(lambda *xs: program(self, *xs), fits=fits)(*arrays)[1]


NAMESPACES = {
    "torch": Namespace(
        name="torch",
        library=torch,
        softmax=lambda x: torch.softmax(x, -1),
        log_softmax=lambda x: torch.log_softmax(x, -1),
        cast=lambda x, dtype: x.to(getattr(torch, dtype)),
        grad=_torch_grad,
    ),
    "jax": Namespace(
        name="jax",
        library=jnp,
        softmax=jax.nn.softmax,
        log_softmax=jax.nn.log_softmax,
        relu=jax.nn.relu,
        sigmoid=jax.nn.sigmoid,
        rsqrt=jax.lax.rsqrt,
        cast=lambda x, dtype: x.astype(dtype),
        grad=jax.grad,
    ),
}


def listed(report):
    return [(event.kind, event.harmful) for event in report.events]


def line_of(function, text):
    """The ``file:line`` at which `text` first stands in `function`."""
    lines, start = inspect.getsourcelines(function)
    offset = next(i for i, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{start + offset}"


def assert_none_is_missed(framework, faults, capsys):
    """`faults` has, by name: a report, the start of its first event, and words of its advice."""
    missed = []
    for name, (report, start, advice) in faults.items():
        first, said = report.first, str(report).partition("Try:")[2].partition("\n")[0]
        if first is None or not f"{first.kind} {first.op}".startswith(start) or advice not in said:
            missed.append(f"{name}: {report}")
    with capsys.disabled():
        print(f"\n{framework}: {len(missed)} of {len(faults)} planted faults are missed")
    assert not missed, "\n\n".join(missed)


def assert_no_false_alarm(framework, reports, capsys):
    alarms = [f"{name}: {each}" for name, each in reports.items() if each.first or each.unsure]
    rate = f"{len(alarms)} of {len(reports)}"
    with capsys.disabled():
        print(f"\n{framework}: {rate} healthy programs raise a false alarm")
    assert not alarms, "\n\n".join(alarms)
