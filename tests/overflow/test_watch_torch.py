"""`watch` and `watching` with torch's modules, autograd, autocast and optimizers."""

import copy
import gc
import math
import sys
import threading
import tracemalloc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from lowbit import watch
from lowbit.torch_backend import watching
from tests import versions
from tests.overflow.networks import Net, half, linear, nothing_is_left
from tests.overflow.watching import line_of, listed


def test_modules_are_named_however_they_are_reached():
    net, x = Net().half(), half(1, 1)
    for fn in (
        net,
        net.generate,
        lambda x: net.generate(x),
        lambda x: net.body(x),
        torch.compile(net),
    ):
        assert watch(fn)(x)[1].first.module == "body.2"
    assert watch(net)(x)[1].first.source == line_of(Net.forward, "self.body")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", ["half", "autocast", "predicted", "bfloat16 autocast"])
def test_every_mode(mode, how):
    net, x = (Net().half(), half([1, 1])) if how == "half" else (Net(), torch.ones(1, 2))
    dtype = torch.bfloat16 if "bfloat16" in how else torch.float16
    with mode(), torch.autocast("cpu", dtype, enabled="autocast" in how):
        report = watch(net, fits=None if how in ("half", "autocast") else "fp16")(x)[1]
    assert [(e.kind, e.module, e.harmful) for e in report.events] == [("overflow", "body.2", True)]
    assert report.first.magnitude == pytest.approx(90000, rel=0.01)


def transformer_step(model, dtype):
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3, foreach=True)
    mask = nn.Transformer.generate_square_subsequent_mask(5, dtype=dtype)
    output = model(torch.randn(5, 2, 8, dtype=dtype), mask)
    functional.cross_entropy(output.flatten(0, 1), torch.arange(10) % 8).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return output, torch.rand(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("fits", [None, "fp16"])
def test_a_training_step_is_unchanged_and_healthy(dtype, fits):
    torch.manual_seed(0)
    plain = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", dtype=dtype)
    watched = copy.deepcopy(plain)
    expected = transformer_step(plain, dtype)
    with watching(watched, fits) as report:
        got = transformer_step(watched, dtype)
    assert all(map(torch.equal, (*got, *watched.parameters()), (*expected, *plain.parameters())))
    assert [event for event in report.events if event.kind != "underflow"] == []
    assert {"linear1", "self_attn"} <= {
        each.module for each in report.ranges if each.phase == "backward"
    }


LAYERS = [
    lambda: nn.Conv1d(4, 4, 3),
    lambda: nn.ConvTranspose1d(4, 4, 3),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.RMSNorm(6),
    lambda: nn.GRU(6, 3),
    lambda: nn.MaxPool1d(2),
    lambda: nn.AdaptiveAvgPool1d(2),
    lambda: nn.Upsample(9, mode="linear"),
    lambda: nn.LogSoftmax(1),
    *(nn.Dropout, nn.SiLU, nn.Mish, nn.PReLU, nn.Softplus, nn.GLU, nn.Hardswish, nn.LogSigmoid),
]


@pytest.mark.parametrize("make", LAYERS, ids=lambda make: type(make()).__name__)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_common_layers_are_unchanged_and_healthy(make, mode):
    def run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), make())
        with mode(), torch.autocast("cpu", torch.float16):
            output = model(torch.randn(2, 4, 6))
            output = output[0] if isinstance(output, tuple) else output
        gradients = torch.autograd.grad(output.sum(), model[0].weight) if output.grad_fn else ()
        return output, *gradients, *model.buffers()

    got, report = watch(run)()
    assert all(map(torch.equal, got, run()))
    assert [event for event in report.events if event.kind != "underflow"] == []


@pytest.mark.parametrize("fits", [None, "fp16"])
def test_hooks_are_gone_afterwards(fits):
    net = Net().half()
    watch(net, fits=fits)(half(1, 1))
    assert nothing_is_left(net)
    with pytest.raises(RuntimeError, match=r"size|shape"):
        watch(net, fits=fits)(half(1, 1, 1))
    assert nothing_is_left(net)
    with pytest.raises(KeyboardInterrupt), watching(net, fits) as report:  # noqa: PT012
        net(half(1, 1))
        raise KeyboardInterrupt
    assert nothing_is_left(net)
    assert report.first.module == "body.2"


