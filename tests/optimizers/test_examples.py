"""examples/train_torch.py and examples/train_jax.py"""

import runpy
import subprocess
import sys

import pytest

from tests.test_examples import EXAMPLES


@pytest.mark.parametrize("framework", ["torch", pytest.param("jax", marks=pytest.mark.whole)])
def test_the_first_steps(framework, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("train_task.STEPS", 50)
    curves = runpy.run_path(str(EXAMPLES / f"train_{framework}.py"))["curves"]()
    wide, nearest, stochastic = (losses[0] - losses[-1] for losses in curves.values())
    assert stochastic == pytest.approx(wide, rel=0.15)
    assert nearest < 0.3 * wide


@pytest.mark.whole
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_nearest_stalls_and_stochastic_follows_float32(framework, tmp_path):
    script = EXAMPLES / f"train_{framework}.py"
    output = subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True)
    rows = [line.split() for line in output.splitlines()[:3]]
    start, (wide, nearest, stochastic) = float(rows[0][-3]), (float(row[-1]) for row in rows)
    assert wide < 0.1 * start < 0.9 * start < nearest
    assert stochastic == pytest.approx(wide, rel=0.15)
    assert (tmp_path / f"train_{framework}.png").read_bytes().startswith(b"\x89PNG")
