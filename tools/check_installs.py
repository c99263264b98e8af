"""Installs lowbit from an sdist, a wheel, a git URL and a folder, and runs its main job in each.

The git URL and the folder are of the last commit.
"""

import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from tools._environments import ROOT, Environment

TORCH = next(line for line in (ROOT / "requirements-demo.txt").open() if line.startswith("torch=="))
MOST_SECONDS = 180
MAIN_JOB = """
import warnings, lowbit
warnings.simplefilter("error", RuntimeWarning)  # Such as falling back from the core.
{}
codes = lowbit.encode(x, "e4m3", rounding="stochastic", key=0)
print(lowbit.decode(codes, "e4m3").tolist(), "site-packages" in lowbit.__file__)
"""
ARRAYS = {
    "numpy": "import numpy, ml_dtypes; x = numpy.full(4, 1.0625, ml_dtypes.bfloat16)",
    "torch": "import torch; x = torch.full((4,), 1.0625, dtype=torch.bfloat16)",
    "jax": "import jax.numpy as jnp; x = jnp.full(4, 1.0625, jnp.bfloat16)",
}
RIGHT = "[1.125, 1.0, 1.0, 1.125] True\n"  # The first four R of key 0 are high, low, low, high.


def require(condition, claim):
    print("ok    " if condition else "FAILED", claim, flush=True)
    if not condition:
        sys.exit(1)


def check_main_job(environment, source, framework):
    others = {"torch", "jax"} - {framework}
    require(not others & set(environment.packages()), f"{source} brings no {' or '.join(others)}")
    output = environment.run("python", "-c", MAIN_JOB.format(ARRAYS[framework]), capture=True)
    require(output == RIGHT, f"from {source}, the main job runs on {framework}")


def build(folder):
    """The sdist, and a manylinux wheel that is built from it."""
    builder = Environment(folder / "builder", sys.executable)
    builder.pip("install", "build", "auditwheel", "patchelf")
    builder.run("python", "-m", "build", "--outdir", folder, ROOT, capture=True)
    builder.run("auditwheel", "repair", "--wheel-dir", folder / "repaired", *folder.glob("*.whl"))
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("repaired/*manylinux*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    require("lowbit/py.typed" in names, f"{wheel.name} carries py.typed")
    require(not any(".libs/" in name for name in names), "auditwheel had no library to add to it")
    return sdist, wheel


def cpu_seconds():
    return os.times().children_user + os.times().children_system


def check_time_to_install(folder):
    """Other work on the machine stretches the clock's time, so the CPU time may stand for it."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    environment = Environment(folder / "folder", sys.executable)
    os.environ["CCACHE_RECACHE"] = "1"  # This build may fill a compiler's cache, but not read it.
    clock, cpu = time.monotonic(), cpu_seconds()
    environment.pip("install", folder / "clone")
    clock, cpu = time.monotonic() - clock, cpu_seconds() - cpu
    del os.environ["CCACHE_RECACHE"]
    claim = (
        f"`pip install .` takes {clock:.0f} s, or {cpu / 2:.0f} s of CPU time on each of 2 cores"
    )
    require(min(clock, cpu / 2) < MOST_SECONDS, f"{claim}, of {MOST_SECONDS}")
    check_main_job(environment, "the folder", "numpy")


def main(folder):
    check_time_to_install(folder)

    sdist, wheel = build(folder)
    environment = Environment(folder / "wheel", sys.executable)
    environment.pip("install", TORCH.strip())
    environment.pip("install", f"{wheel}[torch]")
    check_main_job(environment, "the wheel", "torch")

    environment = Environment(folder / "git", sys.executable)
    url = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # Older pip wants a host.
    environment.pip("install", f"lowbit[jax] @ {url}")
    check_main_job(environment, "the git URL", "jax")

    environment = Environment(folder / "sdist", sys.executable)
    environment.pip("install", "--no-cache-dir", f"{sdist}[cli]")
    check_main_job(environment, "the sdist", "numpy")
    save = (
        "import numpy, safetensors.numpy as s; s.save_file({'w': numpy.ones(4)}, 'a.safetensors')"
    )
    environment.run("python", "-c", save)
    environment.run("lowbit", "convert", "a.safetensors", "b.safetensors", "--to", "bf16")
    table = environment.run("python", "-m", "lowbit", "inspect", "b.safetensors", capture=True)
    require("bfloat16" in table, "the command line converts and inspects a file")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
