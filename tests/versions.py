"""Skips what a package's version can't do. docs/frameworks.md lists what that means for users."""

from importlib import metadata

import pytest


def require(package, version):
    if tuple(map(int, metadata.version(package).split(".")[:2])) < version:
        pytest.skip(f"needs {package} {'.'.join(map(str, version))}")


def has_torchscript():
    import torch

    return hasattr(torch.jit, "script")


def require_torchscript():
    if not has_torchscript():
        pytest.skip("this torch has dropped TorchScript")
