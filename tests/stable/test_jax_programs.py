"""Random programs on JAX's STensors, jitted, against mpmath."""

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import pytest

from lowbit import STensor, stabilize
from tests import xla
from tests.stable import programs
from tests.stable.values import exact, precision


def check(program, seeds, dtype):
    """One compilation serves the inputs of every seed."""
    with precision(dtype):
        run = xla.jit_as_users_do(stabilize(program.function(jnp, jax.scipy.special), strict=True))
        for seed in seeds:
            inputs = [STensor(*map(jnp.asarray, pair)) for pair in programs.inputs(seed, dtype)]
            results = list(map(exact, run(*inputs)))
            program.check(list(map(exact, inputs)), results, np.finfo(dtype).eps.item())


def test_random_programs(sample):
    for seed in sample(range(12), 1, whole=6):
        check(programs.program(seed), range(seed, seed + 3), "float64" if seed % 3 else "float32")


@pytest.mark.whole
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_step(dtype):
    check(programs.Program([(name, 0, 1) for name in programs.STEPS]), range(20), dtype)
