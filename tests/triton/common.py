"""Runs one function by the kernels and by the core."""

import contextlib
from unittest import mock

import numpy as np
import torch
from torch.utils import _pytree

from lowbit import _native
from lowbit.torch_backend import _kernels, _triton
from lowbit.torch_backend._triton import _launch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def only_kernels(device=DEVICE, portable=None):
    """Inside, an operator that no kernel takes goes to `portable`, and so fails by default."""
    with contextlib.ExitStack() as stack:

        def patch(*arguments):
            stack.enter_context(mock.patch.object(*arguments))

        patch(_launch, "_failed", set())
        patch(_kernels, "_portably", portable)
        if device == "cpu":
            patch(_native, "enabled", False)
            patch(_triton, "serves", lambda op, _: op in _triton.KERNELS)
        stack.enter_context(np.errstate(all="ignore"))  # The interpreter computes in NumPy.
        yield


def moved(x):
    """A copy on the device, with the same strides."""
    memory = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage()).to(DEVICE, copy=True)
    return memory.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def by_kernels(function, *tensors, portable=None):
    tensors = list(map(moved, tensors))
    with only_kernels(portable=portable):
        results = function(*tensors)
    return _pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, results)


def assert_same_bytes(got, want):
    got, want = _pytree.tree_leaves(got), _pytree.tree_leaves(want)
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for pair in zip(got, want):
        np.testing.assert_array_equal(
            *(x.detach().flatten().clone().view(torch.uint8).numpy() for x in pair)
        )


def assert_as_the_core(function, *tensors):
    assert_same_bytes(by_kernels(function, *tensors), function(*tensors))
