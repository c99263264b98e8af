"""What only a real process shows: signals, terminals, pipes, threads and missing packages."""

import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.files import contents, convert, normal, save, save_model, small_model
from tests.processes import hiding

pytest.importorskip("typer")

NASTY = "[red]é:smile:[/x]\x1b]0;title\x07\r"
# The process sends itself the signal once half the work is done.
SIGNAL_HALFWAY = """
import os, signal
from lowbit.checkpoints._weights import Meter
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
Meter._report = lambda self: self._done > self._total / 2 and os.kill(os.getpid(), {})
"""


def command(*arguments, before=None):
    start = ["-c", f"{before}\nfrom lowbit.cli import main\nmain()"] if before else ["-m", "lowbit"]
    return [sys.executable, *start, *map(str, arguments)]


def run(*arguments, before=None, **environment):
    return subprocess.run(
        command(*arguments, before=before),
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model", small_model(), shards=2)


def test_the_installed_script():
    script = Path(sysconfig.get_path("scripts"), "lowbit")
    assert "65504" in subprocess.check_output([script, "formats", "fp16"], text=True)


def test_it_needs_neither_torch_nor_jax(model, tmp_path):
    before = hiding("torch", "jax", "transformers")
    for arguments in (
        ("convert", model, tmp_path / "out", "--to", "nvfp4"),
        ("inspect", tmp_path / "out", "--fits", "fp16"),
    ):
        result = run(*arguments, before=before)
        assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("package", "extra"), [("typer", "cli"), ("matplotlib", "plot")])
def test_a_missing_package_names_its_extra(package, extra, model, tmp_path):
    before = f"import sys; sys.modules['{package}'] = None"
    result = run("inspect", model, "--plot", tmp_path / "a.png", before=before)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert f"lowbit[{extra}]" in result.stderr


@pytest.mark.parametrize("to", ["nvfp4", pytest.param("bf16", marks=pytest.mark.whole)])
def test_a_seed_gives_the_same_file_on_any_thread_count(to, tmp_path):
    source = save_model(tmp_path / "source", {"fc.weight": normal(2500, 1024)})
    for threads in "13":
        options = ["--to", to, "--rounding", "stochastic", "--seed", 3]
        result = run("convert", source, tmp_path / threads, *options, OMP_NUM_THREADS=threads)
        assert result.returncode == 0, result.stderr
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing(number, model, tmp_path):
    before = SIGNAL_HALFWAY.format(int(number))
    result = run("convert", model, tmp_path / "out", "--to", "fp8", before=before)
    assert (result.returncode, result.stderr) == (128 + number, "error: interrupted\n")
    assert list(tmp_path.iterdir()) == [model]


def test_a_kill_leaves_the_old_result_and_the_next_run_cleans_up(model, tmp_path):
    convert(model, tmp_path / "out", "fp32")
    old, before = contents(tmp_path / "out"), SIGNAL_HALFWAY.format(int(signal.SIGKILL))
    result = run("convert", model, tmp_path / "out", "--to", "fp8", "--force", before=before)
    assert (result.returncode, contents(tmp_path / "out")) == (-signal.SIGKILL, old)
    assert len(list(tmp_path.glob(".*"))) == 1
    convert(model, tmp_path / "out", "fp8", force=True)
    assert sorted(tmp_path.iterdir()) == [model, tmp_path / "out"]


def test_a_write_that_fails_halfway_leaves_nothing(model, tmp_path):
    before = "import resource, lowbit.cli._commands\n"
    before += "resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))"
    result = run("convert", model, tmp_path / "out", "--to", "fp32", before=before)
    assert result.returncode == 2
    assert re.fullmatch(r"error: .*out can't be written: File too large\n", result.stderr)
    assert list(tmp_path.iterdir()) == [model]


def test_a_reader_that_stops_early_changes_no_verdict(model):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run(command("inspect", model), stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (0, b"")


def test_an_ascii_terminal(tmp_path):
    source = save(tmp_path / "a.safetensors", {"é": normal(2)})
    result = run("inspect", source, PYTHONIOENCODING="ascii")
    assert (result.returncode, r"\xe9" in result.stdout) == (0, True)


@pytest.mark.parametrize("arguments", ["inspect {0}", "convert {0} {1} --to fp16"])
def test_names_reach_a_terminal_as_text(arguments, tmp_path):
    source = save(tmp_path / "a.safetensors", {NASTY: np.float32([np.nan])})
    words = [word.format(source, tmp_path / "out") for word in arguments.split()]
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "200", "PYTHONIOENCODING": "utf-8"}
    shown = b""
    with subprocess.Popen(command(*words), stdout=theirs, stderr=theirs, env=environment):
        os.close(theirs)
        with contextlib.suppress(OSError):  # That is how Linux ends a terminal.
            while chunk := os.read(ours, 2**16):
                shown += chunk
    os.close(ours)
    assert b"100%" in shown  # The progress bar.
    assert b"\x1b]" not in shown
    assert b"\x07" not in shown
    count = shown.decode().count(r"[red]é:smile:[/x]\x1b]0;title\x07\r")
    assert count == (2 if words[0] == "inspect" else 1)
