"""A short run of the fuzzer, and what long ones have found."""

from collections import Counter

import numpy as np
import pytest

from lowbit.checkpoints import Checkpoint, CheckpointError
from tests import versions
from tests.checkpoints.files import E4M3, assert_same, convert, normal, save, save_model
from tests.checkpoints.fuzz import run_case


def test_a_damaged_checkpoint_is_read_or_refused(sample, tmp_path):
    versions.require("safetensors", (0, 8))  # The oracle, which knew fewer dtypes before.
    outcomes = Counter()
    for seed in sample(range(3000), 500):
        (tmp_path / str(seed)).mkdir()
        outcomes[run_case(seed, tmp_path / str(seed))] += 1
    assert min(outcomes[stage] for stage in ("refused", "read", "converted")) > 20


def test_one_shard_does_not_become_a_folder_that_lacks_the_others(model, tmp_path):
    shard = model / "model-00002-of-00002.safetensors"
    with pytest.raises(CheckpointError, match="one shard of several"):
        convert(shard, tmp_path / "out", "fp16")
    convert(shard, tmp_path / "out.safetensors", "fp16")
    assert Checkpoint(tmp_path / "out.safetensors").keys() == Checkpoint(shard).keys()


@pytest.mark.parametrize("shape", [(1,), (8,)])
def test_a_learnt_q_scale_survives_there_and_back(shape, tmp_path):
    tensors = {"attn.to_q.weight": normal(8, 8), "attn.q_scale": normal(*shape)}
    convert(save_model(tmp_path / "source", tensors), tmp_path / "out", "fp8")
    assert_same(Checkpoint(tmp_path / "out")["attn.q_scale"], tensors["attn.q_scale"])


def test_a_key_cache_scale_is_dropped_with_a_warning(tmp_path):
    one = np.ones(1, np.float32)
    tensors = {
        "attn.k.weight": np.ones((2, 2), E4M3),
        "attn.k.weight_scale": one,
        "attn.k_scale": one,
    }
    declared = {"config_groups": {"group_0": {}}, "kv_cache_scheme": {"num_bits": 8}}
    source = save_model(tmp_path / "source", tensors, {"quantization_config": declared})
    assert "drops 1 tensor: attn.k_scale" in convert(source, tmp_path / "out", "bf16").notes[0]


def test_packed_bytes_with_no_scale_are_not_passed_off_as_quantized(tmp_path):
    tensors = {"a.weight": normal(2, 2), "b.weight": np.ones((2, 2), np.uint8)}
    with pytest.raises(CheckpointError, match=r"b\.weight looks like a packed weight"):
        convert(save(tmp_path / "a.safetensors", tensors), tmp_path / "out", "fp8")


def test_shards_that_hold_no_weight(tmp_path):
    source = save_model(tmp_path / "source", {"scaled_fp8": np.ones(0, E4M3)}, shards=2)
    with pytest.raises(CheckpointError, match="no weights in its shards"):
        convert(source, tmp_path / "out", "bf16")
