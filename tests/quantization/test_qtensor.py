"""Making, saving and loading a QTensor, and bad input."""

import copy
import functools
import importlib
import io
import pickle
import pickletools
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import lowbit
from lowbit import QTensor, Scheme, quantize
from tests.frameworks import FRAMEWORKS
from tests.quantization.reference import SCHEMES, parts_of, weights
from tests.rounding.reference import assert_same

VALUES = [[0.5, -1.0, 6.0], [24.0, 0.0, -8.0]]
# What version 1 of the stored form holds for VALUES. Every later lowbit must load it.
SAVED = {
    "mxfp4": {
        "codes": np.uint8([[0xA1, 0x07], [0x07, 0x0C]]),
        "stored_scales": np.uint8([[127], [129]]),
        "header": "lowbit.QTensor/1 e2m1_bias1_finite/1x32/e8m0_bias127_fnu float16 1",
    },
    "nvfp4": {
        "codes": np.uint8([[0xA1, 0x07], [0x07, 0x0C]]),
        "stored_scales": np.uint8([[0x6E], [0x7E]]),
        "global_scale": np.array(24 / 2688, np.float32),
        "header": "lowbit.QTensor/1 e2m1_bias1_finite/1x16/e4m3_bias7_fn/global float16 1",
    },
    "fp8_row": {
        "codes": np.uint8([[0x61, 0xE9, 0x7E], [0x7E, 0x00, 0xF1]]),
        "stored_scales": np.float32([[6 / 448], [24 / 448]]),
        "header": "lowbit.QTensor/1 e4m3_bias7_fn/1xall/e8m23_bias127_ieee float16 0",
    },
}
STORED = Path(__file__).with_name("stored")
STORED_SCHEMES = [
    *map(lowbit.as_scheme, ["fp8", "fp8_row", "fp8_block", "mxfp8", "mxfp6", "mxfp4", "nvfp4"]),
    Scheme(lowbit.Format(5, 6), (None, 2), "e8m0"),  # Its codes are uint16.
]


def saved(scheme, **changes):
    state = {**SAVED[scheme], **changes}
    return {**state, "header": np.frombuffer(state["header"].encode(), np.uint8)}


@pytest.mark.parametrize("scheme", SAVED)
def test_the_stored_form_is_frozen(eager_framework, scheme):
    written = quantize(eager_framework.array(np.float16(VALUES)), scheme).state_dict()
    assert list(written) == list(SAVED[scheme])
    for name, array in saved(scheme).items():
        assert_same(eager_framework.numpy(written[name]), array)
    q = QTensor.from_state_dict({k: eager_framework.array(v) for k, v in saved(scheme).items()})
    values = eager_framework.numpy(q.dequantize())
    assert (q.scheme.name, values.dtype) == (scheme, np.float16)
    np.testing.assert_allclose(values, VALUES, rtol=0.04 if scheme == "fp8_row" else 0)


def test_pickles_name_only_public_paths():
    q = quantize(np.float16(VALUES), "mxfp4")
    names = [text for _, text, _ in pickletools.genops(pickle.dumps((q, q.scheme), 2))]
    assert {"lowbit QTensor", "lowbit Scheme", SAVED["mxfp4"]["header"]} < set(names)
    assert not [text for text in names if re.match(r"lowbit.*[. ]_", str(text))]


@pytest.mark.parametrize(
    ("file", "read"),
    [("numpy.pickle", pickle.load), ("torch.pt", functools.partial(torch.load, weights_only=True))],
)
def test_the_first_releases_pickles_load(file, read):
    """Never write these files again: users have others like them."""
    importlib.import_module("lowbit.torch_backend")
    with open(STORED / file, "rb") as stream:
        loaded = read(stream)
    assert [q.scheme for q in loaded] == STORED_SCHEMES
    for q in loaded:
        assert str(q.dtype).endswith("float16")
        assert q.dequantize().tolist() == [[1.5, -3, 6], [24, 0, -12]]


def test_the_first_releases_pickled_schemes_load():
    assert pickle.loads((STORED / "schemes.pickle").read_bytes()) == STORED_SCHEMES


def test_known_answers_of_stochastic_rounding(isa):
    x = np.float32([6, *[0.25] * 31])
    q = quantize(x, "mxfp4", rounding="stochastic", key=7)
    assert q.codes.tobytes().hex() == "17000100100011100010111111100111"


def test_pickle_and_copy(eager_framework, sample):
    x = eager_framework.array(weights((5, 37), "bfloat16"))
    for scheme in sample(SCHEMES, 4) if eager_framework.name == "jax" else SCHEMES:
        q = quantize(x, scheme)
        for again in (pickle.loads(pickle.dumps(q)), copy.deepcopy(q)):
            assert (again.scheme, again.shape) == (scheme, (5, 37))
            assert repr(again.dtype) == repr(x.dtype)
            assert_same(*(eager_framework.numpy(each.dequantize()) for each in (again, q)))
        assert pickle.loads(pickle.dumps(scheme)) == eval(repr(scheme), vars(lowbit)) == scheme


