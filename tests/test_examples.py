"""The rounding examples run. Each capability's tests run its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import hub

EXAMPLES = Path(__file__).parents[1] / "examples"


def output_of(name):
    return subprocess.check_output([sys.executable, EXAMPLES / name], text=True)


def test_the_demo():
    assert "stochastic: 1.0100" in output_of("demo.py")


@pytest.mark.whole
def test_a_real_model_goes_to_fp8_and_back_without_bias():
    hub.require()
    lines = output_of("round_model.py").splitlines()
    bias = {row[1]: float(row[3]) for row in map(str.split, lines) if row[0] == "e4m3"}
    assert abs(bias["stochastic"]) < 2e-5 < 5e-4 < abs(bias["nearest"])
    assert lines[-1] == "torch and JAX gave the same bytes."
