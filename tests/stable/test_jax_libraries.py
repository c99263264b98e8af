"""JAX's STensor in other people's code: sparse matrices, solvers, and tensor networks."""

import math

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.scipy import linalg, special, stats

from lowbit import STensor, stabilize, stensor
from tests.stable.test_jax_escapes import all_of, assert_all_near, needs_trace_keys, quick_first
from tests.stable.values import assert_near, exact, two_to

MATRIX = np.array([[0.1, 0, 0], [0, 0, 0.1], [0, 0.1, 0]], np.float32)


@pytest.mark.parametrize("kind", quick_first([sparse.BCOO, sparse.BCSR, sparse.COO, sparse.CSR], 1))
def test_a_sparse_matrix_applied_until_no_float_holds_the_result(kind):
    def log_of_first(matrix, v):
        return jnp.log(lax.fori_loop(0, 100, lambda _, v: matrix @ v, v)[0])

    run = stabilize(jax.value_and_grad(log_of_first, 1), strict=True)
    value, slope = jax.jit(run)(kind.fromdense(MATRIX), jnp.ones(3))
    assert_near(value, -230.2585, 1e-6)
    assert_near(slope, [1, 0, 0], 1e-5)


@pytest.mark.whole
def test_sparse_matrices_of_values_that_no_float_holds():
    def squares(dense):
        matrix = sparse.BCOO.fromdense(dense, nse=4)
        product = (matrix @ matrix.T).sum_duplicates(nse=9).sort_indices()
        return product.todense(), dense @ matrix, sparse.todense(matrix * matrix)

    dense = STensor(jnp.asarray(MATRIX), jnp.array([-500, 0, 500]))
    found, wanted = stabilize(squares)(dense), exact(dense)
    for each, right in zip(found, (wanted @ wanted.T, wanted @ wanted, wanted * wanted)):
        assert_near(each, right, 2e-7)


def log_of_solution(rate, solver, **options):
    import diffrax

    term = diffrax.ODETerm(lambda t, y, rate: rate * y)
    found = diffrax.diffeqsolve(term, solver(diffrax), 0, 1, 0.001, jnp.ones(()), rate, **options)
    return jnp.log(found.ys[-1])


def tsit5(diffrax):
    return diffrax.Tsit5()


def test_a_solution_of_diffrax_that_outgrows_floats():
    found = stabilize(lambda rate: log_of_solution(rate, tsit5))(jnp.array(262.0))
    assert_near(found, 262, 1e-5)


@pytest.mark.whole
def test_diffrax_with_gradients_batches_and_an_implicit_solver():
    import diffrax

    both = jax.value_and_grad(lambda rate: log_of_solution(rate, tsit5))
    values, slopes = jax.jit(stabilize(jax.vmap(both)))(jnp.array([262.0, -262]))
    assert_near(values, [262, -262], 1e-5)
    assert_near(slopes, [1, 1], 1e-3)
    steps = {"stepsize_controller": diffrax.PIDController(rtol=1e-5, atol=1e-5)}
    implicit = stabilize(lambda rate: log_of_solution(rate, lambda d: d.Kvaerno3(), **steps))
    assert_near(jax.jit(implicit)(jnp.array(100.0)), 100, 1e-3)


TAILS = {
    "chi2": (lambda x: stats.chi2.sf(400 * x, 4), 201 * mpmath.exp(-200)),
    "ndtr": (lambda x: special.ndtr(-40 * x), mpmath.ncdf(-40)),
    "gammainc": (lambda x: special.gammainc(200, x), mpmath.gammainc(200, 0, 1, regularized=True)),
    "i0": (lambda x: jnp.i0(1000 * x), mpmath.besseli(0, 1000)),
    "i1": (lambda x: special.i1(-1000 * x), mpmath.besseli(1, -1000)),
    "gamma": (lambda x: special.gamma(60 * x), mpmath.gamma(60)),
    "fft": (lambda x: jnp.fft.irfft(jnp.fft.rfft(jnp.full(4, x / 4)) ** 3 * jnp.exp(x * 500)),
            mpmath.exp(500) / 4),
    "bincount": (lambda x: jnp.bincount(jnp.ones(3, int), jnp.exp(jnp.full(3, x * -500)), length=2),
                 3 * mpmath.exp(-500)),
    "cho_solve": (lambda x: linalg.cho_solve((jnp.eye(2) * jnp.exp(300 * x), True), jnp.ones(2)),
                  mpmath.exp(-600)),
}  # fmt: skip
if hasattr(special, "erfcx"):
    TAILS["erfcx"] = lambda x: special.erfcx(-30 * x), mpmath.exp(900) * mpmath.erfc(-30)
    TAILS["erfcx right"] = (
        lambda x: special.erfcx(jnp.exp(200 * x)),
        (mpmath.exp(-200) / mpmath.sqrt(mpmath.pi)),
    )


