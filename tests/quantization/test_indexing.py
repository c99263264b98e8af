"""Indexing, joining and `out=`, against the same done to the values."""

import numpy as np
import pytest
import torch

import lowbit
from lowbit import QTensor, Scheme, quantize
from tests.quantization.reference import ILL_SUITED, SCHEMES, parts_of, weights
from tests.rounding.reference import assert_same

pytestmark = ILL_SUITED

X = weights((3, 20, 70)) * np.float32([1, 30, 0.1])[:, None, None]
TILES = Scheme("e2m1", (16, 16), "e4m3", global_scale=True)
INDICES = [
    *[0, -1, np.int64(1), np.s_[1:], np.s_[::-1], np.s_[2:1], [2, -3, 2], [], ..., ()],
    *[
        np.array([[0, 1], [2, 2]]),
        np.array(1),
        np.uint8([2, 0, 1]),
        np.array([True, False, True]),
        [True, True, False],
    ],
    *[np.s_[1, 17], np.s_[:, -1], np.s_[:, 16:], np.s_[:, :5], np.s_[:, 3:18], np.s_[:, 18:2:-3]],
    *[np.s_[1, [19, 0]], np.s_[[1, 0], 4], np.s_[..., ::2, :], np.s_[:, 16:3], np.s_[..., :8]],
]


def whole_and_stacked(x, scheme):
    return quantize(x, scheme), QTensor.stack([quantize(each, scheme) for each in x])


def assert_holds(q, values, framework=None):
    again = QTensor.from_state_dict(q.state_dict()).dequantize()
    assert q.shape == values.shape
    assert_same(again if framework is None else framework.numpy(again), values)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_indexing_is_that_of_the_values(scheme):
    for q in whole_and_stacked(X, scheme):
        for index in INDICES:
            assert_holds(q[index], q.dequantize()[index])
        assert len(q) == 3
        assert_same(np.stack([each.dequantize() for each in q]), q.dequantize())


@pytest.mark.parametrize("scheme", [TILES, Scheme("fp16", (2, None), "fp16")], ids=str)
def test_indexing_in_each_framework(eager_framework, scheme, sample):
    q, values = quantize(eager_framework.array(X), scheme), lowbit.fake_quantize(X, scheme)
    for index in sample(INDICES, 4) if eager_framework.name == "jax" else INDICES:
        assert_holds(q[index], values[index], eager_framework)
    assert_holds(
        QTensor.concatenate([q[2], q[0, :3]]), np.r_[values[2], values[0, :3]], eager_framework
    )
    assert q.device == q.codes.device
    for index in (3, -4, [0, 3], eager_framework.array(np.int32([-4]))):
        with pytest.raises(IndexError, match="out of range"):
            q[index]


def test_traced_indices():
    import jax

    def rows(q, expert, picked):
        taken = q[expert][picked]
        return QTensor.concatenate([taken, taken[1:]]).dequantize()

    expected = lowbit.fake_quantize(X, TILES)[1, [19, 2, 2]]
    got = jax.jit(rows)(quantize(jax.numpy.array(X), TILES), 1, np.int32([19, 2]))
    assert_same(np.asarray(got), expected)
    compiled = torch.compile(rows, fullgraph=True, backend="aot_eager")
    assert_same(
        compiled(quantize(torch.tensor(X), TILES), 1, torch.tensor([19, 2])).numpy(), expected
    )


def test_whole_blocks_keep_their_scheme_and_memory():
    q = quantize(weights((300, 200)), "fp8_block")
    for index in (np.s_[128:], np.s_[:130], np.s_[256:, 128:]):
        assert q[index].scheme.name == "fp8_block"
        assert all(map(np.shares_memory, parts_of(q[index]), parts_of(q)))
    assert q[100:200].scheme == Scheme("e4m3", 128)
    assert QTensor.concatenate([q[:128], q[128:]]).scheme.name == "fp8_block"
    assert q[:0]


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_columns_are_right_or_refused(scheme):
    q, taken = quantize(X[0], scheme), 0
    for start, stop in [(0, 64), (32, None), (64, 69), (7, 21), (56, 70), (48, 8), (40, 60)]:
        try:
            part = q[:, start:stop]
        except IndexError as error:
            assert "last axis" in str(error)  # noqa: PT017
        else:
            assert_holds(part, q.dequantize()[:, start:stop])
            taken += 1
    assert taken


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_concatenation_is_that_of_the_values(scheme):
    for q in whole_and_stacked(X, scheme):
        for axis, pieces in [
            (0, [q[1:], q[:0], q]),
            (-2, [q[:, :16], q]),
            (1, [q[:, :5], q[:, 7:]]),
        ]:
            expected = np.concatenate([each.dequantize() for each in pieces], axis)
            assert_holds(QTensor.concatenate(pieces, axis), expected)


