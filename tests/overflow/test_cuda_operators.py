"""Operators that only CUDA picks. Their schemas and gradients are torch's, with CPU stand-ins for
the kernels, which leave the same notes for the backward pass."""

import math

import pytest
import torch
from torch.nn import functional

from lowbit import BF16, FP16, drift, watch

aten = torch.ops.aten


def attend(q, k, v, bias):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    return scores if bias is None else scores + bias, v.float()


def forward(q, k, v, bias, *_, **__):
    scores, values = attend(q, k, v, bias)
    padded = functional.pad(scores.logsumexp(-1), (0, -q.shape[2] % 32), value=math.inf)
    seed = torch.zeros((), dtype=torch.int64)
    return (scores.softmax(-1) @ values).to(q.dtype), padded, seed, seed.clone()


def backward(gradient, q, k, v, bias, *_, **__):
    scores, values = attend(q, k, v, bias)
    p, g = scores.softmax(-1), gradient.float()
    dp = g @ values.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) / math.sqrt(q.shape[-1])
    found = ds @ k.float(), ds.mT @ q.float(), p.mT @ g
    return (*(x.to(q.dtype) for x in found), None)


def gather_statistics(x, mean, inverse, running_mean, running_var, momentum, eps, count):
    running_var.copy_(running_var.float().lerp(inverse[0].float() ** -2, momentum))
    return mean[0].clone(), inverse[0].clone()


@pytest.fixture(autouse=True)
def _stand_ins():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", backward, "CPU")
        library.impl("batch_norm_gather_stats", gather_statistics, "CPU")
        yield


def efficient(q, masked=False):
    bias = torch.full((5, 5), -math.inf, dtype=q.dtype).triu(1).expand(1, 1, 5, 5)
    operands = q, q.detach(), q.detach() * 30, bias if masked else None
    return aten._scaled_dot_product_efficient_attention(*operands, True)[0]


def gradient_of(q, masked, gain):
    q = q.detach().requires_grad_()
    y = efficient(q, masked)
    return torch.autograd.grad(y, q, torch.full_like(y, gain))[0]


Q = torch.randn(1, 1, 5, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("fits", [None, FP16])
def test_a_padded_logsumexp_is_no_harm_and_hides_none(masked, fits):
    q = Q if fits else Q.half()
    report = watch(gradient_of, fits=fits)(q, masked, 1)[1]
    assert (report.events, report.unsure) == ([], [])
    assert gradient_of(Q.half(), masked, 3e4).isinf().any()
    first = watch(gradient_of, fits=fits)(q, masked, 3e4)[1].first
    assert (first.kind, first.phase) == ("overflow", "backward")
    assert "efficient_attention" in first.op


def test_drift_pairs_attention_whose_kernel_goes_by_the_dtype():
    def attention(q):
        if q.dtype == torch.float32:
            kernel, more = aten._scaled_dot_product_efficient_attention, (None, True)
        else:
            kernel, more = aten._scaled_dot_product_flash_attention_for_cpu, ()
        return kernel(q, q, q, *more)[0]

    report = drift(attention, BF16)(Q)[1]
    assert "attention" in report.worst.op
    assert report.worst.after == pytest.approx(report.error)


def test_the_mask_of_a_fused_dropout_hides_nothing():
    def step(x):
        y = (torch.native_dropout(x * 300, 1e-9, True)[0]).tanh()
        return torch.autograd.grad(y.sum(), x)

    report = watch(step)(torch.tensor([300.0, 1e-3], dtype=torch.float16, requires_grad=True))[1]
    assert [event.harmful for event in report.events] == [False]


def test_the_statistics_of_a_synchronized_batch_norm_are_seen():
    norm = torch.nn.BatchNorm1d(2).half()

    def update(x):
        moments = torch.zeros(1, 2), torch.full((1, 2), 1e-3)
        torch.batch_norm_gather_stats(x, *moments, *list(norm.buffers())[:2], 0.1, 1e-5, 2)

    assert watch(update)(torch.ones(2, 2).half())[1].first.op == "batch_norm_gather_stats"