@pytest.mark.whole
def test_far_tails():
    # The arguments are rounded on their way, and a tail magnifies that a thousandfold.
    assert_all_near(jax.jit(stabilize(all_of(TAILS)))(jnp.ones(())), TAILS, 2e-4)


@needs_trace_keys
def test_the_exponential_of_a_stiff_matrix_and_its_gradient():
    def log_of_corner(a):
        return jnp.log(linalg.expm(a)[0, 1])

    a = jnp.array([[-1000.0, 2], [0, -1000]])
    value, slope = jax.jit(stabilize(jax.value_and_grad(log_of_corner)))(a)
    assert_near(value, math.log(2) - 1000, 1e-6)
    assert_near(slope, [[0.5, 0.5], [1 / 3, 0.5]], 1e-3)


@pytest.mark.whole
def test_the_exponential_of_a_matrix_under_transformations():
    a = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)

    def size(a):
        return abs(linalg.expm(a + 1j * a.mT)).sum()

    def constant(a):
        with jax.ensure_compile_time_eval():
            return linalg.expm(np.float32([[1]]))

    curvature = jax.hessian(lambda a: linalg.expm(a[0])[0, 1])
    for function in (jax.grad(size), curvature, constant):
        found = jax.jit(stabilize(function))(a).to_array()
        np.testing.assert_allclose(found, jax.jit(function)(a), rtol=1e-3, atol=1e-3)
    assert_near(stabilize(linalg.expm)(jnp.array([[-1000.0]])).log(), [[-1000]], 1e-6)


@pytest.mark.whole
def test_gamma_draws_too_small_for_floats():
    key, shapes = jax.random.key(0), jnp.full(8, 0.002)
    found = jax.jit(stabilize(jax.random.gamma))(key, shapes).log().to_array()
    assert found.min() < -200
    assert jnp.isfinite(found).all()


@pytest.mark.whole
def test_a_long_convolution_takes_memory_in_proportion():
    x = stensor(jnp.ones(50_000))
    memory = jax.jit(stabilize(jnp.convolve)).lower(x, x).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 200e6


def test_opt_einsum():
    import opt_einsum

    plain = jnp.full((2, 2), 2.0**-100)
    found = opt_einsum.contract("ij,jk,kl->li", stensor(plain), stensor(plain), plain)
    assert isinstance(found, STensor)
    assert_near(found, np.full((2, 2), two_to(-298)), 0)


@pytest.mark.whole
def test_autoray():
    import autoray

    s = STensor(jnp.array([[3.0, 0], [0, 4]]), -500)
    assert_near(autoray.do("linalg.svd", s)[1], [4 * two_to(-500), 3 * two_to(-500)], 1e-6)
    assert_near(autoray.do("linalg.norm", autoray.dag(s)), 5 * two_to(-500), 1e-6)
    assert_near(autoray.do("tensordot", jnp.eye(2), s, 2), 7 * two_to(-500), 0)
    assert_near(autoray.do("stack", [s, s])[1] @ autoray.do("eye", 2, like=s), exact(s), 0)
    assert autoray.get_dtype_name(autoray.astype(s, "complex64")) == "complex64"
    with pytest.raises(OverflowError, match="NumPy"):
        autoray.to_numpy(s)
    with pytest.raises(ImportError, match="no_such_function"):
        autoray.do("no_such_function", s)


@pytest.mark.whole
def test_quimb_and_cotengra():
    import cotengra
    import quimb.tensor as tensors

    state = tensors.MPS_rand_state(4, 2, seed=0, dtype="float32")
    state.apply_to_arrays(lambda x: STensor(jnp.asarray(x), -500))
    assert_near(state.H @ state, two_to(-4000), 1e-5)
    state.compress(max_bond=2)
    assert_near(state.norm(), two_to(-2000), 1e-5)
    tiny = STensor(jnp.ones((2, 2)), -2000)
    assert_near(cotengra.einsum("ab,bc,ca->", tiny, tiny, tiny), two_to(-5997), 0)
