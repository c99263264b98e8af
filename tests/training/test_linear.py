"""`linear` with a recipe: its values, its bits and its bias."""

import dataclasses
import hashlib

import numpy as np
import pytest

import lowbit
from lowbit import Quantizer, Recipe, as_recipe
from lowbit.layers import _training
from tests.frameworks import FRAMEWORKS, dtype_of
from tests.training.common import (
    NAMES,
    each_framework,
    each_recipe,
    error,
    in_jax,
    in_torch,
    layer,
    normal,
    operands,
)


def rounded(matrix, quantizer):
    """In float64, with blocks along the rows."""
    if quantizer is None:
        return matrix.astype(np.float64)
    matrix = np.ascontiguousarray(matrix, np.float32)
    return np.float64(lowbit.fake_quantize(matrix, **vars(quantizer)))


def products(recipe, x, weight, g):
    """Y, dX and dW of a recipe that draws nothing."""
    dx_weight = recipe.weight if recipe.dx_weight == "same" else recipe.dx_weight
    dw_input = recipe.input if recipe.dw_input == "same" else recipe.dw_input
    dw_gradient = recipe.gradient if recipe.dw_gradient == "same" else recipe.dw_gradient
    return (
        rounded(x, recipe.input) @ rounded(weight, recipe.weight).T,
        rounded(g, recipe.gradient) @ rounded(weight.T, dx_weight).T,
        rounded(g.T, dw_gradient) @ rounded(x.T, dw_input).T,
    )


def to_nearest(name):
    recipe = as_recipe(name)
    gradient = dataclasses.replace(recipe.gradient, rounding="nearest")
    return dataclasses.replace(recipe, gradient=gradient, hadamard=0)


@each_framework
@pytest.mark.parametrize(
    "recipe",
    [
        *map(to_nearest, NAMES),
        Recipe(),
        Recipe("mxfp4", "nvfp4", "fp8", dx_weight=None, dw_input="mxfp6", dw_gradient="fp8_row"),
        Recipe(None, None, "mxfp4", dx_weight=Quantizer("fp8", "up"), dw_gradient=None),
    ],
    ids=[*NAMES, "wide", "six ways", "backward only"],
)
def test_blocks_run_along_the_axis_of_each_sum(run, recipe):
    (x, weight, g), bias = operands(150, 131, 133), normal(133)
    got = run(layer(recipe, None), x.reshape(2, 75, -1), weight, bias, g.reshape(2, 75, -1))
    y, dx, dw = products(recipe, x, weight, g)
    right = (y + bias).reshape(2, 75, -1), dx.reshape(2, 75, -1), dw, np.float64(g).sum(0)
    assert max(map(error, got, right)) < 1e-6


@each_framework
@pytest.mark.parametrize(
    "names", [("bfloat16", "bfloat16"), ("float16", "float32"), ("float64", "float64")]
)
def test_sums_are_wide_and_rounded_once(run, names):
    (x, weight, g), (narrow, other) = operands(), map(dtype_of, names)
    x, weight, g, recipe = (
        x.astype(narrow),
        weight.astype(other),
        g.astype(narrow),
        to_nearest("nvfp4"),
    )
    got = run(layer(recipe), x, weight, g)
    for each, right, dtype in zip(got, products(recipe, x, weight, g), (narrow, narrow, other)):
        assert each.dtype == dtype
        assert error(each, right.astype(dtype)) < (1e-14 if dtype == np.float64 else 3e-4)


@each_framework
@pytest.mark.parametrize("size", [2, 32, 128])
def test_the_rotation_cancels(run, size):
    got = run(layer(Recipe(hadamard=size)), *operands())
    assert max(map(error, got, products(Recipe(), *operands()))) < 1e-6


def test_the_signs_follow_the_key_so_that_the_inputs_rounding_averages_out():
    x, weight, g = operands()
    plain = in_torch(layer(Recipe("mxfp4")), x, weight, g)[2]
    rotated = [
        in_torch(layer(Recipe("mxfp4", hadamard=32), key), x, weight, g)[2] for key in range(64)
    ]
    assert error(np.mean(rotated, 0), g.T @ x) < error(plain, g.T @ x) / 3


