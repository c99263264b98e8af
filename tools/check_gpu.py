"""Builds lowbit, runs the tests that hold a GPU to the CPU's bytes, and prints the GPU benchmarks.

It uses the packages of the Python that runs it, downloads nothing, and writes only under build/.
A package that this Python lacks is taken from the wheels in build/wheels.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from importlib import metadata

from tools._environments import ROOT, copy_tests

FOLDER, WHEELS = ROOT / "build" / "gpu", ROOT / "build" / "wheels"
SITE, COPY, CORE = FOLDER / "site", FOLDER / "tests", ROOT / "build" / "core-gpu"
FRAMEWORKS = ["torch", "triton", "jax"]
FOR_LOWBIT = ["array-api-compat", "ml-dtypes", "numpy", "pybind11", "scikit-build-core"]
FOR_TESTS = ["hypothesis", "pytest", "pytest-xdist"]
# Each worker holds both frameworks on the device, in about 1 GB of its memory.
PYTEST = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "--durations", "5"]
INSTALL = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", SITE]
VARIABLES = {
    "PYTHONPATH": os.pathsep.join([str(SITE), *filter(None, [os.environ.get("PYTHONPATH")])]),
    "PYTHONUNBUFFERED": "1",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # Or the first process takes most of the device.
    "LOWBIT_TEST_TRITON": "required",
}
FIND_GPUS = """
import sys, jax, torch
found = {"torch": torch.cuda.is_available(), "JAX": jax.default_backend() == "gpu"}
if lacking := [name for name in found if not found[name]]:
    sys.exit(f"There is no GPU for {' or '.join(lacking)}. "
             "`make check-gpu REHEARSE=1` runs the same steps on the CPU.")
print(torch.cuda.get_device_name())
"""
# An editable install comes before PYTHONPATH.
IS_THIS_BUILD = """
import sys, lowbit, lowbit._core as core
if not core.__file__.startswith(sys.argv[1]):
    sys.exit(f"{core.__file__} hides the new build: uninstall lowbit from {sys.executable}")
lowbit.show_config()
"""


def python(*arguments, cwd=ROOT):
    """Whether it succeeded."""
    command, variables = [sys.executable, *arguments], {**os.environ, **VARIABLES}
    return subprocess.run(command, cwd=cwd, env=variables, check=False).returncode == 0


def is_installed(name):
    return any(metadata.distributions(name=name))


def wheels_of_missing_packages():
    if absent := [name for name in FRAMEWORKS if not is_installed(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(absent)}: choose another with PYTHON=")
    missing = [name for name in FOR_LOWBIT + FOR_TESTS if not is_installed(name)]
    wheels = {name: list(WHEELS.glob(f"{name.replace('-', '_')}-*.whl")) for name in missing}
    if absent := " ".join(name for name in missing if not wheels[name]):
        sys.exit(
            f"{sys.executable} lacks {absent}, and so does build/wheels. Where there is a network, "
            f'run `make wheels-for-gpu PACKAGES="{absent}"`, and bring that folder here.'
        )
    return [wheel for name in missing for wheel in wheels[name]]


def build(wheels):
    shutil.rmtree(SITE, ignore_errors=True)
    if wheels and not python(*INSTALL, *wheels):
        return False
    built = python(*INSTALL, "--no-build-isolation", f"-Cbuild-dir={CORE}", ROOT)
    return built and python("-c", IS_THIS_BUILD, SITE, cwd=COPY)


def files_with_gpu_tests():
    """Collecting the others would take a minute, and packages that no GPU test needs."""
    files = sorted((COPY / "tests").rglob("test_*.py"))
    marked = [file for file in files if re.search(r"\bmark\.gpu\b", file.read_text("utf-8"))]
    return [file for file in marked if file.parent.name != "triton"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with no GPU in sight")
    rehearse = parser.parse_args().rehearse
    wheels = wheels_of_missing_packages()
    print(*(f"{name} {metadata.version(name)}" for name in FRAMEWORKS), sep=", ", flush=True)
    if rehearse:  # The tests of the kernels then choose Triton's interpreter.
        VARIABLES.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
    elif not python("-c", FIND_GPUS):
        sys.exit(1)

    copy_tests(COPY)
    steps = {
        "build": lambda: build(wheels),
        "Triton kernels": lambda: python(*PYTEST, "tests/triton", cwd=COPY),
        "tests marked gpu": lambda: python(*PYTEST, "-m", "gpu", *files_with_gpu_tests(), cwd=COPY),
        "benchmarks": lambda: python("-m", "benchmarks.gpu", *["--rehearse"] * rehearse, cwd=COPY),
    }
    summary, failed = [], []
    for name, step in steps.items():  # Time on a GPU is dear, so a failed test stops nothing.
        start = time.monotonic()
        if not step():
            failed.append(name)
        outcome = "FAILED" if name in failed else "passed"
        summary.append(f"{outcome}  {name}, in {time.monotonic() - start:.0f} s")
        if "build" in failed:
            break
    if rehearse:
        summary.append("This was a rehearsal: nothing ran on a GPU, and what needs one skipped.")
    print("", *summary, sep="\n")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
