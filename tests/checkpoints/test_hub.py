"""Hugging Face names, against a stand-in for the download."""

import shutil

import pytest

from lowbit.checkpoints import CheckpointError, inspect
from tests.checkpoints.files import E4M3, contents, convert, normal, save

huggingface_hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def cache(model, tmp_path, monkeypatch):
    """Where the files of org/name arrive."""
    folder = tmp_path / "snapshots/0123abcd"

    def snapshot_download(name, revision, **patterns):
        if name != "org/name" or revision not in (None, "v2", folder.name):
            raise RuntimeError("404 Client Error.\n\nRepository Not Found.\nMore words.")
        for file in huggingface_hub.utils.filter_repo_objects(contents(model), **patterns):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(model / file, folder / file)
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: list(contents(model)))
    return folder


def test_only_one_copy_of_the_weights_is_fetched(cache, model, tmp_path):
    needed = set(contents(model))
    save(model / "consolidated.safetensors", {"w": normal(2)})
    save(model / "original/model.safetensors", {"w": normal(2)})
    (model / "pytorch_model.bin").write_text("large")
    assert inspect("org/name", revision="v2").tensors == inspect(model).tensors
    assert set(contents(cache)) == needed - {"tokenizer.json"}
    convert("org/name", tmp_path / "out", "fp8")
    assert set(contents(cache)) == set(contents(tmp_path / "out")) == needed


@pytest.mark.usefixtures("cache")
def test_weights_that_are_only_in_subfolders_are_named(model):
    (model / "unet").mkdir()
    for path in list(model.glob("model*")):
        path.rename(model / "unet" / path.name)
    with pytest.raises(CheckpointError, match=r"subfolders \(unet\).*hf download org/name"):
        inspect("org/name")


@pytest.mark.usefixtures("cache")
def test_modelopts_own_config_is_fetched(model):
    save(model / "model.safetensors", {"fc.weight": normal(2, 2, dtype=E4M3)})
    (model / "hf_quant_config.json").write_text('{"quantization": {"rotated": true}}')
    with pytest.raises(CheckpointError, match=r"quantization\.rotated"):
        inspect("org/name")


@pytest.mark.usefixtures("cache")
def test_a_failed_download_is_one_line():
    with pytest.raises(CheckpointError, match=r"no file or folder.*Repository Not Found\.$"):
        inspect("org/other")
