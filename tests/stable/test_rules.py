"""Every family of rules against mpmath, with signs, zeros and exponents over ±10,000."""

import operator

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import torch

from lowbit import STensor, stabilize
from tests.stable.values import assert_near, draw, exact, precision

EPS = {"float32": 2.0**-23, "float64": 2.0**-52, "complex64": 2.0**-23}


@pytest.fixture(params=["float32", pytest.param("float64", marks=pytest.mark.whole)])
def dtype(request):
    with precision(request.param):
        yield request.param


@pytest.fixture
def some(xp, sample):
    """some(items, count): all, but a seeded sample in JAX, which compiles each operation."""
    return lambda items, count: list(items) if xp is torch else sample(items, count)


def each(function, *arrays):
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays))


def run(xp, function, *operands):
    return (function if xp is torch else stabilize(function))(*operands)


# Each step: on STensors, on mpmath arrays, and what its rounding errors are relative to.
STEPS = [
    (operator.add, operator.add, None),
    (operator.sub, operator.sub, None),
    (operator.mul, operator.mul, None),
    (lambda a, b: a / (abs(b) + 1), lambda a, b: a / (abs(b) + 1), None),
    (operator.matmul, operator.matmul, lambda a, b: abs(a) @ abs(b)),
    (lambda a, b: a.T @ b.T, lambda a, b: a.T @ b.T, lambda a, b: abs(a.T) @ abs(b.T)),
    (lambda a, b: a.sum(0) * b, lambda a, b: a.sum(0) * b, lambda a, b: abs(a).sum(0) * b),
    (lambda a, b: a.cumsum(1), lambda a, b: a.cumsum(1), lambda a, b: abs(a).cumsum(1)),
    (lambda a, b: a.cumprod(0), lambda a, b: a.cumprod(0), None),
    (lambda a, b: a.prod(1) * b, lambda a, b: a.prod(1) * b, None),
    (lambda a, b: abs(a).sqrt(), lambda a, b: each(mpmath.sqrt, abs(a)), None),
]
ORDERED_STEPS = [
    (lambda a, b: a.maximum(b), np.maximum, None),
    (lambda a, b: a.amin(0) * b, lambda a, b: a.min(0) * b, None),
    (lambda a, b: a * (a > b), lambda a, b: a * (a > b), None),
]


@pytest.mark.parametrize(
    ("xp", "dtype"),
    [
        *(("torch", dtype) for dtype in EPS),
        ("jax", "float32"),
        *(
            pytest.param("jax", dtype, marks=pytest.mark.whole)
            for dtype in ("float64", "complex64")
        ),
    ],
    indirect=["xp"],
)
def test_random_programs(xp, dtype, sample):
    """Each step is judged on the operands that it really got."""
    steps = STEPS + ORDERED_STEPS * ("float" in dtype)
    for seed in sample(range(60), 10) if xp is torch else sample(range(60), 1, whole=10):
        random = np.random.default_rng(seed)
        with precision(dtype):
            pool = [draw(random, xp, (5, 5), dtype) for _ in range(3)]
            for _ in range(10):
                step, reference, scale = steps[random.integers(len(steps))]
                operands = [pool[place] for place in random.integers(len(pool), size=2)]
                values = list(map(exact, operands))
                result = step(*operands)
                assert_near(result, reference(*values), 8 * EPS[dtype], scale and scale(*values))
                if abs(result.exponent).max() < 10**6:
                    pool.append(result)


