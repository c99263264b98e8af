import hashlib
import json
import tracemalloc
import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors

import lowbit
from lowbit import checkpoints
from lowbit.checkpoints import Checkpoint, CheckpointError, CheckpointWarning, DoesNotFitError
from tests.checkpoints.files import (
    BF16,
    E4M3,
    SCHEMES,
    assert_same,
    contents,
    convert,
    load,
    normal,
    save,
    save_model,
    small_model,
)

FIRST, TENTH = "model.layers.1.mlp.up_proj.weight", "model.layers.10.mlp.up_proj.weight"
DTYPES = {"bf16": BF16, "fp16": np.float16, "fp32": np.float32}


@pytest.fixture
def run(tmp_path):
    """Converts a file of these tensors, and gives the result and the stored tensors."""

    def run(tensors, to, **options):
        source, dest = save(tmp_path / "a.safetensors", tensors), tmp_path / "b.safetensors"
        return convert(source, dest, to, force=True, **options), load(dest)

    return run


def converted(result):
    return [tensor.name for tensor in result.tensors if tensor.reason is None]


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32, np.float64])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_bytes_are_those_of_quantize(scheme, dtype, run, tmp_path):
    x = normal(300, 160, dtype=dtype)
    rounding = "toward_zero" if dtype is np.float16 else "nearest"
    _, stored = run({"w": x}, scheme, rounding=rounding)
    q = lowbit.quantize(x, scheme, rounding=rounding)
    assert stored["w" if "fp8" in scheme else "w_packed"].tobytes() == q.codes.tobytes()
    assert stored["w_scale"].tobytes() == q.stored_scales.tobytes()
    if scheme == "nvfp4":
        assert stored["w_global_scale"].tolist() == [1 / q.global_scale]
    read = Checkpoint(tmp_path / "b.safetensors")["w"]
    np.testing.assert_allclose(read, q.dequantize("float32"), 3e-7 if scheme == "nvfp4" else 0)


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("value", [0, 1e-37, 1e30])
def test_extreme_weights_come_back(scheme, value, run, tmp_path):
    run({"w": np.full((2, 32), value, np.float32)}, scheme)
    read = Checkpoint(tmp_path / "b.safetensors")["w"]
    np.testing.assert_allclose(read, np.float32(value), rtol=0.25)


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("rule", ["ceil", "mse"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scale_rule_gives_the_bytes_of_quantize(scheme, rule, run):
    x = normal(300, 160, dtype=BF16)
    _, stored = run({"w": x}, scheme, scale_rule=rule)
    q = lowbit.quantize(x, scheme, scale_rule=rule)
    assert stored["w" if "fp8" in scheme else "w_packed"].tobytes() == q.codes.tobytes()
    assert stored["w_scale"].tobytes() == q.stored_scales.tobytes()
    if scheme == "nvfp4":
        assert stored["w_global_scale"].tolist() == [1 / q.global_scale]


def test_a_product_beyond_float32_is_not_clamped_in_silence(run):
    with pytest.raises(CheckpointError, match="overflow"):
        run({"w": np.full((2, 2), 448, E4M3), "w_scale": np.full((2, 1), 1e37, np.float32)}, "fp32")


def test_the_scale_rule_reaches_the_scales(run):
    x = {"w": np.full((1, 32), 500, np.float32)}
    assert run(x, "mxfp8")[1]["w_scale"].tolist() == [[127]]
    assert run(x, "mxfp8", scale_rule="ceil")[1]["w_scale"].tolist() == [[128]]


@pytest.mark.usefixtures("slabs")
@pytest.mark.parametrize("source", [*DTYPES.values(), np.float64, E4M3])
@pytest.mark.parametrize("to", DTYPES)
def test_a_dtype_is_for_every_float_tensor(to, source, run):
    floats = {
        "embed.weight": normal(33, 65, dtype=source),
        "scalar": np.array(1.5, source),
        "empty": np.empty((0, 3), source),
    }
    others = {
        "ids": np.array([[2**62, -1]]),
        "mask": np.array([True, False, True]),
        "bytes": np.arange(5, dtype=np.uint8),
        "rotations": np.array([1e9 + 2j], np.complex64),
        "no ids": np.empty(0, np.int32),
    }
    _, stored = run({**floats, **others}, to)
    assert stored.keys() == {*floats, *others}
    for name, x in floats.items():
        assert_same(stored[name], x.astype(np.float64).astype(DTYPES[to]))
    for name, x in others.items():
        assert_same(stored[name], x)


def test_a_folder_keeps_its_shards_config_and_other_files(model, tmp_path):
    for name in ("pytorch_model.bin", "onnx/model.onnx", "1_Pooling/config.json", ".git/HEAD"):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    before, dest = contents(model), tmp_path / "new folder/modèle"
    result = checkpoints.convert(model, dest, "mxfp4")
    assert contents(model) == before
    assert result.carried == ("1_Pooling/config.json", "tokenizer.json")
    assert result.left_behind == ("onnx/model.onnx", "pytorch_model.bin")
    assert contents(dest).keys() == before.keys() - {*result.left_behind, ".git/HEAD"}
    assert all((dest / name).read_bytes() == before[name] for name in result.carried)
    assert result.notes == ()

    index = json.loads((dest / "model.safetensors.index.json").read_text())
    shards = {name: file.name for file in dest.glob("*.safetensors") for name in load(file)}
    assert index["weight_map"] == shards
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in load(dest).values())
    assert result.dest_bytes == index["metadata"]["total_size"]
    assert converted(result) == [FIRST, TENTH]
    for name in small_model().keys() - {FIRST, TENTH}:
        assert_same(load(dest)[name], small_model()[name])

    checkpoints.convert(dest, tmp_path / "back", "fp16")
    config = json.loads((tmp_path / "back/config.json").read_text())
    assert config == {"model_type": "llama", "torch_dtype": "float16"}


def test_shards_merge_into_one_file_and_metadata_stays(model, tmp_path):
    convert(model, tmp_path / "one.safetensors", "bf16")
    assert load(tmp_path / "one.safetensors").keys() == small_model().keys()
    source = save(tmp_path / "a.safetensors", {"w": normal(2, 2)}, {"licence": "é"})
    convert(source, tmp_path / "out", "fp16")
    with safetensors.safe_open(tmp_path / "out/a.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt", "licence": "é"}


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


def test_warnings_come_before_anything_is_written(tmp_path):
    source = save_model(tmp_path / "source", small_model(), {"model_type": "unheard_of"})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(CheckpointWarning, match="not known to load a quantized unheard_of"):
            checkpoints.convert(source, tmp_path / "new/out", "fp8", progress=pytest.fail)
    assert list(tmp_path.iterdir()) == [source]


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


@pytest.mark.parametrize(("to", "value"), [("bf16", 1 + 2**-9), ("mxfp8", 1 + 2**-5)])
def test_stochastic_rounding_is_unbiased_and_never_repeats(to, value, run, tmp_path):
    def rounded_up(seed):
        x = np.full((2, 2**20), value, np.float32)  # Two slabs, each a quarter of the way up.
        run({"a": x, "b": x[:1]}, to, rounding="stochastic", seed=seed)
        return np.concatenate(list(Checkpoint(tmp_path / "b.safetensors").values())) > 1

    rows = np.concatenate([rounded_up(0), rounded_up(1)])
    np.testing.assert_allclose(rows.mean(1), 0.25, atol=0.002)
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(6), atol=0.005)


