"""Every release opens the files in stored/. Never write them again: add others beside them."""

import copy
import io
import math
import pickle
import pickletools
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import lowbit.torch_backend  # noqa: F401  # It lets torch.load make STensors.
from lowbit import STensor, stensor
from tests.stable.values import assert_near, exact, precision, two_to

STORED = Path(__file__).with_name("stored")
REAL = [[0.75 * two_to(9000), -0.625 * two_to(-9000), 0], [math.inf, math.nan, 1]]
COMPLEX = [3 * two_to(5000) - 5j * two_to(-5000), 1j * two_to(200)]


def saved(x):
    file = io.BytesIO()
    torch.save(x, file)
    return file.getvalue()


def loaded(stored):
    return torch.load(io.BytesIO(stored), weights_only=True)


@pytest.mark.parametrize("name", ["torch-1.pt", "torch-1.pickle", "jax-1.pickle"])
def test_files_of_version_1(name):
    load = loaded if name.endswith(".pt") else pickle.loads
    with precision("float64"), np.errstate(invalid="ignore"):
        found = load((STORED / name).read_bytes())
        for dtype, wanted in [("bfloat16", REAL), ("float64", REAL), ("complex64", COMPLEX)]:
            assert str(found[dtype].dtype).endswith(dtype)
            assert_near(found[dtype], wanted, 0)
        assert found["rows"].scale.shape == (2, 1)
        assert found["rows"].tolist() == [[1, 2], [3, 4]]
    if name.startswith("torch"):
        assert isinstance(found["parameter"], torch.nn.Parameter)
        assert (found["parameter"].requires_grad, found["parameter"].note) == (True, "kept")


def test_pickles_name_only_the_public_class(xp):
    stored = pickle.dumps(stensor(xp.ones(2) + 1j), protocol=3)
    names = {text for code, text, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    if xp is torch:
        plain = pickletools.genops(pickle.dumps(torch.ones(2), protocol=3))
        assert names - {text for _, text, _ in plain} == {"lowbit.torch_backend STensor"}
    else:
        assert names == {"lowbit.jax_backend STensor", "builtins getattr", "builtins object"}


def test_a_later_version_is_refused(xp):
    make, arguments, state = stensor(xp.ones(2)).__reduce_ex__(2)
    with pytest.raises(ValueError, match="version 2"):
        make(*arguments).__setstate__({**state, "version": 2})


def test_what_jax_cannot_load():
    make, arguments, state = stensor(jnp.ones(2)).__reduce_ex__(2)
    for change, words in [({"shape": (3,)}, "damaged"), ({"dtype": "float64"}, "jax_enable_x64")]:
        with pytest.raises(ValueError, match=words):
            make(*arguments).__setstate__({**state, **change})


COPIERS = [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]


@pytest.mark.parametrize("copier", [*COPIERS, lambda x: loaded(saved(x))])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.complex64])
def test_copies_in_torch(copier, dtype):
    s = stensor(STensor(torch.arange(1, 7).view(2, 3), 3000).to(dtype).T, [1]).requires_grad_()
    made = copier(s)
    assert (type(made), made.dtype, made.requires_grad) == (type(s), dtype, True)
    assert made.scale.shape == (1, 2)
    assert torch.equal(made, s)
    made.detach().zero_()
    assert s.all()


@pytest.mark.parametrize("copier", COPIERS)
def test_copies_of_lazy_views_keep_their_signs(copier):
    conjugate = stensor(torch.tensor([1 + 2j])).conj()
    assert (copier(conjugate) * 1).tolist() == [1 - 2j]
    assert (copier(conjugate.imag) * 1).tolist() == [-2]


@pytest.mark.parametrize("copier", COPIERS)
def test_copies_in_jax(copier):
    s = stensor(STensor(jnp.full((2, 3), 1 + 2j, np.complex64), 3000), [0])
    made = copier(s)
    assert (made.dtype, made.scale.shape) == (s.dtype, (2, 1))
    assert_near(made, exact(s), 0)
