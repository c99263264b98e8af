"""The programs and the model that each release saved load, and give what they gave."""

import re
import zipfile

import pytest
import torch

from tests.release import STORED, each_release, programs, recorded
from tests.versions import require, require_torchscript


def contents(path):
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return b"\n".join(name.encode() + b"\n" + archive.read(name) for name in archive.namelist())


def load_exported(release, name):
    record = recorded(release, "programs.json")
    require("torch", tuple(record["torch"]))  # An older torch can't read a newer one's export.
    return torch.export.load(STORED / release / f"{name}.pt2").module(), record["results"][name]


@each_release
@pytest.mark.parametrize("name", programs.EXPORTED)
def test_exported_programs(release, name):
    program, result = load_exported(release, name)
    assert programs.result_of(program) == result


@each_release
def test_an_exported_program_still_warns(release, caplog):
    program, _ = load_exported(release, "overflow")
    program(programs.example())
    assert caplog.messages == ["logits has inf", "logits: n4=160"]


@each_release
def test_the_scripted_program(release):
    """It draws its own key, so the values are ones that both formats hold."""
    require_torchscript()
    x = torch.tensor([0.5, -1.25, 6.0, 0.0, 448.0])
    results = torch.jit.load(STORED / release / "scripted.pt")(x)
    assert [result.tolist() for result in results] == [x.tolist()] * 2


@each_release
def test_the_model_that_was_kept_in_fp32(release):
    model = torch.load(STORED / release / "kept_model.pt", weights_only=False)
    x = torch.full((2,), 300.0).half()
    assert model[0](x).tolist() == [90000, 120000]
    assert (model(x).tolist(), model(x).dtype) == ([3], torch.float16)


@each_release
def test_the_programs_call_every_operator(release):
    """But for the one that makes an STensor, which torch can't save in a program."""
    folder = STORED / release
    saved = b"".join(map(contents, [folder / "scripted.pt", *folder.glob("*.pt2")])).decode(
        "latin1"
    )
    called = {"::".join(pair) for pair in re.findall(r"ops\.(lowbit|custom)\.(\w+)", saved)}
    defined = set(re.findall(r"^\w+::\w+", (folder / "schemas.txt").read_text(), re.MULTILINE))
    assert defined - called == {"lowbit::_stensor"}


@each_release
def test_no_record_holds_a_path_of_the_machine(release):
    for path in (STORED / release).iterdir():
        assert not re.findall(rb"(?<![\w./-])/[\w./-]+\.py\b", contents(path)), path.name
