"""A report as text, JSON, HTML and a plot."""

import json
import math
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

from lowbit import FP16, watch

NAME = "<b>$\\x$&\x1b[2J"


@pytest.fixture
def report():
    model = nn.Sequential()
    for name, gain in (("small", 2), (NAME, 300)):
        model.add_module(name, nn.Linear(2, 2, bias=False).half())
        model[-1].weight.data = torch.eye(2).half() * gain
    return watch(model)(torch.tensor([150.0, 0.25]).half())[1]


def test_the_text_says_what_where_how_much_and_what_to_try(report):
    first, place, extent, advice = str(report).splitlines()
    assert first == "Harmful overflow in mm of <b>$\\x$&\\x1b[2J"
    assert "test_report.py:" in place
    assert extent == "  90000 is 1.37 times fp16's largest value, 65504, in 1 element (50%)"
    assert "keep_in_fp32" in advice


def test_the_text_stays_short():
    def many(x):
        return [
            eval(compile("\n" * line + "x * x", "many", "eval"), {"x": x}) for line in range(50)
        ]

    report = watch(many)(torch.tensor([300.0]).half())[1]
    assert len(report.events) == 50
    assert len(str(report).splitlines()) <= 8


def test_json_version_1_stays_as_it_is():
    """Users store it. Keys may be added, but any other change needs a new version."""
    scope = {}
    exec(compile("def scaled(x):\n    return x * 4", "model.py", "exec"), scope)
    report = watch(scope["scaled"], fits=FP16)(torch.tensor([0.5, 32768.0]))[1]
    assert json.loads(report.to_json()) == {
        "version": 1,
        "fits": "fp16",
        "operations": 1,
        "events": [
            {
                "kind": "overflow",
                "op": "mul",
                "module": "",
                "source": "model.py:2",
                "phase": "forward",
                "step": None,
                "harmful": True,
                "format": "fp16",
                "detail": "",
                "count": 1,
                "share": 0.5,
                "magnitude": 131072,
                "loss_scale": None,
            }
        ],
        "ranges": [
            {"module": "", "phase": "forward", "format": "fp16", "absmin": 2, "absmax": 131072}
        ],
        "notes": [],
        "unsure": [],
    }


def test_json_is_strict(report):
    def refuse(constant):
        raise ValueError(constant)

    content = json.loads(report.to_json(), parse_constant=refuse)
    assert (content["version"], content["fits"]) == (1, None)
    assert content["events"] == [vars(report.first)]
    assert content["ranges"] == [
        {"module": "small", "phase": "forward", "format": "fp16", "absmin": 0.5, "absmax": 300},
        {"module": NAME, "phase": "forward", "format": "fp16", "absmin": 150, "absmax": 90000},
    ]
    x = torch.tensor([0, math.inf, math.nan, 1e300, 1e-300], dtype=torch.float64)
    for fits in (None, FP16):
        extreme = watch(lambda x: (x * x, x / x, 1 / x), fits=fits)(x)[1]
        assert json.loads(extreme.to_json(), parse_constant=refuse)["events"]
        extreme.plot()._repr_png_()


def test_html_has_names_as_text(report):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(report._repr_html_())
    assert tags == {"p", "table", "thead", "tbody", "tr", "th", "td"}
    assert NAME in texts


def test_the_plot_has_the_ranges_and_the_limits(report, tmp_path):
    axes = report.plot(tmp_path / "ranges.png").axes[0]
    assert (tmp_path / "ranges.png").read_bytes().startswith(b"\x89PNG")
    ends = [2**x for bar in axes.containers[0] for x in bar.get_bbox().intervalx]
    assert ends == pytest.approx([0.5, 300, 150, 90000])
    limits = [2 ** line.get_xdata()[0] for line in axes.lines]
    assert limits == pytest.approx([2**-24, 2**-14, 65504])
    assert "small" in [label.get_text() for label in axes.get_yticklabels()]


@pytest.mark.parametrize("depth", [1, 3])
def test_the_plot_of_a_large_model_has_few_rows_and_names_the_harmful_one(depth):
    layers = [nn.Hardtanh(-9e3, 9e3) for _ in range(300)]
    layers[123] = nn.Linear(1, 1).half()
    layers[123].weight.data.fill_(300)
    layers[124:] = [nn.ReLU() for _ in layers[124:]]
    for _ in range(depth - 1):
        layers = [nn.Sequential(*layers[start : start + 4]) for start in range(0, len(layers), 4)]
    report = watch(nn.Sequential(*layers))(torch.tensor([300.0]).half())[1]
    labels = [label.get_text() for label in report.plot().axes[0].get_yticklabels()]
    assert 10 < len(labels) < 40
    assert report.first.module in labels


def test_an_empty_report():
    report = watch(lambda x: x)(torch.ones(1))[1]
    assert (report.events, report.first, report.ranges, report.loss_scale) == ([], None, [], None)
    assert report.plot()._repr_png_().startswith(b"\x89PNG")


def test_the_plot_says_which_extra_it_needs(report, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"lowbit\[plot\]"):
        report.plot()
