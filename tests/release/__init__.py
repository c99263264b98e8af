"""Holds today's lowbit to what each release promised.

stored/ has a folder of records for each release, which `record.py` wrote from a build of it. Never
write them again. `surface.py`, `keyed.py` and `samples.py` say what is recorded, for the recorder
and the tests alike, so a case there may be added but never changed.

Other tests pin the rest:

    the random stream's bits                     tests/rounding/test_stream.py
    QTensor's state dicts                        tests/quantization/test_qtensor.py
    pickles of QTensor, Scheme and Format        tests/quantization/stored
    pickles of STensor                           tests/stable/stored
    the optimizers' state, in torch and optax    tests/optimizers/stored
    converted checkpoints                        tests/checkpoints/stored
"""

import json
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("stored")
each_release = pytest.mark.parametrize(
    "release", sorted(x.parent.name for x in STORED.glob("*/surface.json"))
)


def recorded(release, name):
    return json.loads((STORED / release / name).read_text())
