"""Seeded random programs on 4 x 4 matrices at extreme scales, and their judge, mpmath.

A program gives the result of every step, so that each is judged on the operands that it really got,
and no tolerance has to allow for the errors of earlier steps. Nothing here knows a framework: `xp`
is `torch` or `jax.numpy`, and `special` its module of special functions.
"""

import functools
import operator
from typing import Callable, NamedTuple, Optional

import mpmath
import numpy as np

SIZE, INPUTS, REACH = 4, 3, 5000


class Step(NamedTuple):
    on_arrays: Callable
    """Of xp, special and two arrays."""
    exactly: Callable
    """Of two arrays of mpmath numbers."""
    scale: Optional[Callable] = None
    """What its rounding errors are relative to, if not its result."""
    growth: int = 1
    """How many times larger than its operands' the result's exponents may be."""


def each(function):
    return lambda a, b=None: np.frompyfunc(function, 1, 1)(a)


def _same(function, growth=1, sums=False):
    """A step that is written alike for both. Where it `sums`, terms may cancel."""
    scale = (lambda a, b: function(abs(a), abs(b))) if sums else None
    return Step(lambda xp, special, a, b: function(a, b), function, scale, growth)


def _clipped(name, limit, reference):
    def on_arrays(xp, special, a, b):
        return getattr(special if name == "erfc" else xp, name)(xp.clip(a, -limit, limit))

    return Step(on_arrays, each(lambda x: reference(max(-limit, min(limit, x)))))


def _unary(name, reference, sized=False):
    def on_arrays(xp, special, a, b):
        return getattr(xp, name)(abs(a) if sized else a)

    return Step(on_arrays, each(lambda x: reference(abs(x) if sized else x)))


def _nonzero(xp, a):
    return xp.where(a == 0, 1.0, a)


def _tanh(x):
    return mpmath.sign(x) if abs(x) > 1000 else mpmath.tanh(x)


STEPS = {
    "add": _same(operator.add),
    "sub": _same(operator.sub),
    "mul": _same(operator.mul, 2),
    "cube": _same(lambda a, b: a**3, 3),
    "literals": _same(lambda a, b: a * 2.0**-100 * 2.0**-100 * 3),
    "matmul": _same(operator.matmul, 2, sums=True),
    "transposed": _same(lambda a, b: a.T @ b.T, 2, sums=True),
    "sum": _same(lambda a, b: a.sum(0) * b, 2, sums=True),
    "mean": _same(lambda a, b: a.mean(1)[:, None] * b, 2, sums=True),
    "cumsum": _same(lambda a, b: a.cumsum(1), sums=True),
    "cumprod": _same(lambda a, b: a.cumprod(0), SIZE),
    "prod": _same(lambda a, b: a.prod(1) * b, SIZE + 1),
    "gather": _same(lambda a, b: a[[2, 0, 0, 3], :] * b[0], 2),
    "div": Step(
        lambda xp, special, a, b: a / _nonzero(xp, b), lambda a, b: a / _nonzero(np, b), growth=2
    ),
    "einsum": Step(
        lambda xp, special, a, b: xp.einsum("ij,kj,kl->il", a, b, a),
        lambda a, b: a @ b.T @ a,
        lambda a, b: abs(a) @ abs(b.T) @ abs(a),
        3,
    ),
    "norm": Step(
        lambda xp, special, a, b: xp.linalg.norm(a) * b,
        lambda a, b: b * mpmath.sqrt((a * a).sum()),
        growth=2,
    ),
    "join": Step(
        lambda xp, special, a, b: xp.concatenate([xp.tril(a)[2:], xp.roll(b, 1, 1)[:2]]),
        lambda a, b: np.concatenate([np.tril(a)[2:], np.roll(b, 1, 1)[:2]]),
    ),
    "where": Step(
        lambda xp, special, a, b: xp.where(a > b, a, -b), lambda a, b: np.where(a > b, a, -b)
    ),
    "amax": Step(
        lambda xp, special, a, b: xp.minimum(xp.amax(a, 0), b), lambda a, b: np.minimum(a.max(0), b)
    ),
    "hypot": Step(
        lambda xp, special, a, b: xp.hypot(a, b), lambda a, b: each(mpmath.sqrt)(a * a + b * b)
    ),
    "log": Step(
        lambda xp, special, a, b: xp.log(abs(_nonzero(xp, a))),
        each(lambda x: mpmath.log(abs(x) or 1)),
    ),
    "sqrt": _unary("sqrt", mpmath.sqrt, sized=True),
    "log1p": _unary("log1p", mpmath.log1p, sized=True),
    "asinh": _unary("asinh", mpmath.asinh),
    "tanh": _unary("tanh", _tanh),
    "exp": _clipped("exp", 3000, mpmath.exp),
    "expm1": _clipped("expm1", 3000, mpmath.expm1),
    "erfc": _clipped("erfc", 50, mpmath.erfc),
}


class Program(NamedTuple):
    steps: list
    """Each is a name in `STEPS`, and the places of its operands among the inputs and results."""

    def run(self, xp, special, *inputs):
        """The result of each step."""
        pool = list(inputs)
        for name, first, second in self.steps:
            pool.append(STEPS[name].on_arrays(xp, special, pool[first], pool[second]))
        return pool[len(inputs) :]

    def function(self, xp, special):
        return functools.partial(self.run, xp, special)

    def check(self, inputs, results, eps):
        """Both are lists of arrays of mpmath numbers."""
        pool = [*inputs, *results]
        assert len(results) == len(self.steps)
        for (name, first, second), found in zip(self.steps, results):
            step, operands = STEPS[name], (pool[first], pool[second])
            wanted = step.exactly(*operands)
            scale = wanted if step.scale is None else step.scale(*operands)
            errors = abs(found - wanted) <= abs(scale) * (40 if name == "erfc" else 8) * eps
            assert errors.all(), (name, found[~errors][0], wanted[~errors][0], self.steps)


def program(seed, length=10):
    """Later steps mostly take recent results. No exponent can pass ten million."""
    random, names = np.random.default_rng(seed), list(STEPS)
    steps, reaches = [], [REACH] * INPUTS
    while len(steps) < length:
        name, count = names[random.integers(len(names))], len(reaches)
        first, second = int(random.integers(count - 3, count)), int(random.integers(count))
        reach = STEPS[name].growth * max(reaches[first], reaches[second]) + 300
        if reach < 10**7:
            steps.append((name, first, second))
            reaches.append(reach)
    return Program(steps)


def inputs(seed, dtype):
    """The mantissas and exponents of each input: signs, zeros, and scales both near and far."""
    random, shape = np.random.default_rng([seed, 1]), (INPUTS, SIZE, SIZE)
    data = random.uniform(0.5, 1, shape) * random.choice([-1, 0, 1], shape, p=[0.4, 0.1, 0.5])
    centres = [0, 6, -140, 130, *random.integers(5 - REACH, REACH - 5, 3)]
    scale = random.choice(centres, shape) + random.integers(-3, 4, shape)
    return list(zip(data.astype(dtype), scale.astype(np.int32)))
