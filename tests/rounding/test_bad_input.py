"""Bad input gets an error that names the argument, before anything is written."""

import os
import subprocess
import sys

import numpy as np
import pytest

import lowbit
from lowbit import Format, cast, decode, encode, pack, round_to, unpack
from lowbit import round_to_fp8_represented_as_int8 as to_fp8
from tests.frameworks import FRAMEWORKS


def stochastic(x, **options):
    return encode(x, "e4m3", rounding="stochastic", **options)


# Calls on float32 `x` and uint8 `c`, both of shape (4,).
CALLS = [
    (lambda x, c: encode(c, "e4m3"), TypeError, "x must be bfloat16.*got uint8"),
    (lambda x, c: round_to(cast(x, "e4m3"), "e2m1"), TypeError, "got float8_e4m3fn"),
    (lambda x, c: encode([1.0], "e4m3"), TypeError, "torch, jax, numpy.*got list"),
    (lambda x, c: encode(x, "e9m9"), ValueError, "fmt is the unknown format 'e9m9'.*e4m3"),
    (lambda x, c: encode(x, 3), TypeError, "fmt must be a Format.*got int"),
    (lambda x, c: encode(x, c.dtype), ValueError, "unknown format 'uint8'"),
    (lambda x, c: encode(x, "float32"), ValueError, "at most 16 bits"),
    (lambda x, c: encode(x, Format(9, 3)), ValueError, "float32's range"),
    (lambda x, c: encode(x, "e4m3", rounding="even"), ValueError, "rounding must be one of"),
    (lambda x, c: encode(x, "e4m3", saturate="no"), TypeError, "saturate must be True or False"),
    (lambda x, c: stochastic(x, key=-1), ValueError, "key must be from 0"),
    (lambda x, c: stochastic(x, key=2**64), ValueError, "key must be from 0"),
    (lambda x, c: stochastic(x, key=1.0), TypeError, "key must be an int"),
    (lambda x, c: stochastic(x, key=True), TypeError, "key must be an int"),
    (lambda x, c: stochastic(x, key=x), TypeError, "key must be"),
    (lambda x, c: stochastic(x, key=0, offset=-1), ValueError, "offset must be from 0"),
    (lambda x, c: stochastic(x, key=0, offset=0.5), TypeError, "offset must be an int"),
    (lambda x, c: decode(x, "e4m3"), TypeError, "codes must be uint8 for e4m3, got float32"),
    (lambda x, c: decode(c, "bf16"), TypeError, "codes must be uint16"),
    (lambda x, c: decode(c, "e4m3", dtype=c.dtype), TypeError, "dtype must be bfloat16"),
    (lambda x, c: cast(x, Format(6, 1)), TypeError, "use encode"),
    (lambda x, c: to_fp8(x, 0, key=0), ValueError, "n_mantissa must be from 1 to 5"),
    (lambda x, c: to_fp8(x, 3.0, key=0), TypeError, "n_mantissa must be an int"),
    (lambda x, c: lowbit.undo_int8_fp8(c, 6), ValueError, "n_mantissa must be from 1 to 5"),
    (lambda x, c: lowbit.undo_int8_fp8(x, 3), TypeError, "fp8_tensor must be uint8"),
    (lambda x, c: pack(c + 16, "e2m1"), ValueError, "codes must be below 16"),
    (lambda x, c: pack(c[0], "e2m1"), ValueError, "codes must have a last axis"),
    (lambda x, c: pack(c, "bf16"), ValueError, "at most 8 bits"),
    (lambda x, c: unpack(c, "e2m1", size=9), ValueError, "size=9 does not fit.*7 to 8"),
]


@pytest.mark.parametrize(("call", "error", "message"), CALLS, ids=[call[2] for call in CALLS])
def test_arguments(call, error, message, eager_framework):
    with pytest.raises(error, match=message):
        eager_framework.run(call, np.ones(4, np.float32), np.ones(4, np.uint8))


