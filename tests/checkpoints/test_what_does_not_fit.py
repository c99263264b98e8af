"""What `convert` refuses or tells of: overflow, NaN, inf and values that become zero."""

import ml_dtypes
import numpy as np
import pytest

from lowbit.checkpoints import CheckpointError, DoesNotFitError
from tests.checkpoints.files import (
    BF16,
    DTYPES,
    E4M3,
    SCHEMES,
    assert_same,
    convert,
    normal,
)


def test_a_product_beyond_float32_is_not_clamped_in_silence(run):
    with pytest.raises(CheckpointError, match="overflow"):
        run({"w": np.full((2, 2), 448, E4M3), "w_scale": np.full((2, 1), 1e37, np.float32)}, "fp32")


@pytest.mark.usefixtures("slabs")
def test_overflow_is_refused_with_every_tensor_named(run, tmp_path):
    tensors = {name: normal(50, 50) for name in "abcd"}
    tensors["a"][-1, -1], tensors["b"][0, 0], tensors["d"][9, 9] = 65520, 65519, -1e6
    with pytest.raises(DoesNotFitError, match=r"overflow fp16 .*d \(1e\+06\), a \(65520\)") as info:
        run(tensors, "fp16")
    assert info.value.tensors == ("d", "a")
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]

    stored = run(tensors, "fp16", skip=["a", "d"])[1]
    assert (stored["a"].dtype, stored["b"][0, 0]) == (np.float32, 65504)
    result, stored = run(tensors, "fp16", saturate=True)
    assert (stored["a"][-1, -1], stored["d"][9, 9]) == (65504, -65504)
    assert "clamped" in result.notes[0]


@pytest.mark.parametrize(
    ("value", "to", "rounding"),
    [
        (1e6, "fp16", "toward_zero"),
        (65505, "fp16", "up"),
        (-65505, "fp16", "down"),
        (65519, "fp16", "stochastic"),
        (3.4e38, "bf16", "nearest"),
        (1e39, "fp32", "nearest"),
    ],
)
def test_no_mode_hides_an_overflow(value, to, rounding, run):
    with pytest.raises(DoesNotFitError):
        run({"w": np.full(100, value, np.float64)}, to, rounding=rounding)


def test_skipping_a_tensor_does_not_keep_a_loader_from_narrowing_it(model, tmp_path):
    (note,) = convert(model, tmp_path / "narrow", "fp16", skip="lm_head").notes
    assert note.endswith("will narrow the skipped tensors too: lm_head.weight")
    assert convert(model, tmp_path / "wide", "fp32", skip="lm_head").notes == ()


def test_a_cast_keeps_nan_and_inf_and_tells_of_them_and_of_lost_tensors(run):
    x = np.array([np.nan, -np.inf, 1], np.float32)
    result, stored = run({"mask": x, "tiny": np.float32([1e-9, 1e-9, 1, 0, 0])}, "fp16")
    np.testing.assert_array_equal(stored["mask"], x)
    assert result.notes == (
        "the source has NaN or inf in 1 tensor: mask",
        "most values are too small for fp16, and become zero, in 1 tensor: tiny",
    )


@pytest.mark.parametrize("source", DTYPES.values())
@pytest.mark.parametrize("to", DTYPES)
def test_inf_is_told_of_and_saturated_whatever_the_dtypes(to, source, run):
    x = np.array([np.nan, -np.inf, 1], source)
    for saturate, least in ((False, -np.inf), (True, float(ml_dtypes.finfo(DTYPES[to]).min))):
        result, stored = run({"w": x}, to, saturate=saturate)
        np.testing.assert_array_equal(stored["w"].astype(float), [np.nan, least, 1])
        assert result.notes == ("the source has NaN or inf in 1 tensor: w",)


@pytest.mark.parametrize(
    ("value", "rounding", "expected"),
    [(5e-8, "nearest", 2**-24), (5e-8, "toward_zero", 0), (1e-9, "up", 2**-24), (1e-9, "down", 0)],
)
def test_a_lost_tensor_is_judged_in_the_rounding_mode(value, rounding, expected, run):
    result, stored = run({"w": np.float32([value])}, "fp16", rounding=rounding)
    assert stored["w"].tolist() == [expected]
    assert ["become zero" in note for note in result.notes] == [True] * (expected == 0)


@pytest.mark.parametrize(("to", "dtype"), [("fp16", np.float32), ("mxfp8", BF16)])
def test_a_skipped_quantized_weight_keeps_its_values_with_a_warning(to, dtype, run):
    tensors = {"a.weight": np.full((1, 32), 3, E4M3), "a.weight_scale": np.float32([2**20])}
    result, stored = run({**tensors, "b.weight": normal(1, 32)}, to, skip="a.")
    assert_same(stored["a.weight"], np.full((1, 32), 3 * 2**20, dtype))
    assert result.notes[0].endswith(f"becomes {np.dtype(dtype)} in 1 tensor: a.weight")


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_nan_and_inf_are_not_quantized(scheme, run):
    tensors = {name: normal(64, 64) for name in "abc"}
    tensors["a"][0, 0], tensors["c"][-1, -1] = np.nan, np.inf
    with pytest.raises(DoesNotFitError, match="NaN or inf") as info:
        run(tensors, scheme)
    assert info.value.tensors == ("a", "c")
