"""The kernels compile for an A100, an H100 and a B200, which needs no GPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.triton.compiling import CALLS

ARCHITECTURES = (80, 90, 100)
# One call of each kernel.
QUICK = {
    "stochastic encode": 90,
    "quantize fp8": 100,
    "fake_quantize mxfp4": 80,
    "dequantize nvfp4": 90,
    "AdamW": 100,
    "tensor_stats": 80,
    "linear fp8_row": 100,
    "rotate": 80,
}


def compiled(cases, **environment):
    done = subprocess.run(
        [sys.executable, "-m", "tests.triton.compiling", *(f"{a}:{name}" for name, a in cases)],
        env={**os.environ, "TRITON_INTERPRET": "0", **environment},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(cases, json.loads(done.stdout)))


def check(found):
    for case, launches in found.items():
        kernels = [each for each in launches if each["name"].startswith("lowbit_")]
        assert 0 < len(kernels) <= len(launches) <= 3, case
        for kernel in kernels:
            assert kernel["target"] == str(case[1]), case
            assert kernel["shared"] <= 48 * 1024, case
            # The interpreter can't show these, and each would change bytes.
            inexact = [x for x in kernel["instructions"] if ".ftz" in x or ".approx" in x]
            assert not inexact, case
            assert not kernel["left_to_triton"], case  # Triton 3.4 would make these .ftz.
            assert "div.full.f32" not in kernel["instructions"], case
            assert "fma.rn.f32" not in kernel["instructions"] or "linear" in case[0], case


@pytest.fixture(scope="module")
def quick():
    return compiled(list(QUICK.items()), TRITON_DEBUG="1")


def test_each_kernel_is_exact_and_takes_three_launches_or_fewer(quick):
    check(quick)


@pytest.mark.whole
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_call_on_every_architecture(architecture):
    check(compiled([(name, architecture) for name in CALLS]))


def test_a_debug_build_asserts_nothing_about_sums_that_wrap(quick):
    assert not any(each.get("asserts") for launches in quick.values() for each in launches)


@pytest.mark.parametrize("name", ["stochastic encode", "AdamW"])
def test_elementwise_kernels_move_16_bytes_at_a_time_and_stay_in_registers(quick, name):
    (kernel,) = quick[name, QUICK[name]]
    moves = [x for x in kernel["instructions"] if x.startswith(("ld.global", "st.global"))]
    assert moves == ["ld.global.v4.b32", "st.global.v4.b32"]
    assert (kernel["shared"], kernel["spilled"]) == (0, 0)
