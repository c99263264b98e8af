"""DDP, FSDP2 and other DTensors, in two gloo processes."""

import functools
import itertools
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lowbit import _native
from lowbit.torch_backend.optim import SGD, AdamW, stochastic
from tests.optimizers.test_torch_interface import (
    IN_BLOCKS,
    assert_identical,
    model,
    train,
    wrapped_adam,
)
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
    cases = [(AdamW, torch.bfloat16), (AdamW, torch.float16), (SGD, torch.bfloat16)]
    cases += [
        (IN_BLOCKS, torch.bfloat16),
        (IN_BLOCKS, torch.float32),
        (wrapped_adam, torch.float16),
    ]
    for number, (kind, dtype) in enumerate(cases):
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
        folder = os.path.join(os.environ["CHECKPOINTS"], str(number))
        checkpoint.save(dict(zip("mo", get_state_dict(sharded, optimizer))), checkpoint_id=folder)
        train(sharded, optimizer, 3)

        optimizer = kind(resumed.parameters(), 1e-2)
        state = dict(zip("mo", get_state_dict(resumed, optimizer)))
        checkpoint.load(state, checkpoint_id=folder)
        set_state_dict(resumed, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        train(resumed, optimizer, 3)
        assert_identical(whole(resumed), whole(sharded))


def check_states_of_other_shardings_and_kinds(mesh):
    """A checkpoint of shards loads into one process, and 16-bit shards become 8-bit ones."""
    sharded, alone = fully_shard(model(), mesh=mesh), model()
    wide, optimizer = AdamW(sharded.parameters()), IN_BLOCKS(sharded.parameters())
    train(sharded, wide, 2)
    optimizer.load_state_dict(wide.state_dict())
    folder = os.path.join(os.environ["CHECKPOINTS"], "resharded")
    checkpoint.save(dict(zip("mo", get_state_dict(sharded, optimizer))), checkpoint_id=folder)
    twin = IN_BLOCKS(alone.parameters())
    state = dict(zip("mo", get_state_dict(alone, twin)))
    checkpoint.load(state, checkpoint_id=folder)
    set_state_dict(alone, twin, model_state_dict=state["m"], optim_state_dict=state["o"])
    for bits in (8, None):
        optimizer.param_groups[0]["state_bits"] = twin.param_groups[0]["state_bits"] = bits
        for weight, shard in zip(alone.parameters(), sharded.parameters()):
            weight.grad = shard.grad.full_tensor()
        optimizer.step()
        twin.step()
        assert_identical(whole(sharded), [*alone.parameters()])


def check_muon(mesh):
    """Its products of shards are summed in another order, which decides some roundings."""

    def kind(parameters):
        return stochastic(torch.optim.Muon(parameters, lr=0.02))

    weights, gradients = noise(2, 33, 16).bfloat16()
    shards = (distribute_tensor(x, mesh, [Shard(0)]) for x in (weights, gradients))
    got, expected = stepped(*shards, kind).full_tensor(), stepped(weights, gradients, kind)
    assert (got == expected).float().mean() > 0.7 > (got == weights).float().mean()


def check_whole_blocks_stay_apart(mesh):
    for shape, axis in [((7, 100), 0), ((7, 128), 1), ((128,), 0)]:
        parameter = torch.nn.Parameter(distribute_tensor(noise(*shape), mesh, [Shard(axis)]))
        optimizer, parameter.grad = IN_BLOCKS([parameter]), parameter.detach().clone()
        with CommDebugMode() as communication:
            optimizer.step()
        assert communication.get_total_counts() == 0
        assert optimizer.state[parameter]["exp_avg_scales"].placements == (Shard(axis),)


KINDS = [functools.partial(SGD, momentum=0.9), IN_BLOCKS, wrapped_adam]


def stepped(weights, gradients, kind=KINDS[0]):
    parameter = torch.nn.Parameter(weights.clone())
    optimizer, parameter.grad = kind([parameter]), gradients
    optimizer.step()
    optimizer.step()
    return parameter


def check_placements(mesh):
    places = [(mesh, [each]) for each in (Shard(0), Shard(1), Shard(2), Replicate())]
    places.append((init_device_mesh("cpu", (1, 2)), [Shard(1), Shard(2)]))
    for path, shape, place, kind in itertools.product(
        ("portable", _native.in_use()), [(4, 6, 64), (5, 1, 33)], places, KINDS
    ):
        _native.use(path)
        weights, gradients = noise(2, *shape).bfloat16()
        result = stepped(*(distribute_tensor(x, *place) for x in (weights, gradients)), kind)
        assert torch.equal(result.full_tensor(), stepped(weights, gradients, kind))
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
        for kind in KINDS:
            expected = stepped(weights.full_tensor(), weights.full_tensor(), kind)
            assert torch.equal(stepped(weights, weights, kind).full_tensor(), expected)


def check_everything():
    mesh = init_device_mesh("cpu", (2,))
    check_ddp()
    check_fsdp(mesh)
    check_states_of_other_shardings_and_kinds(mesh)
    check_whole_blocks_stay_apart(mesh)
    if hasattr(torch.optim, "Muon"):
        check_muon(mesh)
    check_placements(mesh)
    check_fsdp_over_tensor_parallelism()


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("CHECKPOINTS", str(tmp_path))
    run_in_two_gloo_processes(check_everything, tmp_path)
