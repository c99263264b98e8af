"""Triton is large, so `make test` leaves it out, and `make test-triton` runs these.

Kernels run on a GPU if there is one, and else in Triton's interpreter.
"""

import importlib.util
import os

import pytest

is_wanted = importlib.util.find_spec("triton") or os.environ.get("LOWBIT_TEST_TRITON") == "required"
collect_ignore_glob = [] if is_wanted else ["test_*.py"]

if is_wanted:
    from tests.triton.common import DEVICE


@pytest.fixture
def few_programs(monkeypatch):
    """The interpreter's time goes by the number of programs, whatever their size."""
    if DEVICE == "cpu":
        monkeypatch.setattr("lowbit.torch_backend._triton._tiles.TILE", 2**16)


@pytest.fixture(autouse=True)
def _boolean_masks(monkeypatch):
    """The interpreter may hold a mask in integers, which Triton 3.9's then refuses."""
    if DEVICE != "cpu":
        return
    from triton.runtime.interpreter import _interpreter as memory

    load, store, update = memory.load, memory.store, memory.atomic_rmw
    monkeypatch.setattr(memory, "load", lambda at, mask, *rest: load(at, mask != 0, *rest))
    monkeypatch.setattr(memory, "store", lambda at, x, mask: store(at, x, mask != 0))
    monkeypatch.setattr(
        memory, "atomic_rmw", lambda op, at, x, mask, order: update(op, at, x, mask != 0, order)
    )