def test_an_error_that_nans_cause_comes_with_the_report(caplog):
    net = Net().half()
    with pytest.raises(RuntimeError, match="probability") as caught:
        watch(lambda: net(half(1, 1)).softmax(0).multinomial(1))()
    assert "overflow in mm of body.2" in "".join(getattr(caught.value, "__notes__", caplog.text))


def test_names_survive_an_exception_that_is_caught():
    net = Net().half()
    with watching(net) as report:
        with pytest.raises(RuntimeError, match=r"size|shape"):
            net(half(1, 1, 1))
        half(300) * 300
    assert report.first.module == ""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it gives hot functions caches as it goes")
def test_memory_does_not_grow_with_the_steps():
    net, sizes = Net().half(), []
    with watching(net) as report:
        tracemalloc.start()
        for steps in (20, 150):
            for _ in range(steps):
                output = net(half(1, 1))
                output.sum().backward()
                held = weakref.ref(output)
                del output
                assert held() is None
            gc.collect()
            # The interpreter's cache of attribute names holds strings that torch makes.
            (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 2000
    assert report.first.module == "body.2"


def test_gradients_in_a_training_step():
    net = Net().half()
    with watching(net) as report:
        assert report.events == []
        net(half(1e-3, 1e-3, requires_grad=True)).sum().backward()
        assert (report.first.phase, report.first.module) == ("backward", "body.0")
    assert report.first.source == line_of(Net.forward, "self.body")


def test_a_step_that_returns_nothing():
    weight = nn.Parameter(half(1e-3))

    def step():
        (weight * 300 * 300).sum().backward()

    assert watch(step)()[1].first.phase == "backward"


def test_gradients_that_overflow_as_they_accumulate():
    net = linear(1e-3).half()
    with watching(net) as report:
        for _ in range(2):
            net(half(40000, 1)).sum().backward()
    assert (report.first.op, report.first.phase) == ("add", "backward")


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(("gradient", "kind"), [(0, "nan"), (20000, "overflow")])
def test_adam_in_float16(foreach, gradient, kind):
    net = linear(1).half()
    net.weight.grad = torch.full_like(net.weight, gradient)
    optimizer = torch.optim.Adam(net.parameters(), foreach=foreach)
    with watching(net) as report:
        optimizer.step()
    (event,) = [e for e in report.events if e.harmful and e.kind != "underflow"]
    assert (event.kind, event.source) == (kind, line_of(test_adam_in_float16, "optimizer.step"))
    assert event.detail == ("0/0" if kind == "nan" else "")


def test_a_loss_outside_the_model_and_a_guard_inside_the_block():
    net = linear(1).half()
    with watching(net) as report:
        logs = net(half(0, 300)).log()
        torch.where(logs > -99, logs, 0).sum()
    assert listed(report) == [("divide_by_zero", False)]
    with watching(net) as report:
        loss = net(half(0, 300)).square().sum()
        assert not torch.isfinite(loss)
    assert report.first.op == "pow"


def in_place(x):
    x.mul_(300)


def by_out(x):
    return torch.mul(x, 300, out=torch.empty_like(x))


def into_a_slice(x):
    buffer = torch.zeros(3, dtype=x.dtype)
    buffer[:1] = x * 300
    buffer[1:] = 1
    return buffer


@pytest.mark.parametrize(
    "fn",
    [
        in_place,
        by_out,
        into_a_slice,
        lambda x: (x * 300).item(),
        lambda x: (x * 300).tolist(),
        lambda x: (x * 300).numpy(),
        lambda x: (x * 300).rsqrt().tolist(),
        lambda x: torch.cat([x * 300, x * 250]).max(0).indices.tolist(),
        lambda x: (x * 300).to_sparse(),
        lambda x: torch.vmap(lambda y: y * 300)(x),
        lambda x: torch.complex(x.float(), (x * 300).float()),
    ],
)
def test_every_way_out(fn):
    first = watch(fn)(half(300))[1].first
    assert (first.kind, first.op, first.magnitude) == ("overflow", "mul", 90000)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (-(x * x)).topk(1).indices,
        lambda x: (functional.pad(x * x, (0, 998)) / 100).mean().tanh(),
        lambda x: functional.scaled_dot_product_attention(*[x.view(1, 2, 1) / 300] * 3, -(x * x)),
    ],
)
def test_overflows_that_give_a_finite_wrong_answer(fn):
    x = half(301, 300)
    assert watch(fn)(x)[1].first.op == "mul"


