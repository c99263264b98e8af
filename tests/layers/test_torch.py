"""`linear` on a packed weight under torch's autograd, transforms, compiler and DTensor."""

import io
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.func import grad, jacfwd, jacrev, vmap

import lowbit
from lowbit.layers._api import packed_product
from tests.layers.common import like, parts
from tests.processes import run_in_two_gloo_processes


def noise(*shape, seed=0, **options):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), **options)


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-4)


Q = lowbit.quantize(noise(9, 40, seed=1), "nvfp4")
DENSE = Q.dequantize()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("lead", [(), (2, 2)])
def test_gradients_of_both_modes_and_orders(lead, transposed):
    inputs, outputs = (9, 40) if transposed else (40, 9)
    x = noise(*lead, inputs, dtype=torch.float64, requires_grad=True)
    bias = noise(outputs, dtype=torch.float64, requires_grad=True)

    def function(x, bias):
        return packed_product(x, Q, bias, transposed) ** 2

    assert torch.autograd.gradcheck(function, (x, bias), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, bias), fast_mode=True)


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize("wanted", [(True, False), (False, True), (True, True)])
def test_the_backward_pass_keeps_only_the_packed_weight(tokens, wanted):
    x = noise(tokens, 40, dtype=torch.bfloat16, requires_grad=wanted[0])
    bias, kept = noise(9, requires_grad=wanted[1]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = lowbit.linear(x, Q, bias)
    assert sum(each.nbytes for each in kept) == Q.nbytes
    of_y = noise(tokens, 9, dtype=torch.bfloat16)
    y.backward(of_y)
    if wanted[0]:
        torch.testing.assert_close(x.grad.float(), of_y.float() @ DENSE, rtol=0.02, atol=0.05)
    if wanted[1]:
        close(bias.grad, of_y.float().sum(0))


def test_a_gradient_for_the_scales_is_refused():
    q = lowbit.quantize(noise(4, 32), "fp8_row")
    lowbit.linear(noise(32), q)
    q.stored_scales.requires_grad_()
    with pytest.raises(ValueError, match="wanted for its scales"):
        lowbit.linear(noise(32), q)


def test_function_transforms():
    x, bias = noise(5, 3, 40), noise(9)
    close(vmap(lambda x: lowbit.linear(x, Q, bias), 1, 1)(x), F.linear(x, DENSE, bias))
    close(
        vmap(lambda bias: lowbit.linear(x, Q, bias))(noise(2, 9))[1], x @ DENSE.T + noise(2, 9)[1]
    )
    for jacobian in (jacfwd, jacrev):
        close(jacobian(lambda x: lowbit.linear(x, Q, bias))(x[0, 0]), DENSE)
    each = vmap(grad(lambda bias, x: lowbit.linear(x, Q, bias).square().sum()), (None, 0))(bias, x)
    close(each, 2 * F.linear(x, DENSE, bias).sum(1))


@pytest.mark.parametrize("scheme", ["fp8", "fp8_block", "nvfp4"])
def test_vmap_over_a_stack_of_experts(scheme):
    experts = [lowbit.quantize(noise(9, 40, seed=seed) * (seed + 1), scheme) for seed in range(3)]
    x = noise(3, 2, 40, requires_grad=True)
    y = vmap(lowbit.linear)(x, lowbit.QTensor.stack(experts))
    want = torch.stack([rows @ q.dequantize().T for rows, q in zip(x, experts)])
    close(y, want)
    close(torch.autograd.grad(y.sum(), x), torch.autograd.grad(want.sum(), x))


def test_compiled_with_any_number_of_tokens():
    torch.compiler.reset()
    lowbit.linear(noise(40), Q)
    compiled = torch.compile(lowbit.linear, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (2, 5, 70):
        x, bias = noise(tokens, 40, requires_grad=True), noise(9, requires_grad=True)
        y, want = compiled(x, Q, bias), F.linear(x, DENSE, bias)
        close(y, want)
        close(*(torch.autograd.grad(each.square().sum(), (x, bias)) for each in (y, want)))


@pytest.mark.parametrize("strict", [False, True])
def test_exported_saved_and_loaded(strict):
    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return lowbit.linear(x, weight)

    shapes = ({0: torch.export.Dim("tokens")}, [None] * 3)
    program = torch.export.export(Layer(), (noise(3, 40), Q), dynamic_shapes=shapes, strict=strict)
    file = io.BytesIO()
    torch.export.save(program, file)
    x = noise(70, 40, requires_grad=True)
    y = torch.export.load(file).module()(x, Q)
    close(y, x @ DENSE.T)
    close(torch.autograd.grad(y.sum(), x)[0], DENSE.sum(0).expand(70, 40))


def test_autocast_changes_nothing():
    x = noise(70, 40)
    with torch.autocast("cpu"):
        y = lowbit.linear(x, Q)
    assert torch.equal(y, lowbit.linear(x, Q))


def test_threads_change_no_bit():
    q, x, before = (
        lowbit.quantize(noise(1000, 1000), "mxfp4"),
        noise(5, 1000),
        torch.get_num_threads(),
    )
    results = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(
                torch.stack([packed_product(x, q, None, each) for each in (False, True)])
            )
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


def test_devices_and_frameworks_that_differ():
    assert lowbit.linear(noise(2, 40).to("meta"), Q.to("meta")).shape == (2, 9)
    with pytest.raises(ValueError, match="weight must be on the device of x, meta, got cpu"):
        lowbit.linear(noise(2, 40).to("meta"), Q)
    with pytest.raises(ValueError, match="bias must be on the device of x, cpu, got meta"):
        lowbit.linear(noise(2, 40), Q, noise(9).to("meta"))
    with pytest.raises(TypeError, match=r"weight must be of numpy, as x is, got torch\.Tensor"):
        lowbit.linear(noise(2, 40).numpy(), Q)


def test_parts_that_moved_or_were_freed():
    q, other, x = (*(lowbit.quantize(noise(9, 40, seed=s), "mxfp4") for s in (2, 3)), noise(40))
    lowbit.linear(x, q)
    for mine, theirs in zip(parts(q), parts(other)):
        mine.data = theirs.clone()
    close(lowbit.linear(x, q), other.dequantize() @ x)
    q.codes.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage has been cut"):
        lowbit.linear(x, q)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [2, 10]}, "codes must have shape"),
        ({"shape": [3, 9]}, "can't give a result"),
        ({"arrays": [noise(2, 40), Q.codes]}, "needs a global_scale"),
        ({"arrays": [noise(2, 40).half(), *parts(Q)]}, "x must be float32"),
        ({"plan": "nonsense"}, "describes no product"),
    ],
)
def test_the_operator_trusts_nothing(change, message):
    plan = f"{Q.scheme._spec} float32 out,in"
    good = {"arrays": [noise(2, 40), *parts(Q)], "plan": plan, "shape": [2, 9]}
    rest = {"stream": None, "index_strides": [], "examples": 0}
    close(torch.ops.lowbit._linear(**good, **rest)[0], noise(2, 40) @ DENSE.T)
    with pytest.raises((TypeError, ValueError), match=message):
        torch.ops.lowbit._linear(**{**good, **change}, **rest)


