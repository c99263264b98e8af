"""DTensors, in two gloo processes."""

import itertools

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import lowbit
from lowbit import _native
from tests.processes import run_in_two_gloo_processes
from tests.torch_backend.common import encode, expected, independent, midpoints, noise, round_to


def check_bytes_and_placements(mesh):
    placements = (Shard(0), Shard(1), Shard(2), Replicate())
    for path, x, placement in itertools.product(
        ("portable", _native.in_use()), (noise(4, 6, 64), noise(5, 1, 33)), placements
    ):
        _native.use(path)
        sharded = distribute_tensor(x, mesh, [placement])
        with torch.distributed.tensor.debug.CommDebugMode() as communication:
            codes = encode(sharded, 7, offset=2**32 - 99)
            values = lowbit.decode(codes, "e4m3")
            written = encode(sharded, 8, out=torch.zeros_like(codes))
        assert communication.get_total_counts() == 0
        assert codes.placements == values.placements == (placement,)
        assert torch.equal(codes.full_tensor(), expected(x, 7, 2**32 - 99))
        assert torch.equal(values.full_tensor(), lowbit.decode(codes.full_tensor(), "e4m3"))
        assert torch.equal(written.full_tensor(), expected(x, 8))


def check_packing(mesh):
    codes = lowbit.encode(noise(6, 36), "e2m3")
    for placement, length in itertools.product((Shard(0), Shard(1), Replicate()), (32, 35, 36)):
        whole = codes[:, :length].contiguous()
        packed = lowbit.pack(distribute_tensor(whole, mesh, [placement]), "e2m3")
        unpacked = lowbit.unpack(packed, "e2m3", length)
        assert torch.equal(packed.full_tensor(), lowbit.pack(whole, "e2m3"))
        assert torch.equal(unpacked.full_tensor(), whole)
        assert packed.placements == unpacked.placements == (placement,)


def check_quantization(mesh):
    schemes = ("fp8", "fp8_row", "fp8_block", "mxfp6", "mxfp4", "nvfp4")
    arrays = noise(256, 256), noise(5, 70), noise(2, 3, 96)
    placements = Shard(0), Shard(1), Replicate()
    for scheme, x, placement in itertools.product(schemes, arrays, placements):
        options = {"scheme": scheme, "rounding": "stochastic", "key": 7}
        sharded, whole = distribute_tensor(x, mesh, [placement]), lowbit.quantize(x, **options)
        with torch.distributed.tensor.debug.CommDebugMode() as communication:
            q = lowbit.quantize(sharded, **options)
            values = q.dequantize()
            faked = lowbit.fake_quantize(sharded, **options)
        if x.shape == (256, 256) and (scheme, placement) != ("fp8_row", Shard(1)):
            assert "gather" not in str(communication.get_comm_counts()), (scheme, placement)
        for got, want in zip(q._parts, whole._parts):
            assert torch.equal(got.full_tensor(), want), (scheme, x.shape, placement)
        assert torch.equal(values.full_tensor(), whole.dequantize())
        assert torch.equal(faked.full_tensor(), whole.dequantize())
        assert faked.placements == (placement,)
    x = noise(6, 64) * torch.arange(1, 7)[:, None]
    for scheme, rule, axis in itertools.product(schemes, ("ceil", "mse"), (0, 1)):
        faked = lowbit.fake_quantize(
            distribute_tensor(x, mesh, [Shard(axis)]), scheme, scale_rule=rule
        )
        assert torch.equal(faked.full_tensor(), lowbit.fake_quantize(x, scheme, scale_rule=rule))


def check_drawn_keys(mesh):
    x = midpoints(2, 4096)
    torch.manual_seed(0)
    unsharded = encode(x)
    for placement in (Replicate(), Shard(0)):
        torch.manual_seed(mesh.get_rank())  # As training scripts seed their processes.
        assert torch.equal(encode(distribute_tensor(x, mesh, [placement])).full_tensor(), unsharded)
    assert independent(*unsharded)


def check_gradients_and_compile(mesh):
    x = distribute_tensor(noise(8, 6), mesh, [Shard(1)]).requires_grad_()
    for function in (round_to, torch.compile(round_to, fullgraph=True)):
        gradient = torch.autograd.grad((function(x, 1) ** 2).sum(), x)[0]
        assert torch.equal(gradient.full_tensor(), 2 * round_to(noise(8, 6), 1))


def check_bad_input(mesh):
    with pytest.raises(ValueError, match="not the rounded sum"):
        encode(DTensor.from_local(noise(4), mesh, [Partial()]))
    with pytest.raises(ValueError, match="mesh and placements"):
        encode(distribute_tensor(noise(4), mesh, [Shard(0)]), out=torch.zeros(4, dtype=torch.uint8))


def check_two_mesh_axes():
    mesh, x = init_device_mesh("cpu", (1, 2)), noise(7, 9)
    for placements in ([Shard(0), Shard(0)], [Shard(0), Shard(1)], [Replicate(), Shard(1)]):
        codes = encode(distribute_tensor(x, mesh, placements).T, 3)
        assert torch.equal(codes.full_tensor(), expected(x.T, 3))


def check_everything():
    import torch.distributed.tensor.debug  # noqa: F401

    mesh = init_device_mesh("cpu", (2,))
    check_bytes_and_placements(mesh)
    check_drawn_keys(mesh)
    check_bad_input(mesh)
    check_two_mesh_axes()
    check_gradients_and_compile(mesh)
    check_packing(mesh)
    check_quantization(mesh)


def test_dtensors(tmp_path):
    run_in_two_gloo_processes(check_everything, tmp_path)
