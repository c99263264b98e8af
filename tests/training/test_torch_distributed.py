"""Recipes in two real processes."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from lowbit.torch_backend import use_recipe
from tests import versions
from tests.processes import run_in_two_gloo_processes
from tests.training.common import error
from tests.training.test_torch import network, tensors


def accumulated(model):
    """The gradients of two passes. Both processes have the same data and random state."""
    x, _, g = tensors()
    torch.manual_seed(1)
    for _ in range(2):
        model(x).backward(g)
    gradients = [each.grad for each in model.parameters()]
    return torch.cat([getattr(each, "full_tensor", each.clone)().flatten() for each in gradients])


def sharded(model, mesh):
    for part in (model[0], model[3], model):
        fully_shard(part, mesh=mesh)
    return model


def check_data_parallelism():
    mesh, alone = init_device_mesh("cpu", (2,)), accumulated(network())
    both = [torch.empty_like(alone) for _ in range(2)]
    dist.all_gather(both, alone)
    assert error(*both) > 0.05

    late = sharded(network(None), mesh)
    assert use_recipe(late, "nvfp4") == ["0", "3"]
    for model in (DistributedDataParallel(network()), sharded(network(), mesh), late):
        assert error(accumulated(model), (both[0] + both[1]) / 2) < 1e-6
    use_recipe(late, None)
    late.zero_grad()
    assert error(accumulated(late), accumulated(network(None))) < 1e-6

    split = parallelize_module(network(), mesh, {"0": ColwiseParallel()})
    with pytest.raises(TypeError, match="no tensor parallelism"):
        split(tensors()[0])


def test_ddp_and_fsdp2_average_gradients_with_bits_of_their_own(tmp_path):
    versions.require("torch", (2, 13))  # On gloo, torch 2.8's FSDP2 sums where it should average.
    run_in_two_gloo_processes(check_data_parallelism, tmp_path)
