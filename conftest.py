"""Options and settings for the tests and the docstring examples alike."""

import ctypes
import gc
import importlib.util
import os
import platform
import re
import sys

import pytest

# The workers share the cores, and a pool that spins while it waits starves the other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Or in each process Inductor starts others, which import torch to try out the compiler's flags.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

# glibc would give each array's pages back to the kernel, and fault them in again for the next.
if platform.libc_ver()[0] == "glibc":
    M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**28)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)

# Triton reads this when it is imported, which any test's use of torch.compile may bring about.
if importlib.util.find_spec("triton") and importlib.util.find_spec("torch"):
    import torch

    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"

# tools/sanitize.py names another build of the extension, to stand in for the installed one.
if "LOWBIT_TEST_CORE" in os.environ:
    spec = importlib.util.spec_from_file_location("lowbit._core", os.environ["LOWBIT_TEST_CORE"])
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


@pytest.fixture(autouse=True)
def _own_plugins(monkeypatch):
    """A plugin that a test or a docstring's example registers is gone when it ends."""
    from lowbit import _dispatch

    monkeypatch.setattr(_dispatch, "_plugins", _dispatch.plugins())


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="run the exhaustive and slow tests too")
    parser.addoption(
        "--allow-missing", action="store_true", help="skip tests whose packages aren't installed"
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make millions of objects that last, which the garbage collector need never visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--whole"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("whole")])
        items[:] = [item for item in items if not item.get_closest_marker("whole")]


def skip_if_for_want_of_a_package(node, report):
    if report.failed and node.config.getoption("--allow-missing"):
        text = report.longreprtext + "".join(output for _, output in report.sections)
        for name in re.findall(
            r"(?:No module named '|metadata was found for |_backend needs )(\w+)", text
        ):
            if importlib.util.find_spec(name) is None:
                report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"needs {name}")
        if "layers need a newer Flax than" in text:
            report.outcome, report.longrepr = "skipped", (str(node.path), 0, "needs a newer Flax")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:  # Or a module that imports from this one would find half of it.
        sys.modules.pop(collector.nodeid.removesuffix(".py").replace("/", "."), None)
    return skip_if_for_want_of_a_package(collector, report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_for_want_of_a_package(item, (yield))
