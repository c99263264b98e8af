"""Which tensors `convert` quantizes, and which it leaves alone."""

import numpy as np
import pytest

from lowbit.checkpoints import CheckpointError
from tests.checkpoints.files import (
    E4M3,
    FIRST,
    TENTH,
    convert,
    converted,
    load,
    normal,
    save,
    small_model,
)


def test_what_is_left_alone_by_default(tmp_path):
    expected = {
        "transformer.wte.weight": "embedding",
        "shared.weight": "embedding",
        "bert.embeddings.word_embeddings.weight": "embedding",
        "attn.relative_attention_bias.weight": "embedding",
        "tok_emb.weight": "embedding",
        "attn.q_norm.weight": "norm",
        "lm_head.weight": "output head",
        "output.weight": "output head",
        "mlp.gate.weight": "router",
        "mixer.A_log": "not a layer's weight",
        "table.weight": "tied",
        "mlp.gate_proj.weight": None,
        "attention.output.dense.weight": None,
        "mlp.shared_expert.up_proj.weight": None,
        "member.weight": None,
    }
    tensors = dict.fromkeys(expected, normal(2, 32))
    source = save(tmp_path / "a.safetensors", tensors, {"out.weight": "table.weight"})
    result = convert(source, tmp_path / "out", "fp8")
    assert {tensor.name: tensor.reason for tensor in result.tensors} == expected
    for name, x in load(tmp_path / "out").items():
        assert name.endswith("_scale") or x.dtype == (np.float32 if expected[name] else E4M3)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"skip": "layers.1"}, [TENTH]),
        ({"skip": ["*.layers.10.*"]}, [FIRST]),
        ({"skip": FIRST}, [TENTH]),
        ({"skip": r"re:\.1\..*up_proj$"}, [TENTH]),
        ({"include": "lm_head"}, [FIRST, TENTH, "lm_head.weight"]),
        ({"include": "*", "skip": ("layers", "lm_head")}, ["model.embed_tokens.weight"]),
    ],
)
def test_patterns(options, expected, run):
    assert converted(run(small_model(), "fp8", **options)[0]) == expected


def test_a_pattern_that_matches_nothing_is_a_mistake_unless_it_is_a_tied_head(run):
    with pytest.raises(CheckpointError, match="'lyers' matches no tensor"):
        run(small_model(), "fp8", skip="lyers")
    assert converted(run({"fc.weight": normal(2, 2)}, "fp8", skip="lm_head")[0]) == ["fc.weight"]


def test_rows_that_are_not_whole_blocks_are_left_alone_and_named(run):
    result, stored = run({"a.weight": normal(2, 48), "b.weight": normal(2, 64)}, "mxfp4")
    assert stored.keys() == {"a.weight", "b.weight_packed", "b.weight_scale"}
    assert "1 tensor won't be quantized: a.weight" in result.notes[0]
    with pytest.raises(CheckpointError, match="nothing to quantize"):
        run({"a.weight": normal(2, 48), "b.weight": normal(0, 64)}, "mxfp4")


@pytest.mark.filterwarnings("error")
def test_blocks_of_one_element_are_named_once(run):
    result = run({"conv.weight": normal(8, 8, 1, 1)}, "fp8_row", include="conv")[0]
    assert "hold one element or a few in 1 tensor: conv.weight" in result.notes[0]


def test_a_scale_never_takes_the_place_of_a_tensor(run):
    with pytest.raises(CheckpointError, match="already has w_scale"):
        run({"w": normal(2, 2), "w_scale": normal(2)}, "fp8")


def test_the_result_can_always_be_read_back(run):
    with pytest.raises(CheckpointError, match=r"fc\.scale .*--skip"):
        run({"fc.weight": normal(2, 2), "fc.scale": normal(2)}, "fp8")