def all_factors(recipe, key):
    def factors(x, weight, g):
        backend, found = lowbit.backend_of(x), as_recipe(recipe)
        fixed = backend._subkey(key, 0, x)
        return (
            *_training.output_factors(backend, found, x, weight, fixed)[:2],
            *_training.dx_factors(backend, found, g, weight, fixed)[:2],
            *_training.dw_factors(
                backend, found, g, _training.keep(backend, found, x, fixed), fixed
            )[:2],
        )

    return factors


def digest(arrays):
    return hashlib.sha256(b"".join(each.tobytes() for each in arrays)).hexdigest()[:12]


DIGESTS = {
    "fp8": "1e387d10dbbc",
    "fp8_row": "aaa1a0d4d109",
    "fp8_block": "a01354b6e287",
    "mxfp8": "211af9fe8e7f",
    "mxfp4": "53d12819c7a4",
    "nvfp4": "dac6ae48373f",
}


@each_recipe
def test_a_key_gives_the_same_operands_everywhere_and_for_ever(recipe, use_isa):
    sizes = [(70, 45), (37, 45), (70, 37)]  # NumPy's own generators may change.
    noise = [lowbit.random_bits(np.empty(size), key=key) for key, size in enumerate(sizes)]
    arrays, factors = (
        [np.float32(each - 32768) / 9999 for each in noise],
        all_factors(recipe, 2**63 + 5),
    )
    found = [FRAMEWORKS[name].run(factors, *arrays) for name in ("numpy", "torch", "jax-jitted")]
    use_isa("portable")
    assert set(map(digest, [*found, factors(*arrays)])) == {DIGESTS[recipe]}


@each_recipe
def test_torch_and_jax_agree_for_a_key_and_not_for_two(recipe):
    ours, other = (in_torch(layer(recipe, key), *operands()) for key in (7, 8))
    assert max(map(error, in_jax(layer(recipe, 7), *operands()), ours)) < 1e-6
    assert (ours[0] == other[0]).all()
    assert min(map(error, ours[1:], other[1:])) > 0.01


def test_each_operand_draws_its_own_bits():
    quantizer, same = Quantizer("mxfp4", "stochastic"), np.full((64, 64), 1.25, np.float32)
    factors = all_factors(Recipe(quantizer, quantizer, quantizer), 0)(same, same, same)
    both_ways = [each for factor in factors for each in (factor, factor.T)]
    correlations = np.corrcoef([each.ravel() for each in both_ways]) - np.eye(12)
    assert abs(correlations).max() < 0.08


def mean_gradients(recipe, x, weight, g, counts):
    """The means of dX and dW over the first keys, for each of `counts`."""
    import jax

    def gradients(key):
        return jax.vjp(layer(recipe, key), x, weight)[1](g)

    both = jax.jit(jax.vmap(gradients))(np.arange(max(counts), dtype=np.uint32))
    return [[np.float64(each[:count]).mean(0) for each in both] for count in counts]


def slope(got, right):
    return (got * right).sum() / (right * right).sum()


@each_recipe
def test_gradients_have_no_bias(recipe):
    """The noise falls as 1 / sqrt(keys), with no floor. X, rounded to nearest, stays wide."""
    (x, weight, g), recipe = operands(64, 32, 64), as_recipe(recipe)
    weight = np.clip(np.round(weight), -1, 1)
    right = np.float64(g) @ weight, np.float64(g.T) @ x
    few, many = mean_gradients(dataclasses.replace(recipe, dw_input=None), x, weight, g, (16, 1024))
    for rough, fine, exact in zip(few, many, right):
        assert error(fine, exact) == pytest.approx(error(rough, exact) / 8, rel=0.15)
        assert slope(fine, exact) == pytest.approx(1, abs=5e-4)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_scales_that_clip_fail_that_test(name):
    (x, weight, g), recipe = operands(64, 32, 64), as_recipe(name)
    weight = np.clip(np.round(weight), -1, 1)
    clipping = dataclasses.replace(recipe, gradient=Quantizer(name, "stochastic"))
    ((dx, _),) = mean_gradients(clipping, x, weight, g, [1024])
    assert slope(dx, np.float64(g) @ weight) < 1 - 1e-3