def test_what_is_overwritten_or_dropped_is_harmless():
    def mended(x):
        y = x * x
        y[0] = 1
        x * 400
        return y, (x * x).tanh_(), (x * x).fill_(0)

    assert {event.harmful for event in watch(mended)(half(300, 1))[1].events} == {False}


def test_uninitialized_memory_is_not_trouble():
    def filled(x):
        torch.full((4096,), math.nan, dtype=x.dtype)  # The next buffer is likely to get its memory.
        buffer = torch.empty(4096, dtype=x.dtype)
        buffer[:2048].copy_(x)
        buffer[2048:].normal_()
        return buffer * 2

    assert watch(filled)(half(1))[1].events == []


@pytest.mark.parametrize("fits", [None, "fp16"])
def test_fused_attention_and_a_mask_in_the_product(fits):
    dtype = torch.float32 if fits else torch.float16
    mask = torch.tensor([[0, -math.inf], [0, 0]], dtype=dtype)
    q = torch.full((1, 2, 4), 200, dtype=dtype)

    def by_hand(q):
        return torch.baddbmm(mask, q, q.mT).softmax(-1)

    assert watch(by_hand, fits=fits)(q / 100)[1].events == []
    assert watch(by_hand, fits=fits)(q)[1].first.op == "baddbmm"
    assert watch(functional.scaled_dot_product_attention, fits=fits)(q, q, q, mask)[1].first is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_does_not_repeat_an_event(reentrant):
    def step(x):
        (checkpoint(lambda x: (x * x).tanh() * x, x, use_reentrant=reentrant)).sum().backward()

    report = watch(step)(half(300, requires_grad=True))[1]
    assert [(e.kind, e.phase, e.harmful) for e in report.events] == [("overflow", "forward", False)]


class Amplified(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 300 * 300


def test_custom_functions_and_functional_gradients():
    def custom(x):
        return torch.autograd.grad(Amplified.apply(x).sum(), x)

    first = watch(custom)(half(1, requires_grad=True))[1].first
    assert (first.phase, first.source) == ("backward", line_of(Amplified, "clone"))

    def root(x):
        return x.sqrt().sum()

    first = watch(torch.func.grad(root))(half(0))[1].first
    assert (first.phase, first.source) == ("backward", line_of(root, "sqrt"))


def test_other_threads_are_not_watched():
    net = Net().half()
    with watching(net) as report:
        thread = threading.Thread(target=net, args=(half(1, 1),))
        thread.start()
        thread.join()
    assert report.events == []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fits", [None, "fp16"])
def test_unusual_tensors_and_operators(fits, isa):
    versions.require("torch", (2, 13))

    def program(x):
        nested = torch.nested.nested_tensor([x, x[:1]]) * 2
        jagged = torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged) * 2
        chosen = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        small = torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize()
        spectrum = torch.fft.fft(x).conj().imag * 2
        others = x.to("meta") * 2, x.to_sparse() * 2, torch.eye(2).to_sparse_csr() @ x
        return nested, jagged, chosen, small, spectrum, others, x.to_mkldnn(), x.log().neg() / x

    assert watch(program, fits=fits)(torch.tensor([0.0, 1.0]))[1].first.op == "log"


def test_watching_takes_a_module():
    with pytest.raises(TypeError, match="model must be a torch"), watching(abs):
        pass
