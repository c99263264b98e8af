"""What a conversion keeps, what it drops, and what it says that it lost."""

import json

import numpy as np
import pytest
import safetensors

from lowbit.checkpoints import Checkpoint, _losses
from tests.checkpoints.files import (
    BF16,
    E4M3,
    SCHEMES,
    assert_same,
    convert,
    load,
    normal,
    save,
    save_model,
)

BIAS = np.linspace(6.817, 7.063, 256, dtype=np.float32)
FP8 = {"fc.weight": normal(4, 32, dtype=E4M3), "fc.weight_scale": np.ones(1, BF16)}
NORM = {"norm.weight": normal(32, dtype=BF16)}


@pytest.mark.parametrize("to", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("others", "include", "stays"),
    [
        ({**FP8, **NORM}, (), True),
        (NORM, (), True),
        ({**FP8, **NORM}, "router", False),
        (FP8, (), False),  # A scale of 16 bits doesn't count.
        ({"fc.weight": normal(4, 32)}, (), False),
    ],
)
def test_what_the_source_keeps_wide_stays_wide(to, others, include, stays, tmp_path):
    source = save_model(tmp_path / "source", {"router.bias": BIAS, **others}, shards=2)
    result = convert(source, tmp_path / "out", to, include=include)
    stored = load(tmp_path / "out")
    assert_same(
        stored.pop("router.bias"),
        BIAS if stays else BIAS.astype(BF16 if to == "bf16" else np.float16),
    )
    assert {x.itemsize for x in stored.values()} == {2}
    assert ("Left alone (kept wide in the source): router.bias" in repr(result)) == stays


@pytest.mark.parametrize(
    ("others", "dtype", "config", "stays"),
    [
        ({"fc.weight": normal(4, 32, dtype=BF16)}, np.float32, {}, True),
        (FP8, BF16, {"quantization_config": {"quant_method": "fp8"}}, True),
        (FP8, BF16, {}, False),
        ({"fc.weight": normal(4, 32)}, np.float32, {}, False),  # All its layers are that wide.
    ],
)
def test_a_layer_that_is_wider_than_the_rest_is_not_quantized(
    others, dtype, config, stays, tmp_path
):
    source = save_model(
        tmp_path / "in", {"wo.weight": normal(4, 32, dtype=dtype), **others, **NORM}, config
    )
    convert(source, tmp_path / "out", "mxfp4")
    convert(source, tmp_path / "all", "mxfp4", include="wo")
    assert ("wo.weight" in load(tmp_path / "out")) == stays
    assert "wo.weight" not in load(tmp_path / "all")


@pytest.mark.parametrize("to", ["bf16", "mxfp4"])
def test_metadata_is_kept_unless_it_is_stale(to, tmp_path):
    kept = {"licence": "mit", "ss_mixed_precision": "bf16", "quant_conv.weight": "norm.weight"}
    stale = {"quantization_config": '{"quant_method": "fp8"}', "quant_algo": "FP8", "fp8": "true"}
    source = save_model(tmp_path / "source", {**FP8, **NORM}, {"expert_dtype": "fp4"}, shards=2)
    for shard in source.glob("*.safetensors"):
        save(shard, load(shard), {**kept, **stale})
    (source / "hf_quant_config.json").write_text("{}")
    path = source / "model.safetensors.index.json"
    metadata = {"total_size": 1, "total_parameters": 160, "save_format": "fp8"}
    path.write_text(json.dumps({**json.loads(path.read_text()), "metadata": metadata, "by": "me"}))

    result, out = convert(source, tmp_path / "out", to), tmp_path / "out"
    for shard in out.glob("*.safetensors"):
        with safetensors.safe_open(shard, "np") as file:
            assert file.metadata() == {"format": "pt", **kept}
    index = json.loads((out / path.name).read_text())
    assert index["metadata"] == {"total_size": result.dest_bytes, "total_parameters": 160}
    assert index["by"] == "me"
    assert result.left_behind == ("hf_quant_config.json",)
    assert "expert_dtype" not in (out / "config.json").read_text()


def true_errors(source, dest):
    pairs = ((name, x.astype(float), dest[name].astype(float)) for name, x in source.items())
    return {name: np.linalg.norm(y - x) / (np.linalg.norm(x) or 1) for name, x, y in pairs}


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("to", [*SCHEMES, "bf16", "fp16"])
def test_the_errors_are_those_of_the_file(to, tmp_path):
    sizes = {"a.weight": 1, "zeros.weight": 0, "tiny.weight": 1e-25, "lm_head.weight": 1}
    sizes.update({} if to == "fp16" else {"huge.weight": 1e25})
    tensors = {name: normal(150, 64, seed=len(name)) * np.float32(x) for name, x in sizes.items()}
    source = save_model(tmp_path / "source", tensors, shards=2)
    planned = convert(
        source, tmp_path / "out", to, rounding="stochastic", errors=True, dry_run=True
    )
    assert not (tmp_path / "out").exists()
    result = convert(source, tmp_path / "out", to, rounding="stochastic", errors=True)
    expected = true_errors(tensors, Checkpoint(tmp_path / "out"))
    assert planned.errors == result.errors == pytest.approx(expected, rel=1e-4)
    assert list(result.errors.values()) == sorted(result.errors.values(), reverse=True)
    worst = max(expected, key=expected.get)
    assert f"Worst relative error: {expected[worst]:.3g}, in {worst}" in repr(result)


def test_errors_are_over_the_finite_values(tmp_path):
    source = save(tmp_path / "a.safetensors", {"w": np.float32([np.nan, -np.inf, 1 + 2**-9])})
    errors = convert(source, tmp_path / "out", "bf16", errors=True).errors
    assert errors == {"w": pytest.approx(2**-9 / (1 + 2**-9))}


@pytest.mark.parametrize("to", [*SCHEMES, "bf16"])
def test_a_sample_of_the_errors_says_that_it_is_one(to, tmp_path, monkeypatch):
    monkeypatch.setattr(_losses, "_SMALL_MODEL", 0)
    tensors = {"w": np.random.default_rng(0).standard_normal((500, 256), np.float32)}
    result = convert(
        save(tmp_path / "a.safetensors", tensors), tmp_path / "out", to, errors="sample"
    )
    assert result.errors == pytest.approx(true_errors(tensors, Checkpoint(tmp_path / "out")), 0.05)
    assert "from a sample" in repr(result)