@pytest.mark.parametrize("scheme", ["fp8", "mxfp6", "nvfp4"])
def test_files_go_between_frameworks(scheme, tmp_path):
    import safetensors.flax
    import safetensors.torch

    x = weights((5, 37), "bfloat16")
    expected, q = lowbit.fake_quantize(x, scheme), quantize(FRAMEWORKS["torch"].array(x), scheme)
    safetensors.torch.save_file(q.state_dict(), tmp_path / "q.safetensors")
    in_jax = QTensor.from_state_dict(safetensors.flax.load_file(tmp_path / "q.safetensors"))
    assert_same(FRAMEWORKS["jax"].numpy(in_jax.dequantize()), expected)
    np.savez(tmp_path / "q.npz", **in_jax.state_dict())
    with np.load(tmp_path / "q.npz") as file:
        assert_same(QTensor.from_state_dict(file).dequantize(), expected)


def test_torch_loads_it_without_running_code(tmp_path):
    torch.save({"w": quantize(torch.tensor(VALUES), "mxfp4")}, tmp_path / "q.pt")
    code = (
        "import torch, lowbit.torch_backend\n"
        f"assert torch.load('q.pt', weights_only=True)['w'].dequantize().tolist() == {VALUES}"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    file = io.BytesIO((tmp_path / "q.pt").read_bytes())
    assert torch.load(file, map_location="meta")["w"].codes.is_meta


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_it_is_made_from_its_parts(scheme):
    q = quantize(weights((5, 37)), scheme)
    again = QTensor(*parts_of(q)[:2], scheme, (5, 37), global_scale=q.global_scale)
    assert_same(again.dequantize(), q.dequantize())


X, CODES, SCALES = weights((2, 3)), SAVED["mxfp4"]["codes"], SAVED["mxfp4"]["stored_scales"]
HEADER = SAVED["mxfp4"]["header"]


def load(**changes):
    return QTensor.from_state_dict(saved("mxfp4", **changes))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize([1.0], "fp8"), "x must be an array"),
        (lambda: quantize(np.arange(3), "fp8"), "x must be bfloat16"),
        (lambda: quantize(X, "mxfp5"), "unknown 'mxfp5'"),
        (lambda: quantize(X, lowbit.E4M3), "scheme must be a Scheme"),
        (lambda: quantize(X, "fp8", rounding="even"), "rounding must be one of"),
        (lambda: quantize(X, "fp8", rounding="stochastic", key=-1), "key must be from"),
        (lambda: quantize(X, "mxfp8", scale_rule="round"), "scale_rule must be"),
        (lambda: quantize(X, "nvfp4", scale_rule="floor"), "is for E8M0 scales"),
        (lambda: lowbit.fake_quantize(X, "fp8", axis=2), "axis must be from -2 to 1"),
        (lambda: lowbit.fake_quantize(X, "fp8", "stochastic"), "axis must be an int"),
        (lambda: quantize(np.float32(1), "mxfp8"), "must have a last axis"),
        (lambda: quantize(X, "fp8").dequantize("int8"), "dtype must be bfloat16"),
        (lambda: np.asarray(quantize(X, "fp8")), "call its dequantize"),
        (lambda: Scheme("e8m0"), "element must be a signed format"),
        (lambda: Scheme("e4m3", 0), "positive sizes"),
        (lambda: Scheme("e4m3", 2.5), "block must be an int"),
        (lambda: Scheme("e4m3", (2, 2, 2)), "last two axes only"),
        (lambda: Scheme("e4m3", 16, "e2m1"), "scale must be float32"),
        (lambda: Scheme("e4m3", 16, global_scale=True), "global_scale needs blocks"),
        (lambda: Scheme("e4m3", name=3), "name must be a string"),
        (lambda: QTensor(CODES, SCALES, "mxfp4", (2, 5)), "codes must have shape"),
        (lambda: QTensor(CODES, SCALES[:1], "mxfp4"), "scales must have shape"),
        (lambda: QTensor(CODES, np.float32(SCALES), "mxfp4"), "scales must be uint8"),
        (lambda: QTensor(CODES, torch.tensor(SCALES), "mxfp4"), "must be a numpy array"),
        (lambda: QTensor(CODES, SCALES, "nvfp4"), "needs a global_scale"),
        (lambda: QTensor.from_state_dict({"codes": CODES}), "state must hold"),
        (lambda: load(header=HEADER.replace("/1 ", "/2 ")), "needs a newer lowbit"),
        (lambda: load(header=HEADER.replace("1x32", "0x32")), "describes no scheme"),
        (lambda: load(header=HEADER[:-1] + "2"), "damaged"),
        (lambda: load(codes=CODES[:1]), "scales must have shape"),
        (lambda: load(codes=CODES[:, :0]), "must have shape"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_damaged_header_is_refused_or_harmless():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(2000):
        header = list(HEADER)
        header[rng.integers(len(header))] = rng.choice([*"0189 _/xem-", "", "99999"])
        try:
            assert load(header="".join(header)).dequantize().shape in [(2, 3), (2, 4)]
        except (TypeError, ValueError):
            refused += 1
    assert 1500 < refused < 2000