def check_dtensors():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.debug import CommDebugMode

    mesh = init_device_mesh("cpu", (2,))
    layouts = [(Shard(0), Replicate()), (Shard(1), Replicate()), (Replicate(), Shard(0))]
    for scheme, rows, (of_weight, of_x) in itertools.product(
        ("fp8", "fp8_row", "fp8_block", "nvfp4"), (256, 9), layouts
    ):
        whole = [noise(4, 64, requires_grad=True), noise(rows, requires_grad=True)]
        q = lowbit.quantize(distribute_tensor(noise(rows, 64), mesh, [of_weight]), scheme)
        x = distribute_tensor(whole[0].detach(), mesh, [of_x]).requires_grad_()
        bias = distribute_tensor(whole[1].detach(), mesh, [Replicate()]).requires_grad_()
        with CommDebugMode() as communication:
            y = lowbit.linear(x, q, bias)
        if rows == 256 and of_weight != Shard(1):
            assert communication.get_total_counts() == 0
            assert y.placements == (Shard(1) if of_weight == Shard(0) else Shard(0),)
        dense = like(q, *[part.full_tensor() for part in q._parts]).dequantize()
        want = F.linear(whole[0], dense, whole[1])
        close(y.full_tensor(), want)
        gradients = torch.autograd.grad(y.full_tensor().sin().sum(), (x, bias))
        close(
            [g.full_tensor() for g in gradients], list(torch.autograd.grad(want.sin().sum(), whole))
        )


def test_dtensors(tmp_path):
    run_in_two_gloo_processes(check_dtensors, tmp_path)
