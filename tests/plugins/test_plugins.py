"""Third-party backends: installed, registered, broken and wrong."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import lowbit
from lowbit import _dispatch, testing
from tests.plugins.strict_plugin.lowbit_strict import StrictBackend


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch):
    monkeypatch.setattr(_dispatch, "_plugins", {})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the plugin."""
    folder = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", folder, Path(__file__).parent / "strict_plugin"], check=True)
    return folder


def run(code, *folders):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
    return subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)


def test_an_installed_plugin_is_found_when_needed_and_passes_the_suite(site):
    code = """if True:
        import sys, array_api_strict as xp, numpy as np, lowbit
        lowbit.encode(np.ones(1), "e4m3")
        print("lowbit_strict" in sys.modules, int(lowbit.encode(xp.asarray(1.0), "e4m3")))
        lowbit.testing.check_backend("strict")
    """
    assert run(code, site) == "False 56\n"


@pytest.mark.parametrize("source", ["import absent", "raise SystemExit", "Backend = 3", "def ("])
def test_a_broken_plugin_warns_once_and_breaks_nothing(source, site, tmp_path):
    (tmp_path / "broken.py").write_text(source)
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info/METADATA").write_text("Name: broken\nVersion: 1\n")
    (tmp_path / "broken-1.dist-info/entry_points.txt").write_text(
        "[lowbit.backends]\nbroken = broken:Backend\n"
    )
    code = """if True:
        import warnings, array_api_strict as xp, lowbit
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            names = [lowbit.backend_of(xp.ones(1)).name for _ in range(3)]
        print(*names, *["'broken = broken:Backend'" in str(each.message) for each in caught])
    """
    assert run(code, tmp_path, site) == "strict strict strict True\n"


def test_a_plugin_that_raises_when_asked_is_dropped():
    class Raising(StrictBackend):
        name = "raising"

        def owns(self, x):
            raise OSError("no driver")

    lowbit.register_backend(Raising)
    lowbit.register_backend(StrictBackend())
    with pytest.warns(RuntimeWarning, match="'raising'.*no driver") as caught:
        names = [lowbit.backend_of(StrictBackend.xp.ones(1)).name for _ in range(2)]
    assert (names, len(caught)) == (["strict", "strict"], 1)


def test_an_unknown_array_lists_the_known_backends():
    lowbit.register_backend(StrictBackend)
    with pytest.raises(TypeError, match=r"\(torch, jax, numpy, strict\), got list"):
        lowbit.encode([1.0], "e4m3")


def test_what_cannot_be_registered():
    with pytest.raises(TypeError, match=r"must be a lowbit\.Backend"):
        lowbit.register_backend(np)
    with pytest.raises(ValueError, match="other than torch"):
        lowbit.register_backend(type("Usurper", (StrictBackend,), {"name": "numpy"}))
    with pytest.raises(TypeError, match="bitcast"):
        lowbit.register_backend(type("Partial", (lowbit.Backend,), {"name": "partial"}))


def test_an_immutable_plugin():
    frozen = type("Frozen", (StrictBackend,), {"mutable": False})
    lowbit.register_backend(frozen)
    for check in ("random_stream", "writing_to_out", "quantization"):
        testing.check_backend("strict", check)


def test_the_suite_fails_a_wrong_backend():
    class Converting(StrictBackend):
        def bitcast(self, x, dtype):
            return self.xp.astype(x, dtype)

    lowbit.register_backend(Converting)
    with pytest.raises(AssertionError, match=r"the bits of 1\.0 are 0x1"):
        testing.check_backend("strict", "bitcast")
    with (
        pytest.raises(AssertionError, match=r"of float32 .* is wrong in"),
        np.errstate(all="ignore"),
    ):
        testing.check_backend("strict", "rounding")
    with pytest.raises(ValueError, match=r"the plugins are \['strict'\]"):
        testing.check_backend("absent")


@pytest.mark.parametrize("check", testing.CHECKS)
def test_the_built_in_backends_pass_the_suite(check, eager_framework):
    testing.check_backend(lowbit.backend_of(eager_framework.array(np.ones(1))), check)
