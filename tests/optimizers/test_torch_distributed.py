"""DDP, FSDP2 and other DTensors, in two gloo processes."""

import itertools
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lowbit import _native
from lowbit.torch_backend.optim import SGD, AdamW
from tests.optimizers.test_torch_interface import assert_identical, model, train
from tests.processes import run_in_two_gloo_processes
from tests.torch_backend.common import noise


def whole(net):
    return [parameter.full_tensor() for parameter in net.parameters()]


def check_ddp():
    net = torch.nn.parallel.DistributedDataParallel(model(), gradient_as_bucket_view=True)
    torch.manual_seed(dist.get_rank())  # As training scripts seed their processes.
    optimizer = AdamW(net.parameters(), lr=1e-4)
    for _ in range(10):
        optimizer.zero_grad()
        net(torch.randn(4, 8).bfloat16()).square().sum().backward()
        optimizer.step()
    replicas = [None, None]
    dist.all_gather_object(replicas, [*net.parameters()])
    assert_identical(*replicas)
    assert not torch.equal(replicas[0][0], model()[0].weight)


def check_fsdp(mesh):
    """Given the same gradients, the shards get the bytes that the whole does."""
    for kind, dtype in [(AdamW, torch.bfloat16), (AdamW, torch.float16), (SGD, torch.bfloat16)]:
        alone, sharded, resumed = model(dtype), model(dtype), model(dtype)
        for net in (sharded, resumed):
            fully_shard(net, mesh=mesh)
        optimizer = kind(sharded.parameters(), 1e-2, seed=3)
        twin = kind(alone.parameters(), 1e-2, seed=3)
        for _ in range(3):
            train(sharded, optimizer, 1)
            for weight, shard in zip(alone.parameters(), sharded.parameters()):
                weight.grad = shard.grad.full_tensor()
            twin.step()
        assert_identical(whole(sharded), [*alone.parameters()])
        folder = os.path.join(os.environ["CHECKPOINTS"], f"{kind.__name__}-{dtype}")
        checkpoint.save(dict(zip("mo", get_state_dict(sharded, optimizer))), checkpoint_id=folder)
        train(sharded, optimizer, 3)

        optimizer = kind(resumed.parameters(), 1e-2)
        state = dict(zip("mo", get_state_dict(resumed, optimizer)))
        checkpoint.load(state, checkpoint_id=folder)
        set_state_dict(resumed, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        train(resumed, optimizer, 3)
        assert_identical(whole(resumed), whole(sharded))


def stepped(weights, gradients):
    parameter = torch.nn.Parameter(weights.clone())
    optimizer, parameter.grad = SGD([parameter], momentum=0.9), gradients
    optimizer.step()
    optimizer.step()
    return parameter


def check_placements(mesh):
    places = [(mesh, [each]) for each in (Shard(0), Shard(1), Shard(2), Replicate())]
    places.append((init_device_mesh("cpu", (1, 2)), [Shard(1), Shard(2)]))
    for path, shape, place in itertools.product(
        ("portable", _native.in_use()), [(4, 6, 64), (5, 1, 33)], places
    ):
        _native.use(path)
        weights, gradients = noise(2, *shape).bfloat16()
        result = stepped(*(distribute_tensor(x, *place) for x in (weights, gradients)))
        assert torch.equal(result.full_tensor(), stepped(weights, gradients))
    halves = DTensor.from_local(gradients / 2, mesh, [Partial()])
    result = stepped(distribute_tensor(weights, mesh, [Replicate()]), halves)
    assert torch.equal(result.full_tensor(), stepped(weights, gradients))


def check_fsdp_over_tensor_parallelism():
    size = dist.get_world_size()
    mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("data", "tensor"))
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 36), torch.nn.Linear(36, 8)).bfloat16()
    parallelize_module(net, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    for weights in fully_shard(net, mesh=mesh["data"]).parameters():
        weights = weights.detach()
        expected = stepped(weights.full_tensor(), weights.full_tensor())
        assert torch.equal(stepped(weights, weights).full_tensor(), expected)


def check_everything():
    mesh = init_device_mesh("cpu", (2,))
    check_ddp()
    check_fsdp(mesh)
    check_placements(mesh)
    check_fsdp_over_tensor_parallelism()


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINTS", str(tmp_path))
    run_in_two_gloo_processes(check_everything, tmp_path)