def test_a_seed_gives_the_same_bytes_on_every_instruction_set_and_in_every_version(isa, run):
    x = (np.arange(64 * 64, dtype=np.float32).reshape(64, 64) - 1000) / 7
    parts = [
        part.tobytes()
        for to in ("bf16", "nvfp4")
        for _, part in sorted(run({"w": x}, to, rounding="stochastic", seed=7)[1].items())
    ]
    assert hashlib.sha256(b"".join(parts)).hexdigest()[:16] == "1cf49d9554698f37"


@pytest.mark.parametrize("to", ["fp8", "nvfp4", "fp32"])
def test_memory_does_not_grow_with_a_tensor(to, tmp_path):
    def peak(rows):
        codes, scales = np.full((rows, 512), 0x35, np.uint8), np.full((rows, 32), 127, np.uint8)
        source = save(tmp_path / "a.safetensors", {"w_packed": codes, "w_scale": scales})
        tracemalloc.start()
        try:
            convert(source, tmp_path / "b.safetensors", to, force=True)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(2**14) < peak(2**12) + 2**21  # As float32, the two differ by 50 MB.


def test_progress_reaches_the_total(model, tmp_path):
    calls = []
    convert(model, tmp_path / "out", "fp8", progress=lambda *pair: calls.append(pair))
    total = sum(x.size for x in small_model().values())
    assert (calls[0], calls[-1], calls) == ((0, total), (total, total), sorted(calls))


def test_a_dry_run_plans_the_same_and_writes_nothing(model, tmp_path):
    planned = convert(model, tmp_path / "out", "nvfp4", dry_run=True)
    assert list(tmp_path.iterdir()) == [model]
    done = convert(model, tmp_path / "out", "nvfp4")
    assert planned.tensors == done.tensors
    assert repr(planned).replace("Would write", "Wrote") == repr(done)


@pytest.mark.parametrize("to", ["BF16", "bfloat16", BF16, np.dtype(BF16), lowbit.BF16])
def test_a_dtype_has_many_spellings(to, run):
    assert run({"w": normal(2)}, to)[1]["w"].dtype == BF16


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"to": "e4m3"}, ValueError, "to must be one of fp8, .*, got 'e4m3'"),
        ({"to": lowbit.Scheme("e5m2")}, ValueError, "to must be one of"),
        ({"rounding": "random"}, ValueError, "rounding must be one of"),
        ({"seed": -1}, ValueError, "seed must be from 0"),
        ({"seed": "1"}, TypeError, "seed must be an int"),
        ({"scale_rule": "floor"}, ValueError, "is for E8M0 scales"),
        ({"to": "bf16", "scale_rule": "mse"}, ValueError, "has no scales"),
        ({"scale_rule": "up"}, ValueError, "'floor', 'ceil', 'mse'"),
        ({"to": "bf16", "include": "lm_haed"}, ValueError, "matches no tensor"),
        ({"engine": "tgi"}, ValueError, "engine must be one of transformers, vllm"),
        ({"errors": "yes"}, TypeError, "errors must be True or False"),
        ({"skip": [3]}, TypeError, "skip must be a string"),
        ({"skip": ""}, ValueError, "empty pattern"),
        ({"skip": "re:("}, ValueError, "bad expression"),
        ({"progress": True}, TypeError, "progress must be a function"),
        ({"force": "no"}, TypeError, "force must be True or False"),
        ({"dest": ""}, ValueError, "dest is empty"),
        ({"dest": None}, TypeError, "dest must be a path"),
        ({"source": {}}, TypeError, "source must be a path"),
        ({"revision": "main"}, ValueError, "for a Hugging Face name"),
    ],
)
def test_bad_arguments(options, error, message, model, tmp_path):
    with pytest.raises(error, match=message):
        convert(**{"source": model, "dest": tmp_path / "out", "to": "fp8", **options})
    assert list(tmp_path.iterdir()) == [model]
