"""Skips what an old package can't do. docs/frameworks.md lists what that means for users."""

from importlib import metadata

import pytest


def require(package, version):
    if tuple(map(int, metadata.version(package).split(".")[:2])) < version:
        pytest.skip(f"needs {package} {'.'.join(map(str, version))}")
