"""What the oldest torch and Flax can't do. docs/frameworks.md lists it for users."""

from importlib import metadata

import pytest


def require(package, version):
    if tuple(map(int, metadata.version(package).split(".")[:2])) < version:
        pytest.skip(f"needs {package} {'.'.join(map(str, version))}")