@pytest.mark.parametrize("name", ["numpy", "torch"])
def test_a_wrong_out_is_left_alone(name):
    array = FRAMEWORKS[name].array
    x, other = array(np.ones(4, np.float32)), FRAMEWORKS["torch" if name == "numpy" else "numpy"]
    repeated = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), (4,), (0,))
    for out, error, message in [
        (array(np.zeros(5, np.uint8)), ValueError, r"shape, \(4,\), got \(5,\)"),
        (array(np.zeros((1, 4), np.uint8)), ValueError, "out must have the input's shape"),
        (array(np.zeros(4, np.int8)), TypeError, "dtype, uint8, got int8"),
        (other.array(np.zeros(4, np.uint8)), TypeError, f"out must be a {name} array"),
        (
            repeated if name == "numpy" else array(repeated)[:1].expand(4),
            ValueError,
            "share memory",
        ),
    ]:
        with pytest.raises(error, match=message):
            stochastic(x, out=out)
        assert not out.any()


def test_numpy_arrays_that_cannot_be_served():
    with pytest.raises(ValueError, match="read-only"):
        encode(np.ones(4), "e4m3", out=np.frombuffer(bytes(4), np.uint8))
    with pytest.raises(TypeError, match="byte-swapped"):
        encode(np.ones(4, ">f4"), "e4m3")
    with pytest.raises(TypeError, match="mask"):
        encode(np.ma.array([1.0], mask=[True]), "e4m3")


def test_jax_has_no_out_and_no_global_key():
    x = FRAMEWORKS["jax"].array(np.ones(4, np.float32))
    with pytest.raises(TypeError, match="out can't be used with jax"):
        encode(x, "e4m3", out=x)
    for call in (stochastic, lambda x: to_fp8(x, 3)):
        with pytest.raises(TypeError, match="key is missing"):
            call(x)


def test_a_key_of_another_framework():
    import jax
    import torch

    with pytest.raises(TypeError, match=r"key must be.*got jax"):
        stochastic(torch.ones(4), key=jax.random.key(0))
    for key in (torch.Generator(), torch.tensor(1)):
        with pytest.raises(TypeError, match=r"key must be.*got torch"):
            stochastic(jax.numpy.ones(4), key=key)


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], {**os.environ, **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(("missing", "present"), [("torch", "jax.numpy"), ("jax", "torch")])
def test_a_backend_that_is_not_installed(missing, present):
    result = python(
        f"import sys; sys.modules['{missing}'] = None; import lowbit, {present} as xp\n"
        "print(lowbit.encode(xp.ones(1), 'e4m3', rounding='stochastic', key=0).tolist())\n"
        f"import lowbit.{missing}_backend"
    )
    assert result.stdout == "[56]\n", result.stderr
    assert f"needs {missing}, which is not installed" in result.stderr


def test_importing_lowbit_imports_no_framework():
    code = "import sys, lowbit; print(sorted({'torch', 'jax', 'matplotlib'} & set(sys.modules)))"
    assert python(code).stdout == "[]\n"


def test_lowbit_isa():
    code = "import lowbit; lowbit.show_config()"
    assert "instruction set  baseline" in python(code, LOWBIT_ISA="Baseline").stdout
    assert "LOWBIT_ISA is 'mmx'" in python(code, LOWBIT_ISA="mmx").stderr


def test_a_call_that_passed_excuses_no_other(eager_framework):
    x = eager_framework.array(np.ones(4, np.float32))
    stochastic(x, saturate=True, key=1)
    for error, name, value in [
        (TypeError, "saturate", 1),
        (TypeError, "saturate", [True]),
        (TypeError, "key", True),
        (ValueError, "key", -1),
        (ValueError, "offset", 2**64),
    ]:
        with pytest.raises(error, match=name):
            stochastic(x, **{"saturate": True, "key": 1, name: value})
