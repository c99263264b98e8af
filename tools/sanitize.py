"""Builds the extension with gcc's sanitizers, and runs the tests that reach the core on it.

python -m tools.sanitize asan|tsan [PYTEST ARGUMENTS]
"""

import os
import subprocess
import sys

import pybind11

from tools._environments import ROOT

# What to build with, the runtime that Python must load first, and its options. Python itself
# leaks, and the frameworks' own threads synchronise in code that the sanitizer can't see.
SANITIZERS = {
    "asan": (
        "address,undefined",
        "libasan.so",
        {"ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=2"},
    ),
    "tsan": (
        "thread",
        "libtsan.so",
        {"TSAN_OPTIONS": "halt_on_error=1:ignore_noninstrumented_modules=1"},
    ),
}
FILES = [
    "tests/core/test_safety.py",
    "tests/layers/test_values.py",
    "tests/rounding/test_layouts.py",
    "tests/rounding/test_packing.py",
]
# XLA's pool hands over tasks where ThreadSanitizer can't see it. The core's own threads, which it
# can see, run the same scheduling code. It can't follow a thread that starts after a fork.
CHOSEN = {
    "asan": ["-k", "not (compiled or portable)"],
    "tsan": ["--whole", "-k", "not (compiled or portable or jax or million or fork)"],
}


def build(name):
    folder, cmake = ROOT / "build" / name, [sys.executable, "-m", "cmake"]
    definitions = [
        f"-DLOWBIT_SANITIZE={SANITIZERS[name][0]}",
        f"-DPython_EXECUTABLE={sys.executable}",
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        "-DCMAKE_CXX_COMPILER=g++",
    ]
    for arguments in (["-S", ROOT, "-B", folder, "-GNinja", *definitions], ["--build", folder]):
        subprocess.run([*cmake, *arguments], check=True)
    return next(folder.glob("_core.*.so"))


def main(name, *arguments):
    _, runtime, options = SANITIZERS[name]
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={library}"], text=True).strip()
        for library in (runtime, "libstdc++.so")
    ]
    variables = {"LOWBIT_TEST_CORE": str(build(name)), "LD_PRELOAD": " ".join(libraries)}
    environment = {**os.environ, **options, **variables, "PYTHONPATH": ""}
    # Not captured by file descriptor, or a sanitizer's last words would be lost.
    pytest = [sys.executable, "-m", "pytest", "-q", "--capture=sys"]
    pytest += arguments or [*FILES, *CHOSEN[name]]
    sys.exit(subprocess.run(pytest, cwd=ROOT, env=environment, check=False).returncode)


if __name__ == "__main__":
    main(*sys.argv[1:])
