"""Runs a sample of the tests on other Pythons, and on the oldest and newest torch and JAX.

Each Python must be on the PATH or installed by pyenv. The environments stay in build/versions. They
share their files through uv's cache, about 12 GB: on Linux, PyPI's torch comes with CUDA. With
ccache on the PATH, the kernels are compiled once for all. Unknown arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from tools._environments import ROOT, Environment, copy_tests

FOLDER = ROOT / "build" / "versions"
# Python 3.11 is that of `make test`. A package with no version is the newest that the Python takes.
MATRIX = {
    "3.9": ["torch==2.8.0", "array-api-compat==1.11.2", "ml_dtypes==0.5.0"],
    "3.10": ["torch==2.8.0", "jax==0.6.2", "optax", "flax", "transformers", "peft"],
    "3.12": ["jax<0.12.2", "optax", "flax"],  # Flax 0.12.12 fails to import on later ones.
    "3.13": ["torch", "jax", "optax", "equinox", "scipy", "transformers", "peft"],
}
FOR_TESTS = ["array-api-strict", "flit_core", "hypothesis", "mpmath", "pip", "pytest-xdist"]
# No --doctest-modules: a helper that it fails to import, for want of a package, stays half loaded.
PYTEST = ["-m", "pytest", "--override-ini=addopts=--import-mode=importlib", "--allow-missing"]


def interpreter(version):
    installed = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    return installed[-1] if installed else shutil.which(f"python{version}")


def prepare(version, installer):
    environment = Environment(FOLDER / version / "venv", interpreter(version))
    install = ["uv", "pip", "install", "-q", "--upgrade", "--exact", "--python", environment.folder]
    build = f"--config-settings-package=lowbit:build-dir={ROOT}/build/core-{version}"
    lowbit = ["--reinstall-package=lowbit", build, f"{ROOT}[cli,plot]"]
    installer.run(*install, *lowbit, *FOR_TESTS, *MATRIX[version])
    return environment


def check(version, installer, pytest_arguments):
    """A line of the summary, and whether the tests passed."""
    try:
        environment = prepare(version, installer)
    except subprocess.CalledProcessError:
        return f"FAILED  Python {version}, to install", False
    copy = FOLDER / version / "tests"
    copy_tests(copy)
    packages = environment.packages()
    found = [f"{name} {packages[name]}" for name in ("numpy", "torch", "jax") if name in packages]
    title = ", ".join([f"Python {version}", *found])
    left_out = ["core/test_processors.py"]  # It builds the core again, with no Python in it.
    if not {"torch", "jax"} <= set(packages):
        left_out.append("stable")  # They compare the two frameworks throughout.
    options = ["-q", "-rfE", *(f"--ignore=tests/{name}" for name in left_out)]
    print(title, flush=True)
    try:
        environment.run("python", *PYTEST, *options, *pytest_arguments, cwd=copy)
    except subprocess.CalledProcessError:
        return f"FAILED  {title}", False
    return f"passed  {title}", True


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", action="append", choices=MATRIX, help="by default, all")
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--part", default="0", help="which of the ten samples, from 0 to 9")
    amount.add_argument("--all", action="store_true", help="all that `make test` runs")
    options, pytest_arguments = parser.parse_known_args()
    versions = options.python or list(MATRIX)
    if missing := [version for version in versions if not interpreter(version)]:
        sys.exit(f"Python {', '.join(missing)} is not installed: choose others with --python")
    if not options.all:
        pytest_arguments += ["-p", "tools._sample", f"--part={options.part}"]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # uv compiles none, so each import would.
    if shutil.which("ccache"):
        os.environ.setdefault("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
    installer = Environment(FOLDER / "installer", sys.executable)
    installer.pip("install", "uv")
    results = [check(version, installer, pytest_arguments) for version in versions]
    print(*(line for line, _ in results), sep="\n")
    sys.exit(not all(passed for _, passed in results))


if __name__ == "__main__":
    main()
