"""Random programs on torch's STensors, eager and compiled, against mpmath."""

import numpy as np
import pytest
import torch

from lowbit import STensor, stabilize
from tests.stable import programs
from tests.stable.values import exact, precision


def check(seed, dtype, prepare, length=10):
    program = programs.program(seed, length)
    inputs = [STensor(*map(torch.asarray, pair)) for pair in programs.inputs(seed, dtype)]
    results = prepare(program.function(torch, torch.special))(*inputs)
    with precision(dtype):
        program.check(
            list(map(exact, inputs)), list(map(exact, results)), np.finfo(dtype).eps.item()
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("prepare", [lambda f: f, stabilize], ids=["as it is", "stabilized"])
def test_eager(dtype, prepare, sample):
    for seed in sample(range(100), 15):
        check(seed, dtype, prepare)


@pytest.mark.parametrize(
    ("seed", "dtype", "backend"),
    [
        (0, "float32", "aot_eager"),
        *(pytest.param(n, "float64", "aot_eager", marks=pytest.mark.whole) for n in (1, 2, 3)),
        pytest.param(4, "float32", "inductor", marks=pytest.mark.whole),
    ],
)
def test_compiled(seed, dtype, backend):
    torch.compiler.reset()
    check(seed, dtype, lambda f: torch.compile(f, fullgraph=True, backend=backend), length=8)


def test_the_judge_sees_a_lost_entry():
    def through_floats(function):
        return lambda *inputs: [x.to_array(torch.float64) for x in function(*inputs)]

    with pytest.raises(AssertionError):
        check(0, "float32", through_floats)