def test_columns_and_different_single_scales_join():
    for name in ("mxfp6", "nvfp4", "fp8"):
        q = quantize(X[0], name)
        assert_holds(QTensor.concatenate([q[:, :32], q[:, 32:]], -1), q.dequantize())
    pieces = [quantize(x, "fp8") for x in X]
    joined = QTensor.concatenate(pieces)
    assert joined.scheme.name == "fp8_row"
    assert_holds(joined, np.concatenate([each.dequantize() for each in pieces]))


Q, OTHER = quantize(X[0], "nvfp4"), quantize(X[1], "nvfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Q[0, 0], "last axis"),
        (lambda: Q[:, ::2], "last axis"),
        (lambda: Q[0, :, :], "too many indices"),
        (lambda: Q[None], "got NoneType"),
        (lambda: Q[True], "got bool"),
        (lambda: Q[1.0], "got float"),
        (lambda: Q[np.ones(19, bool)], "20 bools"),
        (lambda: quantize(X, "fp8")[[0], [1]], "one index array"),
        (lambda: len(quantize(np.float32(1), "fp8")), "no len"),
        (lambda: QTensor.concatenate([]), "one or more"),
        (lambda: QTensor.concatenate([Q, X[0]]), "must hold QTensors"),
        (lambda: QTensor.concatenate([Q, OTHER]), "same single or global scale"),
        (lambda: QTensor.concatenate([Q, Q[:, :16]]), "only along axis 0"),
        (lambda: QTensor.concatenate([Q, Q], 1), "whole blocks"),
        (lambda: QTensor.concatenate([Q, Q], 2), "axis must be"),
        (lambda: QTensor.concatenate([Q, quantize(X[0], "mxfp4")]), "one scheme"),
        (lambda: QTensor.stack([Q, quantize(np.float16(X[0]), "nvfp4")]), "one dtype"),
        (lambda: QTensor.stack([Q, Q[1:]]), "one shape"),
        (lambda: Q.dequantize(out=X[0, :3]), "out must have the input's shape"),
        (lambda: Q.dequantize("float16", out=X[0]), "out must have the result's dtype"),
        (lambda: Q.dequantize(out=np.zeros(Q.shape, np.int32)), "out must be bfloat16"),
        (lambda: Q.dequantize(out=torch.zeros(Q.shape)), "out must be a numpy array"),
        (lambda: Q.dequantize(out=np.broadcast_to(X[0], Q.shape)), "read-only"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((IndexError, TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_out(isa, array):
    q = quantize(array(X[0]), "mxfp4")
    for out in (array(X[1]), array(np.float16(X[1])), array(X[1].T.copy()).T):
        assert q.dequantize(out=out) is out
        assert out.tolist() == q.dequantize(out.dtype).tolist()


def test_out_may_hold_the_scales(isa):
    q = quantize(weights((300, 64)), "fp8_row")
    out = np.zeros(q.shape, np.float32)
    scales = out.reshape(-1, 1)[:300]
    scales[...] = q.scales
    assert_same(QTensor(q.codes, scales, "fp8_row").dequantize(out=out), q.dequantize())


def test_out_in_torchs_modes():
    q = quantize(torch.tensor(X[0]), "nvfp4")
    compiled = torch.compile(lambda out: q.dequantize(out=out), fullgraph=True, backend="aot_eager")
    out = torch.zeros(q.shape)
    compiled(out)
    assert torch.equal(out, q.dequantize())
    with torch.inference_mode():
        assert torch.equal(q.dequantize(out=torch.zeros(q.shape)), out)
    with pytest.raises(ValueError, match="out does not support gradients"):
        q.dequantize(out=out.requires_grad_())