@each_recipe
def test_no_gradient_is_clipped(recipe):
    """Each element lies between two of its roundings, whatever the size of its block's largest."""
    import torch

    g = torch.tensor(normal(48, 32) * np.geomspace(1e-4, 1, 48, dtype=np.float32)[:, None])
    x, identity = torch.zeros(48, 32, requires_grad=True), torch.eye(32)
    draws = [torch.autograd.grad(layer(recipe, key)(x, identity), x, g)[0] for key in range(4)]
    quantizer = as_recipe(recipe).gradient
    up, down = (
        lowbit.fake_quantize(g, quantizer.scheme, rounding=way, scale_rule=quantizer.scale_rule)
        for way in ("up", "down")
    )
    slack = 1e-6 * g.abs()
    assert ((down - slack <= g) & (g <= up + slack)).all()
    for dx in draws:
        assert (torch.isclose(dx, up, atol=0) | torch.isclose(dx, down, atol=0)).all()


@each_recipe
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_what_is_not_finite_stays_visible(recipe, bad):
    fed = {0: (0, 2), 1: (0, 1), 2: (1, 2)}  # The results that X, W and G feed.
    for which, results in fed.items():
        arrays = [np.zeros_like(each) for each in operands()]
        arrays[which][3, 5] = bad
        got = in_torch(layer(recipe), *arrays)
        assert [not np.isfinite(each).all() for each in got] == [i in results for i in range(3)]


def test_an_overflow_of_float16_stays_visible_in_jax_too():
    x, weight, g = (np.float16(each * 200) for each in operands())
    assert not any(np.isfinite(each).all() for each in in_jax(layer("nvfp4"), x, weight, g))
    g[0, 0] = np.inf
    assert np.isnan(in_jax(layer("nvfp4"), x, weight, g)[2][0]).all()


@each_framework
@pytest.mark.parametrize(("shape", "outputs"), [((5,), 3), ((0, 5), 3), ((2, 0), 3), ((2, 5), 0)])
def test_vectors_and_empty_axes(run, shape, outputs):
    x, weight = np.ones(shape, np.float32), np.ones((outputs, shape[-1]), np.float32)
    g = np.ones((*shape[:-1], outputs), np.float32)
    y, dx, dw = run(layer("nvfp4"), x, weight, g)
    np.testing.assert_allclose(y, x @ weight.T, rtol=1e-6)
    np.testing.assert_allclose(dx, g @ weight, rtol=0.2)
    np.testing.assert_allclose(dw, np.atleast_2d(g).T @ np.atleast_2d(x), rtol=0.2)


def test_numpy_has_the_forward_pass():
    x, weight, g = operands()
    right = products(to_nearest("mxfp4"), x, weight, g)[0]
    assert error(lowbit.linear(x, weight, recipe="mxfp4"), right) < 1e-6


def test_bad_arguments(eager_framework):
    x, weight, _ = map(eager_framework.array, operands())
    with pytest.raises((TypeError, ValueError), match="QTensor"):
        lowbit.linear(x, lowbit.quantize(weight, "fp8"), recipe="fp8", key=0)
    with pytest.raises(ValueError, match="key must be"):
        lowbit.linear(x, weight, recipe="fp8", key=-1)
    with pytest.raises(ValueError, match="shapes"):
        lowbit.linear(x, weight[:, 1:], recipe="fp8", key=0)
    with pytest.raises(TypeError, match="weight"):
        lowbit.linear(x, eager_framework.array(np.ones((3, 45), np.int32)), recipe=Recipe())
