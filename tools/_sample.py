"""A pytest plugin that keeps a seeded sample of each file's tests.

`--part K` keeps a tenth of a file's test functions, at least one, and one case of each. Parts 0 to
9 together hold every function.
"""

import collections
import importlib.util
import random

import pytest

PARTS = 10
# These ask a framework for all of its private names or operators, so they are kept whole.
MOST_EXPOSED = {"test_internals.py", "test_jax_internals.py", "test_rule_list.py"}


def pytest_addoption(parser):
    parser.addoption("--part", type=int, choices=range(PARTS), required=True)


def sample(items, part):
    """Of the tests of one file."""
    absent = [name for name in ("torch", "jax") if not importlib.util.find_spec(name)]
    can_run = [item for item in items if not any(name in item.name for name in absent)]
    cases = collections.defaultdict(list)
    for item in can_run or items:
        cases[item.nodeid.partition("[")[0]].append(item)
    functions = sorted(cases)
    random.Random(0).shuffle(functions)
    chosen = functions[part % len(functions) :: PARTS]
    return [random.Random(f"{name} {part}").choice(cases[name]) for name in chosen]


@pytest.hookimpl(trylast=True)  # After the tests marked `whole` have been left out.
def pytest_collection_modifyitems(config, items):
    files = collections.defaultdict(list)
    for item in items:
        files[item.path].append(item)
    kept = set()
    for path, tests in files.items():
        kept.update(tests if path.name in MOST_EXPOSED else sample(tests, config.option.part))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
