"""Virtual environments, and commands in them."""

import os
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def copy_tests(folder):
    """With no lowbit beside them, the tests and benchmarks import the installed one."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in ("tests", "examples", "benchmarks", "docs", "tools"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("conftest.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)


class Environment:
    def __init__(self, folder, python):
        self.folder = Path(folder)
        if not self.folder.exists():
            subprocess.run([python, "-m", "venv", self.folder], check=True)

    def run(self, program, *arguments, cwd=None, capture=False):
        """Runs one of its programs, by default far from the checkout, and fails if that does."""
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["PATH"] = f"{self.folder / 'bin'}{os.pathsep}{variables['PATH']}"
        return subprocess.run(
            [self.folder / "bin" / program, *arguments],
            cwd=cwd or self.folder,
            env=variables,
            stdout=subprocess.PIPE if capture else None,
            text=True,
            check=True,
        ).stdout

    def pip(self, command, *arguments):
        self.run("python", "-m", "pip", command, "-q", "--disable-pip-version-check", *arguments)

    def packages(self):
        lines = self.run("python", "-m", "pip", "list", "--format=freeze", capture=True).split()
        return dict(line.lower().split("==") for line in lines)
