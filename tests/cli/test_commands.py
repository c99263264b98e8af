import json

import numpy as np
import pytest

import lowbit
from lowbit import checkpoints
from lowbit.cli import main
from tests.checkpoints.files import contents, convert, load, normal, save, save_model, small_model

pytest.importorskip("typer")


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # The command would leave it set.

    def run(*arguments):
        with pytest.raises(SystemExit) as info:
            main(list(map(str, arguments)))
        return info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def large(tmp_path):
    return save(tmp_path / "a.safetensors", {"small": np.float32([1]), "big": np.float32([1e5])})


def test_formats(run):
    assert run("formats") == (0, f"{lowbit.compare_formats()}\n", "")
    assert run("formats", "FP16", "bfloat16")[1] == f"{lowbit.compare_formats('fp16', 'bf16')}\n"


def test_version_and_help(run):
    assert run("--version") == (0, f"lowbit {lowbit.__version__}\n", "")
    assert "lowbit.watch" in run("inspect", "--help")[1]
    assert "nvfp4" in run("convert", "-h")[1]


def test_the_status_tells_fits_from_does_not_fit(run, large):
    status, out, err = run("inspect", large, "--fits", "fp16")
    assert (status, out, err) == (1, f"{checkpoints.inspect(large, 'fp16')}\n", "")
    assert out.splitlines()[1].split() == ["big", "float32", "1", "1e+05", "1e+05", *"0010"]
    status, out, _ = run("inspect", large, "--fits", "bf16", "--top", 1)
    assert (status, "small" in out, "and 1 more tensor\n" in out) == (0, False, True)
    assert run("inspect", large)[0] == 0


def test_json_is_all_that_is_printed(run, large, tmp_path):
    pytest.importorskip("matplotlib")
    status, out, _ = run("inspect", large, "--fits=fp16", "--json", "--plot", tmp_path / "a.pdf")
    assert (status, json.loads(out)["tensors"][0]["overflow"]) == (1, 1)
    assert (tmp_path / "a.pdf").read_bytes().startswith(b"%PDF")


def test_convert_passes_its_options_on(run, tmp_path):
    source = save_model(tmp_path / "source", small_model())
    options = ["--to", "MXFP4", "--rounding", "stochastic", "--seed", 5, "--scale-rule", "ceil"]
    options += ["--skip", "layers.1", "--skip", "norm", "--include", "lm_head"]
    status, out, _ = run("convert", source, tmp_path / "a", *options, "--dry-run")
    assert (status, (tmp_path / "a").exists()) == (0, False)
    assert ["lm_head.weight", "bfloat16", "mxfp4"] in [line.split() for line in out.splitlines()]
    status, out, err = run("convert", source, tmp_path / "a", *options)
    assert (status, err) == (0, "")
    assert "2 tensors as mxfp4" in out
    same = {"skip": ["layers.1", "norm"], "include": "lm_head", "scale_rule": "ceil"}
    convert(source, tmp_path / "b", "mxfp4", rounding="stochastic", seed=5, **same)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert run("convert", source, tmp_path / "a", *options)[0] == 2
    assert run("convert", source, tmp_path / "a", *options, "--force")[0] == 0


def test_errors_are_listed_worst_first_and_the_summary_names_the_worst(run, tmp_path):
    tensors = {
        "exact": np.float32([1]),
        "worst": np.float32([1 + 2**-8]),
        "less": np.float32([1.001]),
    }
    source = save(tmp_path / "a.safetensors", tensors)
    summary = "Worst relative error: 0.00389, in worst"
    assert summary in run("convert", source, tmp_path / "a", "--to", "bf16")[1]
    status, out, _ = run("convert", source, tmp_path / "b", "--to", "bf16", "--errors")
    rows = [line.split()[::3] for line in out.splitlines()[1:4]]
    assert (status, rows) == (0, [["worst", "0.00389"], ["less", "0.000999"], ["exact", "0"]])
    assert summary in out


def test_an_engine_that_cannot_load_the_result_is_an_error(run, tmp_path):
    arguments = ["convert", save_model(tmp_path / "in", small_model()), tmp_path / "out"]
    status, _, err = run(*arguments, "--to", "mxfp6", "--engine", "vllm")
    assert (status, "vLLM" in err, (tmp_path / "out").exists()) == (2, True, False)
    assert run(*arguments, "--to", "mxfp6", "--engine", "transformers")[::2] == (0, "")


def test_a_refused_narrowing_does_not_fit(run, large, tmp_path):
    status, out, err = run("convert", large, tmp_path / "out", "--to", "fp16")
    assert (status, out) == (1, "")
    assert err.startswith("error: 1 tensor would overflow fp16 (65504): big (1e+05);")
    status, _, err = run("convert", large, tmp_path / "out", "--to", "fp16", "--saturate")
    assert (status, err[:8], load(tmp_path / "out")["big"].item()) == (0, "warning:", 65504)


def test_what_transformers_can_not_load_is_said(run, tmp_path):
    source = save(tmp_path / "a.safetensors", {"w": normal(2, 2)})
    status, _, err = run("convert", source, tmp_path / "out", "--to", "fp8")
    assert (status, err.count("\n")) == (0, 1)
    assert err.startswith("warning: transformers can't load the result")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("formats fp7", "unknown format 'fp7'"),
        ("inspect {0}/absent", "no such file or folder"),
        ("inspect {0}/cut.safetensors --json", "cut short"),
        ("inspect {1} --fits fp7", "unknown format 'fp7'"),
        ("inspect {1} --plot {1}", "must end in one of"),
        ("inspect {1} --plot {1}/a.png", "can't be written"),
        ("convert {1} {0}/out --to int4", "must be one of fp8"),
        ("convert {1} {0}/out --to bf16 --rounding odd", "must be one of nearest"),
        ("convert {1} {0}/out --to bf16 --seed -1", "seed must be from 0"),
        ("convert {1} {1} --to bf16 --force", "is the source"),
    ],
)
def test_an_error_is_one_line(arguments, message, run, large, tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(large.read_bytes()[:-1])
    status, out, err = run(*[word.format(tmp_path, large) for word in arguments.split()])
    assert (status, out, err.count("\n"), err[:7]) == (2, "", 1, "error: ")
    assert message in err


@pytest.mark.parametrize("arguments", ["inspect", "convert a b", "formats --what", "transmute"])
def test_a_wrong_call_is_an_error(arguments, run):
    status, _, err = run(*arguments.split())
    assert (status, err[:13]) == (2, "Usage: lowbit")


def test_a_bug_is_not_taken_for_a_verdict(run, large, monkeypatch):
    monkeypatch.setattr(checkpoints, "inspect", lambda *_, **__: 1 / 0)
    status, _, err = run("inspect", large)
    assert (status, err.count("\n"), "ZeroDivisionError" in err) == (2, 1, True)
    monkeypatch.setenv("LOWBIT_TRACEBACK", "1")
    assert "Traceback" in run("inspect", large)[2]
