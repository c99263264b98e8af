"""The fixtures that all the tests share."""

import itertools
import random

import pytest
from hypothesis import settings

from lowbit import _native
from tests import xla
from tests.frameworks import FRAMEWORKS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
xla.compile_quickly()


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    """Each of torch eager and compiled, JAX eager and jitted, and NumPy."""
    return FRAMEWORKS[request.param]


@pytest.fixture(params=[name for name, each in FRAMEWORKS.items() if not each.traced])
def eager_framework(request):
    return FRAMEWORKS[request.param]


@pytest.fixture
def use_isa():
    """A function that picks an instruction set, or the portable path, until the test ends."""
    before = _native.in_use()
    yield _native.use
    _native.use(before)


@pytest.fixture(params=_native.choices())
def isa(request, use_isa):
    """Each instruction set that this processor runs, and the portable path."""
    use_isa(request.param)
    return request.param


@pytest.fixture
def sample(request):
    """sample(items, count): a seeded choice for this test. Under --whole all, or `whole` many."""

    def choose(items, count, whole=None):
        items = list(items)
        if request.config.getoption("--whole"):
            count = whole or len(items)
        if len(items) <= count:
            return items
        return random.Random(request.node.nodeid).sample(items, count)

    return choose


@pytest.fixture
def combinations(request, sample):
    """combinations(*axes, count=n): a seeded choice from the product of independent parameters.

    Under --whole, each value meets each value of every other axis. Each test has its own covering.
    """

    def choose(*axes, count):
        cases = list(itertools.product(*axes))
        if not request.config.getoption("--whole"):
            return sample(cases, count)
        random.Random(request.node.nodeid).shuffle(cases)
        unmet = {case: set(itertools.combinations(enumerate(case), 2)) for case in cases}
        chosen = []
        while any(unmet.values()):
            chosen.append(max(unmet, key=lambda case: len(unmet[case])))
            met = unmet[chosen[-1]]
            unmet = {case: pairs - met for case, pairs in unmet.items()}
        assert chosen, "needs two axes or more"
        return chosen

    return choose
