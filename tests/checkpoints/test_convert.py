"""What `convert` writes, and its arguments."""

import hashlib
import json
import tracemalloc
import warnings

import numpy as np
import pytest
import safetensors

import lowbit
from lowbit import checkpoints
from lowbit.checkpoints import Checkpoint, CheckpointWarning
from tests.checkpoints.files import (
    BF16,
    DTYPES,
    E4M3,
    FIRST,
    SCHEMES,
    TENTH,
    assert_same,
    contents,
    convert,
    converted,
    load,
    normal,
    save,
    save_model,
    small_model,
)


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


def test_warnings_come_before_anything_is_written(tmp_path):
    source = save_model(tmp_path / "source", small_model(), {"model_type": "unheard_of"})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(CheckpointWarning, match="not known to load a quantized unheard_of"):
            checkpoints.convert(source, tmp_path / "new/out", "fp8", progress=pytest.fail)
    assert list(tmp_path.iterdir()) == [source]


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
