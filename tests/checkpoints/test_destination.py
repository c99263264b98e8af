"""The destination appears whole or not at all, and nothing else is harmed."""

import errno
import os
import shutil

import pytest

from lowbit.checkpoints import CheckpointError, _staging
from tests.checkpoints.files import contents, convert, load, small_model

SHARD = "model-00001-of-00002.safetensors"


@pytest.fixture(params=["atomic exchange", "two renames"])
def renames(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(_staging, "_rename_in_one_step", lambda *_, **__: False)


@pytest.fixture(params=["out", "out.safetensors"])
def old(request, tmp_path):
    """A destination that exists."""
    dest = tmp_path / request.param
    if not dest.suffix:
        dest.mkdir()
    (dest if dest.suffix else dest / "old.txt").write_text("old")
    return dest


@pytest.mark.usefixtures("renames")
def test_only_force_replaces(model, old, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="exists: pass --force"):
        convert(model, old, "fp32")
    assert contents(tmp_path) == before
    convert(model, old, "fp32", force=True)
    assert load(old).keys() == small_model().keys()
    assert b"old" not in contents(tmp_path).values()
    assert sorted(tmp_path.iterdir()) == [model, old]


@pytest.mark.usefixtures("renames")
def test_an_empty_folder_is_filled_and_has_the_usual_permissions(model, tmp_path):
    (tmp_path / "out").mkdir()
    convert(model, tmp_path / "out", "fp32")
    assert (tmp_path / "out").stat().st_mode == model.stat().st_mode
    assert (tmp_path / "out" / SHARD).stat().st_mode == (model / SHARD).stat().st_mode


@pytest.mark.usefixtures("renames")
@pytest.mark.parametrize("mode", [0o700, 0o750])
def test_what_is_replaced_keeps_its_mode(mode, model, old, tmp_path):
    (tmp_path / "empty").mkdir()
    for dest in (old, tmp_path / "empty"):
        dest.chmod(mode)
        convert(model, dest, "fp32", force=True)
        assert dest.stat().st_mode & 0o7777 == mode


@pytest.mark.parametrize("stop", [KeyboardInterrupt, OSError])
def test_a_failure_removes_the_parents_that_it_made(stop, model, tmp_path):
    def fail(*_):
        raise stop

    (tmp_path / "mine").mkdir()
    with pytest.raises((stop, CheckpointError)):
        convert(model, tmp_path / "mine/a/b/out", "fp8", progress=fail)
    assert list((tmp_path / "mine").iterdir()) == []


@pytest.mark.parametrize(
    "dest",
    [
        *("model", "model/.", "model/../model/", ".", f"model/{SHARD}", "model/extras"),
        *("link", f"link/{SHARD}", "soft.safetensors", "hard.safetensors"),
        "model/model.safetensors",  # It would hide the shards.
    ],
)
def test_never_the_source(dest, model, tmp_path):
    (model / "extras").mkdir()
    (model / "extras/notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(model)
    (tmp_path / "soft.safetensors").symlink_to(model / SHARD)
    os.link(model / SHARD, tmp_path / "hard.safetensors")
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match="the source"):
        convert(model, f"{tmp_path}/{dest}", "fp8", force=True)
    assert contents(tmp_path) == before


def test_a_folder_inside_the_source_can_be_written_again(model):
    first = convert(model, model / "fp8", "fp8")
    assert convert(model, model / "fp8", "fp8", force=True).carried == first.carried


def test_a_file_is_not_replaced_by_a_folder(model, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(CheckpointError, match="is not a folder"):
        convert(model, tmp_path / "notes", "fp8", force=True)
    with pytest.raises(CheckpointError, match="can't be written"):
        convert(model, tmp_path / "notes/out", "fp8")
    assert (tmp_path / "notes").read_text() == "mine"


def test_an_interrupt_leaves_the_old_destination(model, old, tmp_path):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        convert(model, old, "fp8", force=True, progress=interrupt)
    assert contents(tmp_path) == before
    assert sorted(tmp_path.iterdir()) == [model, old]


def test_a_disk_that_fills_late_leaves_the_old_destination(model, old, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(tmp_path)
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(CheckpointError, match="No space left"):
        convert(model, old, "fp8", force=True)
    assert contents(tmp_path) == before


def test_too_little_room_is_seen_before_the_work(model, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(CheckpointError, match=r"its disk has 1\.0 kB free"):
        convert(model, tmp_path / "out", "fp8", progress=pytest.fail)


@pytest.mark.usefixtures("renames")
def test_of_two_conversions_at_once_the_first_to_finish_stands(model, tmp_path):
    def race(done, total):
        if done == total:  # It must not sweep away the work of the first, either.
            convert(model, tmp_path / "out", "fp32")

    with pytest.raises(CheckpointError, match="created it meanwhile"):
        convert(model, tmp_path / "out", "fp8", progress=race)
    assert {x.dtype.name for x in load(tmp_path / "out").values()} == {"float32"}
