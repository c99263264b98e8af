"""Installs lowbit from an sdist, a wheel, a git URL and a folder, and runs its main job in each.

The git URL and the folder are of the last commit.
"""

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


def main(folder):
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

    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    environment, start = Environment(folder / "folder", sys.executable), time.monotonic()
    environment.pip("install", folder / "clone")
    seconds = time.monotonic() - start
    require(seconds < MOST_SECONDS, f"`pip install .` takes {seconds:.0f} s, of {MOST_SECONDS}")
    check_main_job(environment, "the folder", "numpy")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
