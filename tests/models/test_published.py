"""Models from the Hugging Face Hub, converted and loaded."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from lowbit.torch_backend import load_quantized
from tests import hub
from tests.checkpoints.files import convert
from tests.models.common import IDS, assert_close
from tests.test_examples import EXAMPLES

pytestmark = pytest.mark.whole


def test_flan_t5_whose_head_is_not_tied(tmp_path):
    with hub.downloading("google/flan-t5-small"):
        convert("google/flan-t5-small", tmp_path / "packed", "nvfp4")
    convert(tmp_path / "packed", tmp_path / "wide", "fp32")
    dense = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path / "wide")
    with torch.no_grad():
        models = load_quantized(tmp_path / "packed"), dense
        assert_close(*(each(IDS, decoder_input_ids=IDS).logits for each in models), 1e-4)


def test_the_example():
    if not Path("/usr/share/common-licenses/GPL-3").exists():
        pytest.skip("needs the text of the GPL-3 from Debian's base-files")
    hub.require()
    options = ["fp8_row", "--model", "distilbert/distilgpt2", "--tokens", "4"]
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "generate.py", *options], text=True
    )
    dense, packed = ([float(x) for x in line.split()[1:4]] for line in output.splitlines()[1:])
    assert packed[0] < 0.8 * dense[0]
    assert packed[2] == pytest.approx(dense[2], rel=0.05)
