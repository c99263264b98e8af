"""Whatever `convert` writes, lowbit reads back."""

import json
import random
from collections import Counter

import numpy as np
import pytest

from lowbit.checkpoints import Checkpoint, CheckpointError, _files
from lowbit.checkpoints._convert import TARGETS
from tests.checkpoints.files import BF16, assert_same, convert, load, normal, raw, save, save_model

MODULES = [
    *("", "fc.", "a.q_proj.", "a.k_proj.", "a.qkv_proj.", "a.", "e.experts.0.w1.", "e.experts."),
    *("e.experts.1.w3.", "lm_head.", "norm.", "modèle 名.", 'x,"y":[{\\.', "a\nb.", "fc.weight."),
]
AWKWARD = [
    *("bias", "scale", "input_scale", "q_scale", "w", "w_scale", "w_packed", "w_blocks", "alpha"),
    *("w_scales", "down_proj", "down_proj_weight_scale", "codes", "weight_shape", "scale_weight"),
    *("w_scale_inv", "w_global_scale", "weight_scale", "scaled_fp8", "_data", "_scale"),
]
SIZES = [1, 2, 3, 16, 32, 32, 48, 64, 64, 128, 130, 256]
# The most that a value may be off, as a share of the largest one that has a say in its scale.
STEPS = {"bf16": 2**-7, "fp16": 2**-10, "fp32": 0, "mxfp6": 0.13, "mxfp4": 0.5, "nvfp4": 0.36}


def random_model(rng):
    tensors, dtype = {}, rng.choice([BF16, np.float16, np.float32])
    for _ in range(rng.randint(1, 7)):
        name = rng.choice(MODULES) + ("weight" if rng.random() < 0.75 else rng.choice(AWKWARD))
        shape = rng.choice([[], [], [], [], [2], [0]]) + rng.choices(
            SIZES, k=rng.choice([1, 2, 2, 2])
        )
        own = dtype if rng.random() < 0.9 else rng.choice([BF16, np.float32, np.float64])
        tensors[name] = normal(*shape, dtype=own, seed=rng.randrange(100))
    return tensors


def round_trip(rng, folder):
    tensors = random_model(rng)
    config = rng.choice([{}, {"model_type": "gpt_oss"}, {"model_type": "llama4", "tp_size": 2}])
    source = save_model(folder / "in", tensors, config, rng.randint(1, min(len(tensors), 3)))
    to, dest = rng.choice(TARGETS), folder / rng.choice(["out", "out", "out.safetensors"])
    options = {
        "rounding": rng.choice(["nearest", "nearest", "stochastic"]),
        "include": rng.choice([(), "*"]),
        "engine": rng.choice([None, None, None, "vllm"]),
    }
    try:
        before = dict(Checkpoint(source))
        result = convert(source, dest, to, **options)
    except CheckpointError:
        assert list(folder.iterdir()) == [source]
        return "refused"
    after = Checkpoint(dest)
    assert load(dest)  # safetensors takes it too.
    assert after.keys() == before.keys()
    for change in result.tensors:
        old, new = before[change.name], after[change.name]
        if change.reason:
            assert_same(new, old)
        else:
            assert new.shape == old.shape
            most = STEPS.get(to, 0.13) * abs(old.astype(float)).max(initial=0) + 1e-5
            assert (abs(new.astype(float) - old.astype(float)) <= most).all()
    return "read back"


def test_over_names_shapes_shards_and_schemes(sample, tmp_path):
    outcomes = Counter()
    for seed in sample(range(3000), 400):
        (tmp_path / str(seed)).mkdir()
        try:
            outcomes[round_trip(random.Random(seed), tmp_path / str(seed))] += 1
        except (AssertionError, CheckpointError) as error:
            raise AssertionError(f"seed {seed}") from error
    assert outcomes["read back"] > outcomes["refused"] > 0


def test_a_learnt_parameter_is_not_lost_as_a_scale(tmp_path):
    tensors = {"fc.weight": normal(2, 2), "fc.input_scale": normal(2)}
    with pytest.raises(CheckpointError, match=r"fc\.input_scale would be taken for a part"):
        convert(save(tmp_path / "a.safetensors", tensors), tmp_path / "out", "fp8")


@pytest.mark.whole
def test_ninety_thousand_tensors(tmp_path):
    header = {
        f"experts.{n}.w2.weight": {
            **{"dtype": "F32", "shape": [1, 16], "data_offsets": [64 * n, 64 * n + 64]}
        }
        for n in range(90_000)
    }
    (tmp_path / "a.safetensors").write_bytes(raw(header, np.full(90_000 * 16, 3, "f").tobytes()))
    convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", "nvfp4")
    result = Checkpoint(tmp_path / "b.safetensors")
    assert len(result) == 90_000
    np.testing.assert_allclose(result["experts.89999.w2.weight"], 3, 1e-6)


@pytest.mark.parametrize("limit", ["MOST_JSON_VALUES", "MOST_JSON_BYTES"])
def test_a_header_past_a_limit_is_refused_before_it_is_written(limit, tmp_path, monkeypatch):
    source = save(tmp_path / "a.safetensors", {f"w{n}": normal(1, 16) for n in range(50)})
    monkeypatch.setattr(_files, limit, 1000 if limit == "MOST_JSON_VALUES" else 5000)
    with pytest.raises(
        CheckpointError, match=r"could not be read back.*limit (of 1,000|is 5.0 kB)"
    ):
        convert(source, tmp_path / "new/b.safetensors", "nvfp4")
    assert list(tmp_path.iterdir()) == [source]


def test_commas_in_strings_are_not_values(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "MOST_JSON_VALUES", 100)
    metadata = {"path": "C:\\", "tags": json.dumps({f'"{n}\\': [n] for n in range(100)})}
    assert list(Checkpoint(save(tmp_path / "a.safetensors", {"w": normal(2)}, metadata))) == ["w"]
    (tmp_path / "b.safetensors").write_bytes(raw({"\\": [0] * 100}))
    with pytest.raises(CheckpointError, match="limit of 100"):
        Checkpoint(tmp_path / "b.safetensors")
