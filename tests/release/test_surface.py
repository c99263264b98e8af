"""Released names, arguments, flags and schemas are all still there."""

import subprocess
import sys

import pytest

from tests.release import STORED, each_release, recorded, surface


def all_breaks(released, look_up):
    assert released
    return [
        f"{path}: {x}" for path in released for x in surface.breaks(released[path], look_up(path))
    ]


@each_release
@pytest.mark.parametrize("module", surface.MODULES)
def test_names_and_signatures(release, module):
    paths = recorded(release, "surface.json")["python"]
    released = {path: paths[path] for path in paths if path.partition(":")[0] == module}
    assert all_breaks(released, surface.look_up) == []


@each_release
def test_commands_and_flags(release):
    assert all_breaks(recorded(release, "surface.json")["commands"], surface.commands().get) == []


@each_release
def test_schemas_after_importing_the_torch_backend_alone(release):
    pytest.importorskip("torch")
    released = (STORED / release / "schemas.txt").read_text().splitlines()
    assert released
    assert set(released) - set(surface.schemas()) == set()


def test_submodules_need_no_import_of_their_own():
    paths = [path for path in surface.MODULES if path != "lowbit.cli"]
    subprocess.run([sys.executable, "-c", "; ".join(["import lowbit", *paths])], check=True)


def released(x, /, fmt, mode="nearest", *rest, key=None, out=None, **options): ...


@pytest.mark.parametrize(
    "today",
    [
        released,
        lambda array, /, fmt, mode="nearest", *more, out=None, key=None, **others: None,
        lambda x, /, fmt, mode="nearest", *rest, axis=-1, key=None, out=None, **options: None,
    ],
)
def test_compatible_signatures_pass(today):
    assert surface.breaks(surface.describe(released), surface.describe(today)) == []


def test_annotations_and_a_last_optional_argument_pass():
    def today(x: float, fmt: str = "e4m3", axis: int = -1) -> float: ...

    assert surface.breaks(surface.describe(lambda x, fmt="e4m3": 0), surface.describe(today)) == []


@pytest.mark.parametrize(
    ("today", "complaint"),
    [
        (lambda x, mode="nearest": 0, "key was"),
        (lambda array, mode="nearest", *, key=None: 0, "x was"),
        (lambda x, mode="up", *, key=None: 0, "mode was"),
        (lambda x, mode, *, key=None: 0, "mode was"),
        (lambda x, *, mode="nearest", key=None: 0, "mode was"),
        (lambda x, axis=0, mode="nearest", *, key=None: 0, "mode was"),
        (lambda x, mode="nearest", *, key=None, axis: 0, "axis is new and required"),
        (3, "it can't be called"),
    ],
)
def test_a_changed_signature_fails(today, complaint):
    before = surface.describe(lambda x, mode="nearest", *, key=None: 0)
    assert surface.breaks(before, surface.describe(today))[0].startswith(complaint)


@each_release
def test_a_dropped_name_or_a_changed_constant_fails(release, monkeypatch):
    import lowbit

    monkeypatch.delattr(lowbit, "pack")
    monkeypatch.delattr(lowbit.Format, "ulp")
    monkeypatch.setattr(lowbit, "E4M3", lowbit.E5M2)
    monkeypatch.setattr(lowbit, "__all__", [name for name in lowbit.__all__ if name != "cast"])
    paths = recorded(release, "surface.json")["python"]
    released = {path: paths[path] for path in paths if path.partition(":")[0] == "lowbit"}
    broken = [line.partition(": ")[0] for line in all_breaks(released, surface.look_up)]
    assert broken == ["lowbit", "lowbit:E4M3", "lowbit:Format.ulp", "lowbit:pack"]
