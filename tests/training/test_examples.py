"""examples/gpt_torch.py and examples/gpt_jax.py"""

import runpy
import sys

import pytest

from tests.test_examples import EXAMPLES


def table_of(framework, runs, monkeypatch, tmp_path, capsys):
    """Each run's validation loss, for one seed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "--seeds", "1", "--runs", *runs])
    runpy.run_path(str(EXAMPLES / f"gpt_{framework}.py"), run_name="__main__")
    assert (tmp_path / f"gpt_{framework}.png").read_bytes().startswith(b"\x89PNG")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:-1]]
    return {row[0]: float(row[1]) for row in rows}


def test_the_first_steps(monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("gpt_task.STEPS", 30)
    losses = table_of("torch", ["nvfp4", "state_bits=8"], monkeypatch, tmp_path, capsys)
    assert len(losses) == 3
    assert max(losses.values()) < 3.2  # A guess gets log(128) = 4.85.


@pytest.mark.whole
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_few_bits_follow_float32(framework, monkeypatch, tmp_path, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    losses = table_of(framework, ["mxfp8", "nvfp4"], monkeypatch, tmp_path, capsys)
    assert losses["float32"] < 2.1
    assert losses["mxfp8"] == pytest.approx(losses["float32"], rel=0.01)
    assert losses["float32"] < losses["nvfp4"] < 1.05 * losses["float32"]
