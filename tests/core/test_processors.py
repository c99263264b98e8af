"""The core on processors that this machine has to emulate: Arm, and x86 without AVX or AVX-512."""

import itertools
import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lowbit import E4M3, _native
from lowbit._conversion import Conversion, code_dtype
from tests import tools
from tests.frameworks import dtype_of
from tests.rounding import reference
from tests.rounding.formats import NAMED, OTHERS, user_formats
from tests.rounding.reference import FLOATS, MODES, assert_same

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86-64")

ROOT = Path(__file__).parents[2]
KEY, OFFSET = 0xFEDCBA9876543210, 2**36 - 1003
RANDOM = reference.random_bits((256, 256), KEY, OFFSET)


@pytest.fixture(scope="module")
def arm():
    """The command that runs the driver, with the whole core built for aarch64."""
    emulator = tools.find("qemu-aarch64-static", "qemu-aarch64")
    compiler, folder = tools.find("aarch64-linux-gnu-g++"), ROOT / "build" / "aarch64"
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": compiler,
        "LOWBIT_PYTHON": "OFF",
        "LOWBIT_DRIVER": "ON",
        "LOWBIT_WERROR": "ON",
    }
    cmake = [sys.executable, "-m", "cmake"]
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run([*cmake, "-S", ROOT, "-B", folder, *definitions], check=True)
    subprocess.run([*cmake, "--build", folder, "--parallel", "2"], check=True)
    return [emulator, "-L", "/usr/aarch64-linux-gnu", folder / "driver"]


def check(command, cases):
    """Each case is a conversion, a matrix and the right result."""
    cases, requests = list(cases), []
    for conversion, x, _ in cases:
        words = np.array(_native.fields(conversion), "<i4")
        header = struct.pack("<2Q4q", KEY, OFFSET, *x.shape, np.isfortran(x), words.size)
        requests += [header, words.tobytes(), x.tobytes("A")]
    output, at = subprocess.check_output(command, input=b"".join(requests)), 0
    for conversion, x, expected in cases:
        got = np.frombuffer(output, expected.dtype, expected.size, at).reshape(x.shape)
        assert_same(got, expected, x, conversion.to_text())
        at += expected.nbytes
    assert at == len(output) > 0


def cases_of(fmt, settings):
    for source, rounding, saturate in settings:
        x = reference.hard_values(source, fmt).reshape(256, 256)
        for operation, result in (("encode", code_dtype(fmt)), ("round_to", source)):
            expected = getattr(reference, operation)(x, fmt, rounding, saturate, RANDOM)
            yield Conversion(operation, fmt, source, result, rounding, saturate), x, expected
    codes = np.arange(256 if fmt.bits <= 8 else 2**16, dtype=code_dtype(fmt))[None]
    for result in FLOATS:
        values = reference.narrow(reference.decode(codes, fmt), dtype_of(result))
        yield Conversion("decode", fmt, code_dtype(fmt), result), codes, values


def test_arm_picks_neon(arm):
    assert subprocess.check_output(arm, text=True).split() == ["neon", "baseline"]


@pytest.mark.parametrize("fmt", NAMED + OTHERS, ids=str)
def test_neon_on_named_formats(arm, fmt):
    check([*arm, "neon"], cases_of(fmt, itertools.product(FLOATS, MODES, (False, True))))


@pytest.mark.parametrize("isa", ["neon", "baseline"])
def test_arm_on_user_formats(arm, isa, sample):
    for number, fmt in sample(list(enumerate(user_formats()))[::13], 20):
        source, other = FLOATS[number % 4], FLOATS[number // 4 % 2]
        settings = [(source, MODES[number % 5], True), (other, "stochastic", False)]
        check([*arm, isa], cases_of(fmt, settings))


def test_neon_on_tails_transposes_and_threads(arm):
    def cases():
        shapes = [(1, 1), (1, 63), (1, 65), (3, 1029), (37, 21), (1031, 1030)]
        for source, shape, order in itertools.product(FLOATS, shapes, "CF"):
            x = np.random.default_rng(0).normal(size=shape).astype(dtype_of(source), order)
            random = reference.random_bits(shape, KEY, OFFSET)
            expected = reference.encode(x, E4M3, "stochastic", random=random)
            yield Conversion("encode", E4M3, source, "uint8", "stochastic"), x, expected
        bits = Conversion("random_bits", E4M3, "any", "int32", "stochastic")
        yield bits, np.zeros(RANDOM.shape, np.uint8), RANDOM

    check([*arm, "neon"], cases())


@pytest.mark.parametrize(("cpu", "best"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_an_older_x86_gets_kernels_that_it_can_run(cpu, best):
    code = f"""if True:
        import numpy as np, lowbit
        x = np.linspace(-500, 500, 4096, dtype=np.float32).reshape(64, 64)
        codes = lowbit.encode(x.astype(np.float16).T, "e4m3", rounding="stochastic", key={KEY})
        values = lowbit.quantize(x, "mxfp4").dequantize()
        stats = lowbit.tensor_stats(x, "e4m3")
        print(lowbit._native.in_use())
        print(codes.tobytes().hex(), values.tobytes().hex(), stats.overflow)
    """
    command = [sys.executable, "-c", code]
    emulator = [tools.find("qemu-x86_64-static", "qemu-x86_64"), "-cpu", cpu]
    chosen, results = subprocess.check_output([*emulator, *command], text=True).splitlines()
    assert chosen == best
    assert results == subprocess.check_output(command, text=True).splitlines()[1]
