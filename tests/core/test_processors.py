"""The core on processors that this machine has to emulate: Arm, and x86 without AVX or AVX-512."""

import io
import itertools
import platform
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.linalg import hadamard

import lowbit
from lowbit import E4M3, _native
from lowbit._conversion import FLOAT_DTYPES, Conversion, code_dtype
from lowbit._op import Call
from lowbit._stream import Stream
from lowbit.numpy_backend._backend import NUMPY
from lowbit.optimizers import _ops as steps
from lowbit.optimizers._rules import Adam, OptaxAdam, Sgd
from lowbit.overflow import _ops as surveys
from lowbit.quantization import _native as packing
from lowbit.quantization._plan import Quantization
from lowbit.stable import _ops as stable
from tests import tools
from tests.frameworks import dtype_of
from tests.layers import common as layers
from tests.rounding import reference
from tests.rounding.formats import NAMED, OTHERS, user_formats
from tests.rounding.reference import FLOATS, MODES, assert_same

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="emulates from x86-64")

ROOT = Path(__file__).parents[2]
KEY, OFFSET = 0xFEDCBA9876543210, 2**36 - 1003
STREAM = np.uint64([KEY, OFFSET])
RANDOM = reference.random_bits((256, 256), KEY, OFFSET)


@pytest.fixture(scope="module")
def arm(pytestconfig):
    """The command that runs the driver, with the whole core built for aarch64."""
    emulator = tools.find("qemu-aarch64-static", "qemu-aarch64")
    level = "-O3" if pytestconfig.getoption("--whole") else "-O1"  # It builds in half the time.
    compiler, folder = tools.find("aarch64-linux-gnu-g++"), ROOT / "build" / f"aarch64{level}"
    settings = {
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": "aarch64",
        "CMAKE_CXX_COMPILER": compiler,
        "CMAKE_CXX_FLAGS_RELEASE": f"{level} -DNDEBUG",
        "LOWBIT_PYTHON": "OFF",
        "LOWBIT_DRIVER": "ON",
        "LOWBIT_WERROR": "ON",
    }
    cmake = [sys.executable, "-m", "cmake"]
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run([*cmake, "-S", ROOT, "-B", folder, *definitions], check=True)
    subprocess.run([*cmake, "--build", folder, "--parallel", "2"], check=True)
    return [emulator, "-L", "/usr/aarch64-linux-gnu", folder / "driver"]


def ask(command, service, requests):
    """The driver's answers, as one iterator of bytes, to requests that are each some arrays."""
    arrays = [np.asarray(array).tobytes("A") for request in requests for array in request]
    given = b"".join(struct.pack("<q", len(array)) + array for array in arrays)
    output = io.BytesIO(subprocess.check_output([*command, service], input=given))
    while length := output.read(8):
        yield output.read(struct.unpack("<q", length)[0])


def check(command, cases):
    """Each case is a conversion, a matrix and the right result."""
    cases = list(cases)
    requests = [
        (np.int32(_native.fields(conversion)), STREAM, [*x.shape, np.isfortran(x)], x)
        for conversion, x, _ in cases
    ]
    answers = list(ask(command, "rounding", requests))
    assert len(answers) == len(cases) > 0
    for (conversion, x, expected), answer in zip(cases, answers):
        got = np.frombuffer(answer, expected.dtype).reshape(x.shape)
        assert_same(got, expected, x, conversion.to_text())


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
    for number, fmt in sample(list(enumerate(user_formats()))[::13], 20, whole=100):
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


@pytest.mark.parametrize("scheme", layers.NAMED + layers.OTHERS[::3], ids=str)
def test_neon_quantizes_as_this_processor_does(arm, scheme):
    scheme, requests, expected = lowbit.as_scheme(scheme), [], []
    settings = [("nearest", None), ("stochastic", "ceil"), ("nearest", "mse")]
    for dtype, shape, order, (rounding, rule) in itertools.product(
        FLOATS, [(33, 300), (70, 9)], "CF", settings
    ):
        plan = Quantization(scheme, dtype, rounding, rule or "default")
        x = layers.normal(*shape, dtype=dtype).copy("C" if plan.needs_whole else order)
        q = lowbit.quantize(x, scheme, rounding=rounding, key=KEY, scale_rule=rule)
        described = np.int32(packing.fields(plan)), packing.grid(scheme, shape)
        requests.append((*described, np.uint64([KEY, 0]), [int(np.isfortran(x))], x))
        expected += [*[*layers.parts(q), np.empty(0)][:3], q.dequantize()]
    answers = list(ask([*arm, "neon"], "quantization", requests))
    assert answers == [array.tobytes() for array in expected]


@pytest.mark.parametrize("scheme", layers.NAMED + layers.OTHERS[::3], ids=str)
def test_neon_multiplies_by_a_packed_weight(arm, scheme):
    requests, expected = [], []
    for shape, transposed, (tokens, dtype) in itertools.product(
        [(64, 64), (51, 301)], (0, 1), [(1, "float32"), (2, "float16"), (7, "bfloat16")]
    ):
        q, (outputs, inputs) = layers.packed(scheme, *shape), shape[::-1] if transposed else shape
        x, bias = layers.normal(tokens, inputs, dtype=dtype), layers.normal(outputs, dtype=dtype)
        described = packing.attributes(Quantization(q.scheme, "float32"), shape, 0).values()
        layout = [transposed, tokens, FLOAT_DTYPES.index(dtype)]
        requests.append((*described, layout, *[*layers.parts(q), []][:3], x, bias))
        expected.append((dtype, layers.expected(x, q, bias, transposed)))
    answers = ask([*arm, "neon"], "linear", requests)
    for dtype, want in expected:
        got = np.frombuffer(next(answers), dtype_of(dtype)).reshape(want.shape)
        assert layers.error(got, want) < layers.TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", [*FLOATS, "float8_e4m3fn", "float8_e4m3fnuz"])
