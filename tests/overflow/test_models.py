"""Prediction and repair on real models, which are downloaded."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from lowbit import FP16, watch
from lowbit.torch_backend import keep_in_fp32, repair, watching
from tests import hub

PROMPT, LABEL = "translate English to German: The house is wonderful.", "Das Haus ist wunderbar."
OTHERS = [
    "Answer the question: What is the capital of France?",
    "translate English to French: I like to read books in the evening, when it rains.",
    "Is the sky blue?",
]
WO = "encoder.block.{}.layer.1.DenseReluDense.wo"


class Loaded:
    def __init__(self, name, kind=transformers.AutoModelForSeq2SeqLM, **options):
        with hub.downloading(name):
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self.model = kind.from_pretrained(name, dtype=torch.float32, **options)

    def batch(self, texts):
        return dict(self.tokenizer(texts, return_tensors="pt", padding=True))

    def labelled(self, texts):
        return {**self.batch(texts), "labels": self.batch([LABEL] * len(texts))["input_ids"]}

    def answers(self, model, texts):
        tokens = model.generate(**self.batch(texts), max_new_tokens=8)
        return self.tokenizer.batch_decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def flan():
    return Loaded("google/flan-t5-base")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("attention", "texts"),
    [
        ("sdpa", [PROMPT]),
        pytest.param("sdpa", OTHERS, marks=pytest.mark.whole),
        pytest.param("eager", [PROMPT], marks=pytest.mark.whole),
        ("eager", OTHERS),
    ],
)
def test_t5_small_is_healthy(attention, texts):
    t5 = Loaded("google-t5/t5-small", attn_implementation=attention)
    batch = t5.labelled(texts)
    expected = t5.model(**batch).logits
    for fits in (None, FP16):
        output, report = watch(t5.model, fits=fits)(**batch)
        assert torch.equal(output.logits, expected)
        assert report.first is None
    if texts == [PROMPT]:
        peak = max(each.absmax for each in report.ranges if each.format == "fp16")
        assert peak == pytest.approx(24537, abs=1)
    report = watch(t5.model.half())(**batch)[1]
    assert report.first is None
    assert ("divide_by_zero", "log") in [(event.kind, event.op) for event in report.events]


@pytest.mark.whole
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_gpt2_is_healthy(attention):
    kind = transformers.AutoModelForCausalLM
    gpt = Loaded("openai-community/gpt2", kind, attn_implementation=attention)
    gpt.tokenizer.pad_token, gpt.tokenizer.padding_side = gpt.tokenizer.eos_token, "left"
    batch = gpt.batch(OTHERS)
    assert watch(gpt.model, fits=FP16)(**batch)[1].first is None
    assert watch(gpt.model.half().generate)(**batch, max_new_tokens=2)[1].first is None


def test_a_training_step_of_t5_small_under_autocast():
    t5 = Loaded("google-t5/t5-small")
    with torch.enable_grad(), watching(t5.model) as report:
        with torch.autocast("cpu", torch.float16):
            loss = t5.model(**t5.labelled(["Hello"])).loss
        loss.backward()
    assert not [e for e in report.events if e.harmful and e.kind != "underflow"]
    lost = [e for e in report.events if (e.kind, e.phase) == ("underflow", "backward")]
    assert "lm_head" in [event.module for event in lost]
    assert report.loss_scale > 1


def test_flan_t5_base_is_predicted(flan):
    report = watch(flan.model, fits=FP16)(**flan.labelled([PROMPT]))[1]
    assert report.first.magnitude == pytest.approx(86943.7, abs=0.5)
    assert [e.module for e in report.events if e.harmful] == [WO.format(i) for i in (1, 2, 11)]
    gelu = report.events[report.events.index(report.first) - 1]
    assert (gelu.kind, gelu.op, gelu.harmful) == ("overflow", "pow", False)


@pytest.mark.whole
def test_flan_t5_base_is_predicted_as_it_generates(flan):
    report = watch(lambda: flan.answers(flan.model, OTHERS), fits=FP16)()[1]
    assert report.first.module == WO.format(1)


@pytest.mark.parametrize("how", ["half", pytest.param("autocast", marks=pytest.mark.whole)])
@pytest.mark.whole
def test_flan_t5_base_is_repaired(flan, how):
    model, batch = copy.deepcopy(flan.model), flan.labelled([PROMPT])
    assert flan.answers(model, [PROMPT]) == [LABEL]
    model = model.half() if how == "half" else model
    with torch.autocast("cpu", torch.float16, enabled=how == "autocast"):
        output, report = watch(model)(**batch)
        assert report.first.module == WO.format(1)
        assert report.first.magnitude == pytest.approx(86943.7, rel=1e-3)
        assert bool(output.loss.isfinite()) == (how == "half")
        assert flan.answers(model, [PROMPT]) != [LABEL]
        assert repair(model, lambda: model(**batch)) == [WO.format(i) for i in (1, 2, 11)]
        assert flan.answers(model, [PROMPT]) == [LABEL]


@pytest.mark.whole
def test_flan_t5_base_on_other_prompts_in_a_padded_batch(flan):
    model = copy.deepcopy(flan.model).half()
    names = repair(model, lambda: flan.answers(model, OTHERS))
    assert 0 < len(names) <= 5
    fresh = keep_in_fp32(copy.deepcopy(flan.model).half(), names)
    assert flan.answers(fresh, OTHERS) == flan.answers(flan.model, OTHERS)


def output_of(example, folder):
    path = Path(__file__).parents[2] / "examples" / example
    return subprocess.check_output([sys.executable, path], text=True, cwd=folder)


@pytest.mark.whole
def test_the_flan_t5_example(flan, tmp_path):
    assert output_of("flan_t5.py", tmp_path).splitlines()[-1].endswith(LABEL)
    assert (tmp_path / "flan-t5-ranges.png").exists()


@pytest.mark.whole
def test_the_flax_example(tmp_path):
    output = output_of("flax_nan.py", tmp_path)
    assert "Harmful division by zero in div of Encoder/pool, backward" in output
    assert output.splitlines()[-1].startswith("Mended")
