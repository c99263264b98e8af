"""`stabilize` gives JAX's own results, through its primitives and its transformations."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special

from lowbit import STensor, stabilize, stensor
from tests.processes import run_with_four_jax_devices
from tests.stable.values import assert_near, exact, two_to

X = np.random.default_rng(0).uniform(-1, 1, (4, 4)).astype(np.float32)
INDEX = np.array([3, 0, 3, 9])


def applied(namespace, names, to=lambda x: x, prefix=""):
    return {prefix + n: lambda x, n=n: getattr(namespace, n)(to(x)) for n in names.split()}


def definite(x):
    return x @ x.T + jnp.eye(4)


def windows(x, start, combine, **options):
    return lax.reduce_window(x, start, combine, (2, 3), (1, 2), "SAME", **options)


def convolved(x):
    images, filters = x.reshape(2, 2, 4), x.reshape(4, 1, 4)[..., :2]
    return lax.conv_general_dilated(images, filters, [2], [(1, 2)], [2], [3], feature_group_count=2)


FUNCTIONS = {
    **applied(
        jnp,
        "sin cos tan asin acos atan sinh cosh tanh asinh atanh exp exp2 expm1 log1p cbrt square "
        "sign floor ceil round trunc sinc signbit isinf nan_to_num frexp sum prod max min argmax "
        "argmin mean var median cumsum cumprod sort argsort flip tril diag trace gradient i0",
    ),
    **applied(jnp, "log log2 sqrt acosh", lambda x: x + 2),
    **applied(
        jnp, "exp log sqrt abs angle sign sin cumprod sum", lambda x: x + 1j * x.T, "complex "
    ),
    **applied(jax.nn, "relu gelu silu softplus elu softmax log_softmax logsumexp standardize"),
    **applied(special, "erf erfc erfinv gammaln digamma ndtr log_ndtr i1e", lambda x: x / 3 + 0.5),
    **applied(lax, "cummax cummin cumlogsumexp rsqrt", jnp.abs),
    **applied(jnp.linalg, "det slogdet inv pinv norm cholesky eigvalsh svdvals qr", definite),
    **applied(linalg, "lu expm"),
    "solve": lambda x: jnp.linalg.solve(x + 1j * x.T, x),
    "triangular": lambda x: lax.linalg.triangular_solve(definite(x), x, transpose_a=True),
    "powers": lambda x: (x**3, x**-5, abs(x) ** x, 2**x, x % 0.3, x // 0.3, jnp.atan2(x, x.T)),
    "clip": lambda x: (lax.clamp(-0.5, x, 0.5), jnp.where(x > x.T, x, 0.0), jnp.hypot(x, 1)),
    "moves": lambda x: (jnp.tile(x, 2), jnp.split(x, 2), jnp.stack([x, x]), jnp.unstack(x)),
    "pad": lambda x: lax.pad(x, 2.5, [(1, -1, 1), (0, 2, 0)]),
    "slices": lambda x: lax.dynamic_update_slice(x, lax.dynamic_slice(x, (1, 3), (2, 2)), (0, 1)),
    "gather": lambda x: (x[INDEX], x.at[INDEX].get(mode="fill", fill_value=7), jnp.take(x, INDEX)),
    "scatter": lambda x: [getattr(x.at[INDEX], n)(x) for n in ("add", "subtract", "min", "max")],
    "set": lambda x: (x.at[1, ::2].set(x[0, :2]), x.at[INDEX].add(x, mode="clip")),
    "orders": lambda x: (lax.top_k(x, 2), jnp.searchsorted(jnp.sort(x[0]), x), jnp.lexsort(x)),
    "pools": lambda x: (
        windows(x, -np.inf, lax.max),
        windows(x, 0.0, lax.add, base_dilation=(2, 1)),
    ),
    "convolution": convolved,
    "any reduction": lambda x: lax.stop_gradient(
        lax.reduce((x, x.T), (1.0, 0.0), lambda a, b: (a[0] * b[0], a[1] + b[1]), [1])
    ),
    "any window": lambda x: windows(lax.stop_gradient(x), 1.0, lax.mul, window_dilation=(2, 1)),
    "einsum": lambda x: jnp.einsum(
        "abi,bj,aij->ja", x.reshape(2, 2, 4), x[:2], x[None] * x[:2, None]
    ),
    "fft": lambda x: jnp.fft.irfft(jnp.fft.rfft(x) ** 2),
    "casts": lambda x: ((9 * x).astype(int), x.astype(bool), x.astype(jnp.bfloat16) * 3),
    "random": lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
    "empty": lambda x: (x[:0].sum(0), x[:, :0] @ x[:0], jnp.exp(x[:0]), x[:0].prod()),
    "associative": lambda x: lax.associative_scan(jnp.multiply, x),
}


def compare(found, wanted):
    found = jax.tree.leaves(found, is_leaf=lambda x: isinstance(x, STensor))
    assert len(found) == len(jax.tree.leaves(wanted))
    for x, y in zip(found, jax.tree.leaves(wanted)):
        assert isinstance(x, STensor) == jnp.issubdtype(y.dtype, jnp.inexact)
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        x, y = (np.asarray(z).astype(complex) for z in (x, y))
        np.testing.assert_allclose(x, y, rtol=2e-4, atol=2e-5)


def with_gradient(function):
    def total(x):
        leaves = [y for y in jax.tree.leaves(function(x)) if y.dtype.kind in "fc"]
        return sum((abs(y + 0.5).sum() for y in leaves), jnp.zeros(()))

    return lambda x: (function(x), jax.grad(total)(x))


def test_functions_and_their_gradients(sample):
    for name in sample(FUNCTIONS, 15):
        print(name)  # Shown if it fails.
        function = with_gradient(FUNCTIONS[name])
        compare(jax.jit(stabilize(function))(stensor(jnp.asarray(X))), jax.jit(function)(X))


def test_functions_eagerly_and_on_the_portable_path(sample, use_isa):
    for name in sample(FUNCTIONS, 3, whole=30):
        compare(stabilize(FUNCTIONS[name])(jnp.asarray(X)), jax.jit(FUNCTIONS[name])(X))
    use_isa("portable")
    for name in sample(FUNCTIONS, 3, whole=30):
        compare(jax.jit(stabilize(FUNCTIONS[name]))(X), jax.jit(FUNCTIONS[name])(X))


@jax.custom_vjp
def squared_by_vjp(x):
    return x * x


squared_by_vjp.defvjp(lambda x: (x * x, x), lambda x, cotangent: (2 * x * cotangent,))
squared_by_jvp = jax.custom_jvp(lambda x: x * x)
squared_by_jvp.defjvps(lambda tangent, result, x: 2 * x * tangent)
SQUARES = {
    "jit": jax.jit(lambda x: x * x),
    "remat": jax.checkpoint(lambda x: x * x),
    "custom_vjp": squared_by_vjp,
    "custom_jvp": squared_by_jvp,
    "cond": lambda x: lax.cond(x > 0, jnp.square, jnp.negative, x),
    "scan": lambda x: lax.scan(lambda c, _: (c * x, c), jnp.ones(()), length=3, reverse=True)[1][0],
    "fori_loop": lambda x: lax.fori_loop(0, 2, lambda _, c: c * x, 1.0),
    "nested": lambda x: stabilize(jnp.square)(x).to_array(),
}


@pytest.mark.parametrize("name", SQUARES)
@pytest.mark.parametrize("prepare", [lambda function: function, jax.jit])
def test_through_calls_and_control_flow(name, prepare):
    square = SQUARES[name]
    value, slope = prepare(stabilize(jax.value_and_grad(square)))(STensor(jnp.array(3.0), -5000))
    assert_near(value, 9 * two_to(-10000), 0)
    assert_near(slope, 6 * two_to(-5000), 0)

    def from_outside(x):
        return stabilize(square)(stensor(x).exp()).log().to_array()

    assert prepare(jax.grad(from_outside))(jnp.array(-3000.0)) == pytest.approx(2)


def test_a_while_loop_whose_examples_end_apart():
    def grow(x, limit):
        return lax.while_loop(lambda x: x < limit, lambda x: x * x, x)

    limits = STensor(jnp.ones(2), jnp.array([1000, 5000]))
    for mapped in (jax.vmap(stabilize(grow)), stabilize(jax.vmap(grow))):
        assert_near(mapped(jnp.full(2, 2.0), limits), [two_to(1024), two_to(8192)], 0)


@pytest.mark.whole
def test_derivatives_from_outside():
    def naive(x):
        weights = stensor(x).exp()
        return (weights.sum() + (weights * 1j).imag[0] * 0).log().to_array()

    x = jnp.array([1000.0, 1001, -5000])
    for transform in (jax.grad, jax.jacfwd, jax.hessian, lambda f: jax.jacrev(jax.grad(f))):
        wanted = transform(jax.nn.logsumexp)(x - 1000)
        np.testing.assert_allclose(jax.jit(transform(naive))(x), wanted, atol=1e-6)
    gradient = jax.grad(lambda s: s.sum().to_array(), allow_int=True)(stensor(x))
    with pytest.raises(TypeError, match=r"stabilize\(jax.grad"):
        gradient.to_array()


def test_a_function_may_close_over_stensors_and_take_static_arguments():
    big = STensor(jnp.ones(2), 5000)
    found = stabilize(lambda x, how: {how: jnp.sum(big) * x, "n": 3})(np.array(1e-300), how="sum")
    assert found["n"] == 3
    assert_near(found["sum"], two_to(5001) * 1e-300, 1e-7)
    with pytest.raises(TypeError):
        jnp.sum(big)


def test_it_is_a_pytree():
    s = STensor(jnp.array([1.0, 3]), jnp.array([-5000, 5000]))
    assert_near(jax.tree.map(jnp.zeros_like, s) + s, exact(s), 0)
    assert_near(lax.map(lambda x: x * 2**2000, s), exact(s) * two_to(2000), 0)
    assert jax.eval_shape(lambda s: s[None].T @ s[None], s).shape == (2, 2)
    total = jax.vmap(stabilize(lambda x: lax.psum(x, "i")), axis_name="i")(s)
    assert_near(total, [exact(s).sum()] * 2, 1e-7)


def test_arithmetic_on_the_leaves_is_no_number():
    s = stensor(jnp.array([3.0, 5]))
    for arithmetic in (lambda x: x + x, lambda x: x / 2, jnp.negative, jnp.sum, jnp.ones_like):
        for read in (STensor.to_array, lambda s: s.tolist(), lambda s: s[None] * 2):
            with pytest.raises(TypeError, match="is_leaf"):
                read(jax.tree.map(arithmetic, s))
    assert jnp.isnan(jax.jit(lambda s: jax.tree.map(jnp.add, s, s).to_array())(s)).all()
    assert jax.tree.map(lambda x: jnp.pad(x, 1), s).tolist() == [0, 3, 5, 0]
    assert "(2,)" in repr(jax.tree.map(jnp.shape, s))


def test_python_floats_among_the_arguments_keep_their_range():
    for tiny in (2.0**-200, np.float64(2.0**-200)):
        assert_near(stabilize(jnp.multiply)(jnp.ones(()), tiny), two_to(-200), 0)


def test_traced_code_that_reads_the_bits_of_floats():
    tiny = STensor(jnp.array(0.75), -500)
    mantissa, exponent = jax.jit(stabilize(jnp.frexp))(tiny)
    assert (mantissa.item(), exponent.item()) == (0.75, -500)
    assert_near(jax.jit(stabilize(lambda x: jnp.ldexp(x, 100)))(tiny), 0.75 * two_to(-400), 0)
    slope = jax.jit(stabilize(jax.grad(lambda x: jnp.frexp(jnp.ldexp(x, 100))[0])))(tiny)
    assert_near(slope, two_to(500), 1e-6)
    field = jax.jit(stabilize(lambda x: (jax.jit(lambda x: x.view(jnp.int32))(x) >> 23) * 1.0))
    assert field(stensor(jnp.ones(()))).item() == 127
    assert np.isnan(field(tiny).item())


@pytest.mark.parametrize("prepare", [lambda function: function, jax.jit])
def test_a_custom_vjp_has_no_forward_derivative(prepare):
    def slope(function, x):
        return jax.jvp(function, (x,), (x,))[1]

    inside = stabilize(lambda x: slope(jax.jit(squared_by_vjp), x))
    for run in (inside, lambda x: slope(lambda x: stabilize(squared_by_vjp)(x).to_array(), x)):
        with pytest.raises(TypeError, match="custom_vjp"):
            prepare(run)(jnp.array(3.0))


def test_no_product_holds_all_its_terms(use_isa):
    s = stensor(jnp.ones((128, 128)))
    for isa in ("baseline", "portable"):
        use_isa(isa)
        memory = jax.jit(lambda s: s @ s).lower(s).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 128**3


def _sharded():
    mesh = jax.sharding.Mesh(jax.devices(), "i")
    rows = jax.sharding.PartitionSpec("i")
    x = jax.device_put(jnp.full((8, 2), 1000.0), jax.sharding.NamedSharding(mesh, rows))
    naive = stabilize(lambda x: jnp.exp(x) @ jnp.ones(2))
    for run in (
        naive,
        jax.jit(naive),
        jax.jit(jax.shard_map(naive, mesh=mesh, in_specs=rows, out_specs=rows)),
    ):
        assert_near(run(x), [2 * mpmath.exp(1000)] * 8, 1e-6)


def test_sharded_arrays():
    run_with_four_jax_devices(_sharded)
