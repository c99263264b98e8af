"""A plugin that was written against the first release still works."""

import numpy as np
import pytest

import lowbit
from lowbit import _dispatch, testing
from tests.release.plugin import FullBackend, Generator


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(_dispatch, "_plugins", {})
    backend = FullBackend()
    lowbit.register_backend(backend)
    return backend


def test_it_passes_the_suite_and_each_override_is_heeded(backend):
    testing.check_backend("full")
    optional = "mutable dtype dtype_name device is_concrete key straight_through"
    assert backend.asked == set(optional.split())


@pytest.mark.parametrize(
    ("function", "target"), [(lowbit.round_to, "e4m3"), (lowbit.fake_quantize, "mxfp4")]
)
def test_its_own_keys_are_taken(backend, function, target):
    x = np.arange(100, dtype=np.float32) / 7
    found = function(backend.xp.asarray(x), target, rounding="stochastic", key=Generator(5))
    assert np.array(found).tolist() == function(x, target, rounding="stochastic", key=5).tolist()