class Dual:
    """A value and its derivative."""

    def __init__(self, value, slope):
        self.value, self.slope = value, slope

    def __add__(self, other):
        return Dual(self.value + other.value, self.slope + other.slope)

    def __mul__(self, other):
        return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.whole) for n in (1, 2, 3))]
)
def test_gradients_of_random_programs(xp, seed):
    random = np.random.default_rng(seed)
    steps = [operator.add, operator.mul, operator.matmul, lambda a, b: a.cumsum(0) * b.sum(1)]
    plan = [(steps[random.integers(4)], *random.integers(n, size=2)) for n in range(2, 8)]

    def program(*pool):
        for step, first, second in plan:
            pool = (*pool, step(pool[first], pool[second]))
        return (pool[-1] + pool[-2] + pool[0]).sum()

    x, y = (draw(random, xp, (3, 3), zeros=0.3, signs=False) for _ in range(2))
    if xp is torch:
        (gradient,) = torch.autograd.grad(program(x.requires_grad_(), y), x)
    else:
        gradient = jax.jit(stabilize(jax.grad(program)))(x, y)
    constant, units = each(Dual, exact(y), 0), np.eye(9, dtype=int).reshape(9, 3, 3).astype(object)
    wanted = [program(each(Dual, exact(x), unit), constant).slope for unit in units]
    assert_near(gradient, np.reshape(wanted, (3, 3)), 1e-5)


FUNCTIONS = {
    # The exponents of the arguments, whether they have signs, and the reference.
    "exp": ([-9000, -30, 0, 3, 7, 13, 25], True, mpmath.exp),
    "exp2": ([-9000, 0, 7, 13, 25], True, lambda x: 2**x),
    "expm1": ([-9000, -70, -20, 0, 6, 13], True, mpmath.expm1),
    "sigmoid": ([-9000, 0, 7, 13], True, lambda x: 1 / (1 + mpmath.exp(-x))),
    "sinh": ([-9000, -5, 0, 5, 13], True, mpmath.sinh),
    "cosh": ([-9000, 0, 5, 13], True, mpmath.cosh),
    "erfc": ([-9000, 0, 5, 6, 10], False, mpmath.erfc),
    "erf": ([-9000, -70, 0, 3], True, mpmath.erf),
    **dict.fromkeys(["tanh", "atan", "asinh"], ([-9000, -70, 0, 50, 9000], True, None)),
    **dict.fromkeys(
        ["log", "log10", "log1p", "sqrt"], ([-9000, -130, 0, 1, 101, 9001], False, None)
    ),
    "log2": ([-9000, 0, 1, 9001], False, lambda x: mpmath.log(x, 2)),
    "acosh": ([2, 50, 9000], False, None),
    "rsqrt": ([-9000, 1, 9001], False, lambda x: 1 / mpmath.sqrt(x)),
    **dict.fromkeys(["floor", "ceil", "sign"], ([-9000, 0, 5, 62, 9000], True, None)),
}


