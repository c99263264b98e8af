"""Recipes as data."""

import dataclasses
import pickle
import pickletools

import pytest

from lowbit import Quantizer, Recipe, Scheme, as_recipe
from tests.training.common import NAMES, each_recipe

BY_128, TILES = Scheme("e4m3", (1, 128)), Scheme("e2m1", (16, 16), "e4m3", global_scale=True)


@pytest.mark.parametrize(
    ("name", "x", "weight", "g", "rule", "hadamard"),
    [
        ("fp8", "fp8", "fp8", Scheme("e5m2"), None, 0),
        ("fp8_row", "fp8_row", "fp8_row", "fp8_row", None, 0),
        ("fp8_block", BY_128, "fp8_block", BY_128, None, 0),
        ("mxfp8", "mxfp8", "mxfp8", "mxfp8", "ceil", 0),
        ("mxfp4", "mxfp4", "mxfp4", "mxfp4", "ceil", 32),
        ("NVFP4", "nvfp4", TILES, "nvfp4", None, 16),
    ],
)
def test_the_named_recipes(name, x, weight, g, rule, hadamard):
    nearest = [Quantizer(scheme, "nearest", rule) for scheme in (x, weight)]
    assert as_recipe(name) == Recipe(*nearest, Quantizer(g, "stochastic", "ceil"), hadamard)


def test_recipes_are_frozen_values():
    recipe = Recipe("mxfp4", dw_input=None)
    assert recipe == Recipe(Quantizer(Scheme("e2m1", 32, "e8m0")), dw_input=None) != Recipe("mxfp4")
    assert len({*map(as_recipe, NAMES), as_recipe("fp8")}) == 6
    assert as_recipe(recipe) is recipe
    assert dataclasses.replace(recipe, input="fp8") == Recipe("fp8", dw_input=None)
    for value, field in ((recipe, "hadamard"), (recipe.input, "rounding")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(value, field, 0)


@each_recipe
def test_a_repr_and_a_pickle_give_it_back(recipe):
    recipe = as_recipe(recipe)
    assert eval(repr(recipe)) == recipe
    stored = pickle.dumps(recipe)
    assert pickle.loads(stored) == recipe
    assert not [text for _, text, _ in pickletools.genops(stored) if "._" in str(text)]
    with pytest.raises(ValueError, match="needs a newer lowbit"):
        pickle.loads(stored.replace(b"Recipe/1", b"Recipe/2"))


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: Quantizer("fp5"), ValueError, "unknown 'fp5'"),
        (lambda: Quantizer(None), TypeError, "scheme must be"),
        (lambda: Quantizer("fp8", "random"), ValueError, "rounding must be"),
        (lambda: Quantizer("mxfp4", scale_rule="round"), ValueError, "scale_rule must be"),
        (lambda: Quantizer("nvfp4", scale_rule="floor"), ValueError, "E8M0"),
        (lambda: Recipe("same"), ValueError, "input is the unknown scheme 'same'"),
        (lambda: Recipe(weight=8), TypeError, "weight must be"),
        (lambda: Recipe(gradient=as_recipe("fp8")), TypeError, "gradient must be"),
        (lambda: Recipe(dw_input="wide"), ValueError, "dw_input is the unknown"),
        (lambda: Recipe(dx_weight=False), TypeError, "dx_weight must be"),
        *[(lambda n=n: Recipe(hadamard=n), ValueError, "power of two") for n in (-2, 1, 24, 2048)],
        *[(lambda n=n: Recipe(hadamard=n), TypeError, "an int") for n in (True, 16.0, None)],
        (lambda: as_recipe("mxfp6"), ValueError, "unknown 'mxfp6'.*nvfp4"),
        (lambda: as_recipe(Quantizer("fp8")), TypeError, "recipe must be"),
    ],
)
def test_nonsense_is_refused_when_it_is_made(make, kind, words):
    with pytest.raises(kind, match=words):
        make()
