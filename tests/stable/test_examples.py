import re
import runpy
from pathlib import Path

import pytest


@pytest.fixture
def output_of(capsys):
    def run(name):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")
        return dict(line.split(": ") for line in capsys.readouterr().out.splitlines())

    return run


def test_the_hmm_agrees_with_hmmlearn_and_reaches_its_optimum(output_of):
    lines = output_of("hmm.py")
    found = float(lines["STensor"])
    assert found == pytest.approx(float(lines["hmmlearn, the same model"]), abs=0.01)
    assert found == pytest.approx(float(lines["hmmlearn, trained further"]), abs=1)
    assert found > float(lines["hmmlearn, the true model"])


def test_the_lyapunov_exponent(output_of):
    lines = output_of("lyapunov.py")
    assert float(lines["measured"]) == pytest.approx(float(lines["theory"]), abs=0.004)


def test_the_ising_model(output_of):
    pairs = [re.findall(r"[\d.]+", line) for line in output_of("ising.py").values()]
    assert float(pairs[-1][0]) > 1000
    for found, wanted in pairs:
        assert float(found) == pytest.approx(float(wanted), rel=1e-6)


def test_the_network_in_quimb(output_of):
    lines = output_of("quimb_network.py")
    assert lines["STensor"] == lines["exact"]
    assert int(lines["exact"].partition("e")[2]) > 400
    assert lines["float64"] in ("inf", "nan")