def test_neon_surveys_as_the_portable_path_does(arm, dtype, use_isa):
    use_isa("portable")
    x, edges = np.frombuffer(np.random.default_rng(0).bytes(80024), dtype_of(dtype)), (3, 70, 120)
    (answer,) = ask([*arm, "neon"], "survey", [(np.uint64(surveys._fields(dtype, edges)), x)])
    assert np.frombuffer(answer, np.int64).tolist() == surveys.survey(NUMPY, x, edges).tolist()


@pytest.mark.parametrize("function", [np.add, np.multiply, np.matmul])
def test_neon_computes_on_stensors(arm, function):
    operation = stable.ADD + [np.add, np.multiply, np.matmul].index(function)
    random = np.random.default_rng(0)
    a, b = random.uniform(0.5, 1, (2, 37, 37)).astype(np.float32)
    of_a, of_b = random.integers(-300, 300, (2, 37, 37), np.int32)
    request = [operation, 37, 37, 37], a, b, of_a, of_b
    mantissas, exponents = ask([*arm, "neon"], "stensor", [request])
    got = np.frombuffer(mantissas, np.float32) * 2.0 ** np.frombuffer(exponents, np.int32)
    assert np.allclose(got, function(a * 2.0**of_a, b * 2.0**of_b).ravel(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:3])
@pytest.mark.parametrize("kind", ["Adam", "Adam in 8 bits", "Sgd", "Optax", "Optax in 8 bits"])
def test_neon_steps_as_this_processor_does(arm, kind, dtype):
    rule = Adam(1, 0.9, 0.1, 0.99, 0.01, 1.5, 1e-8, 0.01, 0.999)
    if kind.startswith("Optax"):
        rule = OptaxAdam(0.9, 0.1, 0.99, 0.01, 1.2, 0.1, 1.5, 1e-9, 1e-8, 0.01, -0.01)
    weights, gradients = (layers.normal(1001, dtype=dtype, seed=seed) for seed in (0, 1))
    moment = abs(layers.normal(1001, dtype="float32" if dtype == "float32" else "bfloat16", seed=2))
    op, plan, state = steps.STEP, steps.Step(rule), [moment, moment]
    if kind == "Sgd":
        plan, state = steps.Step(Sgd(1, 0.01, 0.9, 1, 0.9, 0.1)), [moment]
    if kind.endswith("in 8 bits"):
        codes, scales = (np.arange(1001) % 99 + 1).astype(np.uint8), np.full(32, 120, np.uint8)
        op, plan, state = steps.STEP_IN_BLOCKS, steps.Step(rule, 1), [codes, codes, scales, scales]
    described = np.float32(plan.rule), np.int32(_native.fields(steps._TO_FLOAT16))
    request = [*described, np.uint64([KEY, 64]), [FLOAT_DTYPES.index(dtype)], weights, gradients]
    answers = ask([*arm, "neon"], type(plan.rule).__name__, [[*request, *[*state, *[[]] * 3][:4]]])
    arrays = [each.copy() for each in (weights, gradients, *state)]
    if kind.startswith("Optax"):
        op, plan, arrays = steps.UPDATE, plan.row_axes, [*arrays, np.float32(rule)]
    expected = NUMPY._run(op, Call(plan, arrays, Stream((KEY, 64))))
    assert list(filter(None, answers)) == [array.tobytes() for array in expected]


@pytest.mark.parametrize("dtype", FLOAT_DTYPES[:3])
@pytest.mark.parametrize("size", [2, 16, 32])
def test_neon_rotates(arm, size, dtype):
    x, signs = layers.normal(70, 37, dtype=dtype), np.sign(layers.normal(size, seed=1))
    request = [FLOAT_DTYPES.index(dtype), 1, *x.shape, size], x, signs
    (answer,) = ask([*arm, "neon"], "rotation", [request])
    groups = np.pad(x.astype(np.float64), [(0, -70 % size), (0, 0)]).reshape(-1, size, 37)
    expected = hadamard(size) @ (signs[:, None] * groups) / np.sqrt(size)
    assert np.allclose(np.frombuffer(answer, np.float32), expected.ravel(), atol=1e-5)


@pytest.mark.parametrize(("cpu", "best"), [("Nehalem", "baseline"), ("Haswell", "avx2")])
def test_an_older_x86_gets_kernels_that_it_can_run(cpu, best, monkeypatch):
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)  # It would name another processor.
    code = f"""if True:
        import numpy as np, lowbit
        x = np.linspace(-500, 500, 4096, dtype=np.float32).reshape(64, 64)
        codes = lowbit.encode(x.astype(np.float16).T, "e4m3", rounding="stochastic", key={KEY})
        values = lowbit.linear(np.eye(8, 64, dtype=np.float32), lowbit.quantize(x, "mxfp4"))
        values = np.append(values, lowbit.quantize(x, "mxfp4").dequantize())
        stats = lowbit.tensor_stats(x, "e4m3")
        print(lowbit._native.in_use())
        print(codes.tobytes().hex(), values.tobytes().hex(), stats.overflow)
    """
    command = [sys.executable, "-c", code]
    emulator = [tools.find("qemu-x86_64-static", "qemu-x86_64"), "-cpu", cpu]
    chosen, results = subprocess.check_output([*emulator, *command], text=True).splitlines()
    assert chosen == best
    assert results == subprocess.check_output(command, text=True).splitlines()[1]
