"""What lowbit itself stores: conversions, and the state_dicts of QTensors."""

from pathlib import Path

import numpy as np
import pytest

import lowbit
from lowbit.checkpoints import Checkpoint, CheckpointError, inspect
from tests.checkpoints.files import SCHEMES, assert_same, convert, load, normal, save

STORED = Path(__file__).with_name("stored")
# Every scheme holds these, and the last two rows are a ragged block with a scale of its own.
VALUES = np.resize(np.float32([6, -3, 0, 1.5, -6]), (130, 32))
VALUES[128:] *= 4


@pytest.mark.parametrize("name", ["folder", *(f"{scheme}.safetensors" for scheme in SCHEMES)])
def test_the_first_releases_conversions_are_read(name):
    """Never write these files again: users have others like them."""
    checkpoint = Checkpoint(STORED / name)
    assert list(checkpoint) == ["fc.weight"]
    np.testing.assert_allclose(checkpoint["fc.weight"], VALUES, rtol=3e-7)


def under(prefix, q):
    return {prefix + name: x for name, x in q.state_dict().items()}


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_qtensors_are_read_as_their_values(scheme, tmp_path):
    shapes = {"fc.weight": (130, 160), "ragged": (2, 130, 37), "row": (131,), "empty": (0, 32)}
    quantized = {name: lowbit.quantize(normal(*size), scheme) for name, size in shapes.items()}
    tensors = {"fc.bias": normal(130)}
    for name, q in quantized.items():
        tensors.update(under(f"{name}.", q))
    source = save(tmp_path / "a.safetensors", tensors)
    assert {tensor.storage for tensor in inspect(source).tensors} == {scheme, "float32"}
    convert(source, tmp_path / "out", "fp32")
    stored = load(tmp_path / "out")
    assert stored.keys() == {*shapes, "fc.bias"}
    for name, q in quantized.items():
        assert_same(stored[name], q.dequantize())


def test_a_lone_qtensor_is_called_weight(tmp_path):
    q = lowbit.quantize(np.array(3, np.float32), "fp8")
    checkpoint = Checkpoint(save(tmp_path / "a.safetensors", q.state_dict()))
    assert {name: x.tolist() for name, x in checkpoint.items()} == {"weight": pytest.approx(3)}


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("fp8", {"w.header": np.uint8([255])}, r"in w\.header, .*damaged"),
        ("fp8", {"w.global_scale": np.ones((), np.float32)}, "no layout"),
        ("fp8_row", {"w.stored_scales": np.ones((1, 2), np.float32)}, "no layout"),
        ("nvfp4", {"w.global_scale": np.array(-1, np.float32)}, "damaged"),
        ("mxfp4", {"w.codes": np.array(0, np.uint8)}, "no layout"),
        ("mxfp4", dict.fromkeys(["w.codes", "w.stored_scales"], np.uint8([])), "no layout"),
    ],
)
def test_a_qtensor_that_cannot_be_read_is_an_error(scheme, changes, message, tmp_path):
    tensors = {**under("w.", lowbit.quantize(normal(2, 3), scheme)), **changes}
    with pytest.raises(CheckpointError, match=message):
        Checkpoint(save(tmp_path / "a.safetensors", tensors))
