"""Damaged files get one clear line, and untidy ones are read."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest
import safetensors

from lowbit.checkpoints import Checkpoint, CheckpointError, inspect
from tests.checkpoints.files import (
    assert_same,
    contents,
    convert,
    load,
    normal,
    raw,
    save,
    save_model,
    small_model,
)

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def entry(start=0, stop=8, **fields):
    return {"dtype": "F32", "shape": [2], "data_offsets": [start, stop], **fields}


GOOD = raw({"a": entry()}, bytes(8))
BAD = {
    "empty": (b"", "cut short .it is empty"),
    "cut in the length": (GOOD[:5], "cut short"),
    "cut in the header": (GOOD[:30], "cut short"),
    "cut in the data": (GOOD[:-1], "cut short"),
    "too long": (GOOD + b"\0", "1 byte too many"),
    "lfs": (LFS, "Git LFS pointer"),
    "web page": (b"<!DOCTYPE html><html>Sign in</html>", "web page"),
    "pickle": (pickle.dumps({"w": [1.0] * 9}), "pickle"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(99), "GGUF"),
    "absurd header": ((2**63).to_bytes(8, "little") + b"{}", "claims a header of"),
    "overlap": (raw({"a": entry(), "b": entry(4, 12)}, bytes(12)), "a and b overlap"),
    "gap": (raw({"a": entry(), "b": entry(12, 20)}, bytes(20)), "gap before b"),
    "backwards": (raw({"a": entry(8, 0)}, bytes(8)), "impossible data_offsets"),
    "wrong size": (raw({"a": entry(shape=[3])}, bytes(8)), "not the size of"),
    "negative shape": (raw({"a": entry(shape=[-1, -2])}, bytes(8)), "impossible shape"),
    "wrapping shape": (raw({"a": entry(0, 0, shape=[2**32, 2**32])}), "impossible shape"),
    "float shape": (raw({"a": entry(shape=[2.0])}, bytes(8)), "impossible shape"),
    "unknown dtype": (raw({"a": entry(dtype="F33")}, bytes(8)), "unknown dtype 'F33'"),
    "no entry": (raw({"a": 3}), "must have a dtype"),
    "a list": (raw([]), "must hold a JSON object"),
    "not json": (raw(b"{'a': 1}"), "not valid JSON"),
    "not utf-8": (raw(b'{"\xff": 1}'), "not UTF-8"),
    "deep": (raw(b"[" * 100_000), "nested too deeply"),
    "half a character": (raw({"\ud800": entry()}, bytes(8)), "not Unicode"),
    "metadata": (raw({"__metadata__": {"a": 1}}), "text to text"),
    "a name of codes": (raw({"\x1b[2J\n" * 9999: 3}), r"\\x1b\[2J\\n"),
}


def assert_refused(source, message, tmp_path):
    for call in (Checkpoint, inspect, lambda source: convert(source, tmp_path / "out", "bf16")):
        with pytest.raises(CheckpointError, match=message) as info:
            call(source)
        assert str(info.value).isprintable()
        assert len(str(info.value)) < 9000
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_is_refused_here_and_by_safetensors(case, tmp_path):
    data, message = BAD[case]
    (tmp_path / "a.safetensors").write_bytes(data)
    assert_refused(tmp_path / "a.safetensors", message, tmp_path)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(data)


def test_a_name_that_comes_twice(tmp_path):
    text = json.dumps({"a": entry(), "b": entry()}).replace('"b"', '"a"')
    (tmp_path / "a.safetensors").write_bytes(raw(text.encode(), bytes(8)))
    assert_refused(tmp_path / "a.safetensors", "names a twice", tmp_path)


def test_a_huge_header_is_not_read(tmp_path):
    with open(tmp_path / "a.safetensors", "wb") as file:
        file.write((2**30).to_bytes(8, "little") + b"{")
        file.truncate(2**31)  # Sparse.
    assert_refused(tmp_path / "a.safetensors", "claims a header of 1,073,741,824", tmp_path)


def test_what_torch_saves_is_never_opened(tmp_path):
    with zipfile.ZipFile(tmp_path / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    assert_refused(tmp_path / "pytorch_model.bin", "is a pickle", tmp_path)
    assert_refused(tmp_path, "never opens a pickle .pytorch_model.bin", tmp_path)


def test_paths_that_are_no_model(tmp_path):
    assert_refused(tmp_path / "absent", "no such file or folder", tmp_path)
    assert_refused(tmp_path, "has no safetensors file", tmp_path)
    save(tmp_path / "unet/model.safetensors", {})
    save(tmp_path / "split/vae/model.safetensors", {})
    (tmp_path / "training_args.bin").touch()
    assert_refused(tmp_path, "subfolders .split/vae, unet", tmp_path)
    os.mkfifo(tmp_path / "a.safetensors")
    assert_refused(tmp_path / "a.safetensors", "not a regular file", tmp_path)
    (tmp_path / "b.safetensors").symlink_to("gone")
    assert_refused(tmp_path / "b.safetensors", "broken link", tmp_path)
    assert_refused(tmp_path, "several models", tmp_path)


def test_a_missing_shard(model, tmp_path):
    (model / SHARD).unlink()
    assert_refused(model, f"missing the shard {SHARD}", tmp_path)
    (model / INDEX).unlink()
    assert_refused(model, "missing a shard", tmp_path)


def test_shards_that_disagree_with_the_index(model, tmp_path):
    tensors = load(model / SHARD)
    save(model / SHARD, {**tensors, "model.embed_tokens.weight": normal(2)})
    index = (model / INDEX).read_text()
    (model / INDEX).write_text(index.replace("model.embed_tokens.weight", "model.norm.bias"))
    save(model / SHARD, {**load(model / SHARD), "model.norm.bias": normal(2)})
    assert_refused(model, "embed_tokens.weight is in both.*no index says", tmp_path)
    (model / INDEX).write_text(index)
    save(model / SHARD, dict(list(tensors.items())[1:]))
    assert_refused(model, "which no shard holds", tmp_path)


@pytest.mark.parametrize(
    "name",
    ["../x.safetensors", "a/../../x.safetensors", "..\\x.safetensors", "C:x.safetensors", ""],
)
def test_a_shard_outside_the_folder(name, model, tmp_path):
    outside = save(tmp_path / "x.safetensors", {"w": normal(2)})
    (model / INDEX).write_text(json.dumps({"weight_map": {"w": name or str(outside)}}))
    assert_refused(model, "outside its folder", tmp_path)


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (LFS, "Git LFS"),
        (b"\n", "it is empty"),
        (b'{"a": 1,}', "line 1.*near .*1,}"),
        (b"// Mine\n{}", "near '// Mine"),
        (b"```json\n{}\n```", "near '```json"),
        (b"3", "JSON object"),
    ],
)
def test_bad_json(name, data, message, model, tmp_path):
    (model / name).write_bytes(data)
    assert_refused(model, f"{name}.*{message}", tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, model, tmp_path):
    (model / "config.json").write_text(json.dumps({"model_type": "llama", "name": "modèle"}))
    convert(model, tmp_path / "plain", "fp8")
    for path in (model / "config.json", model / INDEX):
        text = json.dumps(json.loads(path.read_text()), indent=2, ensure_ascii=False)
        path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    convert(model, tmp_path / "windows", "fp8")
    assert contents(tmp_path / "windows") == contents(tmp_path / "plain")


def test_the_links_of_the_hugging_face_cache(model, tmp_path):
    convert(model, tmp_path / "plain", "fp8")
    snapshot = tmp_path / "mon modèle [v2]/snapshots/abc"
    snapshot.mkdir(parents=True)
    (snapshot.parent.parent / "blobs").mkdir()
    for number, path in enumerate(list(model.iterdir())):
        path.rename(snapshot.parent.parent / f"blobs/{number}")
        (snapshot / path.name).symlink_to(f"../../blobs/{number}")
    convert(str(snapshot), tmp_path / "résultat [1]", "fp8")
    assert contents(tmp_path / "résultat [1]") == contents(tmp_path / "plain")
    assert not any(path.is_symlink() for path in (tmp_path / "résultat [1]").iterdir())


def test_a_folder_is_read_as_transformers_would(tmp_path):
    folder = save_model(tmp_path, small_model(), shards=3)
    save(folder / "consolidated.safetensors", {"other": normal(2)})
    (folder / "._model.safetensors").write_text("What macOS leaves.")
    for source in (folder, folder / INDEX):
        assert Checkpoint(source).keys() == small_model().keys()
    for name, x in Checkpoint(folder).items():
        assert_same(x, small_model()[name])


def test_a_file_that_changes_while_it_is_open(tmp_path):
    checkpoint = Checkpoint(save(tmp_path / "a.safetensors", {"w": np.ones(4, np.float32)}))
    save(tmp_path / "a.safetensors", {"w": np.zeros(8, np.float32)})
    with pytest.raises(CheckpointError, match="changed while it was being read"):
        checkpoint["w"]
