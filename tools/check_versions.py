"""Runs the tests on other Pythons, and on the oldest and newest torch and JAX.

Each Python must be on the PATH or installed by pyenv. The environments stay in build/versions, and
take about 15 GB: on Linux, PyPI's torch comes with CUDA. Unknown arguments go to pytest.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from tools._environments import ROOT, Environment

# One build of the extension for each Python, and the frameworks that it is tested with in turn.
# Python 3.11 is that of `make test`.
MATRIX = {
    "3.9": [["torch==2.8.0"]],
    "3.10": [["torch==2.8.0", "jax==0.6.2", "optax", "flax"]],
    "3.12": [["jax==0.6.2", "optax"], ["--upgrade", "jax", "optax", "flax"]],
    "3.13": [["--upgrade", "torch", "jax", "optax", "flax"]],
}
FOR_TESTS = ["array-api-strict", "flit_core", "hypothesis", "mpmath", "pytest", "pytest-xdist"]


def interpreter(version):
    installed = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    return installed[-1] if installed else shutil.which(f"python{version}")


def check(version, pytest_arguments):
    """Yields a line of the summary for each run, and whether it passed."""
    folder = ROOT / "build" / "versions" / version
    if len(MATRIX[version]) > 1:  # The last run left packages that are too new for the first.
        shutil.rmtree(folder / "venv", ignore_errors=True)
    environment = Environment(folder / "venv", interpreter(version))
    environment.pip("install", "--upgrade", "pip", *FOR_TESTS)
    environment.pip("install", f"{ROOT}[cli,plot]", f"-Cbuild-dir={folder}/core")
    copy = folder / "tests"  # With no lowbit beside them, the tests import the installed one.
    shutil.rmtree(copy, ignore_errors=True)
    for name in ("tests", "examples", "benchmarks", "docs"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("conftest.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    for frameworks in MATRIX[version]:
        environment.pip("install", *frameworks)
        packages = environment.packages()
        left_out = ["core/test_processors.py", "triton"]
        if not {"torch", "jax"} <= set(packages):
            left_out.append("stable")  # They compare the two frameworks throughout.
        options = ["--allow-missing", "-q", "-rfE", *(f"--ignore=tests/{n}" for n in left_out)]
        found = [
            f"{name} {packages[name]}" for name in ("numpy", "torch", "jax") if name in packages
        ]
        try:
            environment.run("pytest", *options, *pytest_arguments, cwd=copy)
        except subprocess.CalledProcessError:
            yield f"FAILED  Python {version}, {', '.join(found)}", False
        else:
            yield f"passed  Python {version}, {', '.join(found)}", True


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--python", action="append", choices=MATRIX, help="by default, all")
    options, pytest_arguments = parser.parse_known_args()
    versions = options.python or list(MATRIX)
    if missing := [version for version in versions if not interpreter(version)]:
        sys.exit(f"Python {', '.join(missing)} is not installed: choose others with --python")
    results = [each for version in versions for each in check(version, pytest_arguments)]
    print(*(line for line, _ in results), sep="\n")
    sys.exit(not all(passed for _, passed in results))


if __name__ == "__main__":
    main()
