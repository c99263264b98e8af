"""Faults that are easily missed, and healthy programs that are easily blamed. Both rates print."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import lowbit
from lowbit import FP16, watch
from lowbit.torch_backend import optim
from tests.overflow import architectures
from tests.overflow.networks import half
from tests.overflow.watching import assert_no_false_alarm, assert_none_is_missed

INF, E4M3 = math.inf, torch.float8_e4m3fn
LABELS = torch.tensor([0, 1])


def real(fn, *values, dtype=torch.float16):
    return lambda: watch(fn)(*(torch.tensor(each, dtype=dtype) for each in values))[1]


def single(fn, *values):
    return real(fn, *values, dtype=torch.float32)


def predicted(fn, *values):
    return lambda: watch(fn, fits=FP16)(*(torch.as_tensor(each).float() for each in values))[1]


def trained(make, dtype=torch.float16, fits=None, autocast=None, clip=None, gain=1, net=None):
    """Three steps of a small network, with the optimizer that `make` gives."""

    def report():
        model = (net or mlp)().to(dtype)
        optimizer, x = make(model.parameters()), torch.randn(16, 8).to(dtype)

        def loop():
            for _ in range(3):
                optimizer.zero_grad()
                with torch.autocast("cpu", autocast or torch.float16, enabled=bool(autocast)):
                    loss = functional.cross_entropy(model(x).float(), torch.arange(16) % 4)
                (loss * gain).backward()
                if clip:
                    nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()

        return watch(loop, fits=fits)()[1]

    return report


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))


def convnet():
    layers = nn.Conv1d(1, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.MaxPool1d(2), nn.Flatten()
    return nn.Sequential(nn.Unflatten(1, (1, 8)), *layers, nn.Dropout(0.1), nn.Linear(12, 4))


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 16, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (2, 4)), layer, nn.Flatten(), nn.Linear(8, 4))


class Recurrent(nn.GRU):
    def __init__(self):
        super().__init__(2, 4, batch_first=True)

    def forward(self, x):
        return super().forward(x.view(-1, 4, 2))[0][:, -1]


def masked_attention(q):
    mask = torch.full((2, 2), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
    return (q @ q.T / 8 + mask).softmax(-1)


def optional_upcast(x, upcast=False):
    return x.to(torch.float32 if upcast else x.dtype) ** 2


def statistics(norm, fits=None):
    def report():
        dtype = torch.float32 if fits else torch.float16
        return watch(norm().to(dtype), fits=fits)((torch.randn(8, 4, 6) * 2000).to(dtype))[1]

    return report


class Peak(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("peak", torch.zeros(()))

    def forward(self, x):
        self.peak = (x * x).max()
        return x * self.peak.tanh()


def ctc(x, **options):
    x = x.view(2, 1, 3).requires_grad_()
    loss = functional.ctc_loss(x.log_softmax(-1), torch.tensor([[1, 2, 1]]), [2], [3], **options)
    return loss, torch.autograd.grad(loss, x)


def decayed(p):
    total = torch.ones_like(p)
    for _ in range(60):
        total = total * p
    return total.log()


def beam_search(logits):
    scores = torch.tensor([0, -1e9, -1e9]).to(logits.dtype)
    for _ in range(2):
        scores = (scores[:, None] + logits.log_softmax(-1)).flatten().topk(3).values
    return scores


def tiny_bias(values):
    layer = nn.Linear(4, len(values))
    layer.bias.data = torch.tensor(values)

    def run(x):
        with torch.autocast("cpu", torch.float16):
            return layer(x)

    return run


def scattered(x):
    torch.full_like(x, 1e-30, dtype=torch.float32)  # The next buffer is likely to get its memory.
    return torch.empty_like(x).index_copy(0, torch.arange(len(x)), x)


def converted(make, name, x, fits=None):
    """A module of which one value does not fit float16."""

    def report():
        module = make().eval()
        getattr(module, name).data.view(-1)[0] = 1e5
        return watch(module.half(), fits=fits)(torch.tensor(x).half())[1]

    return report


def masked_bias(x):
    layer = nn.Linear(2, 3).half()
    layer.bias.data[0] = -INF
    return layer(x).softmax(-1)


def fused_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    layer.self_attn.in_proj_weight.data *= 500
    with torch.no_grad():
        return watch(layer.half())(torch.randn(2, 5, 8).half())[1]


def adam(**options):
    return lambda weights: torch.optim.Adam(weights, **options)


def transformer(name, fits):
    def report():
        model = architectures.build(name).to(torch.float32 if fits else torch.float16)
        tokens = architectures.batch_for(model)["input_ids"]
        options = {"max_new_tokens": 3, "num_beams": 2, "output_scores": True}
        return watch(model.generate, fits=fits)(tokens, return_dict_in_generate=True, **options)[1]

    return report


FLAT = lowbit.Scheme("e2m1", 16, "e4m3")
TAIL = [-1.0] * 200 + [-15.0]
# The program, the kind and the operation of its first harm, and words of the advice.
FAULTS = {
    "masked attention": (predicted(masked_attention, [[40] * 64] * 2), "overflow mm", "float32"),
    "no upcast": (predicted(optional_upcast, [300]), "overflow pow", "float32"),
    "normalize": (predicted(functional.normalize, [[0, 0]]), "nan div", "epsilon"),
    "log": (predicted(lambda p: (p + 1e-8).log(), [0, 1]), "underflow add", "larger eps"),
    "tiny input": (predicted(lambda x: x * 6e4, [1e-9, 2e-9]), "underflow mul", "rescale"),
    "float32's tiny": (
        predicted(lambda p: p.clamp(min=torch.finfo(torch.float32).tiny).log(), [0, 1]),
        "divide_by_zero log",
        "epsilon",
    ),
    "-1e9 for a whole row": (
        predicted(lambda x, m: (x + m).softmax(-1), [1, 2], [-1e9, -1e9]),
        "overflow add",
        "unmasked",
    ),
    "adam": (trained(adam(), clip=1e-2), "", "eps"),
    "adam, foreach": (trained(adam(foreach=True), clip=1e-2), "", "eps"),
    "adam, predicted": (trained(adam(), torch.float32, FP16, clip=1e-2), "", "eps"),
    "rmsprop": (trained(torch.optim.RMSprop, clip=1e-2), "", "eps"),
    "sgd": (trained(lambda w: torch.optim.SGD(w, 1000), gain=1e3), "overflow add", "learning rate"),
    "own sgd": (trained(lambda w: optim.SGD(w, 1000), gain=1e3), "overflow step", "learning rate"),
    "own sgd, predicted": (
        trained(lambda w: optim.SGD(w, 1000), torch.float32, FP16, gain=1e3),
        "overflow step",
        "rate",
    ),
    "own 8-bit state": (
        trained(lambda w: optim.AdamW(w, state_bits=8), torch.float32, gain=1e25),
        "overflow step",
        "clip",
    ),
    "a weight that is inf": (
        converted(lambda: nn.Linear(2, 2), "weight", [1e-3, 1]),
        "overflow addmm",
        "from the start",
    ),
    "a weight that is inf, predicted": (
        converted(lambda: nn.Linear(2, 2), "bias", [1, 1], "bf16"),
        "overflow addmm",
        "from the start",
    ),
    "a variance that is inf": (
        converted(lambda: nn.BatchNorm1d(2), "running_var", [[300, 1]]),
        "overflow native_batch_norm",
        "from the start",
    ),
    "a variance beyond float32": (
        single(lambda x: functional.instance_norm(x), [[[2e19, -2e19] * 16]]),
        "overflow native_batch_norm",
        "rescale",
    ),
    "inside a layer norm": (
        single(lambda x: functional.layer_norm(x, (32,)), [2e19, -2e19] * 16),
        "",
        "rescale",
    ),
    "inside a fused layer": (fused_layer, "nan transformer_encoder_layer_fwd", "float32"),
    "a sum beside a mask": (real(lambda x: x.cumsum(0), [6e4, 6e4, -INF]), "overflow", "float32"),
    "a product beside a mask": (
        real(lambda m, x: torch.addmm(m, -x, x.T), [[0, -INF], [0, 0]], [[300], [1]]),
        "overflow addmm",
        "float32",
    ),
    "two masks": (real(torch.add, [-INF, 6e4], [-INF, 6e4]), "overflow add", "float32"),
    "through a list": (
        real(lambda x: torch.tensor((x * x).tolist()).rsqrt(), [300]),
        "overflow mul",
        "float32",
    ),
    "dequantize": (
        predicted(lambda x: lowbit.quantize(x, "fp8").dequantize() * 9, [3e4]),
        "overflow mul",
        "float32",
    ),
    "addcdiv": (
        real(lambda a, b: torch._foreach_addcdiv_([a], [a + 1], [b]), [1], [0]),
        "divide_by_zero addcdiv",
        "eps",
    ),
    "masked label": (
        real(lambda x: functional.cross_entropy(x, LABELS), [[-INF, 1], [0, 1]]),
        "divide_by_zero nll_loss_forward",
        "label",
    ),
    "masked label, by hand": (
        single(lambda x: -x.log_softmax(-1)[LABELS, LABELS].mean(), [[-INF, 1], [0, 1]]),
        "divide_by_zero mean",
        "label",
    ),
    "smoothing": (
        real(
            lambda x: functional.cross_entropy(x, LABELS, label_smoothing=0.1), [[1, -INF], [0, 1]]
        ),
        "divide_by_zero sum",
        "smoothing",
    ),
    "no labels": (
        real(lambda x: functional.cross_entropy(x, LABELS * 0 - 100), [[1, 2], [0, 1]]),
        "nan nll_loss_forward",
        "-100",
    ),
    "ctc": (single(ctc, [1] * 6), "divide_by_zero ctc_loss", "zero_infinity"),
    "batch norm": (statistics(lambda: nn.BatchNorm1d(4)), "overflow native_batch_norm", "float32"),
    "batch norm, predicted": (statistics(lambda: nn.BatchNorm1d(4), FP16), "overflow", "float32"),
    "instance norm": (
        statistics(lambda: nn.InstanceNorm1d(4, track_running_stats=True)),
        "overflow",
        "float32",
    ),
    "any buffer": (statistics(Peak), "overflow mul", "float32"),
    "round_to": (
        single(lambda x: lowbit.round_to(x, "e4m3"), [1e-5]),
        "underflow round_to",
        "scale",
    ),
    "round_to, NaN": (
        single(lambda x: lowbit.round_to(x, "e4m3"), [1e3]),
        "nan round_to",
        "saturate",
    ),
    "cast": (single(lambda x: lowbit.cast(x, E4M3), [1e-5] * 3), "underflow cast", "scale"),
    "encode": (single(lambda x: lowbit.encode(x, "e2m1"), [100]), "overflow encode", "scale"),
    "saturate": (
        predicted(lambda x: lowbit.round_to(x, "e4m3", saturate=True), [1e3]),
        "overflow round_to",
        "scale",
    ),
    "fake_quantize": (
        single(lambda x: lowbit.fake_quantize(x, FLAT), [1e6] * 16),
        "nan fake_quantize",
        "global_scale",
    ),
    "quantize": (
        single(lambda x: lowbit.quantize(x, FLAT), [1e-5] * 16),
        "underflow quantize",
        "global_scale",
    ),
    "erfc": (single(lambda x: torch.erfc(-x).log(), TAIL), "underflow erfc", "logarithms"),
    "ndtr": (single(lambda x: torch.special.ndtr(x).log(), TAIL), "underflow erf", "log_ndtr"),
    "exp": (single(lambda x: 1 / (x * 10).exp(), TAIL), "underflow exp", "logarithms"),
    "prod": (single(lambda p: p.prod().log(), [0.01] * 60), "underflow prod", "logarithms"),
    "cumprod": (
        single(lambda p: p.cumprod(0).log(), [0.01] * 60),
        "underflow cumprod",
        "logarithms",
    ),
    "decay": (single(decayed, [0.01, 0.99]), "underflow mul", "logarithms"),
    "clamp": (
        single(lambda x: x.clamp(-448, 448).to(E4M3), [1, *[-3e3, 900] * 4]),
        "overflow clamp",
        "scale",
    ),
    "clamp twice, in place": (
        single(lambda x: lowbit.round_to(x.clamp_(min=-448).clamp_(max=448), E4M3), [1, 3e3, 900]),
        "overflow clamp",
        "scale",
    ),
}
HEALTHY = {
    "upcast": predicted(lambda x: optional_upcast(x, True), [300]),
    "attention": predicted(masked_attention, [[10] * 64] * 2),
    "own tiny": predicted(lambda p: p.clamp(min=torch.finfo(p.dtype).tiny).log(), [0, 1]),
    "all masked, by finfo": predicted(
        lambda x: x.masked_fill(x > 0, torch.finfo(x.dtype).min).softmax(-1), [1, 2]
    ),
    "new memory": predicted(scattered, [1] * 512),
    "positions": predicted(lambda x: x * (torch.arange(9e4) * 2).sin()[-1], [1]),
    "rotary": predicted(lambda x: torch.view_as_complex(x.float() * 300).abs(), [[300, 2]]),
    "one tiny bias": single(tiny_bias([1e-9]), [1, 2, 3, 4]),
    "tiny bias among zeros": single(tiny_bias([0, 1e-9, 0]), [1, 2, 3, 4]),
    "tiny bias, predicted": predicted(lambda x, bias: x + bias, [1, 2], [1e-9, 0]),
    "one tiny element": real(lambda x: x * 1e-3, [1e-5, 2e-2, 1e-2]),
    "beams": real(beam_search, [1, 2]),
    "beams, predicted": predicted(beam_search, [1, 2]),
    "masked logits": real(lambda x: functional.cross_entropy(x, LABELS), [[1, -INF], [0, 1]]),
    "zero_infinity": single(lambda x: ctc(x, zero_infinity=True), [1] * 6),
    "gaussian": single(lambda x: (-x * x).exp(), TAIL),
    "gelu by erf": single(lambda x: x * (1 + x.erf()), TAIL),
    "logsumexp by hand": single(lambda x: (x * 10).exp().sum().log(), TAIL),
    "scaled FP8": single(lambda x: (x * 448 / x.abs().max()).clamp(-448, 448).to(E4M3), [3, -3, 3]),
    "an outlier clipped": single(lambda x: x.clamp(-448, 448).to(E4M3), [1] * 99 + [900]),
    "a clamp alone": single(lambda x: x.clamp(-448, 448) * 2, [900] * 9),
    "mxfp4": predicted(lambda x: lowbit.fake_quantize(x, "mxfp4"), torch.linspace(-3, 3, 64) ** 3),
    "nvfp4": predicted(lambda x: lowbit.quantize(x, "nvfp4").dequantize(), torch.arange(32) / 1e4),
    "dequantize to float32": predicted(
        lambda x: lowbit.quantize(x, "mxfp8").dequantize(torch.float32) * 9, [3e4] * 32
    ),
    "a running maximum from -1e38": single(lambda x: (-1e38 - x).exp() + x.exp(), [1, 2]),
    "a mask in a bias": real(masked_bias, [1, 2]),
    "a mask in a sum": real(lambda x: x.cumsum(0).softmax(0), [1, 2, -INF]),
    "checked": real(lambda x: x * (not lowbit.detect_overflow(x * x)), [300]),
    "gpt2's beams": transformer("gpt2", None),
    "llama's beams, predicted": transformer("llama", FP16),
}
for net in (mlp, convnet, encoder, Recurrent):
    for name, options in {
        "adam, autocast": {"make": adam(), "dtype": torch.float32, "autocast": torch.float16},
        "adam, bf16": {"make": adam(foreach=True), "dtype": torch.bfloat16, "clip": 1},
        "sgd": {"make": lambda w: torch.optim.SGD(w, 0.1, 0.9), "clip": 1},
        "own adamw": {"make": optim.AdamW},
        "own adamw, predicted": {"make": optim.AdamW, "dtype": torch.float32, "fits": FP16},
    }.items():
        HEALTHY[f"{net.__name__}, {name}"] = trained(net=net, gain=100, **options)


def report_of(program):
    torch.manual_seed(0)
    return program()


@pytest.mark.filterwarnings("ignore:.*global_scale")
def test_every_fault_is_named_with_its_advice(capsys):
    faults = {name: (report_of(program), *said) for name, (program, *said) in FAULTS.items()}
    assert_none_is_missed("torch", faults, capsys)


def test_no_healthy_program_is_blamed_or_doubted(capsys):
    reports = {name: report_of(program) for name, program in HEALTHY.items()}
    assert_no_false_alarm("torch", reports, capsys)


def test_thousands_of_origins_are_all_followed():
    source = "def f(x):\n    y = 0\n" + "    y = y + x * x\n" * 1000 + "    return x * y.rsqrt()"
    scope = {}
    exec(source, scope)
    events = watch(scope["f"])(half(300))[1].events
    assert [event.harmful for event in events] == [True] * 1000