def spread(xp, dtype, exponents, signs, seed=0):
    random = np.random.default_rng(seed)
    data = random.uniform(0.5, 1, (8, len(exponents))) * (np.c_[[1, -1] * 4] if signs else 1)
    return STensor(xp.asarray(data.astype(dtype)), xp.asarray(np.array(exponents, np.int32)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(xp, dtype, name):
    exponents, signs, reference = FUNCTIONS[name]
    x = spread(xp, dtype, exponents, signs)
    tolerance = EPS[dtype] * (40 if name in ("erfc", "sinh", "cosh") else 5)
    assert_near(getattr(x, name)(), each(reference or getattr(mpmath, name), exact(x)), tolerance)


def test_powers(xp, dtype, some):
    x = spread(xp, dtype, [-9000, -1, 0, 1, 9001], False)
    for exponents in some([[-9000], [0], [3], [7], [13]], 2):
        y = spread(xp, dtype, exponents, True, seed=1)
        own_precision = dtype == "float64" or xp is jnp
        steps = 2 ** max(0, exponents[0] - 7) if own_precision else 1
        assert_near(x**y, exact(x) ** exact(y), 6 * steps * EPS[dtype])
    for n in some([-7, -2, 0, 3, 5], 1):
        assert_near((-x) ** n, (-exact(x)) ** n, 6 * EPS[dtype])


def test_special_values_are_those_of_plain_floats(xp, some):
    values = np.array([0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan], np.float32)
    x, y = (xp.asarray(np.ascontiguousarray(v)) for v in np.meshgrid(values, values))
    names = "add subtract multiply divide pow maximum minimum hypot atan2 logaddexp matmul "
    names += "less less_equal not_equal copysign"
    calls = [getattr(xp, name) for name in names.split()]
    names = "exp expm1 log log1p sqrt sinh cosh asinh acosh tanh floor round sign abs reciprocal"
    calls += [lambda a, b, name=name: getattr(xp, name)(a) for name in names.split()]
    calls += [lambda a, b, f=f: f(a[:, :8] * b[:, :8], 1) for f in (xp.sum, xp.amax, xp.argmin)]
    for call in some(calls, 4):
        found, wanted = np.asarray(stabilize(call)(x, y)), np.asarray(call(x, y))
        np.testing.assert_allclose(found, wanted, rtol=1e-6, err_msg=str(call))


def test_reductions(xp, dtype, some):
    x = draw(np.random.default_rng(0), xp, (7, 9), dtype)
    values, tolerance = exact(x), 8 * EPS[dtype]
    logs = spread(xp, dtype, [0, 10, 13, 13], True)
    weights = each(mpmath.exp, exact(logs))
    cases = [
        (lambda: x.mean(0), values.mean(0), tolerance, abs(values).mean(0)),
        (lambda: x.var(1, correction=1), values.var(1, ddof=1), tolerance),
        (lambda: x.norm(), mpmath.norm(values.ravel().tolist()), tolerance),
        (lambda: x.norm(3), mpmath.norm(values.ravel().tolist(), 3), 1e4 * tolerance),
        (lambda: x.argmax(1), values.argmax(1).tolist(), 0),
        (lambda: x.sort(1)[0] if xp is torch else x.sort(1), np.sort(values, 1), 0),
        (lambda: logs.logsumexp(1), each(mpmath.log, weights.sum(1)), tolerance, 2**13),
        (lambda: logs.logcumsumexp(1), each(mpmath.log, weights.cumsum(1)), tolerance, 2**13),
        (lambda: logs.softmax(1), weights / weights.sum(1)[:, None], 2**13 * tolerance),
    ]
    for reduction, *wanted in some(cases, 2):
        assert_near(reduction(), *wanted)


def test_contractions(xp, some):
    random = np.random.default_rng(0)
    a, b, c = (draw(random, xp, s, signs=False) for s in [(2, 3, 4), (4, 3), (3, 3)])
    x, y, z = map(exact, (a, b, c))

    def convolve(a, b, c):
        if xp is torch:
            return torch.conv1d(a[None, :1, 0], b[None, :1].flip(-1), padding=2)[0, 0]
        return jnp.convolve(a[0, 0], b[0])

    cases = [
        (lambda a, b, c: a @ b, x @ y),
        (lambda a, b, c: xp.einsum("nij,jk,kl->lin", a, b, c), (x @ y @ z).T),
        (lambda a, b, c: xp.tensordot(a, b, ([1, 2], [1, 0])), (x * y.T).sum((1, 2))),
        (lambda a, b, c: xp.kron(b, c), np.kron(y, z)),
        (lambda a, b, c: xp.linalg.matrix_power(c, 5), z @ z @ z @ z @ z),
        (lambda a, b, c: xp.trace(c), z.trace()),
        (convolve, np.convolve(x[0, 0], y[0])),
    ]
    for function, wanted in some(cases, 2):
        assert_near(run(xp, function, a, b, c), wanted, 2e-6)


def test_scatters(xp, some):
    random = np.random.default_rng(0)
    x, updates = (draw(random, xp, (n,), signs=False) for n in (5, 11))
    index = random.integers(4, size=11)
    cases = [
        ("add", "sum", np.add),
        ("multiply", "prod", np.multiply),
        ("max", "amax", np.maximum),
    ]
    for name, theirs, reference in some(cases, 1):
        wanted = exact(x)
        reference.at(wanted, index, exact(updates))
        if xp is torch:
            found = x.scatter_reduce(0, torch.asarray(index), updates, theirs)
        else:
            found = getattr(x.at[index], name)(updates)
        assert_near(found, wanted, 1e-6)


def scaled_matrix(xp, size, pattern):
    """A tame matrix, with its rows and columns far apart in scale."""
    random = np.random.default_rng(size)
    tame = (random.uniform(-1, 1, (size, size)) / size + np.eye(size)) * pattern
    rows, columns = random.integers(-5000, 5000, (2, size), np.int32)
    tame = tame.astype(np.float32)
    stensor = STensor(xp.asarray(tame), xp.asarray(rows[:, None] + columns))
    return (
        stensor,
        tame.astype(float),
        *(each(mpmath.ldexp, 1, e.astype(object)) for e in (rows, columns)),
    )


@pytest.mark.parametrize(
    ("xp", "size", "banded"),
    [
        *(("torch", *case) for case in [(4, False), (6, True), (70, True)]),
        ("jax", 4, False),
        *(pytest.param("jax", size, True, marks=pytest.mark.whole) for size in (6, 70)),
    ],
    indirect=["xp"],
)
def test_elimination(xp, size, banded):
    pattern = np.eye(size) + np.eye(size, k=1) if banded else 1
    a, tame, rows, columns = scaled_matrix(xp, size, pattern)
    determinant = np.linalg.det(tame) * rows.prod() * columns.prod()
    assert_near(run(xp, xp.linalg.det, a), determinant, 1e-3 if xp is torch else 1e-2)
    sign, size_in_logs = run(xp, xp.linalg.slogdet, a)
    assert (float(sign), float(size_in_logs)) == (1, pytest.approx(float(mpmath.log(determinant))))
    scales = 1 / columns[:, None] / rows
    inverse = np.linalg.inv(tame) * scales
    assert_near(run(xp, xp.linalg.inv, a), inverse, 2e-3, None if banded else scales)
    b = draw(np.random.default_rng(1), xp, (size,))
    bound = abs(inverse if banded else scales) @ abs(exact(b))
    assert_near(run(xp, xp.linalg.solve, a, b), inverse @ exact(b), 2e-3, bound)


def test_factorisations(xp):
    tame = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    columns = STensor(xp.asarray(tame), xp.asarray(np.array([9000, -9000, 0, 400], np.int32)))
    q, r = run(xp, xp.linalg.qr, columns)
    assert_near(q @ r, exact(columns), 1e-5, abs(exact(columns)).max(0))
    np.testing.assert_allclose(np.asarray(q.T @ q), np.eye(4), atol=1e-6)
    whole = STensor(xp.asarray(tame), -9000)
    u, values, vh = run(xp, lambda a: xp.linalg.svd(a, full_matrices=False), whole)
    assert_near(values, np.linalg.svd(tame)[1].astype(float) * mpmath.ldexp(1, -9000), 1e-5)
    assert_near((u * values) @ vh, exact(whole), 1e-5, mpmath.ldexp(1, -9000))
    assert_near(run(xp, xp.linalg.eigh, whole.T @ whole)[0], exact(values)[::-1] ** 2, 1e-4)
    gram = columns.T @ columns
    lower = run(xp, xp.linalg.cholesky, gram)
    assert_near(lower @ lower.T, exact(gram), 1e-4)


@pytest.mark.parametrize(("found", "wanted"), [(1, mpmath.inf), (-mpmath.inf, mpmath.inf), (1, 2)])
def test_the_comparison_can_fail(found, wanted):
    with pytest.raises(AssertionError):
        assert_near(np.array(mpmath.mpf(found)), wanted, 1e-5)
